"""An axis whose size varies is traced open, where that changes nothing."""

import numbers
from contextlib import suppress

import numpy as np
import pytest

import scheduler
from scheduler import Spec
from scheduler.compiler import outlining
from scheduler.compiler.stages import Setting
from tests.simulation import bits, fails
from tests.tracing import expressions
from tests.tracing.comparing import assert_same, plainly


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def attend(query, keys, values):
    weights = np.exp(keys @ query / np.sqrt(keys.shape[-1]))
    return (weights / weights.sum()) @ values, np.concatenate([keys, query[None]])


async def test_a_growing_cache_is_traced_three_times(runtime, traces):
    traced = scheduler.function(attend)
    for length in range(1, 40):
        args = noise(8), noise(length, 8), noise(length, 5)
        assert_same(await runtime.run(traced, *args), attend(*args))
    assert len(traces) == 3  # For one row, for two, and for any number.


def swallowing(x):
    try:
        return x * int(x.shape[0])
    except Exception:
        return x


NEEDS_THE_SIZE = {
    "len": lambda x: x / len(x),
    "branch": lambda x: x + 1 if x.shape[0] > 3 else x - 1,
    "loop": lambda x: sum(row for row in x),
    "table": lambda x: x * {n: n % 3 for n in range(99)}[x.shape[0]],
    "text": lambda x: x + len(f"{x.shape[0]}") + len(str(x.shape)),
    "getattr": lambda x: x + callable(getattr(x.shape[0], "bit_length", None)),
    "caught refusal": swallowing,
    "large integer": lambda x: x * (2 ** x.shape[0] / 2.0**70),
}


@pytest.mark.parametrize("name", NEEDS_THE_SIZE)
async def test_code_that_needs_a_size_is_traced_for_each(runtime, name, traces):
    traced = scheduler.function(NEEDS_THE_SIZE[name])
    for rows in (2, 3, 5, 70, 12):
        assert_same(await runtime.run(traced, noise(rows, 2)), NEEDS_THE_SIZE[name](noise(rows, 2)))
    assert len(traces) == 6  # One of them with the axis open.


@pytest.mark.parametrize("kind", [int, numbers.Integral, float])
async def test_an_open_size_is_an_int_to_whoever_asks(runtime, traces, kind):
    traced = scheduler.function(lambda x: isinstance(x.shape[0], kind) + 2 * np.isscalar(x.size))
    for rows in (2, 3, 5):
        assert await runtime.run(traced, noise(rows)) == 2 + (kind is not float)
    assert len(traces) == 2


async def test_one_axis_may_be_open_and_another_not(runtime, traces):
    traced = scheduler.function(lambda x: x.sum(0) / len(x))
    for rows, columns in [(2, 4), (3, 5)] + [(3, columns) for columns in range(6, 30)]:
        x = noise(rows, columns)
        assert_same(await runtime.run(traced, x), x.sum(0) / rows)
    assert len(traces) == 4


async def test_shapes_that_do_not_fit_are_still_an_error(runtime):
    add = scheduler.function(lambda x, y: x + y)
    for size in (2, 3):
        await runtime.run(add, noise(size), noise(size))
    with fails("INVALID_ARGUMENT") as caught:
        await runtime.run(add, noise(4), noise(5))
    assert "test_open_axes.py" in caught.value.source


async def test_a_call_gives_the_same_bits_whatever_came_before(runtime):
    w = noise(96, 96).astype(np.float32)

    def layers(x):
        x = np.tanh(x @ w)
        x = (x - x.mean(0)) / x.std(-1, keepdims=True)
        return np.exp(x.reshape(x.shape[0], 2, -1)).sum(1), (x @ x.T).max(0)

    arrays = [noise(rows, 96).astype(np.float32) for rows in (3, 70, 200, 5)]
    seasoned = scheduler.function(lambda x: layers(x))
    for x in arrays:
        fresh = await runtime.run(scheduler.function(lambda x: layers(x)), x)
        assert bits(await runtime.run(seasoned, x)) == bits(fresh)


@pytest.mark.parametrize("expression", expressions.EXPRESSIONS)
async def test_every_expression_is_right_with_open_axes_as_native_code(
    runtime, expression, monkeypatch
):
    monkeypatch.setattr(Setting, "however_small", True)
    monkeypatch.setattr(outlining, "MIN_NODES", 1)
    function, names = expressions.as_function(expression)
    values = expressions.inputs(expressions.smooth)
    args = [values[name] for name in names]
    try:
        expected = plainly(function, *args)
    except (ValueError, TypeError, IndexError, ArithmeticError):
        return
    traced = scheduler.function(function)
    doubled = [np.tile(x, [1 + (n > 1) for n in x.shape]) if np.ndim(x) else x for x in args]
    with suppress(scheduler.Error):  # It need only show that the sizes vary.
        traced.select(doubled, {})
    call = await runtime.instantiate(traced)
    assert_same(await call(*args), expected, zero_signs=False)
    assert not [f for f in call.fallbacks if "could not be compiled" in f.reason]


async def test_instantiate_takes_specs(runtime, traces):
    @scheduler.function
    def affine(x, terms):
        return x * terms["scale"] + terms["shift"]

    terms = {"scale": Spec("float32", (3,)), "shift": 0.0}
    call = await runtime.instantiate(affine, Spec("float32", (None, 3)), terms=terms)
    assert call.plan.nodes and len(traces) == 1
    for rows in (0, 1, 4):
        result = await call(np.ones((rows, 3)), {"shift": 0.5, "scale": [1, 2, 3]})
        assert result.dtype == np.float32 and result.tolist() == [[1.5, 2.5, 3.5]] * rows
    assert len(traces) == 1
    with fails("INVALID_ARGUMENT", r"'x' .* must be float32\[\?, 3\], but its shape is \[2, 4\]"):
        await call(np.ones((2, 4)), {"shift": 0.5, "scale": [1, 2, 3]})
    with fails("INVALID_ARGUMENT", "was instantiated for other arguments"):
        await call(np.ones((2, 3)))


async def test_a_misspelt_option_is_named(runtime):
    with fails("INVALID_ARGUMENT", "targett"):
        await runtime.instantiate(scheduler.function(lambda x: x), targett="CPU:1")
    with fails("INVALID_ARGUMENT", "targett"):
        await runtime.instantiate(
            scheduler.load("examples/digits").signatures["serving_default"], targett="CPU:1"
        )
