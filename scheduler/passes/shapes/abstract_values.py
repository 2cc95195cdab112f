"""Abstract values: what is known of a value before the run, should it be made at all."""

import math
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import TypeAlias

import numpy as np
from attrs import field, frozen

from devices.dtypes import OPAQUE, DType
from devices.kernels.operands import MAX_RANK, Ints
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.graph.attributes import fingerprint
from scheduler.passes.simplify import MAX_CONSTANT_BYTES

_MAX_EXTENT = 1 << 56  # Past this, NumPy can't even describe an array.


class Unset(Enum):
    ALL = "No item of the list is set."


# The shape of every item that is set, or None if they may differ.
Items: TypeAlias = Ints | Unset | None


@frozen
class AbstractList:
    """What is known of a TensorList. If `items` is, `declared` is the list's own element shape."""

    length: int | None = None
    declared: Shape = UNKNOWN_SHAPE
    items: Items = None


def extent(shape: Ints) -> int:
    """An array's size, or what a reduction over its empty axes would leave."""
    return math.prod(filter(None, shape))


def _if_possible(shape: Ints | None) -> Ints | None:
    if shape and (len(shape) > MAX_RANK or min(shape) < 0 or extent(shape) > _MAX_EXTENT):
        return None
    return shape


@frozen(eq=False)
class AbstractValue:
    """What is known of a tensor, a list or a handle. Each field is None where nothing is."""

    shape: Ints | None = field(default=None, converter=_if_possible)  # Only an array has one.
    value: np.ndarray | None = None
    tensors: AbstractList | None = None
    variable: Ints | None = None  # The trusted shape of the variable that a handle stands for.

    @staticmethod
    def constant(value: np.ndarray) -> "AbstractValue":
        return AbstractValue(value.shape, value)

    @staticmethod
    def of(shape: Ints | None, dtype: DType) -> "AbstractValue":
        return UNKNOWN if shape is None or dtype in OPAQUE else AbstractValue(tuple(shape))

    @property
    def key(self) -> Hashable:
        """A key that is equal for equal knowledge. It is valid only while this object lives."""
        return self.shape, _value_key(self.value), self.tensors, self.variable

    def without_value(self) -> "AbstractValue":
        return self if self.value is None else AbstractValue(self.shape)

    def join(self, other: "AbstractValue") -> "AbstractValue":
        """What is known of a value that may be either."""
        return AbstractValue(
            self.shape if self.shape == other.shape else None,
            self.value if _value_key(self.value) == _value_key(other.value) else None,
            self.tensors and other.tensors and _join_lists(self.tensors, other.tensors),
            self.variable if self.variable == other.variable else None,
        )


AbstractValues: TypeAlias = Sequence[AbstractValue]

UNKNOWN = AbstractValue()


def key_of(values: AbstractValues) -> Hashable:
    return tuple([known.key for known in values])


def join_items(first: Items, second: Items) -> Items:
    if first is Unset.ALL or first == second:
        return second
    return first if second is Unset.ALL else None


def _join_lists(first: AbstractList, second: AbstractList) -> AbstractList:
    length = first.length if first.length == second.length else None
    if first.declared != second.declared:
        return AbstractList(length)
    return AbstractList(length, first.declared, join_items(first.items, second.items))


def _value_key(value: np.ndarray | None) -> Hashable:
    if value is None or value.nbytes > MAX_CONSTANT_BYTES:
        return id(value)
    return fingerprint(value), value.strides  # The order of a sum may follow the strides.
