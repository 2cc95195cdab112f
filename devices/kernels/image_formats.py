"""Reading PNG, JPEG, GIF and BMP files to the pixels that TensorFlow gives.

JPEG goes through simplejpeg, which unlike Pillow can pair the fast DCT with smooth upsampling, as
TensorFlow does by default. Every reader gives pixels with their channels last.
"""

import importlib
import io
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from devices.dtypes import UINT8, UINT16, UINT32
from devices.errors import Error, invalid, missing_extra
from devices.shapes import checked_shape

MAX_PIXELS = 1 << 26  # In a file, over all its frames.

_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "PNG", b"\xff\xd8\xff": "JPEG", b"GIF8": "GIF", b"BM": "BMP"}
_PALETTE = 3  # One of PNG's colour types.
_LUMA = np.array([9797, 19234, 3737], UINT32)  # libpng's shares of red, green and blue in 2**15.


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as missing:
        raise missing_extra("Image files need", "image", missing) from missing


def format_of(data: bytes) -> str:
    for signature, name in _SIGNATURES.items():
        if data.startswith(signature):
            return name
    raise invalid(f"This is no PNG, JPEG, GIF or BMP file: it starts with {data[:8]!r}.")


def read_png(data: bytes, channels: int) -> Any:
    """uint16 if the file has 16 bits a sample, or else uint8. No `channels` means the file's."""
    with _reading("PNG"):
        image = _open_png(data)
        _check_size(image.height, image.width)
        _check_chunks(data)
        depth, color_type = data[24:26]
        key = image.info.get("transparency")
        if color_type == _PALETTE:
            pixels = np.asarray(image.convert("RGB" if key is None else "RGBA"))
        elif depth == 16 and color_type:
            pixels = _deep_pixels(data)
        else:
            pixels = np.atleast_3d(image.convert("L") if depth == 1 else image)

    channels = channels or pixels.shape[-1]
    color, alpha = np.split(pixels, [3 if pixels.shape[-1] > 2 else 1], -1)
    if channels % 2 == 0 and not alpha.size:
        if key is None:  # With under 8 bits this is not quite opaque, in TensorFlow too.
            alpha = np.full_like(color[..., :1], 2**depth - 1)
        else:
            key = np.multiply(key, 255 // (2**depth - 1) if depth in (2, 4) else 1)
            alpha = (color != key).any(-1, keepdims=True) * ~color.dtype.type(0)
    if channels > 2 and color.shape[-1] == 1:
        color = color.repeat(3, -1)
    elif channels <= 2 and color.shape[-1] == 3:
        color = _grey(color, 0.45455 if "srgb" in image.info else image.info.get("gamma", 1))
    return color if channels % 2 else np.concatenate([color, alpha], -1)


def jpeg_shape(data: bytes) -> tuple[int, int, int]:
    with _reading("JPEG"):
        height, width, colors, _ = library("simplejpeg").decode_jpeg_header(data, strict=False)
    return height, width, {"Gray": 1, "CMYK": 4, "YCCK": 4}.get(colors, 3)


def read_jpeg(
    data: bytes,
    channels: int,
    ratio: int = 1,
    *,
    fast_dct: bool = True,
    smooth: bool = True,
    recover: bool = False,
) -> Any:
    height, width, stored = jpeg_shape(data)
    _check_size(height, width)
    if channels == 4 or (channels, stored) == (1, 4):
        raise invalid(f"A JPEG of {stored} channels does not decode to {channels}.")
    if not recover and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        raise invalid("The JPEG file is cut short: its last scan has no end.")
    with _reading("JPEG"):
        pixels = library("simplejpeg").decode_jpeg(
            data,
            "CMYK" if stored == 4 else "GRAY" if (channels or stored) == 1 else "RGB",
            fastdct=fast_dct,
            fastupsample=not smooth,
            min_height=-(-height // ratio) if ratio > 1 else 0,
            min_width=-(-width // ratio) if ratio > 1 else 0,
            strict=False,
        )
    if stored < 4:
        return pixels
    light = pixels if b"\xff\xee\0\x0eAdobe" in data else ~pixels  # Adobe stores inks inverted.
    return (light[..., :3].astype(UINT16) * light[..., 3:] // 255).astype(UINT8)


def read_gif(data: bytes, *, all_frames: bool = True) -> Any:
    """RGB frames, each drawn over those before it."""
    with _reading("GIF"):
        width, height = struct.unpack_from("<HH", data, 6)
        _check_size(height, width)
        image = library("PIL.GifImagePlugin").GifImageFile(io.BytesIO(data))
        count = image.n_frames if all_frames else 1
        _check_size(count, image.height, image.width)
        frames = np.zeros((count, image.height, image.width, 3), UINT8)
        for index in range(count):
            image.seek(index)
            drawn = np.asarray(image.convert("RGBA"))
            frames[index] = np.where(drawn[..., 3:], drawn[..., :3], frames[index - 1])
    return frames


def read_bmp(data: bytes, channels: int) -> Any:
    """Decode a BMP. As in TensorFlow, it is taken to be uncompressed, and to have no palette."""
    with _reading("BMP"):
        start, width, height, bits = struct.unpack_from("<i4xii2xH2x", data, 10)
    if bits not in (8, 24, 32) or channels == 1:
        raise invalid(f"Cannot decode a BMP of {bits} bits a pixel to {channels} channels.")
    _check_size(abs(height), width)
    stored = bits // 8
    row_size = -(-width * stored // 4) * 4
    if start < 0 or len(data) != start + abs(height) * row_size:
        raise invalid(f"A BMP file of {len(data)} bytes cannot be {width} by {abs(height)} pixels.")
    rows = np.frombuffer(data, UINT8, offset=start).reshape(-1, row_size)[:, : width * stored]
    pixels = rows.reshape(-1, width, stored)[:: -1 if height > 0 else 1]
    rgba = np.full((*pixels.shape[:2], 4), 255, UINT8)
    rgba[..., :3] = pixels[..., 2::-1]
    if stored == 4:
        rgba[..., 3] = pixels[..., 3]
    return rgba[..., : channels or stored]


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as failure:  # Pillow reports damage with a dozen unrelated types.
        raise invalid(f"The {kind} file is damaged: {failure}") from failure


def _check_size(*sizes: int) -> None:
    if min(sizes) < 1 or math.prod(sizes) > MAX_PIXELS:
        raise invalid(
            f"The image claims {' by '.join(map(str, sizes))} pixels, and must have from 1 to "
            f"{MAX_PIXELS:,}."
        )
    checked_shape((*sizes, 4), UINT16)


def _check_chunks(data: bytes) -> None:
    """Pillow neither checks the pixels' checksums, nor minds a PNG that has no end."""
    start, kind = 8, b""
    while kind != b"IEND":
        end = start + 8 + int.from_bytes(data[start : start + 4])
        if end + 4 > len(data):
            raise invalid("The PNG file is cut short: it has no IEND chunk.")
        kind, checksum = data[start + 4 : start + 8], int.from_bytes(data[end : end + 4])
        is_critical = kind[:1].isupper()
        if is_critical and zlib.crc32(data[start + 4 : end]) != checksum:
            raise invalid(f"The PNG file is damaged: its chunk {kind!r} fails its checksum.")
        start = end + 4


def _open_png(data: bytes) -> Any:
    return library("PIL.PngImagePlugin").PngImageFile(io.BytesIO(data))


def _deep_pixels(data: bytes) -> Any:
    """Pillow keeps one byte of each sample of a PNG with several channels. So read it twice."""

    def read_as(layout: str) -> Any:
        image = _open_png(data)
        image.tile = [tile._replace(args=layout) for tile in image.tile]
        return np.asarray(image)

    bands = {2: "RGB", 4: "LA", 6: "RGBA"}[data[25]]
    if bands == "LA":
        return read_as("RGBA").view(">u2").astype(UINT16)
    return read_as(f"{bands};16B").astype(UINT16) << 8 | read_as(f"{bands};16L")


def _grey(rgb: Any, gamma: float) -> Any:
    """Convert to grey as libpng does: in linear light if there is a gamma, with its rounding."""
    white = np.iinfo(rgb.dtype).max
    if gamma <= 0 or abs(gamma - 1) <= 0.05:
        rounding = 1 << 14 if rgb.dtype == UINT16 else 0
        return ((rgb @ _LUMA + rounding) >> 15).astype(rgb.dtype)[..., None]
    levels = np.arange(white + 1) / white
    to_linear, from_linear = np.rint(white * levels ** [[1 / gamma], [gamma]]).astype(rgb.dtype)
    grey = from_linear[(to_linear[rgb] @ _LUMA + (1 << 14)) >> 15, None]
    return np.where((rgb == rgb[..., :1]).all(-1, keepdims=True), rgb[..., :1], grey)


def write_png(pixels: Any, compression: int) -> bytes:
    """Pillow cannot write 16-bit colour, and a PNG is only three chunks."""
    height, width, channels = pixels.shape
    rows = pixels.astype(pixels.dtype.newbyteorder(">"), order="C").reshape(height, -1).view(UINT8)
    filtered = np.full((height, 1 + rows.shape[1]), 2, UINT8)  # Filter 2: less the row above.
    filtered[:, 1:] = rows
    filtered[1:, 1:] -= rows[:-1]
    color_type = (0, 4, 2, 6)[channels - 1]
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, color_type),
        b"IDAT" + zlib.compress(filtered.tobytes(), compression),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
