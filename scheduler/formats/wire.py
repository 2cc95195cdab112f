"""Varints and checksums, as TensorFlow's files store them outside protobuf."""

from collections.abc import Iterable

import google_crc32c

LENGTH_DELIMITED = 2  # A wire type of protobuf.


class Malformed(Exception):
    """Bytes that break their format. The reader that knows the file makes an `Error` of this."""


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise Malformed("a length is cut short")


def read_varints(data: bytes, count: int, position: int = 0) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        value, position = read_varint(data, position)
        values.append(value)
    return values, position


def varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def as_field(number: int, pieces: list[bytes]) -> list[bytes]:
    """Put the tag and the length of a protobuf field before the pieces of its value."""
    return [varints(number << 3 | LENGTH_DELIMITED, sum(map(len, pieces))), *pieces]


def checksum(*parts: bytes) -> int:
    return checksum_of(parts)


def checksum_of(parts: Iterable[bytes]) -> int:
    """The masked CRC-32C of the parts, end to end."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
