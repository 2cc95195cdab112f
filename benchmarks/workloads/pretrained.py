"""Export models from Hugging Face, with their sizes open: `python -m` this, FOLDER MODEL.

They need the older Keras, which a process must choose before it imports TensorFlow.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import safetensors
import tensorflow as tf
import transformers
from transformers import modeling_tf_utils

from benchmarks.workloads import INPUT

Export = tuple[Any, Callable[[tf.Tensor], tf.Tensor], tf.TensorSpec]

NEW_TOKENS = 20
_TOKENS = tf.TensorSpec((None, None), tf.int32, INPUT)


def minilm() -> Export:
    return _sentence_encoder("sentence-transformers/all-MiniLM-L6-v2")


def minilm_text() -> Export:
    """MiniLM with its tokenizer in the graph. This needs the text section's environment."""
    import tensorflow_text as text

    from sweep.vocabularies import wordpieces

    model, embed, _ = minilm()
    vocabulary = wordpieces()
    tokenizer = text.FastBertTokenizer(vocabulary, lower_case_nfd_strip_accents=True)
    marks = vocabulary.index("[CLS]"), vocabulary.index("[SEP]")

    def embed_text(x: tf.Tensor) -> tf.Tensor:
        ids, _ = text.combine_segments([tokenizer.tokenize(x)[:, :254]], *marks)
        return embed(tf.cast(ids.to_tensor(), tf.int32))

    return model, embed_text, tf.TensorSpec([None], tf.string, INPUT)


def mpnet() -> Export:
    return _sentence_encoder("sentence-transformers/all-mpnet-base-v2")


def distilbert() -> Export:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.TFAutoModelForSequenceClassification.from_pretrained(name)
    return model, lambda x: model(input_ids=x, attention_mask=_mask(x)).logits, _TOKENS


def vit() -> Export:
    return _image_classifier("google/vit-base-patch16-224", 224)


def resnet_sizes() -> Export:
    return _image_classifier("microsoft/resnet-50", None)


def gpt2() -> Export:
    model = transformers.TFAutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    return model, lambda x: model.generate(x, attention_mask=_mask(x), **options), _TOKENS


def _mask(tokens: tf.Tensor) -> tf.Tensor:
    return tf.cast(tokens != 0, tf.int32)


def _sentence_encoder(name: str) -> Export:
    model = transformers.TFAutoModel.from_pretrained(name)

    def embed(x: tf.Tensor) -> tf.Tensor:
        states = model(input_ids=x, attention_mask=_mask(x)).last_hidden_state
        weights = tf.cast(_mask(x), tf.float32)[..., None]
        return tf.reduce_sum(states * weights, 1) / tf.maximum(tf.reduce_sum(weights, 1), 1e-9)

    return model, embed, _TOKENS


def _image_classifier(name: str, side: int | None) -> Export:
    model = transformers.TFAutoModelForImageClassification.from_pretrained(name)
    spec = tf.TensorSpec((None, 3, side, side), tf.float32, INPUT)
    return model, lambda x: model(pixel_values=x).logits, spec


@contextmanager
def _open_archive(path: str, framework: str) -> Iterator[Any]:
    """transformers 4.57 iterates over an archive, which safetensors does not allow."""
    with safetensors.safe_open(path, framework) as archive:
        members = {name: getattr(archive, name) for name in ("get_tensor", "keys", "metadata")}
        yield type("Archive", (), {**members, "__iter__": lambda _: iter(archive.keys())})()


def main(folder: str, name: str) -> None:
    modeling_tf_utils.safe_open = _open_archive
    model, call, spec = globals()[name]()
    module = tf.Module()
    module.weights = list(model.weights)
    module.serve = tf.function(lambda x: call(x), [spec])
    tf.saved_model.save(module, folder, signatures=module.serve)


if __name__ == "__main__":
    main(*sys.argv[1:])
