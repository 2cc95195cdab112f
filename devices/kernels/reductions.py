"""Sums, extremes and the like along axes, whole or running."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from devices.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    HALVES,
    INDICES,
    INT64,
    NUMBERS,
    REALS,
    UINT16,
    UINT64,
    DType,
)
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.binary import truncated_quotient
from devices.kernels.numerics import halves_in_float32, widened
from devices.kernels.operands import POSITIONS, Ints, checked_axis, integer
from devices.kernels.type_attrs import Tidx, output_type

Reducer = Callable[[Any, Ints, bool], Any]

_LONG_SUM = 4096
_SHORT_ROW = 16


@lru_cache(maxsize=1024)
def distinct_axes(axes: Ints, rank: int) -> Ints:
    distinct = {checked_axis(axis, rank) for axis in axes}
    if len(distinct) < len(axes):
        raise invalid(f"The axes {list(axes)} name an axis twice.")
    return tuple(sorted(distinct))


def _reduce(reducer: Reducer, x: Any, indices: Any, keep_dims: bool) -> Any:
    axes = distinct_axes(tuple(indices.ravel().tolist()), x.ndim)
    if not axes:
        return x
    if x.dtype in HALVES:
        return reducer(x.astype(FLOAT32), axes, keep_dims).astype(x.dtype)
    return reducer(x, axes, keep_dims)


def _fold(ufunc: np.ufunc) -> Reducer:
    return lambda x, axes, keep_dims: ufunc.reduce(x, axes, x.dtype, keepdims=keep_dims)


def _count(x: Any, axes: Ints) -> int:
    count = 1
    for axis in axes:
        count *= x.shape[axis]
    return count


def _sum(x: Any, axes: Ints, keep_dims: bool) -> Any:
    if x.size > _LONG_SUM:
        count, last = _count(x, axes), x.ndim - 1
        if count > _LONG_SUM and (last not in axes or x.shape[last] < _SHORT_ROW):
            total = _sum_as_square(x, axes, count)
            return np.expand_dims(total, axes) if keep_dims else total
        if axes == (last,) and count < _SHORT_ROW and x.dtype.kind == "f":
            # NumPy takes longer to start on a short row than BLAS takes to finish it.
            total = x.reshape(-1, count) @ np.ones(count, x.dtype)
            return total.reshape((*x.shape[:last], 1) if keep_dims else x.shape[:last])
    return x.sum(axes, x.dtype, keepdims=keep_dims)


def _sum_as_square(x: Any, axes: Ints, count: int) -> Any:
    """Lay the terms out as a square, and add it up first one way and then the other.

    Down an outer axis NumPy adds row after row to one total, which loses digits, and is slow
    where the rows are short.
    """
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*axes, *others).reshape(count, *[x.shape[axis] for axis in others])
    side = math.isqrt(count)
    square = rows[: side * side].reshape(side, side, *rows.shape[1:])
    return square.sum(0, x.dtype).sum(0, x.dtype) + rows[side * side :].sum(0, x.dtype)


def _mean(x: Any, axes: Ints, keep_dims: bool) -> Any:
    count = _count(x, axes)
    if x.dtype.kind not in "iu":
        return _sum(x, axes, keep_dims) / count
    total = x.sum(axes, INT64 if x.dtype.kind == "i" else UINT64, keepdims=keep_dims)
    return truncated_quotient(total, max(count, 1)).astype(x.dtype)


@lru_cache
def _extremes(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -math.inf, math.inf


def _max(x: Any, axes: Ints, keep_dims: bool) -> Any:
    return x.max(axes, keepdims=keep_dims, initial=_extremes(x.dtype)[0])


def _min(x: Any, axes: Ints, keep_dims: bool) -> Any:
    return x.min(axes, keepdims=keep_dims, initial=_extremes(x.dtype)[1])


def _euclidean_norm(x: Any, axes: Ints, keep_dims: bool) -> Any:
    return np.sqrt(_sum(x * x.conj(), axes, keep_dims)).astype(x.dtype)


@kernel("EuclideanNorm", shaped_by="reduction_indices", T=NUMBERS, Tidx=INDICES)
def euclidean_norm(
    input: Tensor[T], reduction_indices: Tensor[Tidx], /, *, keep_dims: bool = False
) -> Tensor[T]:
    if not reduction_indices.size:
        return abs(input).astype(input.dtype, copy=False)
    return _reduce(_euclidean_norm, input, reduction_indices, keep_dims)


def _declare(
    name: str, reducer: Reducer, dtypes: Iterable[DType], gpu: Iterable[DType] = ()
) -> None:
    @kernel(name, shaped_by="reduction_indices", gpu=gpu, T=dtypes, Tidx=INDICES)
    def reduce(
        input: Tensor[T], reduction_indices: Tensor[Tidx], /, *, keep_dims: bool = False
    ) -> Tensor[T]:
        return _reduce(reducer, input, reduction_indices, keep_dims)


def _declare_logical(name: str, reducer: Reducer) -> None:
    @kernel(name, shaped_by="reduction_indices", gpu={BOOL}, Tidx=INDICES)
    def reduce(
        input: Tensor[np.bool_], reduction_indices: Tensor[Tidx], /, *, keep_dims: bool = False
    ) -> Tensor[np.bool_]:
        return _reduce(reducer, input, reduction_indices, keep_dims)


def _declare_search(name: str, search: Callable[[Any, int], Any], *, worst: float) -> None:
    @kernel(
        name,
        shaped_by="dimension",
        gpu=FLOATS | INDICES,
        T=REALS | {BOOL},
        Tidx=POSITIONS,
        output_type=POSITIONS | {UINT16},
    )
    def find(
        input: Tensor[T], dimension: Tensor[Tidx], /, *, output_type: DType = INT64
    ) -> Tensor[output_type]:
        axis = checked_axis(integer(dimension, "dimension"), input.ndim)
        if not input.shape[axis]:
            raise invalid(f"Axis {axis} of the shape {list(input.shape)} has nothing to choose.")
        x = widened(input)
        # NumPy would choose a NaN, where TensorFlow passes over it.
        if x.dtype.kind == "f" and np.count_nonzero(is_nan := np.isnan(x)):
            x = np.where(is_nan, worst, x)
        return search(x, axis).astype(output_type, copy=False)


def _declare_scan(
    name: str, ufunc: np.ufunc, dtypes: Iterable[DType] = NUMBERS, gpu: Iterable[DType] = ()
) -> None:
    @kernel(name, outputs="out", shaped_by="", gpu=gpu, on_host="axis", T=dtypes, Tidx=INDICES)
    def scan(
        x: Tensor[T], axis: Tensor[Tidx], /, *, exclusive: bool = False, reverse: bool = False
    ) -> Tensor[T]:
        along = checked_axis(integer(axis, "axis"), x.ndim)
        wide = widened(x)
        out = np.empty(x.shape, wide.dtype)
        source, target = wide.swapaxes(0, along), out.swapaxes(0, along)
        if reverse:
            source, target = source[::-1], target[::-1]
        if exclusive:
            target[:1] = ufunc.identity
            source, target = source[:-1], target[1:]
        ufunc.accumulate(source, 0, wide.dtype, target)
        return out.astype(x.dtype, copy=False)


_declare("Sum", _sum, NUMBERS, gpu=FLOATS | INDICES)
_declare("Prod", _fold(np.multiply), NUMBERS, gpu=FLOATS | INDICES)
_declare("Mean", _mean, NUMBERS, gpu=FLOATS)
_declare("Max", _max, REALS, gpu=FLOATS | INDICES)
_declare("Min", _min, REALS, gpu=FLOATS | INDICES)
_declare_logical("All", _fold(np.logical_and))
_declare_logical("Any", _fold(np.logical_or))
_declare_search("ArgMax", lambda x, axis: x.argmax(axis), worst=-math.inf)
_declare_search("ArgMin", lambda x, axis: x.argmin(axis), worst=math.inf)
_declare_scan("Cumsum", np.add, gpu=FLOATS | INDICES)
_declare_scan("Cumprod", np.multiply)
_declare_scan("CumulativeLogsumexp", np.logaddexp, FLOATS)


@kernel("L2Loss", shaped_by="", T=FLOATS)
@halves_in_float32
def l2_loss(t: Tensor[T], /) -> Tensor[T]:
    return np.add.reduce(t * t, None) / 2
