"""A weight is held once, whoever reads it, and comes back whole when it is asked for."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices.dtypes import FLOAT32, INT32
from devices.shapes import Shape
from devices.weights import Weight
from scheduler.compiler.native.packing import Packed, Packing
from scheduler.compiler.native.views import View
from tests.graphs import Graph
from tests.native.lowered import assert_close, floats
from tests.simulation import bits

W = floats(1501, 1000)
(FROZEN := W.copy()).flags.writeable = False


@pytest.fixture
def held():
    """How many copies of W have been allocated since it was first called, and are still held."""
    tracemalloc.start()
    sizes = []

    def count():
        gc.collect()
        large = (trace.size for trace in tracemalloc.take_snapshot().traces)
        sizes.append(sum(size for size in large if size >= W.nbytes // 2))
        return round((sizes[-1] - sizes[0]) / W.nbytes)

    yield count
    tracemalloc.stop()


@pytest.fixture(scope="module")
def functions():
    return functions_of_a_model(scatters=False)


def functions_of_a_model(*, scatters):
    g = Graph()
    x, ids, v = (
        g.placeholder("x"),
        g.placeholder("ids", INT32),
        g.variable("w", shape=Shape(W.shape)),
    )
    one = g.placeholder("one", shape=(1, 1000))
    g.on_load(g.AssignVariableOp(v, W))
    rows = g.Neg(g.Neg(g.Abs(g.ResourceGather(v, ids, dtype=FLOAT32))))
    products = [
        g.MatMul(x, g.read(v), transpose_b=True),
        g.MatMul(one, g.Transpose(g.read(v), [1, 0])),
    ]
    whole = g.read(v)
    writes = [g.ResourceScatterUpdate(v, [2], np.ones((1, 1000), FLOAT32))] if scatters else [whole]
    model = g.model()
    return {
        "product": model.subgraph([x], products[:1]),
        "one row": model.subgraph([one], products[1:]),
        "rows": model.subgraph([ids], [rows]),
        "whole": model.subgraph([], [whole]),
        "write": model.subgraph([], [], writes),
    }


@pytest.mark.parametrize("writes", [False, True])
async def test_a_read_that_nothing_uses_keeps_no_original(runtime, held, writes):
    g = Graph()
    x, v, count = g.placeholder("x"), g.variable("w", shape=Shape(W.shape)), g.variable("count")
    g.on_load(g.AssignVariableOp(v, W))
    product = g.MatMul(x, g.read(v), transpose_b=True)
    targets = [g.read(v), *[g.AssignVariableOp(count, np.float32(1))] * writes]
    function = g.model().subgraph([x], [product], targets)
    held()
    for rows in (8, 9):
        await multiply(runtime, function, rows)
    assert held() == 1


async def multiply(runtime, function, rows, w=W):
    x = floats(rows, 1000)
    assert_close((await runtime.run(function, x))[0], x @ w.T, 1e-5)


async def look_up(runtime, function):
    ids = np.arange(1500, 0, -3, dtype=INT32)
    assert bits(await runtime.run(function, ids)) == bits([abs(W[ids])])


@pytest.mark.parametrize("looks_up_first", [False, True])
async def test_every_shape_and_function_shares_one_copy(runtime, functions, held, looks_up_first):
    held()
    if looks_up_first:
        await look_up(runtime, functions["rows"])
    for rows in (1, 2, 7, 30):
        await multiply(runtime, functions["product"], rows)
    await multiply(runtime, functions["one row"], 1)
    await look_up(runtime, functions["rows"])
    assert held() == 1


async def test_saving_or_failing_leaves_no_second_copy(runtime, functions, held, tmp_path):
    held()
    await multiply(runtime, functions["product"], 3)
    await runtime.save(functions["product"], tmp_path / "saved")
    with pytest.raises(scheduler.Error, match=r"= 1501 is not in"):
        await runtime.run(functions["rows"], [1501] * 500)
    assert held() == 1
    saved = await runtime.instantiate(
        scheduler.load(tmp_path / "saved").signatures["serving_default"]
    )
    (result,) = (await saved(x=np.eye(1000, dtype=FLOAT32))).values()
    assert bits([result]) == bits([W.T.copy()])


async def test_a_packed_variable_can_be_read_and_written(runtime):
    functions = functions_of_a_model(scatters=True)
    await multiply(runtime, functions["product"], 3)
    assert bits(await runtime.run(functions["whole"])) == bits([W])
    await runtime.run(functions["write"])
    changed = W.copy()
    changed[2] = 1
    await multiply(runtime, functions["product"], 3, changed)
    assert bits(await runtime.run(functions["whole"])) == bits([changed])


@pytest.mark.parametrize("weights", [lambda: FROZEN.T, lambda: FROZEN.T * 1])
async def test_traces_share_the_weights_that_they_close_over(runtime, held, weights):
    product = scheduler.function(
        lambda x: x[: len(x)] @ weights()
    )  # Which is traced for each size.
    await runtime.run(product, floats(2, 1000))
    held()
    for rows in range(3, 9):
        assert_close(await runtime.run(product, floats(rows, 1000)), floats(rows, 1000) @ W.T, 1e-5)
    assert held() == 0


@given(st.permutations(range(3)), st.booleans(), st.sampled_from([None, 4, 16]))
def test_the_original_is_rebuilt_from_any_packing_of_all_of_it(order, is_reversed, width):
    original = floats(7, 300, 37)
    view = View.of(original).transpose(order).sliced(1, slice(None, None, -1 if is_reversed else 1))
    weight = Weight(original.copy())
    weight.add_form(Packed.by(Packing(view.shape, view.strides, view.offset, width)))
    assert weight.is_freed
    assert bits([weight.array()]) == bits([original])


def test_a_packing_of_a_part_frees_nothing():
    weight = Weight(floats(400, 400))
    weight.add_form(Packed.by(Packing((400, 200), (400, 1), 0, 16)))
    assert not weight.is_freed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("inner", "columns"), [(300, 517), (65, 2100), (1030, 130), (520, 1030)])
async def test_a_writeable_matrix_gives_the_bits_of_a_packed_one(runtime, dtype, inner, columns):
    """It is read in bands for few rows, and packed at each call for many."""
    random = np.random.default_rng(0)
    writeable, bias = random.standard_normal((inner, columns), dtype), np.ones(columns, dtype)
    (frozen := writeable.copy()).flags.writeable = False
    in_bands, packed = (
        scheduler.function(lambda x, w=w: np.maximum(x @ w + bias, 0) * 2)
        for w in (writeable, frozen)
    )
    for rows in (7, 50, 96, 97, 2, 1):
        x = random.standard_normal((rows, inner), dtype)
        result = await runtime.run(in_bands, x)
        np.testing.assert_allclose(result, np.maximum(x @ frozen + bias, 0) * 2, atol=1e-3)
        assert rows < 7 or np.array_equal(result, await runtime.run(packed, x))
