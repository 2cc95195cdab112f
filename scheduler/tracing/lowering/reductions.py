"""Sums, extremes and means along axes, whole or running, with NaNs or without."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devices.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INEXACT, INT64, DType
from scheduler.tracing.lowering.casts import cast, convert, operand
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Operand, implements
from scheduler.tracing.lowering.primitives import (
    Size,
    broadcast_like,
    count_of,
    flat_unless_axis,
    flatten,
    integers,
    required,
    reshape,
    sizes_of,
    transpose,
)
from scheduler.tracing.lowering.ufuncs import unordered
from scheduler.tracing.tensors import emit
from scheduler.tracing.tracer import Tracer

Axis: TypeAlias = int | tuple[int, ...] | None
Axes: TypeAlias = tuple[int, ...]

_OF_BOOLS = {"Sum": "Any", "Prod": "All", "Max": "Any", "Min": "All"}


def axes_of(x: Tracer, axis: Axis) -> Axes:
    if axis is None or (axis in (0, -1) and not x.ndim):
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def with_axes(x: Tracer, axis: Axis, keepdims: bool = False) -> tuple[Any, Axes]:
    """An array and the axes to reduce. One of unknown rank can still be reduced as a whole."""
    x = flatten(x) if x.dims is None and axis is None and not keepdims else x
    return x, axes_of(x, axis)


def as_rows(x: Tracer, axes: Axes) -> Any:
    """Merge these axes into one, which comes last."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    moved = transpose(x, [*others, *axes])
    return moved if len(axes) == 1 else reshape(moved, [*sizes_of(x, others), count_of(x, axes)])


def keeping_dims(reduced: Any, axes: Axes, keepdims: bool) -> Any:
    return np.expand_dims(reduced, axes) if keepdims else reduced


def reduce(op: str, x: Tracer, axes: Axes, keepdims: bool = False) -> Any:
    if not axes:
        return x
    dims = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    kept = tuple(size for axis, size in enumerate(dims) if keepdims or axis not in axes)
    op = _OF_BOOLS.get(op, op) if x.dtype == BOOL else op
    return emit(op, x, integers(axes), dims=kept, keep_dims=bool(keepdims))


def nonempty(x: Tracer, axes: Axes) -> Any:
    message = "An empty array has no largest or smallest element"
    if isinstance(count := count_of(x, axes), Tracer):
        return required(count > 0, f"{message}.", x)
    if not count:
        raise ValueError(message.lower())
    return x


def masked(x: Tracer, where: Any, neutral: Any) -> Any:
    return x if where is True else np.where(_mask(where, x), x, neutral)


def _mask(where: Any, x: Tracer) -> Any:
    if np.result_type(where := operand(where)) != BOOL:
        raise TypeError("`where` must hold bools")
    return broadcast_like(convert(where, BOOL), x)


def total_dtype(x: Tracer, dtype: Any) -> DType:
    total: DType = np.add.reduce(np.empty(0, x.dtype), dtype=dtype).dtype
    return total


def mean_dtype(x: Tracer, dtype: Any = None) -> DType:
    return np.dtype(dtype) if dtype is not None else x.dtype if x.dtype in INEXACT else FLOAT64


def count_where(x: Tracer, axes: Axes, keepdims: bool, where: Any) -> Size:
    if where is True:
        return count_of(x, axes)
    return reduce("Sum", cast(_mask(where, x), INT64), axes, keepdims)


def _declare_total(function: Any, skipping_nans: Any, op: str, ufunc: np.ufunc) -> None:
    @implements(function)
    def total(
        a: AnySize,
        axis: Axis = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Any:
        dtype = total_dtype(a, dtype)
        if a.dtype != dtype and a.dtype.kind in "biu" and where is True and initial is None:
            x, axes = with_axes(a, axis, keepdims)
            if axes:
                return widening(x, axis=axes, dtype=dtype, keepdims=bool(keepdims))
        x = masked(cast(a, dtype), where, dtype.type(ufunc.identity))
        x, axes = with_axes(x, axis, keepdims)
        if not axes and dtype in INEXACT:
            x = ufunc(x, ufunc.identity)  # This makes 0.0 of -0.0, as NumPy does.
        result = reduce(op, x, axes, keepdims)
        return result if initial is None else ufunc(convert(operand(initial), dtype), result)

    @stands_for(ufunc.reduce, function.__name__, fuses=True)
    def widening(x: Tracer, *, axis: Axes, dtype: DType, keepdims: bool) -> Any:
        """NumPy casts a little at a time, and so makes no wider copy."""
        return reduce(op, cast(x, dtype), axis, keepdims)

    _declare_skipping(skipping_nans, function, ufunc.identity)


def _declare_skipping(skipping_nans: Any, function: Any, neutral: int) -> None:
    @implements(skipping_nans)
    def skip(a: AnySize, *args: Any, **options: Operand) -> Any:
        return function(_without_nans(a, neutral), *args, **options)


def _without_nans(x: Tracer, neutral: float) -> Any:
    return np.where(np.isnan(x), neutral, x) if x.dtype in INEXACT else x


def _declare_running(function: Any, standard: Any, skipping_nans: Any, op: str) -> None:
    neutral = int(op == "Cumprod")

    @implements(function)
    def running(a: AnySize, axis: int | None = None, dtype: Any = None) -> Any:
        dtype = total_dtype(a, dtype)
        x, axis = flat_unless_axis(cast(a, dtype), axis)
        x = cast(x, INT64) if dtype == BOOL else x
        return cast(emit(op, x, integers(axis), dims=x.dims), dtype)

    @implements(standard)
    def cumulative(
        x: AnySize, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of several dimensions needs `axis`")
        result = running(x, axis, dtype)
        if not include_initial:
            return result
        widths = [(0, 0)] * result.ndim
        widths[axis or 0] = (1, 0)
        return np.pad(result, widths, constant_values=neutral)

    _declare_skipping(skipping_nans, function, neutral)


def _declare_extreme(
    functions: tuple[Any, ...], skipping_nans: Any, op: str, ufunc: np.ufunc, worst: float
) -> None:
    @implements(*functions)
    def extreme(
        a: AnySize,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Any:
        if a.dtype.kind == "c":
            unordered()
        if initial is None:
            if where is not True:
                raise ValueError("`where` needs `initial`")
            x, axes = with_axes(a, axis, keepdims)
            return reduce(op, nonempty(x, axes), axes, keepdims)
        start = convert(operand(initial), a.dtype)
        return ufunc(
            reduce(op, *with_axes(masked(a, where, start), axis, keepdims), keepdims), start
        )

    @implements(skipping_nans)
    def skip(a: AnySize, axis: Axis = None, *, keepdims: bool = False, **options: Operand) -> Any:
        if a.dtype not in INEXACT or options:
            return extreme(_without_nans(a, worst), axis, keepdims=keepdims, **options)
        x, axes = with_axes(a, axis, keepdims)
        return of_numbers(nonempty(x, axes), axis=axes, keepdims=bool(keepdims))

    @stands_for((np.fmax if op == "Max" else np.fmin).reduce, skipping_nans.__name__)
    def of_numbers(x: Any, **along: Any) -> Any:
        result = extreme(_without_nans(x, worst), **along)
        return np.where(np.all(np.isnan(x), **along), math.nan, result)


def _declare_search(function: Any, skipping_nans: Any, op: str, worst: float) -> None:
    def search(a: Tracer, axis: int | None, keepdims: bool, find: Callable[..., Any]) -> Any:
        if a.dtype.kind == "c":
            unordered()
        x, along = flat_unless_axis(a, axis)
        found = find(x if x.shape[along] is None else nonempty(x, (along,)), axis=along)
        return keeping_dims(found, axes_of(a, axis), True) if keepdims else found

    def first(op: str, x: Any, axis: int) -> Any:
        return emit(op, x, integers(axis), dims=x.shape[:axis] + x.shape[axis + 1 :])

    @stands_for(function)
    def nan_or_best(x: Tracer, *, axis: int) -> Any:
        if x.dtype not in INEXACT:
            return first(op, x, axis)
        is_nan = np.isnan(x)  # NumPy stops at one, where TensorFlow passes over it.
        return np.where(is_nan.any(axis), first("ArgMax", is_nan, axis), first(op, x, axis))

    def best_number(x: Tracer, *, axis: int) -> Any:
        found = first(op, _without_nans(x, worst), axis)
        if x.dtype not in INEXACT:
            return found
        return required(~np.isnan(x).all(axis), "A slice has nothing but NaNs.", found)

    @implements(function)
    def position(a: AnySize, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return search(a, axis, keepdims, nan_or_best)

    @implements(skipping_nans)
    def skip(a: AnySize, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return search(a, axis, keepdims, best_number)


def _declare_truth(function: Any, op: str) -> None:
    @implements(function)
    def truth(
        a: AnySize, axis: Axis = None, *, keepdims: bool = False, where: Operand = True
    ) -> Any:
        x = masked(cast(a, BOOL), where, op == "All")
        return reduce(op, *with_axes(x, axis, keepdims), keepdims)


_declare_total(np.sum, np.nansum, "Sum", np.add)
_declare_total(np.prod, np.nanprod, "Prod", np.multiply)
_declare_running(np.cumsum, np.cumulative_sum, np.nancumsum, "Cumsum")
_declare_running(np.cumprod, np.cumulative_prod, np.nancumprod, "Cumprod")
_declare_extreme((np.max, np.amax), np.nanmax, "Max", np.maximum, -math.inf)
_declare_extreme((np.min, np.amin), np.nanmin, "Min", np.minimum, math.inf)
_declare_search(np.argmax, np.nanargmax, "ArgMax", -math.inf)
_declare_search(np.argmin, np.nanargmin, "ArgMin", math.inf)
_declare_truth(np.all, "All")
_declare_truth(np.any, "Any")


def _without_dtype(function: Any) -> Callable[..., Any]:
    def reduction(x: Any, dtype: Any = None, **options: Any) -> Any:
        return function(x if dtype is None else x.astype(dtype), **options)

    return reduction


# The functions that `ufunc.reduce` stands for.
REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: _without_dtype(np.max),
    np.minimum: _without_dtype(np.min),
    np.logical_and: _without_dtype(np.all),
    np.logical_or: _without_dtype(np.any),
}


@implements(np.mean)
def mean(
    a: AnySize,
    axis: Axis = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Operand = True,
) -> Any:
    dtype = mean_dtype(a, dtype)
    if where is True and {a.dtype, dtype} <= INEXACT:
        x, axes = with_axes(cast(a, dtype), axis, keepdims)
        if axes:
            return reduce("Mean", x, axes, keepdims)
    x, axes = with_axes(a, axis, keepdims)
    total = np.sum(x, axes, FLOAT32 if dtype in HALVES else dtype, keepdims=keepdims, where=where)
    return cast(total / count_where(x, axes, keepdims, where), dtype)


@implements(np.nanmean)
def nanmean(a: AnySize, *args: Any, where: Operand = True, **options: Any) -> Any:
    return mean(a, *args, where=where_numbers(a, where), **options)


def where_numbers(x: Tracer, where: Any) -> Any:
    if x.dtype not in INEXACT:
        return where
    return ~np.isnan(x) if where is True else ~np.isnan(x) & where


@implements(np.count_nonzero)
def count_nonzero(a: AnySize, axis: Axis = None, *, keepdims: bool = False) -> Any:
    if axis is None and not keepdims:
        return _count_true(cast(a, BOOL))
    return np.sum(cast(a, BOOL), axis, keepdims=keepdims)


@stands_for(np.count_nonzero)
def _count_true(mask: Any) -> Any:
    return np.sum(mask)


@implements(np.ptp)
def ptp(a: AnySize, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)
