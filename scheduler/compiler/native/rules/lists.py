"""TensorLists of a fixed length, whose items have one shape: the rows of one tensor."""

from typing import Any

from attrs import define, evolve

from devices.dtypes import INT32, DType
from devices.kernels.elements import checked_count
from devices.kernels.lists import UNLIMITED
from devices.kernels.operands import per_axis, scalar
from scheduler.compiler.native.builder import StepBuilder, known
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.steps import Step
from scheduler.compiler.native.symbols import Size, all_equal, equal
from scheduler.compiler.native.views import Sizes, View
from scheduler.graph.nodes import Node

# Whichever program reads one of these makes it for itself, since no list can pass between two.
LIST_MAKERS = frozenset({"TensorListFromTensor", "TensorListReserve"})
MAX_LIST_BYTES = 1 << 28  # A list takes all its memory at once, however few items are then set.


@define(eq=False)
class Items:
    dtype: DType
    declared: Sizes | None  # With None for a size that it leaves open, or for all of them.
    length: Size
    rows: View | None = None  # None until the items' shape is known.
    # One until an item is set, and then zero; for a list that can't be read until then.
    is_blank: View | None = None
    owner: list[Step] | None = None  # The block that may set an item in place.
    is_spent: bool = False  # An item was set in place, so the rows are another list's.

    def current(self) -> "Items":
        require(not self.is_spent, "It reads a list that was changed in place.")
        return self

    def writable(self, builder: StepBuilder, element: Sizes, owner: list[Step]) -> "Items":
        """A copy whose items have this shape."""
        rows = self.current().rows or builder.filled((self.length, *element), 0, self.dtype)
        require(all_equal(rows.shape[1:], element), "The items of its list differ in shape.")
        require(rows.size * self.dtype.itemsize <= MAX_LIST_BYTES, "Its list is too large.")
        is_blank = self.is_blank and builder.copy(self.is_blank)
        return evolve(self, rows=builder.copy(rows), is_blank=is_blank, owner=owner)


def _stated(element_shape: View) -> Sizes | None:
    sizes = known(element_shape, "element_shape")
    if not sizes.ndim and equal(sizes.item(), -1):
        return None
    require(all(size >= -1 for size in per_axis(sizes, "element_shape")))
    return tuple(None if size < 0 else size for size in sizes.tolist())


def _admits(stated: Sizes | None, shape: Sizes) -> bool:
    return stated is None or (
        len(stated) == len(shape)
        and all(a is None or equal(a, b) for a, b in zip(stated, shape, strict=True))
    )


def _full(*statements: Sizes | None) -> Sizes | None:
    """The shape that these spell out between them, if they do."""
    given = [sizes for sizes in statements if sizes is not None]
    sizes = tuple(next((s for s in own if s is not None), None) for own in zip(*given, strict=True))
    return sizes if given and None not in sizes else None


def _current(items: Any) -> Items:
    require(isinstance(items, Items), "It takes a list that NumPy code makes.")
    current: Items = items.current()
    return current


@rule("TensorListReserve", computes=False, takes_any=True)
def reserve(builder: StepBuilder, node: Node, element_shape: View, count: View) -> Items:
    length = checked_count(scalar(known(count, "num_elements"), "num_elements").item())
    dtype, declared = node.attrs["element_dtype"], _stated(element_shape)
    require(dtype in ELEMENTS, "Its items have no native dtype.")
    if (sizes := _full(declared)) is None:
        return Items(dtype, declared, length or 0, is_blank=builder.filled((), 1, INT32))
    return Items(dtype, declared, length or 0, builder.filled((length, *sizes), 0, dtype))


@rule("TensorListFromTensor", computes=False, takes_any=True)
def from_tensor(builder: StepBuilder, node: Node, tensor: View, element_shape: View) -> Items:
    require(isinstance(tensor, View), "Its items have no native dtype.")
    declared = _stated(element_shape)
    require(tensor.rank and _admits(declared, tensor.shape[1:]))
    return Items(tensor.dtype, declared, checked_count(tensor.shape[0]), tensor)


@rule("TensorListLength", computes=False, takes_any=True)
def length(builder: StepBuilder, node: Node, items: Items) -> View:
    return View.of_sizes(_current(items).length, INT32)


@rule("TensorListGetItem", computes=False, takes_any=True)
def get_item(
    builder: StepBuilder, node: Node, items: Items, index: View, element_shape: View
) -> View:
    item = builder.row_at(_rows(builder, node, items, element_shape), index)
    return item if items.owner is None else builder.copy(item)


@rule("TensorListStack", computes=False, takes_any=True)
def stack(builder: StepBuilder, node: Node, items: Items, element_shape: View) -> View:
    rows, expected = _rows(builder, node, items, element_shape), node.attrs["num_elements"]
    require(expected == UNLIMITED or equal(expected, items.length))
    require(items.length, "Its list is empty.")
    return rows if items.owner is None else builder.copy(rows)


@rule("TensorListSetItem", computes=False, takes_any=True)
def set_item(builder: StepBuilder, node: Node, items: Items, index: View, item: View) -> Items:
    require(not node.attrs["resize_if_index_out_of_bounds"], "Its list may grow.")
    require(isinstance(item, View) and item.dtype == _current(items).dtype)
    require(_admits(items.declared, item.shape))
    if items.owner is not builder.steps:
        items = items.writable(builder, item.shape, builder.steps)
    assert items.rows is not None
    require(all_equal(items.rows.shape[1:], item.shape), "The items of its list differ in shape.")
    builder.assign(builder.row_at(items.rows, index), item)
    if items.is_blank:
        builder.assign(items.is_blank, builder.filled((), 0, INT32))
    changed, items.is_spent = evolve(items), True
    return changed


def _rows(builder: StepBuilder, node: Node, items: Items, element_shape: View) -> View:
    """A list's rows, once it is sure that a reader which states this shape may have them."""
    require(node.dtypes[0] == _current(items).dtype)
    require(items.rows, "The shape of its list's items is not known.")
    assert items.rows is not None
    stated = _stated(element_shape)
    require(_admits(stated, items.rows.shape[1:]), "The items of its list differ in shape.")
    if items.is_blank and _full(items.declared, stated) is None:
        builder.check(items.is_blank, 1)
    return items.rows
