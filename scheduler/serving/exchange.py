"""One request and its reply over ASGI: their sizes, their pace, and the deadline."""

import math
import zlib
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, TypeAlias, cast
from urllib.parse import quote

import trio
from attrs import define

from devices.errors import Code, Error, invalid
from scheduler.serving.budget import RequestBudget, ServerBudget, TooLarge, client_has_gone
from scheduler.serving.settings import Settings
from scheduler.serving.sizes import convert
from scheduler.serving.version import Version

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

# Our own server may add these keys to a scope: when the request came, its body if that has all
# come, and when to start watching for the client to disconnect.
ARRIVAL, WHOLE_BODY, UNWATCHED_UNTIL = "trioflow.arrival", "trioflow.body", "trioflow.unwatched"
ENDS_EARLY = "trioflow.ends_early"  # This key says that a reply may end before its request has.
MIN_BYTES_PER_SECOND = 64 << 10
CORS_HEADERS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]
_EXPIRED = "The request's deadline has passed."
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_MAX_RATIO = 1032  # Deflate's output is at most this many times its input.


@define
class Reply:
    status: int
    headers: Headers
    body: bytes
    trailers: Headers | None = None


@define
class PendingRequest:
    """A request that needs a place in a version's queue."""

    version: Version
    work: Callable[[], Awaitable[Reply]]


def raw_path_of(scope: Message) -> str:
    """The path within this app, with its escapes, since a model's name may hold a slash."""
    root, raw = scope.get("root_path", ""), scope.get("raw_path")
    if raw and not root:
        return str(raw, "latin-1")
    return str(raw or quote(scope["path"], "/:").encode(), "latin-1").removeprefix(quote(root))


class Exchange:
    """Reads one request within the limits on size and time, and sends its reply."""

    def __init__(
        self, scope: Message, receive: Receive, send: Send, settings: Settings, budget: ServerBudget
    ) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self._settings, self.budget = settings, RequestBudget(budget)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.arrived: float = scope.get(ARRIVAL) or trio.current_time()
        self.deadline = math.inf
        self.model = self.method = ""  # These label the metrics, once they are known.
        self._is_read = self._is_gone = self.is_started = False

    async def read(self) -> bytes:
        body: bytes | None = self.scope.pop(WHOLE_BODY, None)
        if body is not None:
            self._is_read = True
            self.budget.spend(len(body))
            return body
        limit, timeout = self.budget.limit, self._settings.client_timeout
        length = self.headers.get(b"content-length", b"")
        if length.isdigit() and float(length) > limit:
            raise TooLarge(limit)
        chunks, stalled_at = [], trio.current_time() + timeout
        with trio.CancelScope(deadline=min(stalled_at, self.deadline)) as waiting:
            while True:
                chunks.append(chunk := await self._next_chunk())
                if self._is_gone:
                    raise client_has_gone()
                if self.budget.held + len(chunk) > limit:
                    raise TooLarge(limit)
                self.budget.spend(len(chunk))
                if self._is_read:
                    return await convert(self.budget.held, b"".join, chunks)
                stalled_at += len(chunk) / MIN_BYTES_PER_SECOND
                stalled_at = min(stalled_at, trio.current_time() + timeout)
                waiting.deadline = min(stalled_at, self.deadline)
        raise Error(Code.DEADLINE_EXCEEDED, "The request's body came too slowly.")

    async def read_piece(self) -> bytes | None:
        """Wait for more of a body that is a stream. Return None at its end."""
        if self._is_read:
            return None
        if WHOLE_BODY in self.scope:
            return await self.read()
        stalled_at = trio.current_time() + self._settings.client_timeout
        with trio.move_on_at(min(stalled_at, self.deadline)):
            piece = await self._next_chunk()
            if self._is_gone:
                raise client_has_gone()
            return piece
        raise Error(Code.DEADLINE_EXCEEDED, "The request's next message came too slowly.")

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        self._is_gone = message["type"] == "http.disconnect"
        self._is_read = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def decompress(self, data: bytes | memoryview, encoding: bytes) -> bytes:
        if encoding.lower() not in (b"gzip", b"deflate"):
            name = encoding.decode("latin-1")
            raise Error(Code.UNIMPLEMENTED, f"The encoding {name!r:.80} is not gzip or deflate.")
        decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
        limit = self.budget.limit + 1
        try:
            data = await convert(len(data) * _MAX_RATIO, decompressor.decompress, data, limit)
        except zlib.error:
            raise invalid("The request's body does not decompress.") from None
        self.budget.spend(len(data))
        if not decompressor.eof:
            raise invalid("The request's compressed body is cut short.")
        return data

    async def run_until_deadline(
        self, work: Callable[[], Awaitable[Reply]], nursery: trio.Nursery
    ) -> Reply:
        """Run `work`, and give up at the deadline or when the client disconnects.

        A cancelled call lasts until its kernel ends, so it runs in `nursery`, past the reply.
        """
        working, waiting = (trio.CancelScope(deadline=self.deadline) for _ in range(2))
        outcomes: list[Reply | Exception] = []
        ended = trio.Event()

        async def worker() -> None:
            if working.cancel_called or trio.current_time() >= self.deadline:
                return
            try:
                with working:
                    outcomes.append(await work())
            except Exception as failure:
                outcomes.append(failure)
            finally:
                ended.set()
                waiting.cancel()

        nursery.start_soon(worker)
        try:
            if unwatched_until := self.scope.get(UNWATCHED_UNTIL):
                with trio.move_on_at(min(unwatched_until, self.deadline)):
                    await ended.wait()
            if not ended.is_set():
                with waiting:
                    while not self._is_gone:
                        await self._next_chunk()
        finally:
            if not outcomes:
                working.cancel()
        if not outcomes:
            raise client_has_gone() if self._is_gone else Error(Code.DEADLINE_EXCEEDED, _EXPIRED)
        if isinstance(outcomes[0], Reply):
            return outcomes[0]
        raise cast(Exception, outcomes.pop())

    async def send_piece(self, reply: Reply) -> None:
        """Send a body ahead of the last, which `reply` sends. Only the first's headers count."""
        await self._start(reply)
        await self._send({"type": "http.response.body", "body": reply.body, "more_body": True})

    async def _start(self, reply: Reply) -> None:
        if not self.is_started:
            self.is_started = True
            headers = [*reply.headers, *CORS_HEADERS] if self._settings.cors else reply.headers
            start = {"status": reply.status, "headers": headers}
            await self._send(
                {"type": "http.response.start", "trailers": bool(reply.trailers), **start}
            )

    async def reply(self, reply: Reply) -> None:
        if self._is_gone:
            return
        send, has_trailers = self._send, bool(reply.trailers)
        is_early = not (self._is_read or ENDS_EARLY in self.scope)
        await self._start(reply)
        last: dict[str, Any] = {"type": "http.response.body", "body": reply.body}
        if has_trailers:
            await send(last)
            last = {"type": "http.response.trailers", "headers": reply.trailers}
        if not is_early:
            await send(last)
            return
        # Ending the reply to a client that is still sending could lose it. Over HTTP/2 it would
        # crash a plain Hypercorn.
        await send(last | {"more_trailers" if has_trailers else "more_body": True})
        with trio.move_on_after(self._settings.client_timeout):
            while not self._is_read:
                await self._next_chunk()
        if not self._is_gone:
            await send(last | {"headers": []} if has_trailers else last | {"body": b""})
