"""A graph, and a function's body: a graph that is built when it is first needed."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

from attrs import evolve, field, frozen

from devices.dtypes import DType
from scheduler.graph.nodes import Node, Output


@frozen(eq=False)
class Graph:
    """Nodes, each after its predecessors once the graph is sorted.

    `parameters` name the Arg nodes, in order. The last node is the Return, whose inputs are the
    results and whose control inputs are the targets, so that a pass rewires those like any others.
    """

    name: str
    nodes: tuple[Node, ...]
    parameters: tuple[str, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def __getitem__(self, name: str) -> Node:
        return self.by_name[name]

    @property
    def results(self) -> tuple[Output, ...]:
        return self.nodes[-1].inputs

    @property
    def targets(self) -> tuple[str, ...]:
        return self.nodes[-1].control_inputs

    def dtype(self, output: Output) -> DType:
        return self.by_name[output.node].dtypes[output.slot]


@frozen(eq=False)
class Body:
    """A function with its attrs bound. Building its graph later is what lets recursion end."""

    name: str
    input_dtypes: tuple[DType, ...]
    output_dtypes: tuple[DType, ...]
    _build: Callable[[], Graph]
    noinline: bool = False
    # Its entry in the gradient table: (arguments, results' gradients) -> arguments' gradients.
    custom_gradient: "Callable[[], Body] | None" = None
    # What passes have worked out from it, which lasts as long as it does.
    derived: dict[Hashable, Any] = field(factory=dict, init=False, repr=False)

    @cached_property
    def graph(self) -> Graph:
        """The function's graph, which is checked, sorted and free of cycles."""
        return self._build()

    @staticmethod
    def of(graph: Graph) -> "Body":
        inputs = tuple(graph[name].dtypes[0] for name in graph.parameters)
        return Body(graph.name, inputs, tuple(map(graph.dtype, graph.results)), lambda: graph)


def callees(node: Node) -> Iterator[Body]:
    """The functions that a checked node may call."""
    if node.schema.waits:
        for value in node.attrs.values():
            items = value if isinstance(value, tuple) else (value,)
            yield from (item for item in items if isinstance(item, Body))


def reachable(
    *roots: Graph, graph_of: Callable[[Body], Graph] = lambda body: body.graph
) -> Iterator[Graph]:
    """The roots, then each function that they may call, directly or not, once."""
    seen: set[Body] = set()
    graphs = list(roots)
    for graph in graphs:  # The list grows as it is walked.
        yield graph
        for body in (body for node in graph.nodes for body in callees(node)):
            if body not in seen:
                seen.add(body)
                graphs.append(graph_of(body))


def all_nodes(*roots: Graph) -> Iterator[Node]:
    """The nodes of these graphs, and then of every function that they may call."""
    return (node for graph in reachable(*roots) for node in graph.nodes)


def nodes_called_by(node: Node) -> Iterator[Node]:
    """The nodes of every function that a checked node may call, directly or not."""
    return all_nodes(*(body.graph for body in callees(node)))


def everywhere(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass to a graph now, and to each callee when its graph is first needed."""

    @cache
    def transformed(body: Body) -> Body:
        return evolve(body, build=lambda: apply(body.graph))

    def apply(graph: Graph) -> Graph:
        graph = transform(graph)
        return evolve(graph, nodes=tuple(with_callees(node, transformed) for node in graph.nodes))

    return apply(graph)


def with_callees(node: Node, replace: Callable[[Body], Body]) -> Node:
    """The node with each of its callees replaced. It is copied only if one changes."""
    new = {body: replace(body) for body in callees(node)}
    if all(old is body for old, body in new.items()):
        return node

    return evolve(node, attrs={name: _replaced(value, new) for name, value in node.attrs.items()})


def _replaced(value: Any, new: Mapping[Body, Body]) -> Any:
    if isinstance(value, tuple):
        return tuple(_replaced(item, new) for item in value)
    return new[value] if isinstance(value, Body) else value
