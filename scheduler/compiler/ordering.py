"""The pass that puts first the work that another device is waiting for."""

from devices.device_set import DeviceSet
from scheduler.graph.graph import Graph
from scheduler.graph.order import stable_order
from scheduler.ops.transfers import SEND_EDGE


def sends_first(graph: Graph, devices: DeviceSet) -> Graph:
    sends = (node for node in graph.nodes if node.schema is SEND_EDGE)
    return stable_order(graph, sends) if has_overlap(graph, devices) else graph


def has_overlap(graph: Graph, devices: DeviceSet) -> bool:
    """Whether two of a placed graph's devices can work at the same time."""
    names = {node.device for node in graph.nodes if node.device}
    return len(names) > 1 and not all(devices[name].takes_turns for name in names)
