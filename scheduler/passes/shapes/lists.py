"""The lengths and element shapes of TensorLists, and the shapes of what is read from them."""

import numpy as np
from attrs import evolve

from devices.dtypes import INT32
from devices.errors import Error
from devices.kernels.elements import full_sizes, merge_shapes
from devices.kernels.lists import UNLIMITED, parse_shape
from devices.kernels.operands import Ints
from scheduler.graph.nodes import Node
from scheduler.passes.shapes.abstract_values import (
    UNKNOWN,
    AbstractList,
    AbstractValue,
    AbstractValues,
    Items,
    Unset,
    join_items,
)


def infer_list_outputs(node: Node, inputs: AbstractValues) -> AbstractValues | None:
    """The outputs of an op that makes or takes a list. None if nothing is known of them."""
    try:
        tensors = inputs[0].tensors
        return _of_new_list(node, inputs) if tensors is None else _of_list(node, tensors, inputs)
    except Error:  # The run will refuse these element shapes too.
        return None


def _of_new_list(node: Node, inputs: AbstractValues) -> AbstractValues | None:
    match node.schema.name, inputs:
        case "EmptyTensorList", [element_shape, _]:
            return [_new(0, element_shape, Unset.ALL)]
        case "TensorListReserve", [element_shape, length]:
            return [_new(_count(length), element_shape, Unset.ALL)]
        case "TensorListFromTensor", [AbstractValue(shape=(length, *row)), element_shape]:
            return [_new(length, element_shape, tuple(row))]
    return None


def _of_list(node: Node, tensors: AbstractList, inputs: AbstractValues) -> AbstractValues | None:
    length = tensors.length
    match node.schema.name, inputs[1:]:
        case "TensorListLength", []:
            return [
                AbstractValue(())
                if length is None
                else AbstractValue.constant(np.array(length, INT32))
            ]
        case "TensorListSetItem", [_, item]:
            may_grow = node.attrs["resize_if_index_out_of_bounds"]
            return [_with_item(tensors, None if may_grow else length, item.shape)]
        case "TensorListPushBack", [item]:
            return [_with_item(tensors, None if length is None else length + 1, item.shape)]
        case "TensorListResize", [size]:
            return [AbstractValue(tensors=evolve(tensors, length=_count(size)))]
        case "TensorListGetItem", [_, element_shape]:
            return [AbstractValue.of(_read_shape(tensors, element_shape), node.dtypes[0])]
        case "TensorListPopBack", [element_shape]:
            rest = AbstractValue(tensors=evolve(tensors, length=length - 1 if length else None))
            return [rest, AbstractValue.of(_read_shape(tensors, element_shape), node.dtypes[1])]
        case "TensorListStack", [element_shape]:
            if (expected := node.attrs["num_elements"]) != UNLIMITED:
                length = expected if expected >= 0 and length in (None, expected) else None
            return [_stacked(length, _read_shape(tensors, element_shape))]
        case "TensorListGather", [AbstractValue(shape=(count,)), element_shape]:
            return [_stacked(count, _read_shape(tensors, element_shape))]
        case "ZerosLike" | "AddN", others if all(other.tensors == tensors for other in others):
            return inputs[:1]
    return None


def _count(known: AbstractValue) -> int | None:
    return (
        int(known.value)
        if known.value is not None and not known.shape and known.value >= 0
        else None
    )


def _new(length: int | None, element_shape: AbstractValue, items: Items) -> AbstractValue:
    if element_shape.value is None:
        return AbstractValue(tensors=AbstractList(length))
    declared = parse_shape(element_shape.value)
    if isinstance(items, tuple) and not declared.admits(items):
        return UNKNOWN
    sizes = full_sizes(declared)
    return AbstractValue(tensors=AbstractList(length, declared, items if sizes is None else sizes))


def _with_item(tensors: AbstractList, length: int | None, item: Ints | None) -> AbstractValue:
    declared = tensors.declared
    if item is None:
        item = full_sizes(declared)  # The list takes no other.
    elif not declared.admits(item):
        return UNKNOWN
    return AbstractValue(tensors=AbstractList(length, declared, join_items(tensors.items, item)))


def _read_shape(tensors: AbstractList, element_shape: AbstractValue) -> Ints | None:
    """The shape of an item. An unset one has the stated shape, or else that of the set items."""
    if tensors.items is None:
        return None
    if element_shape.value is None:
        return full_sizes(tensors.declared)
    stated = merge_shapes(tensors.declared, parse_shape(element_shape.value))
    if tensors.items is Unset.ALL:
        return full_sizes(stated)
    return tensors.items if stated.admits(tensors.items) else None


def _stacked(count: int | None, row: Ints | None) -> AbstractValue:
    return UNKNOWN if count is None or row is None else AbstractValue((count, *row))
