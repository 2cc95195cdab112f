"""Admission control: the bounded queue in front of one version of a model."""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from devices.errors import Code, Error

R = TypeVar("R")

RECHECK_SECONDS = 0.5
SMOOTHING = 0.1  # The weight of the latest turn in the pace, which is a moving average.
HEADROOM = 1.5  # A forecast of a request's time is multiplied by this, since times vary.


class _Waiter:
    def __init__(self) -> None:
        self.granted, self.granted_at = trio.Event(), 0.0


class AdmissionControl:
    """Lets a few requests run at once, keeps some waiting in order, and refuses the rest.

    A request's time of running is its turn. Under overload a plain queue starts each turn just
    in time for it to be cancelled, so there are three more rules:

    - A request is refused if the queue ahead of it will outlast its deadline.
    - Where deadlines are unknown and a turn is cancelled, the newest go first for a while.
    - Turns share the devices, so once they are being cancelled, fewer run at once.
    """

    def __init__(self, min_running: int, max_running: int, max_queued: int) -> None:
        self.admitted = 0
        self._capacity = max_running + max_queued
        self._min_running, self._max_running = min(min_running, max_running), max_running
        self._running, self._allowed = 0, max_running
        self._queue: OrderedDict[_Waiter, None] = OrderedDict()
        self._emptied = trio.lowlevel.ParkingLot()
        self._pace = 0.0  # Seconds from one turn to the next, while there has been a queue.
        self._client_timeout = math.inf  # Estimated by the age of the last cancelled request.
        self._last_turn_end = self._last_forecast_refusal = self._newest_first_until = -math.inf

    def refusal(self, deadline: float) -> str | None:
        """The reason to refuse a request with this deadline, or None if there is room for it."""
        if self.admitted >= self._capacity:
            return "The model's queue is full. Try again later."
        if self._queue and self._pace:
            now = trio.current_time()
            if now + HEADROOM * self._pace * (self.admitted + 1) > deadline:
                self._last_forecast_refusal = now
                return "The model's queue is too long for this deadline."
        return None

    def admit(self, deadline: float) -> None:
        """Take a place, which must be given back with `leave`."""
        if cause := self.refusal(deadline):
            raise Error(Code.UNAVAILABLE, cause)
        self.admitted += 1

    def leave(self) -> None:
        self.admitted -= 1
        if not self.admitted:
            self._emptied.unpark_all()

    async def drained(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.admitted:
            await self._emptied.park()

    async def in_turn(self, work: Callable[[], Awaitable[R]]) -> R:
        arrived = trio.current_time()
        started = await self._wait()
        try:
            result = await work()
        except trio.Cancelled:
            self._note_cancellation(trio.current_time() - arrived)
            raise
        else:
            self._note_success(trio.current_time() - started)
            return result
        finally:
            self._running -= 1
            self._last_turn_end = trio.current_time()
            self._give_turns()

    async def _wait(self) -> float:
        """Wait for a turn, and return the time at which it was granted."""
        self._queue[waiter := _Waiter()] = None
        try:
            self._give_turns()
            while not waiter.granted.is_set():
                with trio.move_on_after(RECHECK_SECONDS):
                    await waiter.granted.wait()
                self._give_turns()
        except trio.Cancelled:
            if waiter.granted.is_set():
                self._running -= 1
                self._give_turns()
            else:
                del self._queue[waiter]
            raise
        return waiter.granted_at

    def _give_turns(self) -> None:
        now = trio.current_time()
        # Lift the reduced limit after a lull, or if long turns would block the rest.
        if now > self._last_turn_end + self._client_timeout:
            self._allowed = self._max_running
        while self._queue and self._running < self._allowed:
            self._running += 1
            waiter, _ = self._queue.popitem(last=now < self._newest_first_until)
            waiter.granted_at = now
            waiter.granted.set()
        if not self._running:
            self._pace = 0.0

    def _note_cancellation(self, lifetime: float) -> None:
        if self._queue or self._running > 1:
            now, self._client_timeout = trio.current_time(), lifetime
            self._allowed = max(self._allowed - 1, self._min_running)
            if self._last_forecast_refusal < now - lifetime:
                self._newest_first_until = max(self._newest_first_until, now + lifetime)

    def _note_success(self, seconds: float) -> None:
        if self._queue:
            pace = seconds / self._running
            self._pace += SMOOTHING * (pace - self._pace) if self._pace else pace
        if 4 * seconds < self._client_timeout:
            self._allowed = min(self._allowed + 1, self._max_running)
