"""Strings to code points and back."""

import codecs
import re
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from devices.dtypes import INDICES, INT64, DType
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.characters import SURROGATES, decode, is_malformed, utf8_widths
from devices.kernels.operands import check_rank
from devices.kernels.texts import checked_splits, lengths, listed, splits_of, strings
from devices.kernels.type_attrs import Tsplits

Errors: TypeAlias = Literal["strict", "replace", "ignore"]
Encoding: TypeAlias = Literal["UTF-8", "UTF-16-BE", "UTF-32-BE"]

# Python's codecs for sets of characters, and not those for escapes, domain names and the like.
_CHARSETS = re.compile(r"utf-(8|(16|32)(-[bl]e)?)|ascii|(iso8859|cp|koi8|mac|euc|gb|big5|shift).*")


@lru_cache(64)
def _codec(encoding: str) -> str:
    with suppress(LookupError, ValueError):
        if _CHARSETS.fullmatch(name := codecs.lookup(encoding).name):
            return "cp932" if name == "shift_jis" else name  # ICU's is the one of Windows.
    raise invalid(f"The encoding {encoding!r:.80} is unknown.")


def _decode(items: list[bytes], codec: str) -> tuple[Any, Any]:
    """All the code points, with marks for malformed bytes, and the row splits."""
    if codec in ("utf-16", "utf-32"):  # Without a byte order mark, ICU reads these as big-endian.
        marks = "\ufeff".encode(f"{codec}-be"), "\ufeff".encode(f"{codec}-le")
        items = [item if item.startswith(marks) else marks[0] + item for item in items]
    return decode(items, codec)


def _mend(points: Any, splits: Any, bad: Any, errors: Errors, replacement: int) -> tuple[Any, Any]:
    """Replace or drop the bad code points."""
    if not 0 <= replacement <= 0x10FFFF:
        raise invalid(f"Attr 'replacement_char' is {replacement}, which is no code point.")
    if not bad.any():
        return points, splits
    if errors == "ignore":
        return points[~bad], splits_of(~bad)[splits]
    # A control character is replaced even so.
    if errors == "strict" and (malformed := is_malformed(points)).any():
        row = splits.searchsorted(malformed.argmax(), "right") - 1
        raise invalid(f"String {row} is not valid Unicode, and attr 'errors' is 'strict'.")
    return np.where(bad, replacement, points), splits


def _unwanted(points: Any, controls_too: bool) -> Any:
    return is_malformed(points) | (points < 0x20) if controls_too else is_malformed(points)


def _encode(points: Any, splits: Any, encoding: Encoding) -> Any:
    whole = points.tobytes().decode("utf-32-le", "replace")
    return strings([whole[start:end].encode(encoding) for start, end in pairwise(splits.tolist())])


def _decoded(
    input: Any,
    with_offsets: bool,
    *,
    input_encoding: str,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: DType = INT64,
) -> tuple[Any, ...]:
    codec = _codec(input_encoding)
    points, splits = _decode(listed(input), codec)
    bad, more = _unwanted(points, replace_control_characters), []
    if with_offsets:
        ends = splits_of(_widths(points, codec))
        offsets = ends[:-1] - ends[splits[:-1]].repeat(np.diff(splits))
        more = [offsets[~bad] if errors == "ignore" else offsets]
    points, splits = _mend(points, splits, bad, errors, replacement_char)
    return splits.astype(Tsplits, copy=False), points, *more


@kernel("UnicodeDecode", outputs="row_splits char_values", Tsplits=INDICES)
def unicode_decode(
    input: Tensor[bytes], /, **attrs: Annotated[Any, _decoded]
) -> tuple[Tensor[Tsplits], Tensor[np.int32]]:
    return _decoded(input, False, **attrs)


@kernel(
    "UnicodeDecodeWithOffsets",
    outputs="row_splits char_values char_to_byte_starts",
    Tsplits=INDICES,
)
def unicode_decode_with_offsets(
    input: Tensor[bytes], /, **attrs: Annotated[Any, _decoded]
) -> tuple[Tensor[Tsplits], Tensor[np.int32], Tensor[np.int64]]:
    return _decoded(input, True, **attrs)


def _widths(points: Any, codec: str) -> Any:
    """How many bytes each code point was decoded from."""
    if codec == "utf-8":
        return utf8_widths(points)
    distinct, places = np.unique(points, return_inverse=True)
    encoded = [chr(point).encode(codec, "replace") for point in distinct.tolist()]
    widths = lengths(encoded)[places] - len("".encode(codec))
    return np.where(is_malformed(points), points - SURROGATES, widths)


@kernel("UnicodeEncode", shaped_by="", Tsplits=INDICES)
def unicode_encode(
    input_values: Tensor[np.int32],
    input_splits: Tensor[Tsplits],
    /,
    *,
    errors: Errors = "replace",
    output_encoding: Encoding,
    replacement_char: int = 0xFFFD,
) -> Tensor[bytes]:
    check_rank(input_values, 1, "input_values")
    checked_splits(input_splits, input_values.size, "input_splits")
    bad = is_malformed(input_values)
    return _encode(
        *_mend(input_values, input_splits, bad, errors, replacement_char), output_encoding
    )


@kernel("UnicodeTranscode", shaped_by="")
def unicode_transcode(
    input: Tensor[bytes],
    /,
    *,
    input_encoding: str,
    output_encoding: Encoding,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> Tensor[bytes]:
    points, splits = _decode(listed(input), _codec(input_encoding))
    bad = _unwanted(points, replace_control_characters)
    if errors == "strict":  # Here, unlike in decoding, a control character is then an error.
        points = np.where(bad, SURROGATES, points)
    mended = _mend(points, splits, bad, errors, replacement_char)
    return _encode(*mended, output_encoding).reshape(input.shape)
