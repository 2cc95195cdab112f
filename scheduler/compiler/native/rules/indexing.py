"""Ops that take or make rows by their indices."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import BOOL, FLOAT32, INDICES, INT64, DType
from devices.kernels.operands import checked_axis, integer, scalar
from devices.kernels.resize import Mode, mode_of, nearest, neighbours
from scheduler.compiler.native.builder import StepBuilder, constant, known
from scheduler.compiler.native.rules import quantized
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.steps import Gather
from scheduler.compiler.native.symbols import Size, all_equal, ceil_div, deferred, typical
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node


def counting(builder: StepBuilder, count: Size, dtype: DType) -> View:
    """0, 1, 2 and so on."""
    if (key := ("counting", count, dtype)) not in builder.tables:
        shape = builder.checked_shape([count], dtype)
        builder.tables[key] = View.computed(shape, dtype, partial(np.arange, dtype=dtype), *shape)
    numbers: View = builder.tables[key]
    return numbers


@rule("Range", computes=False)
def range_(builder: StepBuilder, node: Node, start: View, limit: View, delta: View) -> View:
    require(not (start.rank or limit.rank or delta.rank), "Its bounds are not scalars.")
    first, end = known(start, "start").item(), known(limit, "limit").item()
    step, dtype = constant(delta, "delta").item(), start.dtype
    require(step)
    if dtype in INDICES:
        require(first <= end if step > 0 else first >= end)
        count = ceil_div(end - first, step) if step > 0 else ceil_div(first - end, -step)
    else:
        require(dtype.kind == "f", "It has no native code for its dtype.")
        count = deferred(partial(_count_of_floats, dtype), first, end, step)
    steps = counting(builder, count, dtype)
    if (first, step) == (0, 1):
        return steps
    return builder.apply("Add", start, builder.apply("Mul", steps, delta))


def _count_of_floats(dtype: DType, *bounds: float) -> int:
    """Negative if there is no such range."""
    start, limit, delta = map(dtype.type, bounds)
    with np.errstate(all="ignore"):
        steps = (limit - start) / delta
    is_backwards = start > limit if delta > 0 else start < limit
    return math.ceil(steps) if math.isfinite(steps) and not is_backwards else -1


@rule("OneHot")
def one_hot(
    builder: StepBuilder, node: Node, labels: View, depth: View, on: View, off: View
) -> View:
    require(-1 <= node.attrs["axis"] <= labels.rank and not (on.rank or off.rank))
    classes = counting(builder, scalar(known(depth, "depth"), "depth").item(), INT64)
    labels = builder.cast(labels, INT64).with_axis(labels.rank)
    hot = builder.apply("SelectV2", builder.apply("Equal", labels, classes, dtype=BOOL), on, off)
    return hot.move_axis(-1, node.attrs["axis"])


@rule("GatherV2 Gather", computes=False)
def gather(
    builder: StepBuilder, node: Node, params: View, indices: View, axis: View | None = None
) -> View:
    dim = checked_axis(integer(constant(axis, "axis"), "axis") if axis else 0, params.rank)
    batch = node.attrs.get("batch_dims", 0)
    require(batch in (0, dim) and batch <= indices.rank, "Its axis does not follow its batch.")
    require(all_equal(params.shape[:batch], indices.shape[:batch]))
    before, (limit, *after) = params.shape[:dim], params.shape[dim:]
    if 0 in (shape := (*before, *indices.shape[batch:], *after)):
        return builder.scratch(shape, params.dtype)
    require(limit)
    is_table = params.is_steady and params.is_whole and params.rank == 2 and not dim
    if is_table and isinstance(params.buffer.source, int) and params.buffer not in builder.forms:
        return builder.reshape(_looked_up(builder, params, indices), shape)
    if not indices.rank:
        return builder.row_at(params.move_axis(dim, 0), indices)
    builder.check(indices := builder.contiguous(indices), limit)
    outer = math.prod(before)
    if batch:  # The batch's tables are taken for one.
        starts = builder.apply("Mul", counting(builder, outer, INT64).with_axis(1), limit)
        own = builder.reshape(indices, (outer, math.prod(indices.shape[batch:])))
        indices = builder.apply("Add", builder.cast(own, INT64), starts)
        outer, limit = 1, outer * limit
    rows = builder.reshape(params, (outer, limit, math.prod(after)))
    return builder.reshape(gathered(builder, rows, indices), shape)


def _looked_up(builder: StepBuilder, table: View, indices: View) -> View:
    builder.check(indices := builder.contiguous(indices), table.shape[0])
    flat = builder.reshape(indices, [indices.size])
    if table.shape[0] >= quantized.MIN_TABLE_ROWS and quantized.is_quantized(
        builder, table.transpose([1, 0])
    ):
        return quantized.lookup(builder, table, flat)
    result = builder.scratch((1, indices.size, table.shape[1]), table.dtype)
    builder.steps.append(Gather(builder.table(table), flat, result, from_table=True))
    return result


def gathered(builder: StepBuilder, rows: View, indices: View) -> View:
    """Compute `rows[:, indices.ravel()]`, for indices that are in range."""
    outer, _, length = rows.shape
    result = builder.scratch((outer, indices.size, length), rows.dtype)
    flat = builder.reshape(builder.contiguous(indices), [indices.size])
    builder.steps.append(Gather(builder.with_contiguous_rows(rows), flat, result))
    return result


@rule("ResizeNearestNeighbor", computes=False)
@rule("ResizeBilinear")
def resize(builder: StepBuilder, node: Node, images: View, size: View) -> View:
    sizes, is_nearest = known(size, "size"), node.schema.name == "ResizeNearestNeighbor"
    require(images.rank == 4 and sizes.shape == (2,) and all(n > 0 for n in sizes.tolist()))
    require(not images.is_empty, "It has an empty tensor.")
    require(all(n < 2**31 - 1 for n in images.shape[1:3]))
    mode = mode_of(**{name: node.attrs[name] for name in node.schema.attrs})
    images = images if is_nearest else builder.cast(images, FLOAT32)
    height, width = sizes.tolist()
    builder.checked_shape((images.shape[0], height, width, images.shape[3]), images.dtype)
    if (height, width) == images.shape[1:3]:
        return images
    # Whichever axis moves less goes first.
    for axis in (1, 2) if typical(height) < typical(images.shape[1]) else (2, 1):
        shape, count = images.shape, (height, width)[axis - 1]
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        rows = builder.reshape(images, (outer, shape[axis], inner))
        if is_nearest:
            places = View.computed([count], INT64, nearest, shape[axis], count, mode)
            rows = gathered(builder, rows, places)
        else:
            # A weight for each channel too, as a row of a few channels would not fill a vector.
            rows = _interpolated(builder, rows, count, inner if axis == 2 else 1, mode)
        images = builder.reshape(rows, (*shape[:axis], count, *shape[axis + 1 :]))
    return images


def _interpolated(builder: StepBuilder, rows: View, count: Size, copies: Size, mode: Mode) -> View:
    def part(number: int, dtype: DType, repeats: Size) -> View:
        operands = number, rows.shape[1], count, repeats, mode
        return View.computed((count, repeats), dtype, partial(_neighbours, dtype), *operands)

    low, high = (gathered(builder, rows, part(number, INT64, 1)) for number in (0, 1))
    rise = builder.apply("Mul", builder.apply("Sub", high, low), part(2, FLOAT32, copies))
    return builder.apply("Add", low, rise)


def _neighbours(
    dtype: DType, part: int, old: int, new: int, repeats: int, mode: Mode
) -> NDArray[Any]:
    own: NDArray[Any] = neighbours(old, new, mode)[part].astype(dtype)
    return own.repeat(repeats)
