"""Feature crosses: in each row, every way to take one value from each column, joined or hashed."""

import struct
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from devices.dtypes import FLOAT64, INDICES, INT64, STRING, UINT64, DType
from devices.errors import invalid
from devices.kernels import Many, Mixed, N, Tensor, kernel
from devices.kernels.coordinates import checked_sparse
from devices.kernels.hashing import MASK, fingerprints
from devices.kernels.operands import check_indices, check_rank, check_shape, integer, scalar
from devices.kernels.ragged import checked_splits_of
from devices.kernels.sparse import SPARSE_OUTPUTS, Int64
from devices.kernels.texts import (
    check_bytes,
    checked_splits,
    lengths,
    listed,
    runs,
    sparse_layout,
    splits_of,
    strings,
    text,
)
from devices.kernels.type_attrs import out_type
from devices.shapes import checked_shape

Nsparse = TypeVar("Nsparse")
dense_types = TypeVar("dense_types")
out_row_splits_type = TypeVar("out_row_splits_type")
out_values_type = TypeVar("out_values_type")
ragged_splits_types = TypeVar("ragged_splits_types")
ragged_values_types = TypeVar("ragged_values_types")
sparse_types = TypeVar("sparse_types")
sparse_values_types = TypeVar("sparse_values_types")

FEATURES = frozenset({INT64, STRING})
_SEPARATOR = b"_X_"
_MIXER = np.uint64(0xC6A4A7935BD1E995)
_SHIFT = np.uint64(47)
_MAX_BUCKETS = 2**63 - 1


class _Column(NamedTuple):
    values: Any  # A vector, row after row.
    lengths: Any


def _dense_column(matrix: Any) -> _Column:
    check_rank(matrix, 2, "dense_inputs")
    return _Column(matrix.ravel(), np.full(checked_shape(matrix.shape[:1], INT64), matrix.shape[1]))


def _sparse_column(indices: Any, values: Any, shape: Any) -> _Column:
    check_shape(shape, (2,), "shapes")
    (height,) = checked_shape(checked_sparse(indices, values, shape)[:1], INT64)
    check_indices(rows := indices[:, 0], height, "rows")
    return _Column(values[rows.argsort(stable=True)], np.bincount(rows, minlength=height))


def _ragged_column(values: Any, splits: Any) -> _Column:
    check_rank(values, 1, "ragged_values")
    return _Column(values, checked_splits(splits, len(values), "ragged_row_splits"))


def _columns(
    indices: Sequence[Any], values: Sequence[Any], shapes: Sequence[Any], dense: Sequence[Any]
) -> list[_Column]:
    sparse = zip(indices, values, shapes, strict=True)
    return [*(_sparse_column(*parts) for parts in sparse), *map(_dense_column, dense)]


def _choices(columns: Sequence[_Column]) -> tuple[Any, list[Any]]:
    """How many crosses each row has, and for each column, which value each cross takes."""
    if len(heights := {len(column.lengths) for column in columns}) != 1:
        raise invalid(f"The columns must have one number of rows, but have {sorted(heights)}.")
    counts = np.prod([column.lengths for column in columns], axis=0, dtype=FLOAT64)
    checked_shape((int(min(counts.sum(), _MAX_BUCKETS)), len(columns)), INT64)
    counts = counts.astype(INT64)
    rows, rest, choices = np.arange(len(counts)).repeat(counts), runs(0, counts), []
    for column in reversed(columns):  # The last one varies fastest.
        rest, choice = np.divmod(rest, column.lengths[rows])
        choices.append(splits_of(column.lengths)[rows] + choice)
    return counts, choices[::-1]


def _joined(columns: Sequence[_Column], separator: bytes) -> tuple[Any, Any]:
    counts, choices = _choices(columns)
    parts = [
        (values if values.dtype == STRING else values.astype(bytes))[choice].tolist()
        for (values, _), choice in zip(columns, choices, strict=True)
    ]
    check_bytes(sum(int(lengths(part).sum()) + len(separator) * len(part) for part in parts))
    return counts, strings(map(separator.join, zip(*parts, strict=True)))


def _hashed(
    columns: Sequence[_Column],
    buckets: int,
    key: int | None,
    hash_strings: Callable[[list[bytes]], Any] = fingerprints,
) -> tuple[Any, Any]:
    """An integer stands for itself. Without a key, the first column's hash takes its place."""
    counts, choices = _choices(columns)
    hashes = [
        (hash_strings(listed(values)) if values.dtype == STRING else values.astype(UINT64))[choice]
        for (values, _), choice in zip(columns, choices, strict=True)
    ]
    combined = reduce(_combine, hashes if key is None else [np.uint64(key & MASK), *hashes])
    return counts, (combined % (buckets if buckets > 0 else _MAX_BUCKETS)).view(INT64)


def _combine(first: Any, second: Any) -> Any:
    """Combine two fingerprints as TensorFlow's FingerprintCat64 does."""
    state = (first ^ _MIXER ^ _fold(second * _MIXER) * _MIXER) * _MIXER
    return _fold(_fold(state) * _MIXER)


def _fold(words: Any) -> Any:
    return words ^ words >> _SHIFT


def _cross(columns: Sequence[_Column], dtype: DType, buckets: int, key: int) -> tuple[Any, Any]:
    if buckets < 0:
        raise invalid(f"Attr 'num_buckets' must not be negative, but is {buckets}.")
    return _joined(columns, _SEPARATOR) if dtype == STRING else _hashed(columns, buckets, key)


def _as_sparse(counts: Any, values: Any) -> tuple[Any, Any, Any]:
    indices, shape = sparse_layout(counts)
    return indices, values, shape


@kernel(
    "SparseCross",
    outputs=SPARSE_OUTPUTS,
    sparse_types=FEATURES,
    dense_types=FEATURES,
    out_type=FEATURES,
    internal_type=FEATURES,
)
def sparse_cross(
    indices: Many[N, np.int64],
    values: Mixed[sparse_types],
    shapes: Many[N, np.int64],
    dense_inputs: Mixed[dense_types],
    /,
    *,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_type: DType,
    internal_type: DType,
) -> tuple[Int64, Tensor[out_type], Int64]:
    """Cross the columns. As in TensorFlow, `out_type` alone says whether to hash."""
    columns = _columns(indices, values, shapes, dense_inputs)
    return _as_sparse(*_cross(columns, out_type, num_buckets, hash_key))


@kernel("SparseCrossV2", outputs=SPARSE_OUTPUTS, sparse_types=FEATURES, dense_types=FEATURES)
def sparse_cross_v2(
    indices: Many[N, np.int64],
    values: Mixed[sparse_types],
    shapes: Many[N, np.int64],
    dense_inputs: Mixed[dense_types],
    sep: Tensor[bytes],
    /,
) -> tuple[Int64, Tensor[bytes], Int64]:
    return _as_sparse(*_joined(_columns(indices, values, shapes, dense_inputs), text(sep, "sep")))


@kernel("SparseCrossHashed", outputs=SPARSE_OUTPUTS, sparse_types=FEATURES, dense_types=FEATURES)
def sparse_cross_hashed(
    indices: Many[N, np.int64],
    values: Mixed[sparse_types],
    shapes: Many[N, np.int64],
    dense_inputs: Mixed[dense_types],
    num_buckets: Int64,
    strong_hash: Tensor[np.bool_],
    salt: Int64,
    /,
) -> tuple[Int64, Int64, Int64]:
    check_shape(salt, (2,), "salt")
    is_strong = scalar(strong_hash, "strong_hash")
    if is_strong and any(dense.dtype == INT64 for dense in dense_inputs):
        raise invalid("The strong hash takes no dense integers. Make them sparse, or strings.")
    # TensorFlow hashes the low four bytes of a sparse column's integers.
    values = [v if v.dtype == STRING else v.astype("<u4").view("V4").astype(STRING) for v in values]
    columns = _columns(indices, values, shapes, dense_inputs)
    hash_strings = partial(_strong_hashes, salt) if is_strong else fingerprints
    return _as_sparse(*_hashed(columns, integer(num_buckets, "num_buckets"), None, hash_strings))


def _strong_hashes(salt: Any, items: list[bytes]) -> Any:
    from siphashc import siphash

    return np.fromiter(map(partial(siphash, struct.pack("<2q", *salt)), items), UINT64, len(items))


@kernel(
    "RaggedCross",
    outputs="output_values output_row_splits",
    ragged_values_types=FEATURES,
    ragged_splits_types=INDICES,
    sparse_values_types=FEATURES,
    dense_types=FEATURES,
    out_values_type=FEATURES,
    out_row_splits_type=INDICES,
)
def ragged_cross(
    ragged_values: Mixed[ragged_values_types],
    ragged_row_splits: Mixed[ragged_splits_types],
    sparse_indices: Many[Nsparse, np.int64],
    sparse_values: Mixed[sparse_values_types],
    sparse_shape: Many[Nsparse, np.int64],
    dense_inputs: Mixed[dense_types],
    /,
    *,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_values_type: DType,
    out_row_splits_type: DType,
) -> tuple[Tensor[out_values_type], Tensor[out_row_splits_type]]:
    """Cross columns, each of which `input_order` marks as R (ragged), S (sparse) or D (dense)."""
    kinds = {
        "R": [_ragged_column(*r) for r in zip(ragged_values, ragged_row_splits, strict=True)],
        "S": _columns(sparse_indices, sparse_values, sparse_shape, ()),
        "D": _columns((), (), (), dense_inputs),
    }
    if sorted(input_order) != sorted(kind for kind in kinds for _ in kinds[kind]):
        raise invalid(f"Attr 'input_order' is {input_order!r:.80}, which does not fit the inputs.")
    columns = [kinds[kind].pop(0) for kind in input_order]
    counts, crosses = _cross(columns, out_values_type, num_buckets, hash_key)
    return crosses, checked_splits_of(counts, out_row_splits_type)
