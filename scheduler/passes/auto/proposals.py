"""Ways to give each task a device. None is best for every graph."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler.graph.structure import ARG, is_constant
from scheduler.passes.auto.work import CONTROL, TaskGraph

_RELUCTANCE = 1e-9  # These seconds break a tie in favour of a device that has the inputs.
_DEVICES_PER_RESERVED = 8


class Proposal(NamedTuple):
    devices: Sequence[int]  # For each task.
    order: Sequence[int]  # Each task comes after those that it needs.
    hoped: float = 0.0  # The seconds that it would take were it followed to the letter, if known.


def proposals(work: TaskGraph) -> Iterator[Proposal]:
    """Yield assignments to try. HEFT is last, since a real run strays furthest from it."""
    yield listed(work)
    totals = work.costs.sum(axis=0)[work.kinds[: work.machine.usable]]
    if fastest := int(totals.argmin()):
        yield all_on(fastest, work)
    yield in_blocks(work, totals.tolist())
    if reserved := work.machine.usable // _DEVICES_PER_RESERVED:
        yield listed(work, reserved=reserved)
    yield listed(work, by_rank=True)


def all_on(device: int, work: TaskGraph) -> Proposal:
    return Proposal([work.homes.get(g, device) for g in work.groups], _early_first(work))


def in_blocks(work: TaskGraph, totals: Sequence[float]) -> Proposal:
    """Cut the depth-first order into one run for each device, so that branches stay whole."""
    speeds = np.array([min(totals) / total if total else 1.0 for total in totals])
    ends = np.cumsum(speeds) / speeds.sum() * sum(work.least)
    middles = np.cumsum(work.least) - np.array(work.least) / 2
    blocks = np.searchsorted(ends[:-1], middles).tolist()
    assignment = _Assignment(work)
    for task, block in enumerate(blocks):
        assignment.put(task, None if work.is_free[task] else block)
    return Proposal(assignment.finish(), _early_first(work))


def listed(work: TaskGraph, *, by_rank: bool = False, reserved: int = 0) -> Proposal:
    """Put each task where it would end soonest.

    Tasks are taken as they become ready, as devices take them, or `by_rank`, which is HEFT. The
    last `reserved` devices are kept for tasks that would lose half their slack in a queue.
    """
    machine, assignment = work.machine, _Assignment(work)
    kinds = np.array(work.kinds)
    idle_from = np.zeros(len(machine.devices))
    ends = assignment.ends
    waiting_for = [len({need.task for need in needs}) for needs in work.needs]
    ready = [(0.0, -work.ranks[task], task) for task, count in enumerate(waiting_for) if not count]
    heapq.heapify(ready)
    spans = {}
    returned = {need.task: need.size for need in work.needs[-1]}
    while ready:
        since, _, task = heapq.heappop(ready)
        is_free = work.is_free[task]
        starts = np.zeros(len(kinds)) if is_free else idle_from.copy()
        moves = np.zeros(len(kinds))
        for producer, _, size in work.needs[task]:
            if (source := assignment.device_of(producer)) is not None:
                np.maximum(starts, ends[producer] + machine.delays(source, size), out=starts)
                moves[source] -= _RELUCTANCE
        if task in returned:  # It has yet to reach the caller.
            moves += machine.delays(0, returned[task])
        done = starts + work.costs[task][kinds]
        best = None
        if not is_free:
            best = int((done + moves)[: machine.usable - reserved].argmin())
            slack = work.lower_bound - since - work.ranks[task]
            if reserved and starts[best] - since > slack / 2:
                best = int((done + moves)[: machine.usable].argmin())
        start = ends[task] = max([ends[need.task] for need in work.needs[task]], default=0.0)
        if (device := assignment.put(task, best)) is not None:
            start, ends[task] = max(start, starts.item(device)), max(start, done.item(device))
            if not is_free:
                idle_from[device] = ends[task]
        spans[task] = (start, ends[task])
        for reader in work.readers[task]:
            waiting_for[reader] -= 1
            if not waiting_for[reader]:
                since = 0.0 if by_rank else max([ends[need.task] for need in work.needs[reader]])
                heapq.heappush(ready, (since, -work.ranks[reader], reader))
    order = _framed(sorted(spans, key=spans.__getitem__), work)
    return Proposal(assignment.finish(), order, max(ends))


def _early_first(work: TaskGraph) -> list[int]:
    """Order the tasks so that arguments and weights are sent before any kernel runs."""
    return _framed(sorted(range(len(work.groups)), key=lambda task: not work.is_early[task]), work)


def _framed(order: Sequence[int], work: TaskGraph) -> list[int]:
    """Put arguments and constants, which every strand starts with, first, and the Return last."""
    nodes = work.inferred.graph.nodes

    def part(task: int) -> tuple[bool, bool, bool]:
        return nodes[task].schema is not ARG, not is_constant(nodes[task]), task == len(nodes) - 1

    return sorted(order, key=part)


class _Assignment:
    """Keeps groups together, and finds a device for each task that costs nothing.

    One that needs nothing computed, such as a variable's read, goes where it is first used. Any
    other follows its last input.
    """

    def __init__(self, work: TaskGraph) -> None:
        self._work = work
        self._devices = dict(work.homes)  # By group.
        self.ends = [0.0] * len(work.groups)

    def device_of(self, task: int) -> int | None:
        return self._devices.get(self._work.groups[task])

    def put(self, task: int, device: int | None) -> int | None:
        """Assign a task, after those that it needs. Return its device, if that is known yet."""
        needs, is_early = self._work.needs[task], self._work.is_early
        if device is None:
            placed = [
                need
                for need in needs
                if self.device_of(need.task) is not None
                and (need.slot != CONTROL or not is_early[need.task])
            ]
            if not placed:
                return self.device_of(task)
            last = max(placed, key=lambda n: (not is_early[n.task], self.ends[n.task], n.size))
            device = self._devices[self._work.groups[last.task]]
        device = self._devices.setdefault(self._work.groups[task], device)
        unplaced = [task]
        for reader in unplaced:  # The list grows as it is walked.
            for need in self._work.needs[reader]:
                if need.slot != CONTROL and self.device_of(need.task) is None:
                    self._devices[self._work.groups[need.task]] = device
                    unplaced.append(need.task)
        return device

    def finish(self) -> list[int]:
        return [self._devices.get(group, 0) for group in self._work.groups]
