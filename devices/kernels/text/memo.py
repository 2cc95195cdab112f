"""The answers for recent words. Most of any text is a few thousand words, again and again."""

from collections.abc import Callable
from typing import TypeVar

V = TypeVar("V")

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
