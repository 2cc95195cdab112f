"""Reading images at positions that tensors give: crops of boxes, and projective warps."""

import itertools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from devices.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, REALS, DType
from devices.errors import Code, Error, invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.operands import Ints, check_rank, check_shape, scalar
from devices.kernels.resize import checked_size
from devices.kernels.segments import combine_rows
from devices.kernels.type_attrs import dtype
from devices.shapes import checked_shape

Interpolation: TypeAlias = Literal["NEAREST", "BILINEAR"]
Method: TypeAlias = Literal["bilinear", "nearest"]
FillMode: TypeAlias = Literal["CONSTANT", "REFLECT", "WRAP", "NEAREST"]


@kernel("CropAndResize", outputs="crops", shaped_by="crop_size", T=REALS)
def crop_and_resize(
    image: Tensor[T],
    boxes: Tensor[np.float32],
    box_ind: Tensor[np.int32],
    crop_size: Tensor[np.int32],
    /,
    *,
    method: Method = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor[np.float32]:
    check_rank(image, 4, "image")
    channels = image.shape[-1]
    shape = checked_shape((box_ind.size, *checked_size(crop_size, "crop_size"), channels), FLOAT32)
    grid = _Grid(image.shape, boxes, box_ind, shape)
    if not all(shape):
        return np.zeros(shape, FLOAT32)
    y, x, read = grid.y, grid.x, grid.reader(image)
    if method == "nearest":
        crops = read(_rounded(y), _rounded(x))
    else:
        top, bottom, left, right = np.floor(y), np.ceil(y), np.floor(x), np.ceil(x)
        # A weight for each channel too, as broadcasting along a few channels is slow.
        across = (x - left).repeat(channels).reshape(-1, 1, *shape[2:])
        upper = _blend(read(top, left), read(top, right), across)
        lower = _blend(read(bottom, left), read(bottom, right), across)
        crops = _blend(upper, lower, (y - top)[:, :, None, None])
    return grid.fill_outside(crops, extrapolation_value)


@kernel("CropAndResizeGradImage", shaped_by="image_size", T=FLOATS)
def crop_and_resize_grad_image(
    grads: Tensor[np.float32],
    boxes: Tensor[np.float32],
    box_ind: Tensor[np.int32],
    image_size: Tensor[np.int32],
    /,
    *,
    T: DType,
    method: Method = "bilinear",
) -> Tensor[T]:
    check_shape(image_size, (4,), "image_size")
    shape = checked_shape(image_size.tolist(), FLOAT32)
    grid = _Grid(shape, boxes, box_ind, grads.shape)
    dy, dx = grid.fill_outside(grads.copy(), 0), np.zeros(shape, FLOAT32)
    rows, columns = _shares(grid.y, method), _shares(grid.x, method)
    for (y, down), (x, across) in itertools.product(rows, columns):
        shares = dy * (down[:, :, None] * across[:, None])[..., None]
        dx += combine_rows(np.add, shares, grid.places(y, x), math.prod(shape[:3])).reshape(shape)
    return dx.astype(T, copy=False)


@kernel("CropAndResizeGradBoxes", shaped_by="", T=REALS)
def crop_and_resize_grad_boxes(
    grads: Tensor[np.float32],
    image: Tensor[T],
    boxes: Tensor[np.float32],
    box_ind: Tensor[np.int32],
    /,
    *,
    method: Literal["bilinear"] = "bilinear",
) -> Tensor[np.float32]:
    check_rank(image, 4, "image")
    grid = _Grid(image.shape, boxes, box_ind, grads.shape)
    dy, read = grid.fill_outside(grads.copy(), 0), grid.reader(image)
    (top, above), (bottom, below) = _shares(grid.y, "bilinear")
    (left, before), (right, after) = _shares(grid.x, "bilinear")
    a, b, c, d = (
        (read(y, x) * dy).sum(-1) for y, x in itertools.product((top, bottom), (left, right))
    )
    by_row = ((c - a) * before[:, None] + (d - b) * after[:, None]).sum(2)
    by_column = ((b - a) * above[:, :, None] + (d - c) * below[:, :, None]).sum(1)
    y1, y2 = _to_ends(by_row, image.shape[1])
    x1, x2 = _to_ends(by_column, image.shape[2])
    return np.stack([y1, x1, y2, x2], 1, dtype=FLOAT32)


class _Grid:
    """Where the rows and the columns of each crop lie in a batch of images."""

    def __init__(self, images: Ints, boxes: Any, box_ind: Any, crops: Ints) -> None:
        batch, height, self._width, channels = images
        if not height or not self._width:
            raise invalid(f"Cannot crop empty images, of shape {list(images)}.")
        if boxes.size or box_ind.size:
            check_rank(box_ind, 1, "box_ind")
            check_shape(boxes, (len(box_ind), 4), "boxes")
        if len(crops) != 4 or crops[::3] != (box_ind.size, channels) or 0 in crops[1:3]:
            raise invalid(
                f"{box_ind.size} crops of {list(images)} can't have the shape {[*crops]}."
            )
        checked_shape(crops[:-1], INT64)
        if box_ind.size and (box_ind.min() < 0 or box_ind.max() >= batch):
            raise Error(Code.OUT_OF_RANGE, f"Input 'box_ind' has values outside [0, {batch}).")
        if not np.isfinite(boxes).all():
            raise invalid("Input 'boxes' holds NaN or infinity.")
        boxes = boxes.reshape(-1, 4)
        self.y, self._y_outside = _spaced(boxes[:, 0:1], boxes[:, 2:3], crops[1], height)
        self.x, self._x_outside = _spaced(boxes[:, 1:2], boxes[:, 3:4], crops[2], self._width)
        self._first_rows = box_ind.reshape(-1, 1).astype(INT64) * height

    def places(self, rows: Any, columns: Any) -> Any:
        """For each pixel of the crops, the number of the images' pixel in its row and column."""
        starts = (self._first_rows + rows.astype(INT64)) * self._width
        return starts[:, :, None] + columns.astype(INT64)[:, None]

    def reader(self, images: Any) -> Callable[[Any, Any], Any]:
        pixels = images.reshape(math.prod(images.shape[:3]), images.shape[3])
        return lambda y, x: pixels.take(self.places(y, x), 0).astype(FLOAT32, copy=False)

    def fill_outside(self, crops: Any, value: float) -> Any:
        crops[self._y_outside] = crops.swapaxes(1, 2)[self._x_outside] = value
        return crops


def _shares(positions: Any, method: Method) -> list[tuple[Any, Any]]:
    """The pixels that each position is read from, with their weights."""
    if method == "nearest":
        return [(_rounded(positions), np.ones_like(positions))]
    floor = np.floor(positions)
    return [(floor, 1 - (positions - floor)), (np.ceil(positions), positions - floor)]


def _to_ends(slopes: Any, size: int) -> tuple[Any, Any]:
    """From the gradient of each position in a box to those of the box's two ends."""
    count = slopes.shape[1]
    along = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
    return slopes @ (1 - along) * (size - 1), slopes @ along * (size - 1)


@kernel(
    "ImageProjectiveTransformV3",
    outputs="transformed_images",
    shaped_by="output_shape",
    dtype=REALS,
)
def projective_transform(
    images: Tensor[dtype],
    transforms: Tensor[np.float32],
    output_shape: Tensor[np.int32],
    fill_value: Tensor[np.float32],
    /,
    *,
    interpolation: Interpolation,
    fill_mode: FillMode = "CONSTANT",
) -> Tensor[dtype]:
    check_rank(images, 4, "images")
    batch, height, width, channels = images.shape
    check_shape(transforms, (1 if transforms.shape == (1, 8) else batch, 8), "transforms")
    shape = checked_shape((batch, *checked_size(output_shape, "output_shape"), channels), FLOAT64)
    fill = scalar(fill_value, "fill_value").astype(images.dtype)
    if not images.size:
        return np.full(shape, fill)

    rows, columns = np.arange(shape[1], dtype=FLOAT32)[:, None], np.arange(shape[2], dtype=FLOAT32)
    t = transforms.T[:, :, None, None]
    depth = t[6] * columns + t[7] * rows + 1
    x = _folded((t[0] * columns + t[1] * rows + t[2]) / depth, width, fill_mode)
    y = _folded((t[3] * columns + t[4] * rows + t[5]) / depth, height, fill_mode)
    x[depth == 0] = y[depth == 0] = -2  # Far enough out to read only the fill.
    pixels = np.concatenate([images.reshape(-1, channels), np.full((1, channels), fill)])
    starts = np.arange(batch)[:, None, None] * (height * width)

    def read(y: Any, x: Any) -> Any:
        is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        places = starts + (y.astype(INT64) * width + x.astype(INT64))
        return pixels.take(np.where(is_inside, places, -1), 0)

    if interpolation == "NEAREST":
        return read(_rounded(y), _rounded(x))
    top, left = np.floor(y), np.floor(x)
    upper, lower = (
        (left + 1 - x)[..., None] * read(row, left).astype(FLOAT32, copy=False)
        + (x - left)[..., None] * read(row, left + 1).astype(FLOAT32, copy=False)
        for row in (top, top + 1)
    )
    warped = (top + 1 - y)[..., None] * upper + (y - top)[..., None] * lower
    return warped.astype(images.dtype, copy=False)


@kernel(
    "ImageProjectiveTransformV2",
    outputs="transformed_images",
    shaped_by="output_shape",
    dtype=REALS,
)
def projective_transform_v2(
    images: Tensor[dtype],
    transforms: Tensor[np.float32],
    output_shape: Tensor[np.int32],
    /,
    **attrs: Annotated[Any, projective_transform],
) -> Tensor[dtype]:
    return projective_transform(images, transforms, output_shape, np.float32(0), **attrs)


def _spaced(start: Any, end: Any, count: int, size: int) -> tuple[Any, Any]:
    """For each box, `count` positions within an axis of `size`; and which really lie outside."""
    last = size - 1
    if count > 1:
        step = (end - start) * last / (count - 1)
        positions = start * last + np.arange(count, dtype=FLOAT32) * step
    else:
        positions = ((start + end).astype(FLOAT64) * (last / 2)).astype(FLOAT32)
    is_inside = (positions >= 0) & (positions <= last)
    return np.where(is_inside, positions, 0), ~is_inside


def _rounded(positions: Any) -> Any:
    """Halves round away from zero."""
    return np.trunc(positions.astype(FLOAT64) + np.copysign(0.5, positions))


def _blend(start: Any, end: Any, weights: Any) -> Any:
    """Overwrites `end`."""
    end -= start
    end *= weights
    end += start
    return end


def _folded(x: Any, size: int, fill_mode: FillMode) -> Any:
    """Bring the positions that are off an axis onto it, unless a constant fills them."""
    if fill_mode == "CONSTANT":
        return x
    if fill_mode == "REFLECT":
        x = np.fmod(x, 2 * size)
        x = np.where(x < -size, x + 2 * size, np.where(x < 0, -x - 1, x))
        x = np.where(x >= size, 2 * size - x - 1, x)
    elif fill_mode == "WRAP" and size > 1:
        # TensorFlow counts the turns in lengths of size - 1, but takes off whole sizes.
        turns = np.trunc(x / (size - 1)) - (x < 0)
        x = np.where(x == size - 1, x, x - size * turns)
    return x.clip(0, size - 1)
