"""Order statistics, histograms, and the coordinates of the positions that searches give."""

import math

import numpy as np

from devices.dtypes import FLOAT64, INDICES, INT32, REALS, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.coordinates import points_at
from devices.kernels.numerics import widened
from devices.kernels.operands import check_indices, check_min_rank, check_shape, integer, per_axis
from devices.kernels.type_attrs import Tidx, dtype
from devices.shapes import checked_shape


@kernel("NthElement", outputs="values", shaped_by="", T=REALS)
def nth_element(input: Tensor[T], n: Tensor[np.int32], /, *, reverse: bool = False) -> Tensor[T]:
    check_min_rank(input, 1, "input")
    if not 0 <= (place := integer(n, "n")) < input.shape[-1]:
        raise invalid(f"Rows of {input.shape[-1]} elements have no element {place}.")
    if reverse:
        place = input.shape[-1] - 1 - place
    return np.partition(widened(input), place)[..., place].astype(input.dtype)


@kernel("HistogramFixedWidth", outputs="out", shaped_by="nbins", T=REALS, dtype=INDICES)
def histogram(
    values: Tensor[T], value_range: Tensor[T], nbins: Tensor[np.int32], /, *, dtype: DType = INT32
) -> Tensor[dtype]:
    """Values outside the range count in the first bin or the last."""
    check_shape(value_range, (2,), "value_range")
    (count,) = checked_shape((integer(nbins, "nbins"),), FLOAT64)
    low, high = value_range.astype(FLOAT64)
    if not count or not low < high:
        raise invalid(f"Cannot make {count} bins from {low:g} up to {high:g}.")
    if np.isnan(wide := values.ravel().astype(FLOAT64)).any():
        raise invalid("A histogram has no bin for a NaN.")
    bins = np.fmin((np.maximum(wide, low) - low) / ((high - low) / count), count - 1)
    return np.bincount(bins.astype(np.intp), minlength=count).astype(dtype)


@kernel("UnravelIndex", shaped_by="", Tidx=INDICES)
def unravel_index(indices: Tensor[Tidx], dims: Tensor[Tidx], /) -> Tensor[Tidx]:
    sizes = per_axis(dims, "dims")
    if min(sizes, default=1) < 1 or (total := math.prod(sizes)) > np.iinfo(dims.dtype).max:
        raise invalid(
            f"The sizes {list(sizes)} must be positive, and their product fit their type."
        )
    if indices.ndim > 1:
        raise invalid(f"Input 'indices' must have rank 0 or 1, not shape {list(indices.shape)}.")
    check_indices(indices, total, "indices")
    coordinates = points_at(indices.ravel(), sizes).T
    return coordinates.reshape(len(sizes), *indices.shape).astype(dims.dtype)
