"""Reductions of the rows of a tensor that share a segment id."""

import math
from typing import Any

import numpy as np

from devices.dtypes import INDICES, NUMBERS, REALS, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.binary import truncated_quotient
from devices.kernels.numerics import finite_range, widened
from devices.kernels.operands import POSITIONS, check_min_rank, check_shape, integer
from devices.kernels.type_attrs import Tindices, Tnumsegments
from devices.shapes import checked_shape


def combine_rows(combine: np.ufunc, data: Any, segment_ids: Any, count: int) -> Any:
    """Rows with a negative id are left out."""
    if data.shape[: segment_ids.ndim] != segment_ids.shape:
        raise invalid(
            f"The shape of the data, {list(data.shape)}, must start with that of the segment ids, "
            f"{list(segment_ids.shape)}."
        )
    row_shape = data.shape[segment_ids.ndim :]
    shape = checked_shape((count, *row_shape), data.dtype)
    initial = combine.identity
    if initial is None:
        initial = finite_range(data.dtype)[combine is np.minimum]
    if not data.size:
        return np.full(shape, initial, data.dtype)
    width = math.prod(row_shape)
    ids, rows = segment_ids.ravel().astype(np.intp), widened(data).reshape(-1, width)
    if (last := np.maximum.reduce(ids)) >= count:
        raise invalid(f"Segment id {last} is out of range: there are {count} segments.")
    if np.minimum.reduce(ids) < 0:
        ids, rows = ids[ids >= 0], rows[ids >= 0]
    # `at` is five times as fast on single elements as on rows.
    positions = ids[:, None] * width + np.arange(width)
    totals = np.full(count * width, initial, rows.dtype)
    combine.at(totals, positions.ravel(), rows.ravel())
    return totals.reshape(shape).astype(data.dtype, copy=False)


def _sorted(combine: np.ufunc, data: Any, segment_ids: Any, *, average: bool = False) -> Any:
    """The last id says how many segments there are. An empty one's product is 1, and all else 0."""
    check_min_rank(data, 1, "data")
    check_shape(segment_ids, data.shape[:1], "segment_ids")
    if not len(data):
        return data
    steps = np.diff(segment_ids, prepend=-1)
    if segment_ids.min() < 0 or steps.min() < 0:
        raise invalid("The segment ids must be in rising order, and not negative.")
    shape = checked_shape((int(segment_ids[-1]) + 1, *data.shape[1:]), data.dtype)
    starts, rows = np.flatnonzero(steps), widened(data)
    totals = combine.reduceat(rows, starts, dtype=rows.dtype)
    if average:
        counts = np.diff(starts, append=len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
        divide = truncated_quotient if rows.dtype.kind in "iu" else np.divide
        totals = divide(totals, counts.astype(rows.dtype))
    output = np.full(shape, combine.identity or 0, data.dtype)
    output[segment_ids[starts]] = totals
    return output


def _declare(name: str, combine: np.ufunc, dtypes: frozenset[DType]) -> None:
    @kernel(
        f"UnsortedSegment{name}",
        shaped_by="num_segments",
        T=dtypes,
        Tindices=POSITIONS,
        Tnumsegments=INDICES,
    )
    def unsorted_segments(
        data: Tensor[T], segment_ids: Tensor[Tindices], num_segments: Tensor[Tnumsegments], /
    ) -> Tensor[T]:
        return combine_rows(combine, data, segment_ids, integer(num_segments, "num_segments"))

    @kernel(f"Segment{name}", shaped_by="segment_ids", T=dtypes, Tindices=INDICES)
    def segments(data: Tensor[T], segment_ids: Tensor[Tindices], /) -> Tensor[T]:
        return _sorted(combine, data, segment_ids)


_declare("Sum", np.add, NUMBERS)
_declare("Prod", np.multiply, NUMBERS)
_declare("Max", np.maximum, REALS)
_declare("Min", np.minimum, REALS)


@kernel("SegmentMean", shaped_by="segment_ids", T=NUMBERS, Tindices=INDICES)
def segment_mean(data: Tensor[T], segment_ids: Tensor[Tindices], /) -> Tensor[T]:
    return _sorted(np.add, data, segment_ids, average=True)
