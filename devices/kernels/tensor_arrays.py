"""TensorArrays, the mutable lists of TF1 loops. The `flow` scalars only order the accesses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import Factory, define

from devices.dtypes import ANY, ARRAYS, INT64, DType, Resource, name_of
from devices.errors import Code, Error, invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.elements import (
    add,
    checked_count,
    describe,
    element_sizes,
    full_sizes,
    merge_shapes,
    rows_at,
    split,
    stack,
)
from devices.kernels.operands import integer, integers, zeros
from devices.kernels.type_attrs import dtype
from devices.shapes import UNKNOWN_SHAPE, Shape, checked_shape

_FLOW = np.float32(0)


@define(eq=False)
class TensorArray(Resource):
    """Tensors by index, made for one run. Each is written once, and not after it is read.

    A gradient array adds up its writes instead, and starts with the shapes of its forward array.
    """

    element_dtype: DType
    element_shape: Shape
    length: int
    dynamic_size: bool = False
    clear_after_read: bool = True
    identical_shapes: bool = False
    is_gradient: bool = False
    split_length: int | None = None  # What a gradient concatenates, though the array grows on.
    closed: bool = False
    elements: dict[int, Any] = Factory(dict)
    shapes: dict[int, tuple[int, ...]] = Factory(dict)  # These outlast the elements.
    already_read: set[int] = Factory(set)
    gradients: dict[str, "TensorArray"] = Factory(dict)

    def check_open(self, dtype: DType | None = None) -> None:
        if self.closed:
            raise invalid("The TensorArray has been closed.")
        if dtype is not None and dtype != self.element_dtype:
            held = name_of(self.element_dtype)
            raise invalid(f"The TensorArray holds {held}, not {name_of(dtype)}.")

    def store(self, index: int, value: Any) -> None:
        if not 0 <= index < self.length:
            if index < 0 or not self.dynamic_size:
                raise invalid(f"Cannot write index {index} of a TensorArray of size {self.length}.")
            self.length = checked_count(index + 1)
        if not self.element_shape.admits(value.shape):
            raise invalid(
                f"Cannot write {describe(value)} to a TensorArray of element shape "
                f"{self.element_shape}. Create it with infer_shape=False if the shapes vary."
            )
        if index in self.already_read:
            raise invalid(f"Cannot write index {index} of the TensorArray after it was read.")
        if index in self.shapes:
            if not self.is_gradient:
                raise invalid(f"Cannot write index {index} of the TensorArray twice.")
            if value.shape != self.shapes[index]:
                shape = list(self.shapes[index])
                raise invalid(f"The gradient at index {index} is {describe(value)}, not {shape}.")
            if index in self.elements:
                value = add(self.elements[index], value)
        if self.identical_shapes and self.element_shape.dims != value.shape:
            self.element_shape = Shape(value.shape)
        self.elements[index] = value
        self.shapes[index] = value.shape

    def load(self, index: int) -> Any:
        if not 0 <= index < self.length:
            if index < 0 or not self.is_gradient:
                raise invalid(f"Cannot read index {index} of a TensorArray of size {self.length}.")
            self.length = checked_count(index + 1)
        if self.clear_after_read and index in self.already_read:
            raise invalid(
                f"Index {index} of the TensorArray was cleared when it was first read. "
                "Create it with clear_after_read=False to read it again."
            )
        if index not in self.elements:
            if index not in self.shapes:
                self.shapes[index] = element_sizes(self.element_shape)
            self.elements[index] = zeros(self.shapes[index], self.element_dtype)
        self.already_read.add(index)
        return self.elements.pop(index) if self.clear_after_read else self.elements[index]

    def gradient(self, source: str, prefix: tuple[int, ...] = ()) -> "TensorArray":
        """The gradient array of this name, whose shapes are ours with `prefix` in front."""
        self.check_open()
        if self.is_gradient:
            raise invalid(
                "A gradient TensorArray has no gradient of its own. "
                "Export the model with TensorFlow 2's control flow for higher-order gradients."
            )
        self.dynamic_size = False
        if source not in self.gradients:
            dims = self.element_shape.dims
            self.gradients[source] = TensorArray(
                self.element_dtype,
                UNKNOWN_SHAPE if dims is None else Shape(prefix + dims),
                self.length,
                identical_shapes=self.identical_shapes,
                is_gradient=True,
                split_length=self.split_length,
                shapes={index: prefix + shape for index, shape in self.shapes.items()},
            )
        return self.gradients[source]


@kernel("TensorArrayV3", Trait.RUN_LOCAL, outputs="handle flow", stateful=True, dtype=ANY)
def new_tensor_array(
    size: Tensor[np.int32],
    /,
    *,
    dtype: DType,
    element_shape: Shape = UNKNOWN_SHAPE,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> tuple[TensorArray, Tensor[np.float32]]:
    length = checked_count(integer(size, "size"))
    options = (dynamic_size, clear_after_read, identical_element_shapes)
    return TensorArray(dtype, element_shape, length, *options), _FLOW


@kernel("TensorArrayGradV3", Trait.RUN_LOCAL, outputs="grad_handle flow_out", stateful=True)
def tensor_array_grad(
    handle: TensorArray, flow_in: Tensor[np.float32], /, *, source: str
) -> tuple[TensorArray, Tensor[np.float32]]:
    return handle.gradient(source), _FLOW


@kernel("TensorArrayGradWithShape", Trait.RUN_LOCAL, outputs="grad_handle flow_out", stateful=True)
def tensor_array_grad_with_shape(
    handle: TensorArray,
    flow_in: Tensor[np.float32],
    shape_to_prepend: Tensor[np.int32],
    /,
    *,
    source: str,
) -> tuple[TensorArray, Tensor[np.float32]]:
    prefix = checked_shape(integers(shape_to_prepend, "shape_to_prepend"), handle.element_dtype)
    return handle.gradient(source, prefix), _FLOW


@kernel("TensorArraySizeV3", Trait.RUN_LOCAL, outputs="size", stateful=True)
def tensor_array_size(handle: TensorArray, flow_in: Tensor[np.float32], /) -> Tensor[np.int32]:
    handle.check_open()
    return np.int32(handle.length)


@kernel("TensorArrayCloseV3", Trait.RUN_LOCAL, stateful=True)
def tensor_array_close(handle: TensorArray, /) -> None:
    handle.elements.clear()
    handle.closed = True


@kernel("TensorArrayReadV3", Trait.RUN_LOCAL, outputs="value", stateful=True, dtype=ANY)
def tensor_array_read(
    handle: TensorArray, index: Tensor[np.int32], flow_in: Tensor[np.float32], /, *, dtype: DType
) -> Tensor[dtype]:
    handle.check_open(dtype)
    return handle.load(integer(index, "index"))


@kernel("TensorArrayWriteV3", Trait.RUN_LOCAL, outputs="flow_out", stateful=True, T=ANY)
def tensor_array_write(
    handle: TensorArray, index: Tensor[np.int32], value: Tensor[T], flow_in: Tensor[np.float32], /
) -> Tensor[np.float32]:
    handle.check_open(value.dtype)
    handle.store(integer(index, "index"), value)
    return flow_in


@kernel("TensorArrayGatherV3", Trait.RUN_LOCAL, outputs="value", stateful=True, dtype=ARRAYS)
def tensor_array_gather(
    handle: TensorArray,
    indices: Tensor[np.int32],
    flow_in: Tensor[np.float32],
    /,
    *,
    dtype: DType,
    element_shape: Shape = UNKNOWN_SHAPE,
) -> Tensor[dtype]:
    handle.check_open(dtype)
    handle.element_shape = merge_shapes(handle.element_shape, element_shape)
    checked_count(indices.size)
    elements = _load_all(handle, integers(indices, "indices"))
    return stack(elements) if elements else _no_rows(element_shape, dtype)


@kernel(
    "TensorArrayConcatV3", Trait.RUN_LOCAL, outputs="value lengths", stateful=True, dtype=ARRAYS
)
def tensor_array_concat(
    handle: TensorArray,
    flow_in: Tensor[np.float32],
    /,
    *,
    dtype: DType,
    element_shape_except0: Shape = UNKNOWN_SHAPE,
) -> tuple[Tensor[dtype], Tensor[np.int64]]:
    handle.check_open(dtype)
    count = handle.split_length if handle.is_gradient else None
    elements = _load_all(handle, range(handle.length if count is None else count))
    if not elements:
        return _no_rows(element_shape_except0, dtype), np.zeros(0, INT64)
    if not all(element.ndim for element in elements):
        raise invalid("Only elements that are at least vectors can be concatenated.")
    row_shape = elements[0].shape[1:]
    if not element_shape_except0.admits(row_shape):
        raise invalid(f"The rows have the shape {list(row_shape)}, not {element_shape_except0}.")
    lengths = [len(element) for element in elements]
    checked_shape((sum(lengths), *row_shape), dtype)
    return np.concatenate(elements), np.array(lengths, INT64)


def _load_all(array: TensorArray, indices: Sequence[int]) -> list[Any]:
    # Elements that are not set take memory as they are read, so vet their sum first.
    if sizes := full_sizes(array.element_shape):
        checked_shape((len(indices), *sizes), array.element_dtype)
    return [array.load(index) for index in indices]


def _no_rows(row_shape: Shape, dtype: DType) -> Any:
    if (sizes := full_sizes(row_shape)) is None:
        raise Error(
            Code.UNIMPLEMENTED,
            f"There are no elements, and their shape {row_shape} is not fully known. "
            "Give the full shape when creating the TensorArray.",
        )
    return zeros((0, *sizes), dtype)


@kernel("TensorArrayScatterV3", Trait.RUN_LOCAL, outputs="flow_out", stateful=True, T=ARRAYS)
def tensor_array_scatter(
    handle: TensorArray, indices: Tensor[np.int32], value: Tensor[T], flow_in: Tensor[np.float32], /
) -> Tensor[np.float32]:
    handle.check_open(value.dtype)
    for index, row in rows_at(value, indices):
        handle.store(index, row)
    return flow_in


@kernel("TensorArraySplitV3", Trait.RUN_LOCAL, outputs="flow_out", stateful=True, T=ARRAYS)
def tensor_array_split(
    handle: TensorArray, value: Tensor[T], lengths: Tensor[np.int64], flow_in: Tensor[np.float32], /
) -> Tensor[np.float32]:
    handle.check_open(value.dtype)
    pieces = split(value, lengths)
    if len(pieces) < handle.length:
        raise invalid(
            f"Cannot fill a TensorArray of size {handle.length} with {len(pieces)} pieces."
        )
    for index, piece in enumerate(pieces):
        handle.store(index, piece)
    if not handle.is_gradient:
        handle.split_length = len(pieces)
    return flow_in
