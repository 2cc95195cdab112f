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


class LoopLoad:
    """The requests in progress, and the event loop's time for each."""

    def __init__(self) -> None:
        self._arrivals: list[float] = []  # In order.
        self._pace, self._answers = 0.0, ANSWERS_IN_PACE // 10
        self._unpaid = self._read_at = 0.0  # Its time since the last answer, and its clock.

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
            self._answers = min(self._answers + 1, ANSWERS_IN_PACE)
            self._pace += (min(self._unpaid, MAX_SAMPLE) - self._pace) / self._answers
            self._unpaid = 0.0

    def outlasts(self, deadline: float) -> bool:
        """Whether the loop's work for the requests in progress would outlast a deadline."""
        now = trio.current_time()
        # Those that came longer ago than this one may take are waiting for something else.
        recent = len(self._arrivals) - bisect_left(self._arrivals, now - (deadline - now))
        return recent > 0 and now + HEADROOM * self._pace * recent > deadline


class AdmissionControl:
    """The places that one version of a model has for requests."""

    def __init__(self, capacity: int, load: LoopLoad) -> None:
        self.admitted = 0
        self._capacity, self._load = capacity, load
        self._emptied = trio.lowlevel.ParkingLot()

    def refusal(self, deadline: float) -> str | None:
        """The reason to refuse a request with this deadline, or None if there is room for it."""
        if self.admitted >= self._capacity:
            return "The model's queue is full. Try again later."
        return (
            "The server is too busy for this deadline." if self._load.outlasts(deadline) else None
        )

    @contextmanager
    def place(self, deadline: float) -> Iterator[None]:
        """Hold a place for a request within the block, or refuse it."""
        if cause := self.refusal(deadline):
            raise Error(Code.UNAVAILABLE, cause)
        self.admitted += 1
        arrival, is_answered = self._load.add(), False
        try:
            yield
            is_answered = True
        finally:
            self._load.remove(arrival, is_answered=is_answered)
            self.admitted -= 1
            if not self.admitted:
                self._emptied.unpark_all()

    async def drained(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.admitted:
            await self._emptied.park()
