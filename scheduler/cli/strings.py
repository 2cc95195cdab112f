"""Any bytes as text that JSON and NumPy's Unicode arrays can hold, and back.

UTF-8 is decoded, and any other byte `b` becomes the lone surrogate U+DC00 + `b`, as in Python's
"surrogateescape". In an array so does a final NUL, which NumPy would take for padding.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.shapes import checked_shape

_ESCAPED_NUL = "\udc00"
_FINAL_NUL = re.compile(r"\0\Z")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def to_unicode_array(strings: NDArray[Any]) -> NDArray[Any]:
    texts = [_FINAL_NUL.sub(_ESCAPED_NUL, to_text(item)) for item in strings.flat]
    dtype = np.dtype((np.str_, max([1, *map(len, texts)])))
    shape = checked_shape(strings.shape, dtype)  # Every item is padded to the longest.
    return np.array(texts, dtype).reshape(shape)


def to_bytes(value: Any) -> NDArray[Any]:
    """Encode each text in an array or in nested lists. The call will check the other items."""
    array = np.array(value, dtype=object, order="C")
    items = array.reshape(-1)
    for index, item in enumerate(items):
        if isinstance(item, str):
            items[index] = item.replace(_ESCAPED_NUL, "\0").encode(errors="surrogateescape")
    return array
