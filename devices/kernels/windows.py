"""The geometry of windows that slide over a tensor, for any number of axes.

No whole input is ever padded, so a huge padding, dilation or window costs no memory.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from devices.dtypes import DType
from devices.errors import invalid
from devices.shapes import checked_shape

Padding: TypeAlias = Literal["SAME", "VALID"]
AnyPadding: TypeAlias = Literal["SAME", "VALID", "EXPLICIT"]

_LARGEST_STEP = 2**31 - 1


class Line(NamedTuple):
    """One tap of many windows, all the taps of one window, or one input of many windows."""

    outputs: slice
    inputs: slice
    is_one_window: bool


class Axis(NamedTuple):
    """Tap `t` of window `o` reads input `o * stride + t * dilation - before`, if there is one."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def is_identity(self) -> bool:
        return self == (self.size, self.size, 1, 1, self.dilation, 0)

    @property
    def extent(self) -> int:
        """The distance from the first window's first tap to the last one's last, inclusive."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_unpadded(self) -> bool:
        return self.before <= 0 and self.extent - self.before <= self.size

    def part(self, outputs: slice) -> "Axis":
        """The same axis with only some of its windows."""
        count, before = outputs.stop - outputs.start, self.before - outputs.start * self.stride
        return Axis(self.size, count, self.taps, self.stride, self.dilation, before)

    def packed(self) -> "Axis":
        """The same windows over a copy of just what they read, its padding included.

        That is their whole extent or, if it is less, each tap of them all, one tap after another.
        """
        if self._is_sparse:
            return Axis(self.outputs * self.taps, self.outputs, self.taps, dilation=self.outputs)
        return self._replace(size=self.extent, before=0)

    def copies(self) -> Iterator[tuple[slice, slice]]:
        """The (target, source) slices that fill the packed axis, but for its padding."""
        runs, length, step = (
            (self.taps, self.outputs, self.stride) if self._is_sparse else (1, self.extent, 1)
        )
        for run in range(runs):
            origin = run * self.dilation - self.before
            if within := self._within(origin, step, length):
                yield _progression(run * length, 1, within), _progression(origin, step, within)

    def line_of(self, tap: int) -> Line | None:
        """One tap of all the windows, unless it only ever meets padding."""
        origin = tap * self.dilation - self.before
        if outputs := self._within(origin, self.stride, self.outputs):
            inputs = _progression(origin, self.stride, outputs)
            return Line(slice(outputs.start, outputs.stop), inputs, is_one_window=False)
        return None

    def lines(self) -> Iterator[Line]:
        """What a pool's windows read, in the fewest lines. Each meets its inputs in order."""
        if self.taps <= min(self.outputs, self.size):
            yield from filter(None, map(self.line_of, range(self.taps)))
        elif self.outputs <= self.size:
            for output in range(self.outputs):
                start = output * self.stride - self.before
                inputs = slice(max(start, 0), start + self.taps)
                yield Line(slice(output, output + 1), inputs, is_one_window=True)
        else:
            for input in range(self.size):
                first = _ceil_div(input + self.before - self.taps + 1, self.stride)
                readers = slice(max(first, 0), (input + self.before) // self.stride + 1)
                yield Line(readers, slice(input, input + 1), is_one_window=False)

    def phases(self) -> Iterator[tuple[slice, slice, "Axis"]]:
        """The transposed windows, which slide over the outputs: (inputs, taps, axis) for each.

        Inputs that are a stride apart are read by the same taps of neighbouring windows. So they
        are the outputs of windows with a stride of one, made of those taps in reverse. An input
        that no window reads may be in no phase.
        """
        common = math.gcd(self.stride, self.dilation)
        period, dilation = self.stride // common, self.dilation // common
        for last_tap in range(max(self.taps - period, 0), self.taps):
            before, first = divmod(last_tap * self.dilation - self.before, self.stride)
            if (count := _ceil_div(self.size - first, self.stride)) > 0:
                axis = Axis(self.outputs, count, last_tap // period + 1, 1, dilation, before)
                yield slice(first, None, self.stride), slice(last_tap, None, -period), axis

    @property
    def _is_sparse(self) -> bool:
        return self.extent > self.outputs * self.taps

    def _within(self, origin: int, step: int, count: int) -> range:
        """Each `i` below `count` for which `origin + i * step` is an input."""
        low, high = _ceil_div(-origin, step), _ceil_div(self.size - origin, step)
        return range(max(low, 0), min(high, count))


Windows: TypeAlias = tuple[Axis, ...]


class Sliding(NamedTuple):
    """The attrs that say how an op's windows move. Each list is in the data format's order."""

    data_format: str
    strides: tuple[int, ...]
    padding: str
    explicit_paddings: tuple[int, ...] = ()
    dilations: tuple[int, ...] | None = None

    def over(self, shape: tuple[int, ...], window: tuple[int, ...]) -> Windows:
        """The windows along each axis of a tensor, its batch and channels included."""
        rank = len(self.data_format)
        if len(shape) != rank:
            raise invalid(f"The input must be {self.data_format}, not of shape {list(shape)}.")
        dilations = (1,) * rank if self.dilations is None else self.dilations
        for name, steps in ("window", window), ("strides", self.strides), ("dilations", dilations):
            if len(steps) != rank or not all(0 < step <= _LARGEST_STEP for step in steps):
                raise invalid(f"The {name} must be {rank} positive int32s, not {list(steps)}.")
        return tuple(map(_axis, shape, window, self.strides, dilations, self._paddings()))

    def _paddings(self) -> list[tuple[int, int] | None]:
        rank, flat = len(self.data_format), self.explicit_paddings
        if self.padding != "EXPLICIT":
            if flat:
                raise invalid(
                    f"Attr 'explicit_paddings' must be empty with {self.padding} padding."
                )
            return [None if self.padding == "SAME" else (0, 0)] * rank
        if len(flat) != 2 * rank or min(flat) < 0:
            raise invalid(f"Attr 'explicit_paddings' must be {2 * rank} sizes, not {list(flat)}.")
        pairs = dict(zip(self.data_format, zip(flat[::2], flat[1::2], strict=True), strict=True))
        if any(pairs["N"] + pairs["C"]):
            raise invalid(f"Attr 'explicit_paddings' pads the batch or the channels: {list(flat)}.")
        return list(pairs.values())


def given_shape(name: str, sizes: Any, rank: int, dtype: DType) -> tuple[int, ...]:
    """The shape that a gradient's input gives for its result."""
    if sizes.shape != (rank,):
        raise invalid(f"Input {name!r} must be {rank} sizes, not of shape {list(sizes.shape)}.")
    return checked_shape(sizes.tolist(), dtype)


def check_gradient(name: str, gradient: Any, shape: tuple[int, ...]) -> None:
    if gradient.shape != shape:
        raise invalid(
            f"Input {name!r} must have the shape of the forward op's output, {list(shape)}, "
            f"not {list(gradient.shape)}."
        )


def reduce_windows(ufunc: np.ufunc, x: Any, dim: int, axis: Axis, initial: Any) -> Any:
    """Reduce each window along one dimension of `x`, skipping the padding."""
    out = np.full_like(x, initial, shape=resized(x, dim, axis.outputs))
    for outputs, inputs, is_one_window in lines_along(dim, axis):
        part = ufunc.reduce(x[inputs], dim, keepdims=True) if is_one_window else x[inputs]
        target = out[outputs]
        ufunc(target, part, out=target)
    return out


@lru_cache(maxsize=256)
def lines_along(dim: int, axis: Axis) -> list[tuple[tuple[slice, ...], tuple[slice, ...], bool]]:
    """An axis's lines, with slices that index dimension `dim` of a tensor."""
    rest = (slice(None),) * dim
    return [((*rest, outputs), (*rest, inputs), is_one) for outputs, inputs, is_one in axis.lines()]


def resized(x: Any, dim: int, size: int) -> tuple[int, ...]:
    """The shape of `x` with another size in one dimension."""
    return checked_shape((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.dtype)


def _axis(size: int, taps: int, stride: int, dilation: int, pads: tuple[int, int] | None) -> Axis:
    """The windows along an axis. `pads` is None for SAME, which puts an odd one at the end."""
    extent = (taps - 1) * dilation + 1
    if pads is None:
        outputs = _ceil_div(size, stride)
        before = at_least_zero((outputs - 1) * stride + extent - size) // 2
        return Axis(size, outputs, taps, stride, dilation, before)
    room = size + sum(pads) - extent + stride
    if room <= -stride:  # TensorFlow divides towards zero, so a near miss has no outputs.
        raise invalid(f"A window of {extent} does not fit a padded input of {size + sum(pads)}.")
    return Axis(size, max(room, 0) // stride, taps, stride, dilation, pads[0])


def at_least_zero(number: int) -> int:
    """Clamp at zero with no comparison, which would tie a plan for open sizes to one answer."""
    return (number + abs(number)) // 2


def _progression(origin: int, step: int, indices: range) -> slice:
    return slice(origin + indices[0] * step, origin + indices[-1] * step + 1, step)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
