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
from scheduler.cluster.part import Part
from scheduler.cluster.peer import Peer
from scheduler.cluster.remote import CALLER, ClusterSpec
from scheduler.cluster.transport import ClusterState, MessageBatch, Outbox, RunId
from scheduler.cluster.workers_part import Over, WorkersPart
from scheduler.ops.user import on_callers_loop
from scheduler.runtime.process import ProcessRuntime, open_process_runtime
from scheduler.runtime.resources import Slot
from scheduler.runtime.under_asyncio import await_on

BATCHES_PER_STREAM = 1_000  # Ray remembers something of each item until its stream ends.


class Worker(Peer):
    def __init__(
        self,
        process: int,
        spec: ClusterSpec,
        state: ClusterState,
        runtime: ProcessRuntime,
        timeslice: Timeslice,
        nursery: trio.Nursery,
    ) -> None:
        super().__init__(process, spec, runtime.devices, timeslice)
        self.runtime = runtime
        self.modules = {}
        self.slots: dict[int, Slot] = {}
        self.to_caller = self._outboxes[CALLER] = Outbox()
        self._state, self.replacements = state, state.replacements
        self._nursery = nursery
        self.parts: dict[int, Part] = {}
        self.transactions: dict[int, Transaction] = {}

    @property
    def state(self) -> ClusterState:
        return self._state

    def is_over(self, run: int) -> bool:
        return self._state.is_over(run)

    def read(self, batch: MessageBatch) -> None:
        if batch.state and batch.state.version > self._state.version:
            self._state, self.replacements = batch.state, batch.state.replacements
            for run in [*filter(self.is_over, self.parts)]:
                self.parts.pop(run).abort(Over())
            for number in [*filter(self.is_over, self.transactions)]:
                (ended := self.transactions.pop(number)).is_over = True
                ended.roll_back()  # A step has committed by now, unless that order was lost.
                ended.catch_up()
        super().read(batch)

    def _part_for(self, run_id: RunId) -> Part | None:
        if run_id.number not in self.parts and not self.is_over(run_id.number):
            context = self._for_asyncio.copy() if run_id.under_asyncio else Context()
            if (number := run_id.transaction) is not None:
                context.run(current.set, self.transaction(number, is_step=run_id.is_step))
            run = context.run(self._new_run, lambda run: run.part.begin())
            part = self.parts[run_id.number] = WorkersPart(self, run_id, run)
            context.run(self._nursery.start_soon, part.serve)
        return self.parts.get(run_id.number)

    def transaction(self, number: int, *, is_step: bool) -> Transaction:
        """Give a transaction's part here. A commit may need a reader's before the reader comes."""
        if self.is_over(number):
            (ended := Transaction(is_step)).is_over = True
            return ended
        return self.transactions.setdefault(number, Transaction(is_step))

    @cached_property
    def _for_asyncio(self) -> Context:
        """A context in which async ops run under asyncio, for callers that do."""
        loop, context = asyncio.new_event_loop(), Context()
        threading.Thread(target=loop.run_forever, name="trioflow-asyncio", daemon=True).start()
        context.run(on_callers_loop.set, partial(await_on, loop))
        return context


class TrioflowWorker:
    """The Ray actor. It only passes messages, so that a long kernel holds up no call of Ray's."""

    def __init__(
        self, process: int, spec: ClusterSpec, state: ClusterState, path: list[str]
    ) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]  # For the user's ops.
        opened: Future[Worker] = Future()
        work = partial(_work, opened, process, spec, state)
        threading.Thread(target=work, name="trioflow", daemon=True).start()
        self._worker = opened.result()
        self._delivered: Counter[int] = Counter()

    def whereabouts(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    @ray.method(num_returns=0)  # A reply to each would cost a fifth as much again.
    def deliver(self, *encoded: Any) -> None:
        batch = MessageBatch.decoded(encoded)
        self._delivered[batch.sender] += 1
        self._worker.soon(self._worker.read, batch)

    def count_from(self, sender: int) -> int:
        """The batches that have come since this was last asked."""
        return self._delivered.pop(sender, 0)

    @ray.method(concurrency_group="outbox")
    def outgoing(self) -> Iterator[Any]:
        """Stream batches to the caller, which is no actor. An empty batch is a sign of life."""
        for _ in range(BATCHES_PER_STREAM):
            yield self._next_batch()

    def _next_batch(self) -> Any:
        encoded = MessageBatch(self._worker.process, None, self._worker.to_caller.take()).encoded()
        return encoded if encoded[1:] else encoded[0]  # Ray takes plain bytes as they are.


def _work(opened: Future[Worker], process: int, spec: ClusterSpec, state: ClusterState) -> None:
    async def serve() -> None:
        timeslice = Timeslice()
        async with (
            open_process_runtime(_devices(spec, process), 1, None, timeslice) as runtime,
            trio.open_nursery() as nursery,
        ):
            worker = Worker(process, spec, state, runtime, timeslice, nursery)
            opened.set_result(worker)
            await trio.sleep_forever()

    try:
        trio.run(serve)
    except BaseException as failure:
        if opened.done():  # The actor would go on giving signs of life, and do nothing.
            traceback.print_exc()
            os._exit(1)
        opened.set_exception(failure)


def _devices(spec: ClusterSpec, process: int) -> Sequence[Device]:
    task = spec.task_of(process)
    return [device_named(str(name), threaded=task.is_threaded) for name in task.devices]
