"""Quick calls start and end in their caller's thread, and nothing else shows that they did."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import devices
import scheduler
from scheduler.runtime.run import Run
from scheduler.runtime.speculation import AWAKE_IN_LINE

X = np.float32([1, 2, 3])


def generous():
    """A slice that no test's call outlasts, however busy the machine is."""
    return devices.Timeslice(60)


@scheduler.function
def double(x):
    return x * 2


@scheduler.function
def count_to(n):
    return scheduler.while_loop(lambda i: i < n, lambda i: i + 1, np.int64(0))


@pytest.fixture
def speculations(monkeypatch):
    """The thread of each speculative run, and whether it gave the results."""
    made, speculate = [], Run.speculate

    def recording(run, args):
        results = speculate(run, args)
        made.append((threading.current_thread(), results is not None))
        return results

    monkeypatch.setattr(Run, "speculate", recording)
    return made


def until_speculated(speculations, call):
    """Call until the runtime's thread happens to be asleep, so that this one speculates."""
    deadline = time.monotonic() + 60
    while not any(thread is threading.current_thread() for thread, _ in speculations):
        assert time.monotonic() < deadline
        time.sleep(0.001)
        result = call()
    return result


async def test_a_quick_call_is_speculative_and_is_still_a_checkpoint(speculations):
    async with scheduler.open_runtime(timeslice=generous()) as runtime:
        await runtime.run(double, X)
        assert not speculations
        with trio.testing.assert_checkpoints():
            assert (await runtime.run(double, X)).tolist() == [2, 4, 6]
        with trio.CancelScope() as scope:
            scope.cancel()
            await runtime.run(double, X)
        assert scope.cancelled_caught
        assert speculations == [(threading.current_thread(), True)]


async def test_an_idle_threaded_device_is_borrowed_and_a_busy_one_is_not(speculations):
    device, began, may_end = devices.Cpu(threaded=True), threading.Event(), threading.Event()

    @scheduler.op(returns=scheduler.Spec("float32", (3,)))
    def block(x):
        began.set()
        may_end.wait()
        return x

    async with scheduler.open_runtime([device], timeslice=generous()) as runtime:
        with trio.fail_after(60):
            while not speculations:
                await trio.sleep(0.001)
                await runtime.run(double, X)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, scheduler.function(lambda x: block(x)), X)
            await trio.to_thread.run_sync(began.wait)
            nursery.start_soon(runtime.run, double, X)
            await trio.testing.wait_all_tasks_blocked()
            may_end.set()
    assert speculations == [(threading.current_thread(), True)]


@pytest.mark.parametrize("has_instance", [False, True])
def test_blocking_code_speculates_itself(speculations, has_instance):
    with scheduler.open_blocking_runtime(timeslice=generous()) as runtime:
        call = runtime.instantiate(double) if has_instance else lambda x: runtime.run(double, x)
        assert until_speculated(speculations, lambda: call(X)).tolist() == [2, 4, 6]
    with pytest.raises(scheduler.Error, match="closed"):
        call(X)


def test_asyncio_speculates_itself_and_lets_other_tasks_run(speculations):
    async def main():
        async with scheduler.open_runtime(timeslice=generous()) as runtime, asyncio.timeout(60):
            while (threading.current_thread(), True) not in speculations:
                await asyncio.sleep(0.001)
                asyncio.get_running_loop().call_soon((turns := []).append, 1)
                assert (await runtime.run(double, X)).tolist() == [2, 4, 6]
                assert turns

    asyncio.run(main())


async def test_a_burst_of_quick_calls_waits_in_line_and_a_cancelled_one_never_starts(speculations):
    answered, scopes = [], [trio.CancelScope() for _ in range(200)]
    timeslice = devices.Timeslice(1e-3, clock=lambda: 0.0)  # Each call is charged its overhead.

    async def call(numbers):
        with scopes[number := next(numbers)]:
            answered.append(int(await runtime.run(double, np.int64(number))) // 2)

    async with scheduler.open_runtime(timeslice=timeslice) as runtime:
        await runtime.run(double, np.int64(0))
        async with trio.open_nursery() as nursery:
            for numbers in [itertools.count()] * 200:
                nursery.start_soon(call, numbers)
            while runtime.statistics().callers_waiting < 100:
                await trio.lowlevel.checkpoint()
            assert not runtime.statistics().runs
            for scope in scopes[120:160]:
                scope.cancel()
    assert sorted(answered) == [*range(120), *range(160, 200)]
    assert len(speculations) == 160
    assert abs(np.argsort(answered) - np.arange(160)).max() < 3 * AWAKE_IN_LINE


def test_under_asyncio_a_burst_leaves_the_loop_free_and_a_second_loop_can_call():
    async def burst(runtime):
        calls = [runtime.run(double, np.int64(number)) for number in range(3000)]
        answers, passes = asyncio.gather(*calls), 0
        while not answers.done():
            passes += 1
            await asyncio.sleep(0)
        assert answers.result() == [*range(0, 6000, 2)]
        return passes

    async def main():
        async with scheduler.open_runtime(timeslice=generous()) as runtime:
            await asyncio.to_thread(asyncio.run, burst(runtime))
            await asyncio.sleep(0.01)
            assert await burst(runtime) > 10

    asyncio.run(main())


async def test_a_call_that_outlasts_its_speculative_run_starts_again(speculations):
    timeslice = devices.Timeslice(100, clock=itertools.count().__next__)
    async with scheduler.open_runtime(timeslice=timeslice) as runtime:
        call = await runtime.instantiate(count_to, np.int64(0), jit=False)
        assert [await call(np.int64(n)) for n in (1, 2, 5000, 5000)] == [1, 2, 5000, 5000]
        assert [has_results for _, has_results in speculations] == [True, False]


async def test_a_large_size_that_comes_from_data_ends_a_speculative_run(speculations):
    total = scheduler.function(lambda n: np.sum(np.arange(n[0], like=n)))
    async with scheduler.open_runtime(timeslice=generous()) as runtime:
        for n in (3, 4, 2_000_000):
            assert await runtime.run(total, np.int64([n])) == n * (n - 1) // 2
        assert [has_results for _, has_results in speculations] == [True, False]


async def test_a_failure_is_the_same_whether_or_not_the_call_was_speculative(speculations):
    pick, messages = scheduler.function(lambda x, index: x[index]), []
    async with scheduler.open_runtime(timeslice=generous()) as runtime:
        for _ in range(2):
            with pytest.raises(scheduler.Error) as caught:
                await runtime.run(pick, X, np.int64([7]))
            messages.append(str(caught.value))
            await runtime.run(pick, X, np.int64([1]))
    assert speculations == [(threading.current_thread(), False)]
    assert messages[0] == messages[1]


async def test_a_function_with_effects_is_never_speculated_on(speculations):
    total, note = scheduler.Variable(np.float32(0)), scheduler.op(lambda x: None)
    effects = (lambda x: total.assign(x[0]), lambda x: note(x))
    async with scheduler.open_runtime(timeslice=generous()) as runtime:
        for function in map(scheduler.function, effects):
            for _ in range(3):
                await runtime.run(function, X)
    assert not speculations


def test_speculative_runs_on_many_threads_see_the_state_between_steps(speculations):
    a, b = scheduler.Variable(np.int64(0)), scheduler.Variable(np.int64(0))

    @scheduler.op(returns=scheduler.Spec("int64", ()))
    async def pause(x):
        await trio.sleep(0.0005)
        return x

    @scheduler.function
    def step():
        a.assign(a.read() + 1)
        b.assign(pause(a.read()))

    gap = scheduler.function(lambda: a.read() - b.read())

    def work(number):
        for _ in range(30):
            if not number:
                runtime.run(step)
            time.sleep(0.0005)
            assert runtime.run(gap) == 0

    with scheduler.open_blocking_runtime(timeslice=generous()) as runtime:
        until_speculated(speculations, lambda: runtime.run(gap))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
        assert runtime.read(b) == 30


def test_ctrl_c_in_a_speculative_run_leaves_the_runtime_usable(speculations, monkeypatch):
    advance = Run._advance

    def interrupted(run, strand, start):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        advance(run, strand, start)

    with scheduler.open_blocking_runtime(timeslice=generous()) as runtime:
        monkeypatch.setattr(Run, "_advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            until_speculated(speculations, lambda: runtime.run(double, X))
        assert runtime.run(count_to, np.int64(3)) == 3
