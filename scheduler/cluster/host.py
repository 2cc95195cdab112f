"""What the caller and its workers have alike: parts of runs, and the mail between them."""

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
from scheduler.cluster.mail import Census, Courier, Envelope, Letter, Outbox, Ticket
from scheduler.cluster.part import Part
from scheduler.cluster.remote import Roster
from scheduler.compiler.module import Module
from scheduler.compiler.program import Program
from scheduler.graph.graph import Graph
from scheduler.ops.protocol import Steps
from scheduler.runtime.backends import run_class_for
from scheduler.runtime.run import Run

# A process that sends more often than this gains more by gathering its letters.
MIN_SECONDS_BETWEEN_LONE_LETTERS = 0.001

_NO_MODULE = Module()
_NO_ROOM = (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError, MemoryError)


class Host:
    """It lives on its process's event loop. Other threads may post, and hand it mail."""

    modules: MutableMapping[int, Module]
    replacements: tuple[int, ...]  # As in the census.
    parts: Mapping[int, Part]  # By the run's number.

    def __init__(
        self, process: int, roster: Roster, devices: DeviceSet, timeslice: Timeslice
    ) -> None:
        self.process = process
        self.roster = roster
        self.devices = devices  # Its own.
        self.exports = Exports(process)
        self._timeslice = timeslice
        self._run_class = run_class_for(devices)
        self._token = trio.lowlevel.current_trio_token()
        self._outboxes: dict[int, Outbox] = {}
        self._lock = threading.Lock()
        self._next_lone_letter = 0.0

    @property
    def census(self) -> Census:
        raise NotImplementedError

    def is_over(self, run: int) -> bool:
        raise NotImplementedError

    def post(self, process: int, letter: Letter, is_last: bool = False) -> None:
        if process not in self._outboxes:
            with self._lock:
                if process not in self._outboxes:
                    self._outboxes[process] = Courier(self, process)
        if is_last and (now := time.monotonic()) > self._next_lone_letter:
            self._outboxes[process].put_last(letter)
            self._next_lone_letter = now + MIN_SECONDS_BETWEEN_LONE_LETTERS
        else:
            self._outboxes[process].put(letter)

    def soon(self, chore: Callable[..., None], *args: Any) -> None:
        """From any thread, have the loop do something, in order. It must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(chore, *args)

    def read(self, envelope: Envelope) -> None:
        for ticket, parcel in envelope.letters:
            if part := self._part_for(ticket):
                part.feed(partial(part.receive, envelope.sender, parcel))

    def _part_for(self, ticket: Ticket) -> Part | None:
        return self.parts.get(ticket.number)

    def undelivered(self, tickets: Iterable[Ticket], process: int, cause: BaseException) -> None:
        code = Code.RESOURCE_EXHAUSTED if isinstance(cause, _NO_ROOM) else Code.UNAVAILABLE
        device = self.roster.device_of(process)
        error = Error(code, f"A message to or from {device} was lost: {gist(cause)}", device=device)
        self.soon(self._abort, [ticket.number for ticket in tickets], error)

    def _abort(self, runs: Collection[int], error: Error) -> None:
        for run in runs:
            if part := self.parts.get(run):
                part.abort(error.at())  # A copy for each caller.

    def _new_run(self, entry: Callable[..., Steps]) -> Run:
        """A run of a function that was not compiled from a graph."""
        program = Program(entry, self.devices.default, _NO_MODULE, (Graph("cluster", ()),), ())
        return self._run_class(program, self._timeslice)


def gist(failure: BaseException) -> str:
    """Ray's messages are long, and end with the cause."""
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(failure).__name__
