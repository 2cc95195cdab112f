"""How often each value is in each row, as a sparse tensor."""

from typing import Annotated, Any, TypeAlias

import numpy as np

from devices.dtypes import FLOAT32, FLOAT64, INDICES, INT64
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.coordinates import checked_sparse, distinct, positions
from devices.kernels.operands import Ints, check_rank, check_same_shape
from devices.kernels.texts import checked_splits
from devices.kernels.type_attrs import output_type

Counts: TypeAlias = tuple[Tensor[np.int64], Tensor[output_type], Tensor[np.int64]]

_OUTPUTS = "output_indices output_values output_dense_shape"
_WEIGHTS = INDICES | {FLOAT32, FLOAT64}


def _count(
    rows: Any,
    batch: Ints,
    values: Any,
    weights: Any,
    *,
    minlength: int = -1,
    maxlength: int = -1,
    binary_output: bool,
) -> tuple[Any, Any, Any]:
    """Count the values of each row. `batch` holds the number of rows, or is empty for just one."""
    if 0 in batch:
        raise invalid("There must be at least one row to count in.")
    if weights.size:
        check_same_shape(values, weights)
    flat = values.ravel().astype(INT64)
    if flat.min(initial=0) < 0:
        raise invalid(f"The values to count must not be negative, but one is {flat.min()}.")
    kept = flat < maxlength if maxlength >= 0 else slice(None)
    points, groups = distinct(np.column_stack([rows, flat] if batch else [flat])[kept])
    counts = np.full(len(points), binary_output, weights.dtype)
    if not binary_output:
        np.add.at(counts, groups, weights.ravel()[kept] if weights.size else 1)
    width = maxlength if maxlength >= 0 else max(flat.max(initial=0) + 1, minlength)
    return points, counts, np.array([*batch, width], INT64)


Limits = Annotated[Any, _count]


@kernel("DenseCountSparseOutput", outputs=_OUTPUTS, T=INDICES, output_type=_WEIGHTS)
def count_dense(
    values: Tensor[T], weights: Tensor[output_type], /, **attrs: Limits
) -> Counts[output_type]:
    if values.ndim not in (1, 2):
        raise invalid(f"Input 'values' must have rank 1 or 2, not shape {list(values.shape)}.")
    rows = np.indices(values.shape, INT64)[0].ravel()
    return _count(rows, values.shape[:-1], values, weights, **attrs)


@kernel("SparseCountSparseOutput", outputs=_OUTPUTS, T=INDICES, output_type=_WEIGHTS)
def count_sparse(
    indices: Tensor[np.int64],
    values: Tensor[T],
    dense_shape: Tensor[np.int64],
    weights: Tensor[output_type],
    /,
    **attrs: Limits,
) -> Counts[output_type]:
    if not (sizes := checked_sparse(indices, values, dense_shape)):
        raise invalid("The sparse tensor must have at least one axis.")
    positions(indices, sizes)
    batch = sizes[:1] if len(sizes) > 1 else ()
    return _count(indices[:, 0], batch, values, weights, **attrs)


@kernel("RaggedCountSparseOutput", outputs=_OUTPUTS, T=INDICES, output_type=_WEIGHTS)
def count_ragged(
    splits: Tensor[np.int64], values: Tensor[T], weights: Tensor[output_type], /, **attrs: Limits
) -> Counts[output_type]:
    check_rank(values, 1, "values")
    lengths = checked_splits(splits, len(values), "splits")
    rows = np.arange(len(lengths)).repeat(lengths)
    return _count(rows, lengths.shape, values, weights, **attrs)
