"""Send together the results of one region that go to one device."""

from collections import defaultdict

from attrs import evolve

from devices.device_set import DeviceSet
from devices.names import DeviceSpec
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.regions import REGION
from scheduler.ops.transfers import RECV_EDGE
from scheduler.passes.deadness import possibly_dead


def bundle_transfers(graph: Graph, devices: DeviceSet) -> Graph:
    """The first of their Sends takes them all, and its Recv gives them all.

    They are ready at the same moment, so none waits any longer. Links that have a cost of their
    own, and values that may be dead, keep a transfer for each.
    """
    bundles: dict[tuple[str, DeviceSpec], list[tuple[Node, Node]]] = defaultdict(list)
    recvs = [node for node in graph.nodes if node.schema is RECV_EDGE]
    dead = possibly_dead(graph) if recvs else set()
    for recv in recvs:
        send = graph[recv.control_inputs[0]]
        source = graph[send.inputs[0].node]
        is_direct = all(devices[node.device].can_be_borrowed for node in (send, recv))
        if source.schema is REGION and is_direct and source.name not in dead:
            bundles[source.name, recv.device].append((send, recv))
    nodes, moved, renamed = dict(graph.by_name), dict[Output, Output](), dict[str, str]()
    for (send, recv), *others in bundles.values():
        for slot, (later_send, later_recv) in enumerate(others, 1):
            moved[Output(later_recv.name)] = Output(recv.name, slot)
            renamed |= {later_send.name: send.name, later_recv.name: recv.name}
        pairs = [(send, recv), *others]
        nodes[send.name] = evolve(send, inputs=tuple(own.inputs[0] for own, _ in pairs))
        nodes[recv.name] = evolve(recv, dtypes=tuple(own.dtypes[0] for _, own in pairs))
    if not moved:
        return graph
    kept = (node for name, node in nodes.items() if name not in renamed)
    joined = (rewired(n, moved, [renamed.get(c, c) for c in n.control_inputs]) for n in kept)
    return evolve(graph, nodes=tuple(joined))
