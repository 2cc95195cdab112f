"""The answers for recent words. Most of any text is a few thousand words, again and again."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import INT64, STRING
from devices.kernels.texts import lengths

V = TypeVar("V")

# A word's pieces, and the start and the end of each as packed int64s.
Split = tuple[Sequence[bytes], bytes]

MAX_WORDS = 1 << 16
MAX_WORD_BYTES = 32


class Memo(dict[bytes, V]):
    """A function of a word as a dict, which forgets everything once it is full.

    Unlike `lru_cache`, it keeps no long word, so its memory is bounded. A hit is quicker too.
    """

    def __init__(self, function: Callable[[bytes], V]) -> None:
        self._function = function

    def __missing__(self, word: bytes) -> V:
        value = self._function(word)
        if len(word) <= MAX_WORD_BYTES:
            if len(self) >= MAX_WORDS:
                self.clear()
            self[word] = value
        return value


def joined(splits: Iterable[Split]) -> tuple[Any, Any, Any, Any]:
    """All the pieces, how many each word has, and their starts and ends."""
    splits = list(splits)
    pieces = list(map(itemgetter(0), splits))
    offsets = np.frombuffer(b"".join(map(itemgetter(1), splits)), INT64)
    flat = np.fromiter(chain.from_iterable(pieces), STRING, len(offsets) // 2)
    return flat, lengths(pieces), offsets[::2].copy(), offsets[1::2].copy()
