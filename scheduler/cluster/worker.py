"""A worker: the Ray actor, and the runtime that it keeps on a thread."""

import asyncio
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import ray
import trio

from devices.cpu import Cpu
from devices.device import Device
from devices.device_set import DeviceSet
from devices.errors import Code, Error
from devices.timeslice import Timeslice
from rendezvous import Key
from scheduler.cluster.host import Host
from scheduler.cluster.mail import Census, Envelope, Letter, Outbox, Ticket
from scheduler.cluster.parcels import Packer, Parcel
from scheduler.cluster.part import Part
from scheduler.cluster.remote import CALLER, Roster
from scheduler.ops.protocol import Steps
from scheduler.ops.user import on_callers_loop
from scheduler.runtime.process import open_process_runtime
from scheduler.runtime.resources import Slot
from scheduler.runtime.under_asyncio import await_on

ENVELOPES_PER_STREAM = 1_000  # Ray remembers something of each item until its stream ends.

_NEVER: Key = -2


class _Over(Exception):
    """The run has ended elsewhere."""


class Worker(Host):
    def __init__(
        self,
        process: int,
        roster: Roster,
        census: Census,
        devices: DeviceSet,
        timeslice: Timeslice,
        nursery: trio.Nursery,
    ) -> None:
        super().__init__(process, roster, devices, timeslice)
        self.modules = {}
        self.slots: dict[int, Slot] = {}
        self.to_caller = self._outboxes[CALLER] = Outbox()
        self._census = census
        self._nursery = nursery
        self._program = self._errand(self._stand_by)
        self._early: dict[int, list[tuple[int, Parcel]]] = {}  # Letters for parts yet to begin.

    @property
    def census(self) -> Census:
        return self._census

    def is_over(self, run: int) -> bool:
        return self._census.is_over(run)

    def read(self, envelope: Envelope) -> None:
        if envelope.census and envelope.census.version > self._census.version:
            self._census = envelope.census
            for run in [*filter(self.is_over, self.parts)]:
                if (part := self.parts.pop(run)).strands:
                    part.abort(_Over())
        super().read(envelope)

    def _hand_over(self, sender: int, ticket: Ticket, parcel: Parcel) -> None:
        run = ticket.number
        if run not in self.parts and not self.is_over(run):
            self.parts[run] = self._kind(self, ticket, (), self._program, self._timeslice)
            self._early[run] = []
            self._nursery.start_soon(self._take_part, self.parts[run])
        if run in self._early:
            self._early[run].append((sender, parcel))
        else:
            super()._hand_over(sender, ticket, parcel)

    async def _take_part(self, part: Part) -> None:
        letters = self._early.pop(part.ticket.number)
        if self.is_over(part.ticket.number):
            return
        if part.ticket.under_asyncio:
            on_callers_loop.set(partial(await_on, self._asyncio_loop))
        try:
            await part.execute([letters])
        except _Over:
            pass
        except trio.Cancelled:
            raise
        except BaseException as failure:  # SystemExit too, which is the caller's to act on.
            self.post(CALLER, Letter(part.ticket, self._bad_news(failure)))

    @staticmethod
    def _stand_by(part: Part, letters: list[tuple[int, Parcel]]) -> Steps:
        """A part's main strand, which waits until the run is over."""
        for sender, parcel in letters:
            part.receive(sender, parcel)
        letters.clear()
        return (key for key in [_NEVER])

    def _bad_news(self, failure: BaseException) -> Parcel:
        device = self.roster.device_of(self.process)
        if not isinstance(failure, Error):
            frames = "".join(traceback.format_tb(failure.__traceback__))
            failure.add_note(f"Traceback on {device}:\n{frames}".rstrip())
        try:
            parcel = Packer().pack(("abort", (failure,)))
            parcel.unpack(self)
        except Exception as why:
            message = f"An op raised {failure!r:.500}, which can't leave its process: {why!s:.200}"
            parcel = Packer().pack(("abort", (Error(Code.UNKNOWN, message, device=device),)))
        return parcel

    @cached_property
    def _asyncio_loop(self) -> asyncio.AbstractEventLoop:
        """The async ops of a caller that is under asyncio are written for asyncio."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="trioflow-asyncio", daemon=True).start()
        return loop


class TrioflowWorker:
    """The actor. It only passes mail, so that a long kernel holds up no call of Ray's."""

    def __init__(self, process: int, roster: Roster, census: Census, path: list[str]) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]  # For the user's ops.
        opened: Future[Worker] = Future()
        work = partial(_work, opened, process, roster, census)
        threading.Thread(target=work, name="trioflow", daemon=True).start()
        self._worker = opened.result()

    def whereabouts(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def deliver(self, *sealed: Any) -> None:
        self._worker.soon(self._worker.read, Envelope.opened(*sealed))

    @ray.method(concurrency_group="outbox")
    def mail(self) -> Iterator[tuple[Any, ...]]:
        """The caller is no actor, so it listens. An empty envelope is a sign of life."""
        for _ in range(ENVELOPES_PER_STREAM):
            yield Envelope(self._worker.process, None, self._worker.to_caller.take()).sealed()


def _work(opened: Future[Worker], process: int, roster: Roster, census: Census) -> None:
    async def serve() -> None:
        timeslice = Timeslice()
        async with (
            open_process_runtime(_devices(roster, process), 1, None, timeslice) as runtime,
            trio.open_nursery() as nursery,
        ):
            worker = Worker(process, roster, census, runtime.devices, timeslice, nursery)
            opened.set_result(worker)
            await worker.serve()

    try:
        trio.run(serve)
    except BaseException as failure:
        if opened.done():  # The actor would go on giving signs of life, and do nothing.
            traceback.print_exc()
            os._exit(1)
        opened.set_exception(failure)


def _devices(roster: Roster, process: int) -> Sequence[Device | str]:
    task = roster.task_of(process)
    return [
        Cpu(str(name), threaded=task.is_threaded) if name.type == "CPU" else str(name)
        for name in task.devices
    ]
