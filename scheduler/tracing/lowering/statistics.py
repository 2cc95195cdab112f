"""Variances, weighted means, medians, quantiles and covariances."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devices.dtypes import FLOAT32, FLOAT64, HALVES, INEXACT, INT64
from scheduler.tracing.lowering.casts import cast, operand, python_type
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import broadcast_like, count_of, required, size_of
from scheduler.tracing.lowering.reductions import (
    Axis,
    as_rows,
    count_where,
    keeping_dims,
    mean_dtype,
    where_numbers,
    with_axes,
)
from scheduler.tracing.lowering.ufuncs import part_dtype
from scheduler.tracing.tensors import as_tracer
from scheduler.tracing.tracer import Tracer


def squared_magnitude(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def _declare_spread(variance: Any, deviation: Any, *, skips_nans: bool) -> None:
    @implements(variance)
    def var(
        a: AnySize,
        axis: Axis = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        where: Operand = True,
        mean: Operand = None,
        correction: float | None = None,
    ) -> Any:
        dtype = mean_dtype(a, dtype)
        if dtype not in INEXACT or (ddof and correction is not None):
            raise ValueError("`dtype` must be a float, and `ddof` excludes `correction`")
        x, axes = with_axes(cast(a, FLOAT32 if dtype in HALVES else dtype), axis, keepdims)
        where = where_numbers(x, where) if skips_nans and a.dtype in INEXACT else where
        gaps = x - (np.mean(x, axes, keepdims=True, where=where) if mean is None else mean)
        gaps = gaps if where is True else np.where(where, gaps, 0)
        total = np.sum(squared_magnitude(gaps), axes, keepdims=keepdims)
        freedom = count_where(x, axes, keepdims, where) - (correction or ddof)
        least = math.nan if skips_nans and a.dtype in INEXACT else 0
        if isinstance(freedom, Tracer):
            freedom = np.where(freedom > 0, cast(freedom, total.dtype), least)
        elif freedom <= 0:
            freedom = least
        return cast(total / freedom, part_dtype(dtype))

    @implements(deviation)
    def std(a: AnySize, *args: Any, **options: Operand) -> Any:
        return np.sqrt(variance(a, *args, **options))


_declare_spread(np.var, np.std, skips_nans=False)
_declare_spread(np.nanvar, np.nanstd, skips_nans=True)


@implements(np.average)
def average(
    a: AnySize,
    axis: Axis = None,
    weights: Operand = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    if weights is None:
        result = np.mean(a, axis, keepdims=keepdims)
        scale = cast(as_tracer(count_of(*with_axes(a, axis))), result.dtype) if returned else None
    else:
        w = _aligned(as_tracer(weights), a, axis)
        dtype = np.result_type(a.dtype, w.dtype, *([] if a.dtype in INEXACT else [FLOAT64]))
        scale = np.sum(w, axis, dtype, keepdims=keepdims)
        scale = required(scale != 0, "The weights of np.average sum to zero.", scale)
        result = np.sum(cast(a, dtype) * cast(w, dtype), axis, keepdims=keepdims) / scale
    return (result, broadcast_like(scale, result)) if returned else result


def _aligned(weights: Any, a: Tracer, axis: Axis) -> Any:
    """Weights that have only the shape of the averaged axes, with room for the others."""
    if weights.shape == a.shape:
        return weights
    axes = () if axis is None else normalize_axis_tuple(axis, a.ndim)
    if axis is None or weights.shape != tuple(a.shape[k] for k in axes):
        raise ValueError("the weights must have the array's shape, or its shape along `axis`")
    others = [k for k in range(a.ndim) if k not in axes]
    return np.expand_dims(np.transpose(weights, np.argsort(axes)), others)


class _Ranked:
    """Each slice's elements in order, for the statistics that pick from them."""

    def __init__(self, a: Tracer, axis: Axis, keepdims: bool, skips_nans: bool) -> None:
        x, self.axes = with_axes(a, axis, keepdims)
        rows = as_rows(x, self.axes)
        self._has_nans = np.isnan(rows).any(-1, keepdims=True) & (not skips_nans)
        self.count = as_tracer(size_of(rows, -1)).reshape((1,) * rows.ndim)
        if skips_nans:
            self.count = np.sum(~np.isnan(rows), -1, keepdims=True)
        # One more element, so that an empty slice has one to pick.
        self._rows = np.pad(np.sort(rows), [(0, 0)] * (rows.ndim - 1) + [(0, 1)])

    def at(self, ranks: Any) -> Any:
        ranks = np.clip(cast(ranks, INT64), 0, np.maximum(self.count - 1, 0))
        return np.take_along_axis(self._rows, ranks, -1)

    def or_nan(self, result: Any) -> Any:
        if result.dtype not in INEXACT:
            return result
        return np.where(self._has_nans | (self.count == 0), math.nan, result)


def _declare_order_statistics(functions: tuple[Any, Any, Any], *, skips_nans: bool) -> None:
    @implements(functions[0])
    def median(
        a: AnySize, axis: Axis = None, *, overwrite_input: bool = False, keepdims: bool = False
    ) -> Any:
        dtype = mean_dtype(a)
        ranked = _Ranked(cast(a, FLOAT32 if dtype in HALVES else dtype), axis, keepdims, skips_nans)
        low, high = ranked.at((ranked.count - 1) // 2), ranked.at(ranked.count // 2)
        middle = ranked.or_nan(np.where(ranked.count % 2 == 1, low + 0, (low + high + 0) / 2))
        return keeping_dims(cast(middle[..., 0], dtype), ranked.axes, keepdims)

    @implements(functions[1])
    def quantile(
        a: AnySize,
        q: Operand,
        axis: Axis = None,
        *,
        overwrite_input: bool = False,
        method: Any = "linear",
        keepdims: bool = False,
    ) -> Any:
        only("method", method, "linear", "lower", "higher", "nearest", "midpoint")
        like_q = 0.5 if python_type(q := operand(q)) else np.zeros(q.shape, q.dtype) * 1.0
        dtype = functions[1](np.ones(1, a.dtype), like_q, method=method).dtype
        fractions = _checked_fractions(q)
        ranked = _Ranked(a, axis, keepdims, skips_nans)
        rank = (ranked.count - 1) * fractions.ravel()
        if method in ("linear", "midpoint"):
            low, high = ranked.at(np.floor(rank)), ranked.at(np.floor(rank) + 1)
            share = rank % 1 if method == "linear" else np.sign(rank % 1) / 2
            share, gap = cast(share, dtype), high - low
            picked = np.where(share >= 0.5, high - gap * (1 - share), low + gap * share)
        else:
            picked = ranked.at({"lower": np.floor, "higher": np.ceil}.get(method, np.rint)(rank))
        result = np.moveaxis(keeping_dims(ranked.or_nan(picked), ranked.axes, keepdims), -1, 0)
        return result[0] if not fractions.ndim else result

    @implements(functions[2])
    def percentile(a: AnySize, q: Operand, *args: Any, **options: Any) -> Any:
        return quantile(a, operand(q) / 100, *args, **options)


def _checked_fractions(q: Any) -> Any:
    message = "quantiles must lie between 0 and 1, and percentiles between 0 and 100"
    if np.ndim(q) > 1:
        raise ValueError("`q` must be a number or a vector")
    if isinstance(q, Tracer):
        return required((q >= 0) & (q <= 1), f"{message.capitalize()}.", cast(q, FLOAT64))
    if not np.all((q >= 0) & (q <= 1)):
        raise ValueError(message)
    return as_tracer(np.asarray(q, FLOAT64))


_declare_order_statistics((np.median, np.quantile, np.percentile), skips_nans=False)
_declare_order_statistics((np.nanmedian, np.nanquantile, np.nanpercentile), skips_nans=True)


@implements(np.cov, returns=Result.NEW_ARRAY)
def cov(
    m: Array, y: Operand = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Any:
    parts = [m] if y is None else [m, as_tracer(y)]
    if any(part.ndim > 2 for part in parts):
        raise ValueError("the data must have at most two dimensions")
    rows = np.concatenate([np.atleast_2d(p if rowvar else p.T) for p in parts])
    rows = cast(rows, np.result_type(rows.dtype, FLOAT64))
    gaps = rows - rows.mean(1, keepdims=True)
    freedom = max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(gaps @ gaps.T.conj() / freedom)


@implements(np.corrcoef)
def corrcoef(x: Array, y: Operand = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviation[:, None] / deviation, -1, 1)
