"""The functions that index: by position, by mask, or by which elements are not zero."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from devices.dtypes import BOOL, INT64, INTEGERS
from devices.kernels.operands import check_indices, unraveled
from scheduler.tracing.lowering.casts import cast, cast_safely, operand
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import (
    AnySize,
    Array,
    Operand,
    Result,
    implements,
    only,
    store,
    with_static_shape,
)
from scheduler.tracing.lowering.indexing import coordinates, from_the_start, take_positions
from scheduler.tracing.lowering.primitives import (
    along,
    broadcast,
    broadcast_size,
    flat_unless_axis,
    flatten,
    gather,
    integers,
    required,
    size_of,
    sizes_of,
)
from scheduler.tracing.tensors import as_tracer, emit, has_tracer
from scheduler.tracing.tracer import Tracer

_MAX_SLICES = 8


def _positions(indices: Any) -> Any:
    positions = as_tracer(indices) if has_tracer(indices) else np.asarray(indices)
    if positions.dtype not in INTEGERS | {BOOL} and 0 not in positions.shape:
        raise TypeError(f"the indices must be integers, not {positions.dtype}")
    return positions


@implements(np.take)
def take(a: AnySize, indices: Operand, axis: int | None = None, *, mode: str = "raise") -> Any:
    only("mode", mode, "raise", "wrap", "clip")
    x, axis = flat_unless_axis(a, axis)
    positions, size = _positions(indices), size_of(x, axis)
    if mode == "raise":
        return take_positions(x, positions, axis)
    positions = cast(as_tracer(positions), INT64)
    inside = positions % size if mode == "wrap" else positions.clip(0, size - 1)
    return take_positions(x, inside, axis)


@implements(np.take_along_axis)
def take_along_axis(arr: AnySize, indices: AnySize, axis: int | None = -1) -> Any:
    x, axis = _lined_up(arr, indices, axis)
    x, positions = (np.moveaxis(array, axis, -1) for array in (x, indices))
    if x.shape[:-1] != positions.shape[:-1] or None in x.shape[:-1]:
        pairs = zip(sizes_of(x)[:-1], sizes_of(positions)[:-1], strict=True)
        batch = [*map(broadcast_size, pairs)]
        x, positions = (broadcast(array, [*batch, size_of(array, -1)]) for array in (x, positions))
    return np.moveaxis(pick(x, from_the_start(positions, size_of(x, -1))), -1, axis)


def pick(rows: Tracer, columns: Tracer) -> Any:
    """From each row, the elements that the same row of `columns` names."""
    last = rows.ndim - 1
    return emit("GatherV2", rows, columns, integers(last), dims=columns.dims, batch_dims=last)


def _lined_up(arr: Tracer, indices: Tracer, axis: int | None) -> tuple[Any, int]:
    x, axis = flat_unless_axis(arr, axis)
    if indices.dtype not in INTEGERS or indices.ndim != x.ndim:
        raise ValueError("the indices must be integers, with as many dimensions as the array")
    return x, axis


@implements(np.put_along_axis, returns=Result.AS_RETURNED)
def put_along_axis(arr: Operand, indices: Array, values: Operand, axis: int) -> None:
    if not isinstance(arr, Tracer):
        store(indices, arr)
    axis = normalize_axis_index(axis, arr.ndim)
    _lined_up(with_static_shape(arr, "np.put_along_axis"), indices, axis)
    key: list[Any] = [*np.indices(arr.shape, sparse=True)]
    key[axis] = indices
    arr[tuple(key)] = values


@implements(np.copyto, returns=Result.AS_RETURNED)
def copyto(dst: Operand, src: Operand, casting: Any = "same_kind", where: Operand = True) -> None:
    value = operand(src)
    is_weak = np.result_type(dst, value) == dst.dtype
    store(np.full_like(dst, value) if is_weak else as_tracer(value), dst, casting, where)


@implements(np.argwhere)
def argwhere(a: AnySize) -> Any:
    return coordinates(cast(a, BOOL)) if a.ndim else argwhere(flatten(a))[:, :0]


@implements(np.nonzero)
def nonzero(a: AnySize) -> Any:
    if not a.ndim:
        raise ValueError("a 0-d array has no coordinates; use np.atleast_1d")
    return _nonzero(cast(a, BOOL))


def _nonzero_by_numpy(mask: Any) -> Any:
    return tuple(unraveled(np.flatnonzero(mask), mask.shape))


@stands_for(_nonzero_by_numpy, "nonzero")
def _nonzero(mask: Any) -> Any:
    return np.unstack(argwhere(mask), axis=1)


@implements(np.flatnonzero)
def flatnonzero(a: AnySize) -> Any:
    return _flatnonzero(cast(a, BOOL))


@stands_for(np.flatnonzero)
def _flatnonzero(x: Any) -> Any:
    return flatten(argwhere(flatten(x)))


@implements(np.compress)
def compress(condition: Operand, a: AnySize, axis: int | None = None) -> Any:
    if np.ndim(condition := operand(condition)) != 1:
        raise ValueError("the condition must be a vector")
    x, axis = flat_unless_axis(a, axis)
    if not isinstance(condition, Tracer):
        return take(x, np.flatnonzero(condition), axis)
    return gather(x, np.flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Operand, arr: AnySize) -> Any:
    return compress(np.ravel(operand(condition)), arr)


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Any:
    x, axis = flat_unless_axis(arr, axis)
    return picked([x], np.delete(np.arange(x.shape[axis]), obj), axis)


def picked(arrays: Sequence[Any], positions: Any, axis: int) -> Any:
    """Take known positions of arrays that are laid end to end, by slices if a few will do."""
    starts = np.cumsum([0, *(x.shape[axis] for x in arrays)])
    sources = starts.searchsorted(positions, "right") - 1
    cuts = np.flatnonzero((np.diff(positions) != 1) | (np.diff(sources) != 0)) + 1
    if len(cuts) >= _MAX_SLICES or not len(positions):
        return gather(np.concatenate(arrays, axis), integers(positions), axis)
    runs = zip(sources[[0, *cuts]], np.split(positions - starts[sources], cuts), strict=True)
    return np.concatenate([arrays[k][along(axis, slice(r[0], r[-1] + 1))] for k, r in runs], axis)


@implements(np.choose)
def choose(a: Array, choices: Operand, *, mode: str = "raise") -> Any:
    only("mode", mode, "raise")
    options = list(choices)
    chosen = np.select([a == k for k in range(len(options))], options, options[0])
    is_valid = (cast_safely(a, INT64) >= 0) & (a < len(options))
    return required(is_valid, "np.choose has no such choice.", chosen)


@implements(np.unravel_index)
def unravel_index(indices: AnySize, shape: Any, order: str = "C") -> Any:
    only("order", order, "C")
    return _unravel(cast_safely(indices, INT64), shape=tuple(np.atleast_1d(shape).tolist()))


def _unravel_by_numpy(flat: Any, *, shape: tuple[int, ...]) -> Any:
    check_indices(flat, math.prod(shape), "indices")
    return tuple(unraveled(flat, shape))


@stands_for(_unravel_by_numpy, "unravel_index")
def _unravel(flat: Any, *, shape: tuple[int, ...]) -> Any:
    flat = required((flat >= 0) & (flat < math.prod(shape)), "An index is outside the shape.", flat)
    return tuple(flat // math.prod(shape[k + 1 :]) % size for k, size in enumerate(shape))
