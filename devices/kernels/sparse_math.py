"""Arithmetic on sparse tensors, and on the sparse and ragged values that are counted."""

from typing import Any

import numpy as np

from devices.dtypes import FLOATS, INDICES, INT64, NUMBERS, REALS, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, find_op, kernel
from devices.kernels.coordinates import checked_sparse, distinct, positions, row_major
from devices.kernels.numerics import widened
from devices.kernels.operands import (
    Ints,
    check_shape,
    checked_axis,
    integer,
    per_axis,
    scalar,
    zeros,
)
from devices.kernels.sparse import SPARSE_OUTPUTS, Int64
from devices.kernels.texts import checked_splits
from devices.kernels.type_attrs import Tidx, Tindices, Treal


def _aligned(a: tuple[Any, Any, Any], b: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """The points that either has, a row of values there for each, and where both have one."""
    if (first := checked_sparse(*a)) != (second := checked_sparse(*b)):
        raise invalid(f"The sparse tensors' shapes differ: {list(first)} and {list(second)}.")
    points, groups = distinct(np.concatenate((a[0], b[0])))
    values = np.zeros((2, len(points)), a[1].dtype)
    np.add.at(values[0], groups[: len(a[1])], a[1])
    np.add.at(values[1], groups[len(a[1]) :], b[1])
    return points, values, np.bincount(groups) > 1


@kernel("SparseAdd", outputs="sum_indices sum_values sum_shape", T=NUMBERS, Treal=REALS)
def sparse_add(
    a_indices: Int64,
    a_values: Tensor[T],
    a_shape: Int64,
    b_indices: Int64,
    b_values: Tensor[T],
    b_shape: Int64,
    thresh: Tensor[Treal],
    /,
) -> tuple[Int64, Tensor[T], Int64]:
    """Add sparse tensors. Where both have a value, a sum smaller than `thresh` is left out."""
    points, (a, b), is_sum = _aligned(
        (a_indices, a_values, a_shape), (b_indices, b_values, b_shape)
    )
    sums = a + b
    is_kept = ~is_sum | (abs(sums) >= scalar(thresh, "thresh"))
    return points[is_kept], sums[is_kept], a_shape


def _declare_extreme(name: str, choose: np.ufunc) -> None:
    @kernel(name, outputs="output_indices output_values", T=REALS)
    def extreme(
        a_indices: Int64,
        a_values: Tensor[T],
        a_shape: Int64,
        b_indices: Int64,
        b_values: Tensor[T],
        b_shape: Int64,
        /,
    ) -> tuple[Int64, Tensor[T]]:
        points, values, _ = _aligned((a_indices, a_values, a_shape), (b_indices, b_values, b_shape))
        return points, choose(*values)


_declare_extreme("SparseSparseMaximum", np.maximum)
_declare_extreme("SparseSparseMinimum", np.minimum)


@kernel("SparseTensorDenseAdd", shaped_by="", T=NUMBERS, Tindices=INDICES)
def sparse_dense_add(
    a_indices: Tensor[Tindices], a_values: Tensor[T], a_shape: Tensor[Tindices], b: Tensor[T], /
) -> Tensor[T]:
    check_shape(b, checked_sparse(a_indices, a_values, a_shape), "b")
    total = np.array(b, order="C")
    np.add.at(total.reshape(-1), positions(a_indices, b.shape), a_values)
    return total


def _declare_elementwise(name: str, dense_op: str) -> None:
    @kernel(name, shaped_by="", T=NUMBERS)
    def at_the_values(
        sp_indices: Int64, sp_values: Tensor[T], sp_shape: Int64, dense: Tensor[T], /
    ) -> Tensor[T]:
        """Combine the sparse values with a dense tensor. Only the dense side broadcasts."""
        sizes = checked_sparse(sp_indices, sp_values, sp_shape)
        shape = (1,) * (len(sizes) - dense.ndim) + dense.shape
        if dense.ndim > len(sizes) or any(
            n not in (1, size) for n, size in zip(shape, sizes, strict=True)
        ):
            raise invalid(f"Cannot broadcast {list(dense.shape)} to the sparse {list(sizes)}.")
        positions(sp_indices, sizes)
        others = dense.ravel()[positions(sp_indices * np.not_equal(shape, 1), shape)]
        op = find_op(dense_op)
        assert op is not None
        return op.run(sp_values, others)


_declare_elementwise("SparseDenseCwiseAdd", "AddV2")
_declare_elementwise("SparseDenseCwiseMul", "Mul")
_declare_elementwise("SparseDenseCwiseDiv", "Div")


def _by_group(combine: np.ufunc, values: Any, groups: Any) -> Any:
    """One total for each group, none of which is empty."""
    counts = np.bincount(groups)
    ordered = widened(values)[groups.argsort(stable=True)]
    return combine.reduceat(ordered, counts.cumsum() - counts, dtype=ordered.dtype)


def _reduce(
    combine: np.ufunc, indices: Any, values: Any, shape: Any, axes: Any, keep_dims: bool
) -> tuple[Any, Any, Ints]:
    """The elements that are left out take no part, not even as zeros in a maximum."""
    sizes = checked_sparse(indices, values, shape)
    positions(indices, sizes)
    reduced = {checked_axis(axis, len(sizes)) for axis in per_axis(axes.ravel(), "reduction_axes")}
    is_left = np.array([axis not in reduced for axis in range(len(sizes))], bool)
    if keep_dims:
        indices, shape = indices * is_left, np.where(is_left, shape, 1)
    else:
        indices, shape = indices[:, is_left], shape[is_left]
    points, groups = distinct(indices)
    return points, _by_group(combine, values, groups).astype(values.dtype), tuple(shape.tolist())


def _declare_reduction(name: str, combine: np.ufunc, dtypes: frozenset[DType]) -> None:
    @kernel(name, shaped_by="input_shape reduction_axes", T=dtypes)
    def to_dense(
        input_indices: Int64,
        input_values: Tensor[T],
        input_shape: Int64,
        reduction_axes: Tensor[np.int32],
        /,
        *,
        keep_dims: bool = False,
    ) -> Tensor[T]:
        points, totals, sizes = _reduce(
            combine, input_indices, input_values, input_shape, reduction_axes, keep_dims
        )
        output = zeros(sizes, totals.dtype)
        output.reshape(-1)[positions(points, sizes)] = totals
        return output

    @kernel(f"{name}Sparse", outputs=SPARSE_OUTPUTS, T=dtypes)
    def to_sparse(
        input_indices: Int64,
        input_values: Tensor[T],
        input_shape: Int64,
        reduction_axes: Tensor[np.int32],
        /,
        *,
        keep_dims: bool = False,
    ) -> tuple[Int64, Tensor[T], Int64]:
        points, totals, sizes = _reduce(
            combine, input_indices, input_values, input_shape, reduction_axes, keep_dims
        )
        return points, totals, np.array(sizes, INT64)


_declare_reduction("SparseReduceSum", np.add, NUMBERS)
_declare_reduction("SparseReduceMax", np.maximum, REALS)


@kernel("SparseSoftmax", shaped_by="", T=FLOATS)
def sparse_softmax(sp_indices: Int64, sp_values: Tensor[T], sp_shape: Int64, /) -> Tensor[T]:
    """Over the values that each innermost row has. The results are in row-major order."""
    if len(sizes := checked_sparse(sp_indices, sp_values, sp_shape)) < 2:
        raise invalid(f"The sparse tensor must have rank 2 or more, but has shape {list(sizes)}.")
    order = row_major(sp_indices)
    logits, (_, rows) = widened(sp_values[order]), distinct(sp_indices[order, :-1])
    powers = np.exp(logits - _by_group(np.maximum, logits, rows)[rows])
    return (powers / _by_group(np.add, powers, rows)[rows]).astype(sp_values.dtype, copy=False)


@kernel("SparseBincount", shaped_by="dense_shape size", Tidx=INDICES, T=NUMBERS)
def sparse_bincount(
    indices: Int64,
    values: Tensor[Tidx],
    dense_shape: Int64,
    size: Tensor[Tidx],
    weights: Tensor[T],
    /,
    *,
    binary_output: bool = False,
) -> Tensor[T]:
    sizes = checked_sparse(indices, values, dense_shape)
    if len(sizes) not in (1, 2):
        raise invalid(f"The sparse tensor must have rank 1 or 2, but has shape {list(sizes)}.")
    positions(indices, sizes)
    rows = positions(indices[:, :-1], sizes[:-1])
    return _count((*sizes[:-1], integer(size, "size")), rows, values, weights, binary_output)


@kernel("RaggedBincount", shaped_by="size", Tidx=INDICES, T=NUMBERS)
def ragged_bincount(
    splits: Int64,
    values: Tensor[Tidx],
    size: Tensor[Tidx],
    weights: Tensor[T],
    /,
    *,
    binary_output: bool = False,
) -> Tensor[T]:
    lengths = checked_splits(splits, values.size, "splits")
    rows = np.arange(len(lengths)).repeat(lengths)
    shape = (len(lengths), integer(size, "size"))
    return _count(shape, rows, values.ravel(), weights.ravel(), binary_output)


def _count(shape: Ints, rows: Any, values: Any, weights: Any, is_binary: bool) -> Any:
    """Values past the last bin are left out."""
    if weights.size:
        check_shape(weights, values.shape, "weights")
    counts = zeros(shape, widened(weights).dtype)
    if len(values) and values.min() < 0:
        raise invalid(f"Cannot count the negative value {values.min()}.")
    is_kept = values < shape[-1]
    places = rows[is_kept] * shape[-1] + values[is_kept]
    if is_binary:
        counts.reshape(-1)[places] = 1
    else:
        each = widened(weights)[is_kept] if weights.size else counts.dtype.type(1)
        np.add.at(counts.reshape(-1), places, each)
    return counts.astype(weights.dtype, copy=False)
