"""The backend of CPUs that have threads: kernels that lock, and a run that several threads drive.

The run has the usual driver, with a lock held for every step but a strand's own. Nothing is handed
to another device: a Send puts its receiver straight in that device's queue, which starts its
thread. Whatever touches trio is passed to the loop.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from threading import RLock, get_ident
from typing import Any

import trio
from attrs import evolve

from devices.device import Device
from devices.dtypes import RESOURCE, Resource
from devices.kernels import Op
from devices.locks import with_locks
from devices.timeslice import Timeslice
from rendezvous import NOTHING_YET, Key, Rendezvous
from rendezvous.signals import TrioLoop
from scheduler.backends.depth_first import stays_with_driver
from scheduler.compiler.backend import WRITTEN_OUT, Backend, flat
from scheduler.compiler.program import Program
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Await, Steps, Suspend
from scheduler.passes.colocate import is_reference
from scheduler.runtime.failures import explain
from scheduler.runtime.run import Run
from scheduler.runtime.run_state import RUNNING
from scheduler.runtime.strand import Strand
from scheduler.runtime.watching import Watcher


class ThreadedRun(Run):
    # Each thread has a slice of its own, so strands leave every decision to their driver.
    slice_end = -math.inf
    _kernels_ended: trio.Event | None = None
    _passed: tuple[Device, Device] | None = None  # From one device to another that has a backlog.

    def __init__(self, program: Program, timeslice: Timeslice, watcher: Watcher | None = None):
        super().__init__(program, timeslice, watcher)
        self.may_hand_off = False
        self._callers_channel = Rendezvous()  # Only the loop touches this one.
        self.send, self._take = self._send_locked, self._take_locked
        self._lock = RLock()
        self._loop = TrioLoop()
        self._driven: dict[int, Strand] = {}  # By thread.
        self._kept: dict[int, list[Strand]] = {}  # What each is to drive next.

    @property
    def current(self) -> Strand | None:
        return self._driven.get(get_ident())

    def is_driving(self, strand: Strand) -> bool:
        return strand in list(self._driven.values())

    @trio.lowlevel.enable_ki_protection
    async def execute(self, args: Sequence[Any]) -> Sequence[Any]:
        try:
            return await super().execute(args)
        finally:
            with self._lock:
                self._kernels_ended = trio.Event() if self._driven else None
            # Kernels can't be stopped, and they hold the arguments.
            if self._kernels_ended is not None:
                with trio.CancelScope(shield=True):
                    await self._kernels_ended.wait()
            self.rendezvous.clear()
            self.send, self._take = _ignore, _ignore  # Bound methods would form a cycle.

    def activate(self, edges: int) -> int:
        with self._lock:
            return super().activate(edges)

    def spawn(self, device: Device, steps: Steps, depth: int | None = None) -> None:
        with self._lock:
            if self.state is RUNNING:
                super().spawn(device, steps, depth)

    def pace(self, key: Key, value: Any) -> Await | None:
        with self._lock:
            return super().pace(key, value)

    def enqueue(self, strand: Strand) -> None:
        with self._lock:
            if self.timeslice.hand_off and stays_with_driver(strand, self.current):
                self._kept.setdefault(get_ident(), []).append(strand)
            else:
                super().enqueue(strand)

    def gives_way(self, strand: Strand) -> bool:
        with self._lock:
            return super().gives_way(strand)

    def drive(self, strand: Strand) -> float:
        start, thread = self.clock(), get_ident()
        with self._lock:
            if self.state is not RUNNING:
                return 0.0
            self._driven[thread] = strand
        try:
            # A copy, as a Context can be entered by only one thread.
            context, advance = self.context.copy(), self._watch if self._watcher else self._advance
            context.run(advance, strand, start)
            while self._kept and (newest := self._take_kept(thread, start)):
                strand = newest
                context.run(advance, strand, start)
        except BaseException as failure:
            if self.state is RUNNING:
                self.abort(explain(failure, strand.steps, strand.device))
        elapsed = self.clock() - start
        with self._lock:
            self.used += elapsed
            self._charge(elapsed)
            self._active -= 1
            for kept in self._kept.pop(thread, ()):
                super().enqueue(kept)
            if self.state is RUNNING:
                self._leave_off()
            del self._driven[thread]
            passed, self._passed = self._passed, None
            if is_over := self.state is not RUNNING:
                self.strands.discard(strand)
                strand.drop()
        if is_over:
            self._loop.call(self._report)
        elif passed and passed[0] is strand.device:
            # Beginning more calls would only take a core from the device that finishes them.
            strand.device.hold_back(self.ticket, passed[1], self.ticket.seconds_left)
        return elapsed

    def _take_kept(self, thread: int, start: float) -> Strand | None:
        with self._lock:
            kept = self._kept.get(thread)
            if (
                not kept
                or self.state is not RUNNING
                or self.clock() > start + self.timeslice.length
            ):
                return None
            self._driven[thread] = kept.pop()
            return self._driven[thread]

    def _send_locked(self, key: Key, value: Any) -> None:
        with self._lock:
            if self.state is RUNNING:
                self._table.send(key, value)

    def _take_locked(self, key: Key, strand: Strand) -> Any:
        with self._lock:
            return NOTHING_YET if self.state is not RUNNING else self._table.take(key, strand)

    def _serve(self, strand: Strand, request: Await | Suspend | Steps) -> Any:
        with self._lock:
            return NOTHING_YET if self.state is not RUNNING else super()._serve(strand, request)

    def _pop(self, strand: Strand, returned: Any) -> Any:
        with self._lock:
            return NOTHING_YET if self.state is not RUNNING else super()._pop(strand, returned)

    def _start(self, strand: Strand) -> None:
        if strand.device.takes_turns and self._may_skip_the_queue():
            with self._lock:
                self._active += 1
            self.timeslice.fresh.charge(self.drive(strand))
        else:
            self.enqueue(strand)

    def _resume(self, strand: Strand, value: Any) -> None:
        with self._lock:  # It stays active throughout, or another thread could find none that is.
            if self.state is RUNNING:
                self._awaiting -= 1
                self._wake()
                strand.value = value
                self._submit(strand)

    def _submit(self, strand: Strand) -> None:
        if strand.device.takes_turns and not self._loop.is_here:
            self._loop.call(self._submit, strand)
        elif self.state is RUNNING:
            sender = (self.current or strand).device
            if sender is not strand.device and strand.device.queue.has_backlog_before(self.ticket):
                self._passed = sender, strand.device
            super()._submit(strand)

    def _start_awaiting(self, strand: Strand, request: Await) -> None:
        if not self._loop.is_here:
            self._loop.call(self._start_awaiting, strand, request)
        elif self.state is RUNNING:
            super()._start_awaiting(strand, request)

    def _end(self, tell_caller: Callable[[], None]) -> None:
        with self._lock:
            is_first = self._decide(tell_caller)
        if is_first and self.current is None:  # A driver reports as it leaves.
            self._loop.call(self._report)

    def _report(self) -> None:
        with self._lock:
            super()._report()
            if self._kernels_ended is not None and not self._driven:
                self._kernels_ended.set()

    def _cancel(self) -> None:
        with self._lock:
            super()._cancel()

    def _drop_strands(self) -> None:
        """Drop the idle strands, from the loop. Each driver drops the one that it has."""
        with self._lock:
            self.strands.difference_update(self._driven.values())
            super()._drop_strands()


def _ignore(key: Key, value: Any) -> None:
    pass


class ThreadedBackend(Backend):
    run_class = ThreadedRun

    def wrap(self, node: Node, sources: Mapping[str, Node]) -> Node:
        """Have a kernel on any device hold the locks of its resources, or of its random stream."""
        op = node.schema
        if op.waits or not op.stateful or op in WRITTEN_OUT:
            return node
        uses_resources = any(
            sources[value.node].dtypes[value.slot] == RESOURCE
            or is_reference(sources[value.node], value.slot)
            for value in node.inputs
        )
        has_stream = op.takes_context and "seed" in node.attrs
        return evolve(node, schema=_locking(op)) if uses_resources or has_stream else node


@cache
def _locking(op: Op) -> Op:
    def run(*inputs: Any, **attrs: Any) -> Any:
        owners = [value for value in flat(inputs) if isinstance(value, Resource)]
        return with_locks(owners or (op,), op.run, *inputs, **attrs)

    return evolve(op, run=run)
