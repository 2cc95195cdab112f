"""Slices, and their opposite: padding."""

from devices.dtypes import INT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, only_where, ops, sum_all, sum_to


@rule("Slice")
def slice_(step: Step, x: Expr, begin: Expr, size: Expr) -> Gradients:
    before = begin.astype(INT32)
    return ops.Pad(step.dy, ops.Pack(before, x.shape - before - step.dy.shape, axis=1))


@rule("Pad", "PadV2")
def pad(step: Step, x: Expr, paddings: Expr, *filler: Expr) -> Gradients:
    before = ops.GatherV2(paddings.astype(INT32), 0, 1)
    dx = ops.Slice(step.dy, before, x.shape)
    if not filler:
        return dx
    is_margin = ops.Pad(ops.Fill(x.shape, 1), paddings).equals(0)
    return dx, None, sum_all(only_where(is_margin, step.dy))


@rule("StridedSlice")
def strided_slice(step: Step, x: Expr, *bounds: Expr) -> Gradients:
    shape = ops.Shape(x, out_type=bounds[0].dtype)
    return ops.StridedSliceGrad(shape, *bounds, step.dy, **step.attrs)


@rule("StridedSliceGrad")
def strided_slice_grad(step: Step, shape: Expr, *inputs: Expr) -> Gradients:
    return None, None, None, None, ops.StridedSlice(step.dy, *inputs[:3], **step.attrs)


@rule("TensorStridedSliceUpdate")
def strided_slice_update(step: Step, x: Expr, *inputs: Expr) -> Gradients:
    *bounds, value = inputs
    region = ops.StridedSlice(step.dy, *bounds, **step.attrs)
    dx = ops.TensorStridedSliceUpdate(step.dy, *bounds, ops.ZerosLike(region), **step.attrs)
    return dx, None, None, None, sum_to(region, value.shape)
