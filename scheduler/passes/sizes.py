"""The shapes of a graph's values, to weigh its work, to show it, or to trace a call of it.

What is assumed of an open size, or guessed for a `batch`, must never decide a result.
"""

import math
from collections.abc import Hashable, Sequence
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
from scheduler.ops.deadness import ENTERS, EXITS, FRAME, NEXT_ITERATIONS
from scheduler.passes import loops
from scheduler.passes.facts import UNKNOWN, Fact, key_of
from scheduler.passes.infer import Inference
from scheduler.passes.inline import MAX_DEPTH

MAX_VERSIONS = 8  # Of one callee. Further calls of it are told nothing about their arguments.
ASSUMED_TRIPS = 10

_NO_LIMIT = 2**31 - 1  # What TensorFlow writes for a loop with no maximum of its own.
_CROSSINGS = ENTERS | EXITS | NEXT_ITERATIONS


class OpenSizes(NamedTuple):
    """What is assumed of the sizes that a function leaves open."""

    batch: int  # The first axis.
    other: int

    def fill(self, shape: Shape) -> Fact:
        if shape.dims is None:
            return UNKNOWN
        assumed = (self.other if axis else self.batch for axis in range(len(shape.dims)))
        return Fact(tuple(a if d is None else d for a, d in zip(assumed, shape.dims, strict=True)))


SMALL = OpenSizes(batch=1, other=32)
LARGE = OpenSizes(batch=8, other=64)  # Inference runs kernels at this size.


@define(eq=False)
class Sized:
    """A graph for some arguments."""

    graph: Graph
    facts: dict[Output, Fact]
    # For each call, its callees for the arguments that it gives them, and how often each runs.
    calls: dict[str, dict[Body, tuple["Sized", int]]] = field(factory=dict)

    @property
    def arguments(self) -> list[Fact]:
        return [self.facts[Output(name)] for name in self.graph.parameters]

    @property
    def results(self) -> list[Fact]:
        return [self.facts[value] for value in self.graph.results]

    def shape(self, value: Output) -> Ints:
        return self.facts[value].shape or ()

    def size(self, value: Output) -> int:
        """In bytes, were what is unknown a scalar."""
        dtype = self.graph.dtype(value)
        return 0 if dtype in OPAQUE else math.prod(self.shape(value)) * dtype.itemsize


class Sizer:
    """With `batch`, a shape that can't be inferred is guessed. Without, it stays unknown."""

    def __init__(self, batch: int | None = None) -> None:
        self._batch = batch
        self._inference = Inference()
        self._versions: dict[Body, dict[Hashable, Sized]] = {}
        self._callers: list[Body] = []

    def size(self, graph: Graph, arguments: Sequence[Fact]) -> Sized:
        sized = Sized(graph, {})
        given = dict(zip(graph.parameters, arguments, strict=False))
        for node in graph.nodes:
            inputs = [sized.facts[value] for value in node.inputs]
            facts: Sequence[Fact]
            if node.schema is ARG:
                facts = [given.get(node.name, UNKNOWN)]
            elif node.schema.name in _CROSSINGS:
                facts = [inputs[0].without_value()]
            elif node.schema.waits:
                facts = self._called(node, inputs, sized.calls.setdefault(node.name, {}))
            else:
                facts = self._inference.outputs(node, inputs, [*map(graph.dtype, node.inputs)])
            if self._batch and not sized.calls.get(node.name):
                facts = _guessed(node, inputs, facts, self._batch)
            sized.facts.update(zip(node.outputs, facts, strict=True))
        return sized

    def _called(
        self, node: Node, inputs: Sequence[Fact], calls: dict[Body, tuple[Sized, int]]
    ) -> Sequence[Fact]:
        bodies = [*callees(node)]
        is_too_deep = len(self._callers) >= MAX_DEPTH or any(b in self._callers for b in bodies)
        if not bodies or is_too_deep or node.schema.name == "RemoteCall":
            return [UNKNOWN] * len(node.dtypes)
        if node.schema.name in WHILES:
            return self._while(node.attrs["cond"], node.attrs["body"], inputs, calls)
        if node.schema is FRAME:
            return self._frame(node, inputs, calls)
        if taken := _taken_branch(node, inputs):
            bodies = [taken]
        arguments = inputs if is_plain_call(node) else inputs[1:]
        calls |= {body: (self._version(body, arguments), 1) for body in bodies}
        each_result = zip(*(callee.results for callee, _ in calls.values()), strict=True)
        return [reduce(Fact.join, facts) for facts in each_result]

    def _while(
        self, cond: Body, body: Body, initial: Sequence[Fact], calls: dict[Body, tuple[Sized, int]]
    ) -> Sequence[Fact]:
        unchanged = set(loops.invariants(body.graph).values())
        state = [fact if n in unchanged else fact.without_value() for n, fact in enumerate(initial)]
        while True:
            iteration = self._version(body, state)
            joined = [*map(self._either, state, iteration.results)]
            if key_of(joined) == key_of(state):
                break
            state = joined
        trips = _trips(self._version(cond, initial))
        calls |= {cond: (self._version(cond, state), trips), body: (iteration, trips)}
        return state

    def _frame(
        self, node: Node, entering: Sequence[Fact], calls: dict[Body, tuple[Sized, int]]
    ) -> Sequence[Fact]:
        """A guess may take each value that goes round to keep the shape with which it enters."""
        body, carried = node.attrs["iteration"], node.attrs["carried"]
        graph: Graph = body.graph
        given = dict(zip(graph.parameters[carried:], entering, strict=True))
        for merge in (n for n in graph.nodes if self._batch and n.schema.name.endswith("Merge")):
            if first := next((given[v.node] for v in merge.inputs if v.node in given), None):
                given = {value.node: first for value in merge.inputs} | given
        iteration = self._version(body, [given.get(name, UNKNOWN) for name in graph.parameters])
        calls[body] = (iteration, ASSUMED_TRIPS)
        return iteration.results[carried:]

    def _either(self, before: Fact, after: Fact) -> Fact:
        """A loop's variable. When guessing, one whose shape changes keeps the first."""
        joined = before.join(after)
        return Fact(before.shape) if self._batch and joined.shape != before.shape else joined

    def _version(self, body: Body, arguments: Sequence[Fact]) -> Sized:
        versions = self._versions.setdefault(body, {})
        if len(versions) >= MAX_VERSIONS and key_of(arguments) not in versions:
            arguments = [UNKNOWN] * len(arguments)
        if (key := key_of(arguments)) not in versions:
            self._callers.append(body)
            versions[key] = self.size(body.graph, arguments)
            self._callers.pop()
        return versions[key]


def _taken_branch(node: Node, inputs: Sequence[Fact]) -> Body | None:
    """Of an If or a Case whose choice is known. One that is no scalar may be an error."""
    if is_plain_call(node) or (choice := inputs[0].value) is None or choice.ndim:
        return None
    if branches := node.attrs.get("branches"):
        taken: Body = branches[int(choice) if 0 <= choice < len(branches) else -1]
    else:
        taken = node.attrs["then_branch" if is_true(choice) else "else_branch"]
    return taken


def _trips(first_test: Sized) -> int:
    """Of a loop whose condition compares a counter with a limit, if it counts by ones."""
    counts = []
    for node in (node for node in first_test.graph.nodes if node.op in ("Less", "LessEqual")):
        start, limit = (_count(first_test.facts[value]) for value in node.inputs)
        if start is not None and limit is not None and limit < _NO_LIMIT:
            counts.append(max(limit - start + (node.op == "LessEqual"), 0))
    return min(counts, default=ASSUMED_TRIPS)


def _count(fact: Fact) -> int | None:
    value = fact.value
    return int(value) if value is not None and not value.ndim and value.dtype.kind == "i" else None


def _guessed(
    node: Node, inputs: Sequence[Fact], facts: Sequence[Fact], batch: int
) -> Sequence[Fact]:
    """An unknown result is like an input. A product's weights say more than that."""
    if not inputs or all(fact.shape is not None for fact in facts) or "Gather" in node.op:
        return facts
    shape = inputs[0].shape
    if node.schema.elementwise:
        shape = max((f.shape for f in inputs if f.shape), key=math.prod, default=None)
    elif node.schema.name == "MatMul" and (weights := inputs[1].shape) and len(weights) == 2:
        shape = (batch, weights[not node.attrs["transpose_b"]])
    return [
        Fact(shape) if fact.shape is None and dtype not in OPAQUE else fact
        for fact, dtype in zip(facts, node.dtypes, strict=True)
    ]
