"""Ops that join tensors into one, or cut one into several."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, INDICES, INT8
from devices.errors import invalid
from devices.kernels import Many, N, T, Tensor, Trait, kernel
from devices.kernels.operands import (
    Ints,
    along,
    check_indices,
    check_shape,
    checked_axis,
    integer,
    per_axis,
    sole_integer,
    zeros,
)
from devices.kernels.type_attrs import Tidx, Tlen, num_split, shape_type
from devices.shapes import checked_shape

Tmultiples = TypeVar("Tmultiples")
num = TypeVar("num")
num_partitions = TypeVar("num_partitions")


@kernel("ConcatV2", shaped_by="axis", T=ARRAYS, Tidx=INDICES, gpu=ARRAYS)
def concat_v2(values: Many[N, T], axis: Tensor[Tidx], /) -> Tensor[T]:
    return np.concatenate(values, checked_axis(sole_integer(axis, "axis"), values[0].ndim))


@kernel("Concat", shaped_by="concat_dim", T=ARRAYS, gpu=ARRAYS)
def concat(concat_dim: Tensor[np.int32], values: Many[N, T], /) -> Tensor[T]:
    return concat_v2(values, concat_dim)


@kernel("ConcatOffset", outputs="offset", shaped_by="", shape_type=INDICES)
def concat_offset(
    concat_dim: Tensor[np.int32], shape: Many[N, shape_type], /
) -> Many[N, shape_type]:
    shapes = [per_axis(sizes, "shape") for sizes in shape]
    rank = len(shapes[0])
    axis = checked_axis(integer(concat_dim, "concat_dim"), rank)
    if len({(len(sizes), sizes[:axis], sizes[axis + 1 :]) for sizes in shapes}) > 1:
        raise invalid(f"The shapes {list(map(list, shapes))} must differ only along axis {axis}.")
    offsets = np.zeros((len(shapes), rank), shape[0].dtype)
    offsets[1:, axis] = np.cumsum([sizes[axis] for sizes in shapes[:-1]])
    return list(offsets)


@kernel("Pack", shaped_by="", T=ARRAYS, gpu=ARRAYS)
def pack(values: Many[N, T], /, *, axis: int = 0) -> Tensor[T]:
    first = values[0]
    shape = first.shape
    for value in values:
        if value.shape != shape:
            raise invalid(f"Cannot stack tensors of shapes {list(shape)} and {list(value.shape)}.")
    # np.array is the quickest way, but it would keep a 0-d array of objects as an element.
    if axis == 0 and not first.dtype.hasobject:
        return np.array(values, first.dtype)
    axis = checked_axis(axis, len(shape) + 1)
    new_axis = along(axis, None)
    return np.concatenate([value[new_axis] for value in values], axis)


@kernel("Unpack", Trait.VIEW, shaped_by="", T=ARRAYS, gpu=ARRAYS)
def unpack(value: Tensor[T], /, *, num: int, axis: int = 0) -> Many[num, T]:
    return [value[index] for index in _layers(value.shape, axis, num)]


@lru_cache(maxsize=256)
def _layers(shape: Ints, axis: int, count: int) -> tuple[Any, ...]:
    axis = checked_axis(axis, len(shape))
    if shape[axis] != count:
        raise invalid(f"Cannot unstack axis {axis} of shape {list(shape)} into {count} tensors.")
    return tuple(along(axis, layer) for layer in range(count))


@kernel("Split", Trait.VIEW, shaped_by="split_dim", T=ARRAYS, gpu=ARRAYS)
def split(
    split_dim: Tensor[np.int32], value: Tensor[T], /, *, num_split: int
) -> Many[num_split, T]:
    axis = integer(split_dim, "split_dim")
    return [value[index] for index in _equal_pieces(value.shape, axis, num_split)]


@lru_cache(maxsize=256)
def _equal_pieces(shape: Ints, axis: int, count: int) -> tuple[Any, ...]:
    size = shape[checked_axis(axis, len(shape))]
    if count < 1 or size % count:
        raise invalid(f"Cannot split axis {axis} of shape {list(shape)} into {count} equal parts.")
    return _pieces(shape, axis, (size // count,) * count)


@kernel(
    "SplitV",
    Trait.VIEW,
    shaped_by="size_splits split_dim",
    T=ARRAYS,
    Tlen=INDICES | {INT8},
    gpu=ARRAYS,
)
def split_v(
    value: Tensor[T], size_splits: Tensor[Tlen], split_dim: Tensor[np.int32], /, *, num_split: int
) -> Many[num_split, T]:
    check_shape(size_splits, (num_split,), "size_splits")
    axis = sole_integer(split_dim, "split_dim")
    return [value[index] for index in _pieces(value.shape, axis, tuple(size_splits.tolist()))]


@lru_cache(maxsize=256)
def _pieces(shape: Ints, axis: int, sizes: Ints) -> tuple[Any, ...]:
    """The indices that cut an axis into these sizes, of which one may be -1 for the rest."""
    axis = checked_axis(axis, len(shape))
    rest = shape[axis] - sum(size for size in sizes if size != -1)
    known = [rest if size == -1 else size for size in sizes]
    if sizes.count(-1) > 1 or any(size < 0 for size in known) or sum(known) != shape[axis]:
        raise invalid(f"Cannot split axis {axis} of shape {list(shape)} into sizes {list(sizes)}.")
    return tuple(along(axis, slice(*ends)) for ends in pairwise(accumulate(known, initial=0)))


@kernel("Tile", shaped_by="multiples", T=ARRAYS, Tmultiples=INDICES, gpu=ARRAYS)
def tile(input: Tensor[T], multiples: Tensor[Tmultiples], /) -> Tensor[T]:
    counts, shape = tiling(input, multiples)
    if 0 in shape:
        return np.empty(shape, input.dtype)
    # From the last axis to the first, so that each pass copies the longest runs it can.
    output = input
    for axis in reversed(range(input.ndim)):
        if counts[axis] > 1:
            output = output.reshape(math.prod(input.shape[:axis]), -1).repeat(counts[axis], 0)
    return output.reshape(shape)


def tiling(input: Any, multiples: Any) -> tuple[Ints, Ints]:
    """The checked counts, and the shape that they give."""
    counts = per_axis(multiples, "multiples")
    if len(counts) != input.ndim or min(counts, default=0) < 0:
        raise invalid(
            f"Input 'multiples' must have a count of 0 or more for each axis of shape "
            f"{list(input.shape)}, but is {list(counts)}."
        )
    sizes = [count * size for count, size in zip(counts, input.shape, strict=True)]
    return counts, checked_shape(sizes, input.dtype)


@kernel("DynamicPartition", outputs="outputs", shaped_by="partitions", T=ARRAYS)
def dynamic_partition(
    data: Tensor[T], partitions: Tensor[np.int32], /, *, num_partitions: int
) -> Many[num_partitions, T]:
    rows = _rows(data, partitions, "partitions")
    check_indices(partitions, num_partitions, "partitions")
    labels = partitions.ravel()
    grouped = rows[labels.argsort(stable=True)]
    counts = np.bincount(labels, minlength=num_partitions).tolist()
    return [grouped[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


@kernel("DynamicStitch", outputs="merged", shaped_by="indices", T=ARRAYS)
@kernel("ParallelDynamicStitch", outputs="merged", shaped_by="indices", T=ARRAYS)
def dynamic_stitch(indices: Many[N, np.int32], data: Many[N, T], /) -> Tensor[T]:
    parts = [_rows(part, index, "indices") for part, index in zip(data, indices, strict=True)]
    row_shapes = [list(part.shape[1:]) for part in parts]
    if any(shape != row_shapes[0] for shape in row_shapes):
        raise invalid(f"The slices to stitch must have one shape, but have {row_shapes}.")
    places = [index.ravel() for index in indices]
    length = 1 + max((place.item(place.argmax()) for place in places if place.size), default=-1)
    merged = zeros((max(length, 0), *row_shapes[0]), data[0].dtype)
    for place, part in zip(places, parts, strict=True):
        check_indices(place, len(merged), "indices")
        merged[place] = part
    return merged


def _rows(data: Any, labels: Any, name: str) -> Any:
    """Reshape `data` to one row for each of `labels`, whose shape its own must start with."""
    if data.shape[: labels.ndim] != labels.shape:
        raise invalid(
            f"The shape of 'data', {list(data.shape)}, must start with that of {name!r}, "
            f"{list(labels.shape)}."
        )
    return data.reshape(labels.size, *data.shape[labels.ndim :])
