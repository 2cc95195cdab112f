"""Ops that look at each tap of a window: patches, dilation, and where a pool's maxima lie."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import numpy as np

from devices.dtypes import BOOL, INDICES, INT64, NUMBERS, REALS, DType
from devices.errors import Code, Error
from devices.kernels import T, Tensor, kernel
from devices.kernels.channels import sum_per_channel
from devices.kernels.operands import (
    ALL,
    Ints,
    check_indices,
    check_rank,
    check_shape,
    filled,
    zeros,
)
from devices.kernels.pooling import lowest
from devices.kernels.segments import combine_rows
from devices.kernels.windows import Axis, Line, Padding, Sliding, Windows

Targmax = TypeVar("Targmax")


@kernel("ExtractImagePatches", outputs="patches", shaped_by="", T=NUMBERS | {BOOL})
def extract_image_patches(
    images: Tensor[T],
    /,
    *,
    ksizes: tuple[int, ...],
    strides: tuple[int, ...],
    rates: tuple[int, ...],
    padding: Padding,
) -> Tensor[T]:
    return _patches(images, *_plan(images, ksizes, Sliding("NHWC", strides, padding, (), rates)))


@kernel("ExtractVolumePatches", outputs="patches", shaped_by="", T=REALS)
def extract_volume_patches(
    input: Tensor[T], /, *, ksizes: tuple[int, ...], strides: tuple[int, ...], padding: Padding
) -> Tensor[T]:
    windows, shape = _plan(input, ksizes, Sliding("NDHWC", strides, padding))
    if padding == "SAME":  # Only here does TensorFlow centre windows that need no padding.
        windows = tuple(a._replace(before=int((a.extent - a.size) / 2)) for a in windows)
    return _patches(input, windows, shape)


def _plan_dilation(
    input: Any, filter: Any, *, strides: tuple[int, ...], rates: tuple[int, ...], padding: Padding
) -> tuple[Windows, Ints]:
    check_rank(filter, 3, "filter")
    sliding = Sliding("NHWC", strides, padding, dilations=rates)
    windows, shape = _plan(input, (1, *filter.shape[:2], 1), sliding)
    check_shape(filter, (*filter.shape[:2], shape[-1]), "filter")
    return windows, shape


Dilation = Annotated[Any, _plan_dilation]


@kernel("Dilation2D", shaped_by="", T=REALS)
def dilation_2d(input: Tensor[T], filter: Tensor[T], /, **attrs: Dilation) -> Tensor[T]:
    windows, shape = _plan_dilation(input, filter, **attrs)
    output = filled(shape, input.dtype.type(lowest(input.dtype)))
    for tap, outputs, inputs in _taps(windows, output):
        np.fmax(output[outputs], input[inputs] + filter[tap], out=output[outputs])
    return output


@kernel("Dilation2DBackpropInput", outputs="in_backprop", shaped_by="", T=REALS)
def dilation_2d_backprop_input(
    input: Tensor[T], filter: Tensor[T], out_backprop: Tensor[T], /, **attrs: Dilation
) -> Tensor[T]:
    dx = np.zeros_like(input)
    for _, inputs, dy in _gradients_by_tap(input, filter, out_backprop, **attrs):
        dx[inputs] += dy
    return dx


@kernel("Dilation2DBackpropFilter", outputs="filter_backprop", shaped_by="", T=REALS)
def dilation_2d_backprop_filter(
    input: Tensor[T], filter: Tensor[T], out_backprop: Tensor[T], /, **attrs: Dilation
) -> Tensor[T]:
    df = np.zeros_like(filter)
    for tap, _, dy in _gradients_by_tap(input, filter, out_backprop, **attrs):
        df[tap] = sum_per_channel(dy)
    return df


def _gradients_by_tap(
    x: Any, filter: Any, dy: Any, **attrs: Any
) -> Iterator[tuple[Ints, Any, Any]]:
    """Each tap, the index of its inputs, and the gradient of the windows that it wins first."""
    windows, shape = _plan_dilation(x, filter, **attrs)
    check_shape(dy, shape, "out_backprop")
    maxima, undecided = dilation_2d(x, filter, **attrs), np.ones(shape, BOOL)
    for tap, outputs, inputs in _taps(windows, dy):
        wins = undecided[outputs] & (x[inputs] + filter[tap] == maxima[outputs])
        undecided[outputs] ^= wins
        yield tap, inputs, np.where(wins, dy[outputs], dy.dtype.type(0))


@kernel("MaxPoolWithArgmax", outputs="output argmax", shaped_by="", T=REALS, Targmax=INDICES)
def max_pool_with_argmax(
    input: Tensor[T],
    /,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    Targmax: DType = INT64,
    padding: Padding,
    include_batch_in_index: bool = False,
) -> tuple[Tensor[T], Tensor[Targmax]]:
    windows, shape = _plan(input, ksize, Sliding("NHWC", strides, padding))
    maxima = filled(shape, input.dtype.type(lowest(input.dtype)))
    argmax = filled(shape, Targmax.type(-1))
    counted = input.shape if include_batch_in_index else (1, *input.shape[1:])
    places = np.arange(math.prod(counted) if input.size else 0, dtype=Targmax)
    for _, outputs, inputs in _taps(windows, maxima):
        wins = (input[inputs] > maxima[outputs]) | (argmax[outputs] < 0)
        np.copyto(maxima[outputs], input[inputs], where=wins)
        np.copyto(argmax[outputs], places.reshape(counted)[inputs], where=wins)
    return maxima, argmax


@kernel("MaxPoolGradWithArgmax", shaped_by="", T=REALS, Targmax=INDICES)
def max_pool_grad_with_argmax(
    input: Tensor[T],
    grad: Tensor[T],
    argmax: Tensor[Targmax],
    /,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    include_batch_in_index: bool = False,
) -> Tensor[T]:
    _, shape = _plan(input, ksize, Sliding("NHWC", strides, padding))
    check_shape(grad, shape, "grad")
    check_shape(argmax, shape, "argmax")
    per_image = math.prod(input.shape[1:])
    check_indices(argmax, input.size if include_batch_in_index else per_image, "argmax")
    if not include_batch_in_index:
        argmax = argmax + np.arange(len(input)).reshape(-1, 1, 1, 1) * per_image
    return combine_rows(np.add, grad, argmax, input.size).reshape(input.shape)


def _patches(x: Any, windows: Windows, shape: Ints) -> Any:
    (*grid, channels), sizes = shape, [axis.taps for axis in windows]
    patches = zeros((*grid, *sizes, channels), x.dtype)
    for tap, outputs, inputs in _taps(windows, patches):
        patches[*outputs, *tap] = x[inputs]
    return patches.reshape(*grid, math.prod(sizes) * channels)


def _plan(x: Any, sizes: Ints, sliding: Sliding) -> tuple[Windows, Ints]:
    """The windows along the axes between the batch and the channels, and the output's shape."""
    batch, *windows, channels = axes = sliding.over(x.shape, sizes)
    if not (batch.is_identity and channels.is_identity):
        raise Error(Code.UNIMPLEMENTED, "These windows can't span the batch or the channels.")
    return tuple(windows), tuple(axis.outputs for axis in axes)


def _taps(windows: Windows, output: Any) -> Iterator[tuple[Ints, Any, Any]]:
    """Each tap in order, with an index of the outputs for which it meets inputs, and of those."""
    if output.size:
        for choice in itertools.product(*map(_lines, windows)):
            tap, lines = zip(*choice, strict=True)
            outputs, inputs, _ = zip(*lines, strict=True)
            yield tap, (ALL, *outputs), (ALL, *inputs)


def _lines(axis: Axis) -> list[tuple[int, Line]]:
    # Most taps of a huge window meet only padding, and are not worth asking.
    first = (axis.before - (axis.outputs - 1) * axis.stride) // axis.dilation
    last = (axis.before + axis.size) // axis.dilation
    taps = range(max(first, 0), min(last + 1, axis.taps))
    return [(tap, line) for tap in taps if (line := axis.line_of(tap))]
