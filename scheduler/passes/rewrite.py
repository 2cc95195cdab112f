"""The one traversal that local rewrites share."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from attrs import evolve, frozen

from scheduler.background import checkpoint
from scheduler.graph.editing import with_edges
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.traversal import prune


@frozen
class Replacement:
    """What a node's readers get in its place. The node stays for as long as any is left to it."""

    outputs: Sequence[Output] | None = None
    controls: Sequence[str] | None = None
    new_nodes: Sequence[Node] = ()  # One that has the node's name takes its place.
    after: Sequence[str] = ()  # What the readers of `outputs` must wait for as well.


# Given a node, with its inputs already rewritten, and the nodes before it by name.
Rule = Callable[[Node, Mapping[str, Node]], Replacement | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Offer each node, in order, to the first rule that will take it."""
    checkpoint()
    nodes: dict[str, Node] = {}
    outputs: dict[Output, Output] = {}
    controls: dict[str, Sequence[str]] = {}
    inherited: dict[str, Sequence[str]] = {}

    def resolved(names: Sequence[str]) -> Iterator[str]:
        return (new for name in names for new in controls.get(name, (name,)))

    for node in graph.nodes:
        inputs = tuple([outputs.get(output, output) for output in node.inputs])
        after = node.control_inputs
        if inherited:
            after += tuple(name for o in node.inputs for name in inherited.get(o.node, ()))
        if after:
            implied = {output.node for output in inputs}
            after = tuple(dict.fromkeys(name for name in resolved(after) if name not in implied))
        node = with_edges(node, inputs, after)
        for rule in rules:
            if replacement := rule(node, nodes):
                nodes.update((new.name, new) for new in replacement.new_nodes)
                if replacement.outputs is not None:
                    final = (outputs.get(output, output) for output in replacement.outputs)
                    outputs.update(zip(node.outputs, final, strict=True))
                if replacement.controls is not None:
                    controls[node.name] = [*resolved(replacement.controls)]
                if replacement.after:
                    inherited[node.name] = replacement.after
                break
        nodes.setdefault(node.name, node)
    return prune(evolve(graph, nodes=tuple(nodes.values())))
