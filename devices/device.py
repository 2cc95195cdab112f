"""A device: a trio task that drains a queue, one job at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice
from threading import Thread
from typing import Any, Protocol

import trio
from attrs import frozen

from devices.costs import Kernel, Link, estimate
from devices.errors import Code, Error
from devices.names import LOCALHOST, DeviceSpec
from devices.queue import Job, TaskQueue, Ticket
from devices.timeslice import Lane, Timeslice

SAME_THREAD = Link(latency=1e-6)
BETWEEN_THREADS = Link(latency=1e-4)
MAX_RIVALS = 16  # How many devices are compared for a turn, which must cost little.
_UNGUARDED = nullcontext()


class Runnable(Job, Protocol):
    def drive(self) -> float:
        """Work for at most about a slice, without raising. Return the time taken."""


@frozen
class DeviceStatistics:
    fresh: int  # Strands in its queue, of runs that may need less than a slice.
    spent: int  # Those of runs that need more.
    is_busy: bool  # With a kernel, even one of a run that was cancelled.


class Device:
    """A queue of work, and the trio task that drains it. It serves one runtime at a time."""

    takes_turns = True  # On the event loop's thread, and so never beside another that does.
    can_be_borrowed = False  # While it is idle, any thread may run its kernels in its place.
    is_remote = False  # In another process, so that work for it is a message.
    thread: Thread | None = None  # Its own, if it has one and its runtime is open.
    has_virtual_time = False  # Its kernels take time on trio's clock, and not on the wall's.

    def __init__(self, name: str) -> None:
        self.name = DeviceSpec.parse_any(name).filled_from(LOCALHOST)
        self.queue: TaskQueue[Runnable] = TaskQueue()
        self.is_busy = False
        self._lanes: dict[bool, Lane] = {}  # By whether the work is fresh.
        self._turns = count()  # Those that it takes by itself, if it shares no thread.
        self._idle = trio.lowlevel.ParkingLot()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.name)!r})"

    def is_a(self, kind: type["Device"]) -> bool:
        """Whether it is of this kind, or stands for one in another process that is."""
        return isinstance(self, kind)

    @property
    def is_idle(self) -> bool:
        return not (self.is_busy or self.queue)

    def statistics(self) -> DeviceStatistics:
        return DeviceStatistics(len(self.queue.fresh), len(self.queue.spent), self.is_busy)

    def cost(self, kernel: Kernel) -> float:
        """The seconds that a kernel is expected to take here."""
        return estimate(kernel)

    def link_to(self, other: "Device") -> Link:
        """What a transfer is expected to take."""
        if other.is_remote:
            return other.link_to(self)
        return SAME_THREAD if self.takes_turns and other.takes_turns else BETWEEN_THREADS

    def attach(self, timeslice: Timeslice) -> None:
        if self._lanes:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{self} belongs to a runtime that is still open. Make a new Device for this one.",
            )
        self._lanes = {True: timeslice.fresh, False: timeslice.spent}

    def detach(self) -> None:
        for lane in self._lanes.values():
            if self in lane.line:
                lane.line.remove(self)
        self._lanes = {}

    def submit(self, job: Runnable, *, fresh: bool) -> None:
        line = self._lanes[fresh].line
        if self not in line:
            line.append(self)
            line[0]._idle.unpark()
        self.queue.put(job, fresh=fresh)

    def withdraw(self, job: Runnable) -> None:
        self.queue.discard(job)

    def hold_back(self, ticket: Ticket, behind: "Device", seconds: float) -> None:
        """Pause this device's thread, if it has one, while this run waits in another's backlog.

        It goes on after these seconds, or as soon as it has work of another kind.
        """

    @trio.lowlevel.enable_ki_protection  # Ctrl-C must not land in somebody else's call.
    async def serve(self) -> None:
        """Take this device's turns, until cancelled."""
        while True:
            if any(self._is_next_in(lane) for lane in self._lanes.values()):
                await trio.lowlevel.checkpoint()
            else:
                await self._idle.park()
            for fresh, lane in self._lanes.items():
                if self._is_next_in(lane) and lane.left > 0:
                    self._take_turn(lane, fresh)

    def _own_turn(self, guard: AbstractContextManager[Any] = _UNGUARDED) -> Iterator[None]:
        """Give a slice to each kind of work, on a device that shares its time with no other.

        It yields after each job.
        """
        for fresh, lane in self._lanes.items():
            jobs, left = self.queue.jobs(fresh=fresh), lane.length
            for _ in range(len(jobs)):
                with guard:
                    if not jobs or left <= 0:
                        break
                    job = self.queue.take(fresh=fresh, turn=0 if fresh else next(self._turns))
                left -= job.drive()
                yield

    def _is_next_in(self, lane: Lane) -> bool:
        return bool(lane.line) and lane.line[0] is self

    def _take_turn(self, lane: Lane, fresh: bool) -> None:
        jobs = self.queue.jobs(fresh=fresh)
        self.is_busy = True
        # Not those that arrive meanwhile, which would never end under a clock that stands still.
        for _ in range(len(jobs)):
            if not jobs or lane.left <= 0:
                break
            lane.charge(self.queue.take(fresh=fresh, turn=lane.turn).drive())
        self.is_busy = False
        lane.turn += 1
        lane.line.popleft()
        if jobs:
            lane.line.append(self)
        if not fresh and len(lane.line) > 1:
            # These devices share a thread, so the first run in line goes first wherever it is.
            first = min(islice(lane.line, MAX_RIVALS), key=lambda d: d.queue.rank(lane.turn))
            lane.line.remove(first)
            lane.line.appendleft(first)
        if lane.line:
            lane.line[0]._idle.unpark()
