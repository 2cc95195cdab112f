"""Keep an op that may change an object in its written order with the others that use the object.

An op's result may be its argument, or hold it, or be a part of it. So two ops share an object if
one is given what the other is given, or such a result. An op's bytecode shows what it may do.
"""

from collections.abc import Mapping
from typing import NamedTuple

from attrs import evolve

from devices.dtypes import OBJECT
from devices.kernels import Trait
from scheduler.graph.graph import callees, reachable
from scheduler.graph.nodes import Node, Output

USE = "_use_of_objects"  # The attr that holds the ArgumentUse of an op that is given objects.


class _Use(NamedTuple):
    given: set[Output]
    sources: set[Output]  # What it is given, and all the objects that those were made from.

    def shares_with(self, other: "_Use") -> bool:
        return not (self.given.isdisjoint(other.sources) and other.given.isdisjoint(self.sources))


def with_changes_in_order(nodes: Mapping[str, Node]) -> Mapping[str, Node]:
    """The nodes, which are in their written order, with the control edges that this needs."""
    given = {
        name: inputs
        for name, node in nodes.items()
        if (inputs := [x for x in node.inputs if nodes[x.node].dtypes[x.slot] == OBJECT])
    }
    if not (changers := {name for name in given if _may_change_objects(nodes[name])}):
        return nodes
    ordered = dict(nodes)
    forwarded: dict[Output, Output] = {}
    uses: dict[str, _Use] = {}
    behind: dict[str, set[Output]] = {}  # For each node, the objects that its results may share.
    for name, inputs in given.items():
        objects = {forwarded.get(x, x) for x in inputs}
        if (node := nodes[name]).has(Trait.FORWARDS):
            [forwarded[Output(name)]] = objects
            continue
        use = _Use(objects, objects.union(*(behind.get(maker, ()) for maker, _ in objects)))
        # It already follows the ops that made its objects.
        earlier = uses.keys() - {source.node for source in use.sources}
        rivals = earlier if name in changers else earlier & changers
        if after := sorted(other for other in rivals if use.shares_with(uses[other])):
            ordered[name] = evolve(node, control_inputs=(*node.control_inputs, *after))
        uses[name] = use
        if USE not in node.attrs or node.attrs[USE].returns:
            behind[name] = use.sources
    return ordered


def _may_change_objects(node: Node) -> bool:
    inner = (n for graph in reachable(*(body.graph for body in callees(node))) for n in graph.nodes)
    return any(USE in n.attrs and n.attrs[USE].changes for n in (node, *inner))
