"""What lists, optionals and TensorArrays do with the tensors that they hold."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self, cast

import numpy as np
from attrs import frozen

from devices.dtypes import STRING, Opaque, Resource, Variant, name_of
from devices.errors import Code, Error, invalid
from devices.kernels.operands import Ints, check_min_rank, integers, zeros
from devices.shapes import Shape, checked_shape

# Each element is a Python object, so this bounds the time that one op can take.
MAX_ELEMENTS = 1 << 22


class Container(Variant):
    """A variant that holds tensors, which may be containers in their turn."""

    __slots__ = ()

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The same structure, with `function` applied to each tensor that it holds."""
        raise NotImplementedError

    def zeros_like(self) -> Self:
        return self.map(_zeros_like)


@frozen(eq=False)
class Variants(Container):
    """A tensor of variants, such as a ragged tensor's rows. Few ops but those of lists take one."""

    items: tuple[Any, ...]  # Its slices along the first axis.

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return (len(self.items), *(self.items[0].shape if self.items else ()))

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def size(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    def map(self, function: Callable[[Any], Any]) -> "Variants":
        return Variants(tuple(map(function, self.items)))


def _zeros_like(element: Any) -> Any:
    if isinstance(element, Variant):
        return element.zeros_like()
    if isinstance(element, Resource):
        raise invalid("A resource has no zero.")
    return zeros(element.shape, element.dtype)


def add(a: Any, b: Any) -> Any:
    if a.dtype != b.dtype or a.shape != b.shape or a.dtype == STRING:
        raise invalid(f"Cannot add the elements {describe(a)} and {describe(b)}.")
    return a + b


def frozen_copy(value: Any) -> Any:
    """A read-only copy that shares no array with `value`, however deeply it is nested."""
    if isinstance(value, Opaque):
        return value.map(frozen_copy) if isinstance(value, Container) else value
    if _is_immutable(value):
        return value.view()
    array = np.array(value, order="C")
    array.setflags(write=False)
    return array


def _is_immutable(value: Any) -> bool:
    """Whether an array is the whole of a bytes object, as one read from a checkpoint is."""
    memory = value
    while isinstance(memory, np.ndarray):
        memory = memory.base
    return type(memory) is bytes and len(memory) == value.nbytes and value.flags.c_contiguous


def describe(value: Any) -> str:
    return f"{name_of(value.dtype)}{list(value.shape)}"


def checked_count(count: int) -> int:
    """Vet a number of elements that comes from data."""
    if count < 0:
        raise invalid(f"The number of elements must not be negative, but is {count}.")
    if count > MAX_ELEMENTS:
        raise Error(
            Code.RESOURCE_EXHAUSTED,
            f"{count} elements are past the limit of {MAX_ELEMENTS} for a list or TensorArray.",
        )
    return count


def merge_shapes(a: Shape, b: Shape) -> Shape:
    """All that is known of a shape that is both `a` and `b`."""
    if a.dims is None:
        return b
    if b.dims is None or a.dims == b.dims:
        return a
    pairs = list(zip(a.dims, b.dims, strict=False))
    if len(a.dims) != len(b.dims) or any(x != y and None not in (x, y) for x, y in pairs):
        raise invalid(f"The element shapes {a} and {b} are incompatible.")
    return Shape(tuple(y if x is None else x for x, y in pairs))


def full_sizes(shape: Shape) -> Ints | None:
    """The sizes, if all of them are known."""
    return None if shape.dims is None or None in shape.dims else cast(Ints, shape.dims)


def element_sizes(shape: Shape) -> Ints:
    """The sizes that an element has when it is not set."""
    if (sizes := full_sizes(shape)) is None:
        raise invalid(
            f"The element shape {shape} is not fully known, and no element that is set shows it. "
            "Give the full shape when creating the list or TensorArray."
        )
    return sizes


def unstack(tensor: Any) -> list[Any]:
    check_min_rank(tensor, 1, "tensor")
    if isinstance(tensor, Variants):
        return list(tensor.items)
    # The ellipsis keeps a string an array.
    return [tensor[row, ...] for row in range(checked_count(len(tensor)))]


def rows_at(tensor: Any, indices: Any) -> list[tuple[int, Any]]:
    """Each row of `tensor`, after the index that it is scattered to."""
    rows = unstack(tensor)
    if indices.shape != (len(rows),):
        raise invalid(f"There are {len(rows)} rows, but indices of shape {list(indices.shape)}.")
    return list(zip(indices.tolist(), rows, strict=True))


def split(tensor: Any, lengths: Any) -> list[Any]:
    """Consecutive pieces of `tensor`, with these numbers of rows."""
    check_min_rank(tensor, 1, "tensor")
    checked_count(lengths.size)
    sizes, rows = integers(lengths, "lengths"), len(tensor)
    if sum(sizes) != rows or min(sizes, default=0) < 0:
        raise invalid(f"Cannot split {rows} rows into the lengths {list(sizes)!r:.80}.")
    return [tensor[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def stack(elements: Sequence[Any]) -> Any:
    """One or more elements of one shape, along a new first axis."""
    first = elements[0]
    if len(shapes := {element.shape for element in elements}) > 1:
        raise invalid(f"Cannot stack elements of the shapes {sorted(map(list, shapes))!r:.80}.")
    if isinstance(first, Variant):
        return Variants(tuple(elements))
    shape = checked_shape((len(elements), *first.shape), first.dtype)
    return np.concatenate(elements, axis=0 if first.ndim else None).reshape(shape)
