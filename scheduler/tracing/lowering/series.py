"""Functions of sampled values: differences, integrals, interpolation and convolution."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from devices.dtypes import BOOL, FLOAT64, INTEGERS
from scheduler.tracing.lowering.casts import cast, cast_safely, convert, operand, promote
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import along, broadcast, flatten, sizes_of
from scheduler.tracing.tensors import as_tracer

_LATER, _EARLIER = slice(1, None), slice(-1)


@implements(np.diff, returns=Result.AS_RETURNED)
def diff(
    a: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None
) -> Any:
    if n < 0:
        raise ValueError("`n` can't be negative")
    if n == 0:
        return a
    x = as_tracer(a)
    axis = normalize_axis_index(axis, x.ndim)
    edge = [1 if k == axis else size for k, size in enumerate(sizes_of(x))]
    parts = [as_tracer(part) for part in (prepend, x, append) if part is not None]
    x = np.concatenate([part if part.ndim else broadcast(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = x[along(axis, _LATER)], x[along(axis, _EARLIER)]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@implements(np.ediff1d)
def ediff1d(ary: AnySize) -> Any:
    return flatten(ary)[1:] - flatten(ary)[:-1]


@implements(np.gradient)
def gradient(f: Array, spacing: Operand = 1.0, *, axis: Any = None, edge_order: int = 1) -> Any:
    only("edge_order", edge_order, 1)
    if np.ndim(spacing):
        raise ValueError("in a traced function the spacing must be one number")
    x = cast(f, FLOAT64) if f.dtype in INTEGERS else f
    slopes = []
    for k in normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim):
        if x.shape[k] < 2:
            raise ValueError("an axis needs at least two elements")
        steps = x[along(k, _LATER)] - x[along(k, _EARLIER)]
        middle = (x[along(k, slice(2, None))] - x[along(k, slice(-2))]) / 2
        ends = steps[along(k, slice(1))], steps[along(k, slice(-1, None))]
        slopes.append(cast(np.concatenate([ends[0], middle, ends[1]], k) / spacing, x.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def trapezoid(y: AnySize, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Any:
    axis = normalize_axis_index(axis, y.ndim)
    if x is not None and np.ndim(x := operand(x)) == 1:
        dx = np.diff(x)[(..., *(None,) * (y.ndim - axis - 1))]
    elif x is not None:
        dx = np.diff(x, axis=axis - y.ndim)
    return np.sum(dx * (y[along(axis, _LATER)] + y[along(axis, _EARLIER)]) / 2.0, axis - y.ndim)


@implements(np.polyval)
def polyval(p: Array, x: AnySize) -> Any:
    y = np.zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


@implements(np.interp)
def interp(x: AnySize, xp: Array, fp: Array, left: Operand = None, right: Operand = None) -> Any:
    if xp.ndim != 1 or xp.shape != fp.shape or not len(xp):
        raise ValueError("`xp` and `fp` must be vectors of one length, and not empty")
    x, xp, fp = (cast_safely(values, FLOAT64) for values in (x, xp, fp))
    first = fp[0] if left is None else convert(operand(left), FLOAT64)
    last = fp[-1] if right is None else convert(operand(right), FLOAT64)
    if first.ndim or last.ndim:
        raise ValueError("`left` and `right` must be numbers")
    return _interpolate(x, xp, fp, first, last)


@stands_for(np.interp)
def _interpolate(x: Any, xp: Any, fp: Any, first: Any, last: Any) -> Any:
    start = np.clip(np.searchsorted(xp, x, "right") - 1, 0, max(len(xp) - 2, 0))
    x0, x1, y0, y1 = (np.take(v, start + k, mode="clip") for v in (xp, fp) for k in (0, 1))
    between = (y1 - y0) / (x1 - x0) * (x - x0) + y0
    between = np.where(np.isnan(between) & (y0 == y1) & ~np.isnan(x), y0, between)
    is_special = [x < xp[0], x > xp[-1], x == xp[-1], (x == x0) & ~np.isfinite(between)]
    return np.select(is_special, [first, last, fp[-1], y0], between)


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: str = "full") -> Any:
    return _convolve(*_signals(*np.atleast_1d(a, v), mode), mode=mode)


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: str = "valid") -> Any:
    return _correlate(*_signals(a, v, mode), mode=mode)


def _signals(a: Any, v: Any, mode: str) -> list[Any]:
    only("mode", mode, "full", "same", "valid")
    if a.ndim != 1 or v.ndim != 1 or not len(a) or not len(v):
        raise ValueError("it takes two vectors that are not empty")
    return promote([a, v])


@stands_for(np.convolve)
def _convolve(a: Any, v: Any, *, mode: str) -> Any:
    long, short = sorted((a, v), key=len, reverse=True)
    return _sliding_products(long, short[::-1], mode)


@stands_for(np.correlate)
def _correlate(a: Any, v: Any, *, mode: str) -> Any:
    if len(a) >= len(v):
        return _sliding_products(a, v.conj(), mode)
    return _sliding_products(v.conj(), a, mode)[::-1]


def _sliding_products(long: Any, short: Any, mode: str) -> Any:
    width, windows = len(short), np.lib.stride_tricks.sliding_window_view
    reach = {"full": (width - 1,) * 2, "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}
    terms = windows(np.pad(long, reach[mode]), width) * short
    if not any(reach[mode]):
        return np.sum(terms, -1, long.dtype)
    # The padding is no term of the sum: zero times an infinite weight would be NaN.
    is_inside = windows(np.pad(np.ones_like(long, BOOL), reach[mode]), width)
    return np.sum(terms, -1, long.dtype, where=is_inside)
