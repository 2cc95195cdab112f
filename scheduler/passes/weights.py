"""Which of a graph's values, and which of its arithmetic, stay the same from call to call."""

from collections.abc import Iterable, Set

from devices.dtypes import OPAQUE
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.structure import ARG, READ_REF, is_constant
from scheduler.ops.transfers import RECV_EDGE

MIN_WEIGHT_SIZE = 1_024  # What is made of smaller constants alone, folding has refused.


def weights_in(graph: Graph) -> set[Output]:
    """The values that stay the same array from call to call, until a variable is written."""
    weights = set()
    for node in graph.nodes:
        source = graph[node.control_inputs[0]].inputs[0] if node.schema is RECV_EDGE else None
        if (
            node.schema is READ_REF
            or node.schema.name == "ReadVariableOp"
            or (node.schema is ARG and node.attrs.get("steady"))
            or source in weights
        ) and node.dtypes[0] not in OPAQUE:
            weights.add(Output(node.name))
    return weights


def weight_arithmetic(nodes: Iterable[Node], graph: Graph, weights: Set[Output]) -> set[str]:
    """The pure nodes that depend on weights, and on nothing that changes from call to call."""
    found: set[str] = set()

    def is_weight(value: Output) -> bool:
        source = graph[value.node]
        is_large = is_constant(source) and source.attrs["value"].size >= MIN_WEIGHT_SIZE
        return is_large or value in weights or value.node in found

    for node in nodes:
        if (
            node.schema.is_pure
            and not node.control_inputs
            and OPAQUE.isdisjoint(node.dtypes)
            and any(map(is_weight, node.inputs))
            and all(is_weight(value) or is_constant(graph[value.node]) for value in node.inputs)
        ):
            found.add(node.name)
    return found
