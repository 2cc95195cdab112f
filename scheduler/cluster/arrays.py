"""An array as bytes and a layout, so that its copy has the same strides.

Strides decide the order in which NumPy adds, and so the last bits of a sum.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from devices.dtypes import UINT8, DType

# A view with more than this between its elements, such as one column of a matrix, is drawn closer.
MAX_BYTES_SENT_PER_BYTE = 4
MAX_BYTES_SENT_ANYWAY = 1 << 16


def memory_of(array: NDArray[Any]) -> tuple[NDArray[np.uint8], tuple[int, ...]]:
    """The bytes that an array of numbers spans, and its strides in them. It must not be empty."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view(UINT8), array.strides
    if _span(array) > max(MAX_BYTES_SENT_PER_BYTE * array.nbytes, MAX_BYTES_SENT_ANYWAY):
        array = _with_narrow_gaps(array)
    lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
    return as_strided(lowest.reshape(1).view(UINT8), (_span(array),), (1,)), array.strides


def array_in(
    memory: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
) -> NDArray[Any]:
    offset = sum([(1 - n) * stride for n, stride in zip(shape, strides, strict=True) if stride < 0])
    return np.ndarray(shape, dtype, memory, offset, strides)


def _span(array: NDArray[Any]) -> int:
    axes = zip(array.shape, array.strides, strict=True)
    return array.itemsize + sum((size - 1) * abs(stride) for size, stride in axes)


def _with_narrow_gaps(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that NumPy walks in the same way: its axes keep their order, direction and gaps."""
    strides = [0] * array.ndim
    old_extent = new_extent = array.itemsize
    for axis in sorted(range(array.ndim), key=lambda axis: abs(array.strides[axis])):
        size, stride = array.shape[axis], array.strides[axis]
        step = new_extent + (array.itemsize if abs(stride) != old_extent else 0)
        strides[axis] = step * int(np.sign(stride))
        if stride and size > 1:
            old_extent, new_extent = abs(stride) * size, step * size
    copy = array_in(np.zeros(new_extent, UINT8), array.dtype, array.shape, tuple(strides))
    copy[...] = array
    return copy
