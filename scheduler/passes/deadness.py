"""Deadness analysis: the nodes from a Switch to its Merge need run-time checks."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG
from scheduler.ops.deadness import ENTERS, EXITS, FRAME, MERGES, NEXT_ITERATIONS, RECVS, SWITCHES

# A value is live exactly when all of these hold. Each is a predicate with the port that it must
# pick, or else the name of a value that is live for reasons unknown.
Conditions = frozenset[tuple[Hashable, int | None]]

ALWAYS: Conditions = frozenset()
MAX_CONDITIONS = 16  # This keeps the pass linear.

_STEERING = ENTERS | EXITS | MERGES | NEXT_ITERATIONS | SWITCHES | {"LoopCond"}


def makes_dead(node: Node) -> bool:
    """Whether a node can have a dead output although its inputs are live."""
    op = node.schema
    if op is ARG:
        return bool(node.attrs["may_be_dead"])
    return op is FRAME or op.name in SWITCHES or op.name in RECVS


def possibly_dead(graph: Graph, is_cause: Callable[[Node], bool] = makes_dead) -> set[str]:
    """The nodes that may have a dead input or output, because of one of these causes."""
    return set(conditions_of(graph, is_cause))


def steers_deadness(node: Node, nodes: Mapping[str, Node]) -> bool:
    """Whether a node is part of a branch's or a loop's frame, and not of the work within it."""
    is_pivot = node.op == "Identity" and nodes[node.inputs[0].node].op in SWITCHES
    return is_pivot or node.op in _STEERING or makes_dead(node)


def conditions_of(
    graph: Graph, is_cause: Callable[[Node], bool] = makes_dead
) -> dict[str, Conditions]:
    """When each node runs, for those that may have a dead input or output."""
    dead: dict[str, Conditions] = {}
    # For the outputs of those nodes and, under a node's name, for a control edge from it.
    live_if: dict[Output | str, Conditions] = {}
    for node in graph.nodes:
        if not dead and not is_cause(node):
            continue
        inputs = [live_if.get(value, ALWAYS) for value in node.inputs]
        runs = ALWAYS.union(*inputs, *(live_if.get(name, ALWAYS) for name in node.control_inputs))
        if node.op == "ControlTrigger" or not (runs or is_cause(node)):
            continue
        if node.op in MERGES:
            runs = _either(inputs, node)
        elif len(runs) > MAX_CONDITIONS or (is_cause(node) and node.op not in SWITCHES):
            runs = frozenset({(node.name, None)})
        dead[node.name] = live_if[node.name] = runs
        for value in node.outputs:
            if node.op in SWITCHES:
                live_if[value] = runs | {(_predicate(node, graph), value.slot)}
            else:
                live_if[value] = frozenset({(value, None)}) if node.schema is FRAME else runs
    return dead


def _either(inputs: Sequence[Conditions], merge: Node) -> Conditions:
    """When a Merge is live. Two sides of one predicate leave only the conditions they share."""
    if len(inputs) == 2:
        left, right = inputs[0] - inputs[1], inputs[1] - inputs[0]
        if len(left) == len(right) == 1 and len({subject for subject, _ in left | right}) == 1:
            return inputs[0] & inputs[1]
    return frozenset({(merge.name, None)})


def _predicate(switch: Node, graph: Graph) -> Output:
    value = switch.inputs[1]
    for _ in range(MAX_CONDITIONS):
        if graph[value.node].schema.name == "Identity":
            value = graph[value.node].inputs[0]
    return value
