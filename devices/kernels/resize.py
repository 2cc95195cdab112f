"""Resizing batches of NHWC images, and the gradients of that.

Positions are worked out in float32 as TensorFlow does, since their rounding picks the pixels.
"""

from enum import Enum, auto
from typing import Annotated, Any

import numpy as np

from devices.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, REALS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import widened, working_dtype
from devices.kernels.operands import check_rank
from devices.shapes import checked_shape

_HEIGHT, _WIDTH = 1, 2


class Mode(Enum):
    """The choice of which points of an image and of its resized copy coincide."""

    FIRST_PIXELS = auto()
    CORNER_PIXELS = auto()
    EDGES = auto()


def mode_of(*, align_corners: bool = False, half_pixel_centers: bool = False) -> Mode:
    if align_corners and half_pixel_centers:
        raise invalid("Only one of the attrs 'align_corners' and 'half_pixel_centers' may be true.")
    if align_corners:
        return Mode.CORNER_PIXELS
    return Mode.EDGES if half_pixel_centers else Mode.FIRST_PIXELS


Alignment = Annotated[Any, mode_of]


@kernel("ResizeBilinear", outputs="resized_images", shaped_by="size", T=REALS)
def resize_bilinear(
    images: Tensor[T], size: Tensor[np.int32], /, **attrs: Alignment
) -> Tensor[np.float32]:
    mode = mode_of(**attrs)
    check_images(images)
    shape = checked_shape(shape_at(images, size), FLOAT32)
    if shape == images.shape or not len(images):
        return images.astype(FLOAT32, copy=False).reshape(shape)
    top, bottom, down = neighbours(images.shape[_HEIGHT], shape[_HEIGHT], mode)
    left, right, across = neighbours(images.shape[_WIDTH], shape[_WIDTH], mode)
    if 2 * len(top) < images.shape[_HEIGHT]:  # Most rows play no part.
        images = images.take(np.concatenate([top, bottom]), _HEIGHT)
        top, bottom = np.arange(2 * len(top)).reshape(2, -1)
    # A weight for each channel too, as broadcasting along a few channels is slow.
    across = across.repeat(shape[-1]).reshape(shape[_WIDTH:])
    rows = _interpolate(images, _WIDTH, left, right, across)
    return _interpolate(rows, _HEIGHT, top, bottom, down[:, None, None])


@kernel("ResizeBilinearGrad", shaped_by="", T=FLOATS)
def resize_bilinear_grad(
    grads: Tensor[np.float32], original_image: Tensor[T], /, **attrs: Alignment
) -> Tensor[T]:
    mode = mode_of(**attrs)
    check_rank(grads, 4, "grads")
    check_rank(original_image, 4, "original_image")
    if 0 in grads.shape[1:3] + original_image.shape[1:3]:
        raise invalid(
            f"Cannot resize between images of the shapes {list(original_image.shape)} and "
            f"{list(grads.shape)}: a height or width is zero."
        )
    dtype = working_dtype(original_image.dtype)
    shape = checked_shape((len(grads), *original_image.shape[1:3], grads.shape[-1]), dtype)
    if not grads.size:
        return np.zeros_like(original_image, shape=shape)
    dx = grads.astype(dtype, copy=False)
    for dim in shrinking_first(grads.shape, shape):
        size = shape[dim]
        lower, upper, weights = neighbours(size, dx.shape[dim], mode)
        dx = _spread(dx, dim, size, np.array([lower, upper]), np.array([1 - weights, weights]))
    return dx.astype(original_image.dtype, copy=False)


@kernel("ResizeNearestNeighbor", outputs="resized_images", shaped_by="size", T=REALS)
def resize_nearest_neighbor(
    images: Tensor[T], size: Tensor[np.int32], /, **attrs: Alignment
) -> Tensor[T]:
    mode = mode_of(**attrs)
    check_images(images)
    shape = checked_shape(shape_at(images, size), images.dtype)
    if not len(images):
        return images.reshape(shape)
    for dim in shrinking_first(images.shape, shape):
        images = images.take(nearest(images.shape[dim], shape[dim], mode), dim)
    return images


@kernel("ResizeNearestNeighborGrad", shaped_by="size", T=REALS)
def resize_nearest_neighbor_grad(
    grads: Tensor[T], size: Tensor[np.int32], /, **attrs: Alignment
) -> Tensor[T]:
    mode = mode_of(**attrs)
    check_rank(grads, 4, "grads")
    shape = checked_shape(shape_at(grads, size), grads.dtype)
    if not grads.size:
        return np.zeros_like(grads, shape=shape)
    dx = widened(grads)
    for dim in shrinking_first(grads.shape, shape):
        targets = nearest(shape[dim], dx.shape[dim], mode)[None]
        dx = _spread(dx, dim, shape[dim], targets, np.ones_like(targets))
    return dx.astype(grads.dtype, copy=False)


def pixel_positions(old: int, new: int, mode: Mode) -> Any:
    """Where each of `new` pixels falls among `old` ones."""
    pixels = np.arange(*checked_shape([new], INT64)).astype(FLOAT32)
    if mode is Mode.EDGES:
        pixels += 0.5
    return pixels * pixel_scale(old, new, mode)


def pixel_scale(old: int, new: int, mode: Mode) -> Any:
    """How many old pixels apart the new ones are."""
    if mode is Mode.CORNER_PIXELS and min(old, new) > 1:
        old, new = old - 1, new - 1
    return np.float32(old) / np.float32(new)


def nearest(old: int, new: int, mode: Mode) -> Any:
    positions = pixel_positions(old, new, mode)
    if mode is Mode.CORNER_PIXELS:
        positions = positions.astype(FLOAT64) + 0.5  # Halves round up, not to even.
    return np.minimum(positions.astype(INT64), old - 1)


def neighbours(old: int, new: int, mode: Mode) -> tuple[Any, Any, Any]:
    """For each new pixel, the old ones on either side of it, and the weight of the second."""
    positions = pixel_positions(old, new, mode)
    if mode is Mode.EDGES:
        positions -= 0.5
    floor = np.floor(positions)
    lower, upper = np.array([floor, np.ceil(positions)], INT64).clip(0, old - 1)
    return lower, upper, positions - floor


def _interpolate(x: Any, dim: int, lower: Any, upper: Any, weights: Any) -> Any:
    start = x.take(lower, dim).astype(FLOAT32, copy=False)
    result = x.take(upper, dim).astype(FLOAT32, copy=False)
    result -= start
    result *= weights
    result += start
    return result


def _spread(x: Any, dim: int, size: int, targets: Any, weights: Any) -> Any:
    """Add `weights[k, i]` of pixel `i` to pixel `targets[k, i]` of an axis of `size`."""
    # A sparse product is ten times as fast as `add.at` or `add.reduceat`.
    from scipy.sparse import csc_array

    x = x.swapaxes(0, dim)
    starts = np.arange(len(x) + 1) * len(targets)
    entries = weights.T.astype(x.dtype).ravel(), targets.T.ravel(), starts
    sums = csc_array(entries, shape=(size, len(x))) @ x.reshape(len(x), -1)
    return sums.reshape(size, *x.shape[1:]).swapaxes(0, dim)


def shrinking_first(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, int]:
    """An order of the axes in which the tensor between is no larger than both ends."""
    return (_HEIGHT, _WIDTH) if new[_HEIGHT] < old[_HEIGHT] else (_WIDTH, _HEIGHT)


def check_images(images: Any) -> None:
    check_rank(images, 4, "images")
    if 0 in images.shape[1:]:
        raise invalid(f"Cannot resize empty images, of shape {list(images.shape)}.")


def shape_at(images: Any, size: Any) -> tuple[int, ...]:
    return len(images), *checked_size(size, "size"), images.shape[-1]


def checked_size(size: Any, name: str) -> tuple[int, ...]:
    if size.shape != (2,) or size.min() < 1:
        raise invalid(f"Input {name!r} must be a positive height and width, not {size!s:.80}.")
    return tuple(size.tolist())
