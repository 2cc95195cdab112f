"""Turn what one run reports into events."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from threading import RLock, get_ident
from typing import Any, NamedTuple, TypeVar

import trio

from devices.errors import Code, Error
from devices.names import DeviceSpec
from devices.sizes import size_in_bytes
from rendezvous import Key, ends_of
from scheduler.compiler.program import Program
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import RECVS
from scheduler.ops.regions import REGION
from scheduler.ops.streams import is_client_terminated, is_stream_op
from scheduler.ops.transfers import RECV_EDGE
from scheduler.runtime.failures import waiting_node
from scheduler.runtime.run import Run
from scheduler.runtime.strand import Strand
from scheduler.timeline.events import Call, Kernel, Outcome, Reason, Transfer, Wait
from scheduler.timeline.follower import Follower, Label
from scheduler.timeline.log import Event, Log

T = TypeVar("T")


class Clock(NamedTuple):
    read: Callable[[], float]  # From any thread.
    origin: float


class _Sent(NamedTuple):
    time: float
    device: str | None  # None if it came from another process.
    size: int


class _Receipt:
    """A strand's request for a value, until it goes on with that."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sent: _Sent | None = None
        self.arrival: float | None = None


class CallWatcher:
    """A `Watcher` to its run, and a `Listener` to the followers of that run's slices."""

    _run: Run  # From when it has a slot until it ends.

    def __init__(
        self,
        program: Program,
        number: int,
        clock: Clock,
        log: Log,
        lock: RLock,
        forget: Callable[["CallWatcher"], None],
    ) -> None:
        self._function, self._device = program.name, _short(program.device.name)
        self._is_simulated = program.device.has_virtual_time
        self._number, self._clock = number, clock
        self._log, self._lock, self._forget = log, lock, forget
        self._read = clock.read
        self._start = self._now()
        self._handled = sys.exception()  # By the caller, already.
        # What is under way. Its end is a placeholder.
        self._waits: dict[Strand | None, Wait] = {}  # None stands for the caller.
        self._kernels: dict[int, tuple[str, Label, bool, float]] = {}  # By thread.
        # The rendezvous is mirrored here, since it does not say which Send a value came from.
        self._unasked: dict[Key, deque[_Sent]] = defaultdict(deque)
        self._unanswered: dict[Key, deque[_Receipt]] = defaultdict(deque)
        self._receipts: dict[Strand, _Receipt] = {}

    def unfinished(self, outcome: Outcome = "unfinished") -> Iterator[Event]:
        """What is under way, as if it ended now."""
        now = self._clock.read() - self._clock.origin
        for device, label, _, start in self._kernels.values():
            yield Kernel(start, max(start, now), self._number, device, *label)
        yield from (wait._replace(end=now) for wait in self._waits.values() if wait.start < now)
        yield Call(self._start, now, self._number, self._function, outcome)

    # The run reports these.

    def waits_for_slot(self) -> None:
        self._wait(None, "slot", self._start)

    def started(self, run: Run) -> None:
        self._run, self._read = run, run.now
        self._stop_waiting(None, self._now())

    def queued(self, strand: Strand) -> None:
        with self._lock:
            time, wait = self._now(), self._waits.get(strand)
            if (receipt := self._receipts.get(strand)) and receipt.arrival is not None:
                time = max(time, receipt.arrival)
            if not wait or wait.reason != "queue":
                time = max(time, wait.start) if wait else time
                self._stop_waiting(strand, time)
                self._wait(strand, "queue", time)

    def drive(self, advance: Callable[[], None]) -> None:
        self.goes_on()
        Follower(self).follow(advance)

    def sent(self, key: Key, value: Any) -> None:
        sender = self._run.current
        device = _short(sender.device.name) if sender else None
        sent = _Sent(self._now(), device, size_in_bytes(value))
        with self._lock:
            if receipt := _take(self._unanswered, key):
                receipt.sent = sent
            else:
                self._unasked[key].append(sent)

    def asked(self, key: Key, strand: Strand) -> None:
        node = waiting_node(strand.steps)
        with self._lock:
            receipt = self._receipts[strand] = _Receipt(_received_by(node))
            receipt.sent = _take(self._unasked, key)
            if not receipt.sent:
                self._unanswered[key].append(receipt)
            # A wait for another strand of the same device only repeats what that one is doing.
            if (self._is_simulated or not receipt.sent) and not _is_within_a_device(node):
                self._wait(strand, "recv", self._now(), receipt.name)

    def arrives(self, strand: Strand, time: float) -> None:
        self._receipts[strand].arrival = time - self._clock.origin

    def ended(self) -> None:
        failure = sys.exception()
        with self._lock:
            for event in self.unfinished(_outcome(None if failure is self._handled else failure)):
                self._log.add(event)
            self._forget(self)
        vars(self).clear()  # It and the run refer to each other, and a cycle would keep tensors.

    # Followers report these.

    def goes_on(self) -> None:
        strand = self._current
        if strand in self._waits or strand in self._receipts:
            with self._lock:
                self._stop_waiting(strand, self._now())
                if receipt := self._receipts.pop(strand, None):
                    self._deliver(receipt, _short(strand.device.name))

    def awaits(self, node: Node | None) -> None:
        if node and (node.schema is REGION or node.op == "RemoteCall"):
            self.compiles()
        elif node and (is_stream_op(node) or is_client_terminated(node)):
            self._wait(self._current, "caller", self._now(), node.name)
        else:
            self._wait(self._current, "async op", self._now(), node.name if node else "")

    def compiles(self) -> None:
        self._wait(self._current, "compiler", self._now())

    def enters(self, kernel: Label, *, again: bool) -> None:
        # Strands that are to be handed off to are in no queue, but wait for this all the same.
        for strand in reversed(self._run.ready):
            if (wait := self._waits.get(strand)) and wait.reason == "queue":
                break
            self.queued(strand)
        device, thread = _short(self._current.device.name), get_ident()
        with self._lock:
            self._kernels[thread] = (device, kernel, again, self._now())

    def leaves(self) -> None:
        end = self._now()
        with self._lock:
            device, label, again, start = self._kernels.pop(get_ident())
            self._log.add(Kernel(start, end, self._number, device, *label), times=1 - again)

    @property
    def _current(self) -> Strand:
        strand = self._run.current
        assert strand is not None
        return strand

    def _now(self) -> float:
        return self._read() - self._clock.origin

    def _wait(self, strand: Strand | None, reason: Reason, start: float, node: str = "") -> None:
        """Record how the call ended. Only the first report counts."""
        device = _short(strand.device.name) if strand else self._device
        with self._lock:
            self._waits.setdefault(strand, Wait(start, start, self._number, device, reason, node))

    def _stop_waiting(self, strand: Strand | None, time: float) -> None:
        with self._lock:
            if (wait := self._waits.pop(strand, None)) and wait.start < time:
                self._log.add(Wait(wait.start, time, *wait[2:]))

    def _deliver(self, receipt: _Receipt, target: str) -> None:
        if (sent := receipt.sent) and sent.device and sent.device != target:
            end = sent.time if receipt.arrival is None else receipt.arrival
            self._log.add(
                Transfer(sent.time, end, self._number, sent.device, target, receipt.name, sent.size)
            )


@lru_cache(maxsize=1024)
def _short(device: DeviceSpec) -> str:
    return device.short_name


def _take(queues: dict[Key, deque[T]], key: Key) -> T | None:
    if key not in queues:
        return None
    first = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return first


def _received_by(node: Node | None) -> str:
    if node is None:
        return ""
    if node.schema is RECV_EDGE:  # It has its producer's name, and a number to tell them apart.
        return node.name.rpartition("_")[0].removesuffix("_region")
    return str(node.attrs["tensor_name"]) if node.schema.name in RECVS else node.name


def _is_within_a_device(node: Node | None) -> bool:
    if node is None or node.schema is not RECV_EDGE:
        return False
    source, target = ends_of(node.attrs["route"])
    return source == target


def _outcome(failure: BaseException | None) -> Outcome:
    if failure is None:
        return "returned"
    is_closed = isinstance(failure, Error) and failure.code is Code.CANCELLED
    is_stopped = is_closed or isinstance(failure, trio.Cancelled | KeyboardInterrupt)
    return "cancelled" if is_stopped else "failed"
