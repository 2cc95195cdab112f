"""A device's queue of runnable work. Synchronous: the device's task does the waiting.

Fresh jobs go in the order in which their runs woke. Spent jobs stand in a line for each kind of
call, oldest run first, and successive turns go to different lines:

    even turns    the line with the oldest run, so that calls finish one by one
    odd turns     the line of the quickest calls, so that those don't wait behind slow ones
    one in ten    the overdue runs, which may be endless, and take a slice each
"""

import itertools
import math
from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from typing import Any, Generic, Protocol, TypeVar

OVERDUE: Hashable = "overdue"
TURNS_PER_OVERDUE_TURN = 10
QUICKER_BY = 4  # Calls within about this factor of each other count as equally quick.
BACKLOG = 3  # Enough waiting calls to keep a device busy while the one before it pauses.

Rank = tuple[float, ...]
_Heap = list[list[Any]]  # Each entry is [place, a tie-breaker, the job or None].


class Ticket(Protocol):
    """What a queue knows of a job's run. Lower places go first."""

    place: int  # Among spent jobs.
    fresh_place: int

    @property
    def line(self) -> Hashable: ...

    @property
    def seconds(self) -> float:
        """How long the whole call is expected to take."""


class Job(Protocol):
    @property
    def ticket(self) -> Ticket: ...


J = TypeVar("J", bound=Job)


class TaskQueue(Generic[J]):
    """The jobs that wait for one device: fresh ones, and those that are spent."""

    def __init__(self) -> None:
        # Each job has its entry here, so that a cancelled run's jobs leave in constant time.
        self.fresh: dict[J, list[Any]] = {}
        self.spent: dict[J, list[Any]] = {}
        self._fresh_line: _Heap = []
        self._lines: dict[Hashable, _Heap] = {}
        self._numbers = itertools.count()
        self._discarded = 0

    def jobs(self, *, fresh: bool) -> dict[J, list[Any]]:
        return self.fresh if fresh else self.spent

    def put(self, job: J, *, fresh: bool) -> None:
        ticket = job.ticket
        entry = [ticket.fresh_place if fresh else ticket.place, next(self._numbers), job]
        self.jobs(fresh=fresh)[job] = entry
        heappush(self._fresh_line if fresh else self._lines.setdefault(ticket.line, []), entry)

    def take(self, *, fresh: bool, turn: int = 0) -> J:
        heap = self._fresh_line if fresh else self._lines[self._best_line(turn)[1]]
        job: J | None = None
        while job is None:
            job = heappop(heap)[2]
        del self.jobs(fresh=fresh)[job]
        return job

    def rank(self, turn: int) -> Rank:
        """The claim of its next spent job to this turn, for comparing with other queues'."""
        return self._best_line(turn)[0] if self.spent else (math.inf,)

    def _best_line(self, turn: int) -> tuple[Rank, Hashable]:
        is_for_overdue = turn % TURNS_PER_OVERDUE_TURN == TURNS_PER_OVERDUE_TURN - 1
        ranks = []
        for line, heap in list(self._lines.items()):
            while heap and heap[0][2] is None:
                heappop(heap)
            if not heap:
                del self._lines[line]
                continue
            place, number, job = heap[0]
            is_overdue = line is OVERDUE
            length = _length_class(job.ticket.seconds) if turn % 2 and not is_overdue else 0
            ranks.append(((is_overdue != is_for_overdue, length, place, number), line))
        return min(ranks)

    def has_backlog_before(self, ticket: Ticket) -> bool:
        """Whether several older calls of this kind wait here. Any thread may ask."""
        first = self._lines.get(ticket.line, [])[:BACKLOG]
        return sum(job is not None and place < ticket.place for place, _, job in first) == BACKLOG

    def has_only(self, line: Hashable) -> bool:
        return not self.fresh and len(self._lines) == 1 and line in self._lines

    def discard(self, job: J) -> None:
        if entry := self.fresh.pop(job, None) or self.spent.pop(job, None):
            entry[2] = None
            self._discarded += 1
            if self._discarded > len(self):
                self._drop_discarded()

    def _drop_discarded(self) -> None:
        for heap in (self._fresh_line, *self._lines.values()):
            heap[:] = [entry for entry in heap if entry[2] is not None]
            heapify(heap)
        self._discarded = 0

    def __contains__(self, job: J) -> bool:
        return job in self.fresh or job in self.spent

    def __len__(self) -> int:
        return len(self.fresh) + len(self.spent)


def _length_class(seconds: float) -> int:
    return math.floor(math.log(max(seconds, 1e-9), QUICKER_BY))
