"""Long work, such as compiling, on threads that belong to a runtime and end with it.

A job calls `checkpoint` between its steps. There it ends if its runtime has closed, and waits while
the process forks: a child would inherit the locks that it holds within a step, an import's among
them, and no thread to release them.
"""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import copy_context
from itertools import dropwhile
from types import FrameType
from typing import Any, Generic, TypeVar

import outcome
import trio

from devices import allocators, sharing
from devices.errors import Code, Error

R = TypeVar("R")

# Seconds. A step that takes longer is in the user's own code, such as a placement function, and may
# be waiting for the very thread that would wait for it.
TIMEOUT = 1.0
TIMEOUT_WITH_IMPORTS = 60

_OURS = ("devices.", "scheduler.")


class _Stopped(BaseException):
    """The exception that ends a job whose runtime has closed. No `except Exception` catches it."""


class _ThisThread(threading.local):
    background: "Background | None" = None
    depth = 0  # Of `holding_off_forks` blocks.


_this_thread = _ThisThread()


class _Forks:
    """A lock that many threads share, and that a fork takes for itself."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holders: set[int] = set()
        self.pending = 0
        self.barrier = threading.Lock()

    def hold(self) -> None:
        with self.changed:
            # A fork waits for imports to end, so an import must not wait for the fork.
            self.changed.wait_for(lambda: not self.pending or _is_importing(sys._getframe()))
            self.holders.add(threading.get_ident())

    def release(self) -> None:
        with self.changed:
            self.holders.discard(threading.get_ident())
            self.changed.notify_all()

    def before_fork(self) -> None:
        with self.changed:
            self.pending += 1
            own = {threading.get_ident()}
            self.changed.wait_for(lambda: self.holders <= own, TIMEOUT)
        deadline = time.monotonic() + TIMEOUT_WITH_IMPORTS
        while _is_importing_elsewhere() and time.monotonic() < deadline:
            time.sleep(0.001)
        self.barrier.acquire()

    def after_fork(self) -> None:
        self.barrier.release()
        with self.changed:
            self.pending -= 1
            self.changed.notify_all()


def _is_importing(innermost: FrameType) -> bool:
    """Whether a stack is in an import that Trioflow began. It imports much at first use."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost))
    callers = dropwhile(lambda name: name != "importlib._bootstrap", names)
    return any(name.startswith(_OURS) for name in callers)


def _is_importing_elsewhere() -> bool:
    own, stacks = threading.get_ident(), sys._current_frames()
    return any(_is_importing(stack) for thread, stack in stacks.items() if thread != own)


_forks = _Forks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_forks.before_fork,
        after_in_parent=_forks.after_fork,
        after_in_child=_forks.__init__,  # type: ignore[misc]
    )


@contextmanager
def holding_off_forks() -> Iterator[None]:
    """Another thread's fork waits for this block to end, or to reach a checkpoint."""
    if not _this_thread.depth:
        _forks.hold()
    _this_thread.depth += 1
    try:
        yield
    finally:
        _this_thread.depth -= 1
        if not _this_thread.depth:
            _forks.release()


def fork_barrier() -> AbstractContextManager[bool]:
    """A lock that a fork waits for however long it is held, so no user's code may run under it."""
    return _forks.barrier


def is_in_a_job() -> bool:
    return _this_thread.background is not None


def checkpoint() -> None:
    """End or pause the current job, if it must. Call this where the thread holds no lock."""
    if background := _this_thread.background:
        if background.is_closed:
            raise _Stopped
        if _forks.pending:
            _forks.release()
            _forks.hold()


class Job(Generic[R]):
    """Work that has been started. A cancelled wait leaves it for the next to wait."""

    def __init__(self) -> None:
        self._done = trio.Event()
        self._outcome: outcome.Value[R] | outcome.Error | None = None

    @property
    def is_done(self) -> bool:
        return self._outcome is not None

    async def wait(self) -> None:
        if self.is_done:  # A job that was done on the spot needs no wait.
            self._done.set()
        await self._done.wait()

    def result(self) -> R:
        assert self._outcome is not None
        if isinstance(self._outcome, outcome.Value):
            return self._outcome.value
        if isinstance(self._outcome.error, _Stopped):
            raise closed_runtime()
        raise self._outcome.error

    def do(self, work: Callable[[], R]) -> None:
        with holding_off_forks():
            self._outcome = outcome.capture(work)


class Background:
    """One runtime's jobs. It is made on the loop, and any thread may start one."""

    def __init__(self, *, has_virtual_time: bool = False) -> None:
        # A virtual clock would jump ahead while a thread works, so its jobs are done on the spot.
        self._has_virtual_time = has_virtual_time
        self._token = trio.lowlevel.current_trio_token()
        self._lock = threading.Lock()
        self._threads: dict[Job[Any], threading.Thread] = {}
        self._resources: dict[Callable[[], Any], Any] = {}
        self._undo = ExitStack()
        self.is_closed = False
        self.jobs_ended = 0

    @property
    def is_idle(self) -> bool:
        return not self._threads

    def start(self, work: Callable[[], R]) -> Job[R]:
        job = Job[R]()
        if self._has_virtual_time:
            job.do(work)
            return job
        # A daemon, so that Ctrl-C need not wait for its next checkpoint.
        arguments, context = (self._do, job, work), copy_context()
        context.run(allocators.use_default)  # What a job makes serves all runs, not only this one.
        thread = threading.Thread(target=context.run, args=arguments, daemon=True)
        sharing.quick_switches.hold()  # Here, or a busy loop could keep the thread from starting.
        self._threads[job] = thread
        try:
            thread.start()
        except RuntimeError:  # No more threads can be had.
            del self._threads[job]
            sharing.quick_switches.release()
            raise
        return job

    def resource(self, opener: Callable[[], AbstractContextManager[R]]) -> R:
        """What `opener` gives, which is entered once, and left when the runtime closes."""
        with self._lock:
            if self.is_closed:
                raise closed_runtime()
            if opener not in self._resources:
                self._resources[opener] = self._undo.enter_context(opener())
            resource: R = self._resources[opener]
            return resource

    async def close(self) -> None:
        """Stop every job at its next checkpoint, and wait for that."""
        self.is_closed = True
        with trio.move_on_after(TIMEOUT_WITH_IMPORTS, shield=True), self._undo:
            while not await self._end_soon():
                if not _is_importing_elsewhere():
                    await self._end_soon()  # An import may only just have ended.
                    return

    async def _end_soon(self) -> bool:
        with trio.move_on_after(TIMEOUT / 2):
            while self._threads:
                await next(iter(self._threads.copy())).wait()
        return self.is_idle

    def _do(self, job: Job[R], work: Callable[[], R]) -> None:
        _this_thread.background = self
        job.do(lambda: checkpoint() or work())  # type: ignore[func-returns-value]
        sharing.quick_switches.release()
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._finish, job)

    def _finish(self, job: Job[Any]) -> None:
        self._threads.pop(job).join()  # The thread has nothing left to do but to end.
        self.jobs_ended += 1
        job._done.set()


class SerialJobs:
    """Jobs that must not overlap. Wait until none is `running`, and then start the next."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._latest: Job[object] | None = None

    @property
    def running(self) -> Job[object] | None:
        return self._latest if self._latest and not self._latest.is_done else None

    async def run(self, work: Callable[[], object]) -> None:
        job = self._background.start(work)
        if not job.is_done:  # Under virtual time it is done, and must not change the schedule.
            self._latest = job
            await job.wait()
        job.result()


def capture(work: Callable[[], R]) -> outcome.Outcome[R]:
    """Call some work within a job, and give what it returns or raises, but for an order to stop."""
    try:
        return outcome.Value(work())
    except _Stopped:
        raise
    except BaseException as error:  # No variable may keep it, as its traceback leads back here.
        return outcome.Error(error)


def closed_runtime() -> Error:
    return Error(Code.FAILED_PRECONDITION, "The runtime is closed. Make calls inside its block.")


def has_virtual_clock() -> bool:
    """Whether trio's clock would jump ahead while a thread works."""
    return getattr(trio.lowlevel.current_clock(), "autojump_threshold", math.inf) < math.inf
