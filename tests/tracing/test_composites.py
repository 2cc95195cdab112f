"""One call of NumPy in the place of a function's ops, and the benchmark that times them all."""

import re

import numpy as np
import pytest
from scipy import special

import scheduler
from benchmarks import numpy_cases
from scheduler.tracing.lowering import attributes, dispatch, ufunc_methods
from tests.tracing.comparing import assert_same

RNG = np.random.default_rng(0)


def test_the_benchmark_has_a_case_for_everything_that_can_be_traced():
    text = "\n".join(numpy_cases.CASES)
    paths = re.findall(r"\b(?:np|special)(?:\.\w+)+", text)
    called = {eval(path, {"np": np, "special": special}) for path in paths}
    assert dispatch.LOWERINGS.keys() - called == set()
    assert ufunc_methods._LOWERINGS.keys() - {f.__name__ for f in called} == set()
    assert attributes.ATTRIBUTES.keys() - {*re.findall(r"(?:\b[a-z]|\))\.(\w+)", text)} == set()


async def test_native_code_keeps_small_work_and_loops_and_leaves_the_rest(runtime):
    def best(x):
        return np.argmax(np.clip(np.tanh(x * 2 + 1), -0.5, 0.9) * x, 1)

    def in_a_loop(x):
        start = 0, np.zeros(len(x), int, like=x)
        return scheduler.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, best(x + s[0])), start)

    x = RNG.standard_normal((300, 200))
    for function, left in (best, ["argmax"]), (in_a_loop, []):
        call = await runtime.instantiate(scheduler.function(function))
        result = await call(x)
        assert [node for node, op, _ in call.fallbacks if op == "NumPy"] == left
        assert_same(result if left else result[1], best(x if left else x + 1))


@pytest.mark.parametrize("jit", [False, True])
async def test_many_positions_in_a_vector(runtime, jit):
    def shuffled(x, positions):
        y = x.copy()
        y[positions] = x[::-1]
        np.subtract.at(y, positions, 1)
        wrapped = np.take(x, positions * 3, mode="wrap"), positions % -7
        return y, x[positions], np.nonzero(x.reshape(50, 4, -1) > 0), wrapped

    x, positions = RNG.standard_normal(20_000), RNG.integers(-20_000, 20_000, 20_000)
    call = await runtime.instantiate(scheduler.function(shuffled), jit=jit)
    assert_same(await call(x, positions), shuffled(x, positions))
    with pytest.raises(scheduler.Error, match=r"(?s)20000.*test_composites\.py"):
        await call(x, np.full_like(positions, 20_000))


async def test_a_trace_does_not_grow_with_its_windows(runtime):
    traced, _ = scheduler.function(np.convolve).select((np.ones(100_000), np.ones(500)), {})
    constants = [node for node in traced.concrete({}).body.graph.nodes if node.op == "Const"]
    assert sum(node.attrs["value"].nbytes for node in constants) < 1000


async def test_a_reshaped_result_is_the_callers_alone(runtime):
    @scheduler.function
    def shapes(x):
        y = x * 2
        return y.reshape(2, -1), y, y.reshape(-1, 2), x.reshape(2, -1), y[:2]

    x = np.arange(4.0)
    results = await runtime.run(shapes, x[:])
    for number, result in enumerate(results):
        assert result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in (x, *results[:number]))


async def test_a_product_with_its_own_transpose(runtime):
    def products(x):
        y = np.tanh(x * 2 + 1)
        return y @ y.T, y.T @ y, y.T[:300] @ y

    x = RNG.standard_normal((260, 70))
    assert_same(await runtime.run(scheduler.function(products), x), products(x))
