"""The one order in which a graph's nodes are checked, rewritten, compiled and run."""

from collections.abc import Iterable, Iterator

from attrs import evolve

from devices.errors import Error, invalid
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node


def is_back_edge(producer: Node, consumer: Node) -> bool:
    return producer.op.endswith("NextIteration") and consumer.op.endswith("Merge")


def stable_order(graph: Graph, first: Iterable[Node] = ()) -> Graph:
    """The nodes that the Return needs, each after its predecessors, but for loops' back edges.

    The order is depth first from the results, so a value is made just before it is used. It
    follows from the edges alone, not from the order of nodes or control inputs in the file.
    Nodes that are to be `first` come before that, each with what it needs.
    """
    by_name = graph.by_name
    ordered = {name: by_name[name] for name in graph.parameters}
    end = graph.nodes[-1]
    roots = [*first, end]

    def predecessors(node: Node) -> Iterator[Node]:
        for name in (*[output.node for output in node.inputs], *sorted(node.control_inputs)):
            if name not in by_name or name == end.name:
                raise _missing(graph, node, name)
            if is_back_edge(by_name[name], node):
                roots.append(by_name[name])
            elif name not in ordered:
                yield by_name[name]

    for root in roots:  # The list grows as back edges are met.
        if root.name in ordered:
            continue
        path = {root.name: predecessors(root)}  # Real graphs are too deep for recursion.
        names = [root.name]
        while names:
            if (node := next(path[names[-1]], None)) is None:
                name = names.pop()
                del path[name]
                ordered[name] = by_name[name]
            elif node.name in path:
                raise _cycle(graph, names[names.index(node.name) :])
            else:
                path[node.name] = predecessors(node)
                names.append(node.name)
    del ordered[end.name]
    return evolve(graph, nodes=tuple(map(_with_sorted_controls, (*ordered.values(), end))))


def _with_sorted_controls(node: Node) -> Node:
    if len(node.control_inputs) < 2:
        return node
    return evolve(node, control_inputs=tuple(sorted(set(node.control_inputs))))


def _missing(graph: Graph, reader: Node, name: str) -> Error:
    return invalid(f"There is no node {name!r}, which {reader.name!r} needs.").at(
        function=graph.name
    )


def _cycle(graph: Graph, names: list[str]) -> Error:
    shown = [*map(repr, names[:8]), *(["..."] if names[8:] else []), repr(names[0])]
    return invalid(f"The graph has a cycle: {' needs '.join(shown)}.").at(function=graph.name)
