"""The runs in flight, and the limit on their number."""

from collections.abc import Sequence
from contextvars import ContextVar
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import trio

from devices.device_set import DeviceSet
from devices.errors import Code, Error, invalid
from devices.timeslice import Timeslice
from scheduler.background import closed_runtime
from scheduler.compiler.program import Program
from scheduler.runtime import forks
from scheduler.runtime.backends import run_class_for
from scheduler.runtime.isolation import Call, Isolation
from scheduler.runtime.run import Run, enclosing_runs
from scheduler.runtime.slots import Slots
from scheduler.runtime.speculation import Speculator
from scheduler.runtime.statistics import RunStatistics, describe
from scheduler.runtime.streams import connection_for
from scheduler.runtime.tickets import COLD_CALLS, HEADROOM, Forecast, Ticket, forecast_for
from scheduler.runtime.watching import make_watcher

if TYPE_CHECKING:
    from scheduler.runtime.memory import MemoryLimit

RUNS_OF_A_KIND = 8  # For each thread that can work on them.
SHORT_CALL_SLICES = 8  # Beside a call that is longer, beginning a run costs nothing.

# The server sets this, since its client could try another replica in the time that is left.
refuses_late_calls = ContextVar("refuses_late_calls", default=False)


class Runs:
    """Admits each call: it gets one of `limit` slots, and its turn if it uses variables.

    A call that gets either too late for its deadline lets those behind it go first, once.
    """

    def __init__(self, devices: DeviceSet, timeslice: Timeslice, limit: int) -> None:
        if not isinstance(limit, int) or limit < 1:
            raise invalid(f"max_runs must be a whole number of at least 1, not {limit!r}.")
        self._run_class = run_class_for(devices)
        self._timeslice = timeslice
        self.limit = limit
        self._slots = Slots(limit)
        self._slots_by_kind = WeakKeyDictionary[Forecast, Slots]()
        self._tickets_waiting: set[Ticket] = set()
        # Steps that wait for a turn take at most half of the slots, and leave the rest to readers.
        self._line = trio.Semaphore(max(limit // 2, 1))
        self._in_flight: dict[Run, float] = {}  # With the time at which each started.
        self._now = trio.lowlevel.current_clock().current_time
        self.isolation = Isolation()
        self._speculator = Speculator(devices, timeslice, self.isolation)
        self.memory: MemoryLimit | None = None
        self.is_closed = False
        self._fork = forks.current

    def __len__(self) -> int:
        return len(self._in_flight)

    def __contains__(self, run: Run) -> bool:
        return run in self._in_flight

    @property
    def callers_waiting(self) -> int:
        in_line = sum(len(slots.waiting) for slots in list(self._slots_by_kind.values()))
        in_line += self._line.statistics().tasks_waiting + self._speculator.callers_waiting
        return len(self._slots.waiting) + in_line

    def statistics(self) -> tuple[RunStatistics, ...]:
        runs, now = self._in_flight.copy(), self._now()
        return tuple(describe(run, now - start) for run, start in runs.items())

    def speculate(self, program: Program, args: Sequence[Any]) -> Sequence[Any] | None:
        """The results of a call that is quick enough to need no run of its own, or else None."""
        if not self._slots.free or make_watcher.get():
            return None
        return self._speculator.run(program, args, self.memory)

    @trio.lowlevel.enable_ki_protection
    async def execute(self, program: Program, args: Sequence[Any]) -> Sequence[Any]:
        """Wait for a slot, and for a turn at the variables, and then run the program."""
        self.require_open()
        await trio.lowlevel.checkpoint_if_cancelled()
        if program.last_call.was_quick:
            speculator, timeslice = self._speculator, self._timeslice
            is_behind = speculator.callers_waiting or timeslice.fresh.left <= 0
            if waits := is_behind and speculator.is_expected_quick(program, args):
                await speculator.wait_for_a_pass()
                self.require_open()
            if timeslice.admits_caller():
                start = timeslice.clock()
                if (answer := self.speculate(program, args)) is not None:
                    timeslice.fresh.charge(timeslice.clock() - start)
                    if not waits:
                        await trio.lowlevel.cancel_shielded_checkpoint()
                    return answer
        watcher = watch(program) if (watch := make_watcher.get()) else None
        is_in_line, is_kept, ticket, run, call, account = False, False, None, None, None, None
        held: list[Slots] = []
        stream = connection_for(program) if program.stream_nodes else None
        try:
            # An op that calls the runtime uses its own run's slot, or the two could wait for ever.
            # A stream takes none, since its caller may need one before it reads on.
            if not stream and self._in_flight.keys().isdisjoint(enclosing_runs.get()):
                if refuses_late_calls.get() and self._in_flight:
                    self._refuse_if_late(program, args)
                if program.access and program.access.writes and self.isolation.has_steps:
                    ticket = self._waiting_ticket(program, args)
                    await self._join_line()
                    is_in_line = True
                    self.require_open()
                for slots in self._slots_for(program, args):
                    if slots.take_at_once():
                        held.append(slots)
                        continue
                    if watcher:
                        watcher.waits_for_slot()
                    ticket = ticket or self._waiting_ticket(program, args)
                    await slots.wait(ticket)
                    held.append(slots)
                    await trio.lowlevel.checkpoint_if_cancelled()
                    self.require_open()
            if program.access:
                call = Call(self.isolation, program.access)
                if not self.isolation.begin_at_once(call):
                    await self.isolation.begin(call)
                    if ticket and call.is_step and ticket.steps_back(self.isolation):
                        await call.end_step()
                        await call.begin_step()
                    self.require_open()
            if is_in_line:
                is_in_line = False
                self._line.release()
            run = self._run_class(program, self._timeslice, watcher)
            self._in_flight[run] = self._now()
            if self.memory and program.is_metered:
                account = self.memory.open_account(run.context)
            if ticket:
                self._tickets_waiting.remove(ticket)
                run.take_ticket(ticket)
            if stream:
                run.stream = stream
            if watcher:
                watcher.started(run)
            results: Sequence[Any] = await (
                program.join_cluster(run) if program.join_cluster else run
            ).execute(args)
            is_kept = True
            self._speculator.learn(run, args)
            return call.with_references_read(results) if call else results
        except Exception as failure:  # As in Python, the writes made before it stand.
            is_kept = not (isinstance(failure, Error) and failure.code is Code.CANCELLED)
            is_kept &= not (call and call.access.is_atomic)
            if account and (refusal := account.explain(failure)):
                is_kept = False  # Its caller may well try again.
                raise refusal from None
            raise
        finally:
            if account:
                account.close()
            if ticket and not run:
                self._tickets_waiting.remove(ticket)
                ticket.cancel()
            if is_in_line:
                self._line.release()
            if call:
                self.isolation.end(call, is_kept=is_kept)
            if run:
                del self._in_flight[run]
                program.last_call.records = run.fallbacks
            for slots in held:
                slots.give_back()
            if watcher:
                watcher.ended()

    def _slots_for(self, program: Program, args: Sequence[Any]) -> tuple[Slots, ...]:
        """In a burst, a short call that only computes also needs one of a few slots for its kind.

        It costs far less to wait for that than to begin a run, which may never get a turn.
        """
        if len(self._in_flight) < RUNS_OF_A_KIND or not program.is_repeatable:
            return (self._slots,)
        if program.may_be_endless or program.join_cluster:
            return (self._slots,)
        forecast = forecast_for(program, args)
        if (slots := self._slots_by_kind.get(forecast)) is None:
            slots = self._slots_by_kind[forecast] = Slots(RUNS_OF_A_KIND * program.threads)
        is_short = forecast.seconds < SHORT_CALL_SLICES * self._timeslice.length
        return (slots, self._slots) if is_short or slots.waiting else (self._slots,)

    def _waiting_ticket(self, program: Program, args: Sequence[Any]) -> Ticket:
        self._tickets_waiting.add(ticket := Ticket(program, args, self._timeslice.length))
        return ticket

    def _refuse_if_late(self, program: Program, args: Sequence[Any]) -> None:
        """Refuse a call if those of its kind that are ahead of it will outlast its deadline."""
        forecast, threads = forecast_for(program, args), min(program.threads, self.limit)
        if forecast.calls < COLD_CALLS:
            return
        patience = (trio.current_effective_deadline() - self._now()) / HEADROOM - forecast.seconds
        if (len(self) + len(self._tickets_waiting)) * forecast.seconds <= patience * threads:
            return  # It would be in time even if all were of its kind, which is quicker to see.
        queued = filter(None, (run.ticket_in_line for run in self._in_flight))
        rivals = (t for t in chain(queued, self._tickets_waiting) if t.forecast is forecast)
        if sum(ticket.seconds_left for ticket in rivals) > max(patience * threads, 0):
            raise Error(Code.UNAVAILABLE, "The model's queue is too long for this deadline.")

    async def _join_line(self) -> None:
        try:
            self._line.acquire_nowait()  # A checkpoint would let a later call go ahead.
        except trio.WouldBlock:
            await self._line.acquire()

    def require_open(self) -> None:
        if self.is_closed:
            raise closed_runtime()
        if self._fork is not forks.current:
            raise forks.inherited_runtime()

    def close(self) -> None:
        self.is_closed = True
        self.isolation.remote = None  # The workers' state goes with them.
        for run in self._in_flight:
            run.abort(Error(Code.CANCELLED, "The runtime was closed during the call."))
