"""Infer the shapes of a graph's values, to weigh its work, to show it, or to trace a call of it.

What is assumed of an open size, or guessed for a `batch`, must never decide a result.
"""

import math
from collections.abc import Hashable
from functools import reduce
from typing import NamedTuple

from attrs import define, field

from devices.dtypes import OPAQUE
from devices.kernels.operands import Ints
from devices.shapes import Shape
from scheduler.graph.graph import Body, Graph, callees
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG
from scheduler.ops.calls import WHILES, is_plain_call, is_true
from scheduler.ops.composites import NUMPY
from scheduler.ops.deadness import ENTERS, EXITS, FRAME, NEXT_ITERATIONS
from scheduler.passes import loops
from scheduler.passes.fold import Folder
from scheduler.passes.inline import MAX_DEPTH
from scheduler.passes.shapes.abstract_values import UNKNOWN, AbstractValue, AbstractValues, key_of
from scheduler.passes.shapes.rules import infer_outputs

MAX_VERSIONS = 8  # Any further calls of one callee are told nothing about their arguments.
ASSUMED_TRIPS = 10

_NO_LIMIT = 2**31 - 1  # What TensorFlow writes for a loop with no maximum of its own.
_CROSSINGS = ENTERS | EXITS | NEXT_ITERATIONS


class OpenSizes(NamedTuple):
    """What is assumed of the sizes that a function leaves open."""

    batch: int  # The first axis.
    other: int

    def fill(self, shape: Shape) -> AbstractValue:
        if shape.dims is None:
            return UNKNOWN
        assumed = (self.other if axis else self.batch for axis in range(len(shape.dims)))
        return AbstractValue(
            tuple(a if d is None else d for a, d in zip(assumed, shape.dims, strict=True))
        )


SMALL = OpenSizes(batch=1, other=32)
LARGE = OpenSizes(batch=8, other=64)  # Inference runs kernels at this size.


# A call's callees, each inferred for the arguments that it is given, and how often it runs.
Callees = dict[Body, tuple["InferredGraph", int]]


@define(eq=False)
class InferredGraph:
    """A graph with the abstract value of each of its tensors, for some abstract arguments."""

    graph: Graph
    values: dict[Output, AbstractValue]
    calls: dict[str, Callees] = field(factory=dict)  # By the name of the call.

    @property
    def arguments(self) -> list[AbstractValue]:
        return [self.values[Output(name)] for name in self.graph.parameters]

    @property
    def results(self) -> list[AbstractValue]:
        return [self.values[value] for value in self.graph.results]

    def shape(self, value: Output) -> Ints:
        return self.values[value].shape or ()

    def size(self, value: Output) -> int:
        """A tensor's size in bytes. One of unknown shape counts as a scalar."""
        dtype = self.graph.dtype(value)
        return 0 if dtype in OPAQUE else math.prod(self.shape(value)) * dtype.itemsize


class ShapeInference:
    """The abstract interpreter. Given a `batch`, it guesses the shapes that it can't infer."""

    def __init__(self, batch: int | None = None) -> None:
        self._batch = batch
        self._folder = Folder()
        self._versions: dict[Body, dict[Hashable, InferredGraph]] = {}
        self._callers: list[Body] = []

    def infer(self, graph: Graph, arguments: AbstractValues) -> InferredGraph:
        inferred = InferredGraph(graph, {})
        given = dict(zip(graph.parameters, arguments, strict=False))
        for node in graph.nodes:
            inputs = [inferred.values[value] for value in node.inputs]
            outputs: AbstractValues
            if node.schema is ARG:
                outputs = [given.get(node.name, UNKNOWN)]
            elif node.schema.name in _CROSSINGS:
                outputs = [inputs[0].without_value()]
            elif node.schema is NUMPY:
                outputs = self.infer(node.attrs["composite"].definition, inputs).results
            elif node.schema.waits:
                outputs = self._called(node, inputs, inferred.calls.setdefault(node.name, {}))
            else:
                dtypes = [*map(graph.dtype, node.inputs)]
                outputs = infer_outputs(node, inputs, dtypes, self._folder)
            if self._batch and not inferred.calls.get(node.name):
                outputs = _guessed(node, inputs, outputs, self._batch)
            inferred.values.update(zip(node.outputs, outputs, strict=True))
        return inferred

    def _called(self, node: Node, inputs: AbstractValues, calls: Callees) -> AbstractValues:
        bodies = [*callees(node)]
        is_too_deep = len(self._callers) >= MAX_DEPTH or any(b in self._callers for b in bodies)
        if not bodies or is_too_deep or node.schema.name == "RemoteCall":
            return [UNKNOWN] * len(node.dtypes)
        if node.schema.name in WHILES:
            return self._while(node.attrs["cond"], node.attrs["body"], inputs, calls)
        if node.schema is FRAME:
            return self._frame(node, inputs, calls)
        if taken := taken_branch(node, inputs):
            bodies = [taken]
        arguments = inputs if is_plain_call(node) else inputs[1:]
        calls |= {body: (self._version(body, arguments), 1) for body in bodies}
        each_result = zip(*(callee.results for callee, _ in calls.values()), strict=True)
        return [reduce(AbstractValue.join, outputs) for outputs in each_result]

    def _while(
        self, cond: Body, body: Body, initial: AbstractValues, calls: Callees
    ) -> AbstractValues:
        unchanged = set(loops.invariants(body.graph).values())
        state = [
            known if n in unchanged else known.without_value() for n, known in enumerate(initial)
        ]
        while True:
            iteration = self._version(body, state)
            joined = [*map(self._either, state, iteration.results)]
            if key_of(joined) == key_of(state):
                break
            state = joined
        trips = _trips(self._version(cond, initial))
        calls |= {cond: (self._version(cond, state), trips), body: (iteration, trips)}
        return state

    def _frame(self, node: Node, entering: AbstractValues, calls: Callees) -> AbstractValues:
        """The outputs of a Frame. When guessing, each variable keeps its entering shape."""
        body, carried = node.attrs["iteration"], node.attrs["carried"]
        graph: Graph = body.graph
        given = dict(zip(graph.parameters[carried:], entering, strict=True))
        for merge in (n for n in graph.nodes if self._batch and n.schema.name.endswith("Merge")):
            if first := next((given[v.node] for v in merge.inputs if v.node in given), None):
                given = {value.node: first for value in merge.inputs} | given
        iteration = self._version(body, [given.get(name, UNKNOWN) for name in graph.parameters])
        calls[body] = (iteration, ASSUMED_TRIPS)
        return iteration.results[carried:]

    def _either(self, before: AbstractValue, after: AbstractValue) -> AbstractValue:
        """Join two trips' values of a loop variable. When guessing, it keeps its first shape."""
        joined = before.join(after)
        return (
            AbstractValue(before.shape) if self._batch and joined.shape != before.shape else joined
        )

    def _version(self, body: Body, arguments: AbstractValues) -> InferredGraph:
        versions = self._versions.setdefault(body, {})
        if len(versions) >= MAX_VERSIONS and key_of(arguments) not in versions:
            arguments = [UNKNOWN] * len(arguments)
        if (key := key_of(arguments)) not in versions:
            self._callers.append(body)
            versions[key] = self.infer(body.graph, arguments)
            self._callers.pop()
        return versions[key]


def taken_branch(node: Node, inputs: AbstractValues) -> Body | None:
    """The branch that an If or a Case takes, if its choice is a known scalar."""
    if is_plain_call(node) or (choice := inputs[0].value) is None or choice.ndim:
        return None
    if branches := node.attrs.get("branches"):
        taken: Body = branches[int(choice) if 0 <= choice < len(branches) else -1]
    else:
        taken = node.attrs["then_branch" if is_true(choice) else "else_branch"]
    return taken


def _trips(first_test: InferredGraph) -> int:
    """Estimate a loop's trips from a comparison with a limit, supposing that it counts by ones."""
    counts = []
    for node in (node for node in first_test.graph.nodes if node.op in ("Less", "LessEqual")):
        start, limit = (_count(first_test.values[value]) for value in node.inputs)
        if start is not None and limit is not None and limit < _NO_LIMIT:
            counts.append(max(limit - start + (node.op == "LessEqual"), 0))
    return min(counts, default=ASSUMED_TRIPS)


def _count(known: AbstractValue) -> int | None:
    value = known.value
    return int(value) if value is not None and not value.ndim and value.dtype.kind == "i" else None


def _guessed(
    node: Node, inputs: AbstractValues, outputs: AbstractValues, batch: int
) -> AbstractValues:
    """Guess each unknown output's shape from that of an input, or from a product's weights."""
    if not inputs or all(known.shape is not None for known in outputs) or "Gather" in node.op:
        return outputs
    shape = inputs[0].shape
    if node.schema.elementwise:
        shape = max((f.shape for f in inputs if f.shape), key=math.prod, default=None)
    elif node.schema.name == "MatMul" and (weights := inputs[1].shape) and len(weights) == 2:
        shape = (batch, weights[not node.attrs["transpose_b"]])
    return [
        AbstractValue(shape) if known.shape is None and dtype not in OPAQUE else known
        for known, dtype in zip(outputs, node.dtypes, strict=True)
    ]
