"""Parsing JSON of any size in short steps, since a parser holds the GIL until it is done.

One pass marks a large document's commas and brackets. Its lists are then parsed a piece at a time,
as they are read, so no more than a piece is ever in memory as Python objects.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from devices.errors import Code, Error, invalid
from devices.kernels.operands import MAX_RANK

PIECE_BYTES = 128 << 10
MAX_MEMBERS = 1 << 14  # Of all the objects that are larger than a piece, and of those in them.

# The marks: a comma's is its depth, and a closing bracket's is that plus _CLOSE.
_MAX_DEPTH, _CLOSE, _QUOTE = 126, 127, 255
_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_SPACE, _WORD = re.compile(rb"[ \t\r\n]*"), re.compile(rb"[^ \t\r\n]{0,4400}")
# Whole escapes, surrogate pairs and UTF-8 sequences.
_TEXT = re.compile(
    rb"(?:[^\\]{1,256}|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,256}[\x80-\xbf]{0,3}", re.DOTALL
)
TOO_DEEP = f"It is nested too deeply. A tensor has at most {MAX_RANK} levels."


def parse(body: bytes) -> Any:
    """The value at the start. A large list is a LargeList, and a large string is its UTF-8."""
    if len(body) <= PIECE_BYTES:
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass
    if (encoding := json.detect_encoding(body)) != "utf-8":
        try:
            body = body.decode(encoding).encode()
        except UnicodeError:
            raise _malformed(f"It is not {encoding}.") from None
    return _Document(body).root()


class LargeList:
    def __init__(self, document: "_Document", start: int, end: int, depth: int) -> None:
        self._document, self._place = document, (start, end, depth)

    def __repr__(self) -> str:
        return "[...]"

    def pieces(self) -> Iterator[list[Any]]:
        """Its items, in at least one list. An item that is larger than a piece comes alone."""
        return self._document.pieces(*self._place)


def pieces_of(items: list[Any] | LargeList) -> Iterator[list[Any]]:
    return items.pieces() if isinstance(items, LargeList) else iter([items])


class _Document:
    def __init__(self, text: bytes) -> None:
        self._text, self._members = text, 0

    def root(self) -> Any:
        start = self._skip_space(0)
        if self._text[start : start + 1] not in (b"{", b"["):
            return _loads(self._text[start : start + PIECE_BYTES], start)
        self._marks = _marks_of(self._text)
        end = self._marks.find(_CLOSE + 1) + 1  # TensorFlow Serving ignores whatever follows.
        if (end or len(self._text)) <= PIECE_BYTES:
            return _loads(self._text[: end or None], 0)
        if not end:
            raise _malformed(f"It ends too soon at offset: {len(self._text)}")
        return self._value(start, end, 0)

    def pieces(self, start: int, end: int, depth: int) -> Iterator[list[Any]]:
        if (start := self._skip_space(start + 1)) == end:
            yield []
            return
        while start <= end:
            limit = start + PIECE_BYTES
            stop = end if end <= limit else self._marks.rfind(depth, start, limit)
            if stop < 0:
                yield [self._value(start, stop := self._next_comma(start, end, depth), depth)]
            elif items := _loads(b"[%b]" % self._text[start:stop], start - 1):
                yield items
            else:
                raise _malformed(f"Expecting value at offset: {stop}")
            start = stop + 1

    def _value(self, start: int, stop: int, depth: int) -> Any:
        """The one value between these places, in a container of this depth."""
        text, start = self._text, self._skip_space(start)
        value: Any
        if (opener := text[start : start + 1]) in (b"[", b"{"):
            end = self._marks.find(_CLOSE + depth + 1, start)
            if opener + text[end : end + 1] not in (b"[]", b"{}"):
                raise _malformed(f"Expecting ',' delimiter at offset: {end}")
            kind = LargeList if opener == b"[" else _Document._object
            value, end = kind(self, start, end, depth + 1), end + 1
        elif opener == b'"':
            end = self._marks.find(_QUOTE, start + 1) + 1
            is_large = end - start > PIECE_BYTES
            value = self._utf8(start + 1, end - 1) if is_large else _loads(text[start:end], start)
        else:
            end = _end_of(_WORD, text, start, stop)
            value = _loads(text[start:end] or b"?", start)
        if (end := self._skip_space(end)) < stop:
            raise _malformed(f"Expecting ',' delimiter at offset: {end}")
        return value

    def _object(self, start: int, end: int, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        start = self._skip_space(start + 1)
        while start < end or (members and start == end):
            self._members += 1
            if self._members > MAX_MEMBERS:
                message = f"The JSON's large objects have more than {MAX_MEMBERS:,} members."
                raise Error(Code.RESOURCE_EXHAUSTED, message)
            stop, start = self._next_comma(start, end, depth), self._skip_space(start)
            name_end = self._marks.find(_QUOTE, start + 1, min(stop, start + PIECE_BYTES)) + 1
            colon = self._skip_space(name_end)
            if not name_end or self._marks[start] != _QUOTE or self._text[colon] != ord(":"):
                raise _malformed(f"Expecting a name and a colon at offset: {start}")
            members[_loads(self._text[start:name_end], start)] = self._value(colon + 1, stop, depth)
            start = stop + 1
        return members

    def _utf8(self, start: int, end: int) -> bytes:
        parts = []
        while start < end:
            stop = _end_of(_TEXT, self._text, start, end)
            try:
                parts.append(_loads(b'"%b"' % self._text[start:stop], start - 1).encode())
            except UnicodeEncodeError:
                raise _malformed(f"The string is not valid Unicode at offset: {start}") from None
            start = stop
        return b"".join(parts)

    def _next_comma(self, start: int, end: int, depth: int) -> int:
        return end if (comma := self._marks.find(depth, start, end)) < 0 else comma

    def _skip_space(self, start: int) -> int:
        while (end := _end_of(_SPACE, self._text, start, start + PIECE_BYTES)) > start:
            start = end
        return start


def _end_of(pattern: re.Pattern[bytes], text: bytes, start: int, stop: int) -> int:
    found = pattern.match(text, start, stop)
    return found.end() if found else stop


def _marks_of(text: bytes) -> bytearray:
    """A byte for each of the text's, up to the end of its first list or object."""
    marks, depth, is_in_string = bytearray(), 0, False
    while len(marks) < len(text):
        piece = text[len(marks) : len(marks) + PIECE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            piece += b"_" if piece.endswith(b"\\") else b""  # It stands for what is escaped.
        codes, steps = np.frombuffer(piece, np.uint8), np.frombuffer(piece.translate(_STEPS), "i1")
        commas, quotes = codes == ord(","), None
        if is_in_string or b'"' in piece:
            quotes = codes == ord('"')
            is_outside = np.logical_xor.accumulate(quotes) == is_in_string
            steps, commas, is_in_string = (
                steps * is_outside,
                commas & is_outside,
                not is_outside[-1],
            )
        depths = np.cumsum(steps, dtype=np.int32) + depth
        closers = steps < 0
        ends = closers & (depths <= 0)
        length = int(ends.argmax()) + 1 if ends.any() else len(piece)
        if depths[:length].max() > _MAX_DEPTH:
            raise _malformed(TOO_DEEP)
        depth, low = int(depths[-1]), depths.astype(np.uint8)
        found = low * commas + (low + np.uint8(_CLOSE + 1)) * closers
        marks += (found if quotes is None else found + quotes * np.uint8(_QUOTE))[:length].data
        if ends[length - 1]:
            break
    return marks


def _loads(text: bytes, offset: int) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:  # This takes NaN and Infinity, and is ten times as slow.
        return json.loads(text.decode(), parse_float=_finite)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at offset: {offset + error.pos}" if text else "The document is empty"
    except UnicodeDecodeError as error:
        cause = (
            f'It is not UTF-8 at offset: {offset + error.start}. Send bytes as {{"b64": "..."}}.'
        )
    except RecursionError:
        cause = TOO_DEEP
    except ValueError:
        cause = "A number has too many digits."
    raise _malformed(cause)


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise _malformed(f"The number {digits:.40} is too large for a float.")
    return number


def _malformed(cause: str) -> Error:
    return invalid(f"JSON Parse error: {cause}")
