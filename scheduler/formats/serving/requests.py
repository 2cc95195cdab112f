"""Parsing a request of any size, with no long hold on the GIL and no surprise in memory.

Protobuf copies all that it parses in one step, and makes 16 bytes or more out of a field of two. So
a large message is first walked here, which counts its fields and lifts out its tensors' numbers.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from devices.errors import Code, Error
from scheduler.formats.serving.messages import PredictRequest
from scheduler.formats.tensors import Budget, RawValues
from scheduler.formats.wire import LENGTH_DELIMITED, Malformed, as_field, read_varint

LARGE_BYTES = 256 << 10
MAP_KEY, MAP_VALUE = 1, 2  # The numbers of the fields in a map's entry.

_VARINT, _FIXED_SIZES = 0, {1: 8, 5: 4}
_INTEGERS = {
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("BOOL", "INT32", "INT64", "UINT32", "UINT64")
}
_INTEGER_BYTES = 8  # A narrower one takes as much while its list grows.
_FIELDS_AT_ONCE = 1 << 10
_MAX_DEPTH = 100
_INPUTS = PredictRequest.DESCRIPTOR.fields_by_name["inputs"]
_TENSOR = _INPUTS.message_type.fields_by_number[MAP_VALUE].message_type
_RAW = {_TENSOR.fields_by_name[n].number: n for n in ("tensor_content", "float_val", "double_val")}


class RequestLimits(Budget, Protocol):
    def count_items(self, count: int) -> None:
        """Raise an Error unless this many more objects may be made."""


class Request(NamedTuple):
    message: Any
    size: int
    raw_values: Mapping[str, RawValues] = {}  # What was lifted out of its inputs, by their names.


class _Field(NamedTuple):
    number: int
    start: int
    end: int
    value: memoryview | None  # Only a field that has a length has one.


def parse_request(kind: Any, data: bytes | memoryview, limits: RequestLimits) -> Request:
    try:
        if len(data) <= LARGE_BYTES:
            return Request(kind.FromString(data), len(data))
        view = memoryview(data)
        limits.spend(_integers_in(view, kind.DESCRIPTOR, limits) * _INTEGER_BYTES)
        rest, raw_values = _lift_inputs(view) if kind is PredictRequest else (view, {})
        return Request(kind.FromString(rest), len(data), raw_values)
    except (DecodeError, Malformed, UnicodeDecodeError):  # gRPC's own servers give this code.
        raise Error(Code.INTERNAL, "The request's protobuf does not parse.") from None


def _fields(data: memoryview) -> Iterator[_Field]:
    end = 0
    while (start := end) < len(data):
        (tag, end), value = read_varint(data, start), None
        if tag & 7 == LENGTH_DELIMITED:
            length, end = read_varint(data, end)
            value, end = data[end : end + length], end + length
        elif tag & 7 == _VARINT:
            _, end = read_varint(data, end)
        elif tag & 7 in _FIXED_SIZES:
            end += _FIXED_SIZES[tag & 7]
        else:
            raise Malformed("a field has an unknown wire type")
        if end > len(data):
            raise Malformed("a field runs past the end of its message")
        yield _Field(tag >> 3, start, end, value)


def _integers_in(data: memoryview, descriptor: Any, limits: RequestLimits) -> int:
    """Count a message's fields against the limits, and return how many its packed lists hold."""
    integers, count, walks = 0, 0, [(descriptor, _fields(data))]
    while walks:
        if (field := next(walks[-1][1], None)) is None:
            walks.pop()
            continue
        if (count := count + 1) % _FIELDS_AT_ONCE == 0:
            limits.count_items(_FIELDS_AT_ONCE)
        if field.value and (known := walks[-1][0].fields_by_number.get(field.number)):
            if known.message_type:
                walks.append((known.message_type, _fields(field.value)))
            elif known.type in _INTEGERS:
                integers += int(np.count_nonzero(np.frombuffer(field.value, np.int8) >= 0))
        if len(walks) > _MAX_DEPTH:
            raise Malformed("it is nested too deeply")
    return integers


def _lift_inputs(data: memoryview) -> tuple[bytes, dict[str, RawValues]]:
    """A PredictRequest without its large inputs' numbers, and those."""
    rest, lifted, done = list[bytes | memoryview](), dict[str, RawValues](), 0
    for field in _fields(data):
        if field.number != _INPUTS.number or field.value is None:
            continue
        entry = {part.number: part for part in _fields(field.value)}
        key = bytes(entry[MAP_KEY].value or b"") if MAP_KEY in entry else b""
        lifted.pop(key.decode(), None)  # Of two entries for one key, the last counts.
        is_plain = sum(part.end - part.start for part in entry.values()) == len(field.value)
        tensor = entry[MAP_VALUE].value if is_plain and MAP_VALUE in entry else None
        if tensor and len(tensor) > LARGE_BYTES:
            found = [*islice((part for part in _fields(tensor) if part.number in _RAW), 2)]
            if len(found) == 1 and (raw := found[0]).value:
                lifted[key.decode()] = RawValues(_RAW[raw.number], raw.value)
                value = as_field(MAP_VALUE, [bytes(tensor[: raw.start]), bytes(tensor[raw.end :])])
                rest += (
                    data[done : field.start],
                    *as_field(field.number, as_field(MAP_KEY, [key]) + value),
                )
                done = field.end
    return b"".join([*rest, data[done:]]), lifted
