"""Convolutions and pools."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import DType
from devices.kernels.operands import per_axis
from devices.kernels.pooling import lowest, pool_plan
from devices.kernels.windows import Axis, Sliding, at_least_zero
from scheduler.compiler.native.builder import StepBuilder, known
from scheduler.compiler.native.rules import quantized, winograd
from scheduler.compiler.native.rules.joining import padded
from scheduler.compiler.native.rules.products import multiply
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.rules.tiling import over_windows
from scheduler.compiler.native.steps import DEPTHWISE, PRODUCT
from scheduler.compiler.native.symbols import all_equal, equal, settled, typical
from scheduler.compiler.native.views import Sizes, View
from scheduler.graph.nodes import Node

_FEW_CHANNELS = 8
_WIDEST_MARGIN = 64
_FEW_OVERLAPS = 16
_FEW_PIXELS = 256  # Smaller images go through the weights together.


def _sliding(node: Node) -> Sliding:
    attrs = node.attrs
    pads, dilations = attrs.get("explicit_paddings", ()), attrs.get("dilations")
    return Sliding(attrs["data_format"], attrs["strides"], attrs["padding"], pads, dilations)


def _channel_axis(node: Node) -> int:
    return -1 if node.attrs["data_format"][-1] == "C" else 1


def _spatial_windows(node: Node, shape: Sizes, taps: Sizes) -> list[Axis]:
    window = [1, *map(settled, taps)]
    window.insert(place := _channel_axis(node) % len(shape), 1)
    axes = list(_sliding(node).over(shape, tuple(window)))
    for axis in axes.pop(place), axes.pop(0):
        require(axis.stride == axis.dilation == 1)
    return axes


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def convolution(builder: StepBuilder, node: Node, x: View, filter: View) -> View:
    require(x.rank == filter.rank)
    filter = filter.broadcast([*map(settled, filter.shape)])
    *taps, depth, outputs = filter.shape
    windows = _spatial_windows(node, x.shape, tuple(taps))
    x = x.move_axis(_channel_axis(node), -1)
    x = x.broadcast((*x.shape[:-1], channels := settled(x.shape[-1])))
    require(0 not in x.shape[1:] and not filter.is_empty, "It has an empty tensor.")
    require(all(axis.outputs for axis in windows), "It has an empty tensor.")
    is_depthwise = node.schema.name == "DepthwiseConv2dNative"
    if is_depthwise:
        require(depth == channels)
    else:
        require(not channels % depth and not outputs % (channels // depth))
    pixels = (x.shape[0], *(axis.outputs for axis in windows))
    builder.multiplications += math.prod(pixels) * filter.size
    if x.is_empty:
        y = builder.scratch((*pixels, outputs * (depth if is_depthwise else 1)), x.dtype)
    elif is_depthwise or depth == 1 < channels:
        y = _depthwise(builder, x, filter, windows)
    else:
        y = _correlate(builder, x, filter, windows)
    return y.move_axis(-1, _channel_axis(node))


def _depthwise(builder: StepBuilder, x: View, filter: View, windows: Sequence[Axis]) -> View:
    columns = math.prod(filter.shape[-2:])
    x, windows = _without_padding(builder, x, windows)
    repeated = x.restrided((*x.shape, columns // x.shape[-1]), (*x.strides, 0))
    x = builder.reshape(repeated, (*x.shape[:-1], columns))
    weights = builder.reshape(filter, (filter.size // columns, columns))
    y = over_windows(builder, DEPTHWISE, x, windows, weights.broadcast(x.shape[:1] + weights.shape))
    return _as_images(builder, y, x, windows)


def _correlate(builder: StepBuilder, x: View, filter: View, windows: Sequence[Axis]) -> View:
    depth, outputs = filter.shape[-2:]
    count, groups = x.shape[0], x.shape[-1] // depth
    weights = builder.reshape(filter, (filter.size // outputs, outputs))
    if groups == 1 and all(axis.is_identity for axis in windows):
        return multiply(builder, x, weights)
    x, windows = _without_padding(builder, x, windows)
    if groups == 1 and quantized.is_quantized(builder, filter):
        return _as_images(builder, quantized.convolution(builder, x, filter, windows), x, windows)
    # Winograd's way leaves a batch with a NaN to NumPy, which would undo int8 for every image.
    if groups == 1 and not builder.is_int8 and (side := winograd.side_for(filter, windows)):
        return winograd.convolution(builder, x, filter, windows, side)
    if groups > 1:
        grouped = builder.reshape(x, (*x.shape[:-1], groups, depth)).move_axis(-2, 1)
        weights = builder.reshape(weights, (weights.shape[0], groups, outputs // groups))
        weights = weights.move_axis(1, 0)
        weights = weights.broadcast((count, *weights.shape))
        y = over_windows(builder, PRODUCT, grouped, windows, weights).move_axis(1, -2)
        return _as_images(builder, y, x, windows)
    source, axes = _with_longer_taps(builder, x, windows)
    if typical(math.prod(axis.outputs for axis in windows)) < _FEW_PIXELS:
        axes = [Axis(count, count), *axes]
    else:
        weights = weights.broadcast((count, *weights.shape))
    return _as_images(builder, over_windows(builder, PRODUCT, source, axes, weights), x, windows)


def _as_images(builder: StepBuilder, y: View, x: View, windows: Sequence[Axis]) -> View:
    pixels = (x.shape[0], *(axis.outputs for axis in windows))
    return builder.reshape(y, (*pixels, y.size // math.prod(pixels)))


def _without_padding(
    builder: StepBuilder, x: View, windows: Sequence[Axis]
) -> tuple[View, list[Axis]]:
    """Let the table of taps do the work of a Pad that came before."""
    source, widths = builder.unpadded.get(x, (x, [(0, 0)] * x.rank))
    if {*widths[0], *widths[-1]} != {0}:
        return x, list(windows)
    return source, [
        axis._replace(size=size, before=axis.before + before)
        for axis, size, (before, _) in zip(windows, source.shape[1:], widths[1:], strict=False)
    ]


def _with_longer_taps(
    builder: StepBuilder, x: View, windows: Sequence[Axis]
) -> tuple[View, list[Axis]]:
    """Make one tap of each row of a window, if a tap of so few channels is hardly worth finding."""
    *others, last = windows
    channels, after = x.shape[-1], at_least_zero(last.extent - last.before - last.size)
    if (
        channels > _FEW_CHANNELS
        or last.dilation > 1
        or not 0 <= last.before <= _WIDEST_MARGIN >= after
    ):
        return x, list(windows)
    widths = [(0, 0)] * (x.rank - 2) + [(last.before, after), (0, 0)]
    x = builder.contiguous(padded(builder, x, widths))
    starts = x.shape[-2] - last.taps + 1
    rows = x.restrided((*x.shape[:-2], starts, last.taps * channels), (*x.strides[:-1], 1))
    return rows, [*others, Axis(starts, last.outputs, stride=last.stride)]


@rule("Conv2DBackpropInput")
def transposed_convolution(
    builder: StepBuilder, node: Node, sizes: View, filter: View, dy: View
) -> View:
    shape = builder.checked_shape(per_axis(known(sizes, "input_sizes"), "input_sizes"), dy.dtype)
    require(len(shape) == filter.rank == dy.rank == 4)
    filter = filter.broadcast([*map(settled, filter.shape)])
    windows = _spatial_windows(node, shape, filter.shape[:2])
    depth, outputs = filter.shape[2:]
    require(equal(shape[_channel_axis(node)], depth), "It has groups, or doesn't fit.")
    dy = dy.move_axis(_channel_axis(node), -1)
    expected = (shape[0], *(axis.outputs for axis in windows), outputs)
    require(all_equal(dy.shape, expected))
    dy = dy.broadcast(expected)
    builder.multiplications += math.prod(expected[:-1]) * filter.size
    dx = builder.scratch((shape[0], *(axis.size for axis in windows), depth), dy.dtype)
    require(dx.size and dy.size and filter.size, "It has an empty tensor.")
    if any(axis.taps < axis.stride or axis.dilation > 1 for axis in windows):
        builder.assign(dx, builder.filled((), 0, dy.dtype))  # Some pixels may be in no phase.
    for phase in itertools.product(*(axis.phases() for axis in windows)):
        pixels, taps, transposed = zip(*phase, strict=True)
        target = dx.sliced(1, pixels[0]).sliced(2, pixels[1])
        own = filter.sliced(0, taps[0]).sliced(1, taps[1]).move_axis(2, 3)
        builder.assign(target, _correlate(builder, dy, own, transposed))
    return dx.move_axis(-1, _channel_axis(node))


@rule("MaxPool MaxPool3D AvgPool AvgPool3D")
def pool(builder: StepBuilder, node: Node, x: View) -> View:
    every_axis, shape = pool_plan.__wrapped__(x.shape, node.attrs["ksize"], _sliding(node))
    require(x.size and all(shape), "It has an empty tensor.")
    _, *windows = every_axis
    place = _channel_axis(node)
    require(windows.pop(min(place, 0)).is_identity, "It pools across channels.")
    source = x = x.move_axis(place, -1)
    floor = -math.inf if node.schema.name == "MaxPool3D" else lowest(x.dtype)
    is_max, axes = node.schema.name.startswith("Max"), windows
    padding = floor if is_max else 0.0
    if node.attrs["padding"] == "VALID":
        (source, axes), padding = _without_padding(builder, x, windows), 0.0
    kind, initial = ("max_but_for_nan", floor) if is_max else ("Add", 0.0)
    for stage in _stages(axes):
        y = over_windows(builder, kind, source, stage, initial=initial, padding=padding)
        source = _as_images(builder, y, x, stage)
    if not is_max:
        y = builder.apply("Div", y, _counts(windows, x.dtype))
    return _as_images(builder, y, x, windows).move_axis(-1, place)


def _stages(windows: Sequence[Axis]) -> list[Sequence[Axis]]:
    """Large windows that overlap are quicker to reduce one axis at a time."""
    if math.prod(axis.taps / axis.stride for axis in windows) <= _FEW_OVERLAPS:
        return [windows]
    before = [Axis(axis.size, axis.size) for axis in windows]
    after = [Axis(axis.outputs, axis.outputs) for axis in windows]
    return [[*after[:n], axis, *before[n + 1 :]] for n, axis in enumerate(windows)]


def _counts(windows: Sequence[Axis], dtype: DType) -> View:
    """How many inputs each window holds, as a column."""
    shape = math.prod(axis.outputs for axis in windows), 1
    return View.computed(shape, dtype, partial(_count, dtype), *sum(windows, ()))


def _count(dtype: DType, *fields: int) -> NDArray[Any]:
    counts = np.ones((1, 1), dtype)
    for axis in itertools.starmap(Axis, np.reshape(fields, (-1, len(Axis._fields)))):
        starts = np.arange(axis.outputs) * axis.stride - axis.before
        counts = np.outer(counts, np.minimum(starts + axis.taps, axis.size) - starts.clip(0))
    return counts.astype(dtype)
