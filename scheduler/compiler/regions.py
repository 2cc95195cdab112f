"""Gather a partition's pure nodes into regions, each of which then runs as one node."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from attrs import evolve

from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.order import stable_order
from scheduler.ops.regions import REGION, RegionCache
from scheduler.ops.structure import is_constant, make_arg, make_node, make_return
from scheduler.ops.transfers import SEND_EDGE
from scheduler.passes.weights import weight_arithmetic, weights_in

MAX_REGION_NODES = 4_000  # Bounds the time that specialising one takes.


def pure_runs(
    segment: Iterable[Node], is_pure: Callable[[Node], bool], *, ends_at_sends: bool
) -> Iterator[list[Node]]:
    """A segment's pure nodes, in groups that no path leaves and enters again."""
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
        if len(group) >= MAX_REGION_NODES or not after.isdisjoint(node.predecessors):
            yield group
            group, inside, after = [], set(), set()
        group.append(node)
        inside.add(node.name)
    if group:
        yield group


class Outliner:
    """Replaces groups of a graph's nodes by Region nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._namer = Namer(graph.by_name)
        self._regions: dict[str, Node] = {}  # By its last member, whose place it takes.
        self._region_of: dict[str, str] = {}
        self._moved: dict[Output, Output] = {}
        self._readers: dict[Output, list[str]] = {}
        for node in graph.nodes:
            for value in node.inputs:
                self._readers.setdefault(value, []).append(node.name)
        self.weights = weights_in(graph)

    def outline(self, group: Sequence[Node], make_cache: Callable[[Graph], RegionCache]) -> Node:
        names = {node.name for node in group}
        steady = weight_arithmetic(group, self._graph, self.weights)
        early = [node for node in group if node.name in steady]
        late = [node for node in group if node.name not in steady]
        results = [
            value
            for node in group
            for value in node.outputs
            if not names.issuperset(self._readers.get(value, ()))
        ]
        needs = self._inputs_of(late, results)
        prepared = [value for value in needs if value in self.weights or value.node in steady]
        inputs = [
            value for value in needs if value not in self.weights and value.node not in steady
        ]
        weights = self._inputs_of(early, prepared)
        name = self._namer.fresh(f"{group[-1].name}_region")
        compute = self._function(name, late, inputs, prepared, results)
        prepare = self._function(f"{name}_weights", early, [], weights, prepared)
        region = make_node(
            name,
            REGION,
            (*inputs, *weights),
            [*map(self._graph.dtype, (*inputs, *weights))],
            Tin=tuple(map(self._graph.dtype, inputs)),
            Tweights=tuple(map(self._graph.dtype, weights)),
            Tout=tuple(map(self._graph.dtype, results)),
            prepare=Body.of(prepare),
            compute=Body.of(compute),
            cache=make_cache(compute),
        )
        after = {other for node in group for other in node.control_inputs} - names
        region = evolve(region, control_inputs=tuple(after), device=group[0].device)
        self._regions[group[-1].name] = region
        self._region_of |= dict.fromkeys(names, name)
        self._moved.update(zip(results, region.outputs, strict=True))
        return region

    def finish(self) -> Graph:
        if not self._regions:
            return self._graph
        kept = (self._regions.get(node.name, node) for node in self._graph.nodes)
        nodes = tuple(self._rewired(node) for node in kept if node.name not in self._region_of)
        # The order stands, but for what now reads a region that ends later.
        first = (node for node in nodes[:-1] if not is_constant(node))
        return stable_order(evolve(self._graph, nodes=nodes), first)

    def _rewired(self, node: Node) -> Node:
        inputs = tuple([self._moved.get(value, value) for value in node.inputs])
        controls = tuple([self._region_of.get(name, name) for name in node.control_inputs])
        if inputs == node.inputs and controls == node.control_inputs:
            return node
        return evolve(node, inputs=inputs, control_inputs=controls)

    def _inputs_of(self, nodes: Sequence[Node], results: Sequence[Output]) -> list[Output]:
        own = {node.name for node in nodes}
        read = dict.fromkeys((*(value for node in nodes for value in node.inputs), *results))
        return [v for v in read if v.node not in own and not is_constant(self._graph[v.node])]

    def _function(
        self,
        name: str,
        nodes: Sequence[Node],
        inputs: Sequence[Output],
        weights: Sequence[Output],
        results: Sequence[Output],
    ) -> Graph:
        """These nodes as a graph of their own, in the same order."""
        own = {node.name for node in nodes}
        constants = {v.node: self._graph[v.node] for node in nodes for v in node.inputs}
        constants = {name: node for name, node in constants.items() if is_constant(node)}
        namer = Namer((*own, *constants))
        parameters = {}
        for index, value in enumerate((*inputs, *weights)):
            arg = make_arg(namer.fresh(value.node), self._graph.dtype(value))
            parameters[value] = evolve(
                arg,
                attrs={**arg.attrs, "steady": index >= len(inputs)},
                shapes=self._graph[value.node].shapes[value.slot : value.slot + 1],
            )
        renamed = {value: Output(arg.name) for value, arg in parameters.items()}
        body = [
            evolve(
                node,
                inputs=tuple([renamed.get(value, value) for value in node.inputs]),
                control_inputs=tuple([other for other in node.control_inputs if other in own]),
            )
            for node in nodes
        ]
        read = {value.node for node in nodes for value in node.inputs} | {v.node for v in results}
        targets = [node.name for node in nodes if node.name not in read]
        returned = [renamed.get(value, value) for value in results]
        end = make_return(namer.fresh("return"), returned, targets, if_dead=None)
        args = parameters.values()
        return Graph(name, (*args, *constants.values(), *body, end), tuple(a.name for a in args))
