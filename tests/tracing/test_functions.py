"""How a function is traced, cached, called and placed."""

import gc
import subprocess
import sys
import weakref
from collections import namedtuple

import numpy as np
import pytest

import scheduler
from scheduler.tracing.traces import MAX_TRACES
from tests.graphs import CPUS
from tests.tracing.comparing import assert_same, check, nodes_of

Point = namedtuple("Point", "x y")
X = np.arange(3, dtype=np.float32)


async def test_one_trace_for_each_structure_dtype_and_shape(runtime, traces):
    @scheduler.function
    def add(x, y=1):
        return x + y

    calls = [
        (1, (X,), {}),
        (1, (X[::-1],), {}),
        (1, (), {"x": X.astype(">f4")}),
        (2, (X[:2],), {}),
        (3, (X.astype(int),), {}),
        (4, (X, 2.0), {}),
        (4, (X,), {"y": 3.0}),
        (5, (X, np.float64(2)), {}),
        (6, (X, np.array(3.0)), {}),
    ]
    for count, args, kwargs in calls:
        result = await runtime.run(add, *args, **kwargs)
        assert len(traces) == count
        assert_same(result, add(*args, **kwargs))


async def test_the_cache_is_bounded_and_keeps_what_is_in_use(runtime, traces):
    total = scheduler.function(lambda x: x.sum() * len(x) / len(x))
    for size in range(1, MAX_TRACES + 10):
        assert await runtime.run(total, np.ones(size)) == size
        await runtime.run(total, np.ones(1))
    assert len(total._cache.by_types) == MAX_TRACES
    assert len(traces) == MAX_TRACES + 10  # One for each size, and one with the axis open.
    assert await runtime.run(total, np.ones(2)) == 2


async def test_trees_in_and_out(runtime):
    def shuffle(point, *rest, options, **more):
        return {"b": [point.y, None], "a": (Point(options["k"] * 2, rest[0][1]), more["z"], 1.5)}

    args, kwargs = (Point(X, X + 1), [None, 3]), {"options": {"k": X}, "z": 2.5}
    result = await runtime.run(scheduler.function(shuffle), *args, **kwargs)
    assert_same(result, shuffle(*args, **kwargs))
    traced, _ = scheduler.function(shuffle).select(args, kwargs)
    assert list(traced.inputs) == ["point_x", "point_y", "rest_0_1", "options_k", "z"]
    assert traced.inputs["point_x"] == scheduler.Spec("float32", (3,))
    assert traced.output_names == ["b_0", "a_0_x", "a_0_y", "a_1", "a_2"]
    assert scheduler.function(lambda x: (x, x)).select([X], {})[0].output_names == [
        "output_0",
        "output_1",
    ]


async def test_a_default_that_is_not_passed_is_plain_python(runtime):
    @scheduler.function
    def total(x, axis=0, squared=True):
        return np.sum(x * x if squared else x, axis)

    assert await runtime.run(total, X) == 5


async def test_results_are_the_callers_own(runtime):
    same = scheduler.function(lambda x: (x, x, np.ones(2)))
    for result in await runtime.run(same, X):
        assert not np.shares_memory(result, X)
        result += 1
    assert_same(await runtime.run(same, X), (X, X, np.ones(2)))


async def test_python_numbers_are_weak_as_arguments(runtime):
    await check(runtime, lambda x, k, flag: (x * k / (k + 1), x * (1 - flag)), X, 3, True)
    await check(runtime, lambda x, k: x + k, np.array([250], np.uint8), 10)
    await check(runtime, lambda x, k: x + k, np.array([250], np.uint8), -1)


async def test_methods_have_traces_for_each_instance(runtime):
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        @scheduler.function
        def apply(self, x):
            return x * self.factor

        @scheduler.function
        def twice(self, x):
            return self.apply(self.apply(x))

    two, three = Scale(np.float32(2)), Scale(np.float32(3))
    assert_same(await runtime.run(two.twice, X), X * 4)
    assert_same(await runtime.run(three.twice, X), X * 9)
    first, second = [await runtime.instantiate(two.apply) for _ in range(2)]
    assert first.handle == second.handle
    assert list(vars(two)) == ["factor"]


def test_traces_keep_neither_an_instance_nor_a_function_alive():
    class Layer:
        w = X

        @scheduler.function
        def apply(self, x):
            return self.helper(x) * self.v

        def helper(self, x):
            return x * self.w

    def loss(x):
        return (x * X).sum()

    layer = Layer()
    layer.v = X.copy()
    layer.apply.select([X], {})
    scheduler.grad(loss).select([X], {})
    gone = [weakref.ref(layer), weakref.ref(loss)]
    del layer, loss
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_a_direct_call_is_plain_numpy_on_copies():
    @scheduler.op(returns=lambda x: x)
    def double(x):
        return x * 2

    @scheduler.function
    def grow(x):
        x += 1
        with scheduler.device("CPU:7"):
            y = scheduler.while_loop(lambda x: x.sum() < 20, double, x)
        return x, scheduler.cond(y[0] > 0, np.negative, np.abs, y)

    assert_same(grow(X), (X + 1, -4 * (X + 1)))
    assert X[0] == 0


def test_a_direct_call_that_needs_a_runtime_says_so():
    @scheduler.op(returns=lambda x: x)
    async def fetch(x):
        return x

    variable = scheduler.Variable(0.0)
    for function in (lambda x: fetch(x), lambda x: variable.read(), scheduler.grad(np.sum)):
        with pytest.raises(scheduler.Error, match=r"runtime\.run"):
            scheduler.function(function)(X)


def test_device_blocks_nest_and_take_any_spelling():
    def staged(x):
        with scheduler.device("/job:localhost"):
            with scheduler.device("cpu:1"):
                x = np.sin(x)
                with scheduler.device("/device:CPU:2"):
                    x = np.cos(x)
            x = np.tanh(x)
        return -x

    assert [(node.op, str(node.device)) for node in nodes_of(staged, X)] == [
        ("Sin", "/job:localhost/device:CPU:1"),
        ("Cos", "/job:localhost/device:CPU:2"),
        ("Tanh", "/job:localhost"),
        ("Neg", ""),
    ]


async def test_a_placement_sees_ops_and_names_and_overrides_blocks(runtime):
    @scheduler.op(returns=lambda x: x)
    def lookup(x):
        return x

    @scheduler.function
    def score(x):
        with scheduler.device("CPU:1"):
            return np.tanh(np.tanh(lookup(x)))

    seen = set()
    call = await runtime.instantiate(score, placement=lambda n: seen.add((n.name, n.op)) or CPUS[2])
    assert_same(await call(X), np.tanh(np.tanh(X)))
    assert seen == {("lookup", "PythonOp"), ("Tanh", "Tanh"), ("Tanh_1", "Tanh")}
    assert "CPU_2" in call.source and "CPU_1" not in call.source


def test_importing_the_package_loads_no_tracing():
    script = "import sys, scheduler; assert not [m for m in sys.modules if '.tracing' in m]"
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_a_spec_leaves_a_saved_size_open_but_is_no_argument(runtime, tmp_path):
    @scheduler.function
    def center(rows, scale):
        return (rows - rows.mean(axis=0)) * scale

    rows = scheduler.Spec("float32", (None, 2))
    await runtime.save(center, tmp_path / "model", rows, scale=2.0)
    saved = scheduler.load(tmp_path / "model").signatures["serving_default"]
    assert saved.inputs["rows"] == rows
    for count in (1, 5):
        x = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
        outputs = await runtime.run(saved, rows=x, scale=3.0)
        np.testing.assert_array_equal(outputs["output_0"], (x - x.mean(axis=0)) * 3)
    with pytest.raises(scheduler.Error, match="not a number"):
        await runtime.run(center, rows, 2.0)
