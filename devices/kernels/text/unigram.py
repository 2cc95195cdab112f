"""Breaking a unigram model's ties as TensorFlow Text does.

Splits such as "." ".." and ".." "." have the same score, so rounding picks one. SentencePiece's
library has rounded differently since 0.2.2, and TensorFlow Text holds an older copy. The few
strings that may have a tie are therefore split again here, with TensorFlow Text's arithmetic.
"""

from array import array
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from devices.dtypes import INT64
from devices.kernels.characters import character_edges
from devices.kernels.text.memo import Memo

UNKNOWN = -1


class Unigram:
    """Pieces and their scores. The fast tokenizer rounds sooner, and counts unknown bytes."""

    def __init__(
        self, pieces: Mapping[bytes, tuple[int, float]], size: int, unknown: float, is_fast: bool
    ) -> None:
        """`pieces` has each one's id and score, and every id is below `size`."""
        self._prefixes = Memo(partial(_look_up, sorted(pieces), pieces))
        self.pieces, self.unknown_score, self._is_fast = pieces, unknown, is_fast
        self._alphabets = np.arange(size, dtype=INT64)
        self._alphabets[[id for id, _ in pieces.values()]] = [
            hash(frozenset(piece.decode(errors="replace"))) for piece in pieces
        ]

    def tied(self, ids: Any, splits: Any) -> list[int]:
        """The rows in which a piece is next to another that is made of the same characters."""
        alphabets = self._alphabets[ids]
        places = (alphabets[1:] == alphabets[:-1]).nonzero()[0]
        if not len(places):
            return []
        places = places[ids[places] != ids[places + 1]]
        return list(set((splits.searchsorted(places, "right") - 1).tolist()))

    def split(self, string: bytes) -> list[tuple[int, int, int]]:
        """The id, start and end of each piece of the best split, by Viterbi's algorithm."""
        prefixes, edges = self._prefixes, character_edges(string)
        is_fast, count = self._is_fast, len(edges)
        best, single = array("f", bytes(4 * len(edges))), array("f", [0])  # These round.
        lasts: list[Any] = [None] * len(edges)
        for first, start in enumerate(edges[:-1]):
            so_far = best[first]
            if string[start : edges[first + 1]] not in self.pieces:
                single[0] = so_far
                for _ in range(edges[first + 1] - start if is_fast else 1):
                    single[0] += self.unknown_score
                if not lasts[first + 1] or single[0] > best[first + 1]:
                    best[first + 1], lasts[first + 1] = single[0], (UNKNOWN, first)
            for last in range(first + 1, count):
                if (found := prefixes[string[start : edges[last]]]) is None:
                    break
                if found:
                    single[0] = score = so_far + found[1]
                    if not lasts[last] or (single[0] if is_fast else score) > best[last]:
                        best[last], lasts[last] = score, (found[0], first)
        spans: list[tuple[int, int, int]] = []
        last = len(edges) - 1
        while last:
            id, first = lasts[last]
            is_joined = id == UNKNOWN and spans and spans[-1][0] == UNKNOWN
            spans.append((id, edges[first], spans.pop()[2] if is_joined else edges[last]))
            last = first
        return spans[::-1]


def _look_up(keys: list[bytes], pieces: Mapping[bytes, Any], prefix: bytes) -> Any:
    """A piece's id and score; or (), if this only starts some piece; or else None."""
    place = bisect_left(keys, prefix)
    return pieces.get(prefix, ()) if place < len(keys) and keys[place].startswith(prefix) else None
