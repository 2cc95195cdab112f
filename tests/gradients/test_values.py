"""`value_and_grad`, `has_aux` and `stop_gradient`."""

from types import SimpleNamespace

import numpy as np
import pytest

import scheduler
from scheduler import grad, stop_gradient, value_and_grad

X = np.array([1.0, -2.0, 3.0], np.float32)


def cubes(x):
    return np.sum(x**3)


def with_metrics(x, scale):
    return cubes(x) * scale, {"best": x.argmax(), "twice": [2 * x, None], "scale": scale, "n": 3}


async def test_each_form_gives_its_own_results(runtime):
    value, gradient = await runtime.run(value_and_grad(cubes), X)
    assert value == 20 and value.dtype == np.float32 and gradient.tolist() == [3, 12, 27]
    assert (await runtime.run(grad(cubes), X)).tolist() == [3, 12, 27]

    wanted = with_metrics(X, 2.0)
    both = value_and_grad(with_metrics, (0, 1), has_aux=True)
    np.testing.assert_equal(await runtime.run(both, X, 2.0), (wanted, (6 * X**2, 20)))
    got = await runtime.run(grad(with_metrics, has_aux=True), X, 2.0)
    np.testing.assert_equal(got, (6 * X**2, wanted[1]))


async def test_the_function_runs_once_and_its_aux_needs_no_gradient(runtime):
    calls = scheduler.Variable(0)
    rounded = scheduler.op(returns=lambda x: x)(lambda x: np.round(x / 2))

    def loss(x):
        calls.assign(calls.read() + 1)
        return cubes(x), (rounded(x), "label", 0.5)

    @scheduler.function
    def step(x):
        (value, (halves, label, weak)), gradient = value_and_grad(loss, has_aux=True)(x)
        assert label == "label"
        return value, halves * weak, gradient, calls.read()

    got = await runtime.run(step, X)
    np.testing.assert_equal(got, (20, [0, -0.5, 1], 3 * X**2, 1))
    assert got[1].dtype == np.float32


async def test_the_aux_may_hold_an_ops_python_object(runtime):
    report = scheduler.op(lambda x: SimpleNamespace(largest=x.max()))
    loss = value_and_grad(lambda x: (cubes(x), stop_gradient(report(x))), has_aux=True)
    (value, aux), _ = await runtime.run(loss, X)
    assert value == 20 and aux == SimpleNamespace(largest=3)


async def test_the_value_and_the_aux_can_be_differentiated_in_turn(runtime):
    def looped(x):
        power = scheduler.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x), (0, x))[1]
        return power.sum(), np.sin(x)

    def outer(x):
        (value, sines), gradient = value_and_grad(looped, has_aux=True)(x)
        return value + sines.sum() + gradient.sum()

    x = X.astype(np.float64)
    got = await runtime.run(grad(outer), x)
    np.testing.assert_allclose(got, 3 * x**2 + np.cos(x) + 6 * x)


async def test_a_stopped_value_is_a_constant_in_gradients_of_any_order(runtime):
    def loss(x):
        held = stop_gradient({"x": x, "rest": (2, x > 0)})
        return np.sum(x**2 * held["x"] * held["rest"][0])

    assert await runtime.run(scheduler.function(loss), X) == loss(X) == 40
    np.testing.assert_equal(await runtime.run(grad(loss), X), 4 * X**2)
    np.testing.assert_equal(await runtime.run(grad(lambda x: grad(loss)(x).sum()), X), 4 * X)


async def test_a_stopped_value_may_come_from_an_op_with_no_gradient(runtime):
    cubed = scheduler.op(returns=lambda x: x)(lambda x: x**3)
    straight_through = grad(lambda x: np.sum((x + stop_gradient(cubed(x) - x)) ** 2))
    np.testing.assert_equal(await runtime.run(straight_through, X), 2 * X**3)


async def test_a_stopped_value_is_a_copy_of_the_same_kind(runtime):
    def change(x, rate):
        held = stop_gradient(x)
        held += 1
        return x, held * stop_gradient(rate)

    for x, held in (change(X, 0.5), await runtime.run(scheduler.function(change), X, 0.5)):
        assert x.tolist() == [1, -2, 3] and held.tolist() == [1, -0.5, 2]
        assert held.dtype == np.float32


async def test_a_saved_function_still_stops_its_gradient(runtime, tmp_path):
    inner = scheduler.function(lambda x: x * stop_gradient(x))
    await runtime.save(inner, tmp_path, X)
    loaded = scheduler.load(tmp_path).signatures["serving_default"]
    np.testing.assert_equal(await runtime.run(grad(lambda x: loaded(x=x)["output_0"].sum()), X), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (grad(cubes, has_aux=True), "returns a pair .* but 'cubes' returns array"),
        (grad(lambda x: (x.sum(), x, x), has_aux=True), r"returns \(array, array, array\)"),
        (value_and_grad(lambda x: (x, x), has_aux=True), r"one float scalar.*float32\[3\]"),
        (value_and_grad(lambda x: (x.sum(), x)), "Pass has_aux=True"),
        (grad(lambda x: stop_gradient(SimpleNamespace(x=x)).x.sum()), "got a SimpleNamespace"),
    ],
)
async def test_a_wrong_result_is_an_error_with_the_users_line(runtime, function, message):
    with pytest.raises(scheduler.Error, match=message) as raised:
        await runtime.run(function, X)
    assert __file__ in raised.value.source
