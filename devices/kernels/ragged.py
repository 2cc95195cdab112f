"""Ragged tensors: flat values, and for each ragged axis the splits that cut them into rows."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, FLOATS, INDICES, INT64, UINT64, DType, name_of
from devices.errors import invalid
from devices.kernels import Many, T, Tensor, kernel
from devices.kernels.coordinates import ranks_in_runs
from devices.kernels.numerics import widened
from devices.kernels.operands import (
    check_indices,
    check_min_rank,
    check_rank,
    per_axis,
    sole_integer,
)
from devices.kernels.texts import checked_splits, runs, splits_of
from devices.kernels.type_attrs import RAGGED_RANK, Tindex, Tindices, Tshape, Tsplits, Tvalues
from devices.shapes import checked_shape

OUTPUT_RAGGED_RANK = TypeVar("OUTPUT_RAGGED_RANK")
PARAMS_RAGGED_RANK = TypeVar("PARAMS_RAGGED_RANK")
num_row_partition_tensors = TypeVar("num_row_partition_tensors")

Partition = Literal["FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"]


def nested_lengths(nested_splits: Sequence[Any], values: Any) -> list[Any]:
    """The lengths of the rows on each ragged axis, whose splits must fit the next one's."""
    check_min_rank(values, 1, "values")
    if not nested_splits:
        raise invalid("A ragged tensor needs at least one vector of row splits.")
    totals = [*(splits.size - 1 for splits in nested_splits[1:]), len(values)]
    return [checked_splits(s, n, "row_splits") for s, n in zip(nested_splits, totals, strict=True)]


def checked_splits_of(counts: Any, dtype: DType) -> Any:
    """The row splits for counts that come from data, and may add up to anything."""
    total = int(counts.sum(dtype=np.float64))
    if total >= 1 << (8 * dtype.itemsize - 1):
        raise invalid(f"{total} values are too many for row splits of type {name_of(dtype)}.")
    checked_shape((total,), INT64)
    return splits_of(counts, dtype)


@kernel("RaggedTensorToTensor", outputs="result", T=ARRAYS, Tindex=INDICES, Tshape=INDICES)
def ragged_to_dense(
    shape: Tensor[Tshape],
    values: Tensor[T],
    default_value: Tensor[T],
    row_partition_tensors: Many[num_row_partition_tensors, Tindex],
    /,
    *,
    row_partition_types: tuple[Partition, ...],
) -> Tensor[T]:
    """Rows are cut or padded to `shape`, where -1 stands for the longest."""
    check_min_rank(values, 1, "values")
    height, axes = _axes(row_partition_tensors, row_partition_types)
    widths = (columns.item(columns.argmax()) + 1 if len(columns) else 0 for _, columns in axes)
    bounds = (height, *widths, *values.shape[1:])
    wanted = per_axis(shape, "shape") if shape.ndim else (int(shape),) * len(bounds)
    sizes = [bound if size == -1 else size for size, bound in zip(wanted, bounds, strict=False)]
    element = values.shape[1:]
    if len(wanted) != len(bounds) or tuple(sizes[1 + len(axes) :]) != element:
        raise invalid(f"A ragged tensor within {list(bounds)} can't take the shape {list(wanted)}.")
    if default_value.ndim > len(element):
        raise invalid(f"The default value must broadcast to the shape {list(element)}.")
    dense = np.empty(checked_shape(sizes, values.dtype), values.dtype)
    dense[...] = default_value
    point = _coordinates(axes, len(values))
    places = point[0].astype(INT64)  # One flat index is quicker than one for each axis.
    for coordinate, size in zip(point[1:], sizes[1:], strict=False):
        places *= size
        places += coordinate
    fits = [p < size for p, size, bound in zip(point, sizes, bounds, strict=False) if size < bound]
    if fits:
        is_kept = reduce(np.logical_and, fits)
        places, values = places[is_kept], values[is_kept]
    dense.reshape(math.prod(sizes[: len(point)]), *element)[places] = values
    return dense


def _axes(tensors: Sequence[Any], kinds: Sequence[Partition]) -> tuple[int, list[tuple[Any, Any]]]:
    """The number of rows; and on each ragged axis, the row and the column of each item."""
    if len(tensors) != len(kinds) or not kinds or "FIRST_DIM_SIZE" in kinds[1:]:
        raise invalid(f"The partition types {list(kinds)} don't fit {len(tensors)} tensors.")
    if kinds[0] == "VALUE_ROWIDS" or kinds == ("FIRST_DIM_SIZE",):
        raise invalid("The partitions must start with row splits, or with a size and row ids.")
    is_sized = kinds[0] == "FIRST_DIM_SIZE"
    count = height = sole_integer(tensors[0], "nrows") if is_sized else tensors[0].size - 1
    axes = []
    for kind, tensor in zip(kinds[is_sized:], tensors[is_sized:], strict=True):
        check_rank(tensor, 1, "row_partition_tensors")
        if kind == "VALUE_ROWIDS":
            check_indices(tensor, count, "value_rowids")
            axes.append((tensor, ranks_in_runs(tensor[:, None])))
        elif count < 0 or len(tensor) != count + 1:
            raise invalid(f"{len(tensor)} row splits can't bound {max(count, 0)} rows.")
        else:
            checked_shape(tensor[-1:], INT64)
            axes.append(_rows_and_columns(checked_splits(tensor, tensor[-1], "row_splits")))
        count = len(axes[-1][0])
    return height, axes


def _rows_and_columns(lengths: Any) -> tuple[Any, Any]:
    return np.arange(len(lengths)).repeat(lengths), runs(0, lengths)


def _coordinates(axes: Sequence[tuple[Any, Any]], count: int) -> list[Any]:
    """Where each of the `count` values lies, as a vector for each axis."""
    if len(axes[-1][0]) != count:
        raise invalid(f"The row partitions hold {len(axes[-1][0])} values, but there are {count}.")
    point = [*axes[0]]
    for rows, columns in axes[1:]:
        point = [*(coordinate[rows] for coordinate in point), columns]
    return point


@kernel(
    "RaggedTensorToSparse",
    outputs="sparse_indices sparse_values sparse_dense_shape",
    T=ARRAYS,
    Tsplits=INDICES,
)
def ragged_to_sparse(
    rt_nested_splits: Many[RAGGED_RANK, Tsplits], rt_dense_values: Tensor[T], /
) -> tuple[Tensor[np.int64], Tensor[T], Tensor[np.int64]]:
    lengths = nested_lengths(rt_nested_splits, rt_dense_values)
    count, *element = rt_dense_values.shape
    point = _coordinates([*map(_rows_and_columns, lengths)], count)
    shape = (len(lengths[0]), *(rows.max(initial=0) for rows in lengths), *element)
    indices = np.empty(checked_shape((len(shape), count, *element), INT64), INT64)
    for axis, coordinate in enumerate(point):
        indices[axis].T[...] = coordinate
    for axis, coordinate in enumerate(np.indices(element, sparse=True), len(point)):
        indices[axis] = coordinate
    return indices.reshape(len(shape), -1).T, rt_dense_values.ravel(), np.array(shape, INT64)


@kernel(
    "RaggedGather",
    outputs="output_nested_splits output_dense_values",
    Tvalues=ARRAYS,
    Tindices=INDICES,
    Tsplits=INDICES,
)
def ragged_gather(
    params_nested_splits: Many[PARAMS_RAGGED_RANK, Tsplits],
    params_dense_values: Tensor[Tvalues],
    indices: Tensor[Tindices],
    /,
    *,
    OUTPUT_RAGGED_RANK: int,
) -> tuple[Many[OUTPUT_RAGGED_RANK, Tsplits], Tensor[Tvalues]]:
    lengths = nested_lengths(params_nested_splits, params_dense_values)
    if (rank := indices.ndim - 1 + len(lengths)) != OUTPUT_RAGGED_RANK:
        raise invalid(f"The result has {rank} ragged axes, not {OUTPUT_RAGGED_RANK}.")
    check_indices(indices, len(lengths[0]), "indices")
    dtype, nested, count = params_nested_splits[0].dtype, [], 1
    for size, width in zip(indices.shape, indices.shape[1:], strict=False):
        count *= size
        nested.append(np.arange(*checked_shape((count + 1,), dtype), dtype=dtype) * width)
    chosen = indices.ravel()
    for splits, counts in zip(params_nested_splits, lengths, strict=True):
        nested.append(checked_splits_of(counts[chosen], dtype))
        chosen = runs(splits[chosen], counts[chosen])
    checked_shape((len(chosen), *params_dense_values.shape[1:]), params_dense_values.dtype)
    return nested[not indices.ndim :], params_dense_values.take(chosen, 0)


@kernel(
    "RaggedRange", outputs="rt_nested_splits rt_dense_values", T=FLOATS | INDICES, Tsplits=INDICES
)
def ragged_range(
    starts: Tensor[T], limits: Tensor[T], deltas: Tensor[T], /, *, Tsplits: DType = INT64
) -> tuple[Tensor[Tsplits], Tensor[T]]:
    given = (starts, limits, deltas)
    if len(shapes := {x.shape for x in given if x.ndim}) > 1 or max(x.ndim for x in given) > 1:
        raise invalid("Starts, limits and deltas must be scalars, or vectors of one length.")
    if shapes and starts.dtype.kind == "i" and not deltas.ndim and deltas == 1:
        counts = np.maximum(np.subtract(limits, starts, dtype=INT64), 0)
        if not np.count_nonzero((counts > 0) != (limits > starts)):  # If not, one has overflowed.
            splits = checked_splits_of(counts, Tsplits)
            return splits, runs(starts, counts).astype(starts.dtype, copy=False)
    rows = np.empty((3, *(shapes.pop() if shapes else (1,))), widened(starts).dtype)
    rows[0], rows[1], rows[2] = given
    start, limit, delta = rows
    if not delta.all():
        raise invalid("A range's delta must not be zero.")
    counts = np.where((limit > start) == (delta > 0), _steps(start, limit, delta), 0)
    if not np.isfinite(counts).all():
        raise invalid("A range's bounds must be finite.")
    splits = checked_splits_of(counts, Tsplits)
    counts = counts.astype(INT64)
    values = start.repeat(counts) + runs(0, counts).astype(rows.dtype) * delta.repeat(counts)
    return splits, values.astype(starts.dtype, copy=False)


def _steps(start: Any, limit: Any, delta: Any) -> Any:
    """How many deltas it takes to cover the distance, whichever way they point."""
    if start.dtype.kind == "f":
        return np.ceil(abs((limit - start) / delta)).astype(np.float64)
    # Unsigned, since the distance between two int64s may not be one.
    distance = np.maximum(start, limit).astype(UINT64) - np.minimum(start, limit).astype(UINT64)
    steps, rest = np.divmod(distance, abs(delta.astype(INT64)).astype(UINT64))
    return steps + (rest > 0)
