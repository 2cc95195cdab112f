"""Long compilations, off the event loop."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Generic, TypeVar

import outcome
import trio

from devices import sharing

R = TypeVar("R")

_CONSIDERATE = (sharing.quick_switches, sharing.no_full_collections)


class Background(Generic[R]):
    """Work on one of trio's worker threads, which a device's thread can start too.

    A cancelled wait leaves it for the next to wait.
    """

    def __init__(self, work: Callable[[], R]) -> None:
        self._done = trio.Event()
        self._lock = threading.Lock()
        self._token: trio.lowlevel.TrioToken | None = None  # Once there is a task to wake.
        self._outcome: outcome.Value[R] | outcome.Error | None = None
        for setting in _CONSIDERATE:  # Here, or a busy loop could keep the thread from starting.
            setting.hold()
        try:
            trio.lowlevel.start_thread_soon(partial(copy_context().run, work), self._deliver)
        except RuntimeError:  # No more threads can be had.
            _release_settings()
            raise

    def _deliver(self, result: "outcome.Outcome[R]") -> None:
        _release_settings()
        assert isinstance(result, outcome.Value | outcome.Error)
        with self._lock, suppress(trio.RunFinishedError):
            self._outcome = result
            if self._token:
                self._token.run_sync_soon(self._done.set)

    @property
    def is_done(self) -> bool:
        return self._outcome is not None

    async def wait(self) -> None:
        with self._lock:
            self._token = trio.lowlevel.current_trio_token()
            if self.is_done:
                self._done.set()
        await self._done.wait()

    def result(self) -> R:
        assert self._outcome is not None
        if isinstance(self._outcome, outcome.Error):
            raise self._outcome.error
        return self._outcome.value


def _release_settings() -> None:
    for setting in _CONSIDERATE:
        setting.release()
