"""A run whose strands several threads drive.

It is the same driver, with the run's lock held for every step but a strand's own. Nothing is handed
to another device: a Send puts its receiver straight in that device's queue, which starts its
thread. Whatever touches trio is passed to the loop.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import RLock, get_ident
from typing import Any

import trio

from devices.device import Device
from devices.timeslice import Timeslice
from rendezvous import NOTHING_YET, Key, Rendezvous
from scheduler.compiler.program import Program
from scheduler.ops.protocol import Await, Steps
from scheduler.runtime.depth_first import stays_with_driver
from scheduler.runtime.failures import explain
from scheduler.runtime.run import Run
from scheduler.runtime.strand import Strand
from scheduler.runtime.watching import Watcher


class ThreadedRun(Run):
    # Each thread has a slice of its own, so strands leave every decision to their driver.
    slice_end = -math.inf
    _is_over = False
    _tell_caller: Callable[[], None] | None = None  # How it ended, until the loop acts on that.
    _kernels_ended: trio.Event | None = None

    def __init__(self, program: Program, timeslice: Timeslice, watcher: Watcher | None = None):
        super().__init__(program, timeslice, watcher)
        self.hands_off = False
        self._callers_channel = Rendezvous()  # Which only the loop touches.
        self.send, self._take = self._send_locked, self._take_locked
        self._lock = RLock()
        self._token, self._loop = trio.lowlevel.current_trio_token(), get_ident()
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
                self._tell_caller = None
                self._kernels_ended = trio.Event() if self._driven else None
            if self._kernels_ended is not None:  # They can't be stopped, and have the arguments.
                with trio.CancelScope(shield=True):
                    await self._kernels_ended.wait()
            self.rendezvous.clear()
            self.send, self._take = _ignore, _ignore  # They would tie the run into a cycle.

    def activate(self, edges: int) -> int:
        with self._lock:
            return super().activate(edges)

    def spawn(self, device: Device, steps: Steps, depth: int | None = None) -> None:
        with self._lock:
            if not self._is_over:
                super().spawn(device, steps, depth)

    def pace(self, key: Key, value: Any) -> Await | None:
        with self._lock:
            return super().pace(key, value)

    def abort(self, failure: BaseException) -> None:
        self._end(partial(super().abort, failure))

    def enqueue(self, strand: Strand) -> None:
        with self._lock:
            if self._timeslice.hand_off and stays_with_driver(strand, self.current):
                self._kept.setdefault(get_ident(), []).append(strand)
            else:
                super().enqueue(strand)

    def drive(self, strand: Strand) -> float:
        start, thread = self.clock(), get_ident()
        with self._lock:
            if self._is_over:
                return 0.0
            self._driven[thread] = strand
        try:
            # A copy, as a Context can be entered by only one thread.
            context, advance = self._context.copy(), self._watch if self._watcher else self._advance
            context.run(advance, strand, start)
            while self._kept and (newest := self._take_kept(thread, start)):
                strand = newest
                context.run(advance, strand, start)
        except BaseException as failure:
            if not self._is_over:
                self.abort(explain(failure, strand.steps, strand.device))
        elapsed = self.clock() - start
        with self._lock:
            self._used += elapsed
            self._active -= 1
            for kept in self._kept.pop(thread, ()):
                super().enqueue(kept)
            if not self._is_over:
                self._leave_off()
            del self._driven[thread]
            if is_over := self._is_over:
                self.strands.discard(strand)
                strand.drop()
        if is_over:
            self._on_the_loop(self._report)
        return elapsed

    def _take_kept(self, thread: int, start: float) -> Strand | None:
        with self._lock:
            kept = self._kept.get(thread)
            if not kept or self._is_over or self.clock() > start + self._timeslice.length:
                return None
            self._driven[thread] = kept.pop()
            return self._driven[thread]

    def _send_locked(self, key: Key, value: Any) -> None:
        with self._lock:
            if not self._is_over:
                self._table.send(key, value)

    def _take_locked(self, key: Key, strand: Strand) -> Any:
        with self._lock:
            return NOTHING_YET if self._is_over else self._table.take(key, strand)

    def _serve(self, strand: Strand, request: Await | Steps) -> Any:
        with self._lock:
            return NOTHING_YET if self._is_over else super()._serve(strand, request)

    def _pop(self, strand: Strand, returned: Any) -> Any:
        with self._lock:
            return NOTHING_YET if self._is_over else super()._pop(strand, returned)

    def _start(self, strand: Strand) -> None:
        if strand.device.takes_turns and self._timeslice.admits_caller():
            with self._lock:
                self._active += 1
            self._timeslice.fresh.charge(self.drive(strand))
        else:
            self.enqueue(strand)

    def _resume(self, strand: Strand, value: Any) -> None:
        with self._lock:  # It stays active throughout, or another thread could find none that is.
            if not self._is_over:
                self._used, strand.value = 0.0, value
                self._submit(strand)

    def _submit(self, strand: Strand) -> None:
        if strand.device.takes_turns and get_ident() != self._loop:
            self._on_the_loop(self._submit, strand)
        elif not self._is_over:
            super()._submit(strand)

    def _start_awaiting(self, strand: Strand, request: Await) -> None:
        if get_ident() != self._loop:
            self._on_the_loop(self._start_awaiting, strand, request)
        elif not self._is_over:
            super()._start_awaiting(strand, request)

    def _finish(self, results: Sequence[Any]) -> None:
        self._end(partial(super()._finish, results))

    def _end(self, tell_caller: Callable[[], None]) -> None:
        with self._lock:
            if self._is_over:
                return
            self._is_over, self._tell_caller = True, tell_caller
        if self.current is None:  # A driver reports as it leaves.
            self._on_the_loop(self._report)

    def _report(self) -> None:
        with self._lock:
            tell_caller, self._tell_caller = self._tell_caller, None
            if tell_caller and not self._is_cancelled:
                tell_caller()
            if self._kernels_ended is not None and not self._driven:
                self._kernels_ended.set()

    def _drop_strands(self) -> None:
        """Only on the loop. Those that are being driven are dropped by their drivers."""
        with self._lock:
            self._is_over = True
            self.strands.difference_update(self._driven.values())
            super()._drop_strands()

    def _on_the_loop(self, work: Callable[..., None], *args: Any) -> None:
        if get_ident() == self._loop:
            work(*args)
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(work, *args)


def _ignore(key: Key, value: Any) -> None:
    pass
