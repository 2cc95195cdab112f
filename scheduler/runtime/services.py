"""The tasks that serve a block of the user's for as long as it lasts."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

from scheduler.runtime.failures import sole_exception


class Services:
    """A set of shielded tasks, which clean-up code can still use after a cancellation."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._shields: set[trio.CancelScope] = set()
        self.are_stopped = False

    def start(self, serve: Callable[..., Awaitable[None]], *args: Any, name: Any = None) -> None:
        async def shielded() -> None:
            with shield:
                await serve(*args)
            self._shields.discard(shield)

        self._shields.add(shield := trio.CancelScope(shield=True))
        if self.are_stopped:
            shield.cancel()
        self._nursery.start_soon(shielded, name=name or serve)

    def stop(self) -> None:
        self.are_stopped = True
        for shield in self._shields:
            shield.cancel()


@asynccontextmanager
async def open_services() -> AsyncIterator[Services]:
    """Open a nursery of services. The block's exception comes out as itself, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            services = Services(nursery)
            try:
                yield services
            finally:
                services.stop()
    except BaseExceptionGroup as group:
        failure = sole_exception(group)
    else:
        return
    try:
        raise failure
    finally:
        del failure
