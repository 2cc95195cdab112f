"""The size of tensors in a message, and converting large ones without stalling the event loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from typing import Any, TypeVar

import trio
from numpy.typing import NDArray

from scheduler.serving.budget import ITEM_BYTES

R = TypeVar("R")

MAX_BYTES_ON_THE_LOOP = 256 << 10  # So many bytes take about a millisecond to convert.

_converting = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("converting")


def sizes_of(arrays: Iterable[NDArray[Any]]) -> Iterator[int]:
    """Count the arrays' bytes in steps, so that a vast one is refused before its strings are read.

    A value that is repeated, and the other axes of an empty tensor, take no memory but do count.
    """
    for array in arrays:
        has_strings = array.dtype.hasobject
        yield math.prod(filter(None, array.shape)) * (ITEM_BYTES if has_strings else array.itemsize)
        if has_strings:
            yield sum(map(length_hint, array.flat))


def size_of(arrays: Iterable[NDArray[Any]]) -> int:
    return sum(sizes_of(arrays))


async def convert(size: int, conversion: Callable[..., R], *args: Any) -> R:
    """Decode or encode `size` bytes. Large ones take turns on a thread, as each needs the GIL."""
    if size <= MAX_BYTES_ON_THE_LOOP:
        return conversion(*args)
    if (limiter := _converting.get(None)) is None:
        _converting.set(limiter := trio.CapacityLimiter(1))
    async with limiter:
        return await trio.to_thread.run_sync(conversion, *args)
