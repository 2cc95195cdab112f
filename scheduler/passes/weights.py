"""Find the values, and the arithmetic on them, that stay the same from call to call."""

from collections.abc import Iterable, Set

import numpy as np
from attrs import evolve

from devices.dtypes import INT32, OPAQUE, RESOURCE
from devices.kernels import Trait
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.editing import with_edges
from scheduler.graph.graph import Graph, all_nodes, callees
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, READ_REF, RETURN, is_constant, make_node
from scheduler.graph.traversal import prune
from scheduler.ops.regions import REGION
from scheduler.ops.transfers import RECV_EDGE
from scheduler.ops.weights import DERIVE, READ_WEIGHT, WEIGHT_VALUE
from scheduler.passes.colocate import is_handle, is_reference
from scheduler.passes.deadness import possibly_dead
from scheduler.passes.polling import polls_of

MIN_WEIGHT_SIZE = 1_024  # Folding has already refused what is made of smaller constants.


def is_read(node: Node) -> bool:
    is_a_read = node.schema in (READ_REF, READ_WEIGHT) or node.schema.name == "ReadVariableOp"
    return is_a_read and node.dtypes[0] not in OPAQUE


def weights_in(graph: Graph) -> set[Output]:
    """The values that stay the same from call to call, until another function writes a variable."""
    weights, written = set(), _written(graph)
    for node in graph.nodes:
        source = graph[node.control_inputs[0]].inputs[0] if node.schema is RECV_EDGE else None
        if (
            (is_read(node) and node.inputs[0] not in written)
            or (node.schema is ARG and node.attrs.get("steady"))
            or source in weights
        ):
            weights.add(Output(node.name))
    return weights


def _written(graph: Graph) -> set[Output]:
    """The variables that the graph itself changes. Packing those for each call would be a waste."""
    return {
        value
        for node in graph.nodes[:-1]
        if node.schema.stateful and not (node.schema.waits or node.has(Trait.READ_ONLY))
        for value in node.inputs
        if graph.dtype(value) == RESOURCE or is_reference(graph[value.node], value.slot)
    }


def may_write(graph: Graph) -> bool:
    """Whether a graph, or what it calls, has an effect that a read might have to follow."""
    return not all(map(_is_harmless, all_nodes(graph)))


def _is_harmless(node: Node) -> bool:
    if node.schema.waits:
        return any(callees(node)) and node.op != "RemoteCall" and not polls_of(node)
    is_a_draw = "seed" in node.attrs and not node.schema.name.startswith("Stateful")
    is_plain = node.schema in (ARG, RETURN) or node.op == "Assert" or is_handle(node)
    return not node.schema.stateful or is_a_draw or is_plain or node.has(Trait.READ_ONLY)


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


def read_first(graph: Graph) -> Graph:
    """Where nothing can write a variable meanwhile, let no read wait for the work before it.

    A gather from a variable becomes a read and a pure gather. All the work is then one pure run.
    """
    reads = [n for n in graph.nodes if _can_be_a_read(n) or (is_read(n) and n.control_inputs)]
    if not reads or may_write(graph):
        return graph
    names = {node.name for node in reads} - possibly_dead(graph)
    editor = GraphBuilder(graph.name, graph.by_name)
    awaited: list[str] = []  # What the reads waited for, which must still run.
    for node in graph.nodes:
        if node.name in names and node.schema.name == "ResourceGather":
            node = _gather_from_a_read(node, editor)
        elif node.name in names:
            awaited += node.control_inputs
            node = evolve(node, control_inputs=())
        elif node.schema is RETURN:
            node = with_edges(node, node.inputs, dict.fromkeys((*node.control_inputs, *awaited)))
        editor.keep(node)
    return prune(editor.edited(graph))


def _can_be_a_read(node: Node) -> bool:
    """Whether a gather may read its whole table, which a later scatter would have to copy."""
    model = node.origin and node.origin.model
    return node.schema.name == "ResourceGather" and not (model and model.scatters)


def _gather_from_a_read(node: Node, editor: GraphBuilder) -> Node:
    (handle, indices), batch_dims = node.inputs, node.attrs["batch_dims"]
    if batch_dims < 0:  # The gather itself reports that error.
        return node
    read = make_node(
        node.name, READ_WEIGHT, [handle], [RESOURCE], dtype=node.dtypes[0], is_gathered=True
    )
    table = editor.add(evolve(read, op=node.op, device=node.device, origin=node.origin))
    axis = editor.constant(np.array(batch_dims, INT32), "constant")
    inputs = Output(table.name), indices, axis
    gather = make_node("", "GatherV2", inputs, [*map(editor.dtype, inputs)], batch_dims=batch_dims)
    return evolve(node, schema=gather.schema, inputs=inputs, attrs=gather.attrs)


def with_arrays(graph: Graph, *, keep: bool, but: Set[tuple[str, int]] = frozenset()) -> Graph:
    """Give an array to each node that would be given a `Weight` and can't take one.

    Regions and Derive nodes can, and so can the inputs that `but` lists by node and position.
    """
    held = {value for node in graph.nodes if _gives_weights(node) for value in node.outputs}
    if not held:
        return graph
    editor, arrays = GraphBuilder(graph.name, graph.by_name), dict[Output, Output]()

    def given(node: Node, position: int, value: Output) -> Output:
        takes_weights = (
            node.schema in (DERIVE, REGION, WEIGHT_VALUE) or (node.name, position) in but
        )
        if value not in held or takes_weights:
            return value
        if value not in arrays:
            source = graph[value.node]
            made = make_node(value.node, WEIGHT_VALUE, [value], [graph.dtype(value)], keep=keep)
            (arrays[value],) = editor.add(evolve(made, device=source.device or node.device)).outputs
        return arrays[value]

    for node in graph.nodes:
        if not held.isdisjoint(node.inputs):
            node = evolve(node, inputs=tuple(given(node, *pair) for pair in enumerate(node.inputs)))
        editor.keep(node)
    return editor.edited(graph)


def _gives_weights(node: Node) -> bool:
    if node.schema is DERIVE:
        return bool(node.attrs["derivation"].gives_weights)
    return node.schema is READ_WEIGHT or (node.schema is ARG and bool(node.attrs.get("steady")))


def reading_weights(graph: Graph) -> Graph:
    """Have each read that a region or a Derive node takes for a weight give a `Weight`."""
    taken = {
        value.node
        for node in graph.nodes
        if node.schema is REGION or (node.schema is DERIVE and _gives_weights(node))
        for value, parameter in zip(node.inputs, _parameters(node), strict=True)
        if parameter.attrs["steady"] and is_read(graph[value.node])
    }
    variables = {(graph[name].inputs[0], graph[name].dtypes) for name in taken}
    devices = {graph[name].device for name in taken}
    used = {value.node for node in graph.nodes for value in node.inputs}
    is_in_any_order = bool(taken) and not may_write(graph) and not possibly_dead(graph)

    def changed(node: Node) -> Node:
        if not is_read(node) or node.schema is READ_WEIGHT:
            return node
        # Keras reads a recurrent layer's weights again for nothing, which would keep the originals.
        is_idle = node.name not in used and (node.inputs[0], node.dtypes) in variables
        if is_idle and is_in_any_order:
            nothing = make_node(node.name, "NoOp", [], [])
            return evolve(nothing, control_inputs=node.control_inputs, device=node.device)
        attrs = {"dtype": node.dtypes[0], "is_gathered": False}
        # Any other unused read is only a check, which a `Shortcut` can then make once for all.
        is_a_check = node.name not in used and is_in_any_order and node.device in devices
        is_weight = is_idle or is_a_check or node.name in taken
        return evolve(node, schema=READ_WEIGHT, attrs=attrs) if is_weight else node

    nodes = map(changed, graph.nodes)
    return with_arrays(evolve(graph, nodes=tuple(nodes)), keep=True)


def _parameters(call: Node) -> list[Node]:
    function = next(callees(call)).graph
    return [function[name] for name in function.parameters]
