"""Tensors with operators, so that a rule reads as the formula that it is."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from devices.dtypes import COMPLEX, INEXACT, INT32, DType
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node, Output
from scheduler.passes.gradients.broadcasting import Broadcasts


class Tape(GraphBuilder):
    """A graph that is being differentiated: the forward nodes, and then the gradient's."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.broadcasts = Broadcasts()

    def add(self, node: Node) -> Node:
        node = super().add(node)
        self.broadcasts.note(node)
        return node

    def copy(self, graph: Graph) -> list["Expr"]:
        """Start with a graph's nodes, under their own names. Return its parameters."""
        parameters = [self.argument(graph[name].dtypes[0], name) for name in graph.parameters]
        for node in graph.nodes[len(parameters) : -1]:
            self.add(node)
        return parameters

    def argument(self, dtype: DType, name: str = "arg") -> "Expr":
        return Expr(self, self.parameter(name, dtype))

    def values(self, outputs: Sequence[Output]) -> list["Expr"]:
        return [Expr(self, output) for output in outputs]

    def literal(self, value: Any, dtype: DType = INT32) -> "Expr":
        return Expr(self, self.constant(np.array(value, dtype)))

    def apply(self, op: str, /, *inputs: "Expr", **attrs: Any) -> list["Expr"]:
        """Add a node, and return all its outputs."""
        return self.values(self.op(op, [value.output for value in inputs], **attrs).outputs)

    def nodes_since(self, count: int) -> list[Node]:
        """The nodes that were added after the first `count`."""
        return [*islice(reversed(self.nodes.values()), len(self.nodes) - count)][::-1]


def _operator(op: str, *, reflected: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def apply(self: "Expr", other: Any) -> "Expr":
        other = other if isinstance(other, Expr) else self.literal(other)
        return self.tape.apply(op, *((other, self) if reflected else (self, other)))[0]

    return apply


@frozen(eq=False)
class Expr:
    """A tensor on a tape. Beside an operator, a Python number takes the tensor's dtype."""

    tape: Tape
    output: Output

    __add__ = __radd__ = _operator("AddV2")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("RealDiv"), _operator("RealDiv", reflected=True)
    __mod__, __pow__, __and__ = _operator("FloorMod"), _operator("Pow"), _operator("LogicalAnd")
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")
    equals = _operator("Equal")
    __iter__ = None  # Python would otherwise iterate by indexing, without end.

    def __neg__(self) -> "Expr":
        return ops.Neg(self)

    def __getitem__(self, index: "int | Expr | slice") -> "Expr":
        """Index or slice the first axis, with Python's integers or int32 scalars."""
        bounds = (index.start, index.stop) if isinstance(index, slice) else (index, index + 1)
        begin, end = (ops.Pack(b) if isinstance(b, Expr) else [b or 0] for b in bounds)
        return ops.StridedSlice(
            self,
            begin,
            end,
            [1],
            end_mask=int(bounds[1] is None),
            shrink_axis_mask=int(not isinstance(index, slice)),
        )

    @property
    def dtype(self) -> DType:
        return self.tape.dtype(self.output)

    @property
    def known(self) -> NDArray[Any] | None:
        """The value, if it is a constant."""
        node = self.tape.nodes[self.output.node]
        return node.attrs["value"] if node.op == "Const" else None

    @property
    def shape(self) -> "Expr":
        return ops.Shape(self)

    def literal(self, value: Any) -> "Expr":
        """A constant of the same dtype."""
        return self.tape.literal(value, self.dtype)

    def astype(self, dtype: DType) -> "Expr":
        return self if dtype == self.dtype else ops.Cast(self, DstT=dtype)

    def conj(self) -> "Expr":
        return ops.Conj(self) if self.dtype in COMPLEX else self


class _Ops:
    """`ops.Sum(x, [0], keep_dims=True)` adds a node to the inputs' tape, and is its first output.

    Python's integers become int32, and its floats take the dtype of the first inexact input.
    """

    def __getattr__(self, op: str) -> Callable[..., Expr]:
        def apply(*inputs: Any, **attrs: Any) -> Expr:
            given = [value for value in inputs if isinstance(value, Expr)]

            def converted(value: Any) -> Expr:
                if isinstance(value, float):
                    return next(other for other in given if other.dtype in INEXACT).literal(value)
                return value if isinstance(value, Expr) else given[0].tape.literal(value)

            return given[0].tape.apply(op, *map(converted, inputs), **attrs)[0]

        return apply


ops = _Ops()


def body_of(name: str, dtypes: Sequence[DType], compute: Callable[..., Sequence[Expr]]) -> Body:
    """The function that `compute(tape, *arguments)` writes. All its calls run."""
    tape = Tape(name)
    results = compute(tape, *map(tape.argument, dtypes))
    calls = [node.name for node in tape.nodes.values() if node.schema.waits]
    return Body.of(tape.finish([value.output for value in results], calls))


def call(tape: Tape, body: Body, arguments: Sequence[Expr]) -> list[Expr]:
    return tape.apply("StatefulPartitionedCall", *arguments, f=body, Tout=body.output_dtypes)


def only_where(condition: Expr, value: Expr) -> Expr:
    """Mask a value with zeros. Unlike a product, this also clears an infinity or a NaN."""
    return ops.SelectV2(condition, value, value.literal(0))


def except_where(condition: Expr, value: Expr) -> Expr:
    return ops.SelectV2(condition, value.literal(0), value)


def concat(*parts: Expr | Sequence[int]) -> Expr:
    """Join tensors, or vectors of Python's integers, along the first axis."""
    return ops.ConcatV2(*parts, 0)


def stitch(indices: Sequence[Expr], parts: Sequence[Expr]) -> Expr:
    """Put rows where their indices say. Of those with one index, the last stays."""
    return ops.DynamicStitch(*indices, *parts, N=len(parts))


def sum_all(value: Expr) -> Expr:
    return ops.Sum(value, ops.Range(0, ops.Rank(value), 1))


def sum_to(value: Expr, shape: Expr) -> Expr:
    """Undo the broadcasting of a tensor of this shape."""
    return ops.Reshape(ops.Sum(value, ops.BroadcastGradientArgs(shape, value.shape)), shape)


def positions(shape: Expr) -> Expr:
    """A tensor of this shape whose elements count up from zero."""
    return ops.Reshape(ops.Range(0, ops.Prod(shape, 0), 1), shape)
