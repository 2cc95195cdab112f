"""Ops whose results are views of their inputs."""

import math
from collections.abc import Sequence
from typing import Any

from devices.dtypes import BOOL
from devices.kernels.operands import checked_axis, integer, per_axis, sole_integer
from devices.kernels.slicing import box_index, checked_strided_index
from scheduler.compiler.native.builder import NotKnown, StepBuilder, constant, known
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.rules.joining import sliced
from scheduler.compiler.native.rules.registry import require, rule, same_shapes
from scheduler.compiler.native.symbols import Size, equal, settled
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@rule("Identity IdentityN Snapshot StopGradient PreventGradient", computes=False, takes_any=True)
@rule("XlaOptimizationBarrier", computes=False, takes_any=True)
@rule("NoOp XlaSharding", computes=False)
def identity(builder: StepBuilder, node: Node, *inputs: Any) -> list[Any]:
    return list(inputs)


@rule("Const", computes=False, takes_any=True)
def const(builder: StepBuilder, node: Node) -> View | None:
    return View.of(node.attrs["value"]) if node.dtypes[0] in ELEMENTS else None


@rule("EnsureShape", computes=False)
def ensure_shape(builder: StepBuilder, node: Node, x: View) -> View:
    if (dims := node.attrs["shape"].dims) is not None:
        require(all(d is None or equal(d, size) for d, size in zip(dims, x.shape, strict=True)))
    return x


@rule("Fill", computes=False)
def fill(builder: StepBuilder, node: Node, dims: View, value: View) -> View:
    require(not value.rank)
    return broadcast_to(builder, node, value, dims)


@rule("BroadcastTo", computes=False)
def broadcast_to(builder: StepBuilder, node: Node, x: View, shape: View) -> View:
    return x.broadcast(builder.checked_shape(per_axis(known(shape, "shape"), "shape"), x.dtype))


@rule("Reshape", computes=False)
def reshape(builder: StepBuilder, node: Node, x: View, shape: View) -> View:
    given = known(shape, "shape")
    sizes = list(per_axis(given, "shape") if given.ndim else [given.item()])
    if missing := [axis for axis, size in enumerate(sizes) if size < 0]:
        require(len(missing) == 1 and equal(sizes[missing[0]], -1))
        # With a zero on both sides any size would fit, so the other axes decide.
        count = math.prod(filter(None, x.shape) if not all(sizes) else x.shape)
        sizes[missing[0]] = count // math.prod(size for size in sizes if size > 0)
    return builder.reshape(x, builder.checked_shape(sizes, x.dtype))


@rule("ExpandDims", computes=False)
def expand_dims(builder: StepBuilder, node: Node, x: View, dim: View) -> View:
    return x.with_axis(checked_axis(sole_integer(constant(dim, "dim"), "dim"), x.rank + 1))


@rule("Squeeze", computes=False)
def squeeze(builder: StepBuilder, node: Node, x: View) -> View:
    axes = {checked_axis(axis, x.rank) for axis in node.attrs["squeeze_dims"]}
    require(all(equal(x.shape[axis], 1) for axis in axes))
    axes = axes or {axis for axis, size in enumerate(x.shape) if equal(size, 1)}
    return x.transpose([axis for axis in range(x.rank) if axis not in axes])


@rule("Transpose", computes=False)
def transpose(builder: StepBuilder, node: Node, x: View, perm: View) -> View:
    order = [checked_axis(axis, x.rank) for axis in per_axis(constant(perm, "perm"), "perm")]
    require(sorted(order) == list(range(x.rank)))
    return x.transpose(order)


@rule("ReverseV2", computes=False)
def reverse(builder: StepBuilder, node: Node, x: View, axis: View) -> View:
    axes = [checked_axis(dim, x.rank) for dim in per_axis(constant(axis, "axis"), "axis")]
    require(len(set(axes)) == len(axes))
    for dim in axes:
        x = x.sliced(dim, slice(None, None, -1))
    return x


@rule("Unpack", computes=False)
def unpack(builder: StepBuilder, node: Node, x: View) -> list[View]:
    rows = x.move_axis(checked_axis(node.attrs["axis"], x.rank), 0)
    require(equal(rows.shape[0], len(node.dtypes)))
    return [*map(rows.row, range(len(node.dtypes)))]


@rule("Split", computes=False)
def split(builder: StepBuilder, node: Node, dim: View, x: View) -> list[View]:
    axis = checked_axis(integer(constant(dim, "split_dim"), "split_dim"), x.rank)
    return _pieces(x, axis, [x.shape[axis] // len(node.dtypes)] * len(node.dtypes))


@rule("SplitV", computes=False)
def split_v(builder: StepBuilder, node: Node, x: View, size_splits: View, dim: View) -> list[View]:
    axis = checked_axis(sole_integer(constant(dim, "split_dim"), "split_dim"), x.rank)
    given = known(size_splits, "size_splits")
    require(given.shape == (len(node.dtypes),))
    sizes = given.tolist()
    if missing := [number for number, size in enumerate(sizes) if equal(size, -1)]:
        sizes[missing[0]] = x.shape[axis] - sum(sizes) - 1
    return _pieces(x, axis, sizes)


def _pieces(x: View, axis: int, sizes: Sequence[Size]) -> list[View]:
    require(all(size >= 0 for size in sizes) and equal(sum(sizes), x.shape[axis]))
    start = 0
    return [x.part(axis, start, start := start + size) for size in sizes]


@rule("Slice", computes=False)
def slice_box(builder: StepBuilder, node: Node, x: View, begin: View, size: View) -> View:
    bounds = per_axis(known(begin, "begin"), "begin"), per_axis(known(size, "size"), "size")
    return _indexed(builder, x, box_index.__wrapped__(x.shape, *bounds))


@rule("StridedSlice", computes=False)
def strided_slice(
    builder: StepBuilder, node: Node, x: View, begin: View, end: View, step: View
) -> Any:
    same_shapes(begin, end, step)
    require(begin.rank == 1)
    strides = constant(step, "strides").tolist()
    try:
        bounds = known(begin, "begin").tolist(), known(end, "end").tolist(), strides
    except NotKnown:
        # Such as `x[:, i]`: the leading axes are each whole or taken at an index.
        begins, ends, ellipsis, new_axes, single = (node.attrs[mask] for mask in _MASKS)
        is_plain = not ellipsis | new_axes and len(strides) <= x.rank and set(strides) == {1}
        if not (is_plain and all((single | begins & ends) >> n & 1 for n in range(len(strides)))):
            raise
        for axis in reversed(range(settled(begin.size))):
            if single >> axis & 1:
                x = _at(builder, x.move_axis(axis, 0), begin.row(axis))
        return x
    masks = (node.attrs[mask] for mask in _MASKS)
    # The cache is bypassed, since it would skip the questions that become guards.
    index = checked_strided_index.__wrapped__(x.shape, *map(tuple, bounds), *masks)
    return _indexed(builder, x, index)


def _at(builder: StepBuilder, rows: View, index: View) -> View:
    is_negative = builder.apply("Less", index, 0, dtype=BOOL)
    from_the_end = builder.apply("Add", index, rows.shape[0])
    return builder.row_at(rows, builder.apply("SelectV2", is_negative, from_the_end, index))


def _indexed(builder: StepBuilder, x: View, index: Sequence[Any]) -> View:
    """Apply NumPy's basic indexing, by a checked index that has one ellipsis."""
    items, place = list(index), index.index(...)
    items[place : place + 1] = [slice(None)] * (x.rank + 1 + items.count(None) - len(items))
    if all(isinstance(item, slice) for item in items):
        return sliced(builder, x, items)
    axis = 0
    for item in items:
        if item is None or isinstance(item, slice):
            x = x.with_axis(axis) if item is None else x.sliced(axis, item)
            axis += 1
        else:
            x = x.move_axis(axis, 0).row(item + x.shape[axis] if item < 0 else item)
    return x
