"""More calls than their deadlines allow: most of what is possible is answered."""

from functools import partial

import numpy as np
import pytest
import trio

import scheduler
from devices import Simulated
from scheduler.runtime.runs import RUNS_OF_A_KIND
from tests.graphs import Graph
from tests.simulation import Conditions, Journal, endless_loop, probe, simulated

X = np.ones(4, np.float32)
KERNEL, KERNELS = 0.001, 10
CALL = KERNEL * KERNELS


def chain(g, x, kernels=KERNELS):
    for number in range(kernels):
        x = probe(g, x, f"step_{number}")
    return x


def work(kernels=KERNELS, before=lambda g, x: x):
    g = Graph()
    x = g.placeholder("x")
    return g.subgraph([x], [chain(g, before(g, x), kernels)])


def open_one_device():
    return scheduler.open_runtime([Simulated("CPU:0", cost={"TestCall": KERNEL})])


async def with_deadline(call, seconds, answers):
    with trio.move_on_after(seconds):
        answers.append(await call(X))


async def cancelled_after(call, seconds, answers):
    """As from asyncio, where the runtime hears of a deadline only once it has passed."""
    async with trio.open_nursery() as nursery:

        async def answer():
            answers.append(await call(X))
            nursery.cancel_scope.cancel()

        nursery.start_soon(answer)
        await trio.sleep(seconds)
        nursery.cancel_scope.cancel()


async def offer(caller, count, gap=0):
    answers = []
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(caller, answers)
            if gap:
                await trio.sleep(gap)
    return len(answers)


@pytest.mark.parametrize("caller", [with_deadline, cancelled_after])
@pytest.mark.parametrize("kernels", [2, 10, 100])
@simulated
async def test_a_burst_is_answered_as_far_as_its_deadline_allows(caller, kernels):
    async with open_one_device() as runtime:
        call = await runtime.instantiate(work(kernels))
        assert await offer(partial(caller, call, 20 * kernels * KERNEL), 120) >= 17


@pytest.mark.parametrize("caller", [with_deadline, cancelled_after])
@pytest.mark.parametrize("overload", [1.5, 4])
@simulated
async def test_an_overload_that_lasts_leaves_most_of_the_peak(caller, overload):
    async with open_one_device() as runtime:
        call, count = await runtime.instantiate(work()), int(200 * overload)
        assert await offer(partial(caller, call, 10 * CALL), count, CALL / overload) >= 0.8 * 200


@simulated
async def test_a_call_that_expired_in_line_starts_no_kernel():
    async with open_one_device() as runtime:
        call = await runtime.instantiate(work())
        with Journal() as journal:
            answered = await offer(partial(with_deadline, call, 5 * CALL), 100)
    assert answered >= 4
    assert journal.counts["step_0"] <= answered + 4


@simulated
async def test_a_burst_of_short_calls_waits_without_runs_and_holds_up_no_other_function():
    g, answers = Graph(), []
    x = g.placeholder("x")
    sine, negative = g.subgraph([x], [g.Sin(g.Sin(x))]), g.subgraph([x], [g.Neg(x)])
    async with scheduler.open_runtime([Simulated("CPU:0", cost={"Sin": KERNEL})]) as runtime:
        call, other = [await runtime.instantiate(f, jit=False) for f in (sine, negative)]
        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(with_deadline, call, 60 if number % 2 else CALL / 2, answers)
            await trio.sleep(KERNEL)
            now = runtime.statistics()
            assert len(now.runs) <= 2 * RUNS_OF_A_KIND
            assert len(now.runs) + now.callers_waiting == 200
            with trio.fail_after(4 * RUNS_OF_A_KIND * KERNEL):
                await other(X)
        assert 100 <= len(answers) <= 102
        assert runtime.statistics().callers_waiting == 0


@simulated
async def test_short_calls_go_ahead_of_a_burst():
    async with open_one_device() as runtime, trio.open_nursery() as nursery:
        slow, short = await runtime.instantiate(work()), await runtime.instantiate(work(1))
        nursery.start_soon(offer, partial(with_deadline, slow, 60), 100)
        for _ in range(20):
            await trio.sleep(CALL)
            with trio.fail_after(5 * KERNEL):
                await short(X)


@pytest.mark.parametrize("endless", [1, 20])
@simulated
async def test_endless_calls_take_little_from_a_burst(endless):
    g = Graph()
    x = g.placeholder("x")
    spin = g.subgraph([x], [endless_loop(g, x, lambda f, x: probe(f, x, "spin"))])
    async with open_one_device() as runtime, trio.open_nursery() as nursery:
        call, spin = await runtime.instantiate(work()), await runtime.instantiate(spin)
        for _ in range(endless):
            nursery.start_soon(spin, X)
        await trio.sleep(1)
        with Journal() as journal:
            assert await offer(partial(with_deadline, call, 20 * CALL), 120) >= 16
        assert "spin" not in journal.counts
        nursery.cancel_scope.cancel()


@simulated
async def test_calls_that_wait_for_io_hold_nobody_up():
    def waits(g, x):
        return g.TestAwait(x, action=io)

    async def io():
        await trio.sleep(delays.pop(0))

    delays = [60] * 10 + [0] * 100
    async with open_one_device() as runtime, trio.open_nursery() as nursery:
        call = await runtime.instantiate(work(before=waits))
        nursery.start_soon(offer, partial(with_deadline, call, 100), 10)
        await trio.sleep(CALL)
        assert await offer(partial(with_deadline, call, 20 * CALL), 100) >= 17
        nursery.cancel_scope.cancel()


@simulated
async def test_calls_on_plain_devices_finish_one_by_one():
    ends = []

    async def caller():
        await call(X)
        ends.append(trio.current_time() - start)

    async with Conditions(slice_length=5, spread=3).open() as runtime:
        call = await Conditions(spread=3).instantiate(runtime, work(40))
        start = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(60):
                nursery.start_soon(caller)
    assert ends[9] <= ends[-1] / 6 / 0.8


@pytest.mark.parametrize("caller", [with_deadline, cancelled_after])
@pytest.mark.parametrize("kernels", [(3, 10), (10, 3), (10, 10)])
@pytest.mark.parametrize("gap", [0, CALL / 3])
@simulated
async def test_the_slowest_stage_of_a_pipeline_stays_at_work_on_calls_that_can_finish(
    caller, kernels, gap
):
    g = Graph()
    x = y = g.placeholder("x")
    for stage, count in enumerate(kernels):
        for number in range(count):
            y = probe(g, y, f"step_{stage}_{number}", device=f"/cpu:{stage}")
    stages = [Simulated(f"CPU:{stage}", cost={"TestCall": KERNEL}) for stage in range(2)]
    async with scheduler.open_runtime(stages) as runtime:
        call = await runtime.instantiate(g.subgraph([x], [y]))
        answered = await offer(partial(caller, call, 20 * CALL), 450 if gap else 120, gap)
    assert answered >= 0.8 * (20 + 450 * gap / CALL)


@pytest.mark.parametrize("max_runs", [1, 4])
@simulated
async def test_callers_that_wait_for_a_slot_do_not_each_get_it_too_late(max_runs):
    device = Simulated("CPU:0", cost={"TestCall": KERNEL})
    async with scheduler.open_runtime([device], max_runs=max_runs) as runtime:
        call = await runtime.instantiate(work())
        assert await offer(partial(with_deadline, call, 10 * CALL), 600, CALL / 3) >= 0.8 * 200
