"""A runtime in virtual time, and two ops with which a test sees into a run.

Time is counted in ticks. Each reading of the slice's clock takes one, and so each `TestCall`
does, and time jumps ahead when all tasks and devices wait. A run that hangs or spins fails at once.
"""

import gc
import itertools
import threading
import weakref
import zlib
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps

import numpy as np
import pytest
import trio
from attrs import define, field, frozen
from trio.testing import MockClock

import scheduler
from devices import Kernel, Simulated, Timeslice
from devices.kernels import T, Tensor, Waits, kernel
from scheduler.api.runtime import process_of
from scheduler.ops.protocol import Await
from tests.graphs import CPUS
from tests.kinds import Plain, let_other_threads_run

PATIENCE = 1_000_000  # Ticks.


@kernel("TestCall", stateful=True)
def _call(x: Tensor[T], /, *, action: object) -> Tensor[T]:
    """Call `action(x)`, and pass on what it returns, or else `x`."""
    made = action(x)
    return made if isinstance(made, np.ndarray) else x


@kernel("TestAwait", stateful=True)
def _await(x: Tensor[T], /, *, action: object) -> Waits[Tensor[T]]:
    """Await `action()`, and pass `x` on."""
    yield Await(lambda _: action(), (x,))  # As for a user's op, the request holds the input.
    return x


def tick(clock=None):
    """A device's thread must be given the clock."""
    clock = clock or trio.lowlevel.current_clock()
    clock.jump(1)
    return clock.current_time()


def simulated(test):
    """Make an async test a plain one, which runs in virtual time. `given` can wrap that."""

    @wraps(test)
    def run(*args, **kwargs):
        return trio.run(partial(test, *args, **kwargs), clock=MockClock(autojump_threshold=0))

    return run


@contextmanager
def patience():
    """Fail if the block hangs."""
    with trio.fail_after(PATIENCE):
        yield


@frozen
class Conditions:
    """All that may differ between two runs of a graph without changing the result."""

    slice_length: int = 10
    hand_off: bool = True
    spread: int = 0  # Scatter the nodes over this many devices. With 0 they go where they ask.
    salt: int = 0
    kind: object = field(factory=Plain)  # Of the devices.

    def place(self, node):
        return CPUS[zlib.crc32(node.name.encode(), self.salt) % self.spread]

    async def instantiate(self, runtime, function, **options):
        if not self.spread:
            return await runtime.instantiate(function, **options)
        target = CPUS[self.salt % self.spread]
        return await runtime.instantiate(function, target=target, placement=self.place, **options)

    @asynccontextmanager
    async def open(self, **options):
        """A runtime of three CPUs, which must be idle at the end of the block."""
        clock, made = partial(tick, trio.lowlevel.current_clock()), self.kind.make()
        timeslice = Timeslice(self.slice_length, clock=clock, hand_off=self.hand_off)
        with self.kind.keeping_time(made):
            async with scheduler.open_runtime(made, timeslice=timeslice, **options) as runtime:
                yield runtime
                assert_idle(runtime)


def assert_idle(runtime):
    assert len(process_of(runtime).runs) == 0
    assert [len(device.queue) for device in runtime.devices] == [0] * len(runtime.devices)


def all_tasks():
    tasks = [trio.lowlevel.current_root_task()]
    for task in tasks:
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return set(tasks)


async def passes(count):
    """Let the event loop go round."""
    for _ in range(count):
        await trio.lowlevel.checkpoint()


@frozen
class Interruption:
    """A point at which to cancel a call."""

    by: str  # "task": another, after so many passes; "deadline": in ticks; "probe": the nth itself.
    count: int

    async def call(self, journal, function, *args):
        """The results, the code of a failure, or None if the call was cancelled."""
        scope, token = trio.CancelScope(), trio.lowlevel.current_trio_token()
        probes = itertools.count()

        def cancel():
            scope.cancel()
            journal.cancelled_at, journal.time_cancelled = len(journal.entries), trio.current_time()

        async def cancel_after(wait, *args):
            await wait(*args)
            cancel()

        async def cancel_and_linger():
            cancel()
            await passes(10)

        def on_entry():
            if next(probes) != self.count:
                return
            if trio.lowlevel.in_trio_run():
                cancel()
            else:  # The kernel goes on while the loop does all that it can about the cancellation.
                trio.from_thread.run(cancel_and_linger, trio_token=token)

        results = failure = None
        async with trio.open_nursery() as nursery:
            if self.by == "task":
                nursery.start_soon(cancel_after, passes, self.count)
            elif self.by == "probe":
                journal.on_entry = on_entry
            else:
                scope.deadline = trio.current_time() + self.count
                # This only notes when the loop saw that.
                nursery.start_soon(cancel_after, trio.sleep_until, scope.deadline)
            try:
                with journal, scope:
                    results = await function(*args)
            except scheduler.Error as error:
                failure = error.code
            nursery.cancel_scope.cancel()
        return failure or results


@define
class Journal:
    """What the probes of the calls made within `with journal:` saw."""

    entries: list = field(factory=list)  # (The probe's name, its task's or its thread's).
    tensors: list = field(factory=list)  # Weak references to the arrays that probes made.
    on_entry: object = None  # Called after each entry.
    cancelled_at: int | None = None  # How many entries there were then.
    time_cancelled: float | None = None
    kernels_ended: list = field(factory=list)  # When those of a `Stopwatch` did.

    def __enter__(self):
        _journal.set(self)
        return self

    def __exit__(self, *_):
        _journal.set(None)

    @property
    def counts(self):
        return Counter(name for name, _ in self.entries)

    def tracked(self, array):
        copy = np.array(array)
        self.tensors.append(weakref.ref(copy))
        return copy

    @property
    def survivors(self):
        return sum(reference() is not None for reference in self.tensors)


_journal = ContextVar("journal", default=None)


@frozen
class Probe:
    """An action for `TestCall` that reports to the journal of whoever made the call."""

    name: str

    def __call__(self, x):
        if (journal := _journal.get()) is None:
            return x
        on_loop = trio.lowlevel.in_trio_run()
        runner = trio.lowlevel.current_task() if on_loop else threading.current_thread()
        journal.entries.append((self.name, runner.name))
        if journal.on_entry:
            journal.on_entry()
        return journal.tracked(x)


def probe(scope, x, name, **options):
    return scope.TestCall(x, action=Probe(name), name=name, **options)


@define
class Stopwatch:
    """When each kernel that it adds to a graph began and ended, on each device."""

    runtime: object
    spans: dict = field(factory=lambda: defaultdict(list))

    def add(self, scope, x, name, device):
        clock = trio.lowlevel.current_clock()
        actual = self.runtime.on(device).device

        def work(x):
            if isinstance(actual, Simulated):
                start, made = actual.now, Probe(name)(x)
                end = start + actual.cost(Kernel(name, "TestCall", (), ()))
            else:
                start, made = tick(clock), Probe(name)(x)
                let_other_threads_run()
                end = tick(clock)
            self.spans[device].append((start, end))
            _journal.get().kernels_ended.append(end)
            return made

        return scope.TestCall(x, action=work, name=name, device=device)


def endless_loop(scope, x, step=lambda f, x: x, **options):
    """A While that never ends, with `step(f, x)` as its body."""
    number = len(scope.library)
    cond = scope.function(x.dtype, name=f"always_{number}")(lambda f, x: True)
    body = scope.function(x.dtype, name=f"step_{number}")(step)
    return scope.while_(cond, body, x, **options)


@contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def bits(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in map(np.asarray, arrays)]


@contextmanager
def fails(code, match=None):
    """Expect a `scheduler.Error` with the code of this name."""
    with pytest.raises(scheduler.Error, match=match) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value
