"""One call in progress: its nursery, its rendezvous, and the driver of its strands."""

import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import numpy as np
import trio

from devices.device import Device
from devices.errors import Code, Error
from devices.timeslice import Timeslice
from rendezvous import NOTHING_YET, Key, Rendezvous, Table, Waiter
from scheduler.compiler.program import Program
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Await, Steps, Suspend
from scheduler.runtime.failures import explain, never_finishes, sole_exception, waiting_node
from scheduler.runtime.isolation import poll
from scheduler.runtime.pacing import Pacer
from scheduler.runtime.run_state import CANCELLED, ENDED, ENDING, RUNNING
from scheduler.runtime.strand import Strand
from scheduler.runtime.tickets import Ticket
from scheduler.runtime.watching import WatchedTable, Watcher

MAX_CALL_DEPTH = 20_000
MAX_STRANDS = 250_000

_RESULTS: Key = -1
_WAITS = (Await, Suspend)

# In an async op's task, the runs that are waiting for it.
enclosing_runs = contextvars.ContextVar[tuple["Run", ...]]("enclosing_runs", default=())


def _quiet_numpy() -> list[tuple[contextvars.ContextVar[Any], Any]]:
    """Find the context variables that `np.seterr` sets, which are ten times as quick to set."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    return list(context.items())


_QUIET_NUMPY = _quiet_numpy()


def _for_kernels() -> contextvars.Context:
    context = contextvars.copy_context()  # A copy, so that kernels can't change the caller's.
    for variable, value in _QUIET_NUMPY:
        context.run(variable.set, value)
    return context


def never_swap(sent: Key, wanted: Key, waiter: Waiter) -> None:
    """Refuse the direct swap of two strands, for a run in which none may be handed off to."""


class ClusterPart(Protocol):
    """What holds a run that has strands in other processes too."""

    def stalled(self) -> None:
        """Hear that no strand here can go on until a message comes."""

    def poll(self, is_waiting: bool) -> Steps: ...


class Run:
    """One call in progress. It drives strands on the loop; two backends add threads and costs."""

    # The first values, most of which a short run never changes.
    state = RUNNING
    part: ClusterPart | None = None
    stream: Any = None  # Its connection to its caller, if it sends or receives.
    slice_end = 0.0
    has_answered = False  # In this slice, it gave its stream a value or waited for one.
    used = 0.0  # Since it last waited for anything outside.
    has_waited = False
    _is_speculative = False
    _ticket: Ticket | None = None  # A call that ends within its first slice needs none.
    _keys_given = 0
    _active = 0  # Strands that are queued or awaiting; without any, nothing can wake one.
    _awaiting = 0
    _current: Strand | None = None
    _main: Strand | None = None
    _results: Sequence[Any] | None = None
    _pacer: Pacer | None = None
    _tell_caller: Callable[[], None] | None = None  # While it is ENDING.
    _caller_is_waiting = _is_driven = False

    def __init__(
        self,
        program: Program,
        timeslice: Timeslice,
        watcher: Watcher | None = None,
        context: contextvars.Context | None = None,
    ):
        self.program = program
        self.timeslice = timeslice
        self._watcher = watcher
        self.clock = timeslice.clock
        self.may_hand_off = timeslice.hand_off
        self.rendezvous = self._callers_channel = Rendezvous()
        self._table: Table | WatchedTable = self.rendezvous
        if watcher:
            self._table = WatchedTable(self.rendezvous, watcher)
        self.send: Callable[[Key, Any], None] = self._table.send
        self._take: Callable[[Key, Strand], Any] = self._table.take
        self.context = _for_kernels() if context is None else context
        self.ready: list[Strand] = []  # Runnable, and neither handed off to nor queued yet.
        self.strands: set[Strand] = set()
        self.fallbacks: dict[Any, None] = {}

    @property
    def current(self) -> Strand | None:
        """The strand that this thread is driving."""
        return self._current

    @property
    def ticket(self) -> Ticket:
        if self._ticket is None:
            self._ticket = Ticket(self.program, self._args, self.timeslice.length)
            self._ticket.charge(self.used)
        return self._ticket

    def take_ticket(self, ticket: Ticket) -> None:
        """Keep the place that its call has had since it began to wait for a slot."""
        self._ticket = ticket

    @property
    def ticket_in_line(self) -> Ticket | None:
        """Its ticket, unless it is waiting for something other than the devices."""
        return self._ticket if self._active > self._awaiting else None

    def is_driving(self, strand: Strand) -> bool:
        return strand is self._current

    def now(self) -> float:
        return perf_counter()

    @trio.lowlevel.enable_ki_protection
    async def execute(self, args: Sequence[Any]) -> Sequence[Any]:
        """Run to the end. However this returns or raises, nothing of the run is left."""
        self._caller_context, self._args = contextvars.copy_context(), args
        try:
            async with trio.open_nursery() as self._nursery:
                self._main = self._new_strand(self.program.device, self._first_steps(args))
                self._start(self._main)
                if self._results is None:
                    self._caller_is_waiting, self._ticket = True, self.ticket
                    await self._callers_channel.receive(_RESULTS, on_cancel=self._cancel)
            if self._ticket or self.used >= self.timeslice.length:
                self.ticket.finish()
            if self.used >= self.timeslice.length:  # Its last kernel may have passed a deadline.
                await trio.lowlevel.checkpoint_if_cancelled()
        except BaseExceptionGroup as group:
            failure = sole_exception(group)
        else:
            assert self._results is not None
            return self._results
        finally:
            self._cancel()  # It may not have ended, if Ctrl-C has come here.
            # The failure's traceback leads back here, and a cycle would keep tensors alive.
            self._callers_channel.failure = self._results = None
            self._args = ()
        try:
            raise failure
        finally:
            del failure

    def _first_steps(self, args: Sequence[Any]) -> Steps:
        """Threads, simulations and timelines all need the generated code."""
        program = self.program
        if program.shortcut and type(self) is Run and not self._watcher:
            return program.shortcut.steps(program.entry, self, args)
        return program.entry(self, *args)

    def speculate(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """Run for one slice on this thread, without trio. Give the results if that is enough."""
        self._is_speculative, program, start = True, self.program, self.clock()
        self.slice_end = start + self.timeslice.length
        try:
            self._main = self._new_strand(program.device, program.entry(self, *args))
            self.context.run(self._advance, self._main, start)
        except Exception:  # The ordinary run will meet it again, and explain it.
            return None
        finally:
            self._drop_strands()
            self._current = None
        return self._results

    def end_speculation(self) -> None:
        if self._is_speculative:
            raise Error(Code.ABORTED, "This call needs an ordinary run.")

    def activate(self, edges: int) -> int:
        """Reserve a key for each edge of a function that is being called. Return the first."""
        self._keys_given += edges
        return self._keys_given - edges

    def spawn(self, device: Device, steps: Steps, depth: int | None = None) -> None:
        if depth is None:
            depth = current.depth + 1 if (current := self.current) else 1
        strand = self._new_strand(device, steps, depth)
        strand.make_ready(strand)

    def pace(self, key: Key, value: Any) -> Await | None:
        if self.rendezvous.unreceived(key) < 2:
            return None
        self._pacer = self._pacer or Pacer(self.rendezvous, self.timeslice.length)
        return self._pacer.pause(key, value, lambda: self._active)

    def poll(self, is_waiting: bool) -> Steps:
        return (self.part.poll if self.part else poll)(is_waiting)

    def abort(self, failure: BaseException) -> None:
        """End the run, and have its caller raise `failure`, unless it has ended already."""
        self._end(partial(self._fail, failure))

    def feed(self, deliver: Callable[[], None]) -> None:
        """Send or spawn from the loop, outside any strand, and start what that makes ready."""
        deliver()
        self._wake()
        if self.ready:
            self._start(self.ready.pop())

    def _new_strand(self, device: Device, steps: Steps, depth: int = 1) -> Strand:
        if len(self.strands) >= MAX_STRANDS:
            raise _endless(f"has more than {MAX_STRANDS:,} strands at once")
        strand = Strand(self, device, steps, depth)
        self.strands.add(strand)
        return strand

    # The transitions of `run_state`.

    def _end(self, tell_caller: Callable[[], None]) -> None:
        if self._decide(tell_caller):
            self._report()

    def _decide(self, tell_caller: Callable[[], None]) -> bool:
        if is_first := self.state is RUNNING:
            self.state, self._tell_caller = ENDING, tell_caller
        return is_first

    def _report(self) -> None:
        if tell_caller := self._tell_caller:
            self.state, self._tell_caller = ENDED, None
            tell_caller()

    def _cancel(self) -> None:
        """Take the strands out of every queue. Trio calls this as the caller is cancelled."""
        if self.state is RUNNING and self._ticket:
            self._ticket.cancel()
        if self.state is not ENDED:
            self.state, self._tell_caller = CANCELLED, None
        if not self._is_driven:  # Otherwise one of its own ops cancelled it, and `drive` ends it.
            self._drop_strands()

    def _return(self, results: Sequence[Any]) -> None:
        self._results = results
        if self._caller_is_waiting:
            self._callers_channel.send(_RESULTS, None)

    def _fail(self, failure: BaseException) -> None:
        self._drop_strands()
        self._callers_channel.abort(failure)
        # Were this left to the nursery's exit, trio would tie the failure into a cycle.
        self._nursery.cancel_scope.cancel()

    # Driving.

    def _drop_strands(self) -> None:
        if self.strands:
            for strand in self.strands:
                strand.drop()
            self.strands.clear()
            self.ready.clear()
        self._main = None

    def _start(self, strand: Strand) -> None:
        """Drive a strand at once in this task, if the loop can spare the time, or else queue it."""
        if strand.device.takes_turns and self._may_skip_the_queue():
            self._active += 1
            self.timeslice.fresh.charge(self.drive(strand))
        else:
            self.ready.append(strand)
            self._queue_the_ready()

    def _may_skip_the_queue(self) -> bool:
        timeslice = self.timeslice
        return timeslice.admits_caller() and (not timeslice.spent.line or self._is_fresh())

    def _is_fresh(self) -> bool:
        return self.used < self.timeslice.length and self.ticket.may_be_fresh

    def _wake(self) -> None:
        """Begin a new stint of work, after a wait for something outside the run."""
        self.used = 0.0
        if self._ticket:
            self._ticket.wake()

    def gives_way(self, strand: Strand) -> bool:
        """Put back a strand that a device has taken, if other work should go first after all."""
        stage = None if strand.device.takes_turns else strand.device
        if strand.ticket.has_just_expired():
            self._awaiting += 1
            self._start_awaiting(strand, Await(_unless_cancelled, (strand.value,)))
        elif (strand.is_fresh and not self._is_fresh()) or strand.ticket.steps_back(
            stage, may_guess=True
        ):
            self._submit(strand)
        else:
            return False
        return True

    def drive(self, strand: Strand) -> float:
        """Advance a strand, and those that it hands off to, for a slice. Return the time taken."""
        start, used = self.clock(), self.used
        self.slice_end = start + self.timeslice.length
        self._active -= 1
        self._is_driven = True
        try:
            self.context.run(self._watch if self._watcher else self._advance, strand, start)
        except BaseException as failure:
            assert self._current is not None
            self.abort(explain(failure, self._current.steps, self._current.device))
        elapsed = self.clock() - start
        self.used = used + elapsed
        if self._ticket:
            self._charge(elapsed)
        self._is_driven, self._current = False, None
        if self.state is CANCELLED:
            self._drop_strands()
        elif self.strands:
            self._leave_off()
        return elapsed

    def _charge(self, seconds: float) -> None:
        self.ticket.charge(seconds)
        if self.has_answered:  # What follows counts as a new call, so that streams take turns.
            self.has_answered = False
            self.ticket.finish()

    def _watch(self, strand: Strand, start: float) -> None:
        assert self._watcher is not None
        self._current = strand
        self._watcher.drive(partial(self._advance, strand, start))

    def _advance(self, strand: Strand, start: float) -> None:
        """The inner loop, in which every transfer between devices spends its time."""
        clock, end, ready = self.clock, start + self.timeslice.length, self.ready
        take, swap = self._take, self._table.swap if self.may_hand_off else never_swap
        while True:
            self._current = strand
            value = strand.value
            strand.value = None
            while value is not NOTHING_YET:
                try:
                    request = strand.steps.send(value)
                except StopIteration as stop:
                    value = self._pop(strand, stop.value)
                else:
                    if type(request) is tuple:
                        sent, value, wanted, _ = request
                        peer: Any = swap(sent, wanted, strand)
                        if peer is None:
                            self.send(sent, value)
                            value = take(wanted, strand)
                        else:
                            self._current = strand = peer
                    elif type(request) is int or type(request) is str:
                        value = take(request, strand)
                    else:
                        value = None if request is None else self._serve(strand, request)
                if clock() > end:
                    if value is not NOTHING_YET:
                        self.used = self.timeslice.length
                        strand.wake(value)
                    return
            if not ready:
                return
            strand = ready.pop()  # Last in, first out: a recursion then keeps few calls open.

    def _serve(self, strand: Strand, request: Await | Suspend | Steps) -> Any:
        """Serve a strand's request. Return what to send it next, or NOTHING_YET if it must wait."""
        if isinstance(request, _WAITS):
            self.end_speculation()
            self.has_waited = True
            self._active += 1
            self._awaiting += 1
            if isinstance(request, Await):
                self._start_awaiting(strand, request)
            else:
                request.arrange(partial(self._resume, strand, None))
            return NOTHING_YET
        if strand.depth >= MAX_CALL_DEPTH:
            raise _endless(f"nests more than {MAX_CALL_DEPTH:,} calls")
        strand.callers.append(strand.steps)
        strand.steps = request
        strand.depth += 1
        return None

    def _pop(self, strand: Strand, returned: Any) -> Any:
        """Go back to a strand's outer generator, or end it. The result is as for `_serve`."""
        if strand.callers:
            strand.steps = strand.callers.pop()
            strand.depth -= 1
            return returned
        self.strands.remove(strand)
        if strand is self._main:
            if self._is_speculative:  # Nobody is waiting to be told.
                self._results = returned
            else:
                self._end(partial(self._return, returned))
        return NOTHING_YET

    def enqueue(self, strand: Strand) -> None:
        self._active += 1
        self._submit(strand)

    def _submit(self, strand: Strand) -> None:
        if self._watcher:
            self._watcher.queued(strand)
        strand.ticket, strand.is_fresh = self.ticket, self._is_fresh()
        strand.device.submit(strand, fresh=strand.is_fresh)

    def _queue_the_ready(self) -> None:
        for strand in self.ready:
            self.enqueue(strand)
        self.ready.clear()

    def _leave_off(self) -> None:
        """Queue what is runnable, unless the run can be seen never to finish."""
        self._queue_the_ready()
        if not self._active:
            self.part.stalled() if self.part else self.abort(never_finishes(self.waiting_recvs()))
        elif self.program.doomed and self.used >= self.timeslice.length:
            self.abort(never_finishes(self.program.doomed))

    def waiting_recvs(self) -> list[Node | None]:
        """The Recvs of a file at which strands are waiting. Other waits only follow from them."""
        waiting = self.rendezvous.waiting()
        stuck = (s for key, s in waiting if isinstance(s, Strand) and isinstance(key, str))
        return [waiting_node(strand.steps) for strand in stuck]

    def _start_awaiting(self, strand: Strand, request: Await) -> None:
        self._caller_context.run(self._nursery.start_soon, self._await, strand, request)

    async def _await(self, strand: Strand, request: Await) -> None:
        enclosing_runs.set((*enclosing_runs.get(), self))
        try:
            value = await request.function(*request.args)
        except Exception as failure:
            if strand.run:
                self.abort(explain(failure, strand.steps, strand.device))
        else:
            self._resume(strand, value)

    @trio.lowlevel.enable_ki_protection
    def _resume(self, strand: Strand, value: Any) -> None:
        if strand.run:
            self._active -= 1
            self._awaiting -= 1
            self._wake()
            strand.value = value
            self._start(strand)


async def _unless_cancelled(value: Any) -> Any:
    """Let trio see that a deadline has passed, which a device's thread may see first."""
    await trio.lowlevel.checkpoint()
    return value


def _endless(what: str) -> Error:
    return Error(Code.RESOURCE_EXHAUSTED, f"The run {what}. Is a function's recursion endless?")
