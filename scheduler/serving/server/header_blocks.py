"""HTTP/2's headers: HPACK with a cache, and a request's headers as an ASGI scope.

Most calls on a connection have the same headers, which HPACK sends as references to its table.
Such a block changes nothing, so it has the same meaning until a block of another kind comes.
"""

import re
from typing import Any

import hpack

from scheduler.serving.exchange import ENDS_EARLY, Headers, Message
from scheduler.serving.server.connection import MAX_HEAD_BYTES, path_of

MAX_CACHED_BLOCKS = 16

_ONLY_REFERENCES = re.compile(rb"[\x80-\xfe]{,32}")
_NAME = re.compile(rb"[!#-'*+.0-9^-z|~-]+")
_FORBIDDEN_IN_VALUE = re.compile(rb"[\0\r\n]")
_PSEUDO_HEADERS = {b":method", b":scheme", b":path", b":authority"}
_EXTENSIONS: dict[str, Any] = {"http.response.trailers": {}}
_BYTES_PER_FIELD = 32  # HTTP/2 counts this much besides a field's name and value.


def _remember(cache: dict[Any, Any], block: bytes, key: object, value: object) -> None:
    if len(cache) < MAX_CACHED_BLOCKS and _ONLY_REFERENCES.fullmatch(block):
        cache[key] = value
    else:
        cache.clear()


class CachingEncoder(hpack.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.cache: dict[Any, bytes] = {}  # Clear this when the table's size changes.

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        if (block := self.cache.get(key := tuple(headers))) is None:
            block = super().encode(key, huffman=False)  # Huffman coding in Python is slow.
            _remember(self.cache, block, key, block)
        return block


class CachingDecoder(hpack.Decoder):
    def __init__(self, max_header_list_size: int) -> None:
        super().__init__(max_header_list_size)
        self._cache: dict[bytes, Any] = {}

    def decode(self, data: bytes, raw: bool = False) -> Any:
        if (headers := self._cache.get(data)) is None:
            headers = super().decode(data, raw)
            _remember(self._cache, data, data, headers)
        return headers


def is_too_long(headers: Headers) -> bool:
    return sum([len(n) + len(value) + _BYTES_PER_FIELD for n, value in headers]) > MAX_HEAD_BYTES


def scope_of(headers: Headers) -> Message | None:
    """Make a request's ASGI scope, or return None if its headers are malformed.

    h2's own check is slower, and ends the whole connection for one bad request.
    """
    pseudo: dict[bytes, bytes] = {}
    for name, value in headers:
        if name not in _PSEUDO_HEADERS or name in pseudo:
            break
        pseudo[name] = value
    fields = headers[len(pseudo) :]
    if (
        not (pseudo.get(b":method") and pseudo.get(b":scheme") and pseudo.get(b":path"))
        or not all(_NAME.fullmatch(name) for name, _ in fields)
        or _FORBIDDEN_IN_VALUE.search(b"".join([value for _, value in headers]))
    ):
        return None
    raw_path, path = path_of(pseudo[b":path"])
    return {
        "type": "http",
        "http_version": "2",
        "method": pseudo[b":method"].decode("latin-1"),
        "path": path,
        "raw_path": raw_path,
        "headers": fields,
        "extensions": _EXTENSIONS,
        ENDS_EARLY: True,
    }
