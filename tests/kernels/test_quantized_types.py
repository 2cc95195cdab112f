import ml_dtypes
import numpy as np
import pytest

from devices.dtypes import FLOAT8S, FLOAT32, INT8, INT32, UINT8
from scheduler.formats.serialization import parse_tensor, serialize_tensor
from tests.kernels.calling import call
from tests.kernels.samples import assert_same, refused

RNG = np.random.default_rng(0)
WINDOWS = {"strides": (1, 2, 1, 1), "padding": "SAME"}


@pytest.mark.parametrize(
    ("mode", "levels", "want"),
    [
        ("MIN_COMBINED", np.uint8([0, 51, 255]), [-1.1, -0.08, 4]),
        ("MIN_COMBINED", np.int8([-128, -77, 127]), [-1.1, -0.08, 4]),
        ("MIN_FIRST", np.uint8([0, 55, 255]), [-1.1, 0, 4]),
        ("SCALED", np.uint8([0, 51, 255]), [0, 0.8, 4]),
        ("SCALED", np.int8([-127, 0, 127]), [-4, 0, 4]),
        ("SCALED", np.int32([-(2**30), 2**31 - 1]), [-2, 4]),
    ],
)
def test_what_levels_stand_for(mode, levels, want):
    values = call("Dequantize", levels, *np.float32([-1.1, 4]), mode=mode)
    np.testing.assert_allclose(values, want, atol=1e-6)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
@pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
def test_each_channel_is_within_half_a_step_of_its_own_range(mode, dtype):
    x = RNG.random((50, 2), FLOAT32) * np.float32([1, 100])
    ranged = call("QuantizeV2", x, x.min(0), x.max(0), T=dtype, mode=mode, axis=1)
    errors = abs(call("Dequantize", *ranged, mode=mode, axis=1) - x)
    assert ranged[0].dtype == dtype and (errors.max(0) < np.float32([1, 100]) / 253).all()


def test_ranges_that_do_not_fit():
    with refused("must not be less"):
        call("QuantizeV2", np.float32([1]), *np.float32([2, 1]), T=UINT8)
    with refused(r"must have shape \[3\]"):
        call("Dequantize", np.zeros((2, 3), UINT8), *np.float32([[0, 0], [1, 1]]), axis=1)


def to_floats(ranged):
    return call("Dequantize", *ranged, mode="MIN_FIRST")


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("MatMul", [(3, 4), (5, 4)], {"transpose_b": True}),
        ("Conv2D", [(2, 5, 4, 3), (3, 2, 3, 2)], WINDOWS),
        ("Mul", [(3, 4), (4,)], {}),
        ("Add", [(3, 4), (4,)], {}),
        ("BiasAdd", [(3, 4), (4,)], {}),
        ("Relu", [(9,)], {}),
        ("Relu6", [(9,)], {}),
        ("MaxPool", [(1, 5, 4, 2)], {"ksize": (1, 3, 2, 1), **WINDOWS}),
        ("AvgPool", [(1, 5, 4, 2)], {"ksize": (1, 3, 2, 1), **WINDOWS}),
    ],
)
def test_a_layer_is_within_a_step_of_its_float_op(op, shapes, attrs):
    operands = [(RNG.integers(0, 256, shape, UINT8), *np.float32([-3, 8])) for shape in shapes]
    inputs = [x for x, *_ in operands] + [end for _, *ends in operands for end in ends]
    ranged = call(f"Quantized{op}", *inputs, **attrs, **{"out_type": INT32} if "Bias" in op else {})
    if ranged[0].dtype == INT32:
        ranged = call("QuantizeDownAndShrinkRange", *ranged, out_type=UINT8)
    want = call(op, *map(to_floats, operands), **attrs)
    np.testing.assert_allclose(to_floats(ranged), want, atol=1.1 * (ranged[2] - ranged[1]) / 255)


def test_uniform_levels_are_clipped():
    scaling = np.float32(0.5), np.int32(1)
    attrs = {"quantization_min_val": -7, "quantization_max_val": 7}
    levels = call("UniformQuantize", np.float32([-9, 0.3, 9]), *scaling, Tout=INT8, **attrs)
    assert call("UniformDequantize", levels, *scaling, Tout=FLOAT32, **attrs).tolist() == [
        -4,
        0.5,
        3,
    ]


def test_float8_keeps_three_bits():
    narrow = call("Cast", np.float32([1.1, -0.3, 300]), DstT=np.dtype(ml_dtypes.float8_e4m3fn))
    assert call("Cast", narrow, DstT=FLOAT32).tolist() == [1.125, -0.3125, 288]


@pytest.mark.parametrize("dtype", sorted(FLOAT8S, key=str), ids=str)
def test_float8_in_a_file(dtype):
    values = np.array([0.5, -3], dtype)
    for array in values, np.broadcast_to(values[1], (2, 3)):
        assert_same(parse_tensor(serialize_tensor(array), out_type=dtype), array)
