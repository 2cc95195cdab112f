"""CPU devices: those that take turns on the event loop, and those with a thread each."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter

import trio

from devices import sharing
from devices.cores import usable_cores, visible_cores
from devices.device import Device, Runnable
from devices.errors import invalid
from devices.queue import Ticket
from devices.timeslice import Timeslice

BACKLOG_POLL_SECONDS = 0.002


class Cpu(Device):
    """A device whose kernels are NumPy calls.

    They run on the event loop's own thread, or with `threaded` on one of the device's, where long
    kernels leave the loop free and use another core.
    """

    can_be_borrowed = True

    def __new__(cls, name: str = "CPU:0", *, threaded: bool = False) -> "Cpu":
        return super().__new__(ThreadedCpu if threaded else cls)

    def __init__(self, name: str = "CPU:0", *, threaded: bool = False) -> None:
        super().__init__(name)
        if self.name.type != "CPU":
            raise invalid(
                f"There is no device like {name!r}: a Cpu has a name such as 'CPU:0' or "
                "'/job:a/cpu:1', and the only other kind is a Gpu, such as 'GPU:0'."
            )


class ThreadedCpu(Cpu):
    """A CPU with a thread, to which any thread may submit work. Its trio task owns the thread."""

    takes_turns = False

    def __init__(self, name: str = "CPU:0", *, threaded: bool = True) -> None:
        super().__init__(name)
        self._lock = threading.Lock()  # Over the queue, and the two flags.
        self._is_asleep = self._is_stopping = False
        self._alarm = threading.Lock()  # Released to wake the thread, which a Condition is slow at.
        self._alarm.acquire()
        self._stint = sharing.Stint()
        self._failures: list[BaseException] = []  # What ended the thread, if it was not told to.

    def __repr__(self) -> str:
        return f"Cpu({str(self.name)!r}, threaded=True)"

    @property
    def is_idle(self) -> bool:
        return self._is_asleep and not self.queue

    def submit(self, job: Runnable, *, fresh: bool) -> None:
        with self._lock:
            self.queue.put(job, fresh=fresh)
            self._wake()

    def withdraw(self, job: Runnable) -> None:
        with self._lock:
            self.queue.discard(job)

    def hold_back(self, ticket: Ticket, behind: Device, seconds: float) -> None:
        end = perf_counter() + seconds
        while behind.queue.has_backlog_before(ticket) and (left := end - perf_counter()) > 0:
            with self._lock:
                self._is_asleep = self.queue.has_only(ticket.line) and not self._is_stopping
                if not self._is_asleep:
                    return
            if not self._alarm.acquire(timeout=min(left, BACKLOG_POLL_SECONDS)):
                with self._lock:
                    self._wake()
                self._alarm.acquire()

    def attach(self, timeslice: Timeslice) -> None:
        """Start the thread now, as a first call may need it before any other task has run."""
        super().attach(timeslice)
        self._is_stopping, self._ended = False, trio.Event()
        token = trio.lowlevel.current_trio_token()
        self.thread = threading.Thread(
            target=self._work, args=[token], name=str(self.name), daemon=True
        )
        self.thread.start()
        sharing.quick_switches.hold()

    def detach(self) -> None:
        self._stop()
        sharing.quick_switches.release()
        super().detach()

    async def serve(self) -> None:
        """Once cancelled, wait for the kernel in progress to end."""
        try:
            await self._ended.wait()
            raise self._failures.pop()  # Unless the runtime fails too, callers would hang.
        finally:
            self._stop()
            with trio.CancelScope(shield=True):
                await self._ended.wait()

    def _work(self, token: trio.lowlevel.TrioToken) -> None:
        ended = self._ended
        try:
            while self._wait_for_work():
                for _ in self._own_turn(self._lock):
                    self._stint.pause_if_long()
        except BaseException as failure:
            self._failures.append(failure)
        finally:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(ended.set)

    def _stop(self) -> None:
        with self._lock:
            self._is_stopping = True
            self._wake()

    def _wake(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._alarm.release()

    def _wait_for_work(self) -> bool:
        with self._lock:
            self._is_asleep = sleeps = not self.queue and not self._is_stopping
            self.is_busy = not sleeps
        if sleeps:
            self._alarm.acquire()
            self._stint.restart()
        self.is_busy = not self._is_stopping
        return self.is_busy


@contextmanager
def sharing_blas(devices: Iterable[Device]) -> Iterator[None]:
    """Meanwhile, divide the usable cores, for BLAS, among the threads that these devices use."""
    devices = list(devices)
    threads = sum(isinstance(device, ThreadedCpu) for device in devices)
    if usable_cores() >= visible_cores() and not threads:
        yield
        return
    threads += any(device.takes_turns for device in devices)
    sharing.blas_share.hold(threads)
    try:
        yield
    finally:
        sharing.blas_share.release(threads)
