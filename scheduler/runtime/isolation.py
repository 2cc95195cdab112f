"""Whose turn it is to write, and which readers must go on seeing the state before a step.

Steps on the same variables take turns, in order of arrival. A call that only reads takes no turn:
`devices.transactions` keeps for it the values that there were when it began.

    waiting ──> running ──> ending ──> over
                   │ ^
                   └─┘ a loop that polls, or a stream at a send or a recv, lets other steps in

A step is ending only on a cluster, while its workers commit it or roll it back.
"""

import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import trio

from devices.errors import Code, Error
from devices.kernels.variables import Variable
from devices.locks import with_locks
from devices.transactions import Transaction, current
from scheduler.ops.protocol import Await, Steps
from scheduler.passes.access import ANY, Access, overlap


class Call(Transaction):
    """The caller's side of a transaction. It is the current one from its making to its end."""

    is_behind = False  # A step has committed what it does not see.
    has_stale_tests = False  # That includes a flag or a limit of its loops.
    is_awaited = False  # Another call may be waiting for it: for its turn, or for its writes.
    is_waiting = False  # A loop of it has waited for another call.
    is_ending = False  # It is being committed or rolled back on a cluster.
    keeps_turn = False  # Its commit only shows its writes so far to other calls.
    turn: trio.Event
    arrival: int

    def __init__(self, isolation: "Isolation", access: Access) -> None:
        super().__init__(bool(access.writes))
        self.access = access
        self._isolation = isolation
        self._outer = current.get()  # That of the call whose op made this one.
        self.token = current.set(self)

    @property
    def enclosing(self) -> Iterator["Call"]:
        outer = self._outer
        while isinstance(outer, Call) and not outer.is_over:
            yield outer
            outer = outer._outer

    def has_news(self, is_waiting: bool) -> bool:
        if is_waiting:
            return self.is_behind or self.is_awaited or not self.is_waiting
        return self.has_stale_tests

    async def poll(self, is_waiting: bool) -> None:
        await self._isolation.poll(self, is_waiting)

    async def end_step(self) -> None:
        await self._isolation.commit_so_far(self, keeps_turn=False)

    async def begin_step(self) -> None:
        if self.is_step:
            await self._isolation.take_turn(self)
        await self.poll(is_waiting=False)

    def with_references_read(self, results: Sequence[Any]) -> Sequence[Any]:
        """Read the references among a run's results, so that they show what the whole run left."""
        if self.access.references:
            results = list(results)
            for position in self.access.references:
                if isinstance(value := results[position], Variable):
                    results[position] = with_locks((value,), value.read)
        return results


class Receipt:
    """A promise to say whether a caller on another thread has had its result.

    Such a caller may be cancelled while the result is on its way. So its step keeps its turn, and
    can be undone, until then.
    """

    def __init__(self, isolation: "Isolation") -> None:
        self.isolation = isolation
        self.step: Call | None = None


receipts = ContextVar[Receipt | None]("receipt", default=None)


class RemoteState(Protocol):
    """The parts of transactions that are in other processes."""

    def reaches(self, call: Call) -> bool: ...

    def start(self, work: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Run it in a task that no caller's cancellation stops."""

    async def settle(self, step: Call, readers: Sequence[Call] | None) -> None:
        """Commit, and keep the old values for `readers`. With None, roll back."""

    async def catch_up(self, call: Call) -> None: ...

    def forget(self, call: Call) -> None: ...


class Isolation:
    """The calls of one runtime that use variables or tables. Only the loop may use it."""

    def __init__(self) -> None:
        self.remote: RemoteState | None = None
        self._open: set[Call] = set()  # Those that have begun to read.
        self._steps: set[Call] = set()  # Those that have their turn.
        self._lines: dict[Hashable, deque[Call]] = {}  # Only the first of each can be next.
        self._arrivals = itertools.count()
        # While workers hear of a commit, some have the old values and some the new.
        self._committing: set[Call] = set()
        self._catching_up: list[Call] = []  # A call is there once for each of its loops.
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def has_steps(self) -> bool:
        return bool(self._steps or self._lines)

    def begin_at_once(self, call: Call) -> bool:
        if self._committing or (call.is_step and self.has_steps):
            return False
        self._open.add(call)
        if call.is_step:
            self._steps.add(call)
        return True

    async def begin(self, call: Call) -> None:
        if call.is_step:
            await self.take_turn(call)
        await self._wait_for_commits(call)
        self._open.add(call)

    def end(self, call: Call, *, is_kept: bool) -> None:
        """Commit or undo a call, and let the next have its turn. The call need not have begun."""
        current.reset(call.token)
        call.is_over = True
        self._open.discard(call)
        if call.outdated:
            call.catch_up()
        if call not in self._steps:
            call.roll_back()  # What it wrote while it let another step in.
            if self.remote:
                self.remote.forget(call)
        elif not call.is_ending:
            if is_kept and (receipt := receipts.get()) and receipt.isolation is self:
                receipt.step = call
            else:
                self.give_up_turn(call, is_kept=is_kept)

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Within the block, every variable keeps the value that it has at the start."""
        call = Call(self, Access(frozenset({ANY})))
        try:
            await self.begin(call)
            yield
        finally:
            self.end(call, is_kept=False)

    async def poll(self, call: Call, is_waiting: bool) -> None:
        if is_waiting and not call.is_waiting:
            call.is_waiting = True
            for step in self._steps:
                step.is_awaited = True
        if is_waiting and call in self._steps and not call.is_ending:
            await self._let_others_go_on(call)
        await self._wait_for_commits(call)
        call.is_behind = call.has_stale_tests = False
        call.catch_up()
        if remote := self.remote:
            self._catching_up.append(call)
            try:
                await remote.catch_up(call)
            finally:
                self._catching_up.remove(call)
                self._changed.unpark_all()

    async def _let_others_go_on(self, step: Call) -> None:
        """Commit a polling step's writes so far, if another call may be waiting for it."""
        must_yield = any(_waits_for(step, waiter) for waiter in self._first_in_line())
        step.is_awaited = any(call.is_waiting and _waits_for(call, step) for call in self._open)
        if must_yield or step.is_awaited:
            await self.commit_so_far(step, keeps_turn=not must_yield)
        if must_yield:
            await self.take_turn(step)

    async def commit_so_far(self, step: Call, *, keeps_turn: bool) -> None:
        step.keeps_turn = keeps_turn
        self.give_up_turn(step, is_kept=True)
        while step.is_ending:
            await self._changed.park()

    # Turns.

    async def take_turn(self, step: Call) -> None:
        self._refuse_deadlock(step)
        step.turn, step.arrival = trio.Event(), next(self._arrivals)
        key = step if any(step.enclosing) else step.access
        self._lines.setdefault(key, deque()).append(step)
        try:
            self._give_turns()
            await step.turn.wait()
        finally:
            if not step.turn.is_set():
                self._leave_line(key, step)
                self._give_turns()

    def _first_in_line(self) -> list[Call]:
        return sorted((line[0] for line in self._lines.values()), key=lambda step: step.arrival)

    def _leave_line(self, key: Hashable, step: Call) -> None:
        self._lines[key].remove(step)
        if not self._lines[key]:
            del self._lines[key]

    def _give_turns(self) -> None:
        passed: list[Call] = []
        for step in self._first_in_line():
            # An op's call can't wait behind those that may be waiting for that op's own step.
            is_nested = step in self._lines
            rivals = self._steps if is_nested else [*self._steps, *passed]
            if any(step.access.excludes(rival.access) for rival in rivals):
                passed.append(step)
            else:
                self._leave_line(step if is_nested else step.access, step)
                self._steps.add(step)
                step.is_awaited = True  # Its next poll looks at who is waiting.
                step.turn.set()
        for step in self._steps if passed else ():
            step.is_awaited |= any(_waits_for(step, waiter) for waiter in passed)

    def _refuse_deadlock(self, step: Call) -> None:
        """Refuse an op's call that would wait, however indirectly, for that op's own step."""
        enclosing, waiters = set(step.enclosing), [step]
        for waiter in waiters if enclosing else ():  # The list grows as the loop goes.
            holders = {other for other in self._steps if other.access.excludes(waiter.access)}
            if holders & enclosing:
                raise Error(
                    Code.FAILED_PRECONDITION,
                    "An op's call to the runtime would wait for ever: it needs a turn at variables "
                    "that the op's own call holds up. Make the write in the traced function "
                    "itself, or once its call has returned.",
                )
            inner = (w for w in self._first_in_line() if not holders.isdisjoint(w.enclosing))
            waiters += [w for w in inner if w not in waiters]

    # Commits.

    def give_up_turn(self, step: Call, *, is_kept: bool) -> None:
        if self.remote and self.remote.reaches(step):
            step.is_ending = True
            if is_kept:
                self._committing.add(step)
            self.remote.start(self._settle_everywhere, self.remote, step, is_kept)
        else:
            self._settle(step, self._readers_of(step) if is_kept else None)

    async def _settle_everywhere(self, remote: RemoteState, step: Call, is_kept: bool) -> None:
        readers = None
        try:
            while any(overlap(step.access.writes, c.access.uses) for c in self._catching_up):
                await self._changed.park()
            readers = self._readers_of(step) if is_kept else None
            await remote.settle(step, readers)
        finally:  # The runtime may be closing, and those in line must hear of that.
            self._committing.discard(step)
            self._settle(step, readers)

    def _settle(self, step: Call, readers: Sequence[Call] | None) -> None:
        if readers is None:
            step.roll_back()
        else:
            step.commit(readers)
        if step.is_over or not step.keeps_turn:
            self._steps.remove(step)
        step.is_ending = False
        if self.remote and step.is_over:
            self.remote.forget(step)
        if self._lines:
            self._give_turns()
        if self._changed:
            self._changed.unpark_all()

    def _readers_of(self, step: Call) -> list[Call]:
        """List the calls that keep their view. A call sees its own op's step, if it missed none."""
        if self._open <= {step}:
            return []
        spared = {step, *(call for call in step.enclosing if not call.is_behind)}
        readers = [c for c in self._open - spared if overlap(step.access.writes, c.access.uses)]
        for reader in readers:
            reader.is_behind = True
            reader.has_stale_tests |= overlap(step.access.writes, reader.access.tests)
        return readers

    async def _wait_for_commits(self, call: Call) -> None:
        while any(overlap(step.access.writes, call.access.uses) for step in self._committing):
            await self._changed.park()


def is_within_a_step() -> bool:
    """Whether this task works for an op of a call that may write, however indirectly."""
    call = current.get()
    return isinstance(call, Call) and any(outer.is_step for outer in (call, *call.enclosing))


def poll(is_waiting: bool) -> Steps:
    """From a loop's strand, catch up with other calls' steps, as `passes.polling` describes."""
    if isinstance(call := current.get(), Call) and call.has_news(is_waiting):
        yield Await(call.poll, (is_waiting,))


def end_step() -> Steps:
    """From a strand that is about to meet its stream's caller, commit and give up the turn."""
    if isinstance(call := current.get(), Call) and call.is_step:
        yield Await(call.end_step)


def begin_step() -> Steps:
    """After that meeting, take a turn again, and see what other steps have done meanwhile."""
    if isinstance(call := current.get(), Call) and (call.is_step or call.is_behind):
        yield Await(call.begin_step)


def _waits_for(poller: Call, step: Call) -> bool:
    return step.access != poller.access and overlap(step.access.writes, poller.access.polls)
