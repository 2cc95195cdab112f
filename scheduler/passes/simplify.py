"""Merge common subexpressions, bypass identities and fold constants, in one traversal."""

from collections.abc import Hashable, Mapping

from attrs import evolve

from devices.kernels import Trait
from scheduler.graph.attributes import fingerprint
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG, is_constant
from scheduler.ops.composites import COMPOSITE
from scheduler.ops.deadness import ENTERS
from scheduler.passes.deadness import makes_dead
from scheduler.passes.fold import fold_constants
from scheduler.passes.rewrite import Replacement, Rule, rewrite

MAX_CONSTANT_BYTES = 1024  # Larger constants are weights, which are not worth comparing.


def simplify(graph: Graph) -> Graph:
    folding = fold_constants(Namer(graph.by_name))
    return rewrite(graph, merge_duplicates(), forward, folding, absorb_own_transpose)


def merge_duplicates() -> Rule:
    """Make the rule that replaces a pure node by an equal, earlier one of the same graph."""
    first: dict[Hashable, Node] = {}

    def merge(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        op = node.schema
        if not op.is_pure or op.name in ENTERS:
            return None
        if op.name == "Const" and node.attrs["value"].nbytes > MAX_CONSTANT_BYTES:
            return None
        attrs = tuple([fingerprint(node.attrs[name]) for name in op.attrs])
        attrs += (node.attrs.get(COMPOSITE),)  # Two partitions may have the very same ops.
        key = (op.name, node.inputs, node.control_inputs, node.device, node.colocate_with, attrs)
        earlier = first.setdefault(key, node)
        if earlier is node:
            return None
        return Replacement(earlier.outputs, () if is_constant(earlier) else (earlier.name,))

    return merge


def forward(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
    """The rule that bypasses a node that only passes on a value or a control edge."""
    if _is_always_there(node):
        return Replacement(controls=())
    if node.schema.name == "NoOp" and len(node.control_inputs) <= 1:
        return Replacement(controls=node.control_inputs)
    if node.has(Trait.REMOVABLE) and len(node.inputs) == 1 and not node.control_inputs:
        source = nodes[node.inputs[0].node]
        if not node.device or node.device == source.device:  # If not, it asks for a transfer.
            # Control edges stay on this node: one from a Switch is live whichever port is.
            return Replacement(node.inputs, () if _is_always_there(source) else None)
    return None


def absorb_own_transpose(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
    """The rule for `x @ x.T` and `x.T @ x`. BLAS does half the work if it sees one matrix twice."""
    if node.op != "MatMul":
        return None
    for flag, (own, other) in ("transpose_a", node.inputs), ("transpose_b", node.inputs[::-1]):
        turn = nodes[own.node]
        if turn.op == "Transpose" and turn.inputs[0] == other and not turn.control_inputs:
            order = nodes[turn.inputs[1].node]
            if is_constant(order) and order.attrs["value"].tolist() == [1, 0]:
                attrs = {**node.attrs, flag: not node.attrs[flag]}
                return Replacement(new_nodes=[evolve(node, inputs=(other, other), attrs=attrs)])
    return None


def _is_always_there(node: Node) -> bool:
    """Whether waiting for this node is waiting for nothing."""
    if node.schema is ARG:
        return not makes_dead(node)
    return node.op in ("Const", "VarHandleOp") and not node.control_inputs
