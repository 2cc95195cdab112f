"""A worker's part of a run. It lasts until it fails, or the caller says that the run is over."""

import traceback
from collections.abc import Callable
from typing import Any

import trio

from devices.errors import Code, Error
from scheduler.cluster.part import Part
from scheduler.cluster.remote import CALLER, Address
from scheduler.cluster.serialization import Payload, Serializer
from scheduler.cluster.transport import Message
from scheduler.ops.protocol import Steps

_NEVER_SENT = -2


class Over(Exception):
    """The run has ended elsewhere."""


class WorkersPart(Part):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._early: list[Callable[[], None]] | None = []  # What comes before its task starts.

    async def serve(self) -> None:
        try:
            await self.run.execute(())
        except trio.Cancelled:
            raise
        except Over:
            pass
        except BaseException as failure:  # SystemExit too, which is the caller's to act on.
            self.peer.post(CALLER, Message(self.run_id, self._report_of(failure)))
        finally:
            self.close()

    def feed(self, deliver: Callable[[], None]) -> None:
        super().feed(deliver) if self._early is None else self._early.append(deliver)

    def begin(self) -> Steps:
        """Act on the early messages, and give the run a main strand that only keeps it open."""
        early, self._early = self._early, None
        for deliver in early or ():
            deliver()
        return (key for key in [_NEVER_SENT])

    def poll(self, is_waiting: bool) -> Steps:
        """Pass a loop's poll to the caller, which alone knows of other calls."""
        return self.ask(Address(CALLER), Part.poll, is_waiting)

    def stalled(self) -> None:
        if self.run_id.may_stall:
            process = self.peer.process
            self._count((process, CALLER), 1)  # The report is a message too.
            with self._counting:
                counts = dict(self._in_transit)
                self._in_transit.clear()
            report = Serializer().serialize(
                ("note_stall", process, counts, self.run.waiting_recvs())
            )
            self.peer.post(CALLER, Message(self.run_id, report))

    def _report_of(self, failure: BaseException) -> Payload:
        device = self.peer.spec.device_of(self.peer.process)
        if not isinstance(failure, Error):
            frames = "".join(traceback.format_tb(failure.__traceback__))
            failure.add_note(f"Traceback on {device}:\n{frames}".rstrip())
        try:
            payload = Serializer().serialize(("abort", failure))
            payload.deserialize(self.peer)
        except Exception as why:
            message = f"An op raised {failure!r:.500}, which can't leave its process: {why!s:.200}"
            payload = Serializer().serialize(("abort", Error(Code.UNKNOWN, message, device=device)))
        return payload
