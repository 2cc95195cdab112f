"""cond, while_loop, Variable and grad, alone and inside one another."""

import numpy as np
import pytest

import scheduler
from scheduler import cond, grad, while_loop
from tests.graphs import CPUS
from tests.tracing.comparing import assert_same, check, check_gradient

X = np.array([0.5, -1.0, 2.0], np.float32)


@pytest.mark.parametrize("k", [0, 3])
async def test_branches_and_bodies_capture_outer_tracers(runtime, k):
    def function(x, k):
        y = x * 2

        def step(state):
            i, totals = state
            chosen = cond(
                i % 2,
                lambda v: {"a": v + y, "b": 1},
                lambda v: {"b": x[0], "a": v * k},
                totals["a"],
            )
            return i + 1, {"b": totals["b"] + chosen["b"] * x[1], "a": chosen["a"]}

        return while_loop(lambda state: state[0] < k, step, (0, {"a": x, "b": x[0]}))[1]["a"]

    await check(runtime, function, X, k)


async def test_python_numbers_in_the_state_take_the_bodys_dtype(runtime):
    def function(x):
        def step(state):
            i, total, _ = state
            total += x[i]
            return i + 1, total, i >= 2

        return while_loop(lambda state: ~state[2], step, (0, 0, False))

    result = await runtime.run(scheduler.function(function), X)
    assert_same(result, (3, np.float32(1.5), True))


async def test_a_state_may_change_a_size_that_depends_on_data(runtime):
    def shrink(x):
        return while_loop(lambda v: v.size > 1, lambda v: v[v > v.min()], x)

    await check(runtime, shrink, X)


async def test_only_the_branch_that_is_taken_runs(runtime):
    pick = scheduler.function(lambda x, i: cond(i < len(x), lambda: x[i], lambda: -1.0))
    assert [await runtime.run(pick, X, i) for i in (2, 3)] == [2, -1]


async def test_bodies_obey_their_devices(runtime):
    def step(x):
        with scheduler.device("CPU:2"):
            return x * 2

    @scheduler.function
    def grow(x):
        return while_loop(lambda x: x < 10, lambda x: cond(x > 0, step, abs, x), x)

    call = await runtime.instantiate(grow)
    assert await call(-1.0) == 16
    assert "CPU_2" in call.source


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x[:2]), r"float32\[3\] and .* float32\[2\]"),
        (lambda x: cond(True, lambda: [x], lambda: [x > 0]), r"at \[0\] and if_false bool"),
        (lambda x: cond(True, lambda: x, lambda: (x, x)), r"returns \(array, array\), but"),
        (lambda x: cond(x > 0, lambda: x, lambda: x), r"one truth value, not bool\[3\]"),
        (lambda x: cond(True, x, x), "are functions"),
        (lambda x: while_loop(np.any, lambda s: s.astype(int), x), r"returns int64\[3\]"),
        (lambda x: while_loop(np.any, lambda s: s + x, 0.0), r"returns float32\[3\]"),
        (lambda x: while_loop(lambda s: True, lambda s: {"b": x}, {"a": x}), "one structure"),
        (lambda x: while_loop(lambda s: s > 0, lambda s: s, x), "one truth value"),
        (lambda x: grad(np.sin)(x), r"one float scalar, but 'sin' returns float32\[3\]"),
        (lambda x: grad(lambda x: (x[0], x))(x), r"returns \(array, array\)"),
        (lambda x: grad(np.sum)(x > 0), "with respect to floats"),
        (lambda x: grad(np.sum, 1)(x), "argnums=1"),
        (lambda x: scheduler.Variable(0), "Make it outside"),
    ],
)
async def test_mistakes(runtime, function, message):
    with pytest.raises(scheduler.Error, match=message) as caught:
        await runtime.run(scheduler.function(function), X)
    assert caught.value.source == f"{__file__}:{function.__code__.co_firstlineno}"


async def test_each_runtime_has_its_own_value(runtime):
    initial = np.zeros(2, np.float32)
    total = scheduler.Variable(initial)
    initial += 9

    @scheduler.function
    def add(x):
        total.assign(total.read() + x)

    read = scheduler.function(total.read)
    await runtime.run(add, 1)
    await runtime.run(add, np.ones(2))
    async with scheduler.open_runtime() as other:
        assert_same(await other.run(read), np.zeros(2, np.float32))
    assert_same(await runtime.run(read), np.full(2, 2, np.float32))


async def test_a_variable_stays_on_the_device_that_first_uses_it(runtime):
    count = scheduler.Variable(0)

    def bump_on(name):
        def bump():
            with scheduler.device(name):
                count.assign(count.read() + 1)
                return count.read()

        return scheduler.function(bump)

    calls = [await runtime.instantiate(bump_on(name)) for name in ("CPU:1", "CPU:2", "CPU:0")]
    assert [await call() for call in calls] == [1, 2, 3]
    assert "CPU_1" in calls[2].source


@pytest.mark.parametrize("seed", range(4))
async def test_reads_and_assigns_keep_program_order(runtime, seed):
    v = scheduler.Variable(1.0)

    def triple(i):
        v.assign(v.read() * 3)
        return i + 1

    def loss(x):
        y = x * v.read()
        v.assign(v.read() + 1)
        return y * v.read()

    @scheduler.function
    def program(x):
        first = v.read()
        v.assign(2)
        cond(x > 0, lambda: v.assign(v.read() + 1), lambda: None)
        second = cond(x > 0, v.read, lambda: x)
        while_loop(lambda i: v.read() < 20, triple, 0)
        slope = grad(loss)(x)
        last = v.read()
        v.assign(-1)
        return last, slope, second, first

    rng = np.random.default_rng(seed)
    call = await runtime.instantiate(program, placement=lambda node: CPUS[rng.integers(3)])
    assert await call(1.0) == (28, 27 * 28, 3, 1)
    assert (await call(1.0))[-1] == -1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros(3, int), "shape is"),
        (np.ones(2, np.float32), "astype"),
        (np.full(2, 1.5), "can't"),
    ],
)
async def test_an_assignment_is_checked(runtime, value, message):
    variable = scheduler.Variable(np.zeros(2, int))
    with pytest.raises(scheduler.Error, match=message):
        await runtime.run(scheduler.function(lambda x: variable.assign(x)), value)


async def test_a_gradient_has_its_arguments_structure(runtime):
    def loss(params, x, scale=2):
        return scale * np.sum(params["w"][0] * x) ** 2 + params["b"]

    params = {"w": [X, X], "b": 1.0}
    slope = 4 * np.sum(X * X) * X
    by_params = {"w": [slope, np.zeros_like(X)], "b": 1.0}
    assert_same(await runtime.run(grad(loss), params, X), by_params)
    assert_same(await runtime.run(grad(loss, (-1, 0)), params, X), (slope, by_params))
    assert_same(await runtime.run(grad(loss, 1), params, X, scale=1), slope / 2)


async def test_grad_of_one_function_is_traced_once(runtime, traces):
    class Model:
        def loss(self, x):
            return x * x

    model = Model()
    for function in (model.loss, scheduler.function(model.loss), lambda x: model.loss(x)):
        assert grad(function) == grad(function) != grad(function, (0,))
        for x in (1.0, 2.0):
            assert await runtime.run(grad(function), x) == 2 * x
    await runtime.run(grad(model.loss), 1.0)
    assert len(traces) == 3


async def test_gradients_nest_and_close_over_tracers(runtime):
    assert await runtime.run(grad(grad(grad(np.sin))), 0.5) == pytest.approx(-np.cos(0.5))
    confusable = grad(lambda x: x * grad(lambda y: x * y * y)(x))  # Of 2 x**3.
    assert await runtime.run(confusable, 2.0) == 24


async def test_a_function_made_in_a_trace_sees_its_variables_rebound(runtime):
    @scheduler.function
    def iterate(x):
        w = np.ones(3, np.float32)
        slope = grad(lambda x: np.sum(x * x * w))
        for _ in range(2):
            w = slope(x)
        return w

    assert_same(await runtime.run(iterate, X), 4 * X * X)


async def test_second_gradients_through_loops_and_branches(runtime):
    def power(x, n):
        def step(state):
            return state[0] + 1, cond(state[0] > 0, lambda y: y * x, np.sin, state[1])

        return while_loop(lambda state: state[0] < n, step, (0, x))[1]

    await check_gradient(runtime, power, 0.7, 3)
    curvature = 2 * np.sin(0.7) + 4 * 0.7 * np.cos(0.7) - 0.49 * np.sin(0.7)
    assert await runtime.run(grad(grad(power)), 0.7, 3) == pytest.approx(curvature)


async def test_softplus_has_its_gradient_at_zero(runtime):
    assert await runtime.run(grad(lambda x: np.logaddexp(0, x)), 0.0) == 0.5
