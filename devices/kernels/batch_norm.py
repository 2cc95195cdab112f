"""Fused batch normalization and its gradient.

In training, the first two reserve spaces carry the batch's mean and uncorrected variance to the
gradient. TensorFlow leaves them unset in inference; here they are the statistics that were used.
"""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from devices.dtypes import FLOAT32, FLOATS, HALVES
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.channels import (
    Format2D,
    along_channels,
    channels_last,
    check_per_channel,
    in_format,
    sum_per_channel,
)
from devices.kernels.numerics import widened
from devices.kernels.operands import check_rank, check_same_shape
from devices.kernels.type_attrs import U

AnyFormat: TypeAlias = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]

_SINGLE = frozenset({FLOAT32})
_MIXED = _SINGLE | HALVES
_OUTPUTS = "y batch_mean batch_variance reserve_space_1 reserve_space_2"
_GRADIENTS = "x_backprop scale_backprop offset_backprop"


def _normalize(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    data_format: str,
    *,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    is_training: bool = True,
) -> tuple[Any, Any, Any, Any, Any]:
    """Normalize a batch. `exponential_avg_factor` is its weight in the running statistics."""
    factor = exponential_avg_factor if is_training else None
    x = _checked_images(x, data_format, scale=scale, offset=offset)
    for name, running in ("mean", mean), ("variance", variance):
        check_rank(running, 1, name)
        if factor != 1:
            check_per_channel(name, running, len(scale))
    if not x.size:
        unknown = np.full_like(scale, np.nan)
        return in_format(x, data_format), unknown, unknown, unknown, unknown

    count = x.size // len(scale)
    used_mean = mean if factor is None else sum_per_channel(x) / count
    y = widened(x) - along_channels(used_mean, x)
    used_variance = variance if factor is None else sum_per_channel(y * y) / count
    y *= along_channels(scale / np.sqrt(used_variance + epsilon), y)
    y += along_channels(offset, y)

    if factor is not None:
        mean = _moving_average(mean, used_mean, factor)
        variance = _moving_average(variance, used_variance * (count / max(count - 1, 1)), factor)
    y = in_format(y.astype(x.dtype, copy=False), data_format)
    return y, mean, variance, used_mean, used_variance


def _gradients(
    dy: Any,
    x: Any,
    scale: Any,
    mean: Any,
    variance: Any,
    data_format: str,
    *,
    epsilon: float = 0.0001,
    is_training: bool = True,
) -> tuple[Any, Any, Any, Any, Any]:
    check_same_shape(dy, x)
    x = _checked_images(x, data_format, scale=scale, reserve_space_1=mean, reserve_space_2=variance)
    unused = np.zeros(0, FLOAT32)
    if not x.size:
        return dy, np.zeros_like(scale), np.zeros_like(scale), unused, unused

    dy = widened(channels_last(dy, data_format))
    centered = widened(x) - along_channels(mean, x)
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    d_offset = sum_per_channel(dy)
    d_scale = sum_per_channel(dy * centered) * inverse_deviation
    if is_training:  # The statistics depend on x too.
        count = x.size // len(scale)
        dy = dy - along_channels(d_offset / count, dy)
        centered *= along_channels(d_scale * inverse_deviation / count, centered)
        dy -= centered
    dx = dy * along_channels(scale * inverse_deviation, dy)
    return in_format(dx.astype(x.dtype, copy=False), data_format), d_scale, d_offset, unused, unused


@kernel("FusedBatchNorm", outputs=_OUTPUTS, shaped_by="", T=_SINGLE, gpu=_SINGLE)
def fused_batch_norm(
    x: Tensor[T],
    scale: Tensor[T],
    offset: Tensor[T],
    mean: Tensor[T],
    variance: Tensor[T],
    /,
    *,
    data_format: Format2D = "NHWC",
    **attrs: Annotated[Any, _normalize],
) -> tuple[Tensor[T], Tensor[T], Tensor[T], Tensor[T], Tensor[T]]:
    return _normalize(x, scale, offset, mean, variance, data_format, **attrs)


@kernel("FusedBatchNormV2", outputs=_OUTPUTS, shaped_by="", T=_MIXED, U=_SINGLE, gpu=_MIXED)
def fused_batch_norm_v2(
    x: Tensor[T],
    scale: Tensor[U],
    offset: Tensor[U],
    mean: Tensor[U],
    variance: Tensor[U],
    /,
    *,
    data_format: Format2D = "NHWC",
    **attrs: Annotated[Any, _normalize],
) -> tuple[Tensor[T], Tensor[U], Tensor[U], Tensor[U], Tensor[U]]:
    return _normalize(x, scale, offset, mean, variance, data_format, **attrs)


@kernel(
    "FusedBatchNormV3",
    outputs=f"{_OUTPUTS} reserve_space_3",
    shaped_by="",
    T=_MIXED,
    U=_SINGLE,
    gpu=_MIXED,
)
def fused_batch_norm_v3(
    x: Tensor[T],
    scale: Tensor[U],
    offset: Tensor[U],
    mean: Tensor[U],
    variance: Tensor[U],
    /,
    *,
    data_format: AnyFormat = "NHWC",
    **attrs: Annotated[Any, _normalize],
) -> tuple[Tensor[T], Tensor[U], Tensor[U], Tensor[U], Tensor[U], Tensor[U]]:
    outputs = _normalize(x, scale, offset, mean, variance, data_format, **attrs)
    return *outputs, np.zeros((), FLOAT32)


@kernel(
    "FusedBatchNormGrad",
    outputs=f"{_GRADIENTS} reserve_space_3 reserve_space_4",
    shaped_by="",
    T=_SINGLE,
)
def fused_batch_norm_grad(
    y_backprop: Tensor[T],
    x: Tensor[T],
    scale: Tensor[T],
    reserve_space_1: Tensor[T],
    reserve_space_2: Tensor[T],
    /,
    *,
    data_format: Format2D = "NHWC",
    **attrs: Annotated[Any, _gradients],
) -> tuple[Tensor[T], Tensor[T], Tensor[T], Tensor[T], Tensor[T]]:
    return _gradients(y_backprop, x, scale, reserve_space_1, reserve_space_2, data_format, **attrs)


@kernel(
    "FusedBatchNormGradV2",
    outputs=f"{_GRADIENTS} reserve_space_3 reserve_space_4",
    shaped_by="",
    T=_MIXED,
    U=_SINGLE,
)
def fused_batch_norm_grad_v2(
    y_backprop: Tensor[T],
    x: Tensor[T],
    scale: Tensor[np.float32],
    reserve_space_1: Tensor[U],
    reserve_space_2: Tensor[U],
    /,
    *,
    data_format: Format2D = "NHWC",
    **attrs: Annotated[Any, _gradients],
) -> tuple[Tensor[T], Tensor[U], Tensor[U], Tensor[U], Tensor[U]]:
    return _gradients(y_backprop, x, scale, reserve_space_1, reserve_space_2, data_format, **attrs)


@kernel(
    "FusedBatchNormGradV3",
    outputs=f"{_GRADIENTS} reserve_space_4 reserve_space_5",
    shaped_by="",
    T=_MIXED,
    U=_SINGLE,
)
def fused_batch_norm_grad_v3(
    y_backprop: Tensor[T],
    x: Tensor[T],
    scale: Tensor[np.float32],
    reserve_space_1: Tensor[U],
    reserve_space_2: Tensor[U],
    reserve_space_3: Tensor[U],
    /,
    *,
    data_format: AnyFormat = "NHWC",
    **attrs: Annotated[Any, _gradients],
) -> tuple[Tensor[T], Tensor[U], Tensor[U], Tensor[U], Tensor[U]]:
    return _gradients(y_backprop, x, scale, reserve_space_1, reserve_space_2, data_format, **attrs)


@kernel("BatchNormWithGlobalNormalization", outputs="result", shaped_by="", T=FLOATS)
def batch_norm_with_global_normalization(
    t: Tensor[T],
    m: Tensor[T],
    v: Tensor[T],
    beta: Tensor[T],
    gamma: Tensor[T],
    /,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor[T]:
    x = _checked_images(t, "NHWC", m=m, v=v, beta=beta, gamma=gamma)
    scale = (gamma if scale_after_normalization else 1) / np.sqrt(widened(v) + variance_epsilon)
    return ((x - m) * scale + beta).astype(t.dtype, copy=False)


def _moving_average(old: Any, new: Any, factor: float) -> Any:
    return new if factor == 1 else (1 - factor) * old + factor * new


def _checked_images(x: Any, data_format: str, **per_channel: Any) -> Any:
    """Check the images and their per-channel inputs. Return `x` with its channels last."""
    if x.ndim not in (4, 5):
        raise invalid(f"Input 'x' must have rank 4 or 5, not the shape {list(x.shape)}.")
    x = channels_last(x, data_format)
    for name, vector in per_channel.items():
        check_per_channel(name, vector, x.shape[-1])
    return x
