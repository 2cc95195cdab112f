"""Letters between the parts of runs, and the threads that hand them to Ray in batches."""

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from attrs import define, field

from scheduler.cluster.parcels import LARGE, Parcel
from scheduler.cluster.session import require_ray

if TYPE_CHECKING:
    from scheduler.cluster.host import Host

BEAT = 0.25  # Seconds between a quiet worker's signs of life, and between all other rounds.


class Ticket(NamedTuple):
    """A run, and what its other parts must know of it."""

    number: int
    under_asyncio: bool = False
    may_stall: bool = False  # It has a Recv that was written in a file.
    transaction: int | None = None  # Numbered as runs are, if it uses variables or tables.
    is_step: bool = False


class Census(NamedTuple):
    """Which runs and transactions are over, and which actor stands for each worker.

    Every process passes on the latest that it has, ahead of its letters. So whatever follows from
    a run's end, by whichever way it comes, finds that run ended.
    """

    version: int = 0
    runs_begun: int = 0
    live_runs: frozenset[int] = frozenset()
    replacements: tuple[int, ...] = ()  # So far, for each process.

    def is_over(self, run: int) -> bool:
        return run < self.runs_begun and run not in self.live_runs


class Letter(NamedTuple):
    ticket: Ticket
    parcel: Parcel


class Envelope(NamedTuple):
    sender: int
    census: Census | None
    letters: Sequence[Letter]

    def sealed(self) -> tuple[Any, ...]:
        """Arguments for Ray, which shares a large one, and resolves a reference, only by itself."""
        parts = [letter.parcel.parts for letter in self.letters]
        heads = [(tuple(x.ticket), p[0], len(p)) for x, p in zip(self.letters, parts, strict=True)]
        census = self.census and tuple(self.census)
        return pickle.dumps((self.sender, census, heads)), *(x for p in parts for x in p[1:])

    @staticmethod
    def opened(sealed: Sequence[Any]) -> "Envelope":
        rest = iter(sealed)
        sender, census, heads = pickle.loads(next(rest))
        letters = [
            Letter(Ticket(*ticket), Parcel([pickled, *islice(rest, count - 1)]))
            for ticket, pickled, count in heads
        ]
        return Envelope(sender, census and Census(*census), letters)


class Outbox:
    """Any thread puts letters in, and one takes out all that have gathered."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Letter | None] = SimpleQueue()
        self.put = self._queue.put
        self.is_closed = False

    def put_last(self, letter: Letter) -> None:
        """Put a letter that no other is expected to follow soon."""
        self.put(letter)

    def take(self) -> list[Letter]:
        """Wait for a letter, but for no longer than a beat."""
        taken = []
        with suppress(Empty):
            taken.append(self._queue.get(timeout=BEAT))
        taken += [self._queue.get() for _ in range(self._queue.qsize())]
        return [letter for letter in taken if letter]

    def flush(self) -> None:
        self.put(None)

    def close(self) -> None:
        self.is_closed = True
        self.flush()


class Courier(Outbox):
    """Calls one worker's actor. On a thread, since that copies arrays, and may wait for room."""

    def __init__(self, host: "Host", process: int) -> None:
        super().__init__()
        self._host = host
        self._process = process
        self._line: _Line | None = None
        self._carrying = threading.Lock()
        self.thread = threading.Thread(target=self._work, name="trioflow-courier", daemon=True)
        self.thread.start()

    def put_last(self, letter: Letter) -> None:
        """One that is small and alone is carried at once, which saves waking the thread."""
        line, (pickled, *beside) = self._line, letter.parcel.parts
        is_known = line and line.replacements == self._host.replacements[self._process]
        is_alone = self._queue.empty() and not beside and len(pickled) < LARGE // 2
        if is_known and is_alone and self._carrying.acquire(blocking=False):
            try:
                self._carry([letter])
            finally:
                self._carrying.release()
        else:
            self.put(letter)

    def _work(self) -> None:
        next_audit = 0.0
        while not self.is_closed:
            letters = self.take()
            with self._carrying:
                self._carry(letters)
                if self._line and time.monotonic() > next_audit:
                    self._audit(self._line)
                    next_audit = time.monotonic() + BEAT
            del letters
        self._line = None

    def _carry(self, letters: list[Letter]) -> None:
        host = self._host
        try:
            require_ray()
            letters = [_stored(x) for x in letters if not host.is_over(x.ticket.number)]
            # After the copying: a caller whose run has ended meanwhile may have changed its arrays.
            census = host.census
            line = self._line_for(census)
            news = census if census.version != line.version_told else None
            if (letters or news) and not self.is_closed:
                line.deliver(*Envelope(host.process, news, letters).sealed())
                line.version_told = census.version
                line.envelopes += 1
                line.unconfirmed.update([letter.ticket for letter in letters])
        except Exception as failure:
            host.undelivered([letter.ticket for letter in letters], self._process, failure)

    def _line_for(self, census: Census) -> "_Line":
        replacements = census.replacements[self._process]
        if self._line is None or self._line.replacements != replacements:
            actor = ray.get_actor(self._host.roster.actor_name(self._process, census))
            self._line = _Line(replacements, actor, actor.deliver.remote)
        return self._line

    def _audit(self, line: "_Line") -> None:
        """A letter that went missing would leave its run waiting for ever. Most are over by now."""
        line.unconfirmed = {x for x in line.unconfirmed if not self._host.is_over(x.number)}
        if line.query and line.query.arrived.done():
            (arrived, envelopes, tickets), line.query = line.query, None
            if (failure := arrived.exception()) or arrived.result() < envelopes:
                line.version_told = -1
                cause = failure or ConnectionError("Ray did not deliver it.")
                self._host.undelivered(tickets, self._process, cause)
        if line.unconfirmed and not line.query:
            arrived = line.actor.count_from.remote(self._host.process).future()
            line.query = _Query(arrived, line.envelopes, line.unconfirmed)
            line.envelopes, line.unconfirmed = 0, set()


class _Query(NamedTuple):
    arrived: Future[int]
    envelopes: int
    tickets: set[Ticket]


@define(eq=False)
class _Line:
    """What a courier knows of one actor."""

    replacements: int
    actor: Any
    deliver: Callable[..., None]
    version_told: int = -1
    envelopes: int = 0  # Since the last query.
    unconfirmed: set[Ticket] = field(factory=set)
    query: _Query | None = None


def _stored(letter: Letter) -> Letter:
    pickled, *beside = letter.parcel.parts
    if not beside:
        return letter
    return Letter(letter.ticket, Parcel([pickled, *Parcel(beside).stored().parts]))
