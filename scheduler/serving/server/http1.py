"""HTTP/1.1: from llhttp's callbacks to ASGI, for an app that gives each reply's length."""

import json
import math
import time
from collections import deque
from email.utils import formatdate
from functools import lru_cache, partial
from http.client import responses
from urllib.parse import unquote

import httptools
import trio

from scheduler.serving.exchange import Message
from scheduler.serving.server.connection import Connection, Inbox

MAX_HEAD_BYTES = 64 << 10

_ENDED = {"type": "http.disconnect"}


class _Request:
    def __init__(self, scope: Message, keeps_alive: bool) -> None:
        self.scope, self.keeps_alive = scope, keeps_alive
        self.inbox = Inbox()
        self.is_complete = self.is_started = False
        self.head: bytes | None = None  # Of the reply, which goes with its first bytes.


class _Refused(Exception):
    """Its arguments are a status and a cause."""


class Http1:
    def __init__(self, connection: Connection, nursery: trio.Nursery) -> None:
        self._connection, self._nursery = connection, nursery
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[_Request] = deque()  # Only the first is being answered.
        self._answered = trio.lowlevel.ParkingLot()
        self._parsing: _Request | None = None  # Once its head is read.
        self._is_in_head = self._is_draining = False
        self._overhead = 0  # Bytes since the last that were of any use.

    async def serve(self, data: bytes) -> None:
        try:
            with self._connection.reading:
                while data:
                    self._feed(data)
                    await self._proceed()
                    data = await self._connection.read()
        except _Refused as refusal:
            if not self._requests or self._requests[0].head is None:
                status, cause = refusal.args
                body = json.dumps({"error": cause}).encode()
                headers = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
                self._end_requests()
                await self._connection.write(_head(status, headers, b"close") + body)
        finally:
            self._end_requests()

    def drain(self) -> None:
        self._is_draining = True
        if not self._requests and not self._is_in_head:
            self._connection.reading.cancel()

    def _end_requests(self) -> None:
        while self._requests:
            self._requests.pop().inbox.put(_ENDED)

    def _feed(self, data: bytes) -> None:
        self._overhead += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                raise _Refused(400, f"Malformed HTTP request: {error}") from None
        if self._overhead > MAX_HEAD_BYTES:
            raise _Refused(431, f"The request's headers are past {MAX_HEAD_BYTES:,} bytes.")

    def _decline_upgrade(self) -> bytes:
        """llhttp stops before such a request's body, so its head is parsed again without it."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            raise _Refused(400, "Malformed request: CONNECT")
        headers = [b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        self._parser = httptools.HttpRequestParser(self)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, b"".join(headers))

    async def _proceed(self) -> None:
        """Start on each request that has come, in turn. Nothing more is read before the last."""
        reading = self._connection.reading
        while self._requests:
            if not (request := self._requests[0]).is_started:
                request.is_started, reading.deadline = True, math.inf
                send = partial(self._send, request)
                self._nursery.start_soon(
                    self._connection.run_app, request.scope, request.inbox, send
                )
                if not request.is_complete and _expects_to_continue(request.scope):
                    await self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if len(self._requests) <= 1:
                return
            await self._answered.park()
        if self._is_in_head:
            reading.deadline = min(reading.deadline, self._began + self._connection.patience)

    async def _send(self, request: _Request, message: Message) -> None:
        if request.inbox.has_ended:
            return
        if message["type"] == "http.response.start":
            request.keeps_alive &= request.is_complete and not self._is_draining
            headers = b"".join([b"%b: %b\r\n" % header for header in message["headers"]])
            connection = b"keep-alive" if request.keeps_alive else b"close"
            request.head = _head(message["status"], headers, connection)
            return
        head, request.head = request.head or b"", b""
        body = b"" if request.scope["method"] == "HEAD" else message["body"]
        await self._connection.write(head + body)
        if not message.get("more_body") and not request.inbox.has_ended:
            self._requests.popleft().inbox.put(_ENDED)
            if self._is_draining or not request.keeps_alive:
                self._connection.reading.cancel()
            self._connection.close_if_idle()
            if self._answered:
                self._answered.unpark()

    # The rest are llhttp's callbacks.

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", list[tuple[bytes, bytes]]()
        self._is_in_head, self._began = True, trio.current_time()

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # Not a trailer.
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self._is_in_head, self._overhead = False, 0
        if not parser.should_upgrade():
            scope = {
                "type": "http",
                "http_version": parser.get_http_version(),
                "method": parser.get_method().decode(),
                "path": unquote(self._url.partition(b"?")[0].decode(errors="replace")),
                "headers": self._headers,
            }
            self._parsing = _Request(scope, parser.should_keep_alive())
            self._requests.append(self._parsing)

    def on_body(self, part: bytes) -> None:
        self._overhead = 0
        if self._parsing:
            self._parsing.inbox.put({"type": "http.request", "body": part, "more_body": True})

    def on_message_complete(self) -> None:
        if self._parsing:
            self._parsing.is_complete = True
            self._parsing.inbox.put({"type": "http.request"})
            self._parsing = None


def _expects_to_continue(scope: Message) -> bool:
    expectation: bytes = dict(scope["headers"]).get(b"expect", b"")
    return expectation.lower() == b"100-continue"


def _head(status: int, headers: bytes, connection: bytes) -> bytes:
    start = _status_and_date(status, int(time.time()))
    return b"%b%bconnection: %b\r\n\r\n" % (start, headers, connection)


@lru_cache(16)
def _status_and_date(status: int, second: int) -> bytes:
    date = formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\ndate: {date}\r\n".encode()
