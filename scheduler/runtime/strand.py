"""A strand: the unit of work that a run schedules."""

from typing import TYPE_CHECKING, Any, cast

from devices.device import Device, Runnable
from scheduler.ops.protocol import Steps

if TYPE_CHECKING:
    from scheduler.runtime.run import Run

_NO_STEPS: Steps = (None for _ in range(0))


class Strand:
    """A stack of generators on one device. It is a job in a queue, or a waiter in a rendezvous."""

    __slots__ = ("callers", "depth", "device", "fresh_work", "make_ready", "run", "steps", "value")

    def __init__(self, run: "Run", device: Device, steps: Steps, depth: int) -> None:
        self.run: Run | None = run
        self.make_ready = run.ready.append if run.may_hand_off else run.enqueue
        self.device = device
        self.fresh_work = device.queue.fresh  # No hand-off may pass the work in this queue.
        self.steps = steps
        self.callers: list[Steps] = []
        self.depth = depth  # Of calls, counting those of the strands that started this one.
        self.value: Any = None  # What to send it next.

    def drive(self) -> float:
        run = self.run  # A device's thread may have taken it just as its run dropped it.
        return run.drive(self) if run else 0.0

    def goes_before(self, rival: Runnable) -> bool:
        run = self.run
        return bool(run and run.keeps_its_turn and cast(Strand, rival).run is not run)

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
