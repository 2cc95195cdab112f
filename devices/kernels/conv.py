"""Convolutions and their gradients: the ops and their checks. `correlation` does the sums."""

import math
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from devices.dtypes import FLOATS, INDICES, INT32
from devices.errors import Code, Error, invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.channels import Format2D, Format3D, channel_axis, channels_last, in_format
from devices.kernels.correlation import correlate, filter_gradient, input_gradient
from devices.kernels.numerics import working_dtype
from devices.kernels.operands import check_rank
from devices.kernels.type_attrs import Tshape
from devices.kernels.windows import (
    AnyPadding,
    Padding,
    Sliding,
    Windows,
    check_gradient,
    given_shape,
)
from devices.shapes import checked_shape


def _planar(
    *,
    strides: tuple[int, ...],
    padding: AnyPadding,
    explicit_paddings: tuple[int, ...] = (),
    data_format: Format2D = "NHWC",
    dilations: tuple[int, ...] = (1, 1, 1, 1),
) -> Sliding:
    return Sliding(data_format, strides, padding, explicit_paddings, dilations)


def conv_2d_sliding(*, use_cudnn_on_gpu: bool = True, **attrs: Annotated[Any, _planar]) -> Sliding:
    return _planar(**attrs)


def _conv_3d(
    *,
    strides: tuple[int, ...],
    padding: Padding,
    data_format: Format3D = "NDHWC",
    dilations: tuple[int, ...] = (1, 1, 1, 1, 1),
) -> Sliding:
    return Sliding(data_format, strides, padding, dilations=dilations)


Planar = Annotated[Any, _planar]
Conv2D = Annotated[Any, conv_2d_sliding]
Conv3D = Annotated[Any, _conv_3d]


@kernel("Conv2D", Trait.CONTRACTION, shaped_by="", T=FLOATS | {INT32}, gpu=FLOATS)
def conv_2d(input: Tensor[T], filter: Tensor[T], /, **attrs: Conv2D) -> Tensor[T]:
    return _convolve(input, filter, conv_2d_sliding(**attrs))


@kernel("Conv2DBackpropInput", Trait.CONTRACTION, shaped_by="input_sizes", T=FLOATS | {INT32})
def conv_2d_backprop_input(
    input_sizes: Tensor[np.int32], filter: Tensor[T], out_backprop: Tensor[T], /, **attrs: Conv2D
) -> Tensor[T]:
    sliding = conv_2d_sliding(**attrs)
    if input_sizes.shape == (2,):  # Only the height and width.
        check_rank(filter, 4, "filter")
        check_rank(out_backprop, 4, "out_backprop")
        sizes = dict(zip("NHWC", (len(out_backprop), *input_sizes, filter.shape[2]), strict=True))
        input_sizes = np.array([sizes[letter] for letter in sliding.data_format])
    return _backprop_input(input_sizes, filter, out_backprop, sliding)


@kernel("Conv2DBackpropFilter", shaped_by="filter_sizes", T=FLOATS)
def conv_2d_backprop_filter(
    input: Tensor[T], filter_sizes: Tensor[np.int32], out_backprop: Tensor[T], /, **attrs: Conv2D
) -> Tensor[T]:
    return _backprop_filter(input, filter_sizes, out_backprop, conv_2d_sliding(**attrs))


@kernel("DepthwiseConv2dNative", Trait.CONTRACTION, shaped_by="", T=FLOATS, gpu=FLOATS)
def depthwise_conv_2d(input: Tensor[T], filter: Tensor[T], /, **attrs: Planar) -> Tensor[T]:
    return _convolve(input, filter, _planar(**attrs), depthwise=True)


@kernel("DepthwiseConv2dNativeBackpropInput", shaped_by="input_sizes", T=FLOATS)
def depthwise_conv_2d_backprop_input(
    input_sizes: Tensor[np.int32], filter: Tensor[T], out_backprop: Tensor[T], /, **attrs: Planar
) -> Tensor[T]:
    return _backprop_input(input_sizes, filter, out_backprop, _planar(**attrs), depthwise=True)


@kernel("DepthwiseConv2dNativeBackpropFilter", shaped_by="filter_sizes", T=FLOATS)
def depthwise_conv_2d_backprop_filter(
    input: Tensor[T], filter_sizes: Tensor[np.int32], out_backprop: Tensor[T], /, **attrs: Planar
) -> Tensor[T]:
    return _backprop_filter(input, filter_sizes, out_backprop, _planar(**attrs), depthwise=True)


@kernel("Conv3D", Trait.CONTRACTION, shaped_by="", T=FLOATS)
def conv_3d(input: Tensor[T], filter: Tensor[T], /, **attrs: Conv3D) -> Tensor[T]:
    return _convolve(input, filter, _conv_3d(**attrs))


@kernel("Conv3DBackpropInputV2", shaped_by="input_sizes", T=FLOATS, Tshape=INDICES)
def conv_3d_backprop_input(
    input_sizes: Tensor[Tshape], filter: Tensor[T], out_backprop: Tensor[T], /, **attrs: Conv3D
) -> Tensor[T]:
    return _backprop_input(input_sizes, filter, out_backprop, _conv_3d(**attrs))


@kernel("Conv3DBackpropFilterV2", shaped_by="filter_sizes", T=FLOATS)
def conv_3d_backprop_filter(
    input: Tensor[T], filter_sizes: Tensor[np.int32], out_backprop: Tensor[T], /, **attrs: Conv3D
) -> Tensor[T]:
    return _backprop_filter(input, filter_sizes, out_backprop, _conv_3d(**attrs))


@kernel("Conv", shaped_by="", T=FLOATS | {INT32})
def conv(
    input: Tensor[T],
    filter: Tensor[T],
    /,
    *,
    strides: tuple[int, ...],
    padding: AnyPadding,
    explicit_paddings: tuple[int, ...] = (),
    data_format: Literal["CHANNELS_FIRST", "CHANNELS_LAST"] = "CHANNELS_LAST",
    dilations: tuple[int, ...] = (),
    batch_dims: int = 1,
    groups: int = 1,
) -> Tensor[T]:
    if batch_dims < 0 or (rank := input.ndim - batch_dims - 1) not in (2, 3):
        raise invalid(
            f"After {batch_dims} batch axes, the input must have its channels and 2 or 3 more, "
            f"but its shape is {list(input.shape)}."
        )
    space, batch = "DHW"[-rank:], input.shape[:batch_dims]
    layout = f"N{space}C" if data_format == "CHANNELS_LAST" else f"NC{space}"
    sliding = Sliding(layout, strides, padding, explicit_paddings, dilations or None)
    output = _convolve(input.reshape(math.prod(batch), *input.shape[batch_dims:]), filter, sliding)
    return output.reshape(batch + output.shape[1:])


def _convolve(input: Any, filter: Any, sliding: Sliding, *, depthwise: bool = False) -> Any:
    plan = conv_plan(input.shape, filter.shape, sliding, depthwise)
    shape = checked_shape(plan.output_shape, input.dtype)
    if input.size and filter.size and all(shape):
        out = np.empty_like(input, order="C", shape=shape)
        x = channels_last(input, sliding.data_format)
        correlate(x, filter.reshape(plan.filter_shape), plan.windows, out)
    else:
        out = np.zeros_like(input, shape=shape)
    return in_format(out, sliding.data_format)


def _backprop_input(
    sizes: Any, filter: Any, dy: Any, sliding: Sliding, *, depthwise: bool = False
) -> Any:
    shape = given_shape("input_sizes", sizes, len(sliding.data_format), dy.dtype)
    plan = conv_plan(shape, filter.shape, sliding, depthwise)
    dy = _checked_gradient(dy, plan, sliding)
    dx = np.zeros_like(dy, order="C", shape=plan.input_shape)
    if dx.size and dy.size:
        input_gradient(dy, filter.reshape(plan.filter_shape), plan.windows, dx)
    return in_format(dx, sliding.data_format)


def _backprop_filter(
    input: Any, sizes: Any, dy: Any, sliding: Sliding, *, depthwise: bool = False
) -> Any:
    dtype = working_dtype(dy.dtype)
    shape = given_shape("filter_sizes", sizes, len(sliding.data_format), dtype)
    plan = conv_plan(input.shape, shape, sliding, depthwise)
    dy = _checked_gradient(dy, plan, sliding)
    d_filter = np.zeros_like(dy, dtype, order="C", shape=shape)
    if input.size and dy.size:
        x = channels_last(input, sliding.data_format)
        filter_gradient(x, dy, plan.windows, d_filter.reshape(plan.filter_shape))
    return d_filter.astype(dy.dtype, copy=False)


class _ConvPlan(NamedTuple):
    """A convolution's shapes as `correlation` takes them, and its spatial windows."""

    input_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    windows: Windows


@lru_cache(maxsize=1024)
def conv_plan(
    input_shape: tuple[int, ...], filter_shape: tuple[int, ...], sliding: Sliding, depthwise: bool
) -> _ConvPlan:
    if len(filter_shape) != (rank := len(sliding.data_format)):
        raise invalid(f"The filter must have rank {rank}, not the shape {list(filter_shape)}.")
    *taps, depth, outputs = filter_shape
    place = channel_axis(sliding.data_format) % rank
    window = [1, *taps]
    window.insert(place, 1)
    axes = list(sliding.over(input_shape, tuple(window)))
    channels, batch = axes.pop(place), axes.pop(0)
    if max(batch.stride, batch.dilation, channels.stride, channels.dilation) > 1:
        raise Error(
            Code.UNIMPLEMENTED,
            "A convolution can't stride or dilate over the batch or the channels.",
        )

    if depthwise:
        if depth != channels.size:
            raise invalid(f"The input has {channels.size} channels, but the filter has {depth}.")
        depth, groups = 1, depth
    else:
        if not depth or channels.size % depth:
            raise invalid(
                f"The input's {channels.size} channels are no multiple of the filter's {depth}."
            )
        groups = channels.size // depth or 1
        if outputs % groups:
            raise invalid(f"The filter's {outputs} outputs do not divide into {groups} groups.")
        outputs //= groups
    return _ConvPlan(
        input_shape=(batch.size, *(axis.size for axis in axes), channels.size),
        filter_shape=(*taps, depth, groups, outputs),
        output_shape=(batch.size, *(axis.outputs for axis in axes), groups * outputs),
        windows=tuple(axes),
    )


def _checked_gradient(dy: Any, plan: _ConvPlan, sliding: Sliding) -> Any:
    """Check the shape of `dy`, and return it with its channels last."""
    *shape, channels = plan.output_shape
    shape.insert(channel_axis(sliding.data_format) % len(plan.output_shape), channels)
    check_gradient("out_backprop", dy, tuple(shape))
    return channels_last(dy, sliding.data_format)
