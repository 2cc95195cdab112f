"""Keep what a traced function does in the order in which it is written.

A *barrier* is there only for its effect: an op whose result is unused, an assignment, a loop
that waits for a variable, or a stream's send or recv. It comes after every effect before it, and
before every one after it. Other async ops overlap. Plain ops are put in order once their devices
are known, by `passes.order`.
"""

from collections.abc import Mapping, Sequence, Set

from attrs import evolve

from devices.kernels.schema import Trait
from scheduler.graph.graph import callees, reachable
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG
from scheduler.graph.traversal import ancestors
from scheduler.ops.streams import STREAM_SEND, is_stream_op
from scheduler.ops.user import ASYNC_OP, SYNC_OP
from scheduler.passes.polling import polls_of

# These are stateful, and yet nothing could tell in which order they ran.
_IDLE = frozenset({ARG.name, "VarHandleOp", "RandomUniformInt"})


def in_written_order(
    nodes: Mapping[str, Node], results: Sequence[Output], targets: Set[str], fences: Set[str]
) -> list[Node]:
    """The needed nodes, with control edges. A fence is a barrier that waits for pure nodes too."""
    used = {value.node for value in results}
    needed = ancestors(list(nodes.values()), used | targets)
    used.update(value.node for node in needed for value in node.inputs)
    ordered = []
    barrier: list[str] = []
    effects: list[str] = []  # Since the last barrier.
    others: list[str] = []  # Since the last fence.
    for node in needed:
        after: Sequence[str] = ()
        is_unused = node.name in targets and node.name not in used
        if is_unused or node.name in fences or is_stream_op(node) or _holds_a_barrier(node):
            after, barrier, effects = [*barrier, *effects], [node.name], []
            if node.name in fences:
                after, others = [*after, *others], []
        elif _has_an_effect(node):
            after = barrier
            effects.append(node.name)
        elif node.inputs:
            others.append(node.name)
        ordered.append(
            evolve(node, control_inputs=(*node.control_inputs, *after)) if after else node
        )
    return ordered


def after_sends(nodes: list[Node], invariants: Set[str]) -> list[Node]:
    """Have arithmetic wait for the send that is written before it, so that no value is sent late.

    Arithmetic on constants and `invariants` alone is left free, to be folded or hoisted.
    """
    if all(node.schema is not STREAM_SEND for node in nodes):
        return nodes
    ordered, varying, send, later = [], set[str](), "", set[str]()
    for node in nodes:
        is_source = node.schema.stateful and not node.has(Trait.READ_ONLY)
        if node.op == "VarHandleOp" or node.name in invariants:
            pass
        elif is_source or any(value.node in varying for value in node.inputs):
            varying.add(node.name)
            if send and node.inputs and later.isdisjoint(node.predecessors):
                node = evolve(node, control_inputs=(*node.control_inputs, send))
            if not later.isdisjoint(node.predecessors):
                later.add(node.name)
        if node.schema is STREAM_SEND:
            send, later = node.name, {node.name}
        ordered.append(node)
    return ordered


def _has_an_effect(node: Node) -> bool:
    op = node.schema
    if op.name == "StridedSlice":
        return bool(node.attrs["shrink_axis_mask"])
    return (op.stateful and op.name not in _IDLE) or Trait.MAY_FAIL in op.traits


def _holds_a_barrier(call: Node) -> bool:
    for graph in reachable(*(body.graph for body in callees(call))):
        used = {value.node for node in graph.nodes for value in node.inputs}
        for node in graph.nodes:
            is_unused = node.schema in (SYNC_OP, ASYNC_OP) and node.name not in used
            if is_unused or is_stream_op(node) or polls_of(node):
                return True
    return bool(polls_of(call))
