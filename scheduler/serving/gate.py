"""The bounded queue in front of one version of a model."""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from devices.errors import Code, Error

R = TypeVar("R")

RECHECK_SECONDS = 0.5
SMOOTHING = 0.1  # Of the pace: how much of it the last turn is.
HEADROOM = 1.5  # On a forecast of a request's time, which varies.


class _Ticket:
    def __init__(self) -> None:
        self.called, self.called_at = trio.Event(), 0.0


class Gate:
    """Lets a few requests run at once, keeps some waiting in order, and refuses the rest.

    Under overload such a queue starts each request just in time to be cancelled. So also:

    - A request is refused if the line ahead of it will outlast its deadline.
    - Where deadlines are unknown and a turn is cut short, the newest go first for a while.
    - Turns share the devices, so once they are cut short, fewer run at once.
    """

    def __init__(self, min_running: int, max_running: int, max_queued: int) -> None:
        self.admitted = 0
        self._capacity = max_running + max_queued
        self._min_running, self._max_running = min(min_running, max_running), max_running
        self._running, self._allowed = 0, max_running
        self._line: OrderedDict[_Ticket, None] = OrderedDict()
        self._emptied = trio.lowlevel.ParkingLot()
        self._pace = 0.0  # Seconds from one turn to the next, while the line has lasted.
        self._patience = math.inf  # How long the last request that was cut short had lasted.
        self._last_turn_end = self._last_forecast_refusal = self._newest_first_until = -math.inf

    def refusal(self, deadline: float) -> str | None:
        """Why a request can have no place."""
        if self.admitted >= self._capacity:
            return "The model's queue is full. Try again later."
        if self._line and self._pace:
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
            self._note_waste(trio.current_time() - arrived)
            raise
        else:
            self._note_success(trio.current_time() - started)
            return result
        finally:
            self._running -= 1
            self._last_turn_end = trio.current_time()
            self._give_turns()

    async def _wait(self) -> float:
        """When the turn was given."""
        self._line[ticket := _Ticket()] = None
        try:
            self._give_turns()
            while not ticket.called.is_set():
                with trio.move_on_after(RECHECK_SECONDS):
                    await ticket.called.wait()
                self._give_turns()
        except trio.Cancelled:
            if ticket.called.is_set():
                self._running -= 1
                self._give_turns()
            else:
                del self._line[ticket]
            raise
        return ticket.called_at

    def _give_turns(self) -> None:
        now = trio.current_time()
        # After a lull, or turns that would block the rest.
        if now > self._last_turn_end + self._patience:
            self._allowed = self._max_running
        while self._line and self._running < self._allowed:
            self._running += 1
            ticket, _ = self._line.popitem(last=now < self._newest_first_until)
            ticket.called_at = now
            ticket.called.set()
        if not self._running:
            self._pace = 0.0

    def _note_waste(self, lifetime: float) -> None:
        if self._line or self._running > 1:
            now, self._patience = trio.current_time(), lifetime
            self._allowed = max(self._allowed - 1, self._min_running)
            if self._last_forecast_refusal < now - lifetime:
                self._newest_first_until = max(self._newest_first_until, now + lifetime)

    def _note_success(self, seconds: float) -> None:
        if self._line:
            pace = seconds / self._running
            self._pace += SMOOTHING * (pace - self._pace) if self._pace else pace
        if 4 * seconds < self._patience:
            self._allowed = min(self._allowed + 1, self._max_running)
