"""Promise 16: no member of a batch affects another, and the batch ends with its last member."""

import itertools

import numpy as np
import trio
from attrs import frozen
from hypothesis import strategies as st

import scheduler
from scheduler import Batching, Code, Spec
from tests.promises.properties import on_each_kind
from tests.simulation import PATIENCE, Interruption, Journal, all_tasks, assert_idle, patience
from tests.strategies import interruptions

ROWS = Spec("float64", (None, 2))
POISON = -1


@scheduler.op(returns=ROWS, rowwise=True)
def vet(x):
    if (x == POISON).any():
        raise scheduler.Error(Code.OUT_OF_RANGE, "A row is poisoned.")
    return x


@scheduler.op(returns=ROWS, rowwise=True)
async def fetch(x):
    await trio.sleep(5)
    return x


@scheduler.function
def computes(x, scale):
    return np.cumsum(vet(x) * scale, axis=1), scale + 1


@scheduler.function
def waits(x, scale):
    return vet(fetch(x)) * scale, scale + 1


@scheduler.function
def mixes(x, scale):
    return x - x.sum() * scale, scale + 1


ANSWERS = {
    computes: lambda x, scale: np.cumsum(x * scale, axis=1),
    waits: lambda x, scale: x * scale,
    mixes: lambda x, scale: x - x.sum() * scale,
}


@frozen
class Caller:
    rows: int
    scale: float
    delay: int
    is_poisoned: bool
    interruption: Interruption | None


CALLERS = st.builds(
    Caller,
    rows=st.integers(1, 3),
    scale=st.sampled_from([2.0, 2.0, 3.0]),
    delay=st.sampled_from([0, 0, 1, 7]),
    is_poisoned=st.sampled_from([False, False, False, True]),
    interruption=st.none() | interruptions("task", "deadline"),
)
SETTINGS = st.builds(
    Batching,
    max_batch_size=st.sampled_from([1000, 4, 2]),
    batch_timeout_micros=st.sampled_from([3 * 10**6, 0]),
    num_batch_threads=st.sampled_from([None, 1]),
)


@on_each_kind(st.sampled_from([*ANSWERS]), st.lists(CALLERS, min_size=3, max_size=8), SETTINGS)
async def test_16_each_caller_gets_what_it_would_get_alone(function, callers, batching, how):
    arrays = []

    async def call(number, caller):
        x = 10.0 * number + np.arange(2 * caller.rows).reshape(-1, 2)
        x[-1, -1] = POISON if caller.is_poisoned else x[-1, -1]
        await trio.sleep(caller.delay)
        point = caller.interruption or Interruption("probe", 0)  # No probe is ever met.
        outcome = await point.call(Journal(), instance, x, caller.scale)
        if outcome is None:
            assert caller.interruption
        elif caller.is_poisoned and function is not mixes:
            assert outcome is Code.OUT_OF_RANGE
        else:
            assert outcome[0].tolist() == ANSWERS[function](x, caller.scale).tolist()
            assert outcome[1] == caller.scale + 1
            assert outcome[0].flags.owndata  # A view would keep the others' rows within reach.
            arrays.extend((x, *outcome))

    async with how.open() as runtime:
        instance = await how.instantiate(runtime, function, batching=batching, jit=False)
        tasks = all_tasks()
        with patience():
            async with trio.open_nursery() as nursery:
                for number, caller in enumerate(callers):
                    nursery.start_soon(call, number, caller)
        assert all_tasks() == tasks
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


@on_each_kind(
    st.lists(st.integers(200, 300) | st.just(PATIENCE // 2), min_size=2, max_size=4),
    st.integers(0, 12),
)
async def test_16_a_batch_has_its_latest_deadline_and_ends_with_its_last_member(
    deadlines, passes, how
):
    seen, scopes, running = [], [trio.CancelScope(deadline=d) for d in deadlines], trio.Event()

    @scheduler.op(returns=ROWS, rowwise=True)
    async def hang(x):
        seen.append((len(x), trio.current_effective_deadline()))
        running.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)

    async def call(scope):
        with scope:
            await instance(np.ones((1, 2)))

    async with how.open() as runtime:
        function = scheduler.function(lambda x: hang(x))
        batching = Batching(max_batch_size=len(scopes), batch_timeout_micros=10**12)
        instance = await how.instantiate(runtime, function, batching=batching, jit=False)
        tasks = all_tasks()
        with patience():
            async with trio.open_nursery() as nursery:
                for scope in scopes:
                    nursery.start_soon(call, scope)
                await running.wait()
                for scope in scopes:
                    for _ in range(passes):
                        await trio.lowlevel.checkpoint()
                    scope.cancel()
        assert_idle(runtime)
        assert all_tasks() == tasks
    assert seen[0] == (len(scopes), max(deadlines))
