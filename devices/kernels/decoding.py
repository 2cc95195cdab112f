"""Tensors read from strings: numbers, raw bytes and CSV."""

import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, TypeVar

import numpy as np

from devices.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT32,
    FLOAT64,
    INDICES,
    NUMBERS,
    STRING,
    UINT8,
    UINT32,
    UINT64,
    DType,
    name_of,
)
from devices.errors import Code, Error, invalid
from devices.kernels import Mixed, Tensor, kernel
from devices.kernels.operands import integer
from devices.kernels.texts import listed, numbers, shown, strings
from devices.kernels.type_attrs import out_type
from devices.shapes import checked_shape

OUT_TYPE = TypeVar("OUT_TYPE")

_SPELLED = INDICES | {FLOAT32, FLOAT64}


@kernel("StringToNumber", shaped_by="", out_type=_SPELLED | {UINT32, UINT64})
def string_to_number(
    string_tensor: Tensor[bytes], /, *, out_type: DType = FLOAT32
) -> Tensor[out_type]:
    return numbers(listed(string_tensor), out_type).reshape(string_tensor.shape)


@kernel("DecodeRaw", out_type=NUMBERS | {BOOL})
def decode_raw(
    bytes: Tensor[bytes], /, *, out_type: DType, little_endian: bool = True
) -> Tensor[out_type]:
    items = listed(bytes)
    sizes = sorted(set(map(len, items))) or [0]
    if len(sizes) > 1:
        raise invalid(f"The strings must be of one length, but have {sizes[0]} and {sizes[1]}.")
    shape = _raw_shape(bytes.shape, sizes[0], out_type)
    return _from_raw(b"".join(items), out_type, little_endian).reshape(shape)


@kernel("DecodePaddedRaw", shaped_by="fixed_length", out_type=NUMBERS)
def decode_padded_raw(
    input_bytes: Tensor[bytes],
    fixed_length: Tensor[np.int32],
    /,
    *,
    out_type: DType,
    little_endian: bool = True,
) -> Tensor[out_type]:
    if (size := integer(fixed_length, "fixed_length")) < 1:
        raise invalid(f"Input 'fixed_length' must be positive, not {size}.")
    shape = _raw_shape(input_bytes.shape, size, out_type)
    data = b"".join([item[:size].ljust(size, b"\0") for item in listed(input_bytes)])
    return _from_raw(data, out_type, little_endian).reshape(shape)


@kernel("DecodeCompressed", shaped_by="")
def decode_compressed(
    bytes: Tensor[bytes], /, *, compression_type: Literal["", "ZLIB", "GZIP"] = ""
) -> Tensor[bytes]:
    if not compression_type:
        return bytes
    items = []
    total = 0
    for index, item in enumerate(listed(bytes)):
        pieces = []
        try:
            for piece in _inflated(item, _WINDOW_BITS[compression_type]):
                checked_shape([total := total + len(piece)], UINT8)
                pieces.append(piece)
        except zlib.error as why:
            raise Error(Code.DATA_LOSS, f"Item {index} is not {compression_type}: {why}.") from None
        items.append(b"".join(pieces))
    return strings(items, bytes.shape)


_WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}
_INFLATED_AT_ONCE = 1 << 14  # These stand for at most 17 MB.


def _inflated(data: bytes, window: int) -> Iterator[bytes]:
    """Decompress a little at a time, since a few bytes can stand for very many."""
    stream = zlib.decompressobj(window)
    for start in range(0, len(data), _INFLATED_AT_ONCE):
        rest = data[start : start + _INFLATED_AT_ONCE]
        while rest:
            if stream.eof:  # A file may have several members.
                stream = zlib.decompressobj(window)
            yield stream.decompress(rest)
            rest = stream.unused_data
    if data and not stream.eof:
        raise zlib.error("it is cut short")


def _raw_shape(outer: tuple[int, ...], size: int, dtype: DType) -> tuple[int, ...]:
    if size % dtype.itemsize:
        raise invalid(f"{size} bytes are no whole number of {name_of(dtype)} values.")
    return checked_shape((*outer, size // dtype.itemsize), dtype)


def _from_raw(data: bytes, dtype: DType, little_endian: bool) -> Any:
    if dtype == BOOL:  # NumPy's logic goes wrong on a byte other than 0 or 1.
        return np.frombuffer(data, UINT8) != 0
    if little_endian:
        return np.frombuffer(data, dtype)
    word = dtype.itemsize // 2 if dtype in COMPLEX else dtype.itemsize
    return np.frombuffer(data, f"u{word}").byteswap().view(dtype)


@kernel("DecodeCSV", shaped_by="", OUT_TYPE=_SPELLED | {STRING})
def decode_csv(
    records: Tensor[bytes],
    record_defaults: Mixed[OUT_TYPE],
    /,
    *,
    field_delim: bytes = b",",
    use_quote_delim: bool = True,
    na_value: bytes = b"",
    select_cols: tuple[int, ...] = (),
) -> Mixed[OUT_TYPE]:
    count = len(record_defaults)
    if len(field_delim) != 1:
        raise invalid(f"Attr 'field_delim' must be one byte, not {shown(field_delim)}.")
    if len(select_cols) not in (0, count) or any(a >= b for a, b in pairwise((-1, *select_cols))):
        raise invalid(f"Attr 'select_cols' must list {count} columns, in increasing order.")
    if any(default.ndim > 1 or default.size > 1 for default in record_defaults):
        raise invalid("A default must be a scalar, or a vector of at most one element.")
    lines = listed(records)
    limit = select_cols[-1] + 1 if select_cols else None
    rows = [_fields(line, field_delim, use_quote_delim, limit) for line in lines]
    for line, row in zip(lines, rows, strict=True):
        if len(row) != (limit or count):
            raise invalid(f"The record {shown(line)} has {len(row)} fields, not {limit or count}.")
    return [
        _column([row[index] for row in rows], default, na_value, index).reshape(records.shape)
        for index, default in zip(select_cols or range(count), record_defaults, strict=True)
    ]


def _fields(line: bytes, delimiter: bytes, has_quotes: bool, limit: int | None) -> list[bytes]:
    """The fields of a record. What follows the first `limit` of them may be malformed."""
    if line and not (b'"' in line or b"\n" in line or b"\r" in line):
        return line.split(delimiter)[:limit]
    fields: list[bytes] = []
    position = 0
    while position < len(line) and len(fields) != limit:
        if not (match := _field_pattern(delimiter, has_quotes).match(line, position)):
            raise invalid(f"The record {shown(line)} has a stray quote or line break.")
        if match[0].strip(b"\r\n"):
            quoted, plain = match.groups()
            fields.append(plain if quoted is None else quoted.replace(b'""', b'"'))
        position = match.end()
    return [*fields, b""][:limit] if line.endswith(delimiter) else fields


@lru_cache(16)
def _field_pattern(delimiter: bytes, has_quotes: bool) -> re.Pattern[bytes]:
    end = re.escape(delimiter)
    quoted, quote = (rb'"((?:[^"]|"")*+)"', b'"') if has_quotes else (b"(?!)()", b"")
    return re.compile(rb"[\r\n]*+(?:%b|([^\r\n%b%b]*+))(?:%b|\Z)" % (quoted, quote, end, end))


def _column(fields: list[bytes], default: Any, na_value: bytes, index: int) -> Any:
    given = [field for field in fields if field and field != na_value]
    values = strings(given) if default.dtype == STRING else numbers(given, default.dtype)
    if len(given) == len(fields):
        return values
    if not default.size:
        raise invalid(f"Field {index} has no default, but a record leaves it out.")
    column = np.repeat(default, len(fields))
    column[[bool(field) and field != na_value for field in fields]] = values
    return column
