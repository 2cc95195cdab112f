"""Translate as many of a graph's nodes as one program can run, for calls like a given one."""

import math
from collections.abc import Iterable, Sequence, Set
from typing import Any

from devices.dtypes import INDICES
from devices.kernels import Trait
from scheduler.compiler.call_shapes import MAX_STEERING_SIZE, CallShapes
from scheduler.compiler.native.builder import NotKnown, Refusal, StepBuilder
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.rules.dispatch import translate
from scheduler.compiler.native.rules.lists import LIST_MAKERS
from scheduler.compiler.native.symbols import TYPICAL_SIZE, Size, Symbols, equal, settled
from scheduler.compiler.native.views import Buffer, View
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, is_constant
from scheduler.graph.traversal import closure

TYPICAL_BATCH = 4


class Translation:
    """The nodes that one program can run: those whose rules accept them and all they need."""

    def __init__(self, graph: Graph, call: CallShapes, target: Target, *, is_int8: bool) -> None:
        self.graph, self._call, self._target, self._is_int8 = graph, call, target, is_int8
        self.symbols = Symbols()
        self.steering: set[int] = set()  # The arguments whose elements are symbols.
        self._repeatable = _repeatable(graph)
        self._barred: dict[str, str] = {}
        while not self._attempt():
            pass

    def _attempt(self) -> bool:
        """Translate the graph. Return False if what it has learned calls for a fresh start."""
        self.builder = StepBuilder(self._target, is_int8=self._is_int8)
        self.nodes: dict[str, Node] = {}  # Those that were translated, and are not repeatable.
        self.refusals = dict(self._barred)
        self.postponed: set[str] = set()  # Their shapes depend on what this program computes.
        self.values: dict[Output, Any] = {
            Output(name): self._argument(position, self.graph[name])
            for position, name in enumerate(self.graph.parameters)
        }
        aliases, ready = len(self.symbols.aliases), set(self.graph.parameters)
        for node in self.graph.nodes[:-1]:
            if node.schema is ARG or node.name in self._barred or set(node.predecessors) - ready:
                continue
            inputs = [self.values[value] for value in node.inputs]
            try:
                outputs = translate(
                    self.builder, node, inputs, [*map(self.graph.dtype, node.inputs)]
                )
            except NotKnown as refusal:
                if self._steer_by(self.builder.roots.get(refusal.view.buffer, ())):
                    return False
                if self.nodes.keys().isdisjoint(value.node for value in node.inputs):
                    self.refusals[node.name] = str(refusal)
                else:
                    self.postponed.add(node.name)
            except Refusal as refusal:
                self.refusals[node.name] = str(refusal)
            else:
                self.values.update(zip(node.outputs, outputs, strict=True))
                ready.add(node.name)
                if node.name not in self._repeatable:
                    self.nodes[node.name] = node
        # A list that was not reached may still be made by a later program.
        waiting = {n for n in self._repeatable if self.graph[n].schema.name in LIST_MAKERS}
        self.repeatable = self._repeatable & ((ready | waiting) - self.refusals.keys())
        self.exports = self._exports()
        if lists := [v.node for v in self.exports if not isinstance(self.values[v], View)]:
            self._barred |= dict.fromkeys(
                lists, "NumPy code reads a list or a string that it gives."
            )
        return not lists and len(self.symbols.aliases) == aliases

    def _exports(self) -> list[Output]:
        """The values that it computes for other nodes."""
        inside = {*self.nodes, *self.repeatable}
        outside = [node for node in self.graph.nodes if node.name not in inside]
        readers = with_repeatable(outside, self.graph, self.repeatable)
        return [*dict.fromkeys(v for node in readers for v in node.inputs if v.node in self.nodes)]

    def _argument(self, position: int, node: Node) -> View | None:
        dtype, shape = node.dtypes[0], self._call.shapes[position]
        if dtype not in ELEMENTS:
            return None
        if node.attrs.get("steady"):
            buffer = Buffer(dtype, math.prod(shape), source=position, is_steady=True)
            return View.whole(buffer, shape)
        sizes = [self._size(position, axis, node.attrs.get("dims")) for axis in range(len(shape))]
        if position in self.steering:
            sizes = [*map(settled, sizes)]
            numbers = range(math.prod(sizes))
            places = [(CallShapes.element, position, number) for number in numbers]
            items = [self.symbols.symbol(place, self._call.find(place)) for place in places]
            return self.builder.reshape(View.of_sizes(items, dtype), sizes)
        view = View.whole(Buffer(dtype, math.prod(sizes), source=position), sizes)
        if dtype in INDICES and len(shape) <= 2:
            self.builder.roots[view.buffer] = frozenset([position])
        return view

    def _size(self, position: int, axis: int, declared: Sequence[int | None] | None) -> Size:
        place, shape = (CallShapes.size, position, axis), self._call.shapes[position]
        typical = TYPICAL_BATCH if axis == 0 and shape[1:] else TYPICAL_SIZE
        size = self.symbols.symbol(place, shape[axis], typical)
        expected = declared[axis] if declared is not None and len(declared) == len(shape) else None
        if expected is None or not equal(size, expected):
            equal(size, 0)
        return self.symbols.symbol(place, shape[axis])  # Either question may have settled it.

    def _steer_by(self, positions: Iterable[int]) -> bool:
        """Take the elements of these arguments for symbols, if they are few."""
        views = [self.values[Output(self.graph.parameters[position])] for position in positions]
        # A matrix is more likely to be a short request than a table of paddings.
        fits = (v.size <= MAX_STEERING_SIZE and (v.rank < 2 or equal(v.shape[1], 2)) for v in views)
        if is_new := bool(views) and all(fits):
            self.steering.update(positions)
        return is_new

    def results(self) -> list[View]:
        """The exports, each as the whole of a buffer of its own."""
        results: dict[Buffer, View] = {}
        for view in map(self.values.__getitem__, self.exports):
            is_own = view.buffer.is_scratch and view.is_whole and view.buffer not in results
            own = view if is_own else self.builder.copy(view)
            results[own.buffer] = own
        return [*results.values()]


def _repeatable(graph: Graph) -> set[str]:
    """What each stage runs for itself: views of weights, which must stay weights, and lists."""
    steady = {name for name in graph.parameters if graph[name].attrs.get("steady")}
    for node in graph.nodes:
        is_view = node.has(Trait.VIEW) and steady.issuperset(node.predecessors)
        if is_view or is_constant(node):
            steady.add(node.name)
    lists = {node.name for node in graph.nodes if node.schema.name in LIST_MAKERS}
    read = {name for node in graph.nodes[:-1] for name in node.predecessors}
    return (steady | lists) & read - set(graph.parameters)


def with_repeatable(nodes: Iterable[Node], graph: Graph, repeatable: Set[str]) -> list[Node]:
    """These nodes and the repeatable ones that they need, in the graph's order."""
    names = closure((n.name for n in nodes), lambda name: repeatable & {*graph[name].predecessors})
    return [node for node in graph.nodes if node.name in names]
