import numpy as np
import pytest

from devices.errors import Code
from tests.kernels.calling import call
from tests.kernels.samples import counting, refused

ONES = (1, 1, 1, 1)


def test_image_patches_are_dilated_and_padded_with_zeros():
    attrs = {"ksizes": (1, 2, 2, 1), "strides": (1, 2, 3, 1), "rates": (1, 1, 2, 1)}
    patches = call("ExtractImagePatches", counting(1, 3, 3, 1), **attrs, padding="SAME")
    assert patches.tolist() == [[[[1, 3, 4, 6]], [[7, 9, 0, 0]]]]


@pytest.mark.parametrize(("padding", "want"), [("VALID", [1, 2]), ("SAME", [3, 4])])
def test_volume_patches_are_centred_by_same_padding(padding, want):
    attrs = {"ksizes": (1, *ONES), "strides": (1, 3, 1, 1, 1), "padding": padding}
    assert call("ExtractVolumePatches", counting(1, 3, 1, 1, 2), **attrs).ravel().tolist() == want


def test_dilation_skips_the_padding():
    inputs = -counting(1, 1, 3, 1), np.float32([[[0], [5]]])
    output = call("Dilation2D", *inputs, strides=ONES, rates=ONES, padding="SAME")
    assert output.ravel().tolist() == [3, 2, -3]


@pytest.mark.parametrize(("with_batch", "want"), [(False, [1, 2, 0, 2]), (True, [1, 2, 3, 5])])
def test_argmax_is_the_first_maximum(with_batch, want):
    x = np.float32([1, 5, 2, 7, 7, -np.inf]).reshape(2, 1, 3, 1)
    attrs = {"ksize": (1, 1, 2, 1), "strides": (1, 1, 2, 1), "padding": "SAME"}
    maxima, argmax = call("MaxPoolWithArgmax", x, **attrs, include_batch_in_index=with_batch)
    assert (maxima.ravel().tolist(), argmax.ravel().tolist()) == ([5, 2, 7, -np.inf], want)


def test_huge_windows():
    attrs = {"strides": ONES, "padding": "SAME"}
    x, window = counting(1, 2, 2, 1), (1, 2**20, 2**20, 1)
    assert call("MaxPoolWithArgmax", x, ksize=window, **attrs)[1].ravel().tolist() == [3] * 4
    with refused("limit", Code.RESOURCE_EXHAUSTED):
        call("ExtractImagePatches", x, ksizes=window, rates=ONES, **attrs)


@pytest.mark.parametrize("with_batch", [False, True])
def test_a_gradient_goes_to_the_argmax(with_batch):
    x = np.float32([1, 5, 2, 7, 3, 4]).reshape(2, 1, 3, 1)
    attrs = {"ksize": (1, 1, 2, 1), "strides": ONES, "padding": "VALID"}
    attrs["include_batch_in_index"] = with_batch
    _, argmax = call("MaxPoolWithArgmax", x, **attrs)
    dx = call("MaxPoolGradWithArgmax", x, counting(2, 1, 2, 1), argmax, **attrs)
    assert dx.ravel().tolist() == [0, 3, 0, 3, 0, 4]
    with refused("is not in"):
        call("MaxPoolGradWithArgmax", x, counting(2, 1, 2, 1), argmax + 3, **attrs)
