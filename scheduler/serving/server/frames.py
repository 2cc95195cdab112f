"""The checks on a client's HTTP/2 frames that must come before h2 sees them.

h2 takes any GOAWAY for the end of the connection, buffers a frame before it checks the length, and
parses all that it is given in one step. So the nine bytes that start each frame are read here.
"""

import struct
from collections.abc import Iterator

import trio
from h2.exceptions import DenialOfServiceError, FrameTooLargeError
from hyperframe.frame import ContinuationFrame, DataFrame, GoAwayFrame, HeadersFrame

from scheduler.serving.server.connection import MAX_HEAD_BYTES

MAX_FRAME_BYTES = 64 << 10
MAX_BLOCK_BYTES = 2 * MAX_HEAD_BYTES  # Up to this, long headers cost a client only their own call.
MAX_FRAMES_AT_ONCE = 64
MIN_FREE_BYTES = 1 << 10  # A DATA frame of this length is work in itself, and takes no credit.
CREDIT, CREDIT_PER_SECOND = 5000, 100

_HEADER = struct.Struct(">IBI")  # The length and the type together, the flags, and the stream.
_DATA, _GOAWAY = DataFrame.type, GoAwayFrame.type
_BLOCKS = (HeadersFrame.type, ContinuationFrame.type)
_END_HEADERS = 0x4
_NO_ERROR = bytes(4)


class FrameFilter:
    """Cuts a client's bytes into runs of whole frames, and stops a flood.

    Each frame takes one unit of credit, which time and useful work give back. That one rule bounds
    pings, settings, empty frames, and calls that are reset as soon as they are opened.
    """

    def __init__(self) -> None:
        self.credit: float = CREDIT
        self.has_goaway = False  # Whether the client has said that it will start no more calls.
        self._credited_at = trio.current_time()
        self._partial = b""
        self._block_bytes = 0  # The length so far of a header block that has not ended.

    def split(self, data: bytes) -> Iterator[bytes]:
        data = self._partial + data
        start = end = count = 0
        while end + _HEADER.size <= len(data):
            word, flags, stream_id = _HEADER.unpack_from(data, end)
            length, kind, body = word >> 8, word & 0xFF, end + _HEADER.size
            if length > MAX_FRAME_BYTES:
                raise FrameTooLargeError(f"A frame is past {MAX_FRAME_BYTES:,} bytes.")
            if body + length > len(data):
                break
            if kind != _DATA or length < MIN_FREE_BYTES:
                self.credit -= 1
                if self.credit < 0:
                    self._renew_credit()
            if kind in _BLOCKS:
                self._block_bytes += _HEADER.size + length
                if self._block_bytes > MAX_BLOCK_BYTES:
                    raise DenialOfServiceError(f"Headers are past {MAX_HEAD_BYTES:,} bytes.")
                if flags & _END_HEADERS:
                    self._block_bytes = 0
            is_goaway = kind == _GOAWAY and not (stream_id or self._block_bytes)  # And in place.
            if is_goaway and length >= 8 and data[body + 4 : body + 8] == _NO_ERROR:
                self.has_goaway = True
                yield data[start:end]
                start = body + length
            end, count = body + length, count + 1
            if count % MAX_FRAMES_AT_ONCE == 0:
                yield data[start:end]
                start = end
        self._partial = data[end:]
        yield data[start:end]

    def _renew_credit(self) -> None:
        before, self._credited_at = self._credited_at, trio.current_time()
        self.credit += min((self._credited_at - before) * CREDIT_PER_SECOND, CREDIT)
        if self.credit < 0:
            raise DenialOfServiceError("Too many frames do no work.")
