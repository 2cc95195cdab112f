"""Follow a graph's edges, forward or backward. Nothing here recurses: real graphs are too deep."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from attrs import evolve

from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node

H = TypeVar("H", bound=Hashable)


def closure(roots: Iterable[H], neighbours: Callable[[H], Iterable[H]]) -> set[H]:
    """The roots, and all that can be reached from them. There may be cycles."""
    found: set[H] = set()
    frontier = list(roots)
    while frontier:
        if (item := frontier.pop()) not in found:
            found.add(item)
            frontier += neighbours(item)
    return found


def readers_of(nodes: Iterable[Node]) -> defaultdict[str, list[Node]]:
    """Map a node's name to the nodes that need it, once for each data or control edge."""
    readers = defaultdict(list)
    for node in nodes:
        for name in node.predecessors:
            readers[name].append(node)
    return readers


def ancestors(nodes: Sequence[Node], names: Iterable[str]) -> list[Node]:
    """Of some sorted nodes, those with these names and all that they need, in the same order."""
    needed = set(names)
    for node in reversed(nodes):
        if node.name in needed:
            needed.update(node.predecessors)
    return [node for node in nodes if node.name in needed]


def prune(graph: Graph) -> Graph:
    """Keep the parameters, and the nodes that a result or a target depends on."""
    needed = ancestors(graph.nodes, [graph.nodes[-1].name, *graph.parameters])
    return evolve(graph, nodes=tuple(needed))
