"""A call that writes variables on several workers is one step."""

import numpy as np
import trio

import scheduler
from scheduler.api.runtime import process_of
from tests.cluster.helpers import A, B, eventually, on_shared_runtime, open_transactions


def pair():
    """A step and a reader of two variables, on a worker each, with a pause in between."""
    first, second = scheduler.Variable(np.zeros(3)), scheduler.Variable(np.zeros(3))

    @scheduler.op(returns=None)
    async def pause(seconds):
        await trio.sleep(seconds)

    @scheduler.function
    def step(seconds):
        with scheduler.device(A):
            first.assign(count := first.read() + 1)
        pause(seconds)
        with scheduler.device(B):
            second.assign(second.read() + 1)
        return count[0]

    @scheduler.function
    def look(seconds):
        with scheduler.device(A):
            one = first.read()
        pause(seconds)
        with scheduler.device(B):
            return one[0], second.read()[0]

    return step, look


@on_shared_runtime
async def test_steps_are_whole_or_absent_and_readers_see_between_them(runtime, tmp_path):
    step, look = pair()
    counts = [await runtime.run(step, 0.0)]
    await runtime.run(look, 0.0)

    async def stepper(number):
        with trio.move_on_after(0.01 * number if number % 3 == 0 else 100):
            counts.append(await runtime.run(step, 0.02 if number % 3 == 0 else 0.001))

    async def reader(number):
        await trio.sleep(0.004 * number)
        earlier = len(counts)
        one, other = await runtime.run(look, 0.01)
        assert one == other >= earlier

    async with trio.open_nursery() as nursery:
        for number in range(30):
            nursery.start_soon(stepper, number)
            nursery.start_soon(reader, number)
    assert sorted(counts) == list(range(1, len(counts) + 1))
    assert await runtime.run(look, 0.0) == (len(counts), len(counts))

    async def are_forgotten():
        processes = [runtime.on(device).device.process for device in (A, B)]
        return not any(
            [await process_of(runtime).workers.ask(p, open_transactions) for p in processes]
        )

    await eventually(are_forgotten)


@on_shared_runtime
async def test_save_sees_all_workers_before_a_step_in_progress(runtime, tmp_path):
    first, second = scheduler.Variable(0), scheduler.Variable(0)
    is_halfway = trio.Event()

    @scheduler.op(returns=None)
    async def stop():
        is_halfway.set()
        await trio.sleep_forever()

    @scheduler.function
    def step():
        for variable, device in ((first, A), (second, B)):
            with scheduler.device(device):
                variable.assign(1)
        stop()

    both = scheduler.function(lambda: first.read() + second.read())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, step)
        await is_halfway.wait()
        await runtime.save(both, tmp_path / "model")
        nursery.cancel_scope.cancel()
    saved = scheduler.load(tmp_path / "model").signatures["serving_default"]
    assert (await runtime.run(saved), await runtime.run(both)) == ({"output_0": 0}, 0)


@on_shared_runtime
async def test_a_loop_on_a_worker_that_polls_sees_a_step(runtime):
    waiting, polls, data = scheduler.Variable(True), scheduler.Variable(0), scheduler.Variable(0)

    @scheduler.function
    def wait(is_a_step):
        def poll(n):
            if is_a_step:
                polls.assign(polls.read() + 1)
            return n + 1

        with scheduler.device(A):
            scheduler.while_loop(lambda n: waiting.read(), poll, 0)
        with scheduler.device(B):
            return data.read()

    @scheduler.function
    def set_to(is_waiting, value):
        with scheduler.device(A):
            waiting.assign(is_waiting)
            polls.assign(0)
        with scheduler.device(B):
            data.assign(value)

    async def finish():
        await trio.sleep(0.3)
        await runtime.run(set_to, False, 7)

    for is_a_step in (False, True):
        await runtime.run(set_to, True, 0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(finish)
            assert await runtime.run(wait, is_a_step) == 7
