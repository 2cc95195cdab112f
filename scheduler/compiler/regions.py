"""Gather a partition's pure nodes into regions, each of which then runs as one node."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property

from attrs import evolve

from devices.kernels import Op
from scheduler.graph.attributes import Attrs
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.order import stable_order
from scheduler.graph.outline import as_function, free_values
from scheduler.graph.structure import is_constant, make_node
from scheduler.ops.transfers import SEND_EDGE
from scheduler.ops.weights import DERIVE
from scheduler.passes.weights import weights_in

Dims = tuple[int | None, ...] | None

MAX_REGION_NODES = 4_000  # This bounds the time that planning one takes.


def pure_runs(
    segment: Iterable[Node],
    is_pure: Callable[[Node], bool],
    conditions: Mapping[str, Hashable],
    *,
    ends_at_sends: bool,
) -> Iterator[list[Node]]:
    """A segment's pure nodes, in groups that no path leaves and enters again.

    The nodes of a group have the same `conditions`, so that they are dead together or not at all.
    """
    group: list[Node] = []
    inside: set[str] = set()
    after: set[str] = set()  # The other nodes that depend on the group.
    for node in segment:
        if not is_pure(node):
            if any(name in inside or name in after for name in node.predecessors):
                after.add(node.name)
                if ends_at_sends and node.schema is SEND_EDGE:
                    yield group
                    group, inside, after = [], set(), set()
            continue
        is_unlike = group and conditions.get(node.name) != conditions.get(group[0].name)
        if is_unlike or len(group) >= MAX_REGION_NODES or not after.isdisjoint(node.predecessors):
            yield group
            group, inside, after = [], set(), set()
        group.append(node)
        inside.add(node.name)
    if group:
        yield group


class Outliner:
    """Replaces groups of a graph's nodes by nodes that call them."""

    def __init__(self, graph: Graph, dims: Mapping[Output, Dims] | None = None) -> None:
        """Start on a graph. `dims` is what is declared of some values' shapes."""
        self.graph = graph
        self.weights = weights_in(graph)
        self._dims = dims or {}
        self._namer = Namer(graph.by_name)
        self._regions: dict[str, Node] = {}  # Each takes the place of its last member, the key.
        self._region_of: dict[str, str] = {}
        self._moved: dict[Output, Output] = {}
        self._readers: dict[Output, list[str]] = {}
        for node in graph.nodes:
            for value in node.inputs:
                self._readers.setdefault(value, []).append(node.name)

    @cached_property
    def is_in_loop(self) -> bool:
        """Whether the graph is one iteration of a loop of TensorFlow 1's kind."""
        return any(node.op == "LoopCond" for node in self.graph.nodes)

    def outline(self, group: Sequence[Node], op: Op, attrs: Callable[[Graph], Attrs]) -> Node:
        """Replace a group by a node of `op`. `attrs` makes its attrs from the group's function."""
        graph, names = self.graph, {node.name for node in group}
        outputs = (value for node in group for value in node.outputs)
        results = [v for v in outputs if not names.issuperset(self._readers.get(v, ()))]
        inputs = [value for value in free_values(group) if not is_constant(graph[value.node])]
        name = self._namer.fresh(f"{group[-1].name}_{op.name.lower()}")
        function = as_function(
            graph, name, group, inputs, results, described(self.weights, self._dims)
        )
        given, made = (tuple(map(graph.dtype, values)) for values in (inputs, results))
        node = make_node(name, op, inputs, given, Tin=given, Tout=made, **attrs(function))
        after = {other for member in group for other in member.control_inputs} - names
        node = evolve(node, control_inputs=tuple(after), device=group[0].device)
        self._regions[group[-1].name] = node
        self._region_of |= dict.fromkeys(names, name)
        self._moved.update(zip(results, node.outputs, strict=True))
        if op is DERIVE:
            self.weights.update(results)
        return node

    def finish(self) -> Graph:
        if not self._regions:
            return self.graph
        kept = (self._regions.get(node.name, node) for node in self.graph.nodes)
        nodes = tuple(self._rewired(node) for node in kept if node.name not in self._region_of)
        # The order stands, but for what now reads a region that ends later.
        first = (node for node in nodes[:-1] if not is_constant(node))
        return stable_order(evolve(self.graph, nodes=nodes), first)

    def _rewired(self, node: Node) -> Node:
        controls = [self._region_of.get(name, name) for name in node.control_inputs]
        return rewired(node, self._moved, controls)


def described(weights: Set[Output], dims: Mapping[Output, Dims]) -> Callable[[Output], Attrs]:
    """The attrs that tell a region which of its arguments are weights, and their shapes."""
    return lambda value: {"steady": value in weights, "dims": dims.get(value)}
