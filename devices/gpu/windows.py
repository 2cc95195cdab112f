"""Convolution and pooling on a GPU, tap by tap, with only slices, products and sums."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from devices.kernels.channels import channels_last, in_format
from devices.kernels.conv import conv_2d_sliding, conv_plan
from devices.kernels.numerics import widened, working_dtype
from devices.kernels.pooling import lowest, max_pool_2d, moving_axes, pool_plan
from devices.kernels.windows import Axis, Sliding, Windows, lines_along, resized
from devices.shapes import checked_shape


def conv_2d(input: Any, filter: Any, **attrs: Any) -> Any:
    return _convolve(input, filter, conv_2d_sliding(**attrs), depthwise=False)


def depthwise_conv_2d(input: Any, filter: Any, **attrs: Any) -> Any:
    return _convolve(input, filter, conv_2d_sliding(**attrs), depthwise=True)


def max_pool(input: Any, **attrs: Any) -> Any:
    windows, _ = pool_plan(input.shape, *max_pool_2d(**attrs))
    floor = lowest(input.dtype)
    x = np.fmax(widened(input), floor)  # As in TensorFlow, NaNs are passed over.
    return _pooled(x, windows, np.maximum, "max", floor).astype(input.dtype, copy=False)


def avg_pool(input: Any, **attrs: Any) -> Any:
    windows, _ = pool_plan(input.shape, *max_pool_2d(**attrs))
    x = widened(input)
    ones = np.ones_like(x, shape=tuple(1 if axis.is_identity else axis.size for axis in windows))
    sums, counts = (_pooled(terms, windows, np.add, "sum", 0) for terms in (x, ones))
    return (sums / counts).astype(input.dtype, copy=False)


def _convolve(input: Any, filter: Any, sliding: Sliding, *, depthwise: bool) -> Any:
    plan = conv_plan(input.shape, filter.shape, sliding, depthwise)
    dtype = working_dtype(input.dtype)
    out = np.zeros_like(input, dtype, order="C", shape=checked_shape(plan.output_shape, dtype))
    x = widened(channels_last(input, sliding.data_format))
    weights = widened(filter).reshape(plan.filter_shape)
    for lines in itertools.product(*map(_taps, plan.windows)):
        taps, outputs, inputs = zip(*lines, strict=True)
        total = out[:, *outputs]
        total += _mixed(x[:, *inputs], weights[taps]).reshape(total.shape)
    return in_format(out.astype(input.dtype, copy=False), sliding.data_format)


def _taps(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    """Each tap that meets the input, with the outputs that it adds to and the inputs it reads."""
    for tap in range(axis.taps):
        if line := axis.line_of(tap):
            yield tap, line.outputs, line.inputs


def _mixed(pixels: Any, weights: Any) -> Any:
    """Each pixel's channels times one tap's weights, of shape (inputs, groups, outputs)."""
    inputs, groups, _ = weights.shape
    if groups == 1:
        return pixels.reshape(-1, inputs) @ weights[:, 0]
    if inputs == 1:
        return pixels[..., None] * weights[0]
    by_group = pixels.reshape(-1, groups, inputs).transpose(1, 0, 2)
    return (by_group @ weights.transpose(1, 0, 2)).transpose(1, 0, 2)


def _pooled(x: Any, windows: Windows, combine: np.ufunc, method: str, initial: float) -> Any:
    """`method` reduces as `combine` would, were there a `reduce` on all of CuPy's ufuncs."""
    for dim, axis in moving_axes(windows):
        out = np.full_like(x, initial, order="C", shape=resized(x, dim, axis.outputs))
        for outputs, inputs, is_one_window in lines_along(dim, axis) if out.size else ():
            part, target = x[inputs], out[outputs]
            if is_one_window:
                part = getattr(part, method)(axis=dim, keepdims=True)
            combine(target, part, out=target)
        x = out
    return x
