"""Tensors while they are being planned: strided views of buffers that have no address yet."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from attrs import define, frozen
from numpy.typing import NDArray

from devices.dtypes import DType
from scheduler.compiler.native.symbols import (
    Size,
    ceil_div,
    equal,
    exact_quotient,
    is_static,
    typical,
)

Ints: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = tuple[Size, ...]

ALIGNMENT = 64


class Computed(NamedTuple):
    """An array that follows from a call's shapes, and is made once for each set of them."""

    function: Callable[..., NDArray[Any]]
    operands: Sizes


@define(eq=False)
class Buffer:
    """Scratch, unless one of the optional fields says where else its elements are."""

    dtype: DType
    size: Size
    value: NDArray[Any] | None = None  # A constant's, flat.
    computed: Computed | None = None
    items: NDArray[Any] | None = None  # If it is computed and short: each element, as a Size.
    # An argument's position, or the array that owns a constant's memory.
    source: int | NDArray[Any] | None = None
    is_steady: bool = False  # The same from call to call, and so worth packing.
    parent: "Buffer | None" = None  # The same elements, but shifted by an index found at run time.
    depth: int = 0  # How many loops and branches lie around the steps that write it.

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def root(self) -> "Buffer":
        return self.parent.root if self.parent else self

    @property
    def is_scratch(self) -> bool:
        return self.source is None and self.computed is None and self.parent is None


@frozen
class View:
    """A strided view of a buffer. Strides and offset count elements; a unit axis has no stride.

    A size that is a symbol is never zero: a call that makes it so gets a plan in which it is 0.
    """

    buffer: Buffer
    shape: Sizes
    strides: Sizes
    offset: Size = 0

    @staticmethod
    def whole(buffer: Buffer, shape: Sequence[Size]) -> "View":
        return View(buffer, (), ()).restrided(shape, _c_strides(shape))

    @staticmethod
    def of(value: Any) -> "View":
        """A constant, as a view of the array that owns its memory where that can be."""
        owner = array = np.asarray(value)
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        start = array.ctypes.data - owner.ctypes.data if owner is not array else 0
        is_odd = any(step % array.itemsize for step in (start, *array.strides))
        if is_odd or owner.dtype != array.dtype or not owner.flags.forc:
            return View.of(array.copy())
        buffer = Buffer(array.dtype, owner.size, owner.ravel("K"), source=owner, is_steady=True)
        strides = [step // array.itemsize for step in array.strides]
        return View(buffer, (), ()).restrided(array.shape, strides, start // array.itemsize)

    @staticmethod
    def of_sizes(sizes: Any, dtype: DType) -> "View":
        """A short tensor whose elements are known, though some may be symbols."""
        items = np.array(sizes, object)
        view = View.computed(items.shape, dtype, partial(_listed, dtype), *items.flat)
        if view.buffer.computed:
            view.buffer.items = items.ravel()
        return view

    @staticmethod
    def computed(
        shape: Sequence[Size], dtype: DType, function: Callable[..., NDArray[Any]], *operands: Size
    ) -> "View":
        """A view of `function(*operands)`, which gives elements of this dtype in C order."""
        if is_static(*operands, *shape):
            return View.of(function(*operands).reshape(shape))
        buffer = Buffer(dtype, math.prod(shape), computed=Computed(function, operands))
        return View.whole(buffer, shape)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_steady(self) -> bool:
        """Whether it is the same part of the same weight in every call."""
        return self.buffer.is_steady and is_static(*self.shape, *self.strides, self.offset)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == View.whole(self.buffer, self.shape).strides

    @property
    def has_contiguous_rows(self) -> bool:
        return bool(self.strides[-1] == 1 or self.shape[-1] == 1)

    @property
    def order(self) -> list[int]:
        """The axes, from the one that moves furthest in memory. Those that don't move stay put."""
        steps = [abs(typical(stride)) for stride in self.strides]
        moving = [axis for axis, step in enumerate(steps) if step]
        ordered = iter(sorted(moving, key=lambda axis: -steps[axis]))
        return [next(ordered) if step else axis for axis, step in enumerate(steps)]

    @property
    def is_whole(self) -> bool:
        """Whether it has each of its buffer's elements once, in order."""
        return self.size == self.buffer.size and self == View.whole(self.buffer, self.shape)

    @property
    def constant(self) -> NDArray[Any] | None:
        if self.buffer.value is None or not self.is_steady:
            return None
        return strided(self.buffer.value, self.shape, self.strides, self.offset)

    @property
    def known(self) -> NDArray[Any] | None:
        """The elements, if planning knows them. Where some are symbols, the array holds objects."""
        items = self.buffer.items
        if items is None or not is_static(*self.shape, *self.strides, self.offset):
            return self.constant
        places = strided(np.arange(items.size), self.shape, self.strides, self.offset)
        own: NDArray[Any] = items[places.ravel()].reshape(self.shape)
        return own.astype(self.dtype) if is_static(*own.flat) else own

    def restrided(self, shape: Sequence[Size], strides: Sequence[Size], moved: Size = 0) -> "View":
        if 0 in shape:
            return View(self.buffer, tuple(shape), (0,) * len(shape))
        steps = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        return View(self.buffer, tuple(shape), tuple(steps), self.offset + moved)

    def broadcast(self, shape: Sequence[Size]) -> "View":
        if tuple(shape) == self.shape:
            return self
        if (added := len(shape) - self.rank) < 0:
            raise ValueError(f"Cannot broadcast {list(self.shape)} to {list(shape)}.")
        strides: list[Size] = [0] * added
        for own, stride, size in zip(self.shape, self.strides, shape[added:], strict=True):
            if own != 1 and equal(own, size):
                strides.append(stride)
            elif equal(own, 1):
                strides.append(0)
            else:
                raise ValueError(f"Cannot broadcast {list(self.shape)} to {list(shape)}.")
        return self.restrided(shape, strides)

    def transpose(self, order: Sequence[int]) -> "View":
        return self.restrided([self.shape[a] for a in order], [self.strides[a] for a in order])

    def move_axis(self, source: int, target: int) -> "View":
        order = list(range(self.rank))
        order.insert(target % self.rank, order.pop(source))
        return self.transpose(order)

    def with_axis(self, axis: int, size: Size = 1, stride: Size = 0) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, size)
        strides.insert(axis, stride)
        return self.restrided(shape, strides)

    def span(self, axis: int, start: Size, count: Size, step: Size = 1) -> "View":
        """Take `count` positions along an axis. Only a step's target may have a symbol of zero."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def part(self, axis: int, start: Size, stop: Size, step: Size = 1) -> "View":
        """Take a `range` of positions along an axis, each of which is within it."""
        count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
        return self.span(axis, start, count if count > 0 else 0, step)

    def sliced(self, axis: int, selection: slice) -> "View":
        """Slice an axis as Python slices a list."""
        size, step = self.shape[axis], 1 if selection.step is None else selection.step
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def position(given: Size, default: Size) -> Size:
            if given is None:
                return default
            return max(given + size, low) if given < 0 else min(given, high)

        start, stop = (low, high) if step > 0 else (high, low)
        start, stop = position(selection.start, start), position(selection.stop, stop)
        return self.part(axis, start, stop, step)

    def row(self, index: Size) -> "View":
        return self.restrided(self.shape[1:], self.strides[1:], index * self.strides[0])

    def reshape(self, shape: Sequence[Size]) -> "View | None":
        """The same elements in another shape, or None if no strides express it in every call."""
        if tuple(shape) == self.shape:
            return self
        if self.is_contiguous:
            return self.restrided(shape, _c_strides(shape))
        runs = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            while (rest := exact_quotient(left, size)) is None:
                if not runs or (left != 1 and runs[-1][1] != left * stride):
                    return None
                length, step = runs.pop()
                left, stride = left * length, step if left == 1 else stride
            strides.append(stride)
            left, stride = rest, stride * size
        return self.restrided(shape, strides[::-1])


def broadcast_shapes(*shapes: Sizes) -> Sizes:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in dict.fromkeys(shapes):
        for axis, size in enumerate(shape, rank - len(shape)):
            wide = result[axis]
            if wide == 1:
                result[axis] = size
            elif size != 1 and equal(size, wide):
                result[axis] = size if is_static(size) else wide
            elif not equal(size, 1):
                if not equal(wide, 1):
                    raise ValueError("Its inputs don't broadcast together.")
                result[axis] = size
    return tuple(result)


def strided(flat: NDArray[Any], shape: Ints, strides: Ints, offset: int) -> NDArray[Any]:
    """A strided view of `flat`, which NumPy checks to lie within it."""
    steps = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, steps)


def aligned_empty(shape: Ints, dtype: DType) -> NDArray[Any]:
    """Vectors that straddle two cache lines take twice as long to load."""
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)


def _c_strides(shape: Sequence[Size]) -> list[Size]:
    strides: list[Size] = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def _listed(dtype: DType, *items: Any) -> NDArray[Any]:
    return np.array(items, dtype)
