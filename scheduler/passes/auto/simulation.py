"""Simulate the run of a proposal, whose strands take slices of their devices in turn."""

import heapq
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import count

from attrs import define, evolve

from devices import Timeslice
from devices.names import ANYWHERE
from scheduler.graph.nodes import Node
from scheduler.graph.structure import is_constant
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.passes.auto.proposals import Proposal
from scheduler.passes.auto.work import LOCKED_SECONDS, TaskGraph, runs_numpy
from scheduler.passes.partition import partition
from scheduler.passes.strands import split_into_strands

Span = tuple[float, float]

_SLICE = Timeslice().length


def strands_of(proposal: Proposal, work: TaskGraph) -> Sequence[Sequence[Node]]:
    """The strands that the compiler would make of a proposal. The last is the caller's."""
    graph, devices = work.inferred.graph, work.machine.devices

    def placed(task: int) -> Node:
        node = graph.nodes[task]
        device = ANYWHERE if is_constant(node) else devices[proposal.devices[task]].name
        return evolve(node, device=device)

    nodes = tuple(map(placed, proposal.order))
    if not any(proposal.devices):
        return [[node for node in nodes if node.device]]
    return split_into_strands(partition(evolve(graph, nodes=nodes)), lambda n: n.schema.waits)


@define(eq=False)
class _Strand:
    device: int
    nodes: deque[Node]  # Those yet to run.


class Simulation:
    def __init__(self, strands: Sequence[Sequence[Node]], work: TaskGraph) -> None:
        self._work = work
        numbers = work.machine.numbers
        recvs = (node for nodes in strands for node in nodes if node.schema is RECV_EDGE)
        self._targets = {node.attrs["route"]: numbers[node.device] for node in recvs}
        self._arrivals: dict[str, float] = {}
        self._waiters: dict[str, _Strand] = {}
        self._links_idle_from: dict[tuple[int, int], float] = defaultdict(float)
        self._loads: dict[tuple[int, int], list[float]] = defaultdict(list)  # Transfer times.
        self._queues: dict[int, deque[_Strand]] = defaultdict(deque)
        # A strand joins its device's queue or, with None, the device's slice ends.
        self._events: list[tuple[float, int, int, _Strand | None]] = []
        self._ticks = count()
        self._locked_seconds = work.locked_seconds
        self._busy: dict[int, list[Span]] = defaultdict(list)
        self.spans: dict[str, Span] = {}  # Only the nodes that take time have one.
        for nodes in (strands[-1], *strands[:-1]):
            self._wake(0.0, _Strand(numbers[nodes[0].device], deque(nodes)))
        self.seconds = self._play() + self._locked_seconds

    @property
    def at_worst(self) -> float:
        """The run's seconds if the transfers on a link get in one another's way."""
        return self.seconds + max((sum(s) - max(s) for s in self._loads.values()), default=0.0)

    def reserve(self, device: int, start: float, end: float) -> bool:
        """Take a device for this time, if it has nothing else to do in most of it."""
        spans, margin = self._busy[device], (end - start) / 20
        index = bisect_right(spans, start + margin, key=lambda span: span[1])
        if index < len(spans) and spans[index][0] < end - margin:
            return False
        spans.insert(index, (start + margin, end - margin))
        return True

    def _play(self) -> float:
        now, driving = 0.0, set[int]()
        while self._events:
            now, _, device, strand = heapq.heappop(self._events)
            if strand:
                self._queues[device].append(strand)
            else:
                driving.remove(device)
            if device not in driving and self._queues[device]:
                driving.add(device)
                end = self._drive(self._queues[device].popleft(), now)
                heapq.heappush(self._events, (end, next(self._ticks), device, None))
        return now

    def _drive(self, strand: _Strand, now: float) -> float:
        """Run a strand for one slice, which may end at a Recv or a kernel, but never at a Send."""
        device, end = strand.device, now + _SLICE
        while strand.nodes:
            node = strand.nodes[0]
            if node.schema is SEND_EDGE:
                self._send(node, device, now)
            elif node.schema is RECV_EDGE and not self._has_arrived(node, strand, now):
                break
            elif now > end:
                self._wake(now, strand)
                break
            elif cost := self._work.cost(node.name, device):
                self.spans[node.name] = (now, now + cost)
                self._busy[device].append((now, now + cost))
                now += cost
            strand.nodes.popleft()
        return now

    def _send(self, node: Node, source: int, now: float) -> None:
        route, machine, inferred = node.attrs["route"], self._work.machine, self._work.inferred
        if (target := self._targets[route]) != source:
            link, (value,) = machine.links[source][target], node.inputs
            if value in inferred.values and (length := inferred.size(value) / link.bandwidth):
                now = max(now, self._links_idle_from[source, target]) + length
                self._links_idle_from[source, target] = now
                self._loads[source, target].append(length)
            now += link.latency
            self._locked_seconds += LOCKED_SECONDS * runs_numpy(machine.devices[target])
        self._arrivals[route] = now
        if waiter := self._waiters.pop(route, None):
            self._wake(now, waiter)

    def _has_arrived(self, recv: Node, strand: _Strand, now: float) -> bool:
        """Whether a Recv's value is there. If not, the strand is woken when it is."""
        route = recv.attrs["route"]
        if route not in self._arrivals:
            self._waiters[route] = strand
            return False
        if self._arrivals[route] > now:
            self._wake(self._arrivals[route], strand)
        return self._arrivals[route] <= now

    def _wake(self, time: float, strand: _Strand) -> None:
        heapq.heappush(self._events, (time, next(self._ticks), strand.device, strand))
