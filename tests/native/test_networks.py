"""Products, convolutions, pools and reductions, on every kind of target."""

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from scheduler.compiler.native.codegen.machine import HOST
from scheduler.compiler.native.codegen.target import Dots, Target
from tests.native.lowered import TARGETS, Lowered, check, floats, instructions

targets = st.sampled_from(TARGETS)
sizes = st.sampled_from([1, 2, 3, 7, 16, 33, 70, 0])
steps = st.sampled_from([1, 2, 3])
formats = st.sampled_from(["NHWC", "NCHW"])
paddings = st.sampled_from(["SAME", "VALID"])


def in_format(data_format, n, h, w, c):
    return (n, h, w, c) if data_format == "NHWC" else (n, c, h, w)


@given(targets, sizes, sizes, sizes, st.booleans(), st.booleans(), st.integers(0, 2))
def test_matmul_with_bias_and_activation(target, m, k, n, turn_a, turn_b, steady):
    def build(g, a, b, bias):
        return g.Relu(g.BiasAdd(g.MatMul(a, b, transpose_a=turn_a, transpose_b=turn_b), bias))

    a, b = floats(m, k), floats(k, n, seed=1)
    check(
        build, a.T if turn_a else a, b.T if turn_b else b, floats(n), steady=steady, target=target
    )


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("btnh,bsnh->bnts", (2, 5, 3, 8), (2, 9, 3, 8)),
        ("bnts,bsnh->btnh", (2, 3, 5, 9), (2, 9, 3, 16)),
        ("abc,cde->abde", (2, 5, 7), (7, 3, 4)),
        ("abcd,cde->abe", (2, 5, 3, 4), (3, 4, 7)),
        ("...ij,kj->k...i", (2, 3, 5, 7), (4, 7)),
        ("abc,dcb->ad", (2, 5, 7), (3, 7, 5)),
        ("bnh,bsnh->bns", (2, 3, 20), (2, 11, 3, 20)),
        ("i,i->", (9,), (9,)),
        ("i,j->ji", (3,), (4,)),
    ],
)
@pytest.mark.parametrize("steady", [0, 1])
def test_einsum(equation, left, right, steady):
    a, b = floats(*left), floats(*right, seed=1)
    check(lambda g, a, b: g.Einsum(a, b, equation=equation), a, b, steady=steady)


@pytest.mark.parametrize("steady", [0, 1])
def test_batches_broadcast(steady):
    a, b = floats(2, 1, 5, 6), floats(3, 9, 6)
    check(lambda g, a, b: g.BatchMatMulV2(a, b, adj_y=True), a, b, steady=steady)


@given(st.data(), targets, formats, paddings, steps, steps, steps, st.integers(0, 1))
def test_convolutions(data, target, data_format, padding, taps, stride, dilation, steady):
    op = data.draw(st.sampled_from(["Conv2D", "DepthwiseConv2dNative"]))
    depth, outputs, groups = (data.draw(st.sampled_from(s)) for s in ([3, 1, 20], [1, 9], [1, 2]))
    channels = depth * groups if op == "Conv2D" else depth
    x = floats(*in_format(data_format, data.draw(steps), 19, data.draw(sizes) + 7, channels))
    margin = data.draw(st.sampled_from([[0, 0], [1, 2]]))

    def build(g, x, filter):
        padded = g.Pad(x, [*in_format(data_format, [0, 0], margin, margin, [0, 0])])
        attrs = {
            "strides": in_format(data_format, 1, stride, stride, 1),
            "dilations": in_format(data_format, 1, 1, dilation, 1),
        }
        return g.op(op, padded, filter, padding=padding, data_format=data_format, **attrs)

    check(build, x, floats(2, taps, depth, outputs * groups), steady=steady, target=target)


@given(formats, paddings, steps, steps, st.integers(0, 1))
def test_transposed_convolution(data_format, padding, taps, stride, steady):
    attrs = {"padding": padding, "data_format": data_format}
    attrs["strides"] = in_format(data_format, 1, stride, 2, 1)
    x, filter = floats(*in_format(data_format, 2, 7, 8, 3)), floats(taps, 3, 3, 10)

    def build(g, x, filter):
        return g.Conv2DBackpropInput(g.Shape(x), filter, g.Conv2D(x, filter, **attrs), **attrs)

    check(build, x, filter, steady=steady)


def test_three_dimensions():
    def build(g, x, filter):
        y = g.Conv3D(x, filter, strides=(1, 1, 2, 1, 1), padding="SAME")
        return g.MaxPool3D(y, ksize=(1, 2, 2, 2, 1), strides=(1, 2, 1, 1, 1), padding="SAME")

    check(build, floats(2, 4, 5, 6, 3), floats(2, 3, 3, 3, 5), steady=1)


@given(targets, st.sampled_from(["MaxPool", "AvgPool"]), formats, paddings, steps, steps, steps)
def test_pools(target, op, data_format, padding, taps, stride, margin):
    x = floats(*in_format(data_format, 2, 8, 9, 11)) - 1
    x.flat[[5, 200, 900]] = np.nan, -np.inf, np.inf

    def build(g, x):
        padded = g.Pad(x, [*in_format(data_format, [0, 0], [margin - 1, 0], [0, 0], [0, 0])])
        ksize, strides = (in_format(data_format, 1, n, 2, 1) for n in (taps, stride))
        return g.op(
            op, padded, ksize=ksize, strides=strides, padding=padding, data_format=data_format
        )

    check(build, x, target=target)


@pytest.mark.parametrize("op", ["MaxPool", "AvgPool"])
def test_large_windows(op):
    attrs = {"ksize": (1, 7, 9, 1), "strides": (1, 1, 2, 1), "padding": "SAME"}
    check(lambda g, x: g.op(op, x, **attrs), floats(2, 12, 11, 5))


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 40_001), [1]),
        ((32_768,), [0]),
        ((16_385,), [0]),
        ((2, 5000, 9), [1]),
        ((4, 5, 6, 3), [0, -2]),
        ((0, 3), [1]),
    ],
)
def test_reductions(op, shape, axes):
    x = floats(*shape) + 3
    check(lambda g, x: g.op(op, g.Neg(x), axes), x, tolerance=2e-6)
    x.flat[1:2] = np.nan
    check(lambda g, x: g.op(op, x, axes, keep_dims=True), x, tolerance=2e-6)


def test_searches_pass_over_nan_and_take_the_first_of_equals():
    x = floats(6, 21).round()
    x[0, 0], x[1], x[2] = np.nan, np.nan, -np.inf

    def build(g, x):
        return g.ArgMax(x, 1), g.ArgMin(x, 0, output_type=np.dtype(np.int32))

    check(build, x)


def test_reductions_of_integers_and_bools():
    def build(g, n):
        flags = g.Greater(n, 2)
        return g.Prod(n, [1]), g.Max(n, [0]), g.Min(n, [1]), g.All(flags, [1]), g.Any(flags, [0])

    check(build, np.arange(1, 34, dtype=np.int32).reshape(3, 11))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_softmax(target):
    x = floats(5, 37) * 30
    x[0, 3], x[1, :5], x[2], x[3, 0] = np.nan, -np.inf, -np.inf, np.inf
    check(lambda g, x: (g.Softmax(x), g.LogSoftmax(x)), x, target=target)


def residual_block(g, x, wide, depthwise, narrow, bias):
    attrs = {"strides": (1, 1, 1, 1), "padding": "SAME"}
    y = g.Relu6(g.Conv2D(x, wide, **attrs))
    y = g.DepthwiseConv2dNative(y, depthwise, **attrs)
    y = g.Mul(y, g.Sigmoid(y))
    return g.AddV2(x, g.BiasAdd(g.Conv2D(y, narrow, **attrs), bias))


BLOCK = floats(2, 30, 30, 24), floats(3, 3, 24, 96), floats(3, 3, 96, 1), floats(1, 1, 96, 24)


def test_a_convolution_and_what_follows_it_are_one_instruction():
    lowered = check(residual_block, *BLOCK, floats(24), steady=4, target=evolve(HOST, threads=8))
    assert [len(instructions(program)) for program in lowered.programs] == [3]


def test_the_number_of_threads_changes_no_bit():
    def build(g, *arguments):
        y = residual_block(g, *arguments)
        return y, g.Sum(y, [0, 1, 2, 3]), g.Mean(y, [1, 2])

    arguments = (*BLOCK, floats(24))
    one, many = (Lowered(build, *arguments, target=evolve(HOST, threads=n)) for n in (1, 7))
    for a, b in zip(one(*arguments), many(*arguments), strict=True):
        np.testing.assert_array_equal(a, b)


def test_new_weights_are_packed_again_by_the_same_program():
    x, first, second = floats(3, 40), floats(40, 50), floats(40, 50, seed=1)
    lowered = Lowered(lambda g, x, w: g.MatMul(x, w), x, first, steady=1)
    for weights in first, second, np.asfortranarray(first):
        np.testing.assert_allclose(lowered(x, weights)[0], x @ weights, atol=1e-5)


def test_the_widest_vectors_are_chosen():
    def of(features):
        return Target.of(f"+avx,+avx2,+f16c,{features}", 2, is_x86=True)

    assert of("+avx512f,+avx512bw,+avx512vnni") == Target(16, 32, 2, Dots.VNNI)
    assert of("+avx512f,+avx512bw,+avxvnni") == Target(16, 32, 2, Dots.PAIRS)
    assert of("+avx512f") == Target(16, 32, 2, Dots.PLAIN)
    assert of("-avx512f") == Target(8, 16, 2, Dots.PAIRS)
    assert of("+avxvnni") == Target(8, 16, 2, Dots.VNNI)
    assert Target.of("+sse2", 2, is_x86=True) == Target(4, 16, 2, converts_float16=False)
    assert Target.of("+neon", 2, is_x86=False) == Target(4, 32, 2)
