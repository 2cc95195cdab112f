"""Lay scratch buffers out in one block, each in space that earlier ones are done with.

The order of the buffers is planned once, for typical sizes. Each call's offsets follow from it.
"""

import bisect
from collections.abc import Iterable, Sequence

from scheduler.compiler.native.steps import Block, Choice, walk
from scheduler.compiler.native.symbols import ceil_div, typical
from scheduler.compiler.native.views import ALIGNMENT, Buffer


class ScratchPlan:
    def __init__(self, block: Block, results: Iterable[Buffer]) -> None:
        first, last = _lifetimes(block)
        elsewhere = set(results)
        below: dict[Buffer, list[Buffer]] = {}  # Its neighbours there, whenever it has had one.
        starts: dict[Buffer, int] = {}
        taken: list[Buffer] = []  # In order.
        for buffer, time in first.items():
            if not buffer.is_scratch or buffer in elsewhere:
                continue
            taken = [other for other in taken if last[other] >= time]
            start = 0
            for other in taken:
                if start + _typical_bytes(buffer) <= starts[other]:
                    break
                start = starts[other] + _typical_bytes(other)
            starts[buffer] = start
            place = bisect.bisect(taken, start, key=starts.__getitem__)
            below[buffer] = taken[max(place - 1, 0) : place]
            for above in taken[place : place + 1]:
                below[above].append(buffer)
            taken.insert(place, buffer)
        self.buffers = sorted(starts, key=starts.__getitem__)
        numbers = {buffer: number for number, buffer in enumerate(self.buffers)}
        self._below = [[numbers[other] for other in below[buffer]] for buffer in self.buffers]

    def offsets(self, sizes: Sequence[int], first: int) -> tuple[list[int], int]:
        """Where each of the buffers of these sizes in bytes begins, and where the block ends."""
        starts: list[int] = []
        ends: list[int] = []
        for size, below in zip(sizes, self._below, strict=True):
            start = max(map(ends.__getitem__, below)) if below else first
            starts.append(start := -(-start // ALIGNMENT) * ALIGNMENT)
            ends.append(start + size)
        return starts, max(ends, default=first)


def _typical_bytes(buffer: Buffer) -> int:
    return int(max(ceil_div(typical(buffer.nbytes), ALIGNMENT), 1) * ALIGNMENT)


def _lifetimes(block: Block) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and the last step that uses each buffer, in the order of the first."""
    steps = list(walk(block))
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for view in (*step.loads(), *step.targets()):
            first.setdefault(view.buffer.root, time)
            last[view.buffer.root] = time
    for time, step in enumerate(steps):
        if isinstance(step, Choice) and step.repeats:  # What enters a loop must last through it.
            start = time - sum(1 for _ in walk(step.test))
            stop = time + sum(1 for _ in walk(step.if_true))
            for buffer, born in first.items():
                if born < start <= last[buffer]:
                    last[buffer] = max(last[buffer], stop)
    return first, last
