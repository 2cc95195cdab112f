"""Layouts: how a value of a batch is related to the values that its members would have alone."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from attrs import define, frozen

from devices.dtypes import DType
from devices.kernels.operands import Ints
from scheduler.graph.nodes import Node
from scheduler.passes.shapes.abstract_values import AbstractValue, key_of

PROBES = (2, 3)  # They are coprime, and neither broadcasts.


class Whole(Enum):
    """The layouts that have no axis of rows."""

    SHARED = auto()  # It is the same for the batch as for each member.
    SIZES = auto()  # Each integer is a constant, or a constant times the number of rows.
    EVERY = auto()  # Where it is true for the batch, it is true for each member.
    BLANK = auto()  # It is a list with no item set.
    DEAD = auto()  # It is in a branch that is never taken.


SHARED, SIZES, EVERY, BLANK, DEAD = Whole


@frozen
class Rows:
    """The members' values lie one after another along an axis, of a list's items if it is one.

    After a reshape, the axis may run through all the rows `outer` times.
    """

    axis: int
    outer: int = 1


@frozen
class Mixed:
    """One member's part of it may depend on the other members, from this node on."""

    node: Node
    why: str


Layout: TypeAlias = Whole | Rows | Mixed


class Unshown(Exception):
    """Raised by a rule that can't show its outputs' layouts. The message follows the op's name."""

    def __init__(self, why: str = "may mix the rows") -> None:
        super().__init__(why)


def require(condition: object, *why: str) -> None:
    if not condition:
        raise Unshown(*why)


@frozen(eq=False)
class Value:
    """A layout, and what shape inference knows of the value for each probe."""

    layout: Layout
    probes: Sequence[AbstractValue]

    @property
    def key(self) -> Any:
        return self.layout, key_of(self.probes)

    @property
    def shapes(self) -> list[Ints]:
        """Its shape for each probe, or that of its items if it is a list."""
        found = [known.tensors.items if known.tensors else known.shape for known in self.probes]
        shapes = [shape for shape in found if isinstance(shape, tuple)]
        require(len(shapes) == len(PROBES), "has a value whose shape is not known for every batch")
        return shapes

    @property
    def shape(self) -> Ints:
        return self.shapes[0]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def arrays(self) -> list[np.ndarray]:
        arrays = [known.value for known in self.probes if known.value is not None]
        require(len(arrays) == len(PROBES), "has an axis or a size that only a run can tell")
        return arrays

    @property
    def ints(self) -> list[int]:
        """The elements of a constant, such as a list of axes."""
        require(self.layout is SHARED)
        return [*map(int, self.arrays[0].flat)]

    @property
    def growing_axis(self) -> int:
        """The one axis whose size is proportional to the batch's. The others' must be constant."""
        first, second = self.shapes
        require(len(first) == len(second) and all(first))
        axes = [axis for axis, size in enumerate(first) if size != second[axis]]
        require(len(axes) == 1 and first[axes[0]] * PROBES[1] == second[axes[0]] * PROBES[0])
        return axes[0]

    @property
    def per_row(self) -> int:
        """How many positions on its growing axis each row has."""
        return self.shape[self.growing_axis] // PROBES[0]

    def join(self, other: "Value", node: Node) -> "Value":
        """What is known of a value that `node` may take from either."""
        if DEAD in (self.layout, other.layout):
            return other if self.layout is DEAD else self
        probes = [*map(AbstractValue.join, self.probes, other.probes)]
        layouts = [*dict.fromkeys(v.layout for v in (self, other) if v.layout is not BLANK)]
        mixed = [layout for layout in layouts if isinstance(layout, Mixed)]
        if len(layouts) > 1 and not mixed:
            mixed = [Mixed(node, "has a value whose rows are not always in the same place")]
        return Value((*mixed, *layouts, BLANK)[0], probes)


@define
class Step:
    """A node with its abstract inputs, and its outputs' shapes. A rule gives their layouts."""

    node: Node
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    dtypes: Sequence[DType] = ()  # Those of the inputs.

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node.attrs.get(name, default)

    def require_shared(self, inputs: slice, *or_else: Whole) -> None:
        require(all(value.layout in (SHARED, *or_else) for value in self.inputs[inputs]))


# It gives the layout of all the outputs, or the outputs themselves.
Rule: TypeAlias = Callable[[Step], Layout | Sequence[Value]]


def rows_of(value: Value) -> Rows:
    if not isinstance(value.layout, Rows):
        raise Unshown
    return value.layout
