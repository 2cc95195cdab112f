"""The kinds of device that a property is checked on, each made to keep virtual time."""

import random
import sys
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager, nullcontext
from math import inf
from unittest.mock import patch

import trio
from attrs import frozen
from trio.testing import wait_all_tasks_blocked

import devices
from devices import sharing
from tests.graphs import CPUS

# The code that threads share state in.
_CONTESTED = ("devices.", "rendezvous.", "scheduler.runtime.", "scheduler.ops.")
_READINGS = 4  # Of the clock, with which a driver ends a slice.


@frozen
class Plain:
    """Devices that take turns on the event loop."""

    def make(self):
        return [devices.Cpu(name) for name in CPUS]

    def keeping_time(self, made):
        return nullcontext()

    def time_to_stop(self, slice_length):
        """Trio sees a deadline between passes, each of which has a fresh slice and a spent one."""
        return 4 * (slice_length + _READINGS)

    def kernels_to_stop(self, slice_length, by):
        """Only a kernel can cancel in the middle of a slice."""
        return slice_length if by == "probe" else 0


@frozen
class Simulated:
    """Each kernel has one of `costs`, and each ordered pair of devices one of `links`."""

    costs: tuple = (1,)
    links: tuple = (devices.Link(),)

    def make(self):
        def links(source):
            return {target: _pick(self.links, source + target) for target in CPUS}

        return [devices.Simulated(name, cost=self.cost, links=links(name)) for name in CPUS]

    def cost(self, kernel):
        return _pick(self.costs, kernel.name)

    def keeping_time(self, made):
        return nullcontext()

    def time_to_stop(self, slice_length):
        return slice_length + max(self.costs)

    def kernels_to_stop(self, slice_length, by):
        return slice_length / min(self.costs) if by == "probe" else 0


def _pick(options, name):
    return options[zlib.crc32(name.encode()) % len(options)]


@frozen
class Threaded:
    """The devices with these numbers have a thread each, and the others are plain."""

    numbers: tuple = (0, 1, 2)
    stumbles: float = 0  # The chance that a thread lets the others run before a line of ours.

    def make(self):
        return [devices.Cpu(name, threaded=n in self.numbers) for n, name in enumerate(CPUS)]

    @contextmanager
    def keeping_time(self, made):
        scope = trio.CancelScope()
        trio.lowlevel.spawn_system_task(_jump_when_idle, [made[n] for n in self.numbers], scope)
        try:
            with patch.object(sharing, "SWITCH_INTERVAL", 1e-6), _stumbling(self.stumbles):
                yield
        finally:
            scope.cancel()

    def time_to_stop(self, slice_length):
        """From when the loop saw the cancellation, for the system decides when the loop runs."""
        return slice_length + _READINGS * len(CPUS)

    def kernels_to_stop(self, slice_length, by):
        """The threads' slices overlap on one clock, and each may have a kernel in progress."""
        return slice_length + len(self.numbers)


async def _jump_when_idle(threaded, scope):
    """A MockClock would jump while a thread works, but not while a task waits as this one does."""
    with scope:
        while True:
            await wait_all_tasks_blocked()
            # In this order, since a thread posts to the loop before it goes to sleep.
            are_asleep, loop = _are_asleep(threaded), trio.lowlevel.current_statistics()
            is_idle = are_asleep and not (loop.run_sync_soon_queue_size or loop.tasks_runnable)
            if is_idle and 0 < loop.seconds_to_next_deadline < inf:
                trio.lowlevel.current_clock().jump(loop.seconds_to_next_deadline)
            else:
                let_other_threads_run()


def _are_asleep(threaded):
    """At one instant, for one of them may wake another."""
    with ExitStack() as locks:
        for device in threaded:
            locks.enter_context(device._lock)
        return all(d.is_idle or (d._is_stopping and not d.is_busy) for d in threaded)


def let_other_threads_run():
    time.sleep(1e-5)


@contextmanager
def _stumbling(chance):
    """Reach the interleavings that the interpreter's own switches all but never give."""
    draw = random.Random(random.random()).random  # Hypothesis has seeded the module.

    def on_line(frame, event, arg):
        if draw() < chance:
            let_other_threads_run()
        return on_line

    def on_call(frame, event, arg):
        return on_line if frame.f_globals.get("__name__", "").startswith(_CONTESTED) else None

    with ExitStack() as undo:
        for module in (sys, threading) if chance else ():
            undo.callback(module.settrace, module.gettrace())
            module.settrace(on_call)
        yield
