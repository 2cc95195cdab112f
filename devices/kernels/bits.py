"""Ops on the bits of integers, and the bits of one type read as another."""

import operator
from typing import TypeVar

import numpy as np

from devices.dtypes import INTEGERS, NUMBERS, DType, name_of
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.binary import declare_binary
from devices.kernels.numerics import Binary
from devices.kernels.unary import declare_unary

type = TypeVar("type")


def _clamped(shift: Binary) -> Binary:
    """Clamp a shift's count as TensorFlow does, from zero to all the bits but one."""
    return lambda x, y: shift(x, np.minimum(np.maximum(y, 0), 8 * x.dtype.itemsize - 1))


declare_binary("BitwiseAnd", operator.and_, INTEGERS)
declare_binary("BitwiseOr", operator.or_, INTEGERS)
declare_binary("BitwiseXor", operator.xor, INTEGERS)
declare_binary("LeftShift", _clamped(operator.lshift), INTEGERS)
declare_binary("RightShift", _clamped(operator.rshift), INTEGERS)
declare_unary("Invert", operator.invert, INTEGERS)


@kernel("PopulationCount", outputs="y", elementwise=True, T=INTEGERS)
def population_count(x: Tensor[T], /) -> Tensor[np.uint8]:
    # The bits are taken as unsigned, or NumPy would count those of a negative's magnitude.
    return np.bitwise_count(x.view(f"u{x.dtype.itemsize}"))


@kernel("Bitcast", shaped_by="", T=NUMBERS, type=NUMBERS)
def bitcast(input: Tensor[T], /, *, type: DType) -> Tensor[type]:
    """A wide element becomes a last axis of narrow ones, and such an axis one wide element."""
    given, wanted = input.dtype.itemsize, type.itemsize
    if given == wanted:
        return input.view(type)
    if given > wanted:
        return np.asarray(input)[..., None].view(type)
    if input.shape[-1:] != (wanted // given,):
        raise invalid(
            f"To read {name_of(input.dtype)} as {name_of(type)}, the last size must be "
            f"{wanted // given}, but the shape is {list(input.shape)}."
        )
    return np.ascontiguousarray(input).view(type)[..., 0]
