"""Tensor lists: the value, and the ops that make one or work on one element."""

from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import define, evolve

from devices.dtypes import ANY, INDICES, VARIANT, DType, Variant, name_of
from devices.errors import invalid
from devices.kernels import Tensor, kernel, trie
from devices.kernels.elements import (
    Container,
    add,
    checked_count,
    describe,
    element_sizes,
    full_sizes,
    merge_shapes,
)
from devices.kernels.operands import integer, integers, sole_integer, zeros
from devices.kernels.optionals import NONE
from devices.kernels.type_attrs import Tshape, element_dtype, shape_type
from devices.shapes import UNKNOWN_SHAPE, Shape

UNLIMITED = -1


@define(eq=False)  # Never changed, but not frozen: that would slow every step of a loop.
class TensorList(Container):
    """A list of tensors. Those that were never set read as zeros."""

    element_dtype: DType
    element_shape: Shape
    length: int
    elements: trie.Trie = trie.EMPTY
    max_length: int = UNLIMITED

    def __str__(self) -> str:
        return f"list of {self.length} x {name_of(self.element_dtype)}{self.element_shape}"

    def holding(self, length: int, elements: trie.Trie) -> "TensorList":
        """A list of the same kind with other contents."""
        return TensorList(self.element_dtype, self.element_shape, length, elements, self.max_length)

    def check_dtype(self, dtype: DType) -> None:
        if dtype != self.element_dtype:
            raise invalid(f"Expected a list of {name_of(dtype)}, but got a {self}.")

    def check_element(self, element: Any) -> None:
        if element.dtype != self.element_dtype or not self.element_shape.admits(element.shape):
            raise invalid(f"Cannot put {describe(element)} in a {self}.")

    def check_growth(self, length: int) -> None:
        if self.max_length != UNLIMITED and length > self.max_length:
            raise invalid(f"The {self} cannot grow past {self.max_length} elements.")
        checked_count(length)

    def refined_shape(self, element_shape: Any) -> Shape:
        """The elements' shape, given what an op's `element_shape` input says of it."""
        return merge_shapes(self.element_shape, parse_shape(element_shape))

    def map(self, function: Callable[[Any], Any]) -> "TensorList":
        flat = trie.flatten(self.elements)
        return self.holding(self.length, trie.build((i, function(e)) for i, e in flat.items()))

    def zeros_like(self) -> "TensorList":
        return evolve(super().zeros_like(), max_length=UNLIMITED)

    def __add__(self, other: Variant) -> "TensorList":
        if not isinstance(other, TensorList):
            raise invalid(f"Cannot add a list and an {type(other).__name__}.")
        if self.element_dtype != other.element_dtype or self.length != other.length:
            raise invalid(f"Cannot add a {self} and a {other}.")
        shape = merge_shapes(self.element_shape, other.element_shape)
        elements = trie.union(add, self.elements, other.elements)
        return TensorList(self.element_dtype, shape, self.length, elements)


def parse_shape(tensor: Any) -> Shape:
    """A shape given as a tensor, where -1 stands for an unknown size or an unknown rank."""
    if not tensor.ndim and int(tensor) == -1:
        return UNKNOWN_SHAPE
    sizes = integers(tensor, "element_shape")
    if min(sizes, default=0) < -1:
        raise invalid(f"The element shape {list(sizes)} has a size below -1.")
    return Shape(tuple([None if size == -1 else size for size in sizes]))


@kernel("EmptyTensorList", outputs="handle", element_dtype=ANY, shape_type=INDICES)
def empty_list(
    element_shape: Tensor[shape_type],
    max_num_elements: Tensor[np.int32],
    /,
    *,
    element_dtype: DType,
) -> TensorList:
    max_length = integer(max_num_elements, "max_num_elements")
    return TensorList(element_dtype, parse_shape(element_shape), 0, max_length=max_length)


@kernel("TensorListReserve", outputs="handle", element_dtype=ANY, shape_type=INDICES)
def reserve(
    element_shape: Tensor[shape_type], num_elements: Tensor[np.int32], /, *, element_dtype: DType
) -> TensorList:
    length = checked_count(integer(num_elements, "num_elements"))
    return TensorList(element_dtype, parse_shape(element_shape), length)


@kernel("TensorListLength", outputs="length")
def list_length(input_handle: TensorList, /) -> Tensor[np.int32]:
    return np.int32(input_handle.length)


@kernel("TensorListElementShape", outputs="element_shape", shape_type=INDICES)
def list_element_shape(input_handle: TensorList, /, *, shape_type: DType) -> Tensor[shape_type]:
    dims = input_handle.element_shape.dims
    return np.array(-1 if dims is None else [-1 if d is None else d for d in dims], shape_type)


@kernel("TensorListResize", outputs="output_handle")
def resize(input_handle: TensorList, size: Tensor[np.int32], /) -> TensorList:
    length = checked_count(integer(size, "size"))
    return input_handle.holding(length, trie.truncate(input_handle.elements, length))


@kernel("TensorListGetItem", outputs="item", element_dtype=ANY, Tshape=INDICES)
def get_item(
    input_handle: TensorList,
    index: Tensor[np.int32],
    element_shape: Tensor[Tshape],
    /,
    *,
    element_dtype: DType,
) -> Tensor[element_dtype]:
    input_handle.check_dtype(element_dtype)
    position = sole_integer(index, "index")
    if not 0 <= position < input_handle.length:
        raise invalid(f"Cannot read element {position} of a {input_handle}.")
    element = trie.get(input_handle.elements, position)
    return _unset_element(input_handle, element_shape) if element is None else element


@kernel("TensorListSetItem", outputs="output_handle", element_dtype=ANY)
def set_item(
    input_handle: TensorList,
    index: Tensor[np.int32],
    item: Tensor[element_dtype],
    /,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> TensorList:
    input_handle.check_element(item)
    position, length = sole_integer(index, "index"), input_handle.length
    if not 0 <= position < length:
        if position < 0 or not resize_if_index_out_of_bounds:
            raise invalid(f"Cannot set element {position} of a {input_handle}.")
        length = position + 1
        input_handle.check_growth(length)
    return input_handle.holding(length, trie.put(input_handle.elements, position, item))


@kernel("TensorListPushBack", outputs="output_handle", element_dtype=ANY)
def push_back(input_handle: TensorList, tensor: Tensor[element_dtype], /) -> TensorList:
    end = input_handle.length
    input_handle.check_element(tensor)
    input_handle.check_growth(end + 1)
    return input_handle.holding(end + 1, trie.put(input_handle.elements, end, tensor))


@kernel("TensorListPopBack", outputs="output_handle tensor", element_dtype=ANY)
def pop_back(
    input_handle: TensorList, element_shape: Tensor[np.int32], /, *, element_dtype: DType
) -> tuple[TensorList, Tensor[element_dtype]]:
    input_handle.check_dtype(element_dtype)
    last = input_handle.length - 1
    if last < 0:
        raise invalid("Cannot pop from an empty list.")
    element = trie.get(input_handle.elements, last)
    if element is None:
        element = _unset_element(input_handle, element_shape)
    return input_handle.holding(last, trie.remove(input_handle.elements, last)), element


def _unset_element(tensors: TensorList, element_shape: Any) -> Any:
    if tensors.element_dtype == VARIANT:
        return NONE
    shape = tensors.refined_shape(element_shape)
    if full_sizes(shape) is None:
        for sizes in {element.shape for element in trie.flatten(tensors.elements).values()}:
            shape = merge_shapes(shape, Shape(sizes))
    return zeros(element_sizes(shape), tensors.element_dtype)
