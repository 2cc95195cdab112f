"""Padding, for those who ask: of lengths that differ, and of a batch to an allowed size.

The values are TensorFlow Serving's, so that a model gives the same answers as it does there.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from devices.errors import Code, Error

# One very long call would be the size of all the rest. A batch that needs more than this is split.
MAX_PADDING_BYTES = 16 << 20

Members: TypeAlias = Sequence[Sequence[Any]]  # The tensors of each call.


def rows_of_filler(rows: int, allowed_sizes: Sequence[int]) -> int:
    return allowed_sizes[bisect_left(allowed_sizes, rows)] - rows if allowed_sizes else 0


def filler(tensors: Sequence[Any], rows: Sequence[int], count: int) -> list[Any]:
    """The tensors of a call that has this one's first row `count` times."""
    return [
        np.broadcast_to(x[0], (count, *x.shape[1:])) if n in rows else x
        for n, x in enumerate(tensors)
    ]


def to_one_length(members: Members, rows: Sequence[int]) -> Members:
    """Pad the ends of the members' rows to the longest, each tensor with its own first element."""
    columns = {n: [tensors[n] for tensors in members] for n in rows}
    longest = {n: (*map(max, zip(*(x.shape[1:] for x in columns[n]), strict=True)),) for n in rows}
    added = sum(
        len(x) * math.prod(longest[n]) * x.itemsize - x.nbytes for n in rows for x in columns[n]
    )
    if added > MAX_PADDING_BYTES:
        raise Error(Code.RESOURCE_EXHAUSTED, f"Padding would take {added:,} bytes.")
    return [
        [_padded(x, longest[n]) if n in longest else x for n, x in enumerate(tensors)]
        for tensors in members
    ]


def _padded(x: Any, lengths: tuple[int, ...]) -> Any:
    if x.shape[1:] == lengths:
        return x
    padded = np.empty((len(x), *lengths), x.dtype)
    padded[...] = x.flat[:1]  # As an array, since NumPy would drop the last zeros of bytes.
    padded[(*map(slice, x.shape),)] = x
    return padded
