"""A device that computes real results, and takes the time that its costs say, on trio's clock."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from difflib import get_close_matches
from typing import TypeAlias

import trio

from devices.costs import Kernel, Link, checked_seconds, estimate
from devices.device import Device, Runnable
from devices.errors import invalid
from devices.kernels.registry import all_ops, find_op
from devices.names import DeviceSpec
from devices.timeslice import Timeslice

Cost: TypeAlias = float | Mapping[str, float] | Callable[[Kernel], float]

users_ops: set[str] = set()  # The names of those that have been declared, which costs may have.

FREE_LINK = Link()
# A loop that costs nothing would hold time still, and never meet its deadline.
MAX_FREE_READINGS = 1_000
MAX_BOOKINGS_KEPT = 1_024


class Simulated(Device):
    """A device that computes real results, and takes the virtual time that its costs say.

    `cost` is in seconds: one figure, one for each of some ops, or a function of a `Kernel`. Other
    kernels cost what NumPy is estimated to take. `link` leads to every other device but those that
    `links` names.
    """

    takes_turns = False
    has_virtual_time = True

    def __init__(
        self,
        name: str = "CPU:0",
        *,
        cost: Cost = estimate,
        link: Link = FREE_LINK,
        links: Mapping[str, Link] | None = None,
    ) -> None:
        super().__init__(name)
        self._cost = _as_function(cost)
        self._priced_ops = list(cost) if isinstance(cost, Mapping) else []
        self.check_costs(is_early=True)
        self._links = [(DeviceSpec.parse_any(to), way) for to, way in (links or {}).items()]
        self._links.append((DeviceSpec(), link))
        for _, way in self._links:
            if not isinstance(way, Link):
                raise invalid(f"A link must be a devices.Link, not {way!r:.80}.")
        self.now = 0.0
        self._free_readings = 0
        self._bookings: dict[Device, list[tuple[float, float]]] = {}

    def cost(self, kernel: Kernel) -> float:
        return checked_seconds(f"The cost of {kernel.name!r}", self._cost(kernel))

    def link_to(self, other: Device) -> Link:
        return next(link for to, link in self._links if to.admits(other.name))

    def check_costs(self, *, is_early: bool = False) -> None:
        """Refuse a cost for an op that doesn't exist. While it `is_early`, only a near miss."""
        for name in (op for op in self._priced_ops if op not in users_ops and not find_op(op)):
            known = {op.lower(): op for op in (*all_ops(), *users_ops)}
            near = [known[op] for op in get_close_matches(str(name).lower(), known, 1, 0.85)]
            if not is_early or (near and not name.islower()):
                hint = f" Did you mean {near[0]!r}?" if near else ""
                raise invalid(f"{self} has a cost for {name!r}, but there is no such op.{hint}")

    def check_links(self, others: Collection[DeviceSpec]) -> None:
        for to, _ in self._links:
            if not any(map(to.admits, others)):
                raise invalid(f"{self} has a link to {to}, which is not a device of its runtime.")

    def hitch(self, name: str, op: str) -> float:
        """The seconds lost before a kernel or an async op starts. A test's device may raise."""
        return 0.0

    def charge(self, seconds: float) -> None:
        if self.now + seconds > self.now:
            self.now += seconds
            self._free_readings = 0

    def catch_up(self) -> None:
        """Start a slice: time has passed while the device was idle."""
        if (now := trio.current_time()) > self.now:
            self.now, self._free_readings = now, 0

    def clock(self) -> float:
        self._free_readings += 1
        if self._free_readings > MAX_FREE_READINGS:
            self.charge(self._lanes[True].length)
        return self.now

    def arrival(self, target: Device, size: int, sent_at: float) -> float:
        """Give the time at which a transfer arrives. A link carries one transfer at a time."""
        link, booked = self.link_to(target), self._bookings.setdefault(target, [])
        start, length = sent_at, size / link.bandwidth
        if length:
            # A transfer is booked once it has a receiver, which may be long after it was sent.
            index = bisect_right(booked, start, key=lambda booking: booking[1])
            while index < len(booked) and booked[index][0] < start + length:
                start = booked[index][1]
                index += 1
            if index and booked[index - 1][1] == start:
                booked[index - 1] = booked[index - 1][0], start + length
            else:
                booked.insert(index, (start, start + length))
            del booked[:-MAX_BOOKINGS_KEPT]
        return start + length + link.latency

    def attach(self, timeslice: Timeslice) -> None:
        super().attach(timeslice)
        self.now = trio.current_time()
        self._free_readings = 0
        self._bookings.clear()

    def submit(self, job: Runnable, *, fresh: bool) -> None:
        self.queue.put(job, fresh=fresh)
        self._idle.unpark()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        while True:
            self.is_busy = bool(self.queue)
            if self.queue:
                await trio.lowlevel.checkpoint()
            else:
                await self._idle.park()
            self.is_busy = True
            for _ in self._own_turn():
                if self.now > trio.current_time():
                    await trio.sleep_until(self.now)
                    await trio.lowlevel.checkpoint()  # For what arrives at this very instant.


# Within `scheduler.testing.run`: what a runtime is to open in place of each device.
substitute_device = ContextVar[Callable[[Device], Simulated] | None](
    "substitute_device", default=None
)


def _as_function(cost: Cost) -> Callable[[Kernel], float]:
    if callable(cost):
        return cost
    if isinstance(cost, Mapping):
        by_op = {op: checked_seconds(f"The cost of {op!r}", each) for op, each in cost.items()}
        return lambda kernel: by_op[kernel.op] if kernel.op in by_op else estimate(kernel)
    seconds = checked_seconds("A cost", cost)
    return lambda _: seconds
