"""Place a graph for a file: as a runtime would, but feeds, constants and loops need a device."""

from collections.abc import Sequence

from attrs import evolve

from devices.device_set import DeviceSet
from devices.names import DeviceSpec
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG, is_constant
from scheduler.graph.traversal import readers_of
from scheduler.ops.deadness import FRAME
from scheduler.passes.place import Placement, Site, place


def place_all(
    graph: Graph,
    feed_requests: Sequence[DeviceSpec],
    site: Site,
    devices: DeviceSet,
    placement: Placement | None,
) -> Graph:
    """Place a graph. A constant that asks for no device gets none, and its readers get copies."""
    requests = dict(zip(graph.parameters, feed_requests, strict=True))
    requests |= {node.name: node.device for node in graph.nodes if is_constant(node)}
    *nodes, end = place(_loops_kept_whole(graph), site, devices, _NoResourcesYet(), placement).nodes
    asked = {
        name: devices.require(devices.grant(request), site.device)
        for name, request in requests.items()
        if request
    }
    working = [node.device for node in nodes if node.name not in requests]
    readers = readers_of(nodes)
    returned = {*end.predecessors}

    def placed(node: Node) -> Node:
        if node.name in asked:
            return evolve(node, device=asked[node.name])
        if node.schema is ARG or (is_constant(node) and node.name in returned):
            near = [reader.device for reader in readers[node.name]]
            near = near or working or [*asked.values()] or [site.device]
            return evolve(node, device=site.device if site.device in near else near[0])
        return _all_on(node, node.device)

    return evolve(graph, nodes=(*map(placed, nodes), end))


class _NoResourcesYet:
    """The placement of resources when none lives anywhere yet, and each has one handle."""

    def find(self, handle: Node) -> None:
        return None

    def settle(self, handle: Node, device: DeviceSpec) -> DeviceSpec:
        return device


def _loops_kept_whole(graph: Graph) -> Graph:
    """Colocate each TensorFlow 1 loop, as no file can give a Send a key for each iteration."""
    frames = {o.node: node for node in graph.nodes if node.schema is FRAME for o in node.inputs}

    def with_frame(node: Node) -> Node:
        if frame := frames.get(node.name):
            labels = (*node.colocate_with, frame.name)
            return evolve(node, device=frame.device or node.device, colocate_with=labels)
        return node

    return evolve(graph, nodes=tuple(map(with_frame, graph.nodes)))


def _all_on(node: Node, device: DeviceSpec) -> Node:
    if node.schema is not FRAME:
        return evolve(node, device=device)
    iteration: Graph = node.attrs["iteration"].graph
    iteration = evolve(iteration, nodes=tuple(_all_on(inner, device) for inner in iteration.nodes))
    return evolve(node, device=device, attrs={**node.attrs, "iteration": Body.of(iteration)})
