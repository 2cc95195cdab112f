"""Let another thread stand in for an event loop that is asleep, to save waking it."""

import threading
from collections.abc import Callable
from typing import Any

import trio

from rendezvous import NOTHING_YET


class Baton(trio.abc.Instrument):
    """The right to use a loop's objects. The loop holds it except while it sleeps."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_asleep = False

    def before_run(self) -> None:
        self._lock.acquire()

    def before_io_wait(self, timeout: float) -> None:
        if timeout:
            self._is_asleep = True
            self._lock.release()

    def after_io_wait(self, timeout: float) -> None:
        if self._is_asleep:
            self._is_asleep = False  # First, or busy borrowers could keep the loop waiting.
            self._lock.acquire()

    def borrow(self, work: Callable[..., Any], *args: Any) -> Any:
        """Give `work(*args)`, or NOTHING_YET if the baton is not free. The work can't use trio."""
        if not self._is_asleep:
            return NOTHING_YET
        try:
            return work(*args) if self._lock.acquire(blocking=False) else NOTHING_YET
        finally:
            # Ctrl-C can come between any two steps, so only the lock knows whether it was taken.
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass
