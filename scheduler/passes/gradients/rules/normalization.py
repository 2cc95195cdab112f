"""Biases, batch normalization and local response normalization."""

from collections.abc import Sequence

from attrs import frozen

from devices.dtypes import FLOAT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, concat, ops
from scheduler.passes.gradients.walk import by_definition


@rule("BiasAdd", "BiasAddV1")
def bias_add(step: Step, x: Expr, bias: Expr) -> Gradients:
    return step.dy, ops.BiasAddGrad(step.dy, **step.attrs)


@rule("BiasAddGrad")
def bias_add_grad(step: Step, dy: Expr) -> Gradients:
    return ops.BiasAdd(ops.ZerosLike(dy), step.dy, **step.attrs)


@frozen
class _Channels:
    """The way between images and vectors with an element for each of their channels."""

    images: Expr
    format: str  # The data format as BiasAdd spells it, for any rank.

    def sum(self, images: Expr) -> Expr:
        return ops.BiasAddGrad(images, data_format=self.format)

    def spread(self, vector: Expr) -> Expr:
        if self.format == "NHWC":
            return vector
        return ops.Reshape(vector, concat(vector.shape, ops.OnesLike(self.images.shape[2:])))

    @property
    def count(self) -> Expr:
        """How many elements each channel has."""
        shape = self.images.shape
        others = shape[:-1] if self.format == "NHWC" else concat(shape[:1], shape[2:])
        return ops.Maximum(ops.Prod(others, 0), 1).astype(FLOAT32)


def _channels(step: Step, images: Expr) -> _Channels:
    return _Channels(images, "NCHW" if step.attrs["data_format"].startswith("NC") else "NHWC")


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(step: Step, *inputs: Expr) -> Gradients:
    factor = step.attrs["exponential_avg_factor"]

    def moving_average(old: Expr, new: Expr) -> Expr:
        return new if factor == 1 else (1 - factor) * old + factor * new

    def definition(x: Expr, scale: Expr, offset: Expr, *running: Expr) -> Sequence[Expr]:
        channels, wide, (mean, variance) = _channels(step, x), x.astype(FLOAT32), running
        if is_training := step.attrs["is_training"]:
            mean = channels.sum(wide) / channels.count
        centered = wide - channels.spread(mean)
        if is_training:
            squares = channels.sum(ops.Square(centered))
            variance = squares / channels.count
            unbiased = squares / ops.Maximum(channels.count - 1, 1.0)
            running = moving_average(running[0], mean), moving_average(running[1], unbiased)
        gain = scale * ops.Rsqrt(variance + step.attrs["epsilon"])
        y = ops.BiasAdd(centered * channels.spread(gain), offset, data_format=channels.format)
        return y.astype(x.dtype), *running, mean, variance

    return by_definition(step, definition)


@rule("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(step: Step, *inputs: Expr) -> Gradients:
    def definition(dy: Expr, x: Expr, scale: Expr, *saved: Expr) -> Sequence[Expr]:
        channels, dy, (mean, variance, *_) = _channels(step, x), dy.astype(FLOAT32), saved
        inverse_deviation = ops.Rsqrt(variance + step.attrs["epsilon"])
        normalized = (x.astype(FLOAT32) - channels.spread(mean)) * channels.spread(
            inverse_deviation
        )
        d_offset, d_scale = channels.sum(dy), channels.sum(dy * normalized)
        if step.attrs["is_training"]:
            dy -= (
                channels.spread(d_offset) + normalized * channels.spread(d_scale)
            ) / channels.count
        dx = dy * channels.spread(scale * inverse_deviation)
        return dx.astype(x.dtype), d_scale, d_offset

    return by_definition(step, definition)


@rule("LRN")
def local_response(step: Step, x: Expr) -> Gradients:
    return ops.LRNGrad(step.dy, x, step.y, **step.attrs)


@rule("LRNGrad")
def local_response_grad(step: Step, *inputs: Expr) -> Gradients:
    radius, bias, alpha, beta = (step.attrs[n] for n in ("depth_radius", "bias", "alpha", "beta"))

    def definition(dy: Expr, x: Expr, y: Expr) -> Expr:
        channels = ops.Range(0, x.shape[-1], 1)
        neighbours = (ops.Abs(ops.ExpandDims(channels, 1) - channels) <= radius).astype(x.dtype)
        norm = ops.BatchMatMulV2(ops.Square(x), neighbours) * alpha + bias
        through_norm: Expr = x * ops.BatchMatMulV2(dy * y / norm, neighbours) * (2 * alpha * beta)
        return dy * ops.Pow(norm, -beta) - through_norm

    return by_definition(step, definition)
