"""Rewrite `max(where(x))`, by which a decoder finds how much of its cache is filled.

The shape of what Where gives depends on data, which would keep the decoding loop from native code.
"""

from collections.abc import Mapping

from attrs import evolve

from scheduler.graph.nodes import Node
from scheduler.graph.structure import LAST_NONZERO, is_constant
from scheduler.passes.rewrite import Replacement


def find_last_nonzero(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
    if node.op != "Max" or node.attrs["keep_dims"]:
        return None
    where, axes = (nodes[value.node] for value in node.inputs)
    if where.op != "Where" or not is_constant(axes) or axes.attrs["value"].tolist() != [0, 1]:
        return None
    after = (*node.control_inputs, *where.control_inputs)
    attrs = {"T": where.attrs["T"]}
    last = evolve(node, schema=LAST_NONZERO, inputs=where.inputs, control_inputs=after, attrs=attrs)
    return Replacement(new_nodes=[last])
