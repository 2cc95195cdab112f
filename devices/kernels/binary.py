"""Elementwise arithmetic on two tensors, which broadcast, and on more."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from devices.dtypes import FLOATS, HALVES, INEXACT, NUMBERS, REALS, STRING, VARIANT, DType
from devices.errors import invalid
from devices.kernels import Many, N, T, Tensor, Trait, kernel
from devices.kernels.numerics import Binary, constant, halves_in_float32, widened
from devices.kernels.operands import check_same_shape
from devices.shapes import Shape

_MANY = 1024


def declare_binary(
    name: str, function: Binary, dtypes: Iterable[DType], gpu: Iterable[DType] = ()
) -> None:
    @kernel(name, outputs="z", elementwise=True, run=function, gpu=gpu, T=dtypes)
    def apply(x: Tensor[T], y: Tensor[T], /) -> Tensor[T]:
        return function(x, y)


def _add_or_join(x: Any, y: Any) -> Any:
    z = x + y
    return np.array(z, STRING) if type(z) is bytes else z


def _division(of_integers: Binary, of_others: Binary) -> Binary:
    def divide(x: Any, y: Any) -> Any:
        if x.dtype.kind not in "iu":
            return of_others(x, y)
        z = of_integers(x, y)
        if z.size and np.count_nonzero(y) < y.size:
            raise invalid("Integer division by zero.")
        return z

    return divide


def truncated_quotient(x: Any, y: Any) -> Any:
    """Integer division as C does it, towards zero."""
    return (x - np.fmod(x, y)) // y


def _floor_mod(x: Any, y: Any) -> Any:
    """NumPy has vector code to divide by one integer, but none for the remainder."""
    if y.ndim or x.size < _MANY:
        return x % y
    multiples = x // y
    multiples *= y
    return np.subtract(x, multiples, multiples)


def _squared_difference(x: Any, y: Any) -> Any:
    difference = x - y
    if difference.dtype.kind == "c":
        return difference * difference.conj()
    difference *= difference
    return difference


def _zero_if_x_is(function: Binary) -> Binary:
    return halves_in_float32(lambda x, y: np.where(x == 0, x, function(x, y)))


def _zero_if_y_is(function: Binary) -> Binary:
    return lambda x, y: np.where(y == 0, constant(0, y.dtype), function(x, y))


# Operators are as quick as ufuncs on arrays, and far quicker on scalars such as loop counters.
declare_binary("Add", _add_or_join, NUMBERS | {STRING}, gpu=REALS)
declare_binary("AddV2", operator.add, NUMBERS, gpu=REALS)
declare_binary("Sub", operator.sub, NUMBERS, gpu=REALS)
declare_binary("Mul", operator.mul, NUMBERS, gpu=REALS)
declare_binary("RealDiv", operator.truediv, INEXACT, gpu=FLOATS)
declare_binary("Div", _division(truncated_quotient, operator.truediv), NUMBERS, gpu=FLOATS)
declare_binary("TruncateDiv", _division(truncated_quotient, lambda x, y: np.trunc(x / y)), REALS)
# TensorFlow floors the rounded quotient: 1 over 0.1 is 10, where 1 // 0.1 is 9.
declare_binary("FloorDiv", _division(operator.floordiv, lambda x, y: np.floor(x / y)), REALS)
declare_binary("FloorMod", _division(_floor_mod, np.remainder), REALS)
declare_binary("Mod", _division(np.fmod, np.fmod), REALS)
declare_binary("TruncateMod", _division(np.fmod, np.fmod), REALS)
declare_binary("Pow", np.power, NUMBERS, gpu=FLOATS)
declare_binary("Maximum", np.maximum, REALS, gpu=REALS)
declare_binary("Minimum", np.minimum, REALS, gpu=REALS)
declare_binary("SquaredDifference", _squared_difference, NUMBERS, gpu=REALS)
declare_binary("DivNoNan", _zero_if_y_is(operator.truediv), INEXACT)
declare_binary("MulNoNan", _zero_if_y_is(operator.mul), INEXACT)
declare_binary("Xdivy", _zero_if_x_is(operator.truediv), INEXACT)
declare_binary("Xlogy", _zero_if_x_is(lambda x, y: x * np.log(y)), INEXACT)
declare_binary("Xlog1py", _zero_if_x_is(lambda x, y: x * np.log1p(y)), INEXACT)


@kernel("Atan2", Trait.BROADCASTS, outputs="z", elementwise=True, T=FLOATS)
def atan2(y: Tensor[T], x: Tensor[T], /) -> Tensor[T]:
    return np.arctan2(y, x)


@kernel("ClipByValue", elementwise=True, T=NUMBERS, gpu=REALS)
def clip_by_value(
    t: Tensor[T], clip_value_min: Tensor[T], clip_value_max: Tensor[T], /
) -> Tensor[T]:
    for bound in (clip_value_min, clip_value_max):
        if bound.ndim:
            check_same_shape(t, bound)
    if t.dtype.kind == "c":
        clipped = np.empty(t.shape, t.dtype)
        clipped.real = clip_by_value(t.real, clip_value_min.real, clip_value_max.real)
        clipped.imag = clip_by_value(t.imag, clip_value_min.imag, clip_value_max.imag)
        return clipped
    # Where the bounds cross, the lower one wins.
    return np.maximum(np.minimum(t, clip_value_max), clip_value_min)


@kernel("AddN", Trait.BROADCASTS, outputs="sum", shaped_by="", T=NUMBERS | {VARIANT}, gpu=REALS)
def add_n(inputs: Many[N, T], /) -> Tensor[T]:
    if not inputs:
        raise invalid("There must be at least one input to add.")
    first, *rest = inputs
    shape, dtype = first.shape, first.dtype
    total = widened(first)
    for addend in rest:
        if addend.shape != shape:
            check_same_shape(first, addend)
        if total is first:
            total = total + addend
        else:
            total += addend
    return total.astype(dtype) if dtype in HALVES else total


@kernel("AccumulateNV2", outputs="sum", shaped_by="", T=NUMBERS)
def accumulate_n(inputs: Many[N, T], /, *, shape: Shape) -> Tensor[T]:
    return add_n(inputs)
