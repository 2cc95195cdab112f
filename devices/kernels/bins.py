"""Ops that sort values into bins, or count the values in each."""

from typing import Any

import numpy as np

from devices.dtypes import BFLOAT16, FLOAT32, INDICES, INT32, NUMBERS, REALS, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import Binary, widened
from devices.kernels.operands import check_rank, check_same_shape, check_shape, integer, zeros
from devices.kernels.type_attrs import Tidx, out_type


@kernel("Bucketize", elementwise=True, T=REALS)
def bucketize(input: Tensor[T], /, *, boundaries: tuple[float, ...]) -> Tensor[np.int32]:
    edges = np.array(boundaries, FLOAT32)
    if (edges[1:] < edges[:-1]).any():
        raise invalid("Attr 'boundaries' must be in rising order.")
    # C++ compares an integer with a float as a float.
    values = input.astype(FLOAT32) if input.dtype.kind in "iu" else widened(input)
    return edges.searchsorted(values, "right").astype(INT32)


def _declare_bound(name: str, precedes: Binary) -> None:
    @kernel(name, shaped_by="", T=REALS, out_type=INDICES)
    def bound(
        sorted_inputs: Tensor[T], values: Tensor[T], /, *, out_type: DType = INT32
    ) -> Tensor[out_type]:
        check_rank(sorted_inputs, 2, "sorted_inputs")
        check_rank(values, 2, "values")
        check_shape(values, (len(sorted_inputs), values.shape[1]), "values")
        # One row of boundaries is the usual case. NumPy too puts a NaN last.
        if name == "UpperBound" and len(values) == 1 and _is_plainly_sorted(sorted_inputs[0]):
            return sorted_inputs[0].searchsorted(values, "right").astype(out_type)
        return bisect(sorted_inputs, values, precedes).astype(out_type)


def _is_plainly_sorted(row: Any) -> bool:
    return row.dtype != BFLOAT16 and 1 < len(row) <= 4096 and bool((row[:-1] <= row[1:]).all())


def bisect(rows: Any, values: Any, precedes: Binary) -> Any:
    """How many elements of its row precede each value. Each pass settles one bit of every count."""
    width = rows.shape[1]
    places, row = np.zeros(values.shape, np.intp), np.arange(len(values))[:, None]
    for bit in reversed(range(width.bit_length())):
        further = np.minimum(places + (1 << bit), width)
        places = np.where(precedes(rows[row, further - 1], values), further, places)
    return places


_declare_bound("LowerBound", np.less)
_declare_bound("UpperBound", lambda element, value: ~(value < element))  # So a NaN comes last.


@kernel("DenseBincount", shaped_by="size", Tidx=INDICES, T=NUMBERS)
def dense_bincount(
    input: Tensor[Tidx], size: Tensor[Tidx], weights: Tensor[T], /, *, binary_output: bool = False
) -> Tensor[T]:
    """Count values, row by row for a matrix. Values of `size` or more are left out."""
    if input.ndim > 2:
        raise invalid(f"Input 'input' must have rank 2 or less, not shape {list(input.shape)}.")
    if weights.size:
        check_same_shape(input, weights)
    bins, addends = integer(size, "size"), widened(weights)
    counts = zeros((*input.shape[:-1], bins), addends.dtype)
    if input.size and input.min() < 0:
        raise invalid(f"Cannot count the negative value {input.min()}.")
    rows = np.atleast_2d(input)
    row, column = np.nonzero(rows < bins)
    places = row * bins + rows[row, column]
    if binary_output:
        counts.reshape(-1)[places] = 1
    else:
        each = addends.reshape(rows.shape)[row, column] if weights.size else counts.dtype.type(1)
        np.add.at(counts.reshape(-1), places, each)
    return counts.astype(weights.dtype, copy=False)


@kernel("Bincount", outputs="bins", shaped_by="size", T=NUMBERS)
def bincount(arr: Tensor[np.int32], size: Tensor[np.int32], weights: Tensor[T], /) -> Tensor[T]:
    return dense_bincount(arr.ravel(), size, weights.ravel())
