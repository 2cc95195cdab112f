"""A captured array as a constant: read-only, and able to take traced indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.tracing import trees
from scheduler.tracing.tracer import Tracer, lowered

_MIN_BYTES_TO_VIEW = 1 << 16  # Smaller arrays are compared sooner as copies of their bytes.


class ConstantArray(np.ndarray[Any, Any]):
    """An ndarray that also takes tracers where NumPy has no protocol, as in `table[ids]`."""

    def __getitem__(self, key: Any) -> Any:
        return lowered("get_item", self, key) if _is_traced(key) else super().__getitem__(key)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if _is_traced(indices):
            return lowered("call", np.take, (self, indices, axis), {"out": out, "mode": mode})
        return super().take(indices, axis, out, mode)

    def searchsorted(self, v: Any, side: Any = "left", sorter: Any = None) -> Any:
        return np.searchsorted(np.asarray(self), v, side, sorter)

    def dot(self, b: Any, out: Any = None) -> Any:
        return np.dot(self, b, out=out)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context, False)


def _is_traced(key: Any) -> bool:
    parts = trees.flatten(key)[0]
    ends = [end for p in parts if type(p) is slice for end in (p.start, p.stop, p.step)]
    return any(isinstance(part, Tracer) for part in (*parts, *ends))


def as_constant_array(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view of an array if nothing can change it, and otherwise a read-only copy."""
    if not is_frozen(array):
        array = array.copy("K")
        array.flags.writeable = False
    return array.view(ConstantArray) if type(array) in (np.ndarray, np.memmap) else array


def is_frozen(array: Any) -> bool:
    """Whether an array is read-only, and is no view of memory that something else may write."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return array is None or memoryview(array).readonly
    except TypeError:  # The memory belongs to another library's array.
        return False


def have_same_contents(first: Any, second: Any) -> bool:
    """Whether two arrays are equal to the bit, or hold the very same objects."""
    is_large = first.nbytes >= _MIN_BYTES_TO_VIEW and first.dtype.itemsize in (1, 2, 4, 8)
    if not is_large or first.dtype.hasobject or isinstance(first, np.ma.MaskedArray):
        return bool(first.tobytes() == second.tobytes())
    words = f"u{first.dtype.itemsize}"
    return np.array_equal(np.asarray(first).view(words), np.asarray(second).view(words))
