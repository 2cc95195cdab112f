import numpy as np
import pytest

from tests.kernels.calling import call
from tests.kernels.samples import counting, ints, too_large

NO_NOISE = {"uniform_noise": False, "noise": "zero"}


def test_only_the_edges_within_an_image_are_drawn():
    boxes = np.float32([[[0, 0.34, 0.67, 2], [1, 1, 0, 0]]])
    drawn = call("DrawBoundingBoxesV2", 0 * counting(1, 4, 4, 1), boxes, np.float32([[7], [9]]))
    assert drawn[0, ..., 0].tolist() == [[0, 7, 7, 7], [0, 7, 0, 0], [0, 7, 7, 7], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("op", "want"), [("ExtractGlimpse", [2, 3, 5, 6]), ("ExtractGlimpseV2", [6, 0, 9, 0])]
)
def test_an_offset_is_the_centre_or_the_corner(op, want):
    inputs = counting(1, 3, 3, 1), ints([2, 2]), np.float32([[1, 2]])
    assert call(op, *inputs, centered=False, normalized=False, **NO_NOISE).ravel().tolist() == want


def test_noise_is_within_the_range_of_the_image():
    glimpse = call("ExtractGlimpseV2", counting(1, 2, 2, 1), ints([9, 9]), np.float32([[0, 0]]))
    assert glimpse.min() == 1 and glimpse.max() == 4 and len(np.unique(glimpse)) > 70


def test_a_huge_glimpse():
    with too_large():
        call("ExtractGlimpse", counting(1, 2, 2, 1), ints([2**20] * 2), np.float32([[0, 0]]))
