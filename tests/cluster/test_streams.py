"""A stream whose loop, sends and receives are on workers."""

import numpy as np
import trio

import scheduler
from tests.cluster.helpers import A, B, on_shared_runtime

NUMBER = scheduler.Spec("int64", ())


@on_shared_runtime
async def test_values_keep_their_order_across_workers_and_steps_end_at_each(runtime):
    total = scheduler.Variable(np.int64(0))

    def step(state):
        with scheduler.device(A):
            total.assign(total.read() + state[1])
            scheduler.send(total.read())
        with scheduler.device(B):
            scheduler.send(-state[1])
            return scheduler.recv(NUMBER)

    @scheduler.function
    def relay():
        with scheduler.device(B):
            scheduler.while_loop(lambda state: state[0], step, scheduler.recv(NUMBER))

    with trio.fail_after(60):
        async with runtime.stream(relay) as stream:
            for number in range(1, 41):
                await stream.send(number)
            got = [await stream.receive() for _ in range(80)]
            assert await runtime.run(scheduler.function(lambda: total.read())) == 820
    assert got == [value for n in range(1, 41) for value in (n * (n + 1) // 2, -n)]
    assert runtime.statistics().runs == ()


@on_shared_runtime
async def test_a_function_whose_target_is_a_worker_streams_and_maps(runtime):
    def twice(x):
        scheduler.send(x)
        return 2 * x

    instance = await runtime.instantiate(scheduler.function(twice), target=A)
    async with instance.stream(3) as stream:
        assert ([value async for value in stream], stream.result) == ([3], 6)
    negate = await runtime.instantiate(scheduler.function(lambda x: -x), target=B)
    async with negate.map(range(30)) as results:
        assert [value async for value in results] == [-n for n in range(30)]
