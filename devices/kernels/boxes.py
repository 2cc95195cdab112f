"""Rectangles of whole pixels in images: drawing their outlines, and cutting them out."""

from typing import Annotated, Any, Literal

import numpy as np

from devices.dtypes import FLOAT32, FLOATS, INT64
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.operands import check_rank, check_shape, zeros

# TensorFlow's ten colours, in halves of full red, green and blue.
_HALVES = "220 002 200 020 101 110 100 001 022 202"
_COLORS = np.array([[*map(int, color), 2] for color in _HALVES.split()], FLOAT32) / 2


@kernel("DrawBoundingBoxes", shaped_by="", T=FLOATS)
def draw_bounding_boxes(images: Tensor[T], boxes: Tensor[np.float32], /) -> Tensor[T]:
    return draw_bounding_boxes_v2(images, boxes, _COLORS)


@kernel("DrawBoundingBoxesV2", shaped_by="", T=FLOATS)
def draw_bounding_boxes_v2(
    images: Tensor[T], boxes: Tensor[np.float32], colors: Tensor[np.float32], /
) -> Tensor[T]:
    check_rank(images, 4, "images")
    check_rank(boxes, 3, "boxes")
    check_rank(colors, 2, "colors")
    batch, height, width, depth = images.shape
    check_shape(boxes, (batch, boxes.shape[1], 4), "boxes")
    if depth not in (1, 3, 4) or colors.shape[1] < depth:
        raise invalid(f"Images must have 1, 3 or 4 channels, and colours as many, not {depth}.")
    if not len(colors):
        colors = _COLORS
    if depth == 1 and colors is _COLORS:
        colors = np.ones_like(colors)
    corners = (boxes * np.array([height - 1, width - 1] * 2, FLOAT32)).astype(INT64)
    drawn = images.copy()
    for image, own in zip(drawn, corners.tolist(), strict=True):
        for number, (top, left, bottom, right) in enumerate(own):
            if max(top, 0) > bottom or max(left, 0) > right:
                continue
            color = colors[number % len(colors), :depth]
            rows, columns = slice(max(top, 0), bottom + 1), slice(max(left, 0), right + 1)
            image[[y for y in (top, bottom) if 0 <= y < height], columns] = color
            image[rows, [x for x in (left, right) if 0 <= x < width]] = color
    return drawn


def _glimpses(
    images: Any,
    size: Any,
    offsets: Any,
    always_centred: bool,
    *,
    centered: bool = True,
    normalized: bool = True,
    uniform_noise: bool = True,
    noise: Literal["", "uniform", "gaussian", "zero"] = "uniform",
) -> Any:
    """A window from each image. The first version always puts its centre at the offset."""
    check_rank(images, 4, "input")
    check_shape(size, (2,), "size")
    check_shape(offsets, (len(images), 2), "offsets")
    if uniform_noise and noise not in ("", "uniform"):
        raise invalid(f"Attr 'uniform_noise' must be false if 'noise' is {noise!r}.")
    noise = noise or ("uniform" if uniform_noise else "gaussian")
    glimpses = zeros((len(images), *size, images.shape[3]), FLOAT32)
    extent = np.float32(images.shape[1:3])
    starts = offsets * extent if normalized else offsets
    if centered:
        starts = (starts / 2 if normalized or always_centred else starts) + extent / 2
    if always_centred or (normalized and centered):
        starts = starts - size.astype(FLOAT32) / 2
    for image, glimpse, start in zip(images, glimpses, starts.astype(INT64).tolist(), strict=True):
        lengths = size.tolist()
        window = (slice(max(at, 0), max(at + n, 0)) for at, n in zip(start, lengths, strict=True))
        part = image[*window]
        if part.shape != glimpse.shape and noise != "zero" and image.size:
            glimpse[...] = _noise(image, glimpse.shape, noise)
        top, left = (max(-at, 0) for at in start)
        glimpse[top : top + part.shape[0], left : left + part.shape[1]] = part
    return glimpses


def _noise(image: Any, shape: tuple[int, ...], kind: str) -> Any:
    """Values like the image's own, for what lies beyond its edges."""
    rng, pixels = np.random.default_rng(), image.reshape(-1, shape[-1])
    if kind == "uniform":
        return pixels.min() + rng.random(shape) * np.ptp(pixels)
    values = pixels.mean(0) + rng.standard_normal(shape) * pixels.std(0)
    return values.clip(pixels.min(0), pixels.max(0))


def _declare_glimpse(name: str, always_centred: bool) -> None:
    @kernel(name, outputs="glimpse", shaped_by="size")
    def extract_glimpse(
        input: Tensor[np.float32],
        size: Tensor[np.int32],
        offsets: Tensor[np.float32],
        /,
        **attrs: Annotated[Any, _glimpses],
    ) -> Tensor[np.float32]:
        return _glimpses(input, size, offsets, always_centred, **attrs)


_declare_glimpse("ExtractGlimpse", always_centred=True)
_declare_glimpse("ExtractGlimpseV2", always_centred=False)
