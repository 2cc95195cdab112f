"""HTTP/1.1: from llhttp's callbacks to ASGI, for an app that gives each reply's length.

A connection is one task, which calls the app. The socket is read when the app asks to receive.
"""

import json
import math
import re
import time
from collections import deque
from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from urllib.parse import unquote

import httptools
import trio

from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.exchange import ARRIVAL, UNWATCHED_UNTIL, WHOLE_BODY, Message
from scheduler.serving.server.connection import Connection

MAX_HEAD_BYTES = 64 << 10
MAX_AHEAD_BYTES = 256 << 10
# Polling for the client to go would cost a small request a twelfth of its time.
UNWATCHED_SECONDS = 0.02

_LONG_HEAD = f"The request's headers are past {MAX_HEAD_BYTES:,} bytes."
_ORIGIN = re.compile(rb"^https?://[^/]*", re.IGNORECASE)  # A request for a proxy starts so.


class _Request:
    def __init__(self, scope: Message, keeps_alive: bool, began_at: int) -> None:
        self.scope, self.keeps_alive = scope, keeps_alive
        self.began_at = began_at  # How much of the connection had been read by then.
        self.chunks: list[bytes] = []  # The body's bytes that the app has not had yet.
        self.is_complete = self.is_received = self.is_answered = False
        self.head: bytes | None = None  # The reply's head, held to go with its first bytes.


class Http1:
    """Answers the requests of one HTTP/1.1 connection, in order."""

    def __init__(self, connection: Connection, dispatcher: Dispatcher) -> None:
        self._connection, self._dispatcher = connection, dispatcher
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[_Request] = deque()  # The first is being answered.
        self._parsing: _Request | None = None  # The request whose body is being read.
        self._head_began: float | None = None
        self._bytes_read = 0
        self._overhead = 0  # The bytes read since the last complete head or piece of a body.
        self._is_draining = self._has_ended = False
        self._error_reply = b""  # This is sent last, to a client whose HTTP is malformed.

    async def serve(self, data: bytes, is_draining: bool) -> None:
        self._is_draining = is_draining
        with self._connection.scope:
            self._feed(data)
            while not self._has_ended:
                if self._requests:
                    self._connection.expiry = math.inf
                    if self._is_draining:
                        self._connection.scope.deadline = math.inf
                    if not await self._answer(self._requests[0]):
                        break
                    self._requests.popleft()
                    self._connection.close_if_idle()
                    if self._requests:
                        await trio.lowlevel.checkpoint()
                    continue
                if self._head_began is not None:
                    self._connection.expiry = self._head_began + self._connection.timeout
                self._feed(await self._connection.read())
        if not self._requests or self._requests[0].head is None:
            await self._connection.write(self._error_reply)

    def drain(self) -> None:
        self._is_draining = True
        if not self._requests:
            self._connection.close_soon()

    async def _answer(self, request: _Request) -> bool:
        """Answer a request. Return whether the connection may have another."""
        scope = request.scope
        if request.is_complete:
            if scope["method"] == "POST" and (
                refusal := self._dispatcher.shed(scope["path"], scope[ARRIVAL])
            ):
                keeps_alive = request.keeps_alive and not self._is_draining
                await self._connection.write(_json_reply(503, refusal, keeps_alive))
                return keeps_alive
            scope[WHOLE_BODY], request.is_received = b"".join(request.chunks), True
            request.chunks.clear()
        elif (b"expect", b"100-continue") in (
            (name, value.lower()) for name, value in scope["headers"]
        ):
            await self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        await self._dispatcher.handle(scope, self._receive, self._send)
        return request.is_answered and request.keeps_alive and not self._is_draining

    async def _receive(self) -> Message:
        request = self._requests[0]
        while not self._has_ended:
            if request.chunks or (request.is_complete and not request.is_received):
                body, request.chunks = b"".join(request.chunks), []
                request.is_received = request.is_complete
                return {"type": "http.request", "body": body, "more_body": not request.is_complete}
            # A client that sends ahead is read only so far, to see whether it has gone.
            if (
                len(self._requests) > 1
                and self._bytes_read - self._requests[1].began_at > MAX_AHEAD_BYTES
            ):
                await trio.sleep_forever()
            self._feed(await self._connection.read())
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        request = self._requests[0]
        if message["type"] == "http.response.start":
            request.keeps_alive &= request.is_complete and not self._is_draining
            headers = b"".join([b"%b: %b\r\n" % header for header in message["headers"]])
            request.head = _head(message["status"], headers, request.keeps_alive)
            return
        head, request.head = request.head or b"", b""
        body = b"" if request.scope["method"] == "HEAD" else message["body"]
        await self._connection.write(head + body)
        request.is_answered = not message.get("more_body")

    def _feed(self, data: bytes) -> None:
        self._has_ended = not data
        self._bytes_read += len(data)
        self._overhead += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            self._refuse(400, f"Malformed HTTP request: {error}")
        if self._overhead > MAX_HEAD_BYTES:
            self._refuse(431, _LONG_HEAD)

    def _refuse(self, status: int, cause: str) -> None:
        body = json.dumps({"error": cause}).encode()
        self._has_ended, self._error_reply = True, _json_reply(status, body, keeps_alive=False)

    def _parse(self, data: bytes) -> bytes:
        """Give bytes to llhttp. Return those that must be parsed again."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            head = self._head_without_upgrade()
            self._parser = httptools.HttpRequestParser(self)
            return head + data[upgrade.args[0] :]
        return b""

    def _head_without_upgrade(self) -> bytes:
        """Rewrite a head to ignore its Upgrade, at which llhttp has stopped short of the body."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            raise httptools.HttpParserError("This is no proxy")
        headers = [b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, b"".join(headers))

    # The rest are llhttp's callbacks.

    def on_message_begin(self) -> None:
        self._url, self._head_began = b"", self._connection.arrival
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_size = 0

    def on_url(self, part: bytes) -> None:
        self._url += part
        self._head_size += len(part)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._parsing:  # A header after the body is a trailer, and is ignored.
            self._headers.append((name.lower(), value))
            self._head_size += len(name) + len(value)

    def on_headers_complete(self) -> None:
        parser = self._parser
        self._head_began, self._overhead = None, 0
        if self._head_size > MAX_HEAD_BYTES:
            self._refuse(431, _LONG_HEAD)
        elif not parser.should_upgrade():
            target = _ORIGIN.sub(b"", self._url.partition(b"?")[0])
            scope = {
                "type": "http",
                "method": parser.get_method().decode(),
                "path": unquote(target.decode(errors="replace")),
                "headers": self._headers,
                ARRIVAL: self._connection.arrival,
                UNWATCHED_UNTIL: self._connection.arrival + UNWATCHED_SECONDS,
            }
            self._parsing = _Request(scope, parser.should_keep_alive(), self._bytes_read)
            self._requests.append(self._parsing)

    def on_body(self, part: bytes) -> None:
        self._overhead = 0
        if self._parsing:
            self._parsing.chunks.append(part)

    def on_message_complete(self) -> None:
        if self._parsing:
            self._parsing.is_complete, self._parsing = True, None


def _json_reply(status: int, body: bytes, keeps_alive: bool) -> bytes:
    headers = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return _head(status, headers, keeps_alive) + body


def _head(status: int, headers: bytes, keeps_alive: bool) -> bytes:
    start = _status_and_date(status, int(time.time()))
    connection = b"keep-alive" if keeps_alive else b"close"
    return b"%b%bconnection: %b\r\n\r\n" % (start, headers, connection)


@lru_cache(16)
def _status_and_date(status: int, second: int) -> bytes:
    date = formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\ndate: {date}\r\n".encode()
