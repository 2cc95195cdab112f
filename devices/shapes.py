"""Shapes that are partly known, and the limit on the size of a tensor."""

import math
from collections.abc import Sequence
from contextvars import ContextVar

from attrs import frozen

from devices.dtypes import DType, name_of
from devices.errors import Code, Error, invalid

MAX_TENSOR_BYTES = 8 << 30
_STRING_BYTES = 64  # Even if they are all one now, the next op may make an object of each.
# Constant folding lowers this, so that it never builds what a run may not need.
max_tensor_bytes = ContextVar("max_tensor_bytes", default=MAX_TENSOR_BYTES)


@frozen
class Shape:
    """What is known of a shape. `None` stands for an unknown size, or an unknown rank."""

    dims: tuple[int | None, ...] | None = None

    def admits(self, shape: Sequence[int]) -> bool:
        if self.dims is None or self.dims == shape:
            return True
        return len(self.dims) == len(shape) and all(
            dim is None or dim == size for dim, size in zip(self.dims, shape, strict=True)
        )

    def __str__(self) -> str:
        if self.dims is None:
            return "[...]"
        return f"[{', '.join('?' if dim is None else str(dim) for dim in self.dims)}]"


UNKNOWN_SHAPE = Shape()


def checked_shape(sizes: Sequence[int], dtype: DType) -> tuple[int, ...]:
    """Vet sizes that come from data, before memory is taken for them."""
    shape = tuple(map(int, sizes))
    if shape and min(shape) < 0:
        raise invalid(f"The shape {list(shape)} has a negative size.")
    each = _STRING_BYTES if dtype.hasobject else dtype.itemsize
    if math.prod(shape) * each > (limit := max_tensor_bytes.get()):
        raise Error(
            Code.RESOURCE_EXHAUSTED,
            f"A {name_of(dtype)} tensor of shape {list(shape)} is past the limit of "
            f"{in_mebibytes(limit)} for one tensor.",
        )
    return shape


def in_mebibytes(size: int) -> str:
    return f"{size / 2**20:,g} MiB"
