"""Pass calls to another thread's loop, and wake it once for all that are made together.

Each wake is a system call, in which the two threads trade the GIL. For a burst of small calls,
that would cost more than the calls themselves.
"""

from collections.abc import Callable
from functools import partial

import trio

Callback = Callable[[], object]


class Outbox:
    """Sends the first callback in each pass of its own loop at once, and the rest after it."""

    def __init__(self, send: Callable[[Callback], object], later: Callable[[Callback], object]):
        self._send, self._later = send, later
        self._held: list[Callback] | None = None

    def post(self, callback: Callback) -> None:
        if self._held is None:
            self._later(self._flush)
            self._held = []
            self._send(callback)
        else:
            self._held.append(callback)

    def _flush(self) -> None:
        held, self._held = self._held, None
        if held:
            self._send(partial(_call_each, held))


class AfterPass(trio.abc.Instrument):
    """Calls back when trio's pass ends, which `run_sync_soon` would need a system call for."""

    def __init__(self) -> None:
        self._callbacks: list[Callback] = []

    def add(self, callback: Callback) -> None:
        self._callbacks.append(callback)

    def before_io_wait(self, timeout: float) -> None:
        while self._callbacks:
            self._callbacks.pop()()


def _call_each(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()
