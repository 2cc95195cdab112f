"""The ops that parse SequenceExamples: a context of features, and lists with a feature a step."""

import math
from collections.abc import Container, Iterable, Sequence
from itertools import chain, compress
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import INDICES, INT64, DType
from devices.errors import invalid
from devices.kernels import Many, Mixed, Tensor, kernel
from devices.kernels.operands import check_rank, zeros
from devices.kernels.texts import lengths, listed, shown, sparse_layout, splits_of
from devices.shapes import Shape
from scheduler.formats import messages
from scheduler.formats.examples.batches import Wanted
from scheduler.formats.examples.columns import (
    FEATURE_DTYPES,
    Column,
    by_key,
    check_counts,
    known_sizes,
    pad_rows,
    parse,
    read_column,
)
from scheduler.formats.examples.parsing import (
    check_batch,
    check_counts_agree,
    keys_of,
    parse_features,
    transposed,
)

Ncontext_sparse = TypeVar("Ncontext_sparse")
Ncontext_dense = TypeVar("Ncontext_dense")
Tcontext_dense = TypeVar("Tcontext_dense")
context_sparse_types = TypeVar("context_sparse_types")
context_ragged_value_types = TypeVar("context_ragged_value_types")
context_ragged_split_types = TypeVar("context_ragged_split_types")
Nfeature_list_sparse = TypeVar("Nfeature_list_sparse")
Nfeature_list_dense = TypeVar("Nfeature_list_dense")
feature_list_sparse_types = TypeVar("feature_list_sparse_types")
feature_list_dense_types = TypeVar("feature_list_dense_types")
feature_list_ragged_value_types = TypeVar("feature_list_ragged_value_types")
feature_list_ragged_split_types = TypeVar("feature_list_ragged_split_types")

DTypes: TypeAlias = tuple[DType, ...]

_CONTEXT = "context_sparse_indices context_sparse_values context_sparse_shapes context_dense_values"
_LISTS = (
    "feature_list_sparse_indices feature_list_sparse_values feature_list_sparse_shapes "
    "feature_list_dense_values"
)
_ALLOWED: dict[str, Any] = {
    "Tcontext_dense": FEATURE_DTYPES,
    "context_sparse_types": FEATURE_DTYPES,
    "feature_list_sparse_types": FEATURE_DTYPES,
    "feature_list_dense_types": FEATURE_DTYPES,
}


def _outlines(examples: list[bytes]) -> list[Any]:
    return [parse(messages.SequenceExampleOutline, row, "SequenceExample") for row in examples]


def _read_context(examples: list[bytes], wanted: Wanted) -> list[Column]:
    rows = [by_key(outline.context) for outline in _outlines(examples)]
    return [read_column(key, [row.get(key) for row in rows], dtype) for key, dtype in wanted]


class _FeatureLists:
    """The feature lists of a batch, or of one example, whose tensors then have no batch axis."""

    def __init__(self, serialized: Any) -> None:
        self._rows = [by_key(outline.feature_lists) for outline in _outlines(listed(serialized))]
        self._is_batch = serialized.ndim > 0

    def _steps(self, key: bytes, dtype: DType) -> tuple[Column, Any]:
        """A column with a row for each step of each example, and the examples' lengths."""
        lists = [
            parse(messages.FeatureListOutline, row.get(key, b""), "FeatureList").feature[:]
            for row in self._rows
        ]
        return read_column(key, list(chain.from_iterable(lists)), dtype), lengths(lists)

    def sparse(self, keys: Sequence[bytes], dtypes: DTypes, count: int) -> tuple[Any, ...]:
        """The indices, the values and the shapes of the sparse lists."""
        check_counts_agree("sparse", len(keys), len(dtypes), count)
        tensors = []
        first = 0 if self._is_batch else 1
        for column, steps in map(self._steps, keys, dtypes):
            outer, outer_shape = sparse_layout(steps)
            inner, inner_shape = sparse_layout(column.counts)
            indices = np.column_stack((outer[inner[:, 0]], inner[:, 1]))
            shape = np.array((*outer_shape, inner_shape[1]), INT64)
            tensors.append((indices[:, first:], column.values, shape[first:]))
        return transposed(tensors, 3)

    def dense(
        self,
        keys: Sequence[bytes],
        dtypes: DTypes,
        shapes: Sequence[Shape],
        count: int,
        optional: Container[bytes],
    ) -> tuple[Any, ...]:
        """The padded values and the lengths of the dense lists."""
        check_counts_agree("dense", len(keys), len(dtypes), len(shapes), count)
        tensors = []
        for key, dtype, sizes in zip(keys, dtypes, map(known_sizes, shapes), strict=True):
            if key not in optional and not all(key in row for row in self._rows):
                raise invalid(f"An example lacks the feature list {shown(key)}, which is required.")
            column, steps = self._steps(key, dtype)
            check_counts(column, math.prod(sizes))
            values = pad_rows(column.values, steps, sizes, zeros((), dtype))
            tensors.append((values, steps) if self._is_batch else (values[0], steps[0]))
        return transposed(tensors, 2)

    def ragged(
        self, keys: Sequence[bytes], dtypes: DTypes, splits_dtypes: DTypes
    ) -> tuple[Any, ...]:
        """The values, the outer splits and the inner splits of the ragged lists."""
        check_counts_agree("ragged", len(keys), len(dtypes), len(splits_dtypes))
        found = zip(map(self._steps, keys, dtypes), splits_dtypes, strict=True)
        tensors = [
            (column.values, splits_of(steps, dtype), splits_of(column.counts, dtype))
            for (column, steps), dtype in found
        ]
        return transposed(tensors, 3)


@kernel(
    "ParseSequenceExampleV2",
    outputs=f"{_CONTEXT} context_ragged_values context_ragged_row_splits {_LISTS} "
    "feature_list_dense_lengths feature_list_ragged_values feature_list_ragged_outer_splits "
    "feature_list_ragged_inner_splits",
    context_ragged_value_types=FEATURE_DTYPES,
    context_ragged_split_types=INDICES,
    feature_list_ragged_value_types=FEATURE_DTYPES,
    feature_list_ragged_split_types=INDICES,
    **_ALLOWED,
)
def parse_sequence_example_v2(
    serialized: Tensor[bytes],
    debug_name: Tensor[bytes],
    context_sparse_keys: Tensor[bytes],
    context_dense_keys: Tensor[bytes],
    context_ragged_keys: Tensor[bytes],
    feature_list_sparse_keys: Tensor[bytes],
    feature_list_dense_keys: Tensor[bytes],
    feature_list_ragged_keys: Tensor[bytes],
    feature_list_dense_missing_assumed_empty: Tensor[np.bool_],
    context_dense_defaults: Mixed[Tcontext_dense],
    /,
    *,
    Ncontext_sparse: int = 0,
    context_sparse_types: DTypes = (),
    context_ragged_value_types: DTypes = (),
    context_ragged_split_types: DTypes = (),
    context_dense_shapes: tuple[Shape, ...] = (),
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    feature_list_dense_types: DTypes = (),
    feature_list_sparse_types: DTypes = (),
    feature_list_ragged_value_types: DTypes = (),
    feature_list_ragged_split_types: DTypes = (),
    feature_list_dense_shapes: tuple[Shape, ...] = (),
) -> tuple[
    Many[Ncontext_sparse, np.int64],
    Mixed[context_sparse_types],
    Many[Ncontext_sparse, np.int64],
    Mixed[Tcontext_dense],
    Mixed[context_ragged_value_types],
    Mixed[context_ragged_split_types],
    Many[Nfeature_list_sparse, np.int64],
    Mixed[feature_list_sparse_types],
    Many[Nfeature_list_sparse, np.int64],
    Mixed[feature_list_dense_types],
    Many[Nfeature_list_dense, np.int64],
    Mixed[feature_list_ragged_value_types],
    Mixed[feature_list_ragged_split_types],
    Mixed[feature_list_ragged_split_types],
]:
    check_batch(serialized, debug_name)
    context = parse_features(
        _read_context,
        serialized,
        (listed(context_sparse_keys), context_sparse_types, Ncontext_sparse),
        (listed(context_dense_keys), context_dense_defaults, context_dense_shapes),
        (listed(context_ragged_keys), context_ragged_value_types, context_ragged_split_types),
    )
    lists = _FeatureLists(serialized)
    keys, flags = listed(feature_list_dense_keys), listed(feature_list_dense_missing_assumed_empty)
    check_counts_agree("dense", len(keys), len(flags))
    layout = feature_list_dense_types, feature_list_dense_shapes, Nfeature_list_dense
    ragged_dtypes = feature_list_ragged_value_types, feature_list_ragged_split_types
    sparse_keys = listed(feature_list_sparse_keys)
    return (
        *context,
        *lists.sparse(sparse_keys, feature_list_sparse_types, Nfeature_list_sparse),
        *lists.dense(keys, *layout, set(compress(keys, flags))),
        *lists.ragged(listed(feature_list_ragged_keys), *ragged_dtypes),
    )


def _parse(
    serialized: Any,
    keys: Iterable[Any],
    defaults: Any,
    optional: Any,
    *,
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: DTypes = (),
    feature_list_dense_types: DTypes = (),
    context_dense_shapes: tuple[Shape, ...] = (),
    feature_list_sparse_types: DTypes = (),
    feature_list_dense_shapes: tuple[Shape, ...] = (),
) -> tuple[Any, ...]:
    """Parse as the two older ops do, which have no ragged features."""
    sparse_keys, dense_keys, sparse_list_keys, dense_list_keys = keys
    sparse = sparse_keys, context_sparse_types, Ncontext_sparse
    context = parse_features(
        _read_context, serialized, sparse, (dense_keys, defaults, context_dense_shapes)
    )
    lists = _FeatureLists(serialized)
    layout = feature_list_dense_types, feature_list_dense_shapes, Nfeature_list_dense
    return (
        *context[:4],
        *lists.sparse(sparse_list_keys, feature_list_sparse_types, Nfeature_list_sparse),
        *lists.dense(dense_list_keys, *layout, optional),
    )


@kernel(
    "ParseSequenceExample", outputs=f"{_CONTEXT} {_LISTS} feature_list_dense_lengths", **_ALLOWED
)
def parse_sequence_example(
    serialized: Tensor[bytes],
    debug_name: Tensor[bytes],
    context_dense_defaults: Mixed[Tcontext_dense],
    /,
    *,
    feature_list_dense_missing_assumed_empty: tuple[bytes, ...],
    context_sparse_keys: tuple[bytes, ...],
    context_dense_keys: tuple[bytes, ...],
    feature_list_sparse_keys: tuple[bytes, ...],
    feature_list_dense_keys: tuple[bytes, ...],
    **attrs: Annotated[Any, _parse],
) -> tuple[
    Many[Ncontext_sparse, np.int64],
    Mixed[context_sparse_types],
    Many[Ncontext_sparse, np.int64],
    Mixed[Tcontext_dense],
    Many[Nfeature_list_sparse, np.int64],
    Mixed[feature_list_sparse_types],
    Many[Nfeature_list_sparse, np.int64],
    Mixed[feature_list_dense_types],
    Many[Nfeature_list_dense, np.int64],
]:
    check_batch(serialized, debug_name)
    keys = (
        context_sparse_keys,
        context_dense_keys,
        feature_list_sparse_keys,
        feature_list_dense_keys,
    )
    optional = feature_list_dense_missing_assumed_empty
    return _parse(serialized, keys, context_dense_defaults, optional, **attrs)


@kernel("ParseSingleSequenceExample", outputs=f"{_CONTEXT} {_LISTS}", **_ALLOWED)
def parse_single_sequence_example(
    serialized: Tensor[bytes],
    feature_list_dense_missing_assumed_empty: Tensor[bytes],
    context_sparse_keys: Many[Ncontext_sparse, bytes],
    context_dense_keys: Many[Ncontext_dense, bytes],
    feature_list_sparse_keys: Many[Nfeature_list_sparse, bytes],
    feature_list_dense_keys: Many[Nfeature_list_dense, bytes],
    context_dense_defaults: Mixed[Tcontext_dense],
    debug_name: Tensor[bytes],
    /,
    **attrs: Annotated[Any, _parse],
) -> tuple[
    Many[Ncontext_sparse, np.int64],
    Mixed[context_sparse_types],
    Many[Ncontext_sparse, np.int64],
    Mixed[Tcontext_dense],
    Many[Nfeature_list_sparse, np.int64],
    Mixed[feature_list_sparse_types],
    Many[Nfeature_list_sparse, np.int64],
    Mixed[feature_list_dense_types],
]:
    check_rank(serialized, 0, "serialized")
    keys = (
        context_sparse_keys,
        context_dense_keys,
        feature_list_sparse_keys,
        feature_list_dense_keys,
    )
    optional = listed(feature_list_dense_missing_assumed_empty)
    return _parse(serialized, map(keys_of, keys), context_dense_defaults, optional, **attrs)[:-1]
