"""A worker: the Ray actor, and the runtime that it keeps on a thread."""

import asyncio
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextvars import Context
from functools import cached_property, partial
from typing import Any

import ray
import trio

from devices.device import Device
from devices.device_set import device_named
from devices.timeslice import Timeslice
from devices.transactions import Transaction, current
from scheduler.cluster.host import Host
from scheduler.cluster.mail import Census, Envelope, Outbox, Ticket
from scheduler.cluster.part import Part
from scheduler.cluster.remote import CALLER, Roster
from scheduler.cluster.workers_part import Over, WorkersPart
from scheduler.ops.user import on_callers_loop
from scheduler.runtime.process import ProcessRuntime, open_process_runtime
from scheduler.runtime.resources import Slot
from scheduler.runtime.under_asyncio import await_on

ENVELOPES_PER_STREAM = 1_000  # Ray remembers something of each item until its stream ends.


class Worker(Host):
    def __init__(
        self,
        process: int,
        roster: Roster,
        census: Census,
        runtime: ProcessRuntime,
        timeslice: Timeslice,
        nursery: trio.Nursery,
    ) -> None:
        super().__init__(process, roster, runtime.devices, timeslice)
        self.runtime = runtime
        self.modules = {}
        self.slots: dict[int, Slot] = {}
        self.to_caller = self._outboxes[CALLER] = Outbox()
        self._census, self.replacements = census, census.replacements
        self._nursery = nursery
        self.parts: dict[int, Part] = {}
        self.transactions: dict[int, Transaction] = {}

    @property
    def census(self) -> Census:
        return self._census

    def is_over(self, run: int) -> bool:
        return self._census.is_over(run)

    def read(self, envelope: Envelope) -> None:
        if envelope.census and envelope.census.version > self._census.version:
            self._census, self.replacements = envelope.census, envelope.census.replacements
            for run in [*filter(self.is_over, self.parts)]:
                self.parts.pop(run).abort(Over())
            for number in [*filter(self.is_over, self.transactions)]:
                (ended := self.transactions.pop(number)).is_over = True
                ended.roll_back()  # A step has committed by now, unless that order was lost.
                ended.catch_up()
        super().read(envelope)

    def _part_for(self, ticket: Ticket) -> Part | None:
        if ticket.number not in self.parts and not self.is_over(ticket.number):
            context = self._for_asyncio.copy() if ticket.under_asyncio else Context()
            if (number := ticket.transaction) is not None:
                context.run(current.set, self.transaction(number, is_step=ticket.is_step))
            run = context.run(self._new_run, lambda run: run.part.begin())
            part = self.parts[ticket.number] = WorkersPart(self, ticket, run)
            context.run(self._nursery.start_soon, part.serve)
        return self.parts.get(ticket.number)

    def transaction(self, number: int, *, is_step: bool) -> Transaction:
        """Its part here. A step that commits may need a reader's before the reader has come."""
        if self.is_over(number):
            (ended := Transaction(is_step)).is_over = True
            return ended
        return self.transactions.setdefault(number, Transaction(is_step))

    @cached_property
    def _for_asyncio(self) -> Context:
        """The async ops of a caller that is under asyncio are written for asyncio."""
        loop, context = asyncio.new_event_loop(), Context()
        threading.Thread(target=loop.run_forever, name="trioflow-asyncio", daemon=True).start()
        context.run(on_callers_loop.set, partial(await_on, loop))
        return context


class TrioflowWorker:
    """The actor. It only passes mail, so that a long kernel holds up no call of Ray's."""

    def __init__(self, process: int, roster: Roster, census: Census, path: list[str]) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]  # For the user's ops.
        opened: Future[Worker] = Future()
        work = partial(_work, opened, process, roster, census)
        threading.Thread(target=work, name="trioflow", daemon=True).start()
        self._worker = opened.result()
        self._delivered: Counter[int] = Counter()

    def whereabouts(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    @ray.method(num_returns=0)  # A reply to each would cost a fifth as much again.
    def deliver(self, *sealed: Any) -> None:
        envelope = Envelope.opened(sealed)
        self._delivered[envelope.sender] += 1
        self._worker.soon(self._worker.read, envelope)

    def count_from(self, sender: int) -> int:
        """The envelopes that have come since this was last asked."""
        return self._delivered.pop(sender, 0)

    @ray.method(concurrency_group="outbox")
    def mail(self) -> Iterator[Any]:
        """The caller is no actor, so it listens. An empty envelope is a sign of life."""
        for _ in range(ENVELOPES_PER_STREAM):
            yield self._next_envelope()

    def _next_envelope(self) -> Any:
        sealed = Envelope(self._worker.process, None, self._worker.to_caller.take()).sealed()
        return sealed if sealed[1:] else sealed[0]  # Ray takes plain bytes as they are.


def _work(opened: Future[Worker], process: int, roster: Roster, census: Census) -> None:
    async def serve() -> None:
        timeslice = Timeslice()
        async with (
            open_process_runtime(_devices(roster, process), 1, None, timeslice) as runtime,
            trio.open_nursery() as nursery,
        ):
            worker = Worker(process, roster, census, runtime, timeslice, nursery)
            opened.set_result(worker)
            await trio.sleep_forever()

    try:
        trio.run(serve)
    except BaseException as failure:
        if opened.done():  # The actor would go on giving signs of life, and do nothing.
            traceback.print_exc()
            os._exit(1)
        opened.set_exception(failure)


def _devices(roster: Roster, process: int) -> Sequence[Device]:
    task = roster.task_of(process)
    return [device_named(str(name), threaded=task.is_threaded) for name in task.devices]
