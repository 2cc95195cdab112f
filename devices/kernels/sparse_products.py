"""Weighted sums of chosen rows of a dense tensor: embedding lookups, and sparse times dense."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import FLOATS, INDICES, INEXACT, INT32, REALS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.coordinates import checked_sparse
from devices.kernels.numerics import widened, working_dtype
from devices.kernels.operands import check_indices, check_min_rank, check_rank, check_shape, integer
from devices.kernels.segments import combine_rows
from devices.kernels.type_attrs import Tidx, Tindices, Tnumsegments
from devices.shapes import checked_shape

Tsegmentids = TypeVar("Tsegmentids")

# From the number of rows in each segment to what its sum is divided by.
Divisor = Callable[[Any], Any] | None

# Up to this many addends, NumPy is done before SciPy has built its matrix.
FEW = 8192


def _sums(dense: Any, sources: Any, targets: Any, count: int, weights: Any = None) -> Any:
    """Add each source row, times its weight, to its target: one of `count` rows. Halves widen."""
    dtype, width = working_dtype(dense.dtype), math.prod(dense.shape[1:])
    shape = checked_shape((count, *dense.shape[1:]), dtype)
    if dense.dtype != dtype:  # Widen the rows that are used, not the whole table.
        checked_shape((len(sources), width), dtype)
        dense, sources = dense.take(sources, 0).astype(dtype), np.arange(len(sources))
    matrix = dense.reshape(len(dense), width)
    if len(sources) * width <= FEW:
        rows = matrix.take(sources, 0)
        if weights is not None:
            rows *= weights[:, None]
        return combine_rows(np.add, rows, targets, count).reshape(shape)
    from scipy.sparse import coo_array

    entries = np.ones(len(sources), dtype) if weights is None else weights
    return (coo_array((entries, (targets, sources)), (count, len(dense))) @ matrix).reshape(shape)


@kernel(
    "SparseTensorDenseMatMul",
    outputs="product",
    shaped_by="a_shape",
    T=INEXACT | {INT32},
    Tindices=INDICES,
)
def sparse_dense_matmul(
    a_indices: Tensor[Tindices],
    a_values: Tensor[T],
    a_shape: Tensor[np.int64],
    b: Tensor[T],
    /,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor[T]:
    check_shape(a_shape, (2,), "a_shape")
    check_rank(b, 2, "b")
    height, inner = checked_sparse(a_indices, a_values, a_shape)
    (rows, columns), weights = a_indices.T, widened(a_values)
    if adjoint_a:
        height, inner, rows, columns, weights = inner, height, columns, rows, weights.conj()
    if adjoint_b:
        b = b.T.conj() if b.dtype.kind == "c" else b.T
    if inner != len(b):
        raise invalid(f"Cannot multiply the shapes {[height, inner]} and {list(b.shape)}.")
    check_indices(rows, height, "rows")
    check_indices(columns, inner, "columns")
    return _sums(b, columns, rows, height, weights).astype(b.dtype, copy=False)


def _reduce(data: Any, indices: Any, ids: Any, count: int | None, divisor: Divisor) -> Any:
    """Reduce rows by segment. Without a count, the last id says how many segments there are."""
    _check_pairs(data, indices, ids)
    check_indices(indices, len(data), "indices")
    if count is None:
        count = max(ids.item(-1) + 1, 0) if len(ids) else 0
    check_indices(ids, count, "segment_ids")
    if np.count_nonzero(ids[1:] > ids[:-1]) == len(ids) - 1 == count - 1:
        checked_shape((count, *data.shape[1:]), data.dtype)
        return data.take(indices, 0)  # One row for each segment, as most features have.
    if np.count_nonzero(ids[1:] < ids[:-1]):
        raise invalid("The segment ids must be in rising order.")
    sums = _sums(data, indices, ids, count)
    if divisor:
        np.divide(sums.T, _divisors(ids, count, divisor, sums), sums.T)
    return sums.astype(data.dtype, copy=False)


def _spread(grad: Any, indices: Any, ids: Any, count: int, divisor: Divisor) -> Any:
    """The gradient of `_reduce` for data of `count` rows."""
    check_indices(indices, count, "indices")
    check_indices(ids, len(grad), "segment_ids")
    shares = widened(grad)
    if divisor:
        shares = (shares.T / _divisors(ids, len(grad), divisor, shares)).T
    return _sums(shares, ids, indices, count).astype(grad.dtype, copy=False)


def _divisors(ids: Any, count: int, divisor: Callable[[Any], Any], like: Any) -> Any:
    return divisor(np.maximum(np.bincount(ids, minlength=count), 1)).astype(like.dtype)


def _check_pairs(data: Any, indices: Any, segment_ids: Any) -> None:
    check_min_rank(data, 1, "data")
    check_rank(indices, 1, "indices")
    check_shape(segment_ids, indices.shape, "segment_ids")


def _declare(name: str, divisor: Divisor) -> None:
    types: dict[str, Any] = {
        "T": FLOATS if divisor else REALS,
        "Tidx": INDICES,
        "Tsegmentids": INDICES,
    }

    @kernel(name, shaped_by="segment_ids", **types)
    def segments(
        data: Tensor[T],
        indices: Tensor[Tidx],
        segment_ids: Tensor[Tsegmentids],
        /,
        *,
        sparse_gradient: bool = False,
    ) -> Tensor[T]:
        return _reduce(data, indices, segment_ids, None, divisor)

    @kernel(f"{name}WithNumSegments", shaped_by="num_segments", Tnumsegments=INDICES, **types)
    def counted_segments(
        data: Tensor[T],
        indices: Tensor[Tidx],
        segment_ids: Tensor[Tsegmentids],
        num_segments: Tensor[Tnumsegments],
        /,
        *,
        sparse_gradient: bool = False,
    ) -> Tensor[T]:
        return _reduce(data, indices, segment_ids, integer(num_segments, "num_segments"), divisor)

    @kernel(f"{name}Grad", shaped_by="output_dim0", **types)
    def gradient(
        grad: Tensor[T],
        indices: Tensor[Tidx],
        segment_ids: Tensor[Tsegmentids],
        output_dim0: Tensor[np.int32],
        /,
    ) -> Tensor[T]:
        _check_pairs(grad, indices, segment_ids)
        return _spread(grad, indices, segment_ids, integer(output_dim0, "output_dim0"), divisor)

    @kernel(f"{name}GradV2", outputs="output sorted_unique_indices", **types)
    def gradient_of_used_rows(
        grad: Tensor[T],
        indices: Tensor[Tidx],
        segment_ids: Tensor[Tsegmentids],
        dense_output_dim0: Tensor[np.int32],
        /,
    ) -> tuple[Tensor[T], Tensor[Tidx]]:
        _check_pairs(grad, indices, segment_ids)
        check_indices(indices, integer(dense_output_dim0, "dense_output_dim0"), "indices")
        used, renumbered = np.unique(indices, return_inverse=True)
        return _spread(grad, renumbered, segment_ids, len(used), divisor), used


_declare("SparseSegmentSum", None)
_declare("SparseSegmentMean", np.positive)
_declare("SparseSegmentSqrtN", np.sqrt)
