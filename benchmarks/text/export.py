"""Export the text section's models with TensorFlow: `python -m` this, CACHE NAME..."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_text as text
from keras_hub import tokenizers

from benchmarks.text import EMBEDDINGS_FILE, MINILM, WORDS_FILE, batches
from benchmarks.workloads import INPUT, SIGNATURE
from sweep.vocabularies import byte_pairs, t5_pieces, wordpieces


def bert() -> Any:
    vocabulary = wordpieces()
    ids = tf.range(len(vocabulary), dtype=tf.int64)
    table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(vocabulary, ids), 1)
    return text.BertTokenizer(table, lower_case=True)


def bert_inputs(tokenizer: Any, x: tf.Tensor) -> Any:
    """What TF Hub's BERT preprocessing does."""
    segments = text.RoundRobinTrimmer(126).trim([tokenizer.tokenize(x).merge_dims(1, 2)])
    ids, kinds = text.combine_segments(segments, 101, 102)
    return text.pad_model_inputs(ids, 128), text.pad_model_inputs(kinds, 128)[0]


def _tokenize(tokenizer: Any, x: tf.Tensor) -> Any:
    return tokenizer.tokenize(x)


# For each, how to make the object that owns its tables, and how to call that.
RECIPES: dict[str, tuple[Callable[[], Any], Callable[[Any, tf.Tensor], Any]]] = {
    "case_fold": (tf.Module, lambda _, x: text.case_fold_utf8(x)),
    "normalize": (tf.Module, lambda _, x: text.normalize_utf8(x, "NFKC")),
    "whitespace": (text.WhitespaceTokenizer, _tokenize),
    "regex_split": (tf.Module, lambda _, x: text.regex_split(x, r"\s+|\p{P}", r"\p{P}")),
    "scripts": (text.UnicodeScriptTokenizer, _tokenize),
    "bert": (bert, _tokenize),
    "bert_inputs": (bert, bert_inputs),
    "fast_wordpiece": (lambda: text.FastWordpieceTokenizer(wordpieces()), _tokenize),
    "fast_bert": (
        lambda: text.FastBertTokenizer(wordpieces(), lower_case_nfd_strip_accents=True),
        _tokenize,
    ),
    "sentencepiece": (lambda: text.SentencepieceTokenizer(t5_pieces()), _tokenize),
    "fast_sentencepiece": (lambda: text.FastSentencepieceTokenizer(t5_pieces()), _tokenize),
    "keras_wordpiece": (
        lambda: tokenizers.WordPieceTokenizer(wordpieces(), lowercase=True, strip_accents=True),
        _tokenize,
    ),
    "keras_sentencepiece": (lambda: tokenizers.SentencePieceTokenizer(t5_pieces()), _tokenize),
    "keras_byte_pair": (lambda: tokenizers.BytePairTokenizer(**byte_pairs()), _tokenize),
}


def _save_tokenizer(name: str, folder: Path) -> None:
    make, call = RECIPES[name]
    owner = make()

    def serve(x: tf.Tensor) -> list[tf.Tensor]:
        return tf.nest.flatten(call(owner, x), expand_composites=True)

    function = tf.function(serve, [tf.TensorSpec([None], tf.string, INPUT)], autograph=False)
    function.get_concrete_function()
    archive = keras.export.ExportArchive()
    if isinstance(owner, keras.Layer):
        owner.build(None)
    if not isinstance(owner, text.FastSentencepieceTokenizer):  # It has only constants.
        archive.track(owner)
    archive.add_endpoint(SIGNATURE, function)
    archive.write_out(str(folder), verbose=False)


def build(name: str, folder: Path) -> None:
    if name == MINILM:
        command = [sys.executable, "-m", "benchmarks.workloads.pretrained", folder, "minilm_text"]
        subprocess.run(command, check=True)
    else:
        _save_tokenizer(name, folder)
    # BERT's vocabulary has whole words in order of frequency.
    words = (word for word in wordpieces()[1996:] if word.isascii() and word.isalpha())
    (folder / WORDS_FILE).write_text("\n".join(words))
    if name == MINILM:
        model = tf.saved_model.load(str(folder))
        np.save(folder / EMBEDDINGS_FILE, model.serve(next(batches(folder, 32))))


def main(cache: str, *names: str) -> None:
    for name in names:
        print(f"Building {name}", file=sys.stderr)
        with TemporaryDirectory(dir=cache) as scratch:  # So that a folder is whole or absent.
            build(name, Path(scratch, name))
            Path(scratch, name).rename(Path(cache, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
