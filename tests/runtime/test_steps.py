"""Steps, beyond the properties of promise 11: copies, saves, and calls from ops."""

import asyncio
import threading
import time
import tracemalloc

import numpy as np
import pytest
import trio

import scheduler
from devices.dtypes import INT64
from tests.graphs import Graph
from tests.simulation import fails


def incrementing(variable, then=lambda: None):
    @scheduler.function
    def step():
        variable.assign(variable.read() + 1)
        then()
        return variable.read()

    return step


@pytest.mark.parametrize("kind", ["rows", "places", "table"])
async def test_no_scatter_copies_its_table_for_a_reader_or_a_cancellation(runtime, kind):
    g, is_written, rows, count = Graph(), trio.Event(), np.array([3, 9]), 1 << 18

    async def wait():
        is_written.set()
        await trio.sleep_forever()

    if kind == "table":
        table = g.MutableHashTableV2(shared_name="t", key_dtype=INT64, value_dtype=INT64)
        g.on_load(g.LookupTableInsertV2(table, np.arange(count), np.zeros(count, INT64)))
        added = g.LookupTableInsertV2(
            table, rows, g.AddV2(g.LookupTableFindV2(table, rows, rows), rows)
        )
        found = g.LookupTableFindV2(table, np.array([9, 4, 9]), np.int64(-1))
    else:
        table = g.variable("table", INT64)
        g.on_load(g.AssignVariableOp(table, np.zeros((count, 2), INT64)))
        if kind == "rows":
            added = g.ResourceScatterAdd(table, rows, np.stack([rows, rows], 1))
        else:
            added = g.ResourceScatterNdAdd(table, [[3, 1], [9, 1]], rows)
        found = g.Max(g.ResourceGather(table, [9, 4, 9], dtype=INT64), 1)
    stuck, model = g.TestAwait(0, action=wait, after=[added]), g.model()
    add, add_and_wait, look = [
        await runtime.instantiate(model.subgraph([], fetches, targets))
        for fetches, targets in (([], [added]), ([], [stuck]), ([found], []))
    ]
    await add(), await look()
    tracemalloc.start()
    try:
        await add(), await look(), await add()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(add_and_wait)
            await is_written.wait()
            assert (await look())[0].tolist() == [27, 0, 27]
            nursery.cancel_scope.cancel()
        assert (await look())[0].tolist() == [27, 0, 27]
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


async def test_steps_that_wait_for_a_turn_leave_slots_for_readers():
    count, forever = scheduler.Variable(0), scheduler.op(returns=None)(trio.sleep_forever)
    async with scheduler.open_runtime(max_runs=4) as runtime, trio.open_nursery() as nursery:
        step = await runtime.instantiate(incrementing(count, lambda: forever()))
        for _ in range(10):
            nursery.start_soon(step)
        while runtime.statistics().callers_waiting < 6:  # noqa: ASYNC110
            await trio.sleep(0.001)
        assert await runtime.run(scheduler.function(count.read)) == 0
        nursery.cancel_scope.cancel()


def test_a_step_that_asyncio_cancels_as_its_result_arrives_leaves_nothing():
    count, has_run = scheduler.Variable(0), threading.Event()
    step = incrementing(count, scheduler.op(returns=None)(lambda: has_run.set()))

    async def main():
        async with scheduler.open_runtime() as runtime:
            await runtime.run(step)
            has_run.clear()
            task = asyncio.create_task(runtime.run(step))
            await asyncio.sleep(0)
            has_run.wait()
            while runtime.statistics().runs:  # The loop is held, so the task can't have the result.
                time.sleep(0.001)  # noqa: ASYNC251
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return await runtime.run(step)

    assert asyncio.run(main()) == 2


async def test_save_sees_the_state_before_a_step_in_progress(runtime, tmp_path):
    first, second = scheduler.Variable(0), scheduler.Variable(0)
    both = scheduler.function(lambda: first.read() * 10 + second.read())

    @scheduler.op(returns=None)
    async def save():
        await runtime.save(both, tmp_path / "model")

    await runtime.run(incrementing(first, lambda: (save(), second.assign(1))))
    saved = scheduler.load(tmp_path / "model").signatures["serving_default"]
    assert (await runtime.run(saved), await runtime.run(both)) == ({"output_0": 0}, 11)


async def test_steps_on_other_variables_overlap(runtime):
    arrived, both = [], trio.Event()

    @scheduler.op(returns=None)
    async def meet():
        arrived.append(None)
        if len(arrived) == 2:
            both.set()
        await both.wait()

    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(runtime.run, incrementing(scheduler.Variable(0), meet))
    assert len(arrived) == 2


async def test_a_reader_sees_the_step_that_its_own_op_makes(runtime):
    count = scheduler.Variable(0)

    @scheduler.op(returns=None)
    async def bump():
        await runtime.run(incrementing(count))

    assert await runtime.run(scheduler.function(lambda: (count.read(), bump(), count.read()))) == (
        0,
        None,
        1,
    )


@pytest.mark.parametrize("count", [1, 2])
async def test_ops_that_would_wait_for_their_own_steps_fail(runtime, count):
    variables, arrived, errors = [scheduler.Variable(0) for _ in range(count)], [], []
    everyone = trio.Event()

    async def call(number):
        @scheduler.op(returns=None)
        async def bump_the_next():
            arrived.append(None)
            if len(arrived) == count:
                everyone.set()
            await everyone.wait()
            await runtime.run(incrementing(variables[number - 1]))

        try:
            await runtime.run(incrementing(variables[number], bump_the_next))
        except scheduler.Error as error:
            errors.append(error.message)

    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(call, number)
    assert len(errors) == 1 and "would wait for ever" in errors[0]


async def test_closing_the_runtime_ends_the_steps_that_wait():
    forever = scheduler.op(returns=None)(trio.sleep_forever)
    step = incrementing(scheduler.Variable(0), lambda: forever())

    async def call(code):
        with fails(code):
            await instance()

    async with trio.open_nursery() as nursery, scheduler.open_runtime() as runtime:
        instance = await runtime.instantiate(step)
        for count, code in enumerate(("CANCELLED", "FAILED_PRECONDITION")):
            nursery.start_soon(call, code)
            while not runtime.statistics().runs:  # noqa: ASYNC110
                await trio.sleep(0.001)
            await trio.sleep(0.01 * count)
