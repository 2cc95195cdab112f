"""Ops that move blocks of a tensor's spatial axes into its batch or its depth, and back."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, INDICES
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.channels import Format2D, channels_last, in_format
from devices.kernels.operands import ALL, Ints, check_min_rank, check_rank, margins, per_axis
from devices.kernels.padding import zero_padded
from devices.kernels.type_attrs import Tidx, Tpaddings

Tblock_shape = TypeVar("Tblock_shape")
Tcrops = TypeVar("Tcrops")


@kernel(
    "SpaceToBatchND",
    shaped_by="block_shape paddings",
    T=ARRAYS,
    Tblock_shape=INDICES,
    Tpaddings=INDICES,
)
def space_to_batch_nd(
    input: Tensor[T], block_shape: Tensor[Tblock_shape], paddings: Tensor[Tpaddings], /
) -> Tensor[T]:
    block = _block(input, block_shape)
    spatial = len(block)
    rest = input.shape[1 + spatial :]
    widths = margins(paddings, spatial, "paddings")
    padded = zero_padded(input, [(0, 0), *widths, *[(0, 0)] * len(rest)])
    batch, *space = padded.shape[: 1 + spatial]
    grid = _grid(space, block)
    tiles = padded.reshape(batch, *_interleaved(grid, block), math.prod(rest))
    order = (*range(2, 2 * spatial + 1, 2), 0, *range(1, 2 * spatial + 2, 2))
    return tiles.transpose(order).reshape(math.prod(block) * batch, *grid, *rest)


@kernel(
    "BatchToSpaceND", shaped_by="block_shape crops", T=ARRAYS, Tblock_shape=INDICES, Tcrops=INDICES
)
def batch_to_space_nd(
    input: Tensor[T], block_shape: Tensor[Tblock_shape], crops: Tensor[Tcrops], /
) -> Tensor[T]:
    block = _block(input, block_shape)
    spatial = len(block)
    grid, rest = input.shape[1 : 1 + spatial], input.shape[1 + spatial :]
    batch, left_over = divmod(len(input), math.prod(block))
    if left_over:
        raise invalid(f"A batch of {len(input)} does not fill blocks of shape {list(block)}.")
    space = [count * size for count, size in zip(grid, block, strict=True)]
    widths = margins(crops, spatial, "crops")
    kept = [slice(start, size - end) for size, (start, end) in zip(space, widths, strict=True)]
    if any(part.start > part.stop for part in kept):
        raise invalid(f"The crops {widths} are more than the spatial shape, {space}.")
    tiles = input.reshape(*block, batch, *grid, math.prod(rest))
    axes = _interleaved(range(spatial + 1, 2 * spatial + 1), range(spatial))
    return tiles.transpose(spatial, *axes, -1).reshape(batch, *space, *rest)[(ALL, *kept)]


@kernel("SpaceToBatch", shaped_by="paddings", T=ARRAYS, Tpaddings=INDICES)
def space_to_batch(
    input: Tensor[T], paddings: Tensor[Tpaddings], /, *, block_size: int
) -> Tensor[T]:
    _check_images(input, block_size)
    return space_to_batch_nd(input, np.full(2, block_size), paddings)


@kernel("BatchToSpace", shaped_by="crops", T=ARRAYS, Tidx=INDICES)
def batch_to_space(input: Tensor[T], crops: Tensor[Tidx], /, *, block_size: int) -> Tensor[T]:
    _check_images(input, block_size)
    return batch_to_space_nd(input, np.full(2, block_size), crops)


@kernel("SpaceToDepth", shaped_by="", T=ARRAYS)
def space_to_depth(
    input: Tensor[T], /, *, block_size: int, data_format: Format2D = "NHWC"
) -> Tensor[T]:
    _check_images(input, block_size)
    input = channels_last(input, data_format)
    batch, *space, depth = input.shape
    rows, columns = _grid(space, (block_size, block_size))
    tiles = input.reshape(batch, rows, block_size, columns, block_size * depth)
    output = tiles.swapaxes(2, 3).reshape(batch, rows, columns, block_size**2 * depth)
    return in_format(output, data_format)


@kernel("DepthToSpace", shaped_by="", T=ARRAYS)
def depth_to_space(
    input: Tensor[T], /, *, block_size: int, data_format: Format2D = "NHWC"
) -> Tensor[T]:
    _check_images(input, block_size)
    input = channels_last(input, data_format)
    batch, rows, columns, channels = input.shape
    depth, left_over = divmod(channels, block_size**2)
    if left_over:
        raise invalid(f"A depth of {channels} does not fill {block_size} by {block_size} blocks.")
    tiles = input.reshape(batch, rows, columns, block_size, block_size * depth)
    output = tiles.swapaxes(2, 3).reshape(batch, rows * block_size, columns * block_size, depth)
    return in_format(output, data_format)


def _check_images(input: Any, block_size: int) -> None:
    if block_size < 2:
        raise invalid(f"Attr 'block_size' must be 2 or more, not {block_size}.")
    check_rank(input, 4, "input")


def _block(input: Any, block_shape: Any) -> Ints:
    block = per_axis(block_shape, "block_shape")
    check_min_rank(input, 1 + len(block), "input")
    if any(size < 1 for size in block):
        raise invalid(f"Input 'block_shape' must be positive, but is {list(block)}.")
    return block


def _grid(space: list[int], block: Ints) -> list[int]:
    """How many blocks lie along each spatial axis."""
    pairs = list(zip(space, block, strict=True))
    if any(size % step for size, step in pairs):
        raise invalid(f"The spatial shape {space} does not divide into blocks of {list(block)}.")
    return [size // step for size, step in pairs]


def _interleaved(first: Iterable[int], second: Iterable[int]) -> Iterable[int]:
    return chain.from_iterable(zip(first, second, strict=True))
