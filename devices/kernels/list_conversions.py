"""Ops that turn a tensor into the elements of a list, or the elements into a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from devices.dtypes import ANY, ARRAYS, INDICES, INT64, VARIANT, DType
from devices.errors import invalid
from devices.kernels import Tensor, kernel, trie
from devices.kernels.elements import (
    checked_count,
    describe,
    element_sizes,
    merge_shapes,
    rows_at,
    split,
    stack,
    unstack,
)
from devices.kernels.lists import UNLIMITED, TensorList, parse_shape
from devices.kernels.operands import integer, zeros
from devices.kernels.type_attrs import element_dtype, shape_type
from devices.shapes import UNKNOWN_SHAPE, Shape


@kernel(
    "TensorListFromTensor",
    outputs="output_handle",
    element_dtype=ARRAYS | {VARIANT},
    shape_type=INDICES,
    gpu=ARRAYS,
    on_host="element_shape",
)
def from_tensor(tensor: Tensor[element_dtype], element_shape: Tensor[shape_type], /) -> TensorList:
    rows = unstack(tensor)
    shape = _row_shape(tensor, element_shape)
    return TensorList(tensor.dtype, shape, len(rows), trie.build(enumerate(rows)))


def _row_shape(tensor: Any, element_shape: Any) -> Shape:
    shape = parse_shape(element_shape)
    if not shape.admits(tensor.shape[1:]):
        raise invalid(f"The rows of {describe(tensor)} do not have the element shape {shape}.")
    return shape


@kernel("TensorListScatter", outputs="output_handle", element_dtype=ARRAYS, shape_type=INDICES)
def scatter(
    tensor: Tensor[element_dtype], indices: Tensor[np.int32], element_shape: Tensor[shape_type], /
) -> TensorList:
    return scatter_v2(tensor, indices, element_shape, np.int32(UNLIMITED))


@kernel("TensorListScatterV2", outputs="output_handle", element_dtype=ARRAYS, shape_type=INDICES)
def scatter_v2(
    tensor: Tensor[element_dtype],
    indices: Tensor[np.int32],
    element_shape: Tensor[shape_type],
    num_elements: Tensor[np.int32],
    /,
) -> TensorList:
    elements, needed = _scattered(tensor, indices.ravel())
    length = integer(num_elements, "num_elements")
    if length == UNLIMITED:
        length = needed
    elif length < needed:
        raise invalid(f"num_elements is {length}, but the indices need {needed}.")
    shape = _row_shape(tensor, element_shape)
    return TensorList(tensor.dtype, shape, checked_count(length), elements)


@kernel("TensorListScatterIntoExistingList", outputs="output_handle", element_dtype=ARRAYS)
def scatter_into(
    input_handle: TensorList, tensor: Tensor[element_dtype], indices: Tensor[np.int32], /
) -> TensorList:
    input_handle.check_dtype(tensor.dtype)
    elements, needed = _scattered(tensor, indices)
    if needed:
        input_handle.check_element(tensor[0, ...])
        input_handle.check_growth(needed)
    elements = trie.union(lambda _, new: new, input_handle.elements, elements)
    return input_handle.holding(max(input_handle.length, needed), elements)


def _scattered(tensor: Any, indices: Any) -> tuple[trie.Trie, int]:
    """The rows of `tensor` at these positions, and the length that a list needs to hold them."""
    rows = dict(rows_at(tensor, indices))
    if (lowest := min(rows, default=0)) < 0:
        raise invalid(f"Cannot scatter to the negative index {lowest}.")
    return trie.build(rows.items()), max(rows, default=-1) + 1


@kernel("TensorListSplit", outputs="output_handle", element_dtype=ARRAYS, shape_type=INDICES)
def list_split(
    tensor: Tensor[element_dtype], element_shape: Tensor[shape_type], lengths: Tensor[np.int64], /
) -> TensorList:
    pieces, shape = split(tensor, lengths), parse_shape(element_shape)
    if not _without_first(shape).admits(tensor.shape[1:]):
        raise invalid(f"Pieces of {describe(tensor)} do not have the element shape {shape}.")
    return TensorList(tensor.dtype, shape, len(pieces), trie.build(enumerate(pieces)))


@kernel(
    "TensorListStack",
    outputs="tensor",
    element_dtype=ARRAYS | {VARIANT},
    gpu={VARIANT},
    on_host="element_shape",
)
def list_stack(
    input_handle: TensorList,
    element_shape: Tensor[np.int32],
    /,
    *,
    element_dtype: DType,
    num_elements: int = -1,
) -> Tensor[element_dtype]:
    input_handle.check_dtype(element_dtype)
    if num_elements not in (UNLIMITED, input_handle.length):
        raise invalid(f"Expected {num_elements} elements, but got a {input_handle}.")
    shape = input_handle.refined_shape(element_shape)
    return _stacked(trie.flatten(input_handle.elements), input_handle.length, shape, element_dtype)


@kernel("TensorListGather", outputs="values", element_dtype=ARRAYS)
def list_gather(
    input_handle: TensorList,
    indices: Tensor[np.int32],
    element_shape: Tensor[np.int32],
    /,
    *,
    element_dtype: DType,
) -> Tensor[element_dtype]:
    input_handle.check_dtype(element_dtype)
    count, rows = checked_count(indices.size), {}
    for row, position in enumerate(indices.ravel().tolist()):
        if not 0 <= position < input_handle.length:
            raise invalid(f"Cannot gather element {position} of a {input_handle}.")
        if (element := trie.get(input_handle.elements, position)) is not None:
            rows[row] = element
    return _stacked(rows, count, input_handle.refined_shape(element_shape), element_dtype)


def _stacked(rows: Mapping[int, Any], count: int, shape: Shape, dtype: DType) -> Any:
    """A tensor of `count` rows of this shape: the given ones, and zeros for the rest."""
    if not rows:
        return zeros((count, *element_sizes(shape)), dtype)
    positions = sorted(rows)
    given = stack([rows[position] for position in positions])
    if not shape.admits(given.shape[1:]):
        raise invalid(f"The elements have the shape {list(given.shape[1:])}, not {shape}.")
    if len(positions) == count:
        return given
    if dtype == VARIANT:
        raise invalid(f"Only {len(positions)} of the {count} variants to be stacked are set.")
    output = zeros((count, *given.shape[1:]), dtype)
    output[positions] = given
    return output


@kernel("TensorListConcat", outputs="tensor lengths", element_dtype=ARRAYS)
def list_concat(
    input_handle: TensorList, /, *, element_dtype: DType, element_shape: Shape = UNKNOWN_SHAPE
) -> tuple[Tensor[element_dtype], Tensor[np.int64]]:
    input_handle.check_dtype(element_dtype)
    return _concatenated(input_handle, _without_first(element_shape), None, ())


@kernel("TensorListConcatV2", outputs="tensor lengths", element_dtype=ARRAYS, shape_type=INDICES)
def list_concat_v2(
    input_handle: TensorList,
    element_shape: Tensor[shape_type],
    leading_dims: Tensor[np.int64],
    /,
    *,
    element_dtype: DType,
) -> tuple[Tensor[element_dtype], Tensor[np.int64]]:
    input_handle.check_dtype(element_dtype)
    shape = input_handle.refined_shape(element_shape)
    rows = shape.dims[0] if shape.dims else None
    return _concatenated(input_handle, _without_first(shape), rows, leading_dims.ravel())


def _concatenated(
    tensors: TensorList, row_shape: Shape, rows: int | None, leading_dims: Sequence[int]
) -> tuple[Any, Any]:
    """The elements end to end, and their lengths.

    One that is not set is as long as `leading_dims` says, else as `rows`, else as all the others.
    """
    elements = trie.flatten(tensors.elements)
    shapes = {element.shape for element in elements.values()}
    for shape in shapes:
        row_shape = merge_shapes(row_shape, _without_first(Shape(shape)))
        if rows not in (None, shape[0]):
            raise invalid(f"Expected elements of {rows} rows, but one has shape {list(shape)}.")
    if rows is None and len(shapes) == 1:
        ((rows, *_),) = shapes

    lengths = np.full(tensors.length, -1 if rows is None else rows, INT64)
    lengths[: len(leading_dims)] = leading_dims[: tensors.length]
    lengths[list(elements)] = [len(element) for element in elements.values()]
    if (lengths < 0).any():
        raise invalid(
            f"Element {lengths.argmin()} is not set, and leading_dims has no length for it."
        )

    total = sum(lengths.tolist())  # In Python, where it cannot wrap around.
    output = zeros((total, *element_sizes(row_shape)), tensors.element_dtype)
    ends = lengths.cumsum()
    for position, element in elements.items():
        output[ends[position] - len(element) : ends[position]] = element
    return output, lengths


def _without_first(shape: Shape) -> Shape:
    if shape.dims == ():
        raise invalid("Only elements that are at least vectors can be split or concatenated.")
    return shape if shape.dims is None else Shape(shape.dims[1:])


@kernel("TensorListConcatLists", element_dtype=ANY)
def concat_lists(
    input_a: TensorList, input_b: TensorList, /, *, element_dtype: DType
) -> TensorList:
    input_a.check_dtype(element_dtype)
    input_b.check_dtype(element_dtype)
    if input_a.element_shape != input_b.element_shape:
        raise invalid(f"Cannot join a {input_a} and a {input_b}: the element shapes differ.")
    length = checked_count(input_a.length + input_b.length)
    appended = trie.flatten(input_b.elements).items()
    moved = trie.build((input_a.length + position, element) for position, element in appended)
    return input_a.holding(length, trie.union(lambda _, new: new, input_a.elements, moved))
