"""A fused op gives what the ops that it stands for give."""

import numpy as np
import pytest
from scipy.special import erf

import scheduler
from devices.dtypes import INT32
from tests.graphs import Graph
from tests.kernels.calling import call

RNG = np.random.default_rng(0)
X, FILTER, BIAS = (RNG.standard_normal(s, np.float32) for s in [(2, 4, 5, 3), (2, 3, 3, 3), 3])
WINDOWS = {"strides": (1, 2, 1, 1), "padding": "SAME"}
CONV = call("Conv2D", X, FILTER, **WINDOWS)
ROWS, MATRIX = X[0, 0], FILTER[0, 0]
DENSE = ROWS @ MATRIX.T + BIAS
MARGINS = np.int32([[0, 0], [1, 2], [2, 0], [0, 0]])


async def run(runtime, op, x, *others, **attrs):
    g = Graph()
    fed = g.placeholder("x", x.dtype)
    y = g.op(op, fed, *others, **attrs)
    return (await runtime.run(g.subgraph([fed], [y[0] if isinstance(y, tuple) else y]), x))[0]


def normal(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.5)


@pytest.mark.parametrize(
    ("activation", "want"),
    [
        ("Relu6", DENSE.clip(0, 6)),
        ("LeakyRelu", np.maximum(DENSE, DENSE / 4)),
        ("GeluExact", DENSE * (1 + erf(DENSE / 2**0.5)) / 2),
        ("GeluApproximate", DENSE * (1 + np.tanh(0.7978846 * (DENSE + 0.044715 * DENSE**3))) / 2),
        ("_MklSwish", DENSE / (1 + np.exp(-DENSE))),
        ("_MklFusedMish", DENSE * np.tanh(np.logaddexp(0, DENSE))),
        ("_FusedHardSwish", DENSE * (DENSE + 3).clip(0, 6) / 6),
    ],
)
async def test_a_dense_layer(runtime, activation, want):
    attrs = {"fused_ops": ["BiasAdd", activation], "leakyrelu_alpha": 0.25, "transpose_b": True}
    got = await run(runtime, "_FusedMatMul", ROWS, MATRIX, BIAS, **attrs)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "want"),
    [
        (
            "_FusedConv2D",
            [FILTER, BIAS, 2 * CONV],
            {"fused_ops": ["BiasAdd", "Add", "Relu"], "num_args": 2, **WINDOWS},
            np.maximum(3 * CONV + BIAS, 0),
        ),
        (
            "_FusedConv2D",
            [FILTER, BIAS, 2 * BIAS, 3 * BIAS, abs(BIAS)],
            {"fused_ops": ["FusedBatchNorm"], "num_args": 4, "epsilon": 0.5, **WINDOWS},
            (CONV - 3 * BIAS) / np.sqrt(abs(BIAS) + 0.5) * BIAS + 2 * BIAS,
        ),
        (
            "FusedPadConv2D",
            [MARGINS, FILTER],
            {"mode": "REFLECT", **WINDOWS},
            call("Conv2D", np.pad(X, MARGINS, "reflect"), FILTER, **WINDOWS),
        ),
        (
            "FusedResizeAndPadConv2D",
            [[2, 3], 0 * MARGINS, FILTER],
            {"mode": "REFLECT", "resize_align_corners": True, **WINDOWS},
            call("Conv2D", X[:, ::3, ::2], FILTER, **WINDOWS),
        ),
        (
            "_FusedBatchNormEx",
            [BIAS, BIAS, BIAS, BIAS, X],
            {"activation_mode": "Relu", "epsilon": 0.5},
            np.maximum(normal(X, (0, 1, 2)) * BIAS + BIAS + X, 0),
        ),
        ("_MklLayerNorm", [BIAS, -BIAS], {"epsilon": 0.5}, normal(X, 3) * BIAS - BIAS),
        (
            "_MklFusedInstanceNorm",
            [BIAS, -BIAS],
            {"epsilon": 0.5, "reduction_axes": [1, 2]},
            normal(X, (1, 2)) * BIAS - BIAS,
        ),
        ("_UnaryOpsComposition", [], {"op_names": ["Abs", "Sqrt", "Neg"]}, -np.sqrt(abs(X))),
    ],
)
async def test_an_op_on_images(runtime, op, inputs, attrs, want):
    np.testing.assert_allclose(await run(runtime, op, X, *inputs, **attrs), want, atol=1e-5)


async def test_numbers_are_hashed_as_their_digits(runtime):
    got = await run(runtime, "_TensorToHashBucketFast", np.array([7, -12], INT32), num_buckets=99)
    want = call("StringToHashBucketFast", np.array([b"7", b"-12"], object), num_buckets=99)
    assert got.tolist() == want.tolist()


@pytest.mark.parametrize(
    ("steps", "match"), [(["BiasAdd", "Shape"], "named 'Shape'"), (["Relu"], "take 0 more inputs")]
)
async def test_steps_that_do_not_fit(runtime, steps, match):
    with pytest.raises(scheduler.Error, match=match):
        await run(runtime, "_FusedMatMul", ROWS, MATRIX, BIAS, fused_ops=steps)
