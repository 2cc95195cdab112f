"""Bypass nodes that only pass something on."""

from collections.abc import Mapping

from devices.kernels import Trait
from scheduler.graph.nodes import Node
from scheduler.ops.structure import ARG
from scheduler.passes.liveness import makes_dead
from scheduler.passes.rewrite import Replacement


def forward(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
    if _is_always_there(node):
        return Replacement(controls=())
    if node.schema.name == "NoOp" and len(node.control_inputs) <= 1:
        return Replacement(controls=node.control_inputs)
    if node.has(Trait.REMOVABLE) and len(node.inputs) == 1 and not node.control_inputs:
        source = nodes[node.inputs[0].node]
        if not node.device or node.device == source.device:  # Otherwise it asks for a transfer.
            # Not the source's control edge: one from a Switch is live whichever port is.
            return Replacement(node.inputs, () if _is_always_there(source) else None)
    return None


def _is_always_there(node: Node) -> bool:
    """Whether waiting for this node is waiting for nothing."""
    if node.schema is ARG:
        return not makes_dead(node)
    return node.op in ("Const", "VarHandleOp") and not node.control_inputs
