"""HTTP/2: Hypercorn's protocol, on our connection."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Container
from typing import Any, cast

import trio
from h2.settings import SettingCodes
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.trio.worker_context import WorkerContext
from hyperframe.frame import GoAwayFrame
from priority.priority import DeadlockError

from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.exchange import ARRIVAL, Message, Send
from scheduler.serving.server.connection import Connection

PREFACE = b"PRI * HTTP/2.0\r\n"
MAX_STREAMS = 128  # A client keeps further calls on that connection waiting.
WINDOW_BYTES = 4 << 20
PIECE_BYTES, MAX_PARSING_SECONDS = 4 << 10, 0.005

_CONFIG = Config.from_mapping(
    errorlog=None,
    h2_max_concurrent_streams=MAX_STREAMS,
    include_date_header=False,
    include_server_header=False,
    keep_alive_max_requests=math.inf,
)
# This tells a client to start no more calls. h2's own would also forbid answering those in flight.
_GOAWAY = GoAwayFrame(last_stream_id=2**31 - 1).serialize()


class _Streams(dict[int, Any]):
    """The open streams by id. It drops the frames that Hypercorn hands to an answered one."""

    def __missing__(self, stream_id: int) -> "_Streams":
        return self

    async def handle(self, event: object) -> None:
        pass


class _RoundRobin:
    """The streams that have something to send, in turn.

    It replaces Hypercorn's tree of priorities, which took half of a busy connection's time.
    """

    def __init__(self, streams: Container[int]) -> None:
        self._streams = streams
        self._ready: dict[int, None] = {}

    def __next__(self) -> int:
        if not self._ready:
            raise DeadlockError
        stream_id = next(iter(self._ready))
        self._ready[stream_id] = self._ready.pop(stream_id)
        return stream_id

    def unblock(self, stream_id: int) -> None:
        if stream_id in self._streams:
            self._ready[stream_id] = None

    def block(self, stream_id: int) -> None:
        self._ready.pop(stream_id, None)

    remove_stream = block

    def insert_stream(self, *_: object, **__: object) -> None:
        pass

    reprioritize = insert_stream


class Http2(H2Protocol):
    """Serves one HTTP/2 connection, and is also the task group that Hypercorn asks for.

    Only `serve` and `_write` wait for the socket. So a call that arrives together with its own
    cancellation never starts.
    """

    def __init__(self, connection: Connection, dispatcher: Dispatcher) -> None:
        unused = cast(Any, None)
        context, tasks, state = WorkerContext(None), cast(Any, self), cast(Any, {})
        super().__init__(unused, _CONFIG, context, tasks, state, False, None, None, self._notice)
        self.streams, self.priority = _Streams(), cast(Any, _RoundRobin(self.stream_buffers))
        self.connection.config.validate_outbound_headers = False  # They are all our own.
        self.connection.config.normalize_outbound_headers = False
        self._client, self._dispatcher = connection, dispatcher
        self._has_output = trio.Event()
        self._goaway = b""
        self._is_draining = False

    async def serve(self, data: bytes, is_draining: bool) -> None:
        async with trio.open_nursery() as self._nursery:
            await self.initiate()
            self.connection.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES})
            self.connection.increment_flow_control_window(WINDOW_BYTES)
            self._nursery.start_soon(self._write)
            try:
                with self._client.scope:
                    self._client.close_if_idle()
                    await self._feed(data)
                    if is_draining:
                        self.drain()
                    while data := await self._client.read():
                        await self._feed(data)
            finally:
                await self.handle(Closed())
                self.connection.close_connection()
                self._has_output.set()

    def drain(self) -> None:
        self._is_draining, self._goaway = True, _GOAWAY
        self._has_output.set()
        if not self.streams:
            self._client.scope.cancel()

    async def _feed(self, data: bytes) -> None:
        """Parse a read in pieces, since it may hold a hundred calls and must delay no deadline."""
        pause_at = trio.current_time() + MAX_PARSING_SECONDS
        for start in range(0, len(data), PIECE_BYTES):
            if trio.current_time() > pause_at:
                await trio.lowlevel.checkpoint()
                pause_at = trio.current_time() + MAX_PARSING_SECONDS
            await self.handle(RawData(data[start : start + PIECE_BYTES]))

    async def _write(self) -> None:
        is_last = False
        while not is_last:
            await self._has_output.wait()
            self._has_output, is_last = trio.Event(), self.closed
            data, self._goaway = self.connection.data_to_send() + self._goaway, b""
            await self._client.write(data)

    # The rest are called by Hypercorn.

    async def _flush(self) -> None:
        self._has_output.set()

    async def _window_updated(self, stream_id: int | None) -> None:
        """Wake one stream, or for the connection's window only those that have bytes waiting."""
        waiting = (number for number, buffer in self.stream_buffers.items() if buffer.buffer)
        for number in [stream_id] if stream_id else list(waiting):
            await super()._window_updated(number)

    async def _close_stream(self, stream_id: int) -> None:
        await super()._close_stream(stream_id)
        if buffer := self.stream_buffers.get(stream_id):  # Hypercorn leaks a reset stream's.
            await buffer.close()
            self.priority.unblock(stream_id)
        if not self.streams:
            self._client.close_if_idle()
            if self._is_draining:
                self._client.scope.cancel()

    async def _notice(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._client.scope.cancel()
        elif isinstance(event, Updated) and not event.idle:
            self._client.expiry = math.inf

    def spawn(self, function: Callable[[], Awaitable[None]]) -> None:
        self._nursery.start_soon(function)

    async def spawn_app(self, app: object, config: Config, scope: Message, send: Send) -> Send:
        scope[ARRIVAL] = self._client.arrival
        call = _AsgiChannel(self._client, send)
        self._nursery.start_soon(self._dispatcher.handle, scope, call.receive, call.send)
        return call.put


class _AsgiChannel:
    """One stream's ASGI events. They need no bound: the app takes a body as fast as it comes."""

    def __init__(self, client: Connection, send: Send) -> None:
        self._client, self._send = client, send
        self._messages: deque[Message] = deque()
        self._receivers = trio.lowlevel.ParkingLot()
        self._time_to_read = client.timeout

    async def put(self, message: Message) -> None:
        self._messages.append(message)
        self._receivers.unpark()

    async def receive(self) -> Message:
        while not self._messages:
            await self._receivers.park()
        return self._messages.popleft()

    async def send(self, message: Message) -> None:
        """Send an event, or end the connection if the client stalls it with a shut window."""
        if "body" in message:
            self._time_to_read = self._client.time_to_read(message["body"])
        with trio.move_on_after(self._time_to_read) as sending:
            await self._send(message)
        if sending.cancelled_caught:
            self._client.scope.cancel()
