"""Ops that rearrange a sparse tensor: a matrix of indices, a vector of values and a shape."""

import math
from typing import Any, TypeAlias

import numpy as np

from devices.dtypes import ARRAYS, BOOL, INDICES, INT64, NUMBERS
from devices.errors import invalid
from devices.kernels import Many, N, T, Tensor, kernel
from devices.kernels.coordinates import (
    MAX_ELEMENTS,
    check_rising,
    checked_sparse,
    dense_sizes,
    points_at,
    positions,
    row_major,
)
from devices.kernels.numerics import widened
from devices.kernels.operands import (
    Ints,
    check_indices,
    check_rank,
    check_shape,
    checked_axis,
    filled,
    integer,
    per_axis,
    scalar,
)
from devices.kernels.type_attrs import Tindices, num_split
from devices.shapes import checked_shape

Int64: TypeAlias = Tensor[np.int64]

SPARSE_OUTPUTS = "output_indices output_values output_shape"


@kernel("SparseToDense", outputs="dense", shaped_by="output_shape", T=ARRAYS, Tindices=INDICES)
def sparse_to_dense(
    sparse_indices: Tensor[Tindices],
    output_shape: Tensor[Tindices],
    sparse_values: Tensor[T],
    default_value: Tensor[T],
    /,
    *,
    validate_indices: bool = True,
) -> Tensor[T]:
    points = sparse_indices if sparse_indices.ndim > 1 else sparse_indices.reshape(-1, 1)
    sizes = per_axis(output_shape, "output_shape")
    check_shape(points, (len(points), len(sizes)), "sparse_indices")
    if sparse_values.ndim:
        check_shape(sparse_values, (len(points),), "sparse_values")
    dense = filled(sizes, scalar(default_value, "default_value"))
    places = positions(points, sizes)
    if validate_indices:
        check_rising(points, places)
    dense.reshape(-1)[places] = sparse_values
    return dense


@kernel("SparseReshape", outputs="output_indices output_shape", shaped_by="")
def sparse_reshape(
    input_indices: Int64, input_shape: Int64, new_shape: Int64, /
) -> tuple[Int64, Int64]:
    old = dense_sizes(input_shape, "input_shape")
    check_shape(input_indices, (*input_indices.shape[:1], len(old)), "input_indices")
    new = _resolved(per_axis(new_shape, "new_shape"), old)
    if new == old:
        return input_indices, input_shape
    return points_at(positions(input_indices, old), new), np.array(new, INT64)


def _resolved(new: Ints, old: Ints) -> Ints:
    """The new shape, with any -1 replaced by the size that it stands for."""
    total, sizes = math.prod(old), new
    if new.count(-1) == 1 and (known := -math.prod(new)) > 0:
        sizes = tuple(total // known if size == -1 else size for size in new)
    if min(sizes, default=0) < 0 or math.prod(sizes) != total:
        raise invalid(f"Cannot reshape a sparse tensor of shape {list(old)} to {list(new)}.")
    return sizes


@kernel("SparseReorder", outputs="output_indices output_values", shaped_by="", T=ARRAYS)
def sparse_reorder(
    input_indices: Int64, input_values: Tensor[T], input_shape: Int64, /
) -> tuple[Int64, Tensor[T]]:
    checked_sparse(input_indices, input_values, input_shape)
    order = row_major(input_indices)
    return input_indices[order], input_values[order]


@kernel("SparseSlice", outputs=SPARSE_OUTPUTS, T=ARRAYS)
def sparse_slice(
    indices: Int64, values: Tensor[T], shape: Int64, start: Int64, size: Int64, /
) -> tuple[Int64, Tensor[T], Int64]:
    checked_sparse(indices, values, shape)
    check_shape(start, shape.shape, "start")
    check_shape(size, shape.shape, "size")
    if (size < 0).any():
        raise invalid(f"Input 'size' must not be negative, but is {size.tolist()}.")
    moved = indices - start
    is_kept = ((moved >= 0) & (moved < size)).all(axis=1)
    return moved[is_kept], values[is_kept], np.minimum(size, np.maximum(shape - start, 0))


@kernel("SparseConcat", outputs=SPARSE_OUTPUTS, T=ARRAYS)
def sparse_concat(
    indices: Many[N, np.int64], values: Many[N, T], shapes: Many[N, np.int64], /, *, concat_dim: int
) -> tuple[Int64, Tensor[T], Int64]:
    sizes = [checked_sparse(*parts) for parts in zip(indices, values, shapes, strict=True)]
    axis = checked_axis(concat_dim, len(sizes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in sizes}) > 1:
        raise invalid(f"The shapes {[*map(list, sizes)]} may differ on axis {axis} alone.")
    widths = [shape[axis] for shape in sizes]
    if sum(widths) > MAX_ELEMENTS:
        raise invalid(f"Together the tensors are too long on axis {axis}: {sum(widths)}.")
    points, shape = np.concatenate(indices), shapes[0].copy()
    points[:, axis] += np.cumsum([0, *widths[:-1]]).repeat([*map(len, values)])
    shape[axis] = sum(widths)
    order = row_major(points)
    return points[order], np.concatenate(values)[order], shape


@kernel("SparseSplit", outputs=SPARSE_OUTPUTS, T=ARRAYS)
def sparse_split(
    split_dim: Int64, indices: Int64, values: Tensor[T], shape: Int64, /, *, num_split: int
) -> tuple[Many[num_split, np.int64], Many[num_split, T], Many[num_split, np.int64]]:
    """Split a sparse tensor. Where the parts can't be equal, the first are longer by one."""
    sizes = checked_sparse(indices, values, shape)
    axis = checked_axis(integer(split_dim, "split_dim"), len(sizes))
    if not 1 <= num_split <= sizes[axis]:
        raise invalid(f"Cannot split an axis of size {sizes[axis]} into {num_split} parts.")
    positions(indices, sizes)
    width, longer = divmod(sizes[axis], num_split)
    start, size = np.zeros_like(shape), shape.copy()
    parts: list[tuple[Any, Any, Any]] = []
    for number in range(num_split):
        size[axis] = width + (number < longer)
        parts.append(sparse_slice(indices, values, shape, start, size))
        start[axis] += size[axis]
    points, items, shapes = zip(*parts, strict=True)
    return points, items, shapes


@kernel(
    "SparseFillEmptyRows",
    outputs="output_indices output_values empty_row_indicator reverse_index_map",
    T=ARRAYS,
)
def sparse_fill_empty_rows(
    indices: Int64, values: Tensor[T], dense_shape: Int64, default_value: Tensor[T], /
) -> tuple[Int64, Tensor[T], Tensor[np.bool_], Int64]:
    if not (sizes := checked_sparse(indices, values, dense_shape)):
        raise invalid("A sparse tensor of rank 0 has no rows to fill.")
    return _fill_empty_rows(indices, values, sizes[0], default_value)


@kernel(
    "RaggedFillEmptyRows",
    outputs="output_value_rowids output_values empty_row_indicator reverse_index_map",
    T=ARRAYS,
)
def ragged_fill_empty_rows(
    value_rowids: Int64, values: Tensor[T], nrows: Int64, default_value: Tensor[T], /
) -> tuple[Int64, Tensor[T], Tensor[np.bool_], Int64]:
    check_rank(values, 1, "values")
    check_shape(value_rowids, values.shape, "value_rowids")
    points, items, is_empty, places = _fill_empty_rows(
        value_rowids[:, None], values, integer(nrows, "nrows"), default_value
    )
    return points[:, 0], items, is_empty, places


def _fill_empty_rows(
    points: Any, values: Any, height: int, default: Any
) -> tuple[Any, Any, Any, Any]:
    """The result is sorted by row. Its last part says where each value went."""
    scalar(default, "default_value")
    checked_shape((height, points.shape[1]), INT64)
    rows = points[:, 0]
    check_indices(rows, height, "rows")
    is_empty = np.ones(height, BOOL)
    is_empty[rows] = False
    empty_rows = is_empty.nonzero()[0]
    places = np.arange(len(rows), dtype=INT64)
    if np.count_nonzero(rows[1:] < rows[:-1]):
        places[rows.argsort(stable=True)] = places.copy()
    elif not len(empty_rows):
        return points, values, is_empty, places
    places += is_empty.cumsum()[rows]
    counts = np.bincount(rows, minlength=height) + is_empty
    all_points = np.zeros((len(rows) + len(empty_rows), points.shape[1]), INT64)
    all_points[:, 0] = np.arange(height).repeat(counts)
    all_points[places] = points
    all_values = filled((len(all_points),), default)
    all_values[places] = values
    return all_points, all_values, is_empty, places


@kernel("SparseFillEmptyRowsGrad", outputs="d_values d_default_value", shaped_by="", T=NUMBERS)
@kernel("RaggedFillEmptyRowsGrad", outputs="d_values d_default_value", shaped_by="", T=NUMBERS)
def fill_empty_rows_grad(
    reverse_index_map: Int64, grad_values: Tensor[T], /
) -> tuple[Tensor[T], Tensor[T]]:
    check_rank(reverse_index_map, 1, "reverse_index_map")
    check_rank(grad_values, 1, "grad_values")
    check_indices(reverse_index_map, len(grad_values), "reverse_index_map")
    of_default = widened(np.delete(grad_values, reverse_index_map)).sum()
    return grad_values[reverse_index_map], of_default.astype(grad_values.dtype)
