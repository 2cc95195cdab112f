"""A worker's part of a run. It lasts until it fails, or the caller says that the run is over."""

import traceback
from collections.abc import Callable
from typing import Any

import trio

from devices.errors import Code, Error
from scheduler.cluster.mail import Letter
from scheduler.cluster.parcels import Packer, Parcel
from scheduler.cluster.part import Part
from scheduler.cluster.remote import CALLER, Address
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
            self.host.post(CALLER, Letter(self.ticket, self._news_of(failure)))
        finally:
            self.close()

    def feed(self, deliver: Callable[[], None]) -> None:
        super().feed(deliver) if self._early is None else self._early.append(deliver)

    def begin(self) -> Steps:
        """Act on the early letters, and give the run a main strand that only keeps it open."""
        early, self._early = self._early, None
        for deliver in early or ():
            deliver()
        return (key for key in [_NEVER_SENT])

    def poll(self, is_waiting: bool) -> Steps:
        """Only the caller knows of other calls."""
        return self.ask(Address(CALLER), Part.poll, is_waiting)

    def stalled(self) -> None:
        if self.ticket.may_stall:
            process = self.host.process
            self._count((process, CALLER), 1)  # This very report.
            with self._counting:
                counts = dict(self._in_transit)
                self._in_transit.clear()
            report = Packer().pack(("hear_of_stall", process, counts, self.run.waiting_recvs()))
            self.host.post(CALLER, Letter(self.ticket, report))

    def _news_of(self, failure: BaseException) -> Parcel:
        device = self.host.roster.device_of(self.host.process)
        if not isinstance(failure, Error):
            frames = "".join(traceback.format_tb(failure.__traceback__))
            failure.add_note(f"Traceback on {device}:\n{frames}".rstrip())
        try:
            parcel = Packer().pack(("abort", failure))
            parcel.unpack(self.host)
        except Exception as why:
            message = f"An op raised {failure!r:.500}, which can't leave its process: {why!s:.200}"
            parcel = Packer().pack(("abort", Error(Code.UNKNOWN, message, device=device)))
        return parcel
