"""A kernel that is prepared for constant inputs gives what the general one gives, errors too."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from devices.errors import Error
from devices.kernels import find_op

SHAPES = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
MASKS = [f"{name}_mask" for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")]


def outcome(function, *args, **attrs):
    try:
        result = function(*args, **attrs)
    except Error as error:
        return str(error)
    return type(result), result.shape, result.tolist()


def check(name, shape, *constants, **attrs):
    op, x = find_op(name), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if prepared := op.prepare(*constants, **attrs):
        assert outcome(prepared, x) == outcome(op.run, x, *constants, **attrs)


@given(
    SHAPES,
    st.lists(st.tuples(*[st.integers(-4, 4)] * 2, st.sampled_from([1, 1, 2, -1])), max_size=3),
    st.fixed_dictionaries(dict.fromkeys(MASKS, st.sampled_from([0, 0, 0, 1, 2, 3, 4]))),
)
def test_strided_slice(shape, bounds, masks):
    check("StridedSlice", shape, *np.array(bounds, np.int32).reshape(-1, 3).T, **masks)


@given(SHAPES, st.lists(st.integers(-2, 4), max_size=3))
def test_reshape(shape, sizes):
    check("Reshape", shape, np.array(sizes, np.int32))


def test_a_ragged_range_whose_length_overflows_is_empty():
    limits = np.int64([-(2**63), 3])
    splits, values = find_op("RaggedRange").run(np.int64([1, 1]), limits, np.int64(1))
    assert (splits.tolist(), values.tolist()) == ([0, 0, 2], [1, 2])
