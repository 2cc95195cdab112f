"""A batch of UTF-8 strings as one vector of characters, so that NumPy can scan them all at once."""

import codecs
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from devices.dtypes import BOOL, INT32, INT64, STRING, UINT8, UINT32
from devices.kernels.texts import check_bytes, lengths, splits_of

MAX_POINT = 0x10FFFF
SURROGATES = 0xD800  # No decoder gives one, so this plus n can stand for n malformed bytes.

_MARK = "trioflow.mark"


def _mark(error: Any) -> tuple[str, int]:
    return chr(SURROGATES + error.end - error.start), error.end


codecs.register_error(_MARK, _mark)


def decode(items: list[bytes], codec: str) -> tuple[Any, Any]:
    """All the code points, with marks for malformed bytes, and the row splits."""
    decoded = [item.decode(codec, _MARK) for item in items]
    return _points_of("".join(decoded)), splits_of(lengths(decoded))


def _points_of(string: str) -> Any:
    return np.frombuffer(string.encode("utf-32-le", "surrogatepass"), INT32)


def is_malformed(points: Any) -> Any:
    return (points >> 11 == SURROGATES >> 11) | (points.view(UINT32) > MAX_POINT)


def utf8_widths(points: Any) -> Any:
    """How many bytes each code point was decoded from."""
    widths = 1 + (points > 0x7F) + (points > 0x7FF) + (points > 0xFFFF)
    return np.where(is_malformed(points), points - SURROGATES, widths)


def character_edges(string: bytes) -> list[int]:
    """Where each character of one short string starts, and where the last one ends."""
    with suppress(UnicodeDecodeError):
        return [0, *accumulate(map(len, map(str.encode, string.decode())))]
    widths = (
        ord(each) - SURROGATES if "\ud800" < each < "\ue000" else len(each.encode())
        for each in string.decode(errors=_MARK)
    )
    return [0, *accumulate(widths)]


class Characters:
    """Strings end to end. Malformed bytes make characters as they do in ICU."""

    whole: bytes
    byte_splits: Any  # Where each string starts in `whole`, and where the last one ends.
    points: Any  # Each character's code point, or its mark.
    splits: Any  # Where each string starts in `points`, and where the last one ends.
    offsets: Any  # Where each character starts in `whole`, and where the last one ends.
    is_valid = True

    def __init__(self, items: list[bytes]) -> None:
        self.byte_splits = splits_of(lengths(items))
        check_bytes(int(self.byte_splits[-1]))
        self.whole = b"".join(items)
        if self.whole.isascii():
            self.points, self.splits = np.frombuffer(self.whole, UINT8), self.byte_splits
            self.offsets = np.arange(len(self.whole) + 1)
            return
        with suppress(UnicodeDecodeError):
            self.points = _points_of(self.whole.decode())
            # As signed numbers, the bytes that continue a character are the lowest.
            self.offsets = (np.frombuffer(self.whole + b"\0", np.int8) >= -64).nonzero()[0]
            self.splits = self.offsets.searchsorted(self.byte_splits)
            if (self.offsets[self.splits] == self.byte_splits).all():
                return  # Otherwise, a character starts in one string and ends in the next.
        self.points, self.splits = decode(items, "utf-8")
        self.offsets, self.is_valid = splits_of(utf8_widths(self.points)), False

    def cut(self, starts: Any, ends: Any) -> list[bytes]:
        """The bytes between each pair of offsets. The pairs are in order, and don't overlap."""
        whole = self.whole
        if len(starts) < 200 or not self.is_valid:
            return [whole[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        # One split is quicker than a slice for each, and valid UTF-8 has no byte 0xFF.
        edges = np.zeros(2 * len(starts) + 1, INT64)
        edges[1::2], edges[2::2] = starts, ends
        is_kept = np.tile([False, True], len(starts)).repeat(edges[1:] - edges[:-1])
        kept = np.frombuffer(whole, UINT8, len(is_kept))[is_kept]
        pieces: list[bytes] = (
            np.insert(kept, (ends - starts)[:-1].cumsum(), 0xFF).tobytes().split(b"\xff")
        )
        return pieces

    def rows(self, starts: Any) -> tuple[Any, Any]:
        """For tokens that start at these offsets: the row splits, and where their strings start."""
        splits = starts.searchsorted(self.byte_splits)
        return splits, self.byte_splits[:-1].repeat(splits[1:] - splits[:-1])

    def replaced(self, starts: Any, ends: Any, new: list[bytes]) -> Any:
        """The strings, with new bytes between each pair of offsets."""
        kept = self.cut(np.append(0, ends), np.append(starts, len(self.whole)))
        growth = splits_of(lengths(new) - (ends - starts))
        check_bytes(len(self.whole) + int(growth[-1]))
        pieces = kept + new
        pieces[::2], pieces[1::2] = kept, new
        return rows_of(
            b"".join(pieces), self.byte_splits + growth[starts.searchsorted(self.byte_splits)]
        )


def rows_of(whole: bytes, splits: Any) -> Any:
    """The vector of the strings into which `splits` cuts `whole`."""
    rows = [whole[start:end] for start, end in pairwise(splits.tolist())]
    return np.fromiter(rows, STRING, len(rows))


class CharacterTable:
    """A function from code points to numbers, which is called once for each point that it meets.

    Indexing it with a vector of code points gives their numbers, which must be positive.
    """

    def __init__(self, function: Callable[[int], int], dtype: Any = UINT8) -> None:
        self._function = function
        self._known = np.zeros(MAX_POINT + 2, dtype)  # Only the pages that are used take memory.

    def __getitem__(self, points: Any) -> Any:
        if points.dtype == INT32:  # Whatever is no code point is given as the one after the last.
            points = np.minimum(points.view(UINT32), MAX_POINT + 1)
        numbers = self._known.take(points)
        if np.count_nonzero(numbers) < len(numbers):
            new = list(set(points[numbers == 0].tolist()))
            self._known[new] = list(map(self._function, new))
            numbers = self._known.take(points)
        return numbers


def run_edges(kinds: Any, splits: Any, alone: int | None = None) -> Any:
    """Where each run of equal kinds starts, and where the last one ends.

    No run goes past the end of its row, and a character of the kind `alone` is a run by itself.
    """
    is_edge = np.empty(len(kinds) + 1, BOOL)
    np.not_equal(kinds[1:], kinds[:-1], is_edge[1:-1])
    if alone is not None:
        is_edge[:-1] |= kinds == alone
    is_edge[splits] = True
    return is_edge.nonzero()[0].astype(INT64, copy=False)
