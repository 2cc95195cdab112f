"""`x[key]` and `x[key] = value`: a strided slice, and then a gather for any arrays in the key."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve, frozen

from devices.dtypes import BOOL, INDICES, INT64, INTEGERS, STRING
from scheduler.tracing.lowering.casts import cast, convert, operand
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import explained, store
from scheduler.tracing.lowering.primitives import (
    Size,
    broadcast,
    broadcast_together,
    count_of,
    dims_of,
    filled,
    gather,
    product,
    required,
    reshape,
    scalar,
    size_of,
    sizes_of,
    stop_gradient,
    transpose,
    vector,
)
from scheduler.tracing.scope import current_scope
from scheduler.tracing.tensors import as_tracer, constant, emit, has_tracer
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import detached, local_copy, make_view, overwrite

ALL = slice(None)
_MANY = 1 << 14
_FAR = 2**62  # Past the end of any array, and safe to add to.


def get_item(array: Any, key: Any) -> Any:
    with explained("Indexing"):
        x = as_tracer(array)
        index = _Index.of(key, x)
        window = _slice(index.basic, x)
        if index.arrays:
            return local_copy(_gather(window, index))
        if index.copies or (not window.ndim and not index.has_ellipsis):
            return local_copy(window)
        return make_view(window, x, partial(_slice, index.basic), partial(_fill, index.basic), key)


def set_item(x: Tracer, key: Any, value: Any) -> None:
    view = value.view_of if isinstance(value, Tracer) else None
    if view and view.base is x and view.key is key and key is not None:
        return  # The last step of `x[key] += y`, which has been written through already.
    with explained("Assignment"):
        _update("TensorScatterUpdate", x, key, convert(operand(value), x.dtype))


def add_at(op: str, x: Any, key: Any, values: Any) -> None:
    """`np.add.at`, in which a place that is named twice gets both values."""
    if not isinstance(x, Tracer):
        store(as_tracer(values), x)
    if x.dtype == BOOL or not np.can_cast(np.result_type(x, operand(values)), x.dtype, "same_kind"):
        raise TypeError(f"these values can't be added to an array of {x.dtype}; use astype")
    _update(op, x, key, convert(operand(values), x.dtype))


def _update(op: str, x: Tracer, key: Any, value: Any) -> None:
    index = _Index.of(key, x)
    window = _slice(index.basic, x)
    if index.arrays:
        value = _scatter(op, window, index, value)
    elif op != "TensorScatterUpdate":
        value = _fitted(value, sizes_of(window))
        value = window + value if op == "TensorScatterAdd" else window - value
    overwrite(x, _fill(index.basic, x, value))


@frozen
class _Index:
    basic: list[Any]  # Slices, positions and Nones, with ALL for each axis that an array indexes.
    arrays: dict[int, Any]  # Positions or masks, by the first axis of the slice that each indexes.
    place: int  # Where the arrays' common shape goes in the result.
    has_ellipsis: bool
    copies: bool

    @staticmethod
    def of(key: Any, x: Tracer) -> "_Index":
        items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
        ellipses = sum(item is ... for item in items)
        if (spare := x.ndim - sum(map(_axes_taken, items))) < 0 or ellipses > 1:
            raise IndexError(f"too many indices, or ellipses, for an array of shape {x.shape}")
        is_fancy = any(_is_array(item) and (item.ndim or item.dtype == BOOL) for item in items)
        basic: list[Any] = []
        arrays, spots = {}, []
        for spot, item in enumerate(items if ellipses else [*items, ...]):
            if item is ...:
                basic += [ALL] * spare
            elif item is None or isinstance(item, slice) or not is_fancy:
                basic.append(int(item) if isinstance(item, np.ndarray) else item)
            else:
                item = np.array(item) if isinstance(item, int) else item
                is_flag = item.dtype == BOOL and not item.ndim  # A 0-d mask indexes a new axis.
                arrays[len(basic)] = item.reshape(1) if is_flag else item
                basic += [None] if is_flag else [ALL] * _axes_taken(item)
                spots.append(spot)
        are_adjacent = spots and spots[-1] - spots[0] < len(spots)
        copies = any(map(_is_whole_array, items))
        return _Index(basic, arrays, min(arrays) if are_adjacent else 0, bool(ellipses), copies)

    def axes(self) -> list[int]:
        return [axis + k for axis, item in self.arrays.items() for k in range(_axes_taken(item))]


def _item(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        return slice(*map(_bound, (item.start, item.stop, item.step)))
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    array = as_tracer(item) if has_tracer(item) else np.asarray(item)
    if not isinstance(item, Tracer | np.ndarray) and 0 in array.shape:  # An empty list.
        return array.astype(INT64)
    if array.dtype != BOOL and array.dtype not in INTEGERS:
        raise IndexError(f"an index must hold integers or bools, not {array.dtype}")
    return array


def _bound(bound: Any) -> Any:
    if not isinstance(bound, Tracer):
        return None if bound is None else max(-_FAR, min(operator.index(bound), _FAR))
    if bound.dims != () or bound.dtype not in INTEGERS:
        raise TypeError(f"a slice's bounds must be integers, not {bound.spec}")
    return detached(bound)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tracer | np.ndarray)


def _is_whole_array(item: Any) -> bool:
    """Whether an index is an array and no scalar, so that NumPy would copy."""
    if isinstance(item, Tracer):
        return item.is_array and not item.read_only
    return isinstance(item, np.ndarray)


def _axes_taken(item: Any) -> int:
    if _is_array(item) and item.dtype == BOOL:
        return int(item.ndim)
    return int(item is not None and item is not ...)


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _strides(basic: Sequence[Any], x: Tracer) -> tuple[list[Any], dict[str, Any]]:
    """A StridedSlice's last three inputs, and its masks with the result's `dims`."""
    rows: list[Sequence[Any]] = []
    dims: list[int | None] = []
    sizes = iter(x.shape)
    masks = dict.fromkeys(("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    for position, item in enumerate(basic):
        if item is None:
            rows.append((0, 0, 1))
            dims.append(1)
            masks["new_axis_mask"] |= 1 << position
        elif isinstance(item, slice):
            start, stop, step = item.start, item.stop, 1 if item.step is None else item.step
            rows.append((0 if start is None else start, 0 if stop is None else stop, step))
            is_known = (size := next(sizes)) is not None and not has_tracer((start, stop, step))
            dims.append(len(range(size)[item]) if is_known else None)
            masks["begin_mask"] |= (start is None) << position
            masks["end_mask"] |= (stop is None) << position
        else:
            if (size := next(sizes)) is not None and isinstance(item, int):
                _check_range(np.array(item), size)
            rows.append((item, item + 1 if isinstance(item, int) else item, 1))
            masks["shrink_axis_mask"] |= 1 << position
    if has_tracer(rows):
        rows = [[convert(end, INT64) for end in row] for row in rows]
    inputs = [vector(column) for column in zip(*rows, strict=True)]
    if len({tensor.dtype for tensor in inputs}) > 1:
        inputs = [cast(tensor, INT64) for tensor in inputs]
    return inputs, {**masks, "dims": tuple(dims)}


def _slice(basic: Sequence[Any], x: Tracer) -> Any:
    if all(map(_is_all, basic)):
        return x
    inputs, attrs = _strides(basic, x)
    return emit("StridedSlice", x, *inputs, **attrs)


def _fill(basic: Sequence[Any], x: Tracer, value: Tracer) -> Any:
    value = _fitted(value, sizes_of(_slice(basic, x)))
    if all(map(_is_all, basic)):
        return value
    inputs, attrs = _strides(basic, x)
    return emit("TensorStridedSliceUpdate", x, *inputs, value, **{**attrs, "dims": x.dims})


def _fitted(value: Any, sizes: Sequence[Size]) -> Any:
    """Broadcast a value as assignment does, which also drops leading axes of size one."""
    extra = value.ndim - len(sizes)
    if extra > 0 and set(value.shape[:extra]) == {1}:
        value = reshape(value, sizes_of(value)[extra:])
    return broadcast(value, sizes)


def _check_range(positions: Any, size: int) -> None:
    if (outside := (positions < -size) | (positions >= size)).any():
        raise IndexError(f"index {positions[outside][0]} is outside an axis of size {size}")


def from_the_start(positions: Any, size: Size) -> Any:
    """Positions that count from the start. One that is out of range stays so."""
    if isinstance(positions, np.ndarray) and not isinstance(size, Tracer):
        _check_range(positions := positions.astype(INT64), size)
        return constant(np.where(positions < 0, positions + size, positions))
    positions = as_tracer(positions)
    is_unsigned = positions.dtype.kind in "ub"
    positions = cast(positions, positions.dtype if positions.dtype in INDICES else INT64)
    return positions if is_unsigned else np.where(positions < 0, positions + size, positions)


def coordinates(mask: Any) -> Any:
    """The coordinates of a mask's true elements, one to a row."""
    if isinstance(mask, np.ndarray):
        return constant(np.argwhere(mask))
    return emit("Where", mask, dims=(None, mask.ndim))


def _checked_mask(mask: Any, x: Tracer, first_axis: int) -> Any:
    for axis, size in enumerate(mask.shape):
        if None in (size, x.shape[first_axis + axis]):
            mask = as_tracer(mask)
            fits = size_of(mask, axis) == size_of(x, first_axis + axis)
            mask = required(fits, "A boolean index doesn't match the array's shape.", mask)
        elif size != x.shape[first_axis + axis]:
            raise IndexError(f"a boolean index of shape {mask.shape} doesn't match {x.shape}")
    return mask


def _points(x: Tracer, index: _Index) -> Any:
    """The places that the arrays name, with their coordinates along the last axis."""
    columns = []
    for axis, item in index.arrays.items():
        if item.dtype != BOOL:
            columns.append(cast(from_the_start(item, size_of(x, axis)), INT64))
            continue
        rows = coordinates(_checked_mask(item, x, axis))
        if len(index.arrays) == 1:
            return rows
        columns += [rows[:, column] for column in range(item.ndim)]
    return np.stack(broadcast_together(columns), -1)


def _indexed_first(x: Tracer, index: _Index) -> list[int]:
    axes = index.axes()
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]


def _into_place(rank: int, count: int, place: int) -> list[int]:
    """The order of axes that moves the first `count` of them to `place`."""
    return [*range(count, count + place), *range(count), *range(count + place, rank)]


def _masked_as_one(x: Tracer, mask: Any, axis: int) -> tuple[Any, Any]:
    """`x` with the axes under a mask merged into one, and the positions that the mask picks."""
    positions = as_tracer(np.flatnonzero(_checked_mask(mask, x, axis)))
    sizes, stop = sizes_of(x), axis + mask.ndim
    merged = [*sizes[:axis], product(sizes[axis:stop]), *sizes[stop:]]
    return reshape(x, merged) if mask.ndim > 1 else x, positions


def take_positions(x: Tracer, positions: Any, axis: int) -> Any:
    """Gather along an axis. A negative position counts from the end."""
    if _are_many_elements(x, positions):
        return _take_elements(x, positions)
    return gather(x, from_the_start(positions, size_of(x, axis)), axis)


def _are_many_elements(x: Tracer, positions: Any) -> bool:
    """Whether checking the positions would be much of the work, which NumPy does as it goes."""
    if x.ndim != 1 or not isinstance(positions, Tracer) or positions.dtype not in INDICES:
        return False
    return not positions.is_static or count_of(positions) > _MANY


@stands_for(np.take)
def _take_elements(x: Tracer, positions: Tracer) -> Any:
    return gather(x, from_the_start(positions, size_of(x, 0)), 0)


def _gather(x: Tracer, index: _Index) -> Any:
    (axis, first), *others = index.arrays.items()
    if not others and first.dtype != BOOL:
        return take_positions(x, first, axis)
    if not others:
        merged, positions = _masked_as_one(x, first, axis)
        return gather(merged, positions, axis)
    points, table = _points(x, index), transpose(x, _indexed_first(x, index))
    inner = range(points.shape[-1], x.ndim)
    if 0 in table.shape[inner.start :]:  # GatherNd refuses an empty table.
        zero = scalar(b"" if x.dtype == STRING else 0, x.dtype)
        rows = filled([*sizes_of(points)[:-1], *sizes_of(table, inner)], zero)
    else:
        rows = emit("GatherNd", table, points, dims=points.shape[:-1] + table.shape[inner.start :])
    return transpose(rows, _into_place(rows.ndim, points.ndim - 1, index.place))


def _scatter(op: str, x: Tracer, index: _Index, value: Any) -> Any:
    (axis, first), *others = index.arrays.items()
    is_overwrite = op == "TensorScatterUpdate"
    if is_overwrite and not others and first.dtype == BOOL and not value.ndim:
        mask = _checked_mask(first, x, axis)[(..., *(None,) * (x.ndim - axis - first.ndim))]
        return reshape(np.where(mask, value, x), sizes_of(x))
    if is_overwrite and not others and first.dtype == BOOL and first.ndim > 1:
        merged, positions = _masked_as_one(x, first, axis)
        return reshape(
            _scatter(op, merged, evolve(index, arrays={axis: positions}), value), sizes_of(x)
        )
    if not others and _are_many_elements(x, first):

        @stands_for(_update_by_numpy, "put" if is_overwrite else "ufunc.at")
        def lower(x: Tracer, positions: Tracer, value: Tracer, *, op: str) -> Any:
            return _scatter_points(op, x, evolve(index, arrays={0: positions}), value)

        return lower(x, first, _fitted(value, sizes_of(first)), op=op)
    return _scatter_points(op, x, index, value)


def _update_by_numpy(x: Any, positions: Any, values: Any, *, op: str) -> Any:
    updated = x.copy()
    if op == "TensorScatterUpdate":
        updated[positions] = values
    else:
        (np.add if op == "TensorScatterAdd" else np.subtract).at(updated, positions, values)
    return updated


def _scatter_points(op: str, x: Tracer, index: _Index, value: Any) -> Any:
    order = _indexed_first(x, index)
    points, table = _points(x, index), transpose(x, order)
    outer, inner = sizes_of(points)[:-1], sizes_of(table)[points.shape[-1] :]
    placing = _into_place(len(outer) + len(inner), len(outer), index.place)
    rows = _fitted(value, [[*outer, *inner][axis] for axis in placing])
    if 0 in dims_of([*outer, *inner]):
        return x
    rows = reshape(transpose(rows, np.argsort(placing).tolist()), [product(outer), *inner])
    points = reshape(points, [product(outer), points.shape[-1]])
    if op == "TensorScatterUpdate" and current_scope().is_differentiated:
        rows = _only_last_counts(rows, points, table)
    updated = emit(op, table, points, rows, dims=table.dims)
    return transpose(updated, np.argsort(order).tolist())


def _only_last_counts(rows: Any, points: Any, table: Tracer) -> Any:
    """Stop the gradient of each row that a later one overwrites."""
    ends = (convert(end, INT64) for end in (0, count_of(points, [0]), 1))
    numbers = emit("Range", *ends, dims=points.shape[:1])
    blank = filled(sizes_of(table, range(points.shape[1])), scalar(0, INT64))
    winners = emit("TensorScatterUpdate", blank, points, numbers, dims=blank.dims)
    is_last = emit("GatherNd", winners, points, dims=numbers.dims) == numbers
    return np.where(is_last[(..., *(None,) * (rows.ndim - 1))], rows, stop_gradient(rows))
