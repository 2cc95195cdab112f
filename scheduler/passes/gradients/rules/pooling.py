"""Max and average pooling."""

import math

import numpy as np

from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops


@rule("AvgPool", "AvgPool3D")
def avg_pool(step: Step, x: Expr) -> Gradients:
    return step.tape.apply(f"{step.node.op}Grad", x.shape, step.dy, **step.attrs)


@rule("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad(step: Step, shape: Expr, dy: Expr) -> Gradients:
    return None, *step.tape.apply(step.node.op.removesuffix("Grad"), step.dy, **step.attrs)


@rule("MaxPool", "MaxPoolV2", "MaxPool3D")
def max_pool(step: Step, x: Expr, *window: Expr) -> Gradients:
    op = "MaxPoolGradV2" if window else f"{step.node.op}Grad"
    return step.tape.apply(op, x, step.y, step.dy, *window, **step.attrs)


@rule("MaxPoolWithArgmax")
def max_pool_with_argmax(step: Step, x: Expr) -> Gradients:
    attrs = {name: step.attrs[name] for name in ("ksize", "strides", "padding")}
    return ops.MaxPoolGrad(x, step.y, step.dy, **attrs)


@rule("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def max_pool_grad(step: Step, x: Expr, y: Expr, dy: Expr, *window: Expr) -> Gradients:
    attrs, g = dict(step.attrs), step.dy.astype(x.dtype)
    margins = attrs.pop("explicit_paddings", ())
    if attrs["padding"] == "EXPLICIT":  # The next op takes no explicit padding.
        paddings = np.reshape(margins, (-1, 2))
        x, g, attrs["padding"] = ops.PadV2(x, paddings, -math.inf), ops.Pad(g, paddings), "VALID"
    (picked,) = step.tape.apply(step.node.op.replace("Grad", "GradGrad"), x, y, g, *window, **attrs)
    return None, None, picked.astype(dy.dtype)


@rule("MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad")
def max_pool_grad_grad(step: Step, x: Expr, y: Expr, g: Expr, *window: Expr) -> Gradients:
    op = step.node.op.replace("GradGrad", "Grad")
    return None, None, *step.tape.apply(op, x, y, step.dy, *window, **step.attrs)
