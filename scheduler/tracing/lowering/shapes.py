"""Functions that give an array another shape or order of axes, and those that ask about it."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devices.dtypes import INT64, INTEGERS
from scheduler.tracing.lowering import primitives
from scheduler.tracing.lowering.casts import convert, python_type
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import (
    Size,
    Tensor,
    broadcast,
    broadcast_together,
    count_of,
    counting,
    dims_of,
    flatten,
    gather,
    sizes_of,
    vector,
)
from scheduler.tracing.scope import refusal
from scheduler.tracing.tensors import as_tracer, emit, has_tracer
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import detached


def _declare_query(function: Any, answer: Any) -> None:
    @implements(function, returns=Result.AS_RETURNED)
    def query(a: Operand) -> Any:
        return answer(a)


_declare_query(np.shape, lambda x: x.sizes())
_declare_query(np.ndim, lambda x: x.ndim)
_declare_query(np.iscomplexobj, lambda x: x.dtype.kind == "c")
_declare_query(np.isrealobj, lambda x: x.dtype.kind != "c")


@implements(np.size, returns=Result.AS_RETURNED)
def size(a: Operand, axis: Any = None) -> Size:
    return count_of(a, None if axis is None else normalize_axis_tuple(axis, a.ndim))


@implements(np.result_type, returns=Result.AS_RETURNED)
def result_type(*arrays_and_dtypes: Operand) -> Any:
    def untraced(x: Any) -> Any:
        return x if not isinstance(x, Tracer) else kind() if (kind := python_type(x)) else x.dtype

    return np.result_type(*map(untraced, arrays_and_dtypes))


def as_sizes(shape: Any) -> list[Size]:
    """A shape that the user gives, in which a size may be traced."""
    sizes = list(shape) if isinstance(shape, tuple | list) or np.ndim(shape) else [shape]
    for size in sizes:
        if size is None:
            raise refusal(
                "A size is None. If it came from x.shape, it depends on data: "
                "write -1, or np.size(x, axis)."
            )
        if isinstance(size, Tracer) and (size.dims != () or size.dtype not in INTEGERS):
            raise TypeError(f"a size must be an integer, not {size.spec}")
    return [convert(s, INT64) if isinstance(s, Tracer) else operator.index(s) for s in sizes]


@implements(np.reshape, returns=Result.VIEW_OR_COPY)
def reshape(a: AnySize, shape: Operand, order: Any = "C", *, copy: bool | None = None) -> Any:
    only("order", order or "C", "C", "F")
    sizes = as_sizes(shape)
    if order == "F":
        return np.transpose(reshape(np.transpose(a), sizes[::-1]))
    if a.is_static and not has_tracer(sizes):
        return primitives.reshape(a, np.broadcast_to(False, a.shape).reshape(sizes).shape)
    dims = tuple(None if size is None or size < 0 else size for size in dims_of(sizes))
    return emit("Reshape", a, vector(sizes), dims=dims)


@implements(np.ravel, returns=Result.VIEW_OR_COPY)
def ravel(a: AnySize, order: Any = "C") -> Any:
    only("order", order or "C", "C", "F")
    return flatten(np.transpose(a) if order == "F" else a)


@implements(np.expand_dims, returns=Result.VIEW)
def expand_dims(a: AnySize, axis: Any) -> Any:
    rank = a.ndim + np.size(axis)
    added, sizes = normalize_axis_tuple(axis, rank), iter(sizes_of(a))
    return primitives.reshape(a, [1 if k in added else next(sizes) for k in range(rank)])


@implements(np.squeeze, returns=Result.VIEW)
def squeeze(a: AnySize, axis: Any = None) -> Any:
    if axis is None and not a.is_static:
        raise ValueError("where a size depends on data, `axis` must say what to remove")
    ones = [k for k, size in enumerate(a.shape) if size == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, a.ndim or 1)
    if any(size not in (1, None) for k, size in enumerate(a.shape) if k in dropped):
        raise ValueError(f"only an axis of size one can be removed from the shape {a.shape}")
    return primitives.reshape(a, sizes_of(a, (k for k in range(a.ndim) if k not in dropped)))


def _declare_at_least(function: Any, new_axes: list[tuple[int, ...]]) -> None:
    @implements(function, returns=Result.AS_RETURNED)
    def at_least(*arys: Operand) -> Any:
        arrays = [as_tracer(array) for array in arys]
        wider = [np.expand_dims(x, new_axes[x.ndim]) if new_axes[x.ndim :] else x for x in arrays]
        return wider[0] if len(wider) == 1 else tuple(wider)


_declare_at_least(np.atleast_1d, [(0,)])
_declare_at_least(np.atleast_2d, [(0, 1), (0,)])
_declare_at_least(np.atleast_3d, [(0, 1, 2), (0, 2), (2,)])


def _declare_permutation(function: Any) -> None:
    @implements(function, returns=Result.VIEW)
    def permute(a: AnySize, *args: Any, **options: Any) -> Any:
        # An empty array in which each axis's size is its number shows where NumPy moves each.
        order = function(np.empty(tuple(range(a.ndim))), *args, **options).shape
        return primitives.transpose(a, order)


for _function in (np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose):
    _declare_permutation(_function)
_declare_permutation(np.linalg.matrix_transpose)


@implements(np.broadcast_to, returns=Result.READ_ONLY_VIEW)
def broadcast_to(array: AnySize, shape: Operand) -> Any:
    return broadcast(array, nonnegative(as_sizes(shape)))


def as_shape(shape: Any) -> tuple[Tensor, tuple[int | None, ...]]:
    """A shape that the user gives, as a vector, with what is known of its sizes."""
    sizes = nonnegative(as_sizes(shape))
    return vector(sizes), dims_of(sizes)


def nonnegative(sizes: list[Size]) -> list[Size]:
    if any(size is not None and size < 0 for size in dims_of(sizes)):
        raise ValueError("a size can't be negative")
    return sizes


@implements(np.broadcast_arrays, returns=Result.AS_RETURNED)
def broadcast_arrays(*args: Operand) -> Any:
    arrays = [as_tracer(arg) for arg in args]
    sizes = sizes_of(broadcast_together(arrays)[0])
    is_whole = [x.is_static and x.dims == dims_of(sizes) for x in arrays]
    return tuple(
        x if w else np.broadcast_to(x, sizes) for x, w in zip(arrays, is_whole, strict=True)
    )


@implements(np.meshgrid)
def meshgrid(*xi: Operand, sparse: bool = False, indexing: str = "xy") -> Any:
    only("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        np.expand_dims(flatten(as_tracer(x)), [k for k in axes if k != axis])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(lines if sparse else broadcast_together(lines))


@implements(np.flip, returns=Result.VIEW)
def flip(m: AnySize, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return detached(m[tuple(slice(None, None, -1 if k in axes else None) for k in range(m.ndim))])


@implements(np.flipud, returns=Result.VIEW)
def flipud(m: AnySize) -> Any:
    return flip(m, 0)


@implements(np.fliplr, returns=Result.VIEW)
def fliplr(m: AnySize) -> Any:
    return flip(m, 1)


@implements(np.rot90, returns=Result.VIEW)
def rot90(m: AnySize, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return np.swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.lib.stride_tricks.sliding_window_view, returns=Result.READ_ONLY_VIEW)
def sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Any:
    np.lib.stride_tricks.sliding_window_view(np.broadcast_to(False, x.shape), window_shape, axis)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    return _windows(x, window_shape=tuple(as_sizes(window_shape)), axis=tuple(axes))


@stands_for(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Any, *, window_shape: tuple[int, ...], axis: tuple[int, ...]) -> Any:
    for k, width in zip(axis, window_shape, strict=True):
        windows = counting(x.shape[k] - width + 1)[:, None] + counting(width)
        x = np.moveaxis(gather(x, windows, k), k + 1, -1)
    return x


@implements(np.resize)
def resize(a: Array, new_shape: Any) -> Any:
    sizes = nonnegative(as_sizes(new_shape))
    if not a.size:
        return np.zeros_like(a, shape=sizes)
    return reshape(_cycled(flatten(a), count=math.prod(sizes)), sizes)


def _cycle_by_numpy(flat: Any, *, count: int) -> Any:
    """`np.resize` gives a part of a longer array, which would have to be copied again."""
    cycled, whole = np.empty(count, flat.dtype), count - count % len(flat)
    cycled[:whole].reshape(-1, len(flat))[...] = flat
    cycled[whole:] = flat[: count - whole]
    return cycled


@stands_for(_cycle_by_numpy, "resize")
def _cycled(flat: Any, *, count: int) -> Any:
    return np.tile(flat, -(-count // len(flat)))[:count]
