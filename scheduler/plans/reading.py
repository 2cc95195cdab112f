"""Read the plan off a compiled program. Nothing here runs until a plan is asked for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from devices.device_set import DeviceSet
from devices.dtypes import OPAQUE, STRING
from devices.kernels.elements import full_sizes
from devices.names import DeviceSpec
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.compiler.program import Program
from scheduler.functions.values import Spec
from scheduler.graph.definitions import ModelDef
from scheduler.graph.nodes import Node, Output
from scheduler.ops.user import op_name
from scheduler.passes.choices import PlacedGraph, Reason
from scheduler.passes.shapes.abstract_values import AbstractValue, key_of
from scheduler.passes.shapes.inference import LARGE, SMALL, InferredGraph, OpenSizes, ShapeInference
from scheduler.plans.plan import Plan
from scheduler.plans.records import FunctionPlan, Move, PlacedNode, PlannedTransfer

Shapes = Callable[[PlacedGraph, Output], Shape]


def plan_of(program: Program, devices: DeviceSet) -> Plan:
    graphs = [graph for graph in program.graphs if isinstance(graph, PlacedGraph)]
    inferred = cache(lambda sizes: _inferred(graphs, sizes))  # A plan with no transfers needs none.

    def shape_of(graph: PlacedGraph, value: Output) -> Shape:
        """The shape of a value, with the sizes that are the same for small and large inputs."""
        small, large = (inferred(sizes)[graph].values[value].shape for sizes in (SMALL, LARGE))
        if small is None or large is None or len(small) != len(large):
            return UNKNOWN_SHAPE
        return Shape(tuple(a if a == b else None for a, b in zip(small, large, strict=True)))

    as_written = cache(_requests_in)
    functions = (_function_plan(graph, shape_of, as_written) for graph in graphs)
    names = tuple(device.name.short_name for device in devices)
    return Plan(names, tuple(dict.fromkeys(functions)), program.module.source)


def _function_plan(
    graph: PlacedGraph,
    shape_of: Shapes,
    as_written: Callable[[ModelDef, str | None], Mapping[str, DeviceSpec]],
) -> FunctionPlan:
    choices = graph.choices
    nodes, moves = [], []
    for node in (node for node in graph.nodes if node.device):
        # Colocation gives a whole group one request, so the node's own is read from its model.
        request = choices.requests.get(node.name)
        if node.origin and (model := node.origin.model) and node.origin.source is None:
            function = node.origin.function if node.origin.function in model.functions else None
            request = as_written(model, function).get(node.origin.name, request)
        is_moved = request is not None and not request.admits(node.device)
        reason = _reason(node, graph, is_moved)
        inputs, controls = (
            tuple(name for name in dict.fromkeys(names) if graph[name].device)
            for names in ([value.node for value in node.inputs], node.control_inputs)
        )
        device, source = node.device.short_name, node.origin.source if node.origin else None
        nodes.append(PlacedNode(node.name, op_name(node), device, reason, inputs, controls, source))
        if is_moved:
            moves.append(Move(node.name, str(request), device, reason))
    transfers = tuple(_transfers(graph, shape_of))
    return FunctionPlan(
        graph.name, choices.caller.short_name, tuple(nodes), transfers, tuple(moves)
    )


def _reason(node: Node, graph: PlacedGraph, is_moved: bool) -> Reason:
    choices = graph.choices
    if node.device != choices.devices[node.name]:
        # After placement a node is moved only off a GPU, or by a cluster, to the process that has
        # its random stream, its rendezvous key or its file.
        return Reason.OFF_GPU if choices.devices[node.name].type == "GPU" else Reason.RESOURCE
    if choices.reasons[node.name] is not Reason.ASKED or not is_moved:
        return choices.reasons[node.name]
    is_granted = choices.requests[node.name].admits(node.device)
    return Reason.COLOCATION if is_granted else Reason.NO_SUCH_DEVICE


def _transfers(graph: PlacedGraph, shape_of: Shapes) -> Iterator[PlannedTransfer]:
    edges: dict[tuple[str, int | None, DeviceSpec], None] = {}
    for node in graph.nodes:
        for name, slot in (*node.inputs, *((name, None) for name in node.control_inputs)):
            if graph[name].device and graph[name].device != node.device:
                edges[name, slot, node.device] = None
    for name, slot, target in edges:
        spec, size = None, 0 if slot is None else None
        if slot is not None:
            dtype = graph[name].dtypes[slot]
            spec = Spec(dtype, None if dtype in OPAQUE else shape_of(graph, Output(name, slot)))
            if (sizes := full_sizes(spec.partial_shape)) is not None and dtype != STRING:
                size = math.prod(sizes) * dtype.itemsize
        yield PlannedTransfer(
            name, slot, graph[name].device.short_name, target.short_name, spec, size
        )


def _inferred(graphs: Sequence[PlacedGraph], sizes: OpenSizes) -> dict[PlacedGraph, InferredGraph]:
    """Infer each function's shapes from what is true of its arguments at every call of it."""
    inference, entry = ShapeInference(), graphs[0]
    by_signature: dict[tuple[str, int], list[PlacedGraph]] = {}
    for graph in graphs[1:]:
        by_signature.setdefault((graph.name, len(graph.parameters)), []).append(graph)
    arguments = {entry: [*map(sizes.fill, entry.choices.shapes)]}
    inferred: dict[PlacedGraph, InferredGraph] = {}
    stale = {entry: None}
    while stale:
        graph, _ = stale.popitem()
        inferred[graph] = inference.infer(graph, arguments[graph])
        for callee, _times in (
            call for calls in inferred[graph].calls.values() for call in calls.values()
        ):
            for placed in by_signature.get((callee.graph.name, len(callee.arguments)), ()):
                known = arguments.get(placed)
                joined = [*map(AbstractValue.join, known or callee.arguments, callee.arguments)]
                if known is None or key_of(joined) != key_of(known):
                    arguments[placed], stale[placed] = joined, None
    return {graph: inferred.get(graph) or inference.infer(graph, ()) for graph in graphs}


def _requests_in(model: ModelDef, function: str | None) -> dict[str, DeviceSpec]:
    nodes = model.nodes if function is None else (s.node for s in model.functions[function].body)
    return {node.name: node.device for node in nodes if node.device}
