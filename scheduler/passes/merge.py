"""Merge common subexpressions."""

from collections.abc import Hashable, Mapping

from scheduler.graph.attributes import fingerprint
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import ENTERS
from scheduler.ops.structure import is_constant
from scheduler.passes.rewrite import Replacement, Rule

MAX_CONSTANT_BYTES = 1024  # Larger ones are weights, which differ.


def merge_duplicates() -> Rule:
    """A rule for one graph: a pure node that repeats an earlier one gives way to it."""
    first: dict[Hashable, Node] = {}

    def merge(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        op = node.schema
        if not op.is_pure or op.name in ENTERS:
            return None
        if op.name == "Const" and node.attrs["value"].nbytes > MAX_CONSTANT_BYTES:
            return None
        attrs = tuple([fingerprint(node.attrs[name]) for name in op.attrs])
        key = (op.name, node.inputs, node.control_inputs, node.device, node.colocate_with, attrs)
        earlier = first.setdefault(key, node)
        if earlier is node:
            return None
        return Replacement(earlier.outputs, () if is_constant(earlier) else (earlier.name,))

    return merge
