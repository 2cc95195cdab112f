"""Write tokenizers.npz, which holds small models that TensorFlow Text (2.22) built.

Usage: python tests/kernels/data/make_tokenizers.py
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import tensorflow_text as text
from sentencepiece.sentencepiece_model_pb2 import ModelProto

WORDPIECES = "[UNK] un ##aff ##able ##a a , 東 é ##é".split()


def pieces():
    """A unigram model whose map of characters has two rules: A is a, and the ligature ﬁ is fi."""
    model = io.BytesIO()
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as rules:
        print("41\t61", "FB01\t66 69", sep="\n", file=rules, flush=True)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a fine cat", "the fine hat", "the cat in the hat é"] * 9),
            model_writer=model,
            vocab_size=17,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    return model.getvalue()


def dots():
    """A model in which "..." has two splits with one score."""
    model = ModelProto()
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    for piece, score in {"▁": -1.3, "z": -7.7, ".": -3.1, "..": -4.1}.items():
        model.pieces.add(piece=piece, score=score)
    return model.SerializeToString()


def main():
    fast = text.FastSentencepieceTokenizer(plain := pieces())
    wordpiece = {"support_detokenization": True, "vocab": WORDPIECES}
    models = {
        "sentencepiece": plain,
        "dots": dots(),
        "encoder": fast._converted_model.numpy(),
        "decoder": fast._converted_model_detokenizer.numpy(),
        "wordpiece": text.FastWordpieceTokenizer(**wordpiece)._model.numpy(),
        "words": text.FastWordpieceTokenizer(WORDPIECES, no_pretokenization=True)._model.numpy(),
        "normalizer": text.build_fast_bert_normalizer_model(True),
    }
    arrays = {name: np.frombuffer(bytes(model), np.uint8) for name, model in models.items()}
    np.savez_compressed(Path(__file__).with_name("tokenizers.npz"), **arrays)


if __name__ == "__main__":
    main()
