"""How our threads share the interpreter and the cores."""

import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter, sleep

from devices.cores import usable_cores

Undo = Callable[[], None]

# The loop lets go of the GIL at each poll and each large kernel, and would wait 5 ms for it.
SWITCH_INTERVAL = 1e-4

STINT_SECONDS = 0.004
PAUSE_SECONDS = 1e-5  # The system rounds this up to about the time that a thread takes to wake.


_breaks = threading.local()


def note_break() -> None:
    """This thread has just been without the GIL for long enough, as in a long native turn."""
    _breaks.last = perf_counter()


class Stint:
    """How long a thread has worked since it last slept, or had such a break.

    A poll or a small kernel lets go of the GIL too briefly for another thread to wake and take it,
    yet restarts the wait after which that thread would demand it. Only a real pause lets it in.
    """

    def __init__(self) -> None:
        self._start = perf_counter()

    def restart(self) -> None:
        self._start = perf_counter()

    def pause_if_long(self) -> None:
        if (now := perf_counter()) - self._start <= STINT_SECONDS:
            return
        self._start = getattr(_breaks, "last", self._start)
        if now - self._start > STINT_SECONDS:
            pause()
            self.restart()


def pause() -> None:
    if threading.active_count() > 1:
        sleep(PAUSE_SECONDS)


class ProcessSetting:
    """A setting of the whole process, in force while held. It is undone only if still ours."""

    def __init__(self, apply: Callable[[int], Undo]) -> None:
        """`apply` is given the number of holders."""
        self._apply = apply
        self._lock = threading.Lock()
        self._holders = 0
        self._undo: Undo | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_holders)

    def hold(self, count: int = 1) -> None:
        with self._lock:
            self._holders += count
            if self._undo:
                self._undo()
            self._undo = self._apply(self._holders) if self._holders else None

    def release(self, count: int = 1) -> None:
        self.hold(-count)

    def _forget_holders(self) -> None:
        """Let go of the setting in a forked child, which has none of its holders' threads."""
        self._lock = threading.Lock()
        self.release(self._holders)


def _switch_often(_: int) -> Undo:
    theirs = sys.getswitchinterval()
    if theirs <= SWITCH_INTERVAL:
        return lambda: None
    sys.setswitchinterval(SWITCH_INTERVAL)
    ours = sys.getswitchinterval()

    def undo() -> None:
        if sys.getswitchinterval() == ours:
            sys.setswitchinterval(theirs + 1e-9)  # It is truncated to microseconds.

    return undo


def _divide_blas_threads(callers: int) -> Undo:
    from threadpoolctl import ThreadpoolController

    # BLAS has a thread for each core that it sees, unless the user has chosen another number.
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    theirs = [library.num_threads for library in libraries]
    ours = max(1, min([usable_cores(), *theirs]) // callers)
    for library in libraries:
        library.set_num_threads(ours)

    def undo() -> None:
        for library, threads in zip(libraries, theirs, strict=True):
            if library.num_threads == ours:
                library.set_num_threads(threads)

    return undo


quick_switches = ProcessSetting(_switch_often)
blas_share = ProcessSetting(_divide_blas_threads)  # Held once for each thread that runs kernels.
