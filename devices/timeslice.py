"""How much of each pass of the event loop a runtime's devices may take, and in what order."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import trio

from devices.sharing import Stint

if TYPE_CHECKING:
    from devices.device import Device

# What a job brings on the loop besides its own time: its caller's task, its nursery, its ops.
# Uncharged, a slice of tiny calls would make a pass several times as long.
JOB_OVERHEAD = 4e-5


class Lane:
    """One kind of work's share of a pass: a slice, which devices take in turn."""

    def __init__(self, length: float) -> None:
        self.length = length
        self.left = length
        self.turn = 0
        self.line: deque[Device] = deque()

    def charge(self, seconds: float) -> None:
        self.left -= seconds + JOB_OVERHEAD


class Timeslice(trio.abc.Instrument):
    """Gives each pass of the loop one slice of fresh work and one of work that has had a slice.

    However many callers and devices are busy, timers and I/O are thus served every few slices.
    Tests replace the clock, and turn off hand-off, which lets a strand skip an idle queue.
    """

    def __init__(
        self,
        length: float = 0.001,
        *,
        clock: Callable[[], float] = perf_counter,
        hand_off: bool = True,
    ) -> None:
        self.length = length
        self.clock = clock
        self.hand_off = hand_off
        self.fresh = Lane(length)
        self.spent = Lane(length)
        self._stint = Stint()

    def after_io_wait(self, timeout: float) -> None:
        self.fresh.left = self.spent.left = self.length
        if timeout:
            self._stint.restart()
        else:
            self._stint.pause_if_long()

    def admits_caller(self) -> bool:
        """Whether a task may drive its own run now, without passing work that has queued."""
        return self.hand_off and self.fresh.left > 0 and not self.fresh.line
