"""The ops of TensorFlow Text. ICU, SentencePiece and FlatBuffers come from the `text` extra."""

import importlib
from typing import Any

from devices.errors import missing_extra


def library(name: str) -> Any:
    """Import a package of the extra, which is done only once an op needs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as missing:
        raise missing_extra("TensorFlow Text's ops need", "text", missing) from missing
