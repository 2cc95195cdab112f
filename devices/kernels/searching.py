"""Ops that find elements by their values: the nonzero, the largest, the distinct."""

from typing import Any, TypeVar

import numpy as np

from devices.dtypes import BOOL, INDICES, INT32, INT64, NUMBERS, REALS, STRING, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import widened
from devices.kernels.operands import (
    POSITIONS,
    along,
    check_min_rank,
    check_rank,
    check_shape,
    checked_axis,
    integer,
    per_axis,
    unraveled,
    zeros,
)
from devices.kernels.ordering import FEW, best_columns, is_worth_narrowing, stable_argsort
from devices.kernels.type_attrs import Taxis, index_type
from devices.shapes import checked_shape

Tk = TypeVar("Tk")
out_idx = TypeVar("out_idx")


COMPARABLE = REALS | {BOOL, STRING}

_FEW = 256  # Up to here a dict is done before NumPy has begun to sort.


@kernel("Where", outputs="index", T=NUMBERS | {BOOL})
def where(input: Tensor[T], /) -> Tensor[np.int64]:
    check_min_rank(input, 1, "input")
    mask = input.astype(BOOL, copy=False)
    checked_shape((int(np.count_nonzero(mask)), mask.ndim), INT64)
    if mask.size <= FEW:
        return np.array(mask.nonzero(), INT64).T
    return np.array(unraveled(np.flatnonzero(mask), mask.shape), INT64).T


@kernel(
    "TopKV2", outputs="values indices", shaped_by="k", T=REALS, Tk=POSITIONS, index_type=POSITIONS
)
def top_k_v2(
    input: Tensor[T], k: Tensor[Tk], /, *, sorted: bool = True, index_type: DType = INT32
) -> tuple[Tensor[T], Tensor[index_type]]:
    count = integer(k, "k")
    check_min_rank(input, 1, "input")
    *batch, width = input.shape
    if not 0 <= count <= width:
        raise invalid(f"Cannot take the top {count} of rows of {width} elements.")
    if width - 1 > np.iinfo(index_type).max:
        raise invalid(f"Rows of {width} elements are too long for indices of type {index_type}.")
    shape = (*batch, count)
    if 0 in shape:
        return np.empty(shape, input.dtype), np.empty(shape, index_type)
    rows = input.reshape(-1, width)
    # NumPy sorts float16 slowly, and has no place in the order for a bfloat16 NaN.
    columns = _largest(widened(rows), count)
    return _pick(rows, columns).reshape(shape), columns.astype(index_type).reshape(shape)


@kernel("TopK", outputs="values indices", shaped_by="", T=REALS)
def top_k(
    input: Tensor[T], /, *, k: int, sorted: bool = True
) -> tuple[Tensor[T], Tensor[np.int32]]:
    return top_k_v2(input, np.int64(k))


def _largest(rows: Any, count: int) -> Any:
    """The columns of each row's largest elements: NaN first, and equals from left to right."""
    if count == 1:
        return rows.argmax(axis=1, keepdims=True)
    if rows.size <= FEW or rows.shape[1] <= 2 * count:
        return _descending(rows)[:, :count]
    if is_worth_narrowing(rows.shape[1], count):
        return best_columns(rows, count, largest=True, nans_first=True)
    # Partitioning breaks ties at random, so keep every column that ties for the last place.
    cutoff = np.partition(rows, -count)[:, -count, None]
    beaten = (rows < cutoff).sum(axis=1).min()
    columns = np.sort(rows.argpartition(beaten)[:, beaten:])
    return _pick(columns, _descending(_pick(rows, columns))[:, :count])


def _descending(rows: Any) -> Any:
    # Sorting the mirror image keeps equals in order, where negating would overflow.
    return rows.shape[1] - 1 - stable_argsort(rows[:, ::-1])[:, ::-1]


def _pick(rows: Any, columns: Any) -> Any:
    return rows[np.arange(len(rows))[:, None], columns]


@kernel("InTopKV2", outputs="precision", shaped_by="", T=INDICES)
def in_top_k_v2(
    predictions: Tensor[np.float32], targets: Tensor[T], k: Tensor[T], /
) -> Tensor[np.bool_]:
    count = integer(k, "k")
    check_rank(predictions, 2, "predictions")
    check_shape(targets, predictions.shape[:1], "targets")
    known = (targets >= 0) & (targets < predictions.shape[1])
    if not known.any():
        return known
    scores = _pick(predictions, np.where(known, targets, 0)[:, None])
    better = (predictions > scores).sum(axis=1)
    return known & (better < count) & np.isfinite(predictions).all(axis=1)


@kernel("InTopK", outputs="precision", shaped_by="", T=INDICES)
def in_top_k(predictions: Tensor[np.float32], targets: Tensor[T], /, *, k: int) -> Tensor[np.bool_]:
    return in_top_k_v2(predictions, targets, np.int64(k))


@kernel("Unique", outputs="y idx", T=COMPARABLE, out_idx=INDICES)
def unique(x: Tensor[T], /, *, out_idx: DType = INT32) -> tuple[Tensor[T], Tensor[out_idx]]:
    check_rank(x, 1, "x")
    if len(x) <= _FEW and x.dtype.kind in "iu":
        number_of: dict[int, int] = {}
        numbers = [number_of.setdefault(item, len(number_of)) for item in x.tolist()]
        return np.array([*number_of], x.dtype), np.array(numbers, out_idx)
    firsts, idx = _first_seen(_codes(x))
    return x[firsts], idx.astype(out_idx)


@kernel("UniqueV2", outputs="y idx", T=COMPARABLE, Taxis=INDICES, out_idx=INDICES)
def unique_v2(
    x: Tensor[T], axis: Tensor[Taxis], /, *, out_idx: DType = INT32
) -> tuple[Tensor[T], Tensor[out_idx]]:
    axes = per_axis(axis, "axis")
    if not axes:
        return unique(x, out_idx=out_idx)
    if len(axes) > 1:
        raise invalid(f"Input 'axis' must have at most one element, but is {list(axes)}.")
    dim = checked_axis(axes[0], x.ndim)
    if not x.size:  # Empty slices are all alike.
        return x[along(dim, slice(1))], zeros((x.shape[dim],), out_idx)
    rows = _codes(x.swapaxes(0, dim).ravel()).reshape(x.shape[dim], -1)
    # Slices are equal just when the bytes of their codes are.
    firsts, idx = _first_seen(_codes(rows.view(f"V{rows[0].nbytes}").ravel()))
    return x.take(firsts, dim), idx.astype(out_idx)


@kernel("UniqueWithCounts", outputs="y idx count", T=COMPARABLE, out_idx=INDICES)
def unique_with_counts(
    x: Tensor[T], /, *, out_idx: DType = INT32
) -> tuple[Tensor[T], Tensor[out_idx], Tensor[out_idx]]:
    return _with_counts(*unique(x, out_idx=out_idx))


@kernel("UniqueWithCountsV2", outputs="y idx count", T=COMPARABLE, Taxis=INDICES, out_idx=INDICES)
def unique_with_counts_v2(
    x: Tensor[T], axis: Tensor[Taxis], /, *, out_idx: DType = INT32
) -> tuple[Tensor[T], Tensor[out_idx], Tensor[out_idx]]:
    return _with_counts(*unique_v2(x, axis, out_idx=out_idx))


def _with_counts(y: Any, idx: Any) -> tuple[Any, Any, Any]:
    return y, idx, np.bincount(idx).astype(idx.dtype)


@kernel("ListDiff", outputs="out idx", T=COMPARABLE, out_idx=INDICES)
def list_diff(
    x: Tensor[T], y: Tensor[T], /, *, out_idx: DType = INT32
) -> tuple[Tensor[T], Tensor[out_idx]]:
    check_rank(x, 1, "x")
    check_rank(y, 1, "y")
    codes = _codes(np.concatenate((x, y)))
    excluded = np.zeros(len(codes), BOOL)
    excluded[codes[len(x) :]] = True
    idx = np.flatnonzero(~excluded[codes[: len(x)]])
    return x[idx], idx.astype(out_idx)


def _codes(vector: Any) -> Any:
    """Integers in [0, length), equal just where the elements are. Every NaN is distinct."""
    if vector.dtype == STRING:  # Hashing objects is several times as quick as sorting them.
        code_of: dict[bytes, int] = {}
        return np.fromiter(map(code_of.setdefault, vector, range(len(vector))), np.intp)
    return np.unique(widened(vector), return_inverse=True, equal_nan=False)[1]


def _first_seen(codes: Any) -> tuple[Any, Any]:
    """Where each code first occurs, in that order, and the codes renumbered in that order."""
    positions = np.arange(len(codes))
    first_of_code = np.full(len(codes), len(codes))
    np.minimum.at(first_of_code, codes, positions)
    first = first_of_code[codes]
    is_first = first == positions
    return positions[is_first], is_first.cumsum()[first] - 1
