"""`map`, as a user meets it under trio, asyncio and blocking code."""

import asyncio
import itertools
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import trio

import scheduler
from tests.simulation import fails

scale = scheduler.function(lambda x, by=2: x * by)


async def collect(block):
    async with block as results:
        return [value.tolist() async for value in results]


async def test_an_item_is_the_argument_or_a_tuple_or_a_dict_of_them(runtime):
    items = [np.arange(2), (np.arange(2), 3), {"by": 4, "x": np.arange(2)}]
    assert await collect(runtime.map(scale, items)) == [[0, 2], [0, 3], [0, 4]]
    instance = await runtime.instantiate(scale)
    assert await collect(runtime.map(instance, np.eye(2, dtype=int))) == [[2, 0], [0, 2]]
    assert await collect(instance.map([])) == []


def test_under_asyncio_the_source_runs_on_the_callers_loop_and_may_wait_for_results():
    async def main():
        asked, got = asyncio.Queue(), []

        async def source():
            while (item := await asked.get()) < 100:
                yield item

        asked.put_nowait(1)
        async with scheduler.open_runtime() as runtime, runtime.map(scale, source()) as results:
            async for value in results:
                got.append(int(value))
                asked.put_nowait(int(value))
        return got

    assert asyncio.run(main()) == [2, 4, 8, 16, 32, 64, 128]


def test_blocking_code_reads_its_source_on_its_own_thread():
    with scheduler.open_blocking_runtime() as runtime, closing(sqlite3.connect(":memory:")) as db:
        with runtime.map(scale, db.execute("values (1, 5), (2, 6)")) as results:
            assert [*results] == [5, 12]
        with runtime.instantiate(scale).map(itertools.count(), limit=3) as results:
            assert [*itertools.islice(results, 50)] == [*range(0, 100, 2)]
        assert runtime.statistics().runs == ()


async def test_a_generator_may_reuse_its_buffer(runtime):
    def frames(buffer):
        for number in range(40):
            buffer[:] = number
            yield buffer

    assert await collect(runtime.map(scale, frames(np.zeros(1)))) == [[2 * n] for n in range(40)]


async def test_failures_come_in_their_places(runtime):
    def items():
        yield from [1, (1, 2, 3), 3]
        raise OSError("The disk has gone.")

    async with runtime.map(scale, items()) as results:
        assert await anext(results) == 2
        with fails("INVALID_ARGUMENT") as caught:
            await anext(results)
        assert "item 1 of the map" in caught.value.__notes__[0]
        assert await anext(results) == 6
        with pytest.raises(OSError, match="disk"):
            await anext(results)
        assert await anext(results, "ended") == "ended"


async def test_calls_overlap_up_to_the_limit(runtime, autojump_clock):
    @scheduler.op(returns=lambda x: x)
    async def wait(x):
        await trio.sleep(x)
        return x

    f, start = scheduler.function(lambda x: wait(x)), trio.current_time()
    assert len(await collect(runtime.map(f, [1] * 12, limit=4))) == 12
    assert trio.current_time() - start == pytest.approx(3)
    assert await collect(runtime.map(f, [3, 1, 2], ordered=False)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("function", "items", "limit", "why"),
    [(scale, [], 0, "limit"), (scale, 3, 1, "iterable"), (abs, [], 1, "not a function")],
)
async def test_bad_arguments_are_refused(runtime, function, items, limit, why):
    with fails("INVALID_ARGUMENT", why):
        await collect(runtime.map(function, items, limit=limit))
