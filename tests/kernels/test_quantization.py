import numpy as np
import pytest

from tests.kernels.calling import call
from tests.kernels.samples import refused

f32 = np.float32
X = f32([-5, -0.6, 0.4, 1.5, 9])


def test_the_range_is_nudged_to_hold_zero():
    want = [-1, -1, 0, 2, 2]
    assert call("FakeQuantWithMinMaxArgs", X, min=-0.75, max=2.25, num_bits=2).tolist() == want
    assert call("FakeQuantWithMinMaxVars", X, f32(-0.75), f32(2.25), num_bits=2).tolist() == want


def test_a_channel_with_no_range_gives_zeros():
    inputs = f32([[1.2, 1.2]]), f32([0, 0]), f32([0, 255])
    assert call("FakeQuantWithMinMaxVarsPerChannel", *inputs).tolist() == [[0, 1]]


@pytest.mark.parametrize(("mode", "tie"), [("HALF_TO_EVEN", 0), ("HALF_UP", 1)])
def test_the_wider_end_of_a_given_range_sets_the_step(mode, tie):
    inputs = f32([-9, 0.5, 9]), f32(-4), f32(1)
    got = call("QuantizeAndDequantizeV2", *inputs, num_bits=3, range_given=True, round_mode=mode)
    assert got.tolist() == [-4, tie, 3]


def test_ranges_are_found_along_an_axis():
    inputs = f32([[1.2, 3], [12, 30]]), f32(0), f32(0), np.int32(3)
    got = call("QuantizeAndDequantizeV3", *inputs, range_given=False, axis=0)
    assert got.tolist() == [[1, 3], [10, 30]]


def test_refusals():
    with refused("less than 'max'"):
        call("FakeQuantWithMinMaxArgs", X, min=1.0, max=1.0)
    with refused("from 2 to 16"):
        call("FakeQuantWithMinMaxArgs", X, num_bits=17)


def test_a_clipped_value_passes_its_gradient_to_the_end_of_the_range():
    dy, x = np.float32([1, 2, 4, 8]), np.float32([-1, 0.5, 2, 3])
    gradients = call("FakeQuantWithMinMaxVarsGradient", dy, x, *np.float32([0, 1]))
    assert [each.tolist() for each in gradients] == [[0, 2, 0, 0], 1, 12]
