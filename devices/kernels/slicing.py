"""Ops that take a regular part of a tensor, or read it in another order."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, Any, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, INDICES
from devices.errors import Error, invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.operands import (
    ALL,
    BACKWARDS,
    POSITIONS,
    Ints,
    along,
    check_indices,
    check_min_rank,
    check_shape,
    checked_axis,
    integer,
    per_axis,
    zeros,
)
from devices.kernels.type_attrs import Index, Taxis, Tidx, Tindex, Tlen

Tshift = TypeVar("Tshift")

_ANY_SHAPE = (1 << 62,) * 32


@kernel("Slice", Trait.VIEW, shaped_by="begin size", T=ARRAYS, Index=INDICES, gpu=ARRAYS)
def slice_box(input: Tensor[T], begin: Tensor[Index], size: Tensor[Index], /) -> Tensor[T]:
    return input[box_index(input.shape, per_axis(begin, "begin"), per_axis(size, "size"))]


@lru_cache(maxsize=1024)
def box_index(shape: Ints, begin: Ints, size: Ints) -> tuple[Any, ...]:
    if len(begin) == len(size) == len(shape):
        box = [
            slice(start, limit if length == -1 else start + length)
            for start, length, limit in zip(begin, size, shape, strict=True)
        ]
        if all(0 <= s.start <= s.stop <= limit for s, limit in zip(box, shape, strict=True)):
            return (*box, ...)
    raise invalid(
        f"A slice of size {list(size)} at {list(begin)} does not fit in shape {list(shape)}."
    )


def strided_index(
    shape: Ints,
    begin: Any,
    end: Any,
    strides: Any,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> tuple[Any, ...]:
    """The checked NumPy index for a strided slice. It always selects a view, 0-d at the least."""
    if not begin.ndim == end.ndim == strides.ndim == 1:
        shapes = [list(tensor.shape) for tensor in (begin, end, strides)]
        raise invalid(f"Inputs 'begin', 'end' and 'strides' must be vectors, not {shapes}.")
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    bounds = tuple(begin.tolist()), tuple(end.tolist()), tuple(strides.tolist())
    return checked_strided_index(shape, *bounds, *masks)


@lru_cache(maxsize=4096)
def checked_strided_index(
    shape: Ints, begin: Ints, end: Ints, strides: Ints, *masks: int
) -> tuple[Any, ...]:
    begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask = masks
    count = len(begin)
    if not count == len(end) == len(strides) or count >= 32:
        raise invalid(
            "Inputs 'begin', 'end' and 'strides' must have one length, below 32, "
            f"but have {count}, {len(end)} and {len(strides)}."
        )
    if ellipsis_mask & (ellipsis_mask - 1):
        raise invalid("A slice may have only one ellipsis.")
    used = (1 << count) - 1
    indexed = (used & ~ellipsis_mask & ~new_axis_mask).bit_count()
    if indexed > len(shape):
        raise invalid(f"Cannot index {indexed} axes of a tensor of shape {list(shape)}.")

    index: list[Any] = []
    axis = 0
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            index.append(...)
            axis += len(shape) - indexed
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            if step <= 0:
                raise invalid(f"The single index on axis {axis} has stride {step}: it must be 1.")
            if not -shape[axis] <= start < shape[axis]:
                raise invalid(f"Index {start} is outside axis {axis} of shape {list(shape)}.")
            index.append(start)
            axis += 1
        else:
            if not step:
                raise invalid(f"The stride on axis {axis} must not be 0.")
            index.append(
                slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)
            )
            axis += 1
    return tuple(index) if ellipsis_mask & used else (*index, ...)


Masks = Annotated[Any, strided_index]


def _constant_slice(*bounds: Any, **masks: int) -> Callable[[Any], Any] | None:
    """The index is the same for every shape that it fits, and NumPy refuses the others."""
    try:
        index = strided_index(_ANY_SHAPE, *bounds, **masks)
    except Error:
        return None
    return partial(_sliced, index, bounds, masks)


def _sliced(index: Any, bounds: Any, masks: dict[str, int], input: Any) -> Any:
    try:
        return input[index]
    except IndexError:
        return strided_slice(input, *bounds, **masks)


@kernel(
    "StridedSlice",
    Trait.VIEW,
    shaped_by="begin end strides",
    prepare=_constant_slice,
    T=ARRAYS,
    Index=POSITIONS,
    gpu=ARRAYS,
)
def strided_slice(
    input: Tensor[T],
    begin: Tensor[Index],
    end: Tensor[Index],
    strides: Tensor[Index],
    /,
    **attrs: Masks,
) -> Tensor[T]:
    return input[strided_index(input.shape, begin, end, strides, **attrs)]


@kernel("StridedSliceGrad", shaped_by="shape", T=ARRAYS, Index=INDICES)
def strided_slice_grad(
    shape: Tensor[Index],
    begin: Tensor[Index],
    end: Tensor[Index],
    strides: Tensor[Index],
    dy: Tensor[T],
    /,
    **attrs: Masks,
) -> Tensor[T]:
    output = zeros(per_axis(shape, "shape"), dy.dtype)
    window = output[strided_index(output.shape, begin, end, strides, **attrs)]
    check_shape(dy, window.shape, "dy")
    window[...] = dy
    return output


@kernel("TensorStridedSliceUpdate", shaped_by="", T=ARRAYS, Index=INDICES)
def tensor_strided_slice_update(
    input: Tensor[T],
    begin: Tensor[Index],
    end: Tensor[Index],
    strides: Tensor[Index],
    value: Tensor[T],
    /,
    **attrs: Masks,
) -> Tensor[T]:
    output = np.array(input)
    window = output[strided_index(input.shape, begin, end, strides, **attrs)]
    if window.size:  # An empty slice takes a value of any shape.
        window[...] = value
    return output


@kernel("ReverseV2", Trait.VIEW, shaped_by="", T=ARRAYS, Tidx=INDICES, gpu=ARRAYS, on_host="axis")
def reverse_v2(tensor: Tensor[T], axis: Tensor[Tidx], /) -> Tensor[T]:
    return tensor[_flipped(tensor.ndim, per_axis(axis, "axis"))]


@lru_cache(maxsize=256)
def _flipped(rank: int, axes: Ints) -> tuple[Any, ...]:
    chosen = {checked_axis(axis, rank) for axis in axes}
    if len(chosen) < len(axes):
        raise invalid(f"The axes to reverse, {list(axes)}, name one axis twice.")
    return (*(BACKWARDS if axis in chosen else ALL for axis in range(rank)), ...)


@kernel("Reverse", shaped_by="", T=ARRAYS)
def reverse(tensor: Tensor[T], dims: Tensor[np.bool_], /) -> Tensor[T]:
    if not tensor.ndim:
        return tensor
    check_shape(dims, (tensor.ndim,), "dims")
    return reverse_v2(tensor, np.flatnonzero(dims))


@kernel("ReverseSequence", shaped_by="", T=ARRAYS, Tlen=INDICES)
def reverse_sequence(
    input: Tensor[T], seq_lengths: Tensor[Tlen], /, *, seq_dim: int, batch_dim: int = 0
) -> Tensor[T]:
    axes = (batch_dim, seq_dim)
    if batch_dim == seq_dim or min(axes) < 0 or max(axes) >= input.ndim:
        raise invalid(
            f"Attrs 'batch_dim' and 'seq_dim' must be two axes in [0, {input.ndim}), "
            f"but are {batch_dim} and {seq_dim}."
        )
    batch, steps = input.shape[batch_dim], input.shape[seq_dim]
    check_shape(seq_lengths, (batch,), "seq_lengths")
    check_indices(seq_lengths, steps + 1, "seq_lengths")
    if not input.size:
        return input
    step = np.arange(steps)
    mirrored = seq_lengths[:, None] - 1 - step
    source = np.where(mirrored >= 0, mirrored, step)
    order = [*axes, *(axis for axis in range(input.ndim) if axis not in axes)]
    output = input.transpose(order)[np.arange(batch)[:, None], source]
    return output.transpose([order.index(axis) for axis in range(input.ndim)])


@kernel("Roll", shaped_by="", T=ARRAYS, Tshift=INDICES, Taxis=INDICES)
def roll(input: Tensor[T], shift: Tensor[Tshift], axis: Tensor[Taxis], /) -> Tensor[T]:
    check_min_rank(input, 1, "input")
    if shift.ndim > 1 or shift.shape != axis.shape:
        raise invalid(
            "Inputs 'shift' and 'axis' must be two scalars or two vectors of one length, "
            f"but have shapes {list(shift.shape)} and {list(axis.shape)}."
        )
    totals = [0] * input.ndim
    for dim, distance in zip(axis.ravel().tolist(), shift.ravel().tolist(), strict=True):
        totals[checked_axis(dim, input.ndim)] += distance
    cuts = {dim: -totals[dim] % size for dim, size in enumerate(input.shape) if size}
    cuts = {dim: cut for dim, cut in cuts.items() if cut}
    if len(cuts) != 1:
        return np.roll(input, [-cut for cut in cuts.values()], [*cuts]) if cuts else input
    ((dim, cut),) = cuts.items()  # For one axis, this starts several times as quickly as np.roll.
    return np.concatenate([input[along(dim, slice(cut, None))], input[along(dim, slice(cut))]], dim)


@kernel("MatrixBandPart", outputs="band", shaped_by="", T=ARRAYS, Tindex=INDICES)
def matrix_band_part(
    input: Tensor[T], num_lower: Tensor[Tindex], num_upper: Tensor[Tindex], /
) -> Tensor[T]:
    check_min_rank(input, 2, "input")
    rows, columns = input.shape[-2:]
    lower, upper = integer(num_lower, "num_lower"), integer(num_upper, "num_upper")
    if lower > rows or upper > columns:
        raise invalid(
            f"A {rows} by {columns} matrix has no band of {lower} diagonals below the main one "
            f"and {upper} above. A negative count keeps them all."
        )
    if not input.size:
        return input
    row, column = np.arange(rows)[:, None], np.arange(columns)
    first = row - (rows if lower < 0 else lower)
    last = row + (columns if upper < 0 else upper)
    return np.where((first <= column) & (column <= last), input, zeros((), input.dtype))
