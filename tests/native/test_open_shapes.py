"""One plan serves every shape, and gives each call the bits that a plan made for it would."""

import math

import numpy as np
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import scheduler
from devices import Cpu, Timeslice
from devices.dtypes import FLOAT32, FLOAT64, INT32
from scheduler.compiler.native.symbols import SizeProgram, Symbols, ceil_div, equal, exact_quotient
from scheduler.compiler.stages import Setting
from tests.evaluator import Evaluator
from tests.graphs import CPUS, Graph
from tests.native.lowered import TARGETS, Lowered, assert_close, compare, floats
from tests.native.shifting import SHAPES, shifting_examples
from tests.simulation import bits

sizes = st.sampled_from([1, 2, 3, 5, 7, 8, 13, 17, 33, 70, 0])


def weights(x, *shape):
    return (floats(*shape) / math.sqrt(math.prod(shape[:-1]))).astype(x.dtype)


def size(g, x, axis):
    return g.GatherV2(g.Shape(x), axis, 0)


def attention(g, x):
    heads = g.Reshape(
        g.BatchMatMulV2(x, weights(x, 12, 24)), g.Pack(size(g, x, 0), size(g, x, 1), 3, 8)
    )
    heads = g.Transpose(heads, [0, 2, 1, 3])
    places = g.Range(0, size(g, x, 1), 1)
    mask = g.Cast(g.Less(g.ExpandDims(places, 1), places), DstT=x.dtype)
    scores = g.Sub(g.BatchMatMulV2(heads, heads, adj_y=True), g.Mul(mask, np.array(9, x.dtype)))
    mixed = g.Transpose(g.BatchMatMulV2(g.Softmax(scores), heads), [0, 2, 1, 3])
    return g.Reshape(mixed, [-1, 24]), g.Mean(mixed, [1])


def images(g, x):
    y = g.Conv2D(
        g.Reshape(x, g.ConcatV2(g.Shape(x), [1], 0)),
        weights(x, 3, 3, 1, 9),
        strides=[1, 2, 1, 1],
        padding="SAME",
    )
    y = g.Transpose(y, [2, 0, 1, 3])
    y = g.DepthwiseConv2dNative(
        g.Relu(y), weights(x, 3, 3, 9, 1), strides=[1, 2, 2, 1], padding="SAME"
    )
    y = g.Conv2D(
        g.Pad(y, [[0, 0], [1, 1], [1, 1], [0, 0]]),
        weights(x, 3, 3, 9, 20),
        strides=[1] * 4,
        padding="VALID",
    )
    window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
    return g.MaxPool(y, **window), g.AvgPool(y, **window), g.Sum(y, [1, 2])


def resized(g, x):
    pictures = g.ExpandDims(x, 0)
    twice = g.Mul(g.Pack(size(g, x, 0), size(g, x, 1)), 2)
    up = g.Conv2DBackpropInput(
        g.ConcatV2([1], twice, [5], 0),
        weights(x, 3, 3, 5, 12),
        pictures,
        strides=[1, 2, 2, 1],
        padding="SAME",
    )
    options = {"half_pixel_centers": True}
    return (
        up,
        g.ResizeBilinear(pictures, twice, **options),
        g.ResizeNearestNeighbor(pictures, [4, 9]),
    )


def products(g, x):
    rows = g.Reshape(x, [-1, 12])
    wide = g.Reshape(x, g.Pack(size(g, x, 0), g.Mul(size(g, x, 1), 12)))
    return g.MatMul(rows, rows, transpose_a=True), g.MatMul(wide, wide, transpose_b=True)


def moves(g, x):
    joined = g.ConcatV2(x, g.ReverseV2(x, [1]), 1)
    turned = g.Reshape(g.Transpose(g.Tile(joined, [2, 1, 1]), [1, 2, 0]), [-1])
    return turned, g.Cumsum(joined, 1, exclusive=True), g.Sum(x, [0]), g.Sum(turned, [0])


def recurrent(g, x):
    dtypes = (INT32, x.dtype, x.dtype)
    cond = g.function(*dtypes, name="more")(lambda f, i, h, x: f.Less(i, size(f, x, 1)))

    def step(f, i, h, x):
        item = f.GatherV2(x, i, 1)
        return f.AddV2(i, 1), f.Tanh(f.AddV2(item, f.MatMul(h, weights(x, 12, 12)))), x

    start = g.Fill(g.Pack(size(g, x, 0), 12), np.array(0, x.dtype))
    return g.while_(cond, g.function(*dtypes, name="step")(step), 0, start, x, op="StatelessWhile")[
        1
    ]


def interrupted(g, x):
    """Its second program learns its sizes from what NumPy gives."""
    positive = g.GatherNd(x, g.Where(g.Greater(g.Tanh(g.Sum(x, [2])), np.array(0, x.dtype))))
    return g.Softmax(g.MatMul(g.Neg(g.Atan(positive)), weights(x, 12, 7)))


NETWORKS = [attention, images, resized, products, moves, recurrent, interrupted]


@pytest.mark.parametrize("build", NETWORKS)
@settings(max_examples=settings().max_examples // 5)
@given(
    st.lists(st.tuples(sizes, sizes), min_size=3, max_size=6),
    st.sampled_from(TARGETS),
    st.sampled_from([FLOAT32, FLOAT64]),
)
def test_a_sequence_of_shapes_gives_what_the_evaluator_does(build, shapes, target, dtype):
    arrays = [floats(*shape, 12).astype(dtype) for shape in shapes]
    lowered = Lowered(build, arrays[0], target=target, is_open=True)
    tolerance = 1e-4 if dtype == FLOAT32 or build is resized else 1e-12
    for x in arrays:
        compare(lowered, x, tolerance=tolerance, may_fall_back=not x.size or build is interrupted)


@pytest.mark.parametrize("build", NETWORKS)
def test_one_plan_serves_all_and_gives_the_bits_of_a_plan_for_one_shape(build):
    arrays = [floats(*shape, 12) for shape in [(1, 1), (4, 9), (2, 70), (33, 5), (9, 24)]]
    lowered = Lowered(build, arrays[0], is_open=True)
    backwards = Lowered(build, arrays[0], is_open=True)
    results = [bits(lowered(x)) for x in arrays]
    assert [bits(backwards(x)) for x in arrays[::-1]] == results[::-1]
    assert len(lowered.programs) <= (3 if build is interrupted else 1)
    assert [bits(Lowered(build, x)(x)) for x in arrays[1:3]] == results[1:3]


@settings(max_examples=4 * settings().max_examples)
@given(
    shifting_examples(has_switches=False),
    st.lists(st.tuples(*[st.sampled_from(SHAPES)] * 2), max_size=3),
)
def test_shapes_that_depend_on_shapes_data_and_control_flow(example, others):
    first = list(example.feeds.values())
    lowered = Lowered.of(example.graph, [*example.feeds], example.fetches, first)
    for arrays in [first, *([*(floats(*shape) for shape in pair)] for pair in others)]:
        compare(lowered, *map(np.asarray, arrays), may_fall_back=True)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(NETWORKS),
    st.lists(st.tuples(sizes, sizes, st.none() | st.integers(0, 12)), min_size=4, max_size=10),
    st.booleans(),
    st.random_module(),
)
def test_concurrent_and_cancelled_calls_disturb_no_other(build, calls, threaded, _):
    g = Graph()
    x = g.placeholder("x")
    made = build(g, x)
    fetches = made if isinstance(made, tuple) else (made,)

    async def call_with(call, array, passes):
        try:
            expected = Evaluator(g.definition()).run({x: array}, fetches)
        except scheduler.Error as error:
            with pytest.raises(scheduler.Error) as caught:
                await call(array)
            assert caught.value.code == error.code
            return
        async with trio.open_nursery() as nursery:
            if passes is not None:
                nursery.start_soon(cancel_after, passes, nursery.cancel_scope)
            await call(array)
        for result, wanted in zip(await call(array), expected, strict=True):
            assert_close(result, wanted, 1e-4)

    async def cancel_after(passes, scope):
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    async def main():
        cpus = [Cpu(name, threaded=threaded) for name in CPUS[:2]]
        # Slices of no length, so that runs change places within a program.
        async with scheduler.open_runtime(cpus, timeslice=Timeslice(1e-9)) as runtime:
            call = await runtime.instantiate(g.subgraph([x], fetches))
            with trio.fail_after(120):
                async with trio.open_nursery() as nursery:
                    for number, (*shape, passes) in enumerate(calls):
                        nursery.start_soon(call_with, call, floats(*shape, 12, seed=number), passes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Setting, "however_small", True)
        trio.run(main)


def test_a_size_that_an_argument_gives_needs_no_plan_of_its_own():
    def build(g, x, n):
        return g.Tanh(g.Tile(x, g.Pack(g.AddV2(n, 1), 1)))

    lowered = Lowered(build, floats(2, 3), np.int32(1), is_open=True)
    for count in (1, 5, 2, 40):
        compare(lowered, floats(2, 3), np.int32(count))
    assert len(lowered.programs) == 1


def test_a_size_that_data_decides_is_passed_on_to_the_next_program():
    def build(g, x):
        count = g.Sum(g.Cast(g.Greater(x, 0.0), DstT=INT32), [0])
        return g.Tanh(g.Slice(x, [0], g.Pack(count)))

    lowered = Lowered(build, floats(9), is_open=True)
    for length in (9, 30, 12):
        compare(lowered, floats(length))
    assert len(lowered.programs) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_open_matrices_have_a_few_plans_of_their_own(target, is_transposed):
    def build(g, a, b):
        return g.Tanh(g.MatMul(a, b, transpose_b=is_transposed))

    def operands(rows, inner, columns):
        b = floats(*((columns, inner) if is_transposed else (inner, columns)))
        return floats(rows, inner), b / np.float32(inner**0.5)

    lowered = Lowered(build, *operands(2, 3, 4), target=target, is_open=True)
    kinds = [(9, 20, 30), (1, 400, 400), (7, 400, 400), (150, 400, 400), (3, 5000, 40)]
    for shape in kinds:
        compare(lowered, *operands(*shape))
    assert len(lowered.programs) > 1
    plans = lowered.programs
    for rows, inner, columns in kinds:
        compare(lowered, *operands(rows + 2 * (rows > 1), inner + 5, columns + 3))
    assert set(lowered.programs) == set(plans)


def test_long_sums_stay_accurate():
    x = np.full((1_000_000, 3), 0.1, FLOAT32)
    lowered = Lowered(
        lambda g, x: (g.MatMul(x, x, transpose_a=True), g.Sum(x, [0])), x, is_open=True
    )
    for result, wanted in zip(lowered(x), (1e4, 1e5), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4)


expressions = st.recursive(
    st.sampled_from("ab") | st.integers(-3, 7).map("({})".format),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*"), inner).map(" ".join)
        | st.tuples(inner, st.sampled_from(["// 2", "// 3", "% 4", "// b", "// -2"])).map(" ".join)
    ).map("({})".format),
)


@settings(max_examples=10 * settings().max_examples)
@given(expressions, st.integers(1, 50), st.integers(1, 50))
def test_arithmetic_on_symbols_is_that_of_ints(expression, a, b):
    table = Symbols()
    symbolic = eval(expression, {"a": table.symbol("a", 6), "b": table.symbol("b", 3)})
    assert SizeProgram(table, [symbolic]).evaluate({"a": a, "b": b}.get) == [
        eval(expression, {"a": a, "b": b})
    ]


def test_symbols_are_equal_only_if_they_always_are_and_a_question_is_a_guard():
    table = Symbols()
    a, b = table.symbol("a", 4), table.symbol("b", 4)
    assert (a + 1) * b == b + b * a and ceil_div(a, 2) == -(-a // 2) and a != b
    assert exact_quotient((a + 20) * b * 6, 2 * a + 40) == 3 * b and exact_quotient(a, b) is None
    assert not table.guards
    assert equal(a, b) and a < 10
    tape = SizeProgram(table, [a * b])
    outcomes = [tape.evaluate({"a": m, "b": n}.get) for m, n in [(9, 9), (3, 4), (10, 10)]]
    assert outcomes == [[81], None, None]
