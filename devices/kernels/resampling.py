"""Resizing with filters wider than two pixels. Each axis is a product with a sparse matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np

from devices.dtypes import FLOAT32, FLOATS, INT64, REALS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import working_dtype
from devices.kernels.operands import check_rank
from devices.kernels.resize import (
    Alignment,
    Mode,
    check_images,
    mode_of,
    pixel_positions,
    pixel_scale,
    shape_at,
    shrinking_first,
)
from devices.shapes import checked_shape

_CUBIC_STEPS = 1024  # TensorFlow reads bicubic weights from a table, in steps of a pixel over this.
_LEAST_TOTAL = 1000 * np.finfo(FLOAT32).tiny


@kernel("ResizeBicubic", outputs="resized_images", shaped_by="size", T=REALS)
def resize_bicubic(
    images: Tensor[T], size: Tensor[np.int32], /, **attrs: Alignment
) -> Tensor[np.float32]:
    mode = mode_of(**attrs)
    return _resize(images, size, lambda _, old, new: _bicubic(old, new, mode))


@kernel("ResizeBicubicGrad", shaped_by="", T=FLOATS)
def resize_bicubic_grad(
    grads: Tensor[np.float32], original_image: Tensor[T], /, **attrs: Alignment
) -> Tensor[T]:
    mode = mode_of(**attrs)
    check_images(grads)
    check_rank(original_image, 4, "original_image")
    dx = grads.astype(working_dtype(original_image.dtype), copy=False)
    size = np.array(original_image.shape[1:3])
    dx = _resample(dx, size, lambda _, new, old: _bicubic(old, new, mode).T)
    return dx.astype(original_image.dtype, copy=False)


@kernel("ResizeArea", outputs="resized_images", shaped_by="size", T=REALS)
def resize_area(
    images: Tensor[T], size: Tensor[np.int32], /, *, align_corners: bool = False
) -> Tensor[np.float32]:
    mode = mode_of(align_corners=align_corners)
    return _resize(images, size, lambda _, old, new: _areas(old, new, mode))


def _scaling(
    scale: Any, translation: Any, *, kernel_type: str = "lanczos3", antialias: bool = True
) -> Callable[[int, int, int], Any]:
    if (name := kernel_type.lower()) not in _FILTERS:
        raise invalid(f"Attr 'kernel_type' must be one of {', '.join(_FILTERS)}, not {name!r:.80}.")
    if scale.shape != (2,) or translation.shape != (2,) or not (scale > 0).all():
        raise invalid("Inputs 'scale' and 'translation' must be pairs, and the scales positive.")

    def matrix(dim: int, old: int, new: int) -> Any:
        return _filtered(old, new, scale[dim - 1], translation[dim - 1], name, antialias)

    return matrix


Filter = Annotated[Any, _scaling]


@kernel("ScaleAndTranslate", outputs="resized_images", shaped_by="size", T=REALS)
def scale_and_translate(
    images: Tensor[T],
    size: Tensor[np.int32],
    scale: Tensor[np.float32],
    translation: Tensor[np.float32],
    /,
    **attrs: Filter,
) -> Tensor[np.float32]:
    return _resize(images, size, _scaling(scale, translation, **attrs))


@kernel("ScaleAndTranslateGrad", shaped_by="", T={FLOAT32})
def scale_and_translate_grad(
    grads: Tensor[T],
    original_image: Tensor[T],
    scale: Tensor[np.float32],
    translation: Tensor[np.float32],
    /,
    **attrs: Filter,
) -> Tensor[T]:
    check_rank(original_image, 4, "original_image")
    matrix = _scaling(scale, translation, **attrs)
    size = np.array(original_image.shape[1:3])
    return _resize(grads, size, lambda dim, new, old: matrix(dim, old, new).T)


def _resize(images: Any, size: Any, matrix: Callable[[int, int, int], Any]) -> Any:
    check_images(images)
    return _resample(images.astype(FLOAT32, copy=False), size, matrix)


def _resample(x: Any, size: Any, matrix: Callable[[int, int, int], Any]) -> Any:
    """Multiply the height and the width by `matrix(axis, size before, size after)`."""
    shape = checked_shape(shape_at(x, size), x.dtype)
    if not len(x):
        return x.reshape(shape)
    for dim in shrinking_first(x.shape, shape):
        lines = x.swapaxes(0, dim)
        product = matrix(dim, len(lines), shape[dim]) @ lines.reshape(len(lines), -1)
        x = product.reshape(-1, *lines.shape[1:]).swapaxes(0, dim)
    return np.ascontiguousarray(x)


def _spans(first: Any, taps: int) -> Any:
    """For each new pixel, a row of consecutive old ones."""
    checked_shape((len(first), taps), INT64)
    return first[:, None] + np.arange(taps, dtype=FLOAT32)


def _sparse(pixels: Any, weights: Any, old: int) -> Any:
    """Pixels beyond an edge stand for the one at it."""
    from scipy.sparse import csr_array

    starts = np.arange(len(pixels) + 1) * pixels.shape[1]
    columns = pixels.astype(INT64).clip(0, old - 1).ravel()
    matrix = csr_array((weights.ravel(), columns, starts), shape=(len(pixels), old))
    matrix.eliminate_zeros()  # So that a NaN spreads no further than the filter reaches.
    return matrix


def _normalized(weights: Any) -> Any:
    totals = weights.sum(1, keepdims=True)
    return np.where(abs(totals) >= _LEAST_TOTAL, weights / totals, 0)


def _bicubic(old: int, new: int, mode: Mode) -> Any:
    positions = pixel_positions(old, new, mode)
    if mode is Mode.EDGES:
        positions -= 0.5
    floor = np.floor(positions)
    pixels = _spans(floor - 1, 4)
    fractions = np.rint((positions - floor) * _CUBIC_STEPS) / _CUBIC_STEPS
    distances = abs(pixels - floor[:, None] - fractions[:, None])
    if mode is not Mode.EDGES:
        return _sparse(pixels, _cubic(-0.75, distances), old)
    weights = _cubic(-0.5, distances) * ((pixels >= 0) & (pixels < old))
    return _sparse(pixels, _normalized(weights), old)


def _areas(old: int, new: int, mode: Mode) -> Any:
    scale = pixel_scale(old, new, mode)
    edges = np.arange(*checked_shape([new + 1], INT64)).astype(FLOAT32)[:, None] * scale
    pixels = _spans(np.floor(edges[:-1, 0]), math.ceil(scale) + 2)
    covered = np.minimum(pixels + 1, edges[1:]) - np.maximum(pixels, edges[:-1])
    return _sparse(pixels, np.maximum(covered, 0) / scale, old)


def _filtered(old: int, new: int, scale: Any, shift: Any, name: str, antialias: bool) -> Any:
    radius, weigh = _FILTERS[name]
    step = 1 / scale
    stretch = max(step, 1) if antialias else 1
    reach = min(radius * stretch, old)
    centres = (np.arange(*checked_shape([new], INT64)).astype(FLOAT32) + 0.5) * step - step * shift
    first = np.maximum(np.ceil(centres - reach - 0.5), 0)
    pixels = _spans(first, min(2 * math.ceil(reach) + 1, old))
    weights = weigh(abs((pixels + 0.5 - centres[:, None]) * (1 / stretch)))
    counts = (pixels < old) & ((centres >= 0) & (centres <= old))[:, None]
    return _sparse(pixels, _normalized(np.where(counts, weights, 0)), old)


def _cubic(a: float, x: Any) -> Any:
    """Keys's cubic, whose slope one pixel out is `a`."""
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _mitchell(x: Any) -> Any:
    near, far = (7 / 6 * x - 2) * x * x + 8 / 9, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _lanczos(radius: int, x: Any) -> Any:
    return np.where(x > radius, 0, np.sinc(x) * np.sinc(x / radius))


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[float, Callable[[Any], Any]]] = {
    "lanczos1": (1, partial(_lanczos, 1)),
    "lanczos3": (3, partial(_lanczos, 3)),
    "lanczos5": (5, partial(_lanczos, 5)),
    "gaussian": (1.5, lambda x: np.where(x < 1.5, np.exp(-2 * x * x), 0)),
    "box": (1, lambda x: (np.sign(0.5 - x) + 1) / 2),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, partial(_cubic, -0.5)),
    "mitchellcubic": (2, _mitchell),
}
