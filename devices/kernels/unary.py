"""Elementwise functions of one tensor, and the parts of complex numbers."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from devices.dtypes import (
    COMPLEX,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INEXACT,
    NUMBERS,
    REALS,
    DType,
    name_of,
)
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.error_function import erf, erfc
from devices.kernels.numerics import constant, halves_in_float32, widened
from devices.kernels.type_attrs import Tout

PART_DTYPES = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}


def declare_unary(
    name: str, function: Callable[[Any], Any], dtypes: Iterable[DType], gpu: Iterable[DType] = ()
) -> None:
    @kernel(name, outputs="y", elementwise=True, run=function, gpu=gpu, T=dtypes)
    def apply(x: Tensor[T], /) -> Tensor[T]:
        return function(x)


def _declare_predicate(name: str, function: Callable[[Any], Any]) -> None:
    @kernel(name, outputs="y", elementwise=True, run=function, gpu=FLOATS, T=FLOATS)
    def apply(x: Tensor[T], /) -> Tensor[np.bool_]:
        return function(x)


def _declare_part(name: str, function: Callable[[Any], Any]) -> None:
    @kernel(name, elementwise=True, T=COMPLEX, Tout=PART_DTYPES.values())
    def apply(input: Tensor[T], /, *, Tout: DType = FLOAT32) -> Tensor[Tout]:
        _check_parts(input.dtype, Tout)
        return function(input)


def _check_parts(whole: DType, part: DType) -> None:
    if PART_DTYPES[whole] != part:
        raise invalid(
            f"The parts of a {name_of(whole)} are {name_of(PART_DTYPES[whole])}, "
            f"not {name_of(part)}."
        )


def _round(x: Any) -> Any:
    return x if x.dtype.kind in "iu" else np.rint(x)


@halves_in_float32
def _rsqrt(x: Any) -> Any:
    return constant(1, x.dtype) / np.sqrt(x)


def sigmoid(x: Any, /, out: Any = None) -> Any:
    if (dtype := x.dtype) in HALVES:
        return sigmoid(widened(x)).astype(dtype)
    # Where exp overflows, the quotient is the zero that it should be.
    one = constant(1, dtype)
    return np.divide(one, np.add(np.exp(np.negative(x, out), out), one, out), out)


declare_unary("Abs", np.abs, REALS, gpu=REALS)
declare_unary("Acos", np.arccos, INEXACT)
declare_unary("Acosh", np.arccosh, INEXACT)
declare_unary("Asin", np.arcsin, INEXACT)
declare_unary("Asinh", np.arcsinh, INEXACT)
declare_unary("Atan", np.arctan, INEXACT)
declare_unary("Atanh", np.arctanh, INEXACT)
declare_unary("Ceil", np.ceil, FLOATS, gpu=FLOATS)
declare_unary("Cos", np.cos, INEXACT, gpu=FLOATS)
declare_unary("Cosh", np.cosh, INEXACT)
declare_unary("Erf", erf, FLOATS, gpu=FLOATS)
declare_unary("Erfc", erfc, FLOATS, gpu=FLOATS)
declare_unary("Exp", np.exp, INEXACT, gpu=FLOATS)
declare_unary("Expm1", np.expm1, INEXACT, gpu=FLOATS)
declare_unary("Floor", np.floor, FLOATS, gpu=FLOATS)
declare_unary("Inv", np.reciprocal, INEXACT)
declare_unary("Log", np.log, INEXACT, gpu=FLOATS)
declare_unary("Log1p", np.log1p, INEXACT, gpu=FLOATS)
declare_unary("Neg", operator.neg, NUMBERS, gpu=REALS)
declare_unary("Reciprocal", np.reciprocal, INEXACT, gpu=FLOATS)
declare_unary("Rint", np.rint, FLOATS, gpu=FLOATS)
declare_unary("Round", _round, REALS, gpu=FLOATS)
declare_unary("Rsqrt", _rsqrt, INEXACT, gpu=FLOATS)
declare_unary("Sigmoid", sigmoid, INEXACT, gpu=FLOATS)
declare_unary("Sign", np.sign, NUMBERS, gpu=FLOATS)
declare_unary("Sin", np.sin, INEXACT, gpu=FLOATS)
declare_unary("Sinh", np.sinh, INEXACT)
declare_unary("Sqrt", np.sqrt, INEXACT, gpu=FLOATS)
declare_unary("Square", np.square, NUMBERS, gpu=REALS)
declare_unary("Tan", np.tan, INEXACT)
declare_unary("Tanh", np.tanh, INEXACT, gpu=FLOATS)

_declare_predicate("IsFinite", np.isfinite)
_declare_predicate("IsInf", np.isinf)
_declare_predicate("IsNan", np.isnan)

_declare_part("Real", np.real)
_declare_part("Imag", np.imag)
_declare_part("Angle", np.angle)


@kernel("ComplexAbs", outputs="y", elementwise=True, T=COMPLEX, Tout=PART_DTYPES.values())
def complex_abs(x: Tensor[T], /, *, Tout: DType = FLOAT32) -> Tensor[Tout]:
    _check_parts(x.dtype, Tout)
    return np.abs(x)


@kernel("Conj", elementwise=True, T=COMPLEX)
def conj(input: Tensor[T], /) -> Tensor[T]:
    return np.conj(input)


@kernel("Complex", outputs="out", elementwise=True, T=PART_DTYPES.values(), Tout=COMPLEX)
def complex_(real: Tensor[T], imag: Tensor[T], /, *, Tout: DType = COMPLEX64) -> Tensor[Tout]:
    _check_parts(Tout, real.dtype)
    # Computing real + 1j * imag would turn an infinite part into NaN.
    out = np.empty(np.broadcast(real, imag).shape, Tout)
    out.real, out.imag = real, imag
    return out
