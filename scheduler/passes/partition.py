"""Cut a graph into regions, with a Send and a Recv wherever an edge crossed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import numpy as np
from attrs import evolve

from devices.dtypes import OBJECT
from rendezvous import route
from scheduler.graph.editing import with_edges
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_const
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE

R = TypeVar("R", bound=Hashable)

_CONTROL = -1  # The slot that stands for a control edge.


def partition(graph: Graph) -> Graph:
    """Cut a placed graph between its devices."""
    nodes = cut(graph, lambda node: node.device or None)
    return evolve(graph, nodes=tuple(node for node, _ in nodes))


def cut(graph: Graph, region_of: Callable[[Node], R | None]) -> Iterator[tuple[Node, R | None]]:
    """Yield the nodes in order, with their regions. A node with no region is available in all.

    One pair serves each tensor and destination. Its Send comes right after the producer, and its
    Recv right before the first consumer.
    """
    regions = {node.name: region_of(node) for node in graph.nodes}
    namer = Namer(graph.by_name)
    recvs: dict[tuple[Output, R | None], Node] = {}
    after: dict[str, list[Node]] = defaultdict(list)
    before: dict[str, list[Node]] = defaultdict(list)

    def local(output: Output, consumer: Node) -> Output:
        region = regions[consumer.name]
        if regions[output.node] in (None, region):
            return output
        if (output, region) not in recvs:
            *sending, recv = _transfer(graph[output.node], output, consumer, namer)
            after[output.node] += sending
            before[consumer.name].append(recv)
            recvs[output, region] = recv
        return Output(recvs[output, region].name)

    def localized(node: Node) -> Node:
        if node.schema is RECV_EDGE:  # An earlier cut made it.
            return node
        inputs = [local(output, node) for output in node.inputs]
        controls = [local(Output(name, _CONTROL), node).node for name in node.control_inputs]
        return with_edges(node, inputs, controls)

    for node in [localized(node) for node in graph.nodes]:
        for part in (*before.get(node.name, ()), node, *after.get(node.name, ())):
            yield part, regions[node.name]


def _transfer(producer: Node, output: Output, consumer: Node, namer: Namer) -> Iterator[Node]:
    if output.slot == _CONTROL:  # An empty tensor stands for the edge, and is dead if that is.
        signal = make_const(namer.fresh(f"{producer.name}_done"), np.zeros(0, np.float32))
        producer = evolve(signal, control_inputs=(producer.name,), device=producer.device)
        output = Output(producer.name)
        yield producer
    name = namer.fresh(producer.name)
    dtype = producer.dtypes[output.slot]
    path = route(producer.device, consumer.device, name)
    send = Node(
        namer.fresh(f"{name}/send"),
        "_Send",
        (output,),
        device=producer.device,
        attrs={"T": dtype, "route": path},
        schema=SEND_EDGE,
        origin=producer.origin if dtype == OBJECT else None,  # Only an object can fail to be sent.
    )
    yield send
    yield Node(
        name,
        "_Recv",
        control_inputs=(send.name,),
        device=consumer.device,
        attrs={"tensor_type": dtype, "route": path},
        schema=RECV_EDGE,
        dtypes=(dtype,),
    )
