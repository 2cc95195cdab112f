"""A worker's part of a run. No task waits for it, so it costs the loop no pass of its own."""

import traceback
from contextvars import Context

import trio

from devices.errors import Code, Error
from scheduler.cluster.mail import Letter
from scheduler.cluster.parcels import Packer, Parcel
from scheduler.cluster.part import Part
from scheduler.cluster.remote import CALLER, Address
from scheduler.ops.protocol import Await, Steps
from scheduler.runtime.run import Run
from scheduler.runtime.services import Services
from scheduler.runtime.strand import Strand
from scheduler.runtime.threaded_run import ThreadedRun


class Over(Exception):
    """The run has ended elsewhere."""


def no_steps() -> Steps:
    yield from ()


def _poll(part: Part, is_waiting: bool) -> Steps:
    return part.poll(is_waiting)


class _Unattended(Run):
    """Opened in place of `execute`, it lasts until it is aborted."""

    def open(self, nursery: trio.Nursery, context: Context) -> None:
        """Its async ops will be tasks of this nursery, with this context."""
        self._ops = Services(nursery)
        self._caller_context = context
        self._new_strand(self.program.device, self.program.entry())  # Never run, so it lasts.

    def abort(self, failure: BaseException) -> None:
        self._drop_strands()
        self.rendezvous.clear()
        self._ops.stop()
        self._ended(failure)

    def _ended(self, failure: BaseException) -> None:
        raise NotImplementedError

    def _start_awaiting(self, strand: Strand, request: Await) -> None:
        self._caller_context.run(self._ops.start, self._await, strand, request)

    async def _await(self, strand: Strand, request: Await) -> None:
        try:
            await super()._await(strand, request)
        except trio.Cancelled:
            raise
        except BaseException as failure:  # Such as SystemExit, which is the caller's to act on.
            self.abort(failure)


class WorkersPart(Part, _Unattended):
    def poll(self, is_waiting: bool) -> Steps:
        """Only the caller knows of other calls."""
        return self.ask(Address(CALLER), _poll, is_waiting)

    def _stalled(self) -> None:
        if self.ticket.may_stall:
            process = self.host.process
            self._count((process, CALLER), 1)  # This very report.
            with self._counting:
                counts = dict(self._in_transit)
                self._in_transit.clear()
            report = Packer().pack(("hear_of_stall", process, counts, self._waiting_recvs()))
            self.host.post(CALLER, Letter(self.ticket, report))

    def _ended(self, failure: BaseException) -> None:
        self._exported.clear()
        if not isinstance(failure, Over):
            self.host.post(CALLER, Letter(self.ticket, self._news_of(failure)))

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


class ThreadedWorkersPart(WorkersPart, ThreadedRun, _Unattended):
    pass
