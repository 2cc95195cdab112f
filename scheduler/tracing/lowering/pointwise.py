"""Elementwise functions that are no ufuncs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from devices.dtypes import BOOL, FLOAT64, INEXACT, INTEGERS
from scheduler.tracing.lowering.casts import cast, convert, operand, promote, python_type
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import elementwise, filled_like, scalar
from scheduler.tracing.lowering.ufuncs import from_parts, part
from scheduler.tracing.tensors import as_tracer
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import local_copy, make_view


@implements(np.where, returns=Result.NEW_ARRAY)
def where(condition: AnySize, *choices: Operand) -> Any:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise ValueError("give both x and y, or neither")
    return elementwise("SelectV2", cast(condition, BOOL), *promote(choices))


@implements(np.select, returns=Result.NEW_ARRAY)
def select(condlist: Operand, choicelist: Operand, default: Operand = 0) -> Any:
    conditions = [as_tracer(condition) for condition in condlist]
    if not conditions or any(condition.dtype != BOOL for condition in conditions):
        raise TypeError("the conditions must be one or more arrays of bools")
    *choices, result = promote([*choicelist, default])
    for condition, choice in reversed([*zip(conditions, choices, strict=True)]):
        result = where(condition, choice, result)
    return result


@implements(np.clip)
def clip(
    a: AnySize,
    a_min: Operand = None,
    a_max: Operand = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype in INTEGERS:  # NumPy lets a Python int lie beyond the dtype's range.
        least, most = np.iinfo(a.dtype).min, np.iinfo(a.dtype).max
        low = _limited(low, least, is_lower=True)
        high = _limited(high, most, is_lower=False)
    x, *bounds = promote([a, *(bound for bound in (low, high) if bound is not None)])
    if len(bounds) == 2:
        return _between(x, *bounds)
    x = x if low is None else np.maximum(x, bounds[0])
    return x if high is None else np.minimum(x, bounds[-1])


@stands_for(np.clip, fuses=True)
def _between(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


def _limited(bound: Any, limit: int, *, is_lower: bool) -> Any:
    if python_type(bound) is not int:
        return bound
    if not isinstance(bound, Tracer):
        return None if (bound <= limit if is_lower else bound >= limit) else bound
    if abs(limit) >= 2**63 - 1:
        return bound
    return bound + (limit - bound) * (bound < limit if is_lower else bound > limit)


@implements(np.round, np.around)
def round_(a: AnySize, decimals: int = 0) -> Any:
    if a.dtype.kind == "c":
        return from_parts(round_(a.real, decimals), round_(a.imag, decimals))
    if a.dtype in INTEGERS:
        return a if decimals >= 0 else cast(round_(cast(a, FLOAT64), decimals), a.dtype)
    np.round(np.zeros(1, a.dtype), decimals)  # NumPy refuses to scale bools.
    scale = 10.0 ** abs(decimals)
    if decimals:
        return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return np.rint(a)


@implements(np.real, returns=Result.AS_RETURNED)
def real(val: Operand) -> Any:
    return _part_of("Real", val) if val.dtype.kind == "c" else val


@implements(np.imag, returns=Result.AS_RETURNED)
def imag(val: Operand) -> Any:
    if val.dtype.kind == "c":
        return _part_of("Imag", val)
    zeros = local_copy(filled_like(val, scalar(0, val.dtype)), val.form)
    zeros.read_only = "a real array has no imaginary part to change"
    return zeros


def _part_of(op: str, z: Tracer) -> Any:
    def write(whole: Tracer, new: Tracer) -> Any:
        other = part("Imag" if op == "Real" else "Real", whole)
        return from_parts(new, other) if op == "Real" else from_parts(other, new)

    view = make_view(part(op, z), z, lambda whole: part(op, whole), write)
    view.form = z.form
    return view


@implements(np.angle)
def angle(z: AnySize, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


def _declare_unary(function: Any, formula: Callable[[Any], Any]) -> None:
    @implements(function)
    def unary(x: AnySize) -> Any:
        return formula(x)


_declare_unary(np.fix, np.trunc)
_declare_unary(np.iscomplex, lambda x: x.imag != 0)
_declare_unary(np.isreal, lambda x: x.imag == 0)
_declare_unary(np.isposinf, lambda x: np.isinf(x) & (x > 0))
_declare_unary(np.isneginf, lambda x: np.isinf(x) & (x < 0))


@implements(np.nan_to_num)
def nan_to_num(
    x: AnySize,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Operand = None,
    neginf: Operand = None,
) -> Any:
    only("copy", copy, True)
    if x.dtype.kind == "c":
        return from_parts(*(nan_to_num(p, True, nan, posinf, neginf) for p in (x.real, x.imag)))
    if x.dtype not in INEXACT:
        return x
    most = np.finfo(x.dtype).max
    numbers = (nan, most if posinf is None else posinf, -most if neginf is None else neginf)
    choices = [convert(operand(number), x.dtype) for number in numbers]
    return select([np.isnan(x), x == math.inf, x == -math.inf], choices, x)


@implements(np.sinc)
def sinc(x: AnySize) -> Any:
    y = math.pi * x
    is_zero = y == 0
    y = np.where(is_zero, 1, y)  # The gradient at 0 would otherwise be NaN.
    return np.where(is_zero, 1, np.sin(y) / y)


@implements(np.isclose)
def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Any:
    x, y = operand(a), operand(b) * 1.0
    is_close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return is_close | np.isnan(x) & np.isnan(y) if equal_nan else is_close


@implements(np.allclose)
def allclose(a: Operand, b: Operand, *args: Operand, **options: Operand) -> Any:
    return np.all(isclose(a, b, *args, **options))


@implements(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    return np.all((a1 == a2) | np.isnan(a1) & np.isnan(a2) if equal_nan else a1 == a2)
