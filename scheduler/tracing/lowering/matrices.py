"""Diagonals, triangles, norms and other functions of vectors and matrices."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devices.dtypes import BOOL, FLOAT64, INEXACT
from scheduler.tracing.lowering.casts import cast, promote
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import broadcast, flatten, gather, integers, reshape
from scheduler.tracing.lowering.reductions import as_rows, keeping_dims
from scheduler.tracing.lowering.statistics import squared_magnitude
from scheduler.tracing.lowering.ufuncs import part_dtype
from scheduler.tracing.tensors import constant


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Any:
    return np.where(_on_or_below(m, k), m, np.zeros((), m.dtype))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Any:
    return np.where(_on_or_below(m, k - 1), np.zeros((), m.dtype), m)


def _on_or_below(m: Any, diagonal: int) -> Any:
    return np.tri(m.shape[-2:][0], m.shape[-1], diagonal, BOOL)


@implements(np.diagonal, returns=Result.READ_ONLY_VIEW)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    axes = normalize_axis_tuple((axis1, axis2), a.ndim)
    rows, columns = (a.shape[axis] for axis in axes)
    first_row, first_column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - first_row, columns - first_column), 0)
    places = first_row * columns + first_column + np.arange(length) * (columns + 1)
    return gather(as_rows(a, axes), integers(places), a.ndim - 2)


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.diagonal, returns=Result.READ_ONLY_VIEW)
def linalg_diagonal(x: Array, *, offset: int = 0) -> Any:
    return diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def linalg_trace(x: Array, *, offset: int = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@implements(np.diag, returns=Result.AS_RETURNED)
def diag(v: Operand, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("it takes a vector or a matrix")
    return np.diagflat(v, k) if v.ndim == 1 else np.diagonal(v, k)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Any:
    return _diagflat(v, k=k)


@stands_for(np.diagflat)
def _diagflat(v: Any, *, k: int) -> Any:
    square = np.zeros_like(v, shape=(v.size + abs(k),) * 2)
    square[np.arange(v.size) + max(-k, 0), np.arange(v.size) + max(k, 0)] = flatten(v)
    return square


@implements(np.fill_diagonal, returns=Result.AS_RETURNED)
def fill_diagonal(a: Operand, val: Operand) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("it takes a matrix, or an array whose sizes are all equal")
    line = np.arange(min(a.shape))
    a[(line,) * a.ndim] = np.resize(val, len(line))


@implements(np.kron)
def kron(a: Array, b: Array) -> Any:
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    spaced = reshape(a, [n for size in left for n in (size, 1)])
    blocks = spaced * reshape(b, [n for size in right for n in (1, size)])
    return reshape(blocks, [m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: AnySize, b: AnySize, *, axis: int = -1) -> Any:
    x, y = promote([np.moveaxis(vectors, axis, -1) for vectors in (a, b)])
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ValueError("the vectors must have three components")
    return np.moveaxis(_cross(x, y), -1, axis)


@stands_for(np.cross)
def _cross(x: Any, y: Any) -> Any:
    after, before = [1, 2, 0], [2, 0, 1]
    return x[..., after] * y[..., before] - x[..., before] * y[..., after]


@implements(np.linalg.matrix_power, returns=Result.AS_RETURNED)
def matrix_power(a: Operand, n: int) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError("it takes square matrices")
    if n < 0:
        return matrix_power(np.linalg.inv(a), -n)
    if n == 0:
        return broadcast(constant(np.eye(a.shape[-1], dtype=a.dtype)), a.shape)
    if n == 1:
        return a
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.linalg.norm)
def norm(x: AnySize, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = x if x.dtype in INEXACT else cast(x, FLOAT64)
    if axis is None and ord is None:
        return _length(x, keepdims=bool(keepdims))
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError("a norm is taken over one axis or over two")
    only("ord", ord, None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if ord in ("nuc", 2, -2):
        s = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        result = s.sum(-1) if ord == "nuc" else s.max(-1, initial=0) if ord > 0 else s.min(-1)
        return keeping_dims(result, axes, keepdims)
    if ord is None or isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    return _extreme_sum(x, ord=ord, axis=axes, keepdims=bool(keepdims))


@stands_for(np.linalg.norm, "linalg.norm")
def _length(x: Any, *, keepdims: bool) -> Any:
    return np.sqrt(np.sum(squared_magnitude(x), keepdims=keepdims))


@stands_for(np.linalg.norm, "linalg.norm")
def _extreme_sum(x: Any, *, ord: float, axis: tuple[int, int], keepdims: bool) -> Any:
    sums = np.sum(abs(x), axis[0] if abs(ord) == 1 else axis[1], keepdims=True)
    if ord > 0:
        return np.max(sums, axis, keepdims=keepdims, initial=0)
    return np.min(sums, axis, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: AnySize, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"vectors have no norm of order {ord!r}")
    x = x if x.dtype in INEXACT else cast(x, FLOAT64)
    if ord == 2:
        return np.sqrt(np.sum(squared_magnitude(x), axis, keepdims=keepdims))
    if ord == math.inf:
        return np.max(abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return np.min(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(abs(x) if ord else x != 0, axis, part_dtype(x.dtype), keepdims=keepdims)
    return np.sum(abs(x) ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: AnySize, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


def _declare_indices_from(function: Any) -> None:
    @implements(function, returns=Result.AS_RETURNED)
    def indices_from(arr: Array, *args: Any, **kwargs: Any) -> Any:
        """Only the shape counts, so these are NumPy's own arrays."""
        return function(np.broadcast_to(False, arr.shape), *args, **kwargs)


_declare_indices_from(np.diag_indices_from)
_declare_indices_from(np.tril_indices_from)
_declare_indices_from(np.triu_indices_from)
