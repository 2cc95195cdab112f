"""Ops that put a border around a tensor."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from devices.dtypes import ARRAYS, INDICES, NUMBERS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.operands import ALL, BACKWARDS, along, margins, scalar, zeros
from devices.kernels.type_attrs import Tpaddings
from devices.shapes import checked_shape

Margins: TypeAlias = Sequence[Sequence[int]]
Mode: TypeAlias = Literal["REFLECT", "SYMMETRIC"]


@kernel("Pad", shaped_by="paddings", T=ARRAYS, Tpaddings=INDICES, gpu=ARRAYS)
def pad(input: Tensor[T], paddings: Tensor[Tpaddings], /) -> Tensor[T]:
    return zero_padded(input, margins(paddings, input.ndim, "paddings"))


def zero_padded(input: Any, widths: Margins) -> Any:
    if not any(map(any, widths)):
        return input
    sizes, inside = frame(input.shape, widths)
    output = zeros(sizes, input.dtype)
    output[inside] = input
    return output


@kernel("PadV2", shaped_by="paddings", T=ARRAYS, Tpaddings=INDICES, gpu=ARRAYS)
def pad_v2(
    input: Tensor[T], paddings: Tensor[Tpaddings], constant_values: Tensor[T], /
) -> Tensor[T]:
    sizes, inside = frame(input.shape, margins(paddings, input.ndim, "paddings"))
    value = scalar(constant_values, "constant_values")
    output = np.empty(checked_shape(sizes, input.dtype), input.dtype)
    for axis, span in enumerate(inside[:-1]):
        output[along(axis, slice(span.start))] = output[along(axis, slice(span.stop, None))] = value
    output[inside] = input
    return output


@kernel("MirrorPad", shaped_by="paddings", T=ARRAYS, Tpaddings=INDICES)
def mirror_pad(input: Tensor[T], paddings: Tensor[Tpaddings], /, *, mode: Mode) -> Tensor[T]:
    widths = margins(paddings, input.ndim, "paddings")
    mirrors = _mirrors(input.shape, widths, mode)
    sizes, inside = frame(input.shape, widths)
    output = np.empty(checked_shape(sizes, input.dtype), input.dtype)
    output[inside] = input
    for axis, border, source in mirrors:
        # The earlier axes have their borders by now, and the later ones have not.
        part = output[(*(ALL,) * (axis + 1), *inside[axis + 1 :])]
        part[along(axis, border)] = part[along(axis, source)][along(axis, BACKWARDS)]
    return output


@kernel("MirrorPadGrad", shaped_by="paddings", T=NUMBERS, Tpaddings=INDICES)
def mirror_pad_grad(input: Tensor[T], paddings: Tensor[Tpaddings], /, *, mode: Mode) -> Tensor[T]:
    widths = margins(paddings, input.ndim, "paddings")
    shape = [size - sum(pair) for size, pair in zip(input.shape, widths, strict=True)]
    mirrors = _mirrors(shape, widths, mode)
    _, inside = frame(shape, widths)
    total = np.array(input)
    for axis, border, source in mirrors:
        # The earlier axes have had their borders folded in by now.
        part = total[inside[:axis]]
        part[along(axis, source)] += part[along(axis, border)][along(axis, BACKWARDS)]
    return total[inside]


def frame(shape: Sequence[int], widths: Margins) -> tuple[list[int], tuple[Any, ...]]:
    """The padded shape, and the index of the original within it."""
    sizes, inside = [], []
    for size, (before, after) in zip(shape, widths, strict=True):
        sizes.append(before + size + after)
        inside.append(slice(before, before + size))
    return sizes, (*inside, ...)


def _mirrors(shape: Sequence[int], widths: Margins, mode: Mode) -> list[tuple[int, slice, slice]]:
    """Each border's axis, its place in the padded tensor, and the place that it mirrors."""
    edge = int(mode == "REFLECT")  # REFLECT does not repeat the outermost element.
    mirrors = []
    for axis, (size, (before, after)) in enumerate(zip(shape, widths, strict=True)):
        if max(before, after) > size - edge:
            raise invalid(
                f"Paddings of {before} and {after} are too wide for axis {axis}, of size {size}: "
                f"in {mode} mode they must be {'below' if edge else 'at most'} that size."
            )
        end = before + size
        if before:
            mirrors.append((axis, slice(before), slice(before + edge, 2 * before + edge)))
        if after:
            mirrors.append((axis, slice(end, None), slice(end - after - edge, end - edge)))
    return mirrors
