"""HTTP/1.1: from llhttp's callbacks to ASGI.

A connection is one task, which calls the app. The socket is read when the app asks to receive.
A reply that gives no length is sent in chunks.
"""

import json
import math
import time
from collections import deque
from email.utils import formatdate
from functools import lru_cache
from http.client import responses

import httptools
import trio

from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.exchange import ARRIVAL, UNWATCHED_UNTIL, WHOLE_BODY, Message, raw_path_of
from scheduler.serving.server.connection import MAX_HEAD_BYTES, Connection, path_of

MAX_AHEAD_BYTES = 256 << 10
# Polling for the client to go would cost a small request a twelfth of its time.
UNWATCHED_SECONDS = 0.02
PROBE_SECONDS, POLL_SECONDS = 1, 0.05

_LONG_HEAD = f"The request's headers are past {MAX_HEAD_BYTES:,} bytes."
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class _Request:
    def __init__(self, scope: Message, keeps_alive: bool, began_at: int) -> None:
        self.scope, self.keeps_alive = scope, keeps_alive
        self.began_at = began_at  # How much of the connection had been read by then.
        self.chunks: list[bytes] = []  # The body's bytes that the app has not had yet.
        self.is_complete = self.is_received = self.is_answered = self.is_chunked = False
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
                refusal := self._dispatcher.shed(raw_path_of(scope), scope[ARRIVAL])
            ):
                keeps_alive = request.keeps_alive and not self._is_draining
                await self._connection.write(_json_reply(503, refusal, keeps_alive))
                return keeps_alive
            scope[WHOLE_BODY], request.is_received = b"".join(request.chunks), True
            request.chunks.clear()
        elif (b"expect", b"100-continue") in (
            (name, value.lower()) for name, value in scope["headers"]
        ):
            await self._connection.write(_CONTINUE)
        await self._dispatcher.handle(scope, self._receive, self._send)
        return request.is_answered and request.keeps_alive and not self._is_draining

    async def _receive(self) -> Message:
        request = self._requests[0]
        while not self._has_ended:
            if request.chunks or (request.is_complete and not request.is_received):
                body, request.chunks = b"".join(request.chunks), []
                request.is_received = request.is_complete
                return {"type": "http.request", "body": body, "more_body": not request.is_complete}
            if (
                len(self._requests) > 1
                and self._bytes_read - self._requests[1].began_at > MAX_AHEAD_BYTES
            ):
                await self._wait_for_reset(request)
            else:
                self._feed(await self._connection.read())
        return {"type": "http.disconnect"}

    async def _wait_for_reset(self, request: _Request) -> None:
        """Wait until a client goes that has sent too far ahead for us to read on to its end.

        Its system answers any bytes with a reset once it has gone, so it is sent interim replies.
        """
        connection, probe_at = self._connection, trio.current_time() + PROBE_SECONDS
        while not connection.is_reset():
            await trio.sleep(POLL_SECONDS)
            may_probe = request.head is None and request.scope["http_version"] == "1.1"
            if may_probe and trio.current_time() > probe_at and connection.is_writable():
                probe_at = trio.current_time() + PROBE_SECONDS
                await connection.write(_CONTINUE)
        self._has_ended = True

    async def _send(self, message: Message) -> None:
        request = self._requests[0]
        if message["type"] == "http.response.start":
            self._start_reply(request, message)
            return
        head, request.head = request.head or b"", b""
        body, is_last = message["body"], not message.get("more_body")
        if request.scope["method"] == "HEAD":
            body = b""
        elif request.is_chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body += b"0\r\n\r\n" if is_last else b""
        if len(body) > MAX_AHEAD_BYTES:  # It is not worth a copy to save a write.
            await self._connection.write(head)
            head = b""
        await self._connection.write(head + body)
        request.is_answered = is_last

    def _start_reply(self, request: _Request, message: Message) -> None:
        request.keeps_alive &= request.is_complete and not self._is_draining
        status = message["status"]
        headers = b"".join([b"%b: %b\r\n" % header for header in message["headers"]])
        if b"content-length" not in dict(message["headers"]) and status not in (204, 304):
            # HTTP/1.0 has no chunks, so there the reply ends with the connection.
            request.is_chunked = request.scope["http_version"] == "1.1"
            request.keeps_alive &= request.is_chunked
            headers += b"transfer-encoding: chunked\r\n" if request.is_chunked else b""
        request.head = _head(status, headers, request.keeps_alive)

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
            raw_path, path = path_of(self._url)
            scope = {
                "type": "http",
                "http_version": parser.get_http_version(),
                "method": parser.get_method().decode(),
                "path": path,
                "raw_path": raw_path,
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
