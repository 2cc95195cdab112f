"""Speculative runs: quick calls that start and end in their caller's thread, with no nursery.

A task, a nursery or a hop between threads costs more than a small function does. So a function that
has no effects, and whose calls of this size have been quick, is first simply run. If it takes a
whole slice, has to wait, or fails, that run is dropped, which nothing can observe, and the call
starts again as an ordinary run.

Whoever speculates keeps the event loop from running meanwhile, so no step can begin. Once quick
calls have had their share of a pass of the loop, the rest wait in line for a later one. That costs
far less than to start a run, so a burst spends its time on answers.
"""

from collections.abc import Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any

import numpy as np
import trio

from devices.device_set import DeviceSet
from devices.shapes import max_tensor_bytes
from devices.timeslice import Timeslice
from scheduler.compiler.program import Program
from scheduler.runtime.isolation import Isolation
from scheduler.runtime.run import Run
from scheduler.runtime.tickets import forecast_for

if TYPE_CHECKING:
    from scheduler.runtime.memory import MemoryLimit

QUICK = 0.5  # Of a slice. It leaves a run room to be slower than the call before it.
CALLS_AFTER_A_MISS = 4  # This many quick runs must follow a dropped one, before the next.
# A size that comes from data is in no forecast, and a kernel can't be stopped once it has begun.
MAX_TENSOR_BYTES, MAX_HELD_BYTES = 4 << 20, 16 << 20
UNCOUNTED_BYTES = 1 << 20
AWAKE_IN_LINE = 16  # This many at the front of the line try for each pass, and the others sleep.


class Speculator:
    """Decides which of a runtime's calls run speculatively, and learns that from the others."""

    def __init__(self, devices: DeviceSet, timeslice: Timeslice, isolation: Isolation) -> None:
        self._timeslice, self._isolation = timeslice, isolation
        self._are_allowed = timeslice.hand_off and all(d.can_be_borrowed for d in devices)
        self._threaded = [device for device in devices if not device.takes_turns]
        self._front = trio.Semaphore(AWAKE_IN_LINE)
        self.callers_waiting = 0
        # It has none of a caller's variables: an op's call must not see the past that its run sees.
        self._context = Context()
        self._context.run(np.seterr, all="ignore")
        self._context.run(_confine, MAX_TENSOR_BYTES)

    def is_expected_quick(self, program: Program, args: Sequence[Any]) -> bool:
        if not program.last_call.was_quick or (program.access and self._isolation.has_steps):
            return False
        for device in self._threaded:
            if not device.is_idle:
                return False
        return not forecast_for(program, args).runs_before_speculating

    async def wait_for_a_pass(self) -> None:
        """Wait behind earlier calls, until a pass has time to spare or other work has queued."""
        lane = self._timeslice.fresh
        self.callers_waiting += 1
        try:
            async with self._front:
                while lane.left <= 0 and not lane.line:
                    await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            self.callers_waiting -= 1

    def run(
        self, program: Program, args: Sequence[Any], memory: "MemoryLimit | None"
    ) -> Sequence[Any] | None:
        """The results of a call, or None if it needs an ordinary run."""
        if not self.is_expected_quick(program, args):
            return None
        timeslice, limit = self._timeslice, min(max_tensor_bytes.get(), MAX_TENSOR_BYTES)
        if shortcut := program.shortcut:
            # No account counts its bytes, so it may take only what any run is granted.
            room = min(limit, memory.run_bytes, UNCOUNTED_BYTES) if memory else limit
            end = timeslice.clock() + timeslice.length
            if (results := shortcut.call(args, room, timeslice.clock, end)) is not None:
                program.last_call.records = ()
                return results
            if timeslice.clock() > end:
                forecast_for(program, args).runs_before_speculating = CALLS_AFTER_A_MISS
                return None
        run = Run(program, timeslice, context=self._context.copy())
        account = memory and memory.open_account(run.context, MAX_HELD_BYTES)
        try:
            if account or limit < MAX_TENSOR_BYTES:
                run.context.run(_confine, limit)
            results = run.speculate(args)
        finally:
            if account:
                account.close()
        if results is None:
            forecast_for(program, args).runs_before_speculating = CALLS_AFTER_A_MISS
        else:
            program.last_call.records = run.fallbacks
        return results

    def learn(self, run: Run, args: Sequence[Any]) -> None:
        """Note how long an ordinary run took to answer."""
        program = run.program
        if self._are_allowed and program.is_repeatable and not program.join_cluster:
            is_quick = not run.has_waited and run.used < QUICK * self._timeslice.length
            program.last_call.was_quick = is_quick
            if is_quick and (forecast := forecast_for(program, args)).runs_before_speculating:
                forecast.runs_before_speculating -= 1


def _confine(limit: int) -> None:
    max_tensor_bytes.set(min(max_tensor_bytes.get(), limit))
