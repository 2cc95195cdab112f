"""TFRecord files: records end to end, each with its length and checksums."""

import struct
from collections.abc import Iterator
from typing import IO

from scheduler.formats.wire import Malformed, checksum

_HEADER = struct.Struct("<QI")  # The record's length, and that number's checksum.
_FOOTER = struct.Struct("<I")  # The record's checksum.
_MAX_RECORD_BYTES = 1 << 31  # No protobuf is larger.


def read_records(stream: IO[bytes]) -> Iterator[bytes]:
    while header := stream.read(_HEADER.size):
        if header[8:] != _FOOTER.pack(checksum(header[:8])):
            raise Malformed("it is not an uncompressed TFRecord file")
        length, _ = _HEADER.unpack(header)
        record = stream.read(length) if length < _MAX_RECORD_BYTES else b""
        if stream.read(_FOOTER.size) != _FOOTER.pack(checksum(record)) or len(record) != length:
            raise Malformed("a record's checksum is wrong")
        yield record
