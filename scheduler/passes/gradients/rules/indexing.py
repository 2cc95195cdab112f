"""Ops that read or write the places that a tensor of indices names."""

from typing import Any

from devices.dtypes import INDICES, INT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import (
    Expr,
    concat,
    except_where,
    only_where,
    ops,
    positions,
    sum_all,
)


@rule("Gather")
def gather(step: Step, params: Expr, indices: Expr) -> Gradients:
    return ungather(step.dy, params.shape, indices, step.tape.literal(0), 0)


@rule("GatherV2")
def gather_v2(step: Step, params: Expr, indices: Expr, axis: Expr) -> Gradients:
    return ungather(step.dy, params.shape, indices, axis, step.attrs["batch_dims"])


@rule("TopK", "TopKV2")
def top_k(step: Step, x: Expr, *k: Expr) -> Gradients:
    return ungather(step.dy, x.shape, step.outputs[1], step.tape.literal(-1), -1)


def ungather(dy: Expr, shape: Expr, indices: Expr, axis: Expr, batch_dims: int) -> Expr:
    """Add each slice of `dy` to the place, in a tensor of this shape, that it was gathered from."""
    indices = wide(indices)
    if axis.known is not None and not axis.known.any() and not batch_dims:
        return ops.UnsortedSegmentSum(dy, indices, shape[0])
    axis = axis.astype(INT32) % ops.Size(shape)
    slices = positions(shape[: axis + 1])
    ids = ops.GatherV2(slices, indices, axis, batch_dims=batch_dims)
    return ops.Reshape(ops.UnsortedSegmentSum(dy, ids, ops.Size(slices)), shape)


def wide(indices: Expr) -> Expr:
    """Widen indices to int32 at least, since not every op takes the narrow types."""
    return indices if indices.dtype in INDICES else indices.astype(INT32)


@rule("GatherNd")
def gather_nd(step: Step, params: Expr, indices: Expr) -> Gradients:
    return ungather_nd(step.dy, params.shape, indices, **step.attrs)


def ungather_nd(dy: Expr, shape: Expr, indices: Expr, **attrs: Any) -> Expr:
    """ScatterNd takes neither a single point nor one of no coordinates, so add an axis to all."""
    points = ops.ExpandDims(wide(indices), 0)
    first = ops.Fill(concat(points.shape[:-1], [1]), points.literal(0))
    points = ops.ConcatV2(first, points, -1)
    sizes = concat([1], shape).astype(points.dtype)
    return ops.Reshape(ops.ScatterNd(points, ops.ExpandDims(dy, 0), sizes, **attrs), shape)


@rule("ScatterNd")
def scatter_nd(step: Step, indices: Expr, updates: Expr, shape: Expr) -> Gradients:
    return None, ops.GatherNd(step.dy, indices, **step.attrs)


@rule("TensorScatterAdd", "TensorScatterSub")
def scatter_add(step: Step, x: Expr, indices: Expr, updates: Expr) -> Gradients:
    gathered = ops.GatherNd(step.dy, wide(indices), **step.attrs)
    return step.dy, None, gathered if step.node.op == "TensorScatterAdd" else -gathered


@rule("TensorScatterMax", "TensorScatterMin")
def scatter_extreme(step: Step, x: Expr, indices: Expr, updates: Expr) -> Gradients:
    """Ties share equally."""
    points, attrs = wide(indices), step.attrs
    stayed = x.equals(step.y).astype(x.dtype)
    won = updates.equals(ops.GatherNd(step.y, points, **attrs)).astype(x.dtype)
    share = step.dy / ops.TensorScatterAdd(stayed, points, won, **attrs)
    return share * stayed, None, ops.GatherNd(share, points, **attrs) * won


@rule("OneHot")
def one_hot(step: Step, indices: Expr, depth: Expr, on: Expr, off: Expr) -> Gradients:
    is_on = ops.OneHot(indices, depth, 1, 0, **step.attrs).equals(1)
    return None, None, sum_all(only_where(is_on, step.dy)), sum_all(except_where(is_on, step.dy))
