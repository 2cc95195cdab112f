"""Letters between the parts of runs, and the threads that hand them to Ray in batches."""

import pickle
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from scheduler.cluster.parcels import Parcel

if TYPE_CHECKING:
    from scheduler.cluster.host import Host

BEAT = 0.25  # Seconds between a quiet worker's signs of life, and between all other rounds.


class Ticket(NamedTuple):
    """A run, and what its other parts must know of it."""

    number: int
    under_asyncio: bool = False
    may_stall: bool = False  # It has a Recv that was written in a file.


class Census(NamedTuple):
    """Which runs are over, and which actor stands for each worker.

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
    def opened(head: bytes, *beside: Any) -> "Envelope":
        sender, census, heads = pickle.loads(head)
        rest = iter(beside)
        letters = [
            Letter(Ticket(*ticket), Parcel([pickled, *(next(rest) for _ in range(count - 1))]))
            for ticket, pickled, count in heads
        ]
        return Envelope(sender, census and Census(*census), letters)


class Outbox:
    """Any thread puts letters in, and one takes out all that have gathered."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Letter | None] = SimpleQueue()
        self.put = self._queue.put
        self.is_closed = False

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
        self._actor: tuple[str, Any] | None = None  # With its name.
        self._version_told = -1
        self._receipts: dict[Any, set[Ticket]] = {}
        self._next_audit = 0.0
        self.thread = threading.Thread(target=self._work, name="trioflow-courier", daemon=True)
        self.thread.start()

    def _work(self) -> None:
        while not self.is_closed:
            self._carry(self.take())
            if self._receipts and time.monotonic() > self._next_audit:
                self._audit()
        self._receipts.clear()

    def _carry(self, letters: list[Letter]) -> None:
        tickets = {letter.ticket for letter in letters}
        try:
            letters = [_stored(x) for x in letters if not self._host.is_over(x.ticket.number)]
            # After the copying: a caller whose run has ended meanwhile may have changed its arrays.
            census = self._host.census
            is_news = census.version != self._version_told
            if (letters or is_news) and not self.is_closed:
                envelope = Envelope(self._host.process, census if is_news else None, letters)
                self._receipts[self._find(census).deliver.remote(*envelope.sealed())] = tickets
                self._version_told = census.version
        except Exception as failure:
            self._bounce(tickets, failure)

    def _find(self, census: Census) -> Any:
        name = self._host.roster.actor_name(self._process, census)
        if self._actor is None or self._actor[0] != name:
            self._actor = (name, ray.get_actor(name))
        return self._actor[1]

    def _audit(self) -> None:
        """A letter that went missing would leave its run waiting for ever."""
        self._next_audit = time.monotonic() + BEAT
        done, _ = ray.wait(list(self._receipts), num_returns=len(self._receipts), timeout=0)
        for receipt in done:
            tickets = self._receipts.pop(receipt)
            if all(self._host.is_over(ticket.number) for ticket in tickets):
                continue
            try:
                ray.get(receipt)
            except ray.exceptions.RayError as failure:
                self._bounce(tickets, failure)

    def _bounce(self, tickets: set[Ticket], failure: Exception) -> None:
        self._version_told = -1
        self._host.undelivered(tickets, self._process, failure)


def _stored(letter: Letter) -> Letter:
    pickled, *beside = letter.parcel.parts
    if not beside:
        return letter
    return Letter(letter.ticket, Parcel([pickled, *Parcel(beside).stored().parts]))
