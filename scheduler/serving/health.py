"""gRPC's health service: the state of the server or of one model, now or as it changes."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from devices.errors import Code, Error
from scheduler.serving.catalog import Catalog

POLL_SECONDS = 0.1
UNKNOWN = "SERVICE_UNKNOWN"

_SHORT_NAMES = ("PredictionService", "ModelService")  # These are TensorFlow Serving's own.
_WHOLE_SERVER = {"", *_SHORT_NAMES, *(f"tensorflow.serving.{name}" for name in _SHORT_NAMES)}


class Health:
    """Says whether a service or a model can take requests."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._is_stopping = self._is_polling = False
        self._watches: dict[trio.Event, tuple[str, str]] = {}  # Each one's service and last status.

    def stop(self) -> None:
        """Report that the server is stopping, and end the watches, which would delay that."""
        self._is_stopping = True
        for changed in self._watches:
            changed.set()

    def check(self, service: str) -> str:
        if (status := self._status(service)) == UNKNOWN:
            raise Error(Code.NOT_FOUND, f"There is no service or model {service!r:.200}.")
        return status

    async def watch(self, service: str, report: Callable[[str], Awaitable[None]]) -> NoReturn:
        """Report the status now, and again whenever it changes."""
        reported = ""
        while True:
            if (status := self._status(service)) != reported:
                await report(reported := status)
            elif self._is_stopping:
                raise Error(Code.UNAVAILABLE, "The server is stopping.")
            else:
                await self._wait_for_change(service, status)

    def _status(self, service: str) -> str:
        is_model = service in self._catalog
        if not is_model and service not in _WHOLE_SERVER:
            return UNKNOWN
        is_ready = not self._is_stopping and self._catalog.is_ready(service if is_model else None)
        return "SERVING" if is_ready else "NOT_SERVING"

    async def _wait_for_change(self, service: str, status: str) -> None:
        self._watches[changed := trio.Event()] = (service, status)
        if not self._is_polling:
            self._is_polling = True
            self._catalog.context.nursery.start_soon(self._poll)
        try:
            await changed.wait()
        finally:
            del self._watches[changed]

    async def _poll(self) -> None:
        """Look for changes, in one task for all the watches. A lost worker sends no notice."""
        while self._watches:
            statuses = {service: self._status(service) for service, _ in {*self._watches.values()}}
            for changed, (service, reported) in self._watches.items():
                if statuses[service] != reported:
                    changed.set()
            await trio.sleep(POLL_SECONDS)
        self._is_polling = False
