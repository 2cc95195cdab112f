"""Ops that change, measure, cut and join strings, one by one."""

import base64
import math
import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Literal

import numpy as np

from devices.dtypes import INDICES, INT32, STRING
from devices.errors import Code, Error, invalid
from devices.kernels import Many, N, T, Tensor, kernel
from devices.kernels.operands import check_indices, check_same_shape, integer
from devices.kernels.texts import check_bytes, lengths, listed, shown, strings
from devices.kernels.type_attrs import Tindices, Tnumsegments
from devices.shapes import checked_shape

_TRAIL_BYTES = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)
_WEB_SAFE_BASE64 = re.compile(rb"[-\w]*")


def _declare_case(
    name: str, of_ascii: Callable[[bytes], bytes], of_unicode: Callable[[str], str]
) -> None:
    @kernel(name, shaped_by="")
    def change_case(
        input: Tensor[bytes], /, *, encoding: Literal["", "utf-8"] = ""
    ) -> Tensor[bytes]:
        if not encoding:
            return strings(map(of_ascii, listed(input)), input.shape)
        # TensorFlow hands each string to ICU as a C string, which ends at a NUL.
        decoded = [item.partition(b"\0")[0].decode(errors="replace") for item in listed(input)]
        return strings(map(str.encode, map(of_unicode, decoded)), input.shape)


_declare_case("StringLower", bytes.lower, str.lower)
_declare_case("StringUpper", bytes.upper, str.upper)


@kernel("StringStrip", shaped_by="")
def string_strip(input: Tensor[bytes], /) -> Tensor[bytes]:
    return strings(map(bytes.strip, listed(input)), input.shape)


@kernel("StringLength", shaped_by="")
def string_length(
    input: Tensor[bytes], /, *, unit: Literal["BYTE", "UTF8_CHAR"] = "BYTE"
) -> Tensor[np.int32]:
    items = listed(input)
    if unit == "UTF8_CHAR":
        items = [item.translate(None, _TRAIL_BYTES) for item in items]
    return lengths(items).astype(INT32).reshape(input.shape)


@kernel("Substr", shaped_by="", T=INDICES)
def substr(
    input: Tensor[bytes],
    pos: Tensor[T],
    len: Tensor[T],
    /,
    *,
    unit: Literal["BYTE", "UTF8_CHAR"] = "BYTE",
) -> Tensor[bytes]:
    check_same_shape(pos, len)
    shape = checked_shape(np.broadcast(input, pos).shape, STRING)
    items, starts, counts = map(listed, np.broadcast_arrays(input, pos, len))
    cut = _cut_bytes if unit == "BYTE" else _cut_characters
    return strings(map(cut, items, starts, counts), shape)


def _cut_bytes(string: bytes, start: int, count: int) -> bytes:
    start = _position(string, start, len(string))
    return string[start : start + count] if count >= 0 else string[start:]


def _cut_characters(string: bytes, start: int, count: int) -> bytes:
    if start < 0 and count < 0:
        raise invalid(f"The position {start} and the length {count} can't both be negative.")
    characters = _CHARACTER.findall(string)
    start = _position(string, start, len(characters))
    return b"".join(characters[start : start + max(count, 0)])


def _position(string: bytes, position: int, size: int) -> int:
    if not -size <= position <= size:
        raise invalid(f"The position {position} is outside the string {shown(string)}.")
    return position + size if position < 0 else position


@kernel("StringJoin", shaped_by="")
def string_join(inputs: Many[N, bytes], /, *, separator: bytes = b"") -> Tensor[bytes]:
    shapes = {tensor.shape for tensor in inputs if tensor.ndim}
    if len(shapes) > 1:
        raise invalid(f"The inputs must be scalars or of one shape, not of {sorted(shapes)}.")
    shape = shapes.pop() if shapes else ()
    columns = [listed(tensor) * (1 if tensor.ndim else math.prod(shape)) for tensor in inputs]
    rows = zip(*columns, strict=True) if inputs else [()]
    return _join_each(rows, separator, list(chain.from_iterable(columns)), shape)


@kernel("ReduceJoin", shaped_by="reduction_indices")
def reduce_join(
    inputs: Tensor[bytes],
    reduction_indices: Tensor[np.int32],
    /,
    *,
    keep_dims: bool = False,
    separator: bytes = b"",
) -> Tensor[bytes]:
    named, rank = listed(reduction_indices), inputs.ndim
    if outside := [axis for axis in named if not -rank <= axis < rank]:
        raise Error(Code.OUT_OF_RANGE, f"Axis {outside[0]} is not in the range [{-rank}, {rank}).")
    axes = [axis % rank for axis in named]
    if len(set(axes)) < len(axes):
        raise invalid("Input 'reduction_indices' names an axis twice.")
    kept = [axis for axis in range(rank) if axis not in axes]
    sizes = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)]
    shape = checked_shape(sizes if keep_dims else [sizes[axis] for axis in kept], STRING)
    # The first axis named varies fastest.
    rows = inputs.transpose(*kept, *reversed(axes)) if axes else inputs
    rows = rows.reshape(math.prod(shape), math.prod(inputs.shape[axis] for axis in axes))
    return _join_each(rows.tolist(), separator, listed(inputs), shape)


@kernel("UnsortedSegmentJoin", Tindices=INDICES, Tnumsegments=INDICES)
def unsorted_segment_join(
    inputs: Tensor[bytes],
    segment_ids: Tensor[Tindices],
    num_segments: Tensor[Tnumsegments],
    /,
    *,
    separator: bytes = b"",
) -> Tensor[bytes]:
    if inputs.shape[: segment_ids.ndim] != segment_ids.shape:
        raise invalid(
            f"The shape of 'inputs', {list(inputs.shape)}, must start with that of "
            f"'segment_ids', {list(segment_ids.shape)}."
        )
    count, inner = integer(num_segments, "num_segments"), inputs.shape[segment_ids.ndim :]
    output = np.full(checked_shape((count, *inner), STRING), b"", STRING)
    check_indices(segment_ids, count, "segment_ids")
    width = math.prod(inner)
    places = segment_ids.reshape(-1, 1).astype(int) * width + np.arange(width)
    groups: dict[int, list[bytes]] = {}
    for place, item in zip(listed(places), listed(inputs), strict=True):
        # No separator follows the empty strings that a segment starts with.
        if item or place in groups:
            groups.setdefault(place, []).append(item)
    output.ravel()[list(groups)] = _join_each(groups.values(), separator, listed(inputs), (-1,))
    return output


def _join_each(
    rows: Iterable[Iterable[bytes]], separator: bytes, items: list[bytes], shape: tuple[int, ...]
) -> Tensor[bytes]:
    # A tensor's strings may all be one object, so joining them can take far more than they do.
    check_bytes(sum(map(len, items)) + len(items) * len(separator))
    return strings(map(separator.join, rows), shape)


@kernel("EncodeBase64", shaped_by="")
def encode_base64(input: Tensor[bytes], /, *, pad: bool = False) -> Tensor[bytes]:
    encoded = map(base64.urlsafe_b64encode, listed(input))
    return strings(encoded if pad else [item.rstrip(b"=") for item in encoded], input.shape)


@kernel("DecodeBase64", shaped_by="")
def decode_base64(input: Tensor[bytes], /) -> Tensor[bytes]:
    return strings(map(_from_base64, listed(input)), input.shape)


def _from_base64(encoded: bytes) -> bytes:
    digits = encoded if len(encoded) % 4 else encoded.removesuffix(b"=").removesuffix(b"=")
    if len(digits) % 4 == 1 or not _WEB_SAFE_BASE64.fullmatch(digits):
        raise invalid(f"{shown(encoded)} is not web-safe base64, which has - and _ for + and /.")
    return base64.urlsafe_b64decode(digits + b"==")
