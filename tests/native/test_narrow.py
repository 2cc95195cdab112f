"""Graphs in float16, bfloat16 and int8 are native, and round as the kernels do."""

import numpy as np
import pytest
from attrs import evolve

from devices.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from scheduler.compiler.native.codegen.machine import HOST
from tests.native.lowered import Lowered, check, floats

halves = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)


def compare(build, *arguments, rtol=0.0, **options):
    lowered = Lowered(build, *arguments, **options)
    for result, expected in zip(lowered(*arguments), lowered.expected(*arguments), strict=True):
        assert result.dtype == expected.dtype
        with np.errstate(invalid="ignore"):  # Some NaNs are signalling ones.
            result, wide = result.astype(float), expected.astype(float)
        scale = abs(wide[np.isfinite(wide)]).max()
        np.testing.assert_allclose(result, wide, rtol=0, atol=rtol * scale)
    assert not lowered.fallbacks


@halves
def test_every_half_widens_and_every_float_rounds_to_even(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    compare(lambda g, x: [g.Cast(x, DstT=wide) for wide in (FLOAT32, FLOAT64, BOOL)], every)
    words = np.random.default_rng(0).integers(0, 1 << 32, 100_000, np.uint32)
    ties = [words & 0xFFFF0000 | 0x8000, words & 0xFFFFE000 | 0x1000]
    compare(lambda g, x: g.Cast(x, DstT=dtype), np.concatenate([words, *ties]).view(FLOAT32))


@halves
def test_each_op_rounds(dtype):
    def build(g, x, y):
        z = g.Sub(g.Mul(g.AddV2(x, y), x), np.array(0.1, dtype))
        return g.SelectV2(g.Equal(x, g.Abs(x)), z, g.Transpose(g.RealDiv(z, y), [1, 0]))

    compare(build, *(floats(33, 33, seed=n).astype(dtype) for n in range(2)))


@halves
@pytest.mark.parametrize("steady", [0, 2])
def test_a_network(dtype, steady):
    def build(g, x, filter, w):
        y = g.Relu(g.Conv2D(x, filter, strides=(1, 1, 1, 1), padding="SAME"))
        return g.Tanh(g.MatMul(g.Mean(y, [1, 2]), w, transpose_b=True))

    arguments = floats(2, 8, 8, 32), floats(3, 3, 32, 40) / 17, floats(7, 40) / 6
    compare(build, *(x.astype(dtype) for x in arguments), rtol=0.02, steady=steady)


def test_a_cpu_that_cannot_convert_float16_leaves_it_to_numpy():
    x = floats(5).astype(FLOAT16)
    target = evolve(HOST, converts_float16=False)
    lowered = check(lambda g, x: g.Neg(x), x, target=target, may_fall_back=True)
    assert [reason for *_, reason in lowered.fallbacks] == [
        "This CPU has no instructions for float16."
    ]


@pytest.mark.parametrize("inner", [3, 1024, 2500])
@pytest.mark.parametrize("steady", [0, 1])
def test_products_of_int8_are_exact(inner, steady):
    def build(g, x, w):
        return g.BatchMatMulV3(g.Cast(x, DstT=INT8), w, Tout=INT32)

    x, w = floats(2, 3, inner) * 100, (floats(inner, 19) * 40).clip(-128, 127).astype(INT8)
    x[0, 0], w[:, 0], x[0, 1], w[:, 1] = -1000, -128, 127, 127
    check(build, x, w, steady=steady)
