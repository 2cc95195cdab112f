"""`max_tensor_bytes` bounds what a run holds at once, and what all runs hold together."""

import subprocess
import sys

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices import Cpu
from scheduler.api.runtime import process_of
from tests.graphs import Graph
from tests.simulation import fails

MIB = 1 << 20
LIMIT = 8 * MIB
FLOATS = MIB // 4


@scheduler.op(returns=lambda x: x)
def opaque(x):
    return x


COSTLY = {
    "a broadcast": lambda x: opaque(x[:, None] - x[None]).min(0),
    "a product": lambda x: opaque(x[:, None] @ x[None]).min(0),
    "a gather": lambda x: opaque(x[None][np.zeros_like(x, int)]).min(0),
    "native code's scratch": lambda x: np.tanh(x[:, None] * x[None]) @ np.exp(x[:, None] * x[None]),
    "an op's own array": scheduler.op(returns=lambda x: x)(lambda x: np.outer(x, x).min(0)),
}


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("kind", COSTLY)
async def test_a_call_that_would_hold_too_much_fails_alone(kind, jit, threaded):
    small, large = np.linspace(0, 1, 50, dtype=np.float32), np.ones(100_000, np.float32)
    cpus = [Cpu(threaded=threaded)]
    async with scheduler.open_runtime(cpus, max_tensor_bytes=LIMIT) as runtime:
        call = await runtime.instantiate(scheduler.function(lambda x: COSTLY[kind](x)), jit=jit)
        before = await call(small)
        with fails("RESOURCE_EXHAUSTED", "8 MiB"):
            await call(large)
        np.testing.assert_array_equal(await call(small), before)
        assert process_of(runtime).runs.memory.held == 0


@given(
    st.lists(st.tuples(st.sampled_from(["empty", "zeros", "resize", "free"]), st.integers(0, 5)))
)
def test_an_op_fails_exactly_when_its_arrays_pass_the_limit(actions):
    @scheduler.op
    def act(_):
        arrays = []
        for action, size in actions:
            if action in ("empty", "zeros"):
                arrays.append(getattr(np, action)(size * MIB, np.uint8))
            elif arrays and action == "free":
                arrays.pop()
            elif arrays:
                arrays[-1].resize(size * MIB, refcheck=False)
        return arrays

    sizes, peak = [], 0
    for action, size in actions:
        if action in ("empty", "zeros"):
            sizes.append(size)
        elif sizes and action == "free":
            sizes.pop()
        elif sizes and size != sizes[-1]:  # Both the old block and the new may be in memory.
            peak, sizes[-1] = max(peak, sum(sizes) + size), size
        peak = max(peak, sum(sizes))
    with scheduler.open_blocking_runtime(max_tensor_bytes=LIMIT + MIB // 2) as runtime:
        function = scheduler.function(lambda x: act(x))
        if peak * MIB > LIMIT:
            with fails("RESOURCE_EXHAUSTED", "max_tensor_bytes"):
                runtime.run(function, 0)
        else:
            assert [a.size // MIB for a in runtime.run(function, 0)] == sizes


async def test_strings_count_for_more_than_their_pointers():
    g = Graph()
    n = g.placeholder("n", np.dtype(np.int32))
    texts = g.subgraph([n], [g.AsString(g.Range(0, n, 1))])
    async with scheduler.open_runtime(max_tensor_bytes=LIMIT) as runtime:
        assert (await runtime.run(texts, 2))[0].tolist() == [b"0", b"1"]
        with fails("RESOURCE_EXHAUSTED", "8 MiB"):
            await runtime.run(texts, LIMIT // 32)


async def test_a_step_that_is_refused_its_memory_leaves_nothing():
    calls = scheduler.Variable(np.int64(0))

    @scheduler.function
    def step(x):
        calls.assign(calls.read() + 1)
        return calls.read() + COSTLY["a broadcast"](x + calls.read()).sum()

    async with scheduler.open_runtime(max_tensor_bytes=LIMIT) as runtime:
        with fails("RESOURCE_EXHAUSTED"):
            await runtime.run(step, np.ones(10_000))
        assert await runtime.run(step, np.ones(1)) == 1


async def test_what_a_caller_keeps_counts_against_no_later_call():
    async with scheduler.open_runtime(max_tensor_bytes=LIMIT) as runtime:
        call, x = await runtime.instantiate(scheduler.function(lambda x: x + 1)), np.ones(FLOATS)
        kept = [await call(x) for _ in range(20)]
        kept.clear()
        with fails("RESOURCE_EXHAUSTED", "8 MiB"):
            await call(np.ones(5 * FLOATS))


async def test_runs_together_hold_twice_the_limit_and_small_ones_are_never_refused():
    go_on = trio.Event()

    @scheduler.op(returns=lambda x: x)
    async def wait(x):
        await go_on.wait()
        return x

    holds, large = scheduler.function(lambda x: wait(x + 1)), np.ones(LIMIT // 8 - 1000)
    async with scheduler.open_runtime(max_tensor_bytes=LIMIT) as runtime:
        call = await runtime.instantiate(holds, jit=False)
        go_on.set()
        await call(large)
        go_on = trio.Event()
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(call, large)
            await trio.testing.wait_all_tasks_blocked(0.05)
            with fails("UNAVAILABLE", "Other calls"):
                await call(large)
            double = scheduler.function(lambda x: x * 2)
            assert (await runtime.run(double, np.ones(50_000)) == 2).all()
            go_on.set()
        await call(large)


def test_weights_larger_than_the_limit_are_restored_packed_and_saved(tmp_path):
    w = scheduler.Variable(np.full((2048, 2048), 0.5, np.float32))
    dense, x = scheduler.function(lambda x: x @ w.read()), np.ones((8, 2048), np.float32)
    with scheduler.open_blocking_runtime(max_tensor_bytes=LIMIT) as runtime:
        assert (runtime.run(dense, x) == 1024).all()
        runtime.save(dense, tmp_path / "m", x)
        [y] = runtime.run(
            scheduler.load(tmp_path / "m").signatures["serving_default"], x=x
        ).values()
        assert (y == 1024).all()


def test_results_outlive_the_runtime_and_the_interpreters_shutdown():
    script = """
import numpy as np, scheduler
with scheduler.open_blocking_runtime(max_tensor_bytes=1 << 20) as runtime:
    np.kept = runtime.run(scheduler.function(lambda x: x + 1), np.ones(1000))
assert np._core.multiarray.get_handler_name(np.kept) == "trioflow"
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1G", True])
async def test_a_bad_limit_is_refused(limit):
    with fails("INVALID_ARGUMENT", "max_tensor_bytes"):
        async with scheduler.open_runtime(max_tensor_bytes=limit):
            pass
