"""Admission control: the bounds on the requests that the server has at once.

The runtime decides which request goes first, and refuses one that its devices would answer too
late. It can't see the server's own work, which for a small model is the larger part.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from time import thread_time

import trio

from devices.errors import Code, Error

ANSWERS_IN_PACE = 500  # Answers come in clusters, so the average must be over many.
MAX_SAMPLE = 0.1  # A cold start or a flood of bad requests says little about the next answer.
HEADROOM = 4  # The loop shares the GIL with the devices, and refusals take their part of it.
SPARE_PLACES, SHORT_SECONDS = 16, 1

_FULL = "The model's queue is full. Try again later."


class LoopLoad:
    """The requests in progress, and the event loop's time for each."""

    def __init__(self) -> None:
        self._arrivals: list[float] = []  # In order.
        self._pace, self._answers = 0.0, ANSWERS_IN_PACE // 10
        self._unpaid = self._read_at = 0.0  # Its time since the last answer, and its clock.
        self._is_cold = True  # The first answer may pay for imports and for compiling.

    def add(self) -> float:
        if not self._arrivals:
            self._read_at = thread_time()
        self._arrivals.append(now := trio.current_time())
        return now

    def remove(self, arrival: float, *, is_answered: bool) -> None:
        """Only answers set the pace, so the time that is lost on other requests counts too."""
        del self._arrivals[bisect_left(self._arrivals, arrival)]
        before, self._read_at = self._read_at, thread_time()
        self._unpaid += self._read_at - before
        if is_answered:
            sample = 0.0 if self._is_cold else min(self._unpaid, MAX_SAMPLE)
            self._answers = min(self._answers + 1, ANSWERS_IN_PACE)
            self._pace += (sample - self._pace) / self._answers
            self._unpaid, self._is_cold = 0.0, False

    def outlasts(self, deadline: float) -> bool:
        """Whether the loop's work for the requests in progress would outlast a deadline."""
        now = trio.current_time()
        # Those that came longer ago than this one may take are waiting for something else.
        recent = len(self._arrivals) - bisect_left(self._arrivals, now - (deadline - now))
        return recent > 0 and now + HEADROOM * self._pace * recent > deadline


class AdmissionControl:
    """The places that one version of a model has for requests.

    Endless requests could take them all. So while nearly all are held by long requests, a few
    spare places are lent, each for as long as a short request takes.
    """

    def __init__(self, capacity: int, load: LoopLoad, spare: int = SPARE_PLACES) -> None:
        self._capacity, self._load, self._spare = capacity, load, spare
        self._arrivals: list[float] = []  # In order.
        self._borrowers = 0
        self._emptied = trio.lowlevel.ParkingLot()

    @property
    def admitted(self) -> int:
        return len(self._arrivals)

    def refusal(self, deadline: float) -> str | None:
        """The reason to refuse a request with this deadline, or None if there is room for it."""
        if self._is_full() and not self._has_spare_place():
            return _FULL
        return (
            "The server is too busy for this deadline." if self._load.outlasts(deadline) else None
        )

    def _is_full(self) -> bool:
        return len(self._arrivals) - self._borrowers >= self._capacity

    def _has_spare_place(self) -> bool:
        long = bisect_left(self._arrivals, trio.current_time() - SHORT_SECONDS)
        return len(self._arrivals) - long < min(long, self._spare)

    @contextmanager
    def place(self, deadline: float) -> Iterator[float]:
        """Hold a place for a request within the block, or refuse it. Give the time to end it by."""
        if cause := self.refusal(deadline):
            raise Error(Code.UNAVAILABLE, cause)
        is_lent, is_answered = self._is_full(), False
        self._borrowers += is_lent
        self._arrivals.append(arrival := self._load.add())
        due = min(deadline, arrival + SHORT_SECONDS) if is_lent else deadline
        try:
            yield due
            is_answered = True
        except Error as error:
            if due < deadline and error.code is Code.DEADLINE_EXCEEDED:
                raise Error(Code.UNAVAILABLE, _FULL) from None
            raise
        finally:
            self._load.remove(arrival, is_answered=is_answered)
            self._borrowers -= is_lent
            del self._arrivals[bisect_left(self._arrivals, arrival)]
            if not self._arrivals:
                self._emptied.unpark_all()

    async def drained(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._arrivals:
            await self._emptied.park()
