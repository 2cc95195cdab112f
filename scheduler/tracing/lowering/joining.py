"""Functions that join arrays, cut them up, repeat them or put borders around them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from devices.dtypes import INT64
from scheduler.tracing.lowering.casts import cast, cast_safely, convert, operand, promote
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import (
    along,
    broadcast,
    broadcast_together,
    flat_unless_axis,
    flatten,
    gather,
    integers,
    reshape,
    sizes_of,
)
from scheduler.tracing.lowering.shapes import as_sizes, nonnegative
from scheduler.tracing.lowering.taking import picked
from scheduler.tracing.tensors import as_tracer, emit, may_be_equal
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import local_copy


def _of_one_dtype(arrays: Any, dtype: Any, casting: Any) -> list[Any]:
    xs = [local_copy(as_tracer(array)) for array in arrays]
    if not xs:
        raise ValueError("there must be at least one array")
    dtype = np.result_type(*(x.dtype for x in xs)) if dtype is None else dtype
    return [cast_safely(x, dtype, casting) for x in xs]


def _agreed(shapes: Sequence[tuple[Any, ...]], xs: Sequence[Tracer]) -> list[int | None]:
    known = shapes[0]
    for shape in shapes:
        if not may_be_equal(known, shape):
            raise ValueError(f"arrays of the shapes {[x.shape for x in xs]} don't fit together")
        known = tuple(b if a is None else a for a, b in zip(known, shape, strict=True))
    return list(known)


@implements(np.concatenate)
def concatenate(
    arrays: Operand, axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if axis is None:
        arrays = [flatten(x) for x in promote(arrays)]
    xs = _of_one_dtype(arrays, dtype, casting)
    axis = normalize_axis_index(axis or 0, xs[0].ndim)
    dims = _agreed([(*x.shape[:axis], x.ndim, *x.shape[axis + 1 :]) for x in xs], xs)
    lengths = [x.shape[axis] for x in xs]
    dims[axis] = None if None in lengths else sum(lengths)
    return emit("ConcatV2", *xs, integers(axis), dims=tuple(dims)) if xs[1:] else xs[0]


@implements(np.stack)
def stack(arrays: Operand, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    xs = _of_one_dtype(arrays, dtype, casting)
    dims = _agreed([x.shape for x in xs], xs)
    dims.insert(axis := normalize_axis_index(axis, len(dims) + 1), len(xs))
    return emit("Pack", *xs, dims=tuple(dims), axis=axis)


@implements(np.vstack)
def vstack(tup: Operand, **options: Any) -> Any:
    return concatenate([np.atleast_2d(operand(x)) for x in tup], 0, **options)


@implements(np.hstack)
def hstack(tup: Operand, **options: Any) -> Any:
    xs = [np.atleast_1d(operand(x)) for x in tup]
    return concatenate(xs, min(xs[0].ndim - 1, 1), **options)


@implements(np.dstack)
def dstack(tup: Operand) -> Any:
    return concatenate([np.atleast_3d(operand(x)) for x in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Operand) -> Any:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_tracer, tup)], 1)


@implements(np.block)
def block(arrays: Operand) -> Any:
    def depth(nested: Any) -> int:
        depths = set(map(depth, nested)) if isinstance(nested, list) else {-1}
        if len(depths) != 1 or isinstance(nested, tuple):
            raise ValueError("the blocks must be in lists of one depth, none of them empty")
        return depths.pop() + 1

    def rank(nested: Any) -> int:
        return max(map(rank, nested)) if isinstance(nested, list) else as_tracer(nested).ndim

    def join(nested: Any, level: int) -> Any:
        if level:
            return concatenate([join(item, level - 1) for item in nested], -level)
        return np.expand_dims(x := as_tracer(nested), tuple(range(ndim - x.ndim)))

    ndim = max(depth(arrays), rank(arrays))
    return join(arrays, depth(arrays))


@implements(np.append)
def append(arr: AnySize, values: AnySize, axis: int | None = None) -> Any:
    return concatenate([arr, values], axis)


@implements(np.insert)
def insert(arr: Array, obj: Any, values: Operand, axis: int | None = None) -> Any:
    x, axis = flat_unless_axis(arr, axis)
    new = convert(operand(values), x.dtype)
    new = np.expand_dims(new, tuple(range(x.ndim - new.ndim)))
    if not isinstance(obj, slice) and not np.ndim(obj):
        new = np.moveaxis(new, 0, axis)
    length = x.shape[axis]
    count = len(np.insert(np.arange(length), obj, 0)) - length
    count = new.shape[axis] if count == 1 else count
    order = np.insert(np.arange(length), obj, length + np.arange(count))
    new = np.broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return picked([x, new], order, axis)


@implements(np.unstack, returns=Result.AS_RETURNED)
def unstack(x: Operand, *, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(x[along(axis, layer)] for layer in range(len(np.moveaxis(x, axis, 0))))


def _pieces(function: Any, x: Any, indices_or_sections: Any, axis: int) -> list[Any]:
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, None]
    else:
        whole = np.broadcast_to(False, len(np.moveaxis(x, axis, 0)))
        cuts = np.cumsum([0, *map(len, function(whole, indices_or_sections))]).tolist()
    return [x[along(axis, slice(*ends))] for ends in pairwise(cuts)]


def _declare_split(function: Any) -> None:
    @implements(function, returns=Result.VIEW)
    def split(ary: AnySize, indices_or_sections: Any, axis: int = 0) -> Any:
        return _pieces(function, ary, indices_or_sections, axis)


def _declare_split_along(function: Any, axis: int, least_rank: int) -> None:
    @implements(function, returns=Result.VIEW)
    def split(ary: AnySize, indices_or_sections: Any) -> Any:
        if ary.ndim < least_rank:
            raise ValueError(f"the array must have {least_rank} or more dimensions")
        return _pieces(np.split, ary, indices_or_sections, min(axis, ary.ndim - 1))


_declare_split(np.split)
_declare_split(np.array_split)
_declare_split_along(np.vsplit, 0, 2)
_declare_split_along(np.hsplit, 1, 1)
_declare_split_along(np.dsplit, 2, 3)


@implements(np.tile, returns=Result.NEW_ARRAY)
def tile(A: Array, reps: Any) -> Any:
    counts = nonnegative(as_sizes(reps))
    counts = [1] * (A.ndim - len(counts)) + counts
    x = reshape(A, (1,) * (len(counts) - A.ndim) + A.shape)
    dims = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    return x if dims == x.dims else emit("Tile", x, integers(counts), dims=dims)


@implements(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Any:
    x, axis = flat_unless_axis(a, axis)
    if np.size(repeats) == 1:
        return _repeat_each(x, repeats=len(np.repeat(0, repeats)), axis=axis)
    return gather(x, integers(np.repeat(np.arange(x.shape[axis]), repeats)), axis)


@stands_for(np.repeat)
def _repeat_each(x: Any, *, repeats: int, axis: int) -> Any:
    before, (size, *after) = x.shape[:axis], x.shape[axis:]
    copies = broadcast(np.expand_dims(x, axis + 1), [*before, size, repeats, *after])
    return reshape(copies, [*before, size * repeats, *after])


@implements(np.roll, returns=Result.NEW_ARRAY)
def roll(a: AnySize, shift: Operand, axis: Any = None) -> Any:
    if axis is None:
        return reshape(roll(flatten(a), shift, 0), sizes_of(a))
    axes = np.array(normalize_axis_tuple(axis, a.ndim, allow_duplicate=True), INT64)
    shifts, along_axes = broadcast_together([cast(as_tracer(shift), INT64), as_tracer(axes)])
    if shifts.ndim > 1:
        raise ValueError("`shift` must be a number or a vector")
    return emit("Roll", a, shifts, along_axes, dims=a.dims)


@implements(np.pad, returns=Result.NEW_ARRAY)
def pad(
    array: AnySize, pad_width: Any, mode: Any = "constant", *, constant_values: Operand = 0
) -> Any:
    only("mode", mode, "constant", "empty", "edge", "wrap", "reflect", "symmetric")
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(k, array.ndim): pair for k, pair in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(k, 0), 2) for k in range(array.ndim)]
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))
    if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
        raise ValueError("the widths must be integers of 0 or more")
    if mode not in ("constant", "empty"):
        return _continued(array, pad_width=tuple(map(tuple, widths.tolist())), mode=mode)
    values = convert(operand(constant_values), array.dtype)
    if not values.ndim:
        return _bordered(array, widths, values)
    values = np.broadcast_to(values, widths.shape)
    for side in np.ndindex(widths.shape):  # The later axes' values fill the corners.
        one_side = np.zeros_like(widths)
        one_side[side] = widths[side]
        array = _bordered(array, one_side, values[side])
    return array


@stands_for(np.pad)
def _continued(x: Any, *, pad_width: tuple[tuple[int, int], ...], mode: Any) -> Any:
    """Pad with the array's own elements."""
    for axis, widths in enumerate(pad_width):
        if any(widths):
            line = np.arange(len(np.moveaxis(x, axis, 0)))
            x = gather(x, integers(np.pad(line, widths, mode)), axis)
    return x


def _bordered(x: Tracer, widths: Any, value: Any) -> Any:
    if not widths.any():
        return x
    pairs = zip(x.shape, widths.sum(1).tolist(), strict=True)
    dims = tuple(None if size is None else size + added for size, added in pairs)
    return emit("PadV2", x, integers(widths), value, dims=dims)
