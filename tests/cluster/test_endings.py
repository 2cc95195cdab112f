"""However a call across workers ends, it ends everywhere, and leaves nothing behind."""

import asyncio
import gc
import os
import signal
import sys
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile

import numpy as np
import pytest
import trio

import scheduler
from scheduler.api.runtime import process_of
from tests.cluster.helpers import (
    PATIENCE,
    A,
    B,
    allocated_blocks,
    chain,
    endless_loop,
    eventually,
    holdings,
    on_shared_runtime,
    reader,
    until_no_parts,
)
from tests.simulation import fails

ONE = np.float32(1)


@asynccontextmanager
async def own_runtime(**options):
    cluster = scheduler.RayCluster({"worker": 2}, start_timeout=PATIENCE, **options)
    with trio.fail_after(2 * PATIENCE):
        async with scheduler.open_runtime(cluster=cluster) as runtime:
            yield runtime


@pytest.fixture
def tally(tmp_path):
    return tmp_path / "tally"


async def until_counting(tally):
    async def has_grown():
        return tally.exists() and tally.stat().st_size > 2

    await eventually(has_grown)


@pytest.mark.parametrize("target", [A, B, "CPU:0"])
@on_shared_runtime
async def test_a_cancelled_loop_stops_on_every_worker(runtime, target, tally):
    counter = scheduler.Variable(0)
    read = reader(counter)
    await runtime.run(read)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.on(target).run, endless_loop(counter, tally), ONE)
        await until_counting(tally)
        nursery.cancel_scope.cancel()
    await until_no_parts(runtime)
    count = tally.stat().st_size
    assert await runtime.run(read) == 0
    assert tally.stat().st_size == count


@on_shared_runtime
async def test_the_first_failure_cancels_the_other_workers_ops(runtime, tmp_path):
    @scheduler.op(returns=lambda x: x)
    async def wait(x):
        (tmp_path / "begun").touch()
        try:
            await trio.sleep_forever()
        finally:
            (tmp_path / "unwound").touch()

    @scheduler.op(returns=lambda x: x)
    async def fail(x):
        await eventually(trio.Path(tmp_path / "begun").exists)
        raise KeyError("first")

    @scheduler.function
    def both(x):
        with scheduler.device(A):
            waited = wait(x)
        with scheduler.device(B):
            return waited + fail(x)

    with pytest.raises(KeyError, match="first"):
        await runtime.run(both, ONE)
    await eventually(trio.Path(tmp_path / "unwound").exists)
    await until_no_parts(runtime)


@on_shared_runtime
async def test_5000_concurrent_calls_each_get_their_own_ending_and_memory_levels_off(runtime):
    table = np.arange(5000, dtype=np.float32)

    @scheduler.function
    def look_up(x, index):
        with scheduler.device(A):
            y = x + 1
        with scheduler.device(B):
            return y * np.take(table, index)

    call = await runtime.instantiate(look_up)
    endings = {}

    async def one(number):
        x = np.full(40_000 if number % 100 == 0 else 4, number, np.float32)
        with trio.move_on_after(number / 5000 if number % 7 == 0 else PATIENCE):
            try:
                result = await call(x, np.int32(-9999 if number % 11 == 0 else number))
                endings[number] = (result == np.float32(number + 1) * table[number]).all()
            except scheduler.Error as error:
                endings[number] = number % 11 == 0 and error.code.name == "INVALID_ARGUMENT"

    async def blocks_after(calls):
        endings.clear()
        async with trio.open_nursery() as nursery:
            for number in range(calls):
                nursery.start_soon(one, number)
        assert all(endings.values())
        assert {number for number in range(calls) if number % 7} <= endings.keys()
        endings.clear()
        await until_no_parts(runtime)
        gc.collect()
        theirs = [
            await process_of(runtime).workers.ask(worker, allocated_blocks) for worker in (1, 2)
        ]
        return np.array([sys.getallocatedblocks(), *theirs])

    first = await blocks_after(2000)
    # A call that left even one object behind would show.
    assert (await blocks_after(5000) - first < 2500).all()
    assert not process_of(runtime).workers.parts


async def test_a_killed_worker_is_unavailable_then_replaced_but_its_updates_are_lost(ray, tmp_path):
    counter, weights = scheduler.Variable(0), scheduler.Variable(np.full(50_000, 7.0))
    async with own_runtime() as runtime:
        read = await runtime.instantiate(reader(weights))
        assert (await read() == 7).all()
        assert await runtime.run(chain, ONE) == 4
        pid = (await holdings(runtime, B)).pid
        await runtime.run(reader(counter))

        async def interrupted(counter, tally):
            with fails("UNAVAILABLE", "died") as caught:
                await runtime.on(A).run(endless_loop(counter, tally), ONE)
            assert caught.value.device == B

        async with trio.open_nursery() as nursery:
            for own in (counter, scheduler.Variable(0, "second"), scheduler.Variable(0, "third")):
                nursery.start_soon(interrupted, own, tmp_path / own.name)
                await until_counting(tmp_path / own.name)
            os.kill(pid, signal.SIGKILL)
        while True:  # Deadlines too short for the replacement don't keep it from coming.
            with trio.move_on_after(0.05):
                assert await runtime.run(chain, ONE) == 4
                break
        assert (await read() == 7).all()
        assert (await holdings(runtime, B)).pid != pid
        for _ in range(2):
            with fails("DATA_LOSS", f"updates to '{counter.name}' were lost") as caught:
                await runtime.run(reader(counter))
            assert caught.value.device == B
        await runtime.unload(counter)
        assert await runtime.run(reader(counter)) == 0
        await until_no_parts(runtime)


async def test_a_frozen_worker_is_unavailable_and_a_busy_one_is_not(ray, tally):
    timeout = 5

    @scheduler.op(returns=lambda x: x)
    def hold_the_gil(x):
        end = time.monotonic() + timeout + 2
        all(takewhile(end.__gt__, iter(time.monotonic, None)))  # With no bytecode.
        return x

    counter = scheduler.Variable(0)
    async with own_runtime(timeout=timeout) as runtime, trio.open_nursery() as nursery:
        pid = (await holdings(runtime, B)).pid
        await runtime.run(reader(counter))

        async def interrupted():
            with fails("UNAVAILABLE", r"no sign of life for (5|10) s") as caught:
                await runtime.run(endless_loop(counter, tally), ONE)
            assert caught.value.device == B

        nursery.start_soon(interrupted)
        await until_counting(tally)
        os.kill(pid, signal.SIGSTOP)
        with trio.move_on_after(0.1) as deadline:  # Which does not wait for the worker.
            await runtime.run(chain, ONE)
        assert deadline.cancelled_caught
        assert await runtime.on(A).run(scheduler.function(lambda x: hold_the_gil(x)), ONE) == 1
    await eventually(partial(_is_gone, pid))


async def _is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


async def test_closing_ends_the_calls_and_leaves_no_actor_or_object(ray, tally):
    actors, weights = ray.util.list_named_actors(), scheduler.Variable(np.ones(1_000_000))
    counter = scheduler.Variable(0)

    async def interrupted():
        with fails("CANCELLED", "closed"):
            await runtime.run(endless_loop(counter, tally), ONE)

    async with trio.open_nursery() as nursery, own_runtime() as runtime:
        result = await runtime.run(reader(weights))
        pids = [(await holdings(runtime, device)).pid for device in (A, B)]
        await runtime.run(reader(counter))
        nursery.start_soon(interrupted)
        await until_counting(tally)
        assert _store_bytes(ray) >= result.nbytes
    assert sorted(ray.util.list_named_actors()) == sorted(actors)
    assert ray.is_initialized()  # It is the user's.
    for pid in pids:
        await eventually(partial(_is_gone, pid))

    async def is_empty():
        return _store_bytes(ray) < result.nbytes

    await eventually(is_empty)


def _store_bytes(ray):
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats.object_store_bytes_used


async def test_a_worker_that_cannot_start_is_unavailable(ray):
    cluster = scheduler.RayCluster({"rare": {"resources": {"unobtainium": 1}}}, start_timeout=1)
    with fails("UNAVAILABLE", "/job:rare/replica:0/task:0.*did not start within 1 s"):
        async with scheduler.open_runtime(cluster=cluster):
            pass


def test_a_deadline_covers_the_start(ray):
    actors = ray.util.list_named_actors()
    cluster = scheduler.RayCluster({"rare": {"resources": {"unobtainium": 1}}}, start_timeout=1e6)

    async def open_one():
        async with scheduler.open_runtime(cluster=cluster):
            pass

    async def under_trio():
        with trio.fail_after(0.5):
            await open_one()

    with pytest.raises(trio.TooSlowError):
        trio.run(under_trio)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(open_one(), 0.5))
    assert sorted(ray.util.list_named_actors()) == sorted(actors)
