"""The quicker forms of convolutions, attention and GELU give what the plain ones do."""

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from scheduler.compiler.native.codegen.machine import HOST
from scheduler.compiler.native.rules import winograd
from tests.native.lowered import TARGETS, Lowered, check, floats
from tests.simulation import bits

FILTER = floats(3, 3, 35, 41)


def convolution(padding):
    def build(g, x, w, bias):
        y = g.Conv2D(x, w, strides=(1, 1, 1, 1), padding=padding)
        return g.Relu(g.BiasAdd(y, bias))

    return build


@pytest.fixture
def sides(monkeypatch):
    seen, convolve = [], winograd.convolution
    monkeypatch.setattr(winograd, "convolution", lambda *a: seen.append(a[-1]) or convolve(*a))
    return seen


@given(
    st.sampled_from(TARGETS),
    st.sampled_from([(1, 3, 3), (2, 9, 10), (1, 27, 23), (3, 4, 40)]),
    st.sampled_from(["SAME", "VALID"]),
)
def test_winograd(target, shape, padding):
    check(convolution(padding), floats(*shape, 35), FILTER, floats(41), steady=2, target=target)


def test_the_squares_suit_the_image_and_no_bit_depends_on_the_threads(sides):
    for size in (4, 9, 24):
        arguments = floats(1, size, size, 35), FILTER, floats(41)
        first, second = (
            Lowered(convolution("SAME"), *arguments, steady=2, target=evolve(HOST, threads=n))
            for n in (1, 3)
        )
        assert bits(first(*arguments)) == bits(second(*arguments))
    assert sorted(set(sides)) == [2, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e37, 1e18, -1e9, -9999])
def test_a_wild_pixel_reaches_only_its_own_windows(sides, value):
    x = floats(1, 24, 24, 35)
    x[0, 5, 6, 7] = value
    arguments = x, FILTER, floats(41)
    lowered = Lowered(convolution("SAME"), *arguments, steady=2)
    [result], [expected] = lowered(*arguments), lowered.expected(*arguments)
    assert sides
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_an_image_that_is_large_throughout_stays_native(sides, target):
    x = floats(1, 24, 24, 35) * np.float32(1e6)
    check(convolution("SAME"), x, FILTER, floats(41), steady=2, target=target)
    assert sides


@given(st.sampled_from(TARGETS), st.sampled_from([1, 2, 19]), st.booleans(), st.booleans())
def test_attention(target, length, is_turned, gives_weights):
    def build(g, q, k, v):
        weights = g.Softmax(g.RealDiv(g.BatchMatMulV2(q, k, adj_y=True), np.float32(4)))
        mixed = g.BatchMatMulV2(weights, v, adj_x=is_turned)
        return (mixed, weights) if gives_weights else mixed

    check(build, *(floats(2, 3, length, 16, seed=n) for n in range(3)), target=target)


@pytest.mark.parametrize("has_erfc", [False, True])
def test_gelu_keeps_its_digits_in_the_tail(has_erfc):
    def build(g, x):
        z = g.Mul(x, np.float32(0.5))
        return g.Erfc(z) if has_erfc else g.AddV2(np.float32(1), g.Erf(z))

    edges = [np.inf, -np.inf, np.nan, 0, 30, -30, 1e9, -1e9, 3e38, -3e38]
    x = np.concatenate([np.linspace(-18, 18, 100_001), edges], dtype=np.float32)
    [result] = Lowered(build, x)(x)
    z = x.astype(float) / (2 if has_erfc else -2)
    exact, ordinary = special.erfc(z), slice(-len(edges))
    np.testing.assert_array_equal(result[-len(edges) :], exact[-len(edges) :].astype(np.float32))
    # Rounding z once changes the result by this share of itself.
    conditioning = 2.0**-24 * (1 + 2 * np.maximum(z[ordinary], 0) ** 2)
    limits = np.where(exact[ordinary] > 1e-28, 13, 30) * conditioning
    assert (abs(result[ordinary] / exact[ordinary] - 1) <= limits).all()
