"""The ops that pack a sparse tensor, or each of its rows, into three strings or variants."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from attrs import frozen

from devices.dtypes import ARRAYS, INT64, STRING, VARIANT, DType, name_of
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.coordinates import checked_sparse
from devices.kernels.elements import Container, Variants, checked_count, stack, unstack
from devices.kernels.operands import check_indices, check_rank
from devices.kernels.sparse import Int64
from devices.kernels.texts import strings
from devices.kernels.type_attrs import dtype, out_type
from scheduler.formats.serialization import parse_tensor, serialize_tensor

Tserialized = TypeVar("Tserialized")
Parts: TypeAlias = tuple[Int64, Tensor[T], Int64]

_PACKED = frozenset({STRING, VARIANT})
_PARTS = "sparse_indices sparse_values sparse_shape"


@frozen(eq=False)
class PackedTensor(Container):
    """One part of a sparse tensor, as a variant."""

    tensor: Any

    def map(self, function: Callable[[Any], Any]) -> "PackedTensor":
        return PackedTensor(function(self.tensor))


@kernel("SerializeSparse", outputs="serialized_sparse", T=ARRAYS, out_type=_PACKED)
def serialize_sparse(
    sparse_indices: Int64,
    sparse_values: Tensor[T],
    sparse_shape: Int64,
    /,
    *,
    out_type: DType = STRING,
) -> Tensor[out_type]:
    checked_sparse(sparse_indices, sparse_values, sparse_shape)
    return _packed([sparse_indices, sparse_values, sparse_shape], out_type)


@kernel("SerializeManySparse", outputs="serialized_sparse", T=ARRAYS, out_type=_PACKED)
def serialize_many_sparse(
    sparse_indices: Int64,
    sparse_values: Tensor[T],
    sparse_shape: Int64,
    /,
    *,
    out_type: DType = STRING,
) -> Tensor[out_type]:
    sizes = checked_sparse(sparse_indices, sparse_values, sparse_shape)
    if len(sizes) < 2:
        raise invalid(f"The sparse tensor must have rank 2 or more, not the shape {list(sizes)}.")
    checked_count(sizes[0])
    check_indices(rows := sparse_indices[:, 0], sizes[0], "rows")
    order = rows.argsort(stable=True)
    groups = np.split(order, rows[order].searchsorted(np.arange(1, sizes[0] + 1)))[:-1]
    parts = ((sparse_indices[own, 1:], sparse_values[own], sparse_shape[1:]) for own in groups)
    if not groups:
        return Variants(()) if out_type == VARIANT else strings([], (0, 3))
    return stack([_packed(row, out_type) for row in parts])


@kernel("DeserializeSparse", outputs=_PARTS, dtype=ARRAYS, Tserialized=_PACKED)
def deserialize_sparse(serialized_sparse: Tensor[Tserialized], /, *, dtype: DType) -> Parts[dtype]:
    """Stack the sparse tensors, in a shape that is large enough for each."""
    *batch, count = serialized_sparse.shape or (1,)
    if count != 3 or not serialized_sparse.size:
        raise invalid(f"The shape must be [..., 3], and not empty: {[*batch, count]} is not.")
    rows = [serialized_sparse]
    for _ in batch:
        rows = [row for outer in rows for row in unstack(outer)]
    tensors = [[*map(_unpacked, unstack(row), (INT64, dtype, INT64))] for row in rows]
    shapes = [checked_sparse(*parts) for parts in tensors]
    if len(set(map(len, shapes))) > 1:
        raise invalid("The sparse tensors must all have the same rank.")
    points, values, _ = map(np.concatenate, zip(*tensors, strict=True))
    places = np.array([*np.ndindex(*batch)], INT64).repeat([len(v) for _, v, _ in tensors], 0)
    shape = np.array([*batch, *map(max, zip(*shapes, strict=True))], INT64)
    return np.hstack([places, points]), values, shape


@kernel("DeserializeManySparse", outputs=_PARTS, dtype=ARRAYS)
def deserialize_many_sparse(serialized_sparse: Tensor[bytes], /, *, dtype: DType) -> Parts[dtype]:
    check_rank(serialized_sparse, 2, "serialized_sparse")
    return deserialize_sparse(serialized_sparse, dtype=dtype)


def _packed(tensors: Iterable[Any], dtype: DType) -> Any:
    return stack([*map(serialize_tensor if dtype == STRING else PackedTensor, tensors)])


def _unpacked(item: Any, dtype: DType) -> Any:
    if item.dtype == STRING:
        return parse_tensor(item, out_type=dtype)
    if not isinstance(item, PackedTensor) or item.tensor.dtype != dtype:
        raise invalid(f"The variant is not a sparse tensor's part of type {name_of(dtype)}.")
    return item.tensor
