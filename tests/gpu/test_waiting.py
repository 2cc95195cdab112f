"""A wait for the card holds up nothing else, and can be cancelled."""

import gc
import threading
import time

import numpy as np
import pytest
import trio

import scheduler
from devices.dtypes import FLOAT32
from devices.gpu.stream import MAX_MARKS_AHEAD, OPS_PER_MARK
from scheduler.api.runtime import process_of
from tests.graphs import Graph

X = np.arange(6, dtype=FLOAT32)


def negation():
    g = Graph()
    x = g.placeholder("x")
    return g.subgraph([x], [g.Neg(x)])


def endless_loop():
    g = Graph()
    x = g.placeholder("x")
    always = g.function(FLOAT32, name="always")(lambda f, v: True)
    step = g.function(FLOAT32, name="step")(lambda f, v: f.Neg(v))
    return g.subgraph([x], [g.while_(always, step, x)])


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110  Nothing signals these.
            await trio.sleep(0.001)


async def test_a_stalled_card_holds_up_only_what_needs_its_values(machine):
    ran = []

    @scheduler.op(returns=lambda x: x)
    def note(x):
        ran.append(x.tolist())
        return x

    @scheduler.function
    def both(x):
        y = -x
        return note(x), note(y), np.tanh(y)

    machine.is_running.clear()
    async with scheduler.open_runtime("GPU:0") as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, both, X)
        await until(lambda: ran and machine.waiting_threads and machine.launches[0, "tanh"])
        assert (await runtime.on("CPU:0").run(negation(), X))[0].tolist() == (-X).tolist()
        assert ran == [X.tolist()]
        machine.is_running.set()
    assert ran == [X.tolist(), (-X).tolist()]
    assert threading.current_thread() not in machine.waiting_threads


async def test_a_cancelled_copy_keeps_its_pinned_memory_until_it_ends(machine):
    machine.is_running.clear()
    async with scheduler.open_runtime("GPU:0") as runtime:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, negation(), X)
            await until(lambda: machine.waiting_threads)
            nursery.cancel_scope.cancel()
        assert not process_of(runtime).runs
    del runtime
    gc.collect()
    assert len(machine.pinned) == 2 and not machine.arrays
    machine.is_running.set()
    await until(lambda: not machine.pinned)


async def test_the_host_gets_only_so_far_ahead(machine):
    machine.is_running.clear()
    async with scheduler.open_runtime("GPU:0") as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, endless_loop(), X)
        await until(lambda: machine.waiting_threads)
        await trio.sleep(0.02)
        assert machine.launches.total() == OPS_PER_MARK * (MAX_MARKS_AHEAD + 1)
        nursery.cancel_scope.cancel()


async def test_an_endless_loop_stops_by_its_deadline_and_starves_nobody(gpus, cards):
    loop, negate = await gpus.instantiate(endless_loop()), await gpus.instantiate(negation())
    await negate(X)  # Which has CuPy compile the kernel.
    if cards:
        cards.launch_time = 0.001
    async with trio.open_nursery() as nursery:
        nursery.start_soon(loop, X)
        await trio.sleep(0.1)
        assert (await negate(X))[0].tolist() == (-X).tolist()
        start = time.monotonic()
        nursery.cancel_scope.cancel()
    assert (await negate(X))[0].tolist() == (-X).tolist()
    assert time.monotonic() - start < 2


async def test_runs_that_interleave_get_their_own_answers(gpus):
    negate, results = await gpus.instantiate(negation()), {}

    async def call(number):
        (results[number],) = await negate(X + number)

    async with trio.open_nursery() as nursery:
        for number in range(40):
            nursery.start_soon(call, number)
    assert all(results[n].tolist() == (-X - n).tolist() for n in range(40))


@pytest.mark.parametrize("limit", ["largest_array", "largest_pinned"])
async def test_out_of_memory_is_resource_exhausted(machine, limit):
    setattr(machine, limit, 100)
    async with scheduler.open_runtime("GPU:0") as runtime:
        with pytest.raises(scheduler.Error) as caught:
            await runtime.run(negation(), np.zeros(100, FLOAT32))
        assert (caught.value.code, caught.value.op) == (scheduler.Code.RESOURCE_EXHAUSTED, "Neg")
        assert (await runtime.run(negation(), X))[0].tolist() == (-X).tolist()
