"""When batches start, who may join them, and how they end."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import numpy as np
import pytest
import trio

import scheduler
from devices import Simulated
from scheduler import Batching, Code, Spec
from tests.batching.calls import at_once, counting_runs, rows
from tests.simulation import fails, simulated

ROWS = Spec("float32", (None, 6))
FOREVER = 10**12


def recording(sizes, wait=None):
    """A function that doubles rows in an op, which notes how many it is given."""

    def double(x):
        sizes.append(len(x))
        return 2 * x

    async def double_later(x):
        doubled = double(x)
        await wait(x)
        return doubled

    op = scheduler.op(returns=ROWS, rowwise=True)(double_later if wait else double)
    return scheduler.function(lambda x: op(x))


def sleeping(seconds):
    async def sleep(x):
        await trio.sleep(seconds(x))

    return sleep


def assert_doubled(outcomes, xs):
    np.testing.assert_array_equal(np.concatenate(outcomes), 2 * np.concatenate(xs))


@pytest.mark.parametrize("examples", [(), (ROWS,), rows(1)])
@simulated
async def test_calls_that_come_together_fill_batches_and_a_lone_call_does_not_wait(examples):
    sizes, xs = [], rows(*[1] * 10)
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(
            recording(sizes), *examples, batching=Batching(max_batch_size=4)
        )
        await call(xs[0])
        assert_doubled(await at_once(call, xs), xs)
    assert sorted(sizes) == [1, 2, 4, 4] and trio.current_time() == 0


def test_under_asyncio():
    sizes, xs = [], rows(1, 2, 1, 4)
    function = recording(sizes, lambda _: asyncio.sleep(0))

    async def main():
        async with scheduler.open_runtime() as runtime:
            batching = Batching(max_batch_size=8, batch_timeout_micros=FOREVER)
            call = await runtime.instantiate(function, batching=batching)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call(xs[0]), 0.05)
            return await asyncio.wait_for(asyncio.gather(*map(call, xs)), 60)

    assert_doubled(asyncio.run(main()), xs)
    assert sizes == [8]


def test_from_blocking_threads():
    sizes, xs = [], rows(1, 2, 1, 4)
    with scheduler.open_blocking_runtime() as runtime, ThreadPoolExecutor(4) as pool:
        batching = Batching(max_batch_size=8, batch_timeout_micros=10 * 10**6)
        call = runtime.instantiate(recording(sizes), batching=batching)
        assert_doubled([*pool.map(call, xs)], xs)
    assert sizes == [8] and call.why_not_batched is None


@simulated
async def test_a_timeout_takes_at_most_half_of_a_callers_time():
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(recording([]), batching=Batching(batch_timeout_micros=8e6))
        await call(*rows(1))
        assert trio.current_time() == 8
        with trio.fail_after(2):
            await call(*rows(1))
        assert trio.current_time() == 9


@pytest.mark.parametrize(
    ("at_once_at_most", "sizes", "end"), [(None, [1] * 4, 13), (1, [1, 3], 20)]
)
@simulated
async def test_a_batch_that_waits_holds_up_the_next_only_if_asked(at_once_at_most, sizes, end):
    seen = []
    async with scheduler.open_runtime() as runtime, trio.open_nursery() as nursery:
        function = recording(seen, sleeping(lambda _: 10))
        batching = Batching(num_batch_threads=at_once_at_most)
        call = await runtime.instantiate(function, batching=batching)
        for x in rows(1, 1, 1, 1):
            nursery.start_soon(call, x)
            await trio.sleep(1)
    assert seen == sizes and trio.current_time() == pytest.approx(end, abs=0.01)


@simulated
async def test_a_batch_grows_while_the_device_is_busy_with_the_last():
    function = scheduler.function(lambda x: -x)
    async with scheduler.open_runtime([Simulated("CPU:0", cost=lambda _: 10)]) as runtime:
        call = await runtime.instantiate(function, batching=Batching())
        with counting_runs() as runs:
            async with trio.open_nursery() as nursery:
                for x in rows(*[1] * 8):
                    nursery.start_soon(call, x)
                    await trio.sleep(1)
    assert len(runs) == 3  # A lone call, the first batch, and all the rest.


@simulated
async def test_calls_join_only_if_all_else_agrees():
    captured = {"shift": np.zeros(6, np.float32)}
    function = scheduler.function(lambda x, scale, w: (x @ w) * scale + captured["shift"])
    (x, w), eye = rows(1, 6), np.eye(6, dtype=np.float32)
    calls = [(x, 2.0, w), (x, 3.0, w), (x, 2.0, -w), (x, 2.0, eye)]
    calls += [(x, scale, w.copy()) for x, scale, w in calls]
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(function, batching=Batching(batch_timeout_micros=2e6))
        with counting_runs() as runs:
            async with trio.open_nursery() as nursery:

                async def later():
                    await trio.sleep(1)
                    captured["shift"] = np.ones(6, np.float32)
                    np.testing.assert_allclose(await call(x, 2.0, eye), 2 * x + 1)

                nursery.start_soon(later)
                outcomes = await at_once(call, calls)
    np.testing.assert_allclose(outcomes, [(x @ w) * scale for x, scale, w in calls], atol=1e-5)
    assert len(runs) == 5


@simulated
async def test_large_arrays_agree_if_they_are_the_same_memory():
    function, (x,) = scheduler.function(lambda x, w: x @ w.T), rows(1)
    (both,) = rows(4000)
    calls = [(x, both[:2000]), (x, both[2000:]), (x, both[:2000]), (x, both[::2])]
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(function, batching=Batching(batch_timeout_micros=1e6))
        with counting_runs() as runs:
            outcomes = await at_once(call, calls)
    np.testing.assert_allclose(outcomes, [x @ w.T for x, w in calls], atol=1e-5)
    assert len(runs) == 3


@simulated
async def test_a_step_is_never_batched_and_the_log_says_so_once(caplog):
    count = scheduler.Variable(0)

    @scheduler.function
    def counted(x):
        count.assign(count.read() + 1)
        return x * 0 + count.read()

    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(counted, batching=Batching())
        assert sorted(y[0, 0] for y in await at_once(call, rows(1, 1, 1))) == [1, 2, 3]
    assert "has an effect" in call.why_not_batched and __file__ in call.why_not_batched
    assert [record.getMessage() for record in caplog.records] == [
        f"A call of 'counted' is not batched. {call.why_not_batched}"
    ]


@pytest.mark.parametrize("count", [0, 5])
@simulated
async def test_a_call_with_no_rows_or_too_many_runs_at_once(count):
    async with scheduler.open_runtime() as runtime:
        batching = Batching(max_batch_size=4, batch_timeout_micros=FOREVER)
        call = await runtime.instantiate(recording([]), batching=batching)
        assert (await call(*rows(count))).shape == (count, 6)
    assert trio.current_time() == 0 and "from 1 to 4 rows" in call.why_not_batched


@pytest.mark.parametrize("failure", [ValueError, SystemExit])
@simulated
async def test_a_failure_is_found_by_halving_the_batch(failure):
    sizes, xs = [], rows(*[1] * 16)

    async def fail(x):
        if xs[5][0, 0] in x:
            raise failure

    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(recording(sizes, fail), ROWS, batching=Batching())
        await at_once(call, rows(1))
        outcomes = await at_once(call, xs)
    assert type(outcomes.pop(5)) is failure
    assert_doubled(outcomes, xs[:5] + xs[6:])
    assert sorted(sizes[1:]) == [1, 1, 2, 2, 4, 4, 8, 8, 16]


@simulated
async def test_an_op_that_gives_too_few_rows_mixes_no_answers():
    first = scheduler.op(returns=ROWS, rowwise=True)(lambda x: x[:1])
    function, xs = scheduler.function(lambda x: first(x)), rows(1, 1, 1)
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(function, batching=Batching(batch_timeout_micros=1e6))
        np.testing.assert_array_equal(await at_once(call, xs), xs)


@simulated
async def test_the_rest_start_again_if_an_op_is_stuck_on_the_rows_of_one_who_left():
    stuck, *xs = rows(1, 1, 1)
    function = recording([], sleeping(lambda x: 1e9 if stuck[0, 0] in x else 0))

    async def impatient():
        with trio.move_on_after(3):
            await call(stuck)

    async with scheduler.open_runtime() as runtime, trio.open_nursery() as nursery:
        batching = Batching(max_batch_size=3, batch_timeout_micros=1e6)
        call = await runtime.instantiate(function, batching=batching)
        nursery.start_soon(impatient)
        assert_doubled(await at_once(call, xs), xs)
    assert trio.current_time() == 6


@simulated
async def test_ops_call_a_batched_instance_with_their_own_slots():
    sizes, xs = [], rows(1, 1, 1, 1, 1)

    @scheduler.op(returns=ROWS)
    async def ask(x):
        await trio.sleep(2)
        return await inner(x)

    async def from_outside():
        await trio.sleep(1)
        await inner(xs[4])  # It waits for a slot, which must not hold up the ops' batch.

    async with scheduler.open_runtime(max_runs=4) as runtime, trio.open_nursery() as nursery:
        inner = await runtime.instantiate(recording(sizes), batching=Batching())
        outer = await runtime.instantiate(scheduler.function(lambda x: ask(x)))
        nursery.start_soon(from_outside)
        with trio.fail_after(100):
            assert_doubled(await at_once(outer, xs[:4]), xs[:4])
    assert sizes == [4, 1]


@simulated
async def test_a_batchs_op_may_call_its_own_instance():
    async def recurse(x):
        if x.max() < 3:
            await call(x + 1)

    sizes = []
    async with scheduler.open_runtime() as runtime:
        batching = Batching(num_batch_threads=1)
        call = await runtime.instantiate(recording(sizes, recurse), ROWS, batching=batching)
        with trio.fail_after(100):
            await at_once(call, [np.ones((1, 6), np.float32)] * 2)
    assert sizes == [2, 2, 2]


@simulated
async def test_a_batch_sees_only_the_context_that_its_members_share():
    service, user, seen = ContextVar("service"), ContextVar("user", default=None), []

    async def look(_):
        seen.append((service.get(), user.get()))

    async def as_user(x):
        user.set(id(x))
        await call(x)

    service.set("search")
    async with scheduler.open_runtime() as runtime:
        batching = Batching(batch_timeout_micros=1e6)
        call = await runtime.instantiate(recording([], look), batching=batching)
        await at_once(as_user, rows(1, 1))
    assert seen == [("search", None)]


@simulated
async def test_the_queue_of_batches_can_be_bounded():
    async with scheduler.open_runtime() as runtime:
        batching = Batching(batch_timeout_micros=1e6, max_enqueued_batches=2)
        call = await runtime.instantiate(scheduler.function(lambda x: -x), batching=batching)
        outcomes = await at_once(call, [np.ones((1, width)) for width in (1, 2, 3)])
        assert [y.code for y in outcomes if isinstance(y, scheduler.Error)] == [Code.UNAVAILABLE]
        assert (await call(np.ones((1, 4)))).sum() == -4


@pytest.mark.parametrize("micros", [0, FOREVER])
@simulated
async def test_closing_the_runtime_ends_a_batch_that_waits_or_runs(micros):
    outcomes = []

    async def callers():
        outcomes.extend(await at_once(call, rows(1, 1, 1)))

    async with trio.open_nursery() as nursery, scheduler.open_runtime() as runtime:
        function = recording([], sleeping(lambda _: math.inf))
        call = await runtime.instantiate(function, batching=Batching(batch_timeout_micros=micros))
        nursery.start_soon(callers)
        await trio.sleep(1)
    assert ["closed" in str(outcome) for outcome in outcomes] == [True] * 3


async def test_batching_must_be_the_class(runtime):
    with fails("INVALID_ARGUMENT", "must be a scheduler.Batching"):
        await runtime.instantiate(recording([]), batching=True)
    with fails("INVALID_ARGUMENT", "max_batch_size must be at least 1"):
        Batching(max_batch_size=0)


@simulated
async def test_a_map_of_a_batched_instance_is_batched():
    sizes, xs = [], rows(*[1] * 40)
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(recording(sizes), ROWS, batching=Batching())
        async with call.map(xs, limit=20) as results:
            assert_doubled([y async for y in results], xs)
    assert len(sizes) <= 6


@simulated
async def test_a_stream_is_never_batched():
    @scheduler.function
    def echo(x):
        scheduler.send(1)
        return x

    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(echo, batching=Batching(batch_timeout_micros=FOREVER))
        async with call.stream(*rows(1)) as stream:
            assert [value async for value in stream] == [1]
        with pytest.raises(scheduler.Error, match="stream"):
            await call(*rows(1))
    assert "StreamSend" in call.why_not_batched
