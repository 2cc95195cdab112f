"""Threaded devices overlap, leave the loop free, and share the cores with BLAS."""

import asyncio
import sys
import threading
import time

import numpy as np
import pytest
import threadpoolctl
import trio

import scheduler
from devices import Cpu
from devices.queue import BACKLOG
from tests.graphs import Graph
from tests.simulation import fails

LONG = 60  # Seconds, which only a failing test waits.


def threaded(count=2):
    return [Cpu(f"CPU:{number}", threaded=True) for number in range(count)]


def blas_threads():
    return {i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"}


class Stall:
    """A kernel that runs until it is let go."""

    def __init__(self):
        self._entered, self._released = threading.Event(), threading.Event()
        self.release = self._released.set

    def __call__(self, x):
        self._entered.set()
        assert self._released.wait(LONG)

    async def entered(self):
        assert await trio.to_thread.run_sync(self._entered.wait, LONG)


@pytest.mark.parametrize("first_has_a_thread", [True, False])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_send_starts_its_receiver_while_the_sender_goes_on(first_has_a_thread, order):
    g, both = Graph(), threading.Barrier(2, timeout=LONG)
    x = g.placeholder("x")
    stem = g.Sin(g.Sin(g.Sin(x)))
    branches = [
        g.TestCall(g.Neg(stem, device=device), action=lambda _: both.wait(), device=device)
        for device in ("/cpu:0", "/cpu:1")[::order]
    ]
    given = [Cpu("CPU:0", threaded=first_has_a_thread), Cpu("CPU:1", threaded=True)]
    async with scheduler.open_runtime(given) as runtime:
        assert await runtime.run(g.subgraph([x], [g.Sub(*branches)]), 1.0) == (0,)


async def test_a_device_is_busy_and_its_caller_waits_until_a_cancelled_kernel_ends():
    g, stall, later, scope, [device] = Graph(), Stall(), [], trio.CancelScope(), threaded(1)
    x = g.placeholder("x")
    stalling = g.subgraph([x], [g.TestCall(g.TestCall(x, action=stall), action=later.append)])

    async def cancelled_call():
        with scope:
            await runtime.run(stalling, 1.0)

    async with scheduler.open_runtime([device]) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(cancelled_call)
        await stall.entered()
        scope.cancel()
        nursery.start_soon(runtime.run, g.subgraph([x], [g.Neg(x)]), 1.0)
        await trio.testing.wait_all_tasks_blocked(0.01)
        now = device.statistics()
        assert (now.is_busy, now.fresh, scope.cancelled_caught) == (True, 1, False)
        stall.release()
    assert scope.cancelled_caught and not later


async def test_a_stage_that_runs_ahead_pauses_until_other_work_comes():
    g, stall, (first, second) = Graph(), Stall(), threaded()
    x, begun, hold_back = g.placeholder("x"), [], first.hold_back
    slow = g.TestCall(x, action=lambda x: (begun.append(x), time.sleep(0.002)))
    pipeline = g.subgraph([x], [g.TestCall(slow, action=stall, device="/cpu:1")])
    paused = threading.Event()

    def pause_for_long(ticket, behind, seconds):
        if first.queue.has_only(ticket.line):
            paused.set()
        hold_back(ticket, behind, LONG)

    first.hold_back = pause_for_long
    async with scheduler.open_runtime([first, second]) as runtime, trio.open_nursery() as nursery:
        call, other = await runtime.instantiate(pipeline), g.subgraph([x], [g.Neg(x)])
        for _ in range(50):
            nursery.start_soon(call, 1.0)
        assert await trio.to_thread.run_sync(paused.wait, LONG)
        await trio.sleep(0.2)  # Time enough to begin them all.
        assert BACKLOG < len(begun) < 50
        with trio.fail_after(LONG / 2):
            assert await runtime.run(other, 1.0) == (-1,)
        stall.release()
        nursery.cancel_scope.relative_deadline = LONG / 2
    assert len(begun) == 50 and not nursery.cancel_scope.cancelled_caught


async def test_closing_ends_the_threads_and_puts_the_settings_back(monkeypatch):
    monkeypatch.setenv("TRIOFLOW_NUM_THREADS", "4")
    with threadpoolctl.threadpool_limits(4, "blas"):
        before = threading.active_count(), sys.getswitchinterval(), blas_threads()
        async with scheduler.open_runtime(threaded(1)):
            assert blas_threads() == {4}
            async with scheduler.open_runtime(["CPU:1", *threaded(1)]):
                assert blas_threads() == {1}
            async with scheduler.open_runtime(threaded(1)):
                assert blas_threads() == {2}
                await trio.lowlevel.checkpoint()
                assert sys.getswitchinterval() < before[1]
        for thread in threading.enumerate():
            if "CPU" in thread.name:
                thread.join(LONG)
        assert threading.active_count() <= before[0]
        assert (sys.getswitchinterval(), blas_threads()) == before[1:]


@pytest.mark.parametrize("jit", [False, True])
async def test_plain_and_native_code_run_on_two_threads_at_once(jit):
    w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    w.flags.writeable = False

    @scheduler.function
    def branches(x):
        with scheduler.device("CPU:1"):
            right = np.tanh(np.tanh(x @ w[1]) @ w[0])
        return np.tanh(np.tanh(x @ w[0]) @ w[1]) - right

    async def caller(x):
        want = np.tanh(np.tanh(x @ w[0]) @ w[1]) - np.tanh(np.tanh(x @ w[1]) @ w[0])
        for _ in range(5):
            np.testing.assert_allclose(await call(x), want, atol=1e-3)

    async with scheduler.open_runtime(threaded()) as runtime:
        call = await runtime.instantiate(branches, jit=jit)
        async with trio.open_nursery() as nursery:
            for x in np.random.default_rng(1).standard_normal((8, 128, 64), np.float32):
                nursery.start_soon(caller, x)
        assert len(call.specialized_sources) == 2 * jit
        assert {fallback.op for fallback in call.fallbacks} <= {"Sub"}


def test_they_serve_asyncio_and_blocking_callers():
    @scheduler.op(returns=lambda x: x)
    async def on_the_callers_loop(x):
        await asyncio.sleep(0)
        return x + 1

    async def main():
        async with scheduler.open_runtime(threaded()) as runtime:
            return await runtime.run(scheduler.function(lambda x: on_the_callers_loop(x) * 2), 1.0)

    assert asyncio.run(main()) == 4
    with scheduler.open_blocking_runtime(threaded()) as runtime:
        assert runtime.run(scheduler.function(lambda x: -x), 1.0) == -1


def test_an_op_on_a_devices_thread_cannot_block_on_its_own_runtime():
    negate = scheduler.function(lambda x: -x)
    nested = scheduler.op(returns=lambda x: x)(lambda x: runtime.run(negate, x))
    with (
        scheduler.open_blocking_runtime(threaded(1)) as runtime,
        fails("FAILED_PRECONDITION", "wait for ever"),
    ):
        runtime.run(scheduler.function(lambda x: nested(x)), 1.0)
