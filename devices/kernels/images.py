"""Decoding and encoding image files. As in TensorFlow, most decoders take any of the formats."""

import io
import struct
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from devices.dtypes import FLOAT32, INDICES, INT32, STRING, UINT8, UINT16, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.image_formats import (
    format_of,
    jpeg_shape,
    library,
    read_bmp,
    read_gif,
    read_jpeg,
    read_png,
    write_png,
)
from devices.kernels.operands import check_min_rank, check_rank, check_shape, scalar
from devices.kernels.type_attrs import dtype, output_type

DctMethod: TypeAlias = Literal["", "INTEGER_FAST", "INTEGER_ACCURATE"]

_JFIF_DENSITY = slice(13, 18)  # Where a JPEG file keeps its unit, and its pixels to the unit.


@kernel("DecodeImage", outputs="image", dtype={UINT8, UINT16, FLOAT32})
def decode_image(
    contents: Tensor[bytes],
    /,
    *,
    channels: int = 0,
    dtype: DType = UINT8,
    expand_animations: bool = True,
) -> Tensor[dtype]:
    data, kind = _file(contents, "PNG JPEG GIF BMP", channels)
    if kind == "GIF":
        frames = _frames(data, channels, all_frames=expand_animations)
        return _converted(frames if expand_animations else frames[0], dtype, kind)
    return _converted(_still(data, kind, channels), dtype, kind)


@kernel("DecodePng", outputs="image", dtype={UINT8, UINT16})
def decode_png(
    contents: Tensor[bytes], /, *, channels: int = 0, dtype: DType = UINT8
) -> Tensor[dtype]:
    data, kind = _file(contents, "PNG JPEG GIF", channels)
    return _converted(_still(data, kind, channels), dtype, kind)


@kernel("DecodeJpeg", outputs="image")
def decode_jpeg(
    contents: Tensor[bytes],
    /,
    *,
    channels: int = 0,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    acceptable_fraction: float = 1.0,
    dct_method: DctMethod = "",
) -> Tensor[np.uint8]:
    if ratio not in (1, 2, 4, 8):
        raise invalid(f"Attr 'ratio' must be 1, 2, 4 or 8, not {ratio}.")
    data, kind = _file(contents, "PNG JPEG GIF", channels)
    if kind != "JPEG":
        return _converted(_still(data, kind, channels), UINT8, kind)
    return read_jpeg(
        data,
        channels,
        ratio,
        fast_dct=dct_method != "INTEGER_ACCURATE",
        smooth=fancy_upscaling,
        recover=try_recover_truncated,
    )


@kernel("DecodeAndCropJpeg", outputs="image")
def decode_and_crop_jpeg(
    contents: Tensor[bytes], crop_window: Tensor[np.int32], /, **attrs: Annotated[Any, decode_jpeg]
) -> Tensor[np.uint8]:
    _file(contents, "JPEG")
    check_shape(crop_window, (4,), "crop_window")
    image = decode_jpeg(contents, **attrs)
    top, left, height, width = window = crop_window.tolist()
    crop = image[top : top + height, left : left + width]
    if min(top, left) < 0 or not crop.size or crop.shape[:2] != (height, width):
        raise invalid(f"The window {window} is not within an image of shape {list(image.shape)}.")
    return crop


@kernel("DecodeGif", outputs="image")
def decode_gif(contents: Tensor[bytes], /) -> Tensor[np.uint8]:
    data, kind = _file(contents, "PNG JPEG GIF")
    return read_gif(data) if kind == "GIF" else _converted(_still(data, kind, 3), UINT8, kind)[None]


@kernel("DecodeBmp", outputs="image")
def decode_bmp(contents: Tensor[bytes], /, *, channels: int = 0) -> Tensor[np.uint8]:
    return _still(*_file(contents, "BMP", channels), channels)


@kernel("ExtractJpegShape", outputs="image_shape", output_type=INDICES)
def extract_jpeg_shape(
    contents: Tensor[bytes], /, *, output_type: DType = INT32
) -> Tensor[output_type]:
    data, _ = _file(contents, "JPEG")
    return np.array(jpeg_shape(data), output_type)


@kernel("EncodePng", outputs="contents", shaped_by="", T={UINT8, UINT16})
def encode_png(image: Tensor[T], /, *, compression: int = -1) -> Tensor[bytes]:
    check_min_rank(image, 3, "image")
    if not image.size or image.shape[-1] > 4:
        raise invalid(f"A PNG has pixels of 1 to 4 channels, not the shape {list(image.shape)}.")
    if not -1 <= compression <= 9:
        raise invalid(f"Attr 'compression' must be from -1 to 9, not {compression}.")
    files = [write_png(pixels, compression) for pixels in image.reshape(-1, *image.shape[-3:])]
    return np.array(files, STRING).reshape(image.shape[:-3])


@kernel("EncodeJpeg", outputs="contents", shaped_by="")
def encode_jpeg(
    image: Tensor[np.uint8],
    /,
    *,
    format: Literal["", "grayscale", "rgb"] = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: Literal["in", "cm"] = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: bytes = b"",
) -> Tensor[bytes]:
    check_rank(image, 3, "image")
    channels = image.shape[-1]
    fits = channels in {"": (1, 3), "grayscale": (1,), "rgb": (3,)}[format]
    if not fits or not image.size or max(image.shape) > 65500:
        raise invalid(f"No {format or 'grayscale or rgb'} JPEG has the shape {list(image.shape)}.")
    if not 0 <= quality <= 100:
        raise invalid(f"The quality must be from 0 to 100, not {quality}.")
    file = io.BytesIO()
    library("PIL.Image").fromarray(image if channels == 3 else image[..., 0]).save(
        file,
        "JPEG",
        quality=quality,
        progressive=progressive,
        optimize=optimize_size,
        subsampling="4:2:0" if chroma_downsampling and channels == 3 else "4:4:4",
        xmp=xmp_metadata,
    )
    unit = 1 if density_unit == "in" else 2
    density = struct.pack(">BHH", unit, x_density % 2**16, y_density % 2**16)
    file.getbuffer()[_JFIF_DENSITY] = density
    return np.array(file.getvalue(), STRING)


@kernel("EncodeJpegVariableQuality", outputs="contents", shaped_by="")
def encode_jpeg_at_quality(images: Tensor[np.uint8], quality: Tensor[np.int32], /) -> Tensor[bytes]:
    return encode_jpeg(images, quality=int(scalar(quality, "quality")))


def _file(contents: Any, accepted: str, channels: int = 0) -> tuple[bytes, str]:
    """The file's bytes and its format."""
    if channels not in (0, 1, 3, 4):
        raise invalid(f"Attr 'channels' must be 0, 1, 3 or 4, not {channels}.")
    data = scalar(contents, "contents").item()
    if (kind := format_of(data)) not in accepted.split():
        raise invalid(f"This op cannot decode a {kind} file. Use DecodeImage.")
    return data, kind


def _still(data: bytes, kind: str, channels: int) -> Any:
    if kind != "GIF":
        return {"PNG": read_png, "JPEG": read_jpeg, "BMP": read_bmp}[kind](data, channels)
    if len(frames := _frames(data, channels, all_frames=True)) > 1:
        raise invalid(f"This GIF has {len(frames)} frames. Use DecodeGif or DecodeImage.")
    return frames[0]


def _frames(data: bytes, channels: int, *, all_frames: bool) -> Any:
    if channels not in (0, 3):
        raise invalid(f"A GIF decodes to 3 channels, not {channels}.")
    return read_gif(data, all_frames=all_frames)


def _converted(pixels: Any, dtype: DType, kind: str) -> Any:
    if pixels.dtype == dtype:
        return pixels
    if dtype == UINT8:
        return (pixels >> 8).astype(UINT8)
    if dtype == FLOAT32 and kind != "PNG":
        return pixels * np.float32(1 / 255)
    if pixels.dtype == UINT8:  # Only a PNG's white becomes the largest uint16.
        pixels = pixels * np.uint16(257 if kind == "PNG" else 256)
    return pixels if dtype == UINT16 else pixels * np.float32(1 / 65535)
