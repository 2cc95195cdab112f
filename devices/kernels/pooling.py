"""Max and average pooling, and the latter's gradient. Windows are reduced one axis at a time."""

from functools import cache, lru_cache
from typing import Annotated, Any

import numpy as np

from devices.dtypes import FLOATS, INTEGERS, REALS, DType
from devices.errors import Code, Error, invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.channels import Format2D, Format3D, channel_axis
from devices.kernels.numerics import widened
from devices.kernels.operands import Ints, per_axis
from devices.kernels.windows import (
    AnyPadding,
    Axis,
    Padding,
    Sliding,
    Windows,
    check_gradient,
    given_shape,
    lines_along,
    reduce_windows,
    resized,
)


def pool_2d(
    *, ksize: Ints, strides: Ints, padding: Padding, data_format: Format2D = "NHWC"
) -> tuple[Ints, Sliding]:
    return ksize, Sliding(data_format, strides, padding)


def max_pool_2d(
    *,
    ksize: Ints,
    strides: Ints,
    padding: AnyPadding,
    explicit_paddings: Ints = (),
    data_format: Format2D = "NHWC",
) -> tuple[Ints, Sliding]:
    return ksize, Sliding(data_format, strides, padding, explicit_paddings)


def pool_v2(
    ksize: Any, strides: Any, *, padding: Padding, data_format: Format2D = "NHWC"
) -> tuple[tuple[int, ...], Sliding]:
    sliding = Sliding(data_format, per_axis(strides, "strides"), padding)
    return per_axis(ksize, "ksize"), sliding


def pool_3d(
    *, ksize: Ints, strides: Ints, padding: Padding, data_format: Format3D = "NDHWC"
) -> tuple[Ints, Sliding]:
    return ksize, Sliding(data_format, strides, padding)


Pool2D = Annotated[Any, pool_2d]
MaxPool = Annotated[Any, max_pool_2d]
Pool3D = Annotated[Any, pool_3d]


@kernel("MaxPool", shaped_by="", T=REALS, gpu=FLOATS)
def max_pool(input: Tensor[T], /, **attrs: MaxPool) -> Tensor[T]:
    return _max_pool(input, *max_pool_2d(**attrs), lowest(input.dtype))


@kernel("MaxPoolV2", shaped_by="ksize strides", T=REALS)
def max_pool_v2(
    input: Tensor[T],
    ksize: Tensor[np.int32],
    strides: Tensor[np.int32],
    /,
    **attrs: Annotated[Any, pool_v2],
) -> Tensor[T]:
    return _max_pool(input, *pool_v2(ksize, strides, **attrs), lowest(input.dtype))


@kernel("MaxPool3D", shaped_by="", T=FLOATS)
def max_pool_3d(input: Tensor[T], /, **attrs: Pool3D) -> Tensor[T]:
    return _max_pool(input, *pool_3d(**attrs), -np.inf)


@kernel("AvgPool", shaped_by="", T=FLOATS, gpu=FLOATS)
def avg_pool(value: Tensor[T], /, **attrs: Pool2D) -> Tensor[T]:
    return _avg_pool(value, *pool_2d(**attrs))


@kernel("AvgPool3D", shaped_by="", T=FLOATS)
def avg_pool_3d(input: Tensor[T], /, **attrs: Pool3D) -> Tensor[T]:
    return _avg_pool(input, *pool_3d(**attrs))


@kernel("AvgPoolGrad", shaped_by="orig_input_shape", T=FLOATS)
def avg_pool_grad(
    orig_input_shape: Tensor[np.int32], grad: Tensor[T], /, **attrs: Pool2D
) -> Tensor[T]:
    return _avg_pool_grad(orig_input_shape, grad, *pool_2d(**attrs))


@kernel("AvgPool3DGrad", shaped_by="orig_input_shape", T=FLOATS)
def avg_pool_3d_grad(
    orig_input_shape: Tensor[np.int32], grad: Tensor[T], /, **attrs: Pool3D
) -> Tensor[T]:
    return _avg_pool_grad(orig_input_shape, grad, *pool_3d(**attrs))


def _max_pool(input: Any, ksize: tuple[int, ...], sliding: Sliding, floor: Any) -> Any:
    """Pool by maxima. As in TensorFlow, NaNs are passed over, and none is less than `floor`."""
    windows, shape = pool_plan(input.shape, ksize, sliding)
    if not all(shape):
        return np.zeros_like(input, shape=shape)
    x = widened(input)
    for dim, axis in moving_axes(windows) or [(0, windows[0])]:  # One at least, for `floor`.
        x = reduce_windows(np.fmax, x, dim, axis, floor)
    return x.astype(input.dtype, copy=False)


def _avg_pool(input: Any, ksize: tuple[int, ...], sliding: Sliding) -> Any:
    windows, shape = pool_plan(input.shape, ksize, sliding)
    if not all(shape):
        return np.zeros_like(input, shape=shape)
    x = widened(input)
    for dim, axis in moving_axes(windows):
        x = reduce_windows(np.add, x, dim, axis, 0)
    return (x / _window_sizes(windows, x.dtype)).astype(input.dtype, copy=False)


def _avg_pool_grad(sizes: Any, grad: Any, ksize: tuple[int, ...], sliding: Sliding) -> Any:
    input_shape = given_shape("orig_input_shape", sizes, len(sliding.data_format), grad.dtype)
    windows, shape = pool_plan(input_shape, ksize, sliding)
    check_gradient("grad", grad, shape)
    if not grad.size:
        return np.zeros_like(grad, shape=input_shape)
    dx = widened(grad)
    dx = dx / _window_sizes(windows, dx.dtype)
    for dim, axis in reversed(moving_axes(windows)):
        dy, dx = dx, np.zeros_like(dx, shape=resized(dx, dim, axis.size))
        for outputs, inputs, _ in lines_along(dim, axis):
            dx[inputs] += dy[outputs]
    return dx.astype(grad.dtype, copy=False)


def _window_sizes(windows: Windows, dtype: DType) -> Any:
    """How many inputs each window holds, padding aside. It broadcasts against the output."""
    sizes = np.ones((), dtype)
    for axis in windows:
        if not axis.is_unpadded:
            starts = np.arange(axis.outputs) * axis.stride - axis.before
            counts = np.minimum(starts + axis.taps, axis.size) - np.maximum(starts, 0)
            sizes = sizes[..., None] * counts.astype(dtype)
        else:
            sizes = sizes[..., None] * axis.taps
    return sizes


@lru_cache(maxsize=1024)
def pool_plan(
    shape: tuple[int, ...], ksize: tuple[int, ...], sliding: Sliding
) -> tuple[Windows, tuple[int, ...]]:
    """The windows along every axis, and the output's shape."""
    windows = sliding.over(shape, ksize)
    channels = windows[channel_axis(sliding.data_format)]
    if (
        not windows[0].is_identity
        or channels.taps != channels.stride
        or channels.size % channels.taps
    ):
        raise Error(
            Code.UNIMPLEMENTED,
            f"Cannot pool with the window {list(ksize)} and the strides {list(sliding.strides)}: "
            "windows can't span the batch, and may span the channels only by tiling them.",
        )
    if any(pad >= ksize[i // 2] for i, pad in enumerate(sliding.explicit_paddings)):
        raise invalid(
            f"Each of the paddings {list(sliding.explicit_paddings)} must be less than the "
            f"window, {list(ksize)}."
        )
    return windows, tuple(axis.outputs for axis in windows)


def moving_axes(windows: Windows) -> list[tuple[int, Axis]]:
    return [(dim, axis) for dim, axis in enumerate(windows) if not axis.is_identity]


@cache
def lowest(dtype: DType) -> Any:
    if dtype in INTEGERS:
        return np.iinfo(dtype).min
    return float(np.nextafter(dtype.type(-np.inf), dtype.type(0)))
