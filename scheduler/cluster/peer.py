"""What the caller and its workers have alike: parts of runs, and the messages between them."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import trio

from devices.device_set import DeviceSet
from devices.errors import Code, Error
from devices.timeslice import Timeslice
from scheduler.cluster.handles import Exports
from scheduler.cluster.part import Part
from scheduler.cluster.remote import ClusterSpec
from scheduler.cluster.transport import ClusterState, Message, MessageBatch, Outbox, RunId, Sender
from scheduler.compiler.module import Module
from scheduler.compiler.program import Program
from scheduler.graph.graph import Graph
from scheduler.ops.protocol import Steps
from scheduler.runtime.backends import run_class_for
from scheduler.runtime.run import Run

# A process that sends more often than this gains more by gathering its messages.
MIN_SECONDS_BETWEEN_DIRECT_SENDS = 0.001

_NO_MODULE = Module()
_NO_ROOM = (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError, MemoryError)


class Peer:
    """One process of a cluster, on its event loop. Other threads may post and deliver messages."""

    modules: MutableMapping[int, Module]
    replacements: tuple[int, ...]  # How often each worker's actor has been replaced.
    parts: Mapping[int, Part]  # By the run's number.

    def __init__(
        self, process: int, spec: ClusterSpec, devices: DeviceSet, timeslice: Timeslice
    ) -> None:
        self.process = process
        self.spec = spec
        self.devices = devices  # Those of this process alone.
        self.exports = Exports(process)
        self._timeslice = timeslice
        self._run_class = run_class_for(devices)
        self._token = trio.lowlevel.current_trio_token()
        self._outboxes: dict[int, Outbox] = {}
        self._lock = threading.Lock()
        self._next_direct_send = 0.0

    @property
    def state(self) -> ClusterState:
        raise NotImplementedError

    def is_over(self, run: int) -> bool:
        raise NotImplementedError

    def post(self, process: int, message: Message, is_last: bool = False) -> None:
        if process not in self._outboxes:
            with self._lock:
                if process not in self._outboxes:
                    self._outboxes[process] = Sender(self, process)
        if is_last and (now := time.monotonic()) > self._next_direct_send:
            self._outboxes[process].put_last(message)
            self._next_direct_send = now + MIN_SECONDS_BETWEEN_DIRECT_SENDS
        else:
            self._outboxes[process].put(message)

    def soon(self, function: Callable[..., None], *args: Any) -> None:
        """From any thread, have the loop do something, in order. It must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)

    def read(self, batch: MessageBatch) -> None:
        for run_id, payload in batch.messages:
            if part := self._part_for(run_id):
                part.feed(partial(part.receive, batch.sender, payload))

    def _part_for(self, run_id: RunId) -> Part | None:
        return self.parts.get(run_id.number)

    def undelivered(self, run_ids: Iterable[RunId], process: int, cause: BaseException) -> None:
        code = Code.RESOURCE_EXHAUSTED if isinstance(cause, _NO_ROOM) else Code.UNAVAILABLE
        device = self.spec.device_of(process)
        error = Error(
            code, f"A message to or from {device} was lost: {summary_of(cause)}", device=device
        )
        self.soon(self._abort, [run_id.number for run_id in run_ids], error)

    def _abort(self, runs: Collection[int], error: Error) -> None:
        for run in runs:
            if part := self.parts.get(run):
                part.abort(error.at())  # A copy for each caller.

    def _new_run(self, entry: Callable[..., Steps]) -> Run:
        """A run of a function that was not compiled from a graph."""
        graphs, device = (Graph("cluster", ()),), self.devices.default
        program = Program(entry, device, _NO_MODULE, graphs, (), may_be_endless=True)
        return self._run_class(program, self._timeslice)


def summary_of(failure: BaseException) -> str:
    """The last line of one of Ray's long messages, which names the cause."""
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(failure).__name__
