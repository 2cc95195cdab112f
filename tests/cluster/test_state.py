"""Variables on workers are read, assigned, restored and pickled from outside."""

import copy

import numpy as np
import pytest
import trio

import scheduler
from scheduler.api.runtime import process_of
from tests.cluster.helpers import A, B, on_shared_runtime, reader
from tests.export.samples import counter
from tests.state.test_reading import doubling, paused_step


def homes(instance):
    return {str(node.device) for node in instance.plan.nodes if node.op == "VarHandleOp"}


@on_shared_runtime
async def test_a_restored_variable_still_goes_to_the_worker_that_first_uses_it(runtime, tmp_path):
    await runtime.save([scheduler.Variable(np.full(50_000, n)) for n in (1, 2, 3)], tmp_path)
    variables = [scheduler.Variable(np.zeros(50_000, int)) for _ in range(3)]

    async def firsts(variables):
        return [value[0] for value in await runtime.read(variables)]

    await runtime.restore(tmp_path, variables)
    assert await firsts(variables) == [1, 2, 3]
    for variable, device in zip(variables, (A, B), strict=False):
        await (double := await runtime.instantiate(doubling(variable, device)))()
        assert homes(double) == {device}
    assert await firsts(variables) == [2, 4, 3]
    assert await firsts(await trio.to_thread.run_sync(copy.deepcopy, variables)) == [2, 4, 3]
    with pytest.raises(scheduler.Error, match=r"is on a worker.*to_thread"):
        copy.deepcopy(variables)
    await runtime.restore(tmp_path, variables)
    await double()
    assert await firsts(variables) == [1, 4, 3]


@on_shared_runtime
async def test_an_assignment_in_flight_is_not_lost_to_a_first_use(runtime):
    pair, unplaced = [scheduler.Variable(0), scheduler.Variable(0)], scheduler.Variable(1)
    step, reached, go_on = paused_step(pair, B)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, step)
        await reached.wait()
        nursery.start_soon(runtime.assign, [pair, unplaced], [[10, 20], 30])
        while not process_of(runtime).runs.isolation._lines:  # noqa: ASYNC110
            await trio.sleep(0.01)
        await runtime.run(reader(unplaced, A))
        go_on.set()
    await runtime.run(doubling(unplaced, A))
    assert await runtime.read([pair, unplaced]) == [[10, 20], 60]


@on_shared_runtime
async def test_a_loaded_models_variable_on_a_worker(runtime):
    count = counter(10)
    variable = count.model.variables["count"]
    await runtime.assign(variable, await runtime.read(variable) + 1)
    call = await runtime.instantiate(count, placement=lambda node: B)
    assert await call(step=1) == {"total": 12} and homes(call) == {B}
    await runtime.assign(variable, await runtime.read(variable) * 2)
    assert await call(step=1) == {"total": 25}
