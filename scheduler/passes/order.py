"""The passes that adjust the order of a placed graph."""

from collections.abc import Callable, Iterable

from attrs import evolve

from devices.device_set import DeviceSet
from devices.names import DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.graph.order import stable_order
from scheduler.graph.structure import is_constant
from scheduler.ops.transfers import SEND_EDGE
from scheduler.ops.user import POSITION


def order_plain_ops(graph: Graph, inner_nodes: Callable[[Node], Iterable[Node]]) -> Graph:
    """Chain each device's plain ops by control edges. `inner_nodes` gives all that a call runs."""
    held = {
        node.name: ops
        for node in graph.nodes
        if (ops := [op for op in (node, *inner_nodes(node)) if POSITION in op.attrs])
    }
    if len(held) < 2:
        return graph
    written = sorted(held, key=lambda name: min(op.attrs[POSITION] for op in held[name]))
    latest: dict[DeviceSpec, str] = {}
    nodes = dict(graph.by_name)
    # A gradient's ops may need later ones, so this is the nearest order that the edges allow.
    for node in stable_order(graph, map(graph.__getitem__, written)).nodes:
        devices = dict.fromkeys(op.device for op in held.get(node.name, ()))
        if after := [latest[device] for device in devices if device in latest]:
            nodes[node.name] = evolve(node, control_inputs=(*node.control_inputs, *after))
        latest |= dict.fromkeys(devices, node.name)
    first = [node for node in list(nodes.values())[:-1] if not is_constant(node)]
    return stable_order(evolve(graph, nodes=tuple(nodes.values())), first)


def sends_first(graph: Graph, devices: DeviceSet) -> Graph:
    """Put first the work that another device is waiting for."""
    sends = (node for node in graph.nodes if node.schema is SEND_EDGE)
    return stable_order(graph, sends) if has_overlap(graph, devices) else graph


def has_overlap(graph: Graph, devices: DeviceSet) -> bool:
    """Whether two of a placed graph's devices can work at the same time."""
    names = {node.device for node in graph.nodes if node.device}
    return len(names) > 1 and not all(devices[name].takes_turns for name in names)
