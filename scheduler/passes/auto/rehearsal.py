"""Play a proposal through as a run would go: each device takes its tasks as they become ready."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from itertools import pairwise

from attrs import frozen

from devices import Cpu
from scheduler.passes.auto.proposals import Proposal
from scheduler.passes.auto.work import LOCKED_SECONDS, Work


@frozen(eq=False)
class Rehearsal:
    seconds: float
    order: list[int]  # In which the tasks start.
    starts: list[float]
    ends: list[float]
    busy: list[list[tuple[float, float]]]  # For each device, in order.

    def reserve(self, device: int, start: float, end: float) -> bool:
        """Take a device for this time, if it has nothing else to do in the most of it."""
        spans, margin = self.busy[device], (end - start) / 20
        index = bisect_right(spans, start + margin, key=lambda span: span[1])
        if index < len(spans) and spans[index][0] < end - margin:
            return False
        spans.insert(index, (start + margin, end - margin))
        return True


def rehearse(proposal: Proposal, work: Work) -> Rehearsal:
    machine, devices = work.machine, proposal.devices
    count = len(devices)
    costs = work.costs[range(count), [work.kinds[device] for device in devices]].tolist()
    turns = [0] * count
    for turn, task in enumerate(proposal.order):
        turns[task] = turn
    outgoing: list[list[tuple[int, int, int]]] = [[] for _ in devices]
    for task, needs in enumerate(work.needs):
        for producer, slot, size in needs:
            outgoing[producer].append((task, slot, size))

    waiting_for = [*map(len, work.needs)]
    successors = _first_strands(proposal, work)
    for task in successors.values():
        waiting_for[task] += 1
    ready_at, starts, ends = [0.0] * count, [0.0] * count, [0.0] * count
    idle_from = [0.0] * len(machine.devices)
    link_idle_from: dict[tuple[int, int], float] = defaultdict(float)
    busy: list[list[tuple[float, float]]] = [[] for _ in machine.devices]
    ready = [(0.0, False, turns[task], task) for task in range(count) if not waiting_for[task]]
    heapq.heapify(ready)
    order, locked_seconds = [], work.locked_seconds

    def release(task: int, time: float, *, is_sent: bool) -> None:
        ready_at[task] = max(ready_at[task], time)
        waiting_for[task] -= 1
        if not waiting_for[task]:
            is_queued = bool(costs[task]) or (is_sent and ready_at[task] > 0)
            heapq.heappush(ready, (ready_at[task], is_queued, turns[task], task))

    while ready:
        since, is_queued, _, task = heapq.heappop(ready)
        order.append(task)
        here = devices[task]
        # What costs nothing runs on in the strand that made its inputs, if one did.
        start = starts[task] = max(since, idle_from[here]) if is_queued or costs[task] else since
        end = ends[task] = start + costs[task]
        if costs[task]:
            idle_from[here] = end
            busy[here].append((start, end))
        if task in successors:
            release(successors[task], start, is_sent=False)
        arrivals: dict[tuple[int, int], float] = {}
        for reader, slot, size in outgoing[task]:
            there = devices[reader]
            if there != here and (slot, there) not in arrivals:
                link = machine.links[here][there]
                sent = end
                if length := size / link.bandwidth:
                    sent = max(end, link_idle_from[here, there]) + length
                    link_idle_from[here, there] = sent
                arrivals[slot, there] = sent + link.latency
                locked_seconds += LOCKED_SECONDS * isinstance(machine.devices[there], Cpu)
            release(reader, arrivals.get((slot, there), end), is_sent=there != here)
    order.sort(key=starts.__getitem__)
    return Rehearsal(max(ends) + locked_seconds, order, starts, ends, busy)


def _first_strands(proposal: Proposal, work: Work) -> dict[int, int]:
    """What needs nothing computed is one strand on its device, with one place in the queue."""
    strands = defaultdict(list)
    for task in proposal.order:
        if not work.is_free[task] and all(work.is_early[need.task] for need in work.needs[task]):
            strands[proposal.devices[task]].append(task)
    return dict(pair for tasks in strands.values() for pair in pairwise(tasks))
