"""Messages between the parts of runs, and the threads that hand them to Ray in batches."""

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

from scheduler.cluster.serialization import LARGE, Payload
from scheduler.cluster.session import require_ray

if TYPE_CHECKING:
    from scheduler.cluster.peer import Peer

HEARTBEAT = 0.25  # Seconds between a quiet worker's signs of life, and between all other rounds.


class RunId(NamedTuple):
    """A run's number, and what its other parts must know of it."""

    number: int
    under_asyncio: bool = False
    may_stall: bool = False  # It has a Recv that was written in a file.
    transaction: int | None = None  # Numbered as runs are, if it uses variables or tables.
    is_step: bool = False


class ClusterState(NamedTuple):
    """Which runs and transactions are over, and which actor stands for each worker.

    Every process passes on the latest that it has, ahead of its messages. So whatever follows from
    a run's end, by whichever way it comes, finds that run ended.
    """

    version: int = 0
    runs_begun: int = 0
    live_runs: frozenset[int] = frozenset()
    replacements: tuple[int, ...] = ()  # So far, for each process.

    def is_over(self, run: int) -> bool:
        return run < self.runs_begun and run not in self.live_runs


class Message(NamedTuple):
    run_id: RunId
    payload: Payload


class MessageBatch(NamedTuple):
    sender: int
    state: ClusterState | None
    messages: Sequence[Message]

    def encoded(self) -> tuple[Any, ...]:
        """Encode it as several arguments, since Ray shares only a whole argument that is large."""
        parts = [message.payload.parts for message in self.messages]
        heads = [(tuple(x.run_id), p[0], len(p)) for x, p in zip(self.messages, parts, strict=True)]
        state = self.state and tuple(self.state)
        return pickle.dumps((self.sender, state, heads)), *(x for p in parts for x in p[1:])

    @staticmethod
    def decoded(encoded: Sequence[Any]) -> "MessageBatch":
        rest = iter(encoded)
        sender, state, heads = pickle.loads(next(rest))
        messages = [
            Message(RunId(*run_id), Payload([pickled, *islice(rest, count - 1)]))
            for run_id, pickled, count in heads
        ]
        return MessageBatch(sender, state and ClusterState(*state), messages)


class Outbox:
    """A queue of messages for one process. Any thread puts, and one takes them in batches."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Message | None] = SimpleQueue()
        self.put = self._queue.put
        self.is_closed = False

    def put_last(self, message: Message) -> None:
        """Put a message that no other is expected to follow soon."""
        self.put(message)

    def take(self) -> list[Message]:
        """Take the messages that have gathered, waiting at most a heartbeat for the first."""
        taken = []
        with suppress(Empty):
            taken.append(self._queue.get(timeout=HEARTBEAT))
        taken += [self._queue.get() for _ in range(self._queue.qsize())]
        return [message for message in taken if message]

    def flush(self) -> None:
        self.put(None)

    def close(self) -> None:
        self.is_closed = True
        self.flush()


class Sender(Outbox):
    """An outbox whose thread calls one worker's actor, since that copies arrays and may wait."""

    def __init__(self, peer: "Peer", process: int) -> None:
        super().__init__()
        self._host = peer
        self._process = process
        self._connection: _Connection | None = None
        self._sending = threading.Lock()
        self.thread = threading.Thread(target=self._work, name="trioflow-sender", daemon=True)
        self.thread.start()

    def put_last(self, message: Message) -> None:
        """Send a small, lone message from this thread, which saves waking the sender's own."""
        connection, (pickled, *beside) = self._connection, message.payload.parts
        is_known = connection and connection.replacements == self._host.replacements[self._process]
        is_alone = self._queue.empty() and not beside and len(pickled) < LARGE // 2
        if is_known and is_alone and self._sending.acquire(blocking=False):
            try:
                self._send([message])
            finally:
                self._sending.release()
        else:
            self.put(message)

    def _work(self) -> None:
        next_audit = 0.0
        while not self.is_closed:
            messages = self.take()
            with self._sending:
                self._send(messages)
                if self._connection and time.monotonic() > next_audit:
                    self._audit(self._connection)
                    next_audit = time.monotonic() + HEARTBEAT
            del messages
        self._connection = None

    def _send(self, messages: list[Message]) -> None:
        peer = self._host
        try:
            require_ray()
            messages = [_stored(x) for x in messages if not peer.is_over(x.run_id.number)]
            # After the copying: a caller whose run has ended meanwhile may have changed its arrays.
            state = peer.state
            connection = self._connection_for(state)
            news = state if state.version != connection.version_told else None
            if (messages or news) and not self.is_closed:
                connection.deliver(*MessageBatch(peer.process, news, messages).encoded())
                connection.version_told = state.version
                connection.batches += 1
                connection.unconfirmed.update([message.run_id for message in messages])
        except Exception as failure:
            peer.undelivered([message.run_id for message in messages], self._process, failure)

    def _connection_for(self, state: ClusterState) -> "_Connection":
        replacements = state.replacements[self._process]
        if self._connection is None or self._connection.replacements != replacements:
            actor = ray.get_actor(self._host.spec.actor_name(self._process, state))
            self._connection = _Connection(replacements, actor, actor.deliver.remote)
        return self._connection

    def _audit(self, connection: "_Connection") -> None:
        """Check that all batches have arrived, since a lost one would leave its run waiting."""
        connection.unconfirmed = {
            x for x in connection.unconfirmed if not self._host.is_over(x.number)
        }
        if connection.query and connection.query.arrived.done():
            (arrived, batches, run_ids), connection.query = connection.query, None
            if (failure := arrived.exception()) or arrived.result() < batches:
                connection.version_told = -1
                cause = failure or ConnectionError("Ray did not deliver it.")
                self._host.undelivered(run_ids, self._process, cause)
        if connection.unconfirmed and not connection.query:
            arrived = connection.actor.count_from.remote(self._host.process).future()
            connection.query = _Query(arrived, connection.batches, connection.unconfirmed)
            connection.batches, connection.unconfirmed = 0, set()


class _Query(NamedTuple):
    arrived: Future[int]
    batches: int
    run_ids: set[RunId]


@define(eq=False)
class _Connection:
    """What a sender knows of one actor."""

    replacements: int
    actor: Any
    deliver: Callable[..., None]
    version_told: int = -1
    batches: int = 0  # Since the last query.
    unconfirmed: set[RunId] = field(factory=set)
    query: _Query | None = None


def _stored(message: Message) -> Message:
    pickled, *beside = message.payload.parts
    if not beside:
        return message
    return Message(message.run_id, Payload([pickled, *Payload(beside).stored().parts]))
