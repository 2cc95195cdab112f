"""Which nodes become native: those in TensorFlow 1's control flow, but not ragged arithmetic."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import trio
from hypothesis import given

import scheduler
from devices.dtypes import BOOL, INT64
from scheduler.compiler import outlining
from scheduler.compiler.churn import CALLS_BEFORE_BINDING, FREE_BINDINGS
from scheduler.compiler.fallbacks import NEW_SHAPES
from scheduler.compiler.stages import Setting
from tests.evaluator import Evaluator
from tests.graphs import CPUS, Graph
from tests.native.lowered import assert_close, floats
from tests.strategies import examples

X, W = floats(64, 128), floats(128, 128) / 11


def layers(g, x, w):
    return g.Tanh(g.MatMul(g.Reshape(g.Relu(g.MatMul(x, w)), [-1, 128]), w))


def in_a_branch(g, x, flag):
    return g.switch_cond(flag, lambda x, w: layers(g, x, w), lambda x, _: g.Neg(x), x, g.const(W))


def in_a_loop(g, x, flag):
    def body(n, x, w):
        return g.AddV2(n, 1), layers(g, x, w)

    limit = g.Select(flag, 3, 0)
    return g.frame_loop(
        lambda n, x, w, m: g.Less(n, m), lambda *a: body(*a[:3]), [0, x], [W, limit]
    )


def in_a_loop_in_a_branch(g, x, flag):
    def loop(x, flag):
        return in_a_loop(g, x, flag)[1]

    return g.switch_cond(flag, loop, lambda x, _: x, x, flag)


@pytest.mark.parametrize("build", [in_a_branch, in_a_loop, in_a_loop_in_a_branch])
async def test_products_in_tensorflow_1s_control_flow_are_native(runtime, build):
    g = Graph()
    feeds = [g.placeholder("x"), g.placeholder("flag", BOOL)]
    fetches = build(g, *feeds)
    call = await runtime.instantiate(g.subgraph(feeds, fetches))
    for flag in map(np.array, (False, True, False, True)):
        expected = Evaluator(g.definition()).run(dict(zip(feeds, (X, flag), strict=True)), fetches)
        for result, wanted in zip(await call(X, flag), expected, strict=True):
            assert_close(result, wanted, 1e-5)
        assert "MatMul" not in {fallback.op for fallback in call.fallbacks}


async def test_a_small_cell_in_a_loop_of_tensorflow_1s_is_native(runtime):
    g = Graph()
    x, w = g.placeholder("x"), W[:8, :8]
    _, y = g.frame_loop(
        lambda n, *_: g.Less(n, 5),
        lambda n, x, w: (g.AddV2(n, 1), g.Tanh(g.MatMul(x, w))),
        [0, x],
        [w],
    )
    call, expected = await runtime.instantiate(g.subgraph([x], [y])), X[:1, :8]
    for _ in range(5):
        expected = np.tanh(expected @ w)
    assert_close((await call(X[:1, :8]))[0], expected, 1e-5)
    assert "MatMul" not in {fallback.op for fallback in call.fallbacks}


@given(examples())
def test_any_graph_gives_the_evaluators_results_with_all_that_can_be_native(example):
    async def run():
        async with scheduler.open_runtime(CPUS) as runtime:
            return await runtime.run(example.step(example.graph.model()), *example.feeds.values())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Setting, "however_small", True)
        patch.setattr(outlining, "MIN_NODES", 1)
        results = trio.run(run)
    for result, wanted in zip(results, example.expected(), strict=True):
        assert_close(np.asarray(result), np.asarray(wanted), 1e-3)


async def test_small_integer_shapes_that_keep_changing_stay_on_numpy_until_they_recur(runtime):
    g = Graph()
    x = y = g.placeholder("x", INT64)
    for _ in range(8):
        y = g.Maximum(g.Sub(y, x), g.Neg(y))
    call = await runtime.instantiate(g.subgraph([x], [y]))

    async def reasons(length):
        lengths = np.arange(length) - 3
        (wanted,) = Evaluator(g.definition()).run({x: lengths}, [y])
        assert_close(*await call(lengths), wanted, 0)
        return {fallback.reason for fallback in call.fallbacks}

    for length in range(2, 2 + FREE_BINDINGS):
        assert not await reasons(length)
    for _ in range(CALLS_BEFORE_BINDING - 1):
        assert await reasons(50) == {NEW_SHAPES}
    assert not await reasons(50)
    assert not await reasons(100_000)


async def test_a_large_matrix_by_a_vector_has_the_bits_of_its_parts():
    generator = np.random.default_rng(0)
    a, r = (generator.standard_normal(shape, np.float32) for shape in [(2103, 1001), 1001])
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(scheduler.function(lambda a, r: a @ r))
        whole = await call(a, r)
        assert not call.fallbacks
        parts = [await call(part, r) for part in np.split(a, 3)]
    np.testing.assert_array_equal(whole, np.concatenate(parts))
    np.testing.assert_allclose(whole, a @ r, atol=1e-3)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="It is only for Linux.")
def test_a_worker_that_leaves_its_callers_core_may_use_it_again():
    a, before = floats(400, 400), set(Path("/proc/self/task").iterdir())
    with scheduler.open_blocking_runtime() as runtime:
        call = runtime.instantiate(scheduler.function(lambda a, b: a @ b))
        for _ in range(20):
            assert_close(call(a, a + 1), a @ (a + 1), 1e-3)
            time.sleep(0.02)  # The workers go to sleep, and may wake on any core.
        for thread in set(Path("/proc/self/task").iterdir()) - before:
            assert os.sched_getaffinity(int(thread.name)) == os.sched_getaffinity(0)
