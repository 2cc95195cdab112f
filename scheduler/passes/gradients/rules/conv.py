"""Convolutions and resizing. A convolution and its two gradients are each other's."""

from devices.dtypes import FLOAT32
from devices.errors import invalid
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops


def _declare(forward: str, of_input: str, of_filter: str) -> None:
    def apply(step: Step, op: str, *inputs: Expr) -> Expr:
        return step.tape.apply(op, *inputs, **step.attrs)[0]

    @rule(forward)
    def convolution(step: Step, x: Expr, filter: Expr) -> Gradients:
        dx = apply(step, of_input, x.shape, filter, step.dy)
        return dx, apply(step, of_filter, x, filter.shape, step.dy)

    @rule(of_input)
    def backprop_input(step: Step, sizes: Expr, filter: Expr, dy: Expr) -> Gradients:
        d_filter = apply(step, of_filter, step.dy, filter.shape, dy)
        return None, d_filter, apply(step, forward, step.dy, filter)

    @rule(of_filter)
    def backprop_filter(step: Step, x: Expr, sizes: Expr, dy: Expr) -> Gradients:
        return apply(step, of_input, x.shape, step.dy, dy), None, apply(step, forward, x, step.dy)


_declare("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_declare("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
_declare(
    "DepthwiseConv2dNative",
    "DepthwiseConv2dNativeBackpropInput",
    "DepthwiseConv2dNativeBackpropFilter",
)


@rule("ResizeBicubic", "ResizeBilinear")
def interpolate(step: Step, images: Expr, size: Expr) -> Gradients:
    return step.tape.apply(f"{step.node.op}Grad", step.dy, images, **step.attrs)


@rule("ResizeNearestNeighbor")
def nearest(step: Step, images: Expr, size: Expr) -> Gradients:
    return ops.ResizeNearestNeighborGrad(step.dy, images.shape[1:3], **step.attrs)


@rule("ResizeBicubicGrad", "ResizeBilinearGrad", "ResizeNearestNeighborGrad")
def resize_grad(step: Step, dy: Expr, original: Expr) -> Gradients:
    op = step.node.op.removesuffix("Grad")
    return step.tape.apply(op, step.dy, dy.shape[1:3], **step.attrs)


@rule("ScaleAndTranslate")
def scale_and_translate(step: Step, images: Expr, size: Expr, *motion: Expr) -> Gradients:
    if any(step.wanted[2:]):
        raise step.node.blamed_for(invalid("Only the images have a gradient, not their motion."))
    original = images.astype(FLOAT32)
    return ops.ScaleAndTranslateGrad(step.dy, original, *motion, **step.attrs).astype(images.dtype)


@rule("CropAndResize")
def crop_and_resize(step: Step, images: Expr, boxes: Expr, which: Expr, size: Expr) -> Gradients:
    dy, method = step.dy, step.attrs["method"]
    dx = ops.CropAndResizeGradImage(dy, boxes, which, images.shape, T=FLOAT32, method=method)
    # As in TensorFlow, the boxes get the bilinear gradient whatever the method.
    return dx.astype(images.dtype), ops.CropAndResizeGradBoxes(dy, images, boxes, which)


@rule("Dilation2D")
def dilation(step: Step, x: Expr, filter: Expr) -> Gradients:
    names = "Dilation2DBackpropInput", "Dilation2DBackpropFilter"
    return [step.tape.apply(name, x, filter, step.dy, **step.attrs)[0] for name in names]


@rule("ResizeArea")
def area(step: Step, images: Expr, size: Expr) -> Gradients:
    """Differentiate by each axis's matrix of weights, found by resizing an identity matrix."""

    def weights(axis: int) -> Expr:
        pixels = ops.Range(0, images.shape[axis + 1], 1)
        identity = ops.Reshape(pixels, [1, -1, 1, 1]).equals(pixels).astype(FLOAT32)
        return ops.ResizeArea(identity, ops.Pack(size[axis], 1), **step.attrs)

    rows = ops.Einsum(step.dy, weights(0), equation="nhwc,ahbi->niwc")
    return ops.Einsum(rows, weights(1), equation="niwc,awbj->nijc").astype(images.dtype)
