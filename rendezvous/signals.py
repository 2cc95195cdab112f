"""A condition variable that trio tasks, asyncio tasks and threads can all wait on.

A wait is given an *attempt*: a function that does what is wanted, or returns NOTHING_YET. The
attempt is made again after each `notify`. Nothing is handed to a waiter, so a wait that is
cancelled has consumed nothing.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import trio

from rendezvous.table import NOTHING_YET

Attempt: TypeAlias = Callable[[], Any]


class Signal:
    def __init__(self) -> None:
        self._wakers: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def notify(self) -> bool:
        """Wake every waiter, from any thread. Return whether there was one."""
        if not self._wakers:
            return False
        with self._lock:
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            wake()
        return True

    def watch(self, wake: Callable[[], None]) -> None:
        """Have the next `notify` call `wake`. A waiter must look again before it sleeps."""
        with self._lock:
            self._wakers.append(wake)

    def unwatch(self, wake: Callable[[], None]) -> bool:
        """Return whether this was in time to keep `wake` from being called."""
        with self._lock:
            if is_in_time := wake in self._wakers:
                self._wakers.remove(wake)
        return is_in_time

    @trio.lowlevel.enable_ki_protection
    async def until(self, attempt: Attempt) -> Any:
        """Under trio, wait until the attempt succeeds."""
        await trio.lowlevel.checkpoint_if_cancelled()
        outcome = attempt()
        while outcome is NOTHING_YET:
            event = trio.Event()
            self.watch(wake := partial(TrioLoop().call, event.set))
            try:
                if (outcome := attempt()) is not NOTHING_YET:
                    break
                await event.wait()
            finally:
                self.unwatch(wake)
            if (outcome := attempt()) is not NOTHING_YET:
                return outcome
        await trio.lowlevel.cancel_shielded_checkpoint()
        return outcome

    def block_until(self, attempt: Attempt) -> Any:
        """Block this thread until the attempt succeeds."""
        while (outcome := attempt()) is NOTHING_YET:
            (alarm := threading.Lock()).acquire()
            self.watch(alarm.release)
            try:
                if (outcome := attempt()) is not NOTHING_YET:
                    break
                alarm.acquire()
            finally:
                self.unwatch(alarm.release)
        return outcome


class TrioLoop:
    """The trio loop on which this was made, as any thread can reach it."""

    def __init__(self) -> None:
        self._token, self._thread = trio.lowlevel.current_trio_token(), threading.get_ident()

    @property
    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    def call(self, function: Callable[..., None], *args: Any) -> None:
        """Call a function on the loop: now if this is its thread, or else soon."""
        function(*args) if self.is_here else self.call_soon(function, *args)

    def call_soon(self, function: Callable[..., None], *args: Any) -> None:
        """Call a function in the loop's next pass, unless the loop has ended."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)
