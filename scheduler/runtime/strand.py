"""A strand: the unit of work that a run schedules."""

from typing import TYPE_CHECKING, Any

from devices.device import Device
from scheduler.ops.protocol import Steps
from scheduler.runtime.tickets import Ticket

if TYPE_CHECKING:
    from scheduler.runtime.run import Run

_NO_STEPS: Steps = (None for _ in range(0))


class Strand:
    """A stack of generators on one device. It is a job in a queue, or a waiter in a rendezvous."""

    __slots__ = (
        "callers",
        "depth",
        "device",
        "is_fresh",
        "make_ready",
        "run",
        "steps",
        "ticket",
        "value",
    )

    # These are set when it joins a queue.
    ticket: Ticket
    is_fresh: bool

    def __init__(self, run: "Run", device: Device, steps: Steps, depth: int) -> None:
        self.run: Run | None = run
        self.make_ready = run.ready.append if run.may_hand_off else run.enqueue
        self.device = device
        self.steps = steps
        self.callers: list[Steps] = []
        self.depth = depth  # Of calls, counting those of the strands that started this one.
        self.value: Any = None  # What to send it next.

    def drive(self) -> float:
        run = self.run  # A device's thread may have taken it just as its run dropped it.
        return run.drive(self) if run and not run.gives_way(self) else 0.0

    def wake(self, value: Any) -> None:
        self.value = value
        self.make_ready(self)

    def fail(self, failure: BaseException) -> None:
        """Nothing to do: the run drops all its strands as it ends."""

    def drop(self) -> None:
        self.run = None
        self.device.withdraw(self)
        self.callers.clear()
        self.steps, self.value = _NO_STEPS, None
        del self.make_ready
