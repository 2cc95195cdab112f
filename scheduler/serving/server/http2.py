"""HTTP/2: from h2's events to ASGI.

A connection has one task that reads, one that writes, one for its timers, and one for each call.
Calls start only once a read is parsed, so one that arrives with its own cancellation never does.
"""

import math
import random
from contextlib import suppress
from typing import Any

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes
from h2.settings import Settings as H2Settings
from hyperframe.frame import GoAwayFrame

from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.exchange import ARRIVAL, WHOLE_BODY, Headers, Message
from scheduler.serving.server.connection import GRACE_SECONDS, MAX_HEAD_BYTES, Connection
from scheduler.serving.server.frames import MAX_BLOCK_BYTES, MAX_FRAME_BYTES, FrameFilter
from scheduler.serving.server.header_blocks import (
    CachingDecoder,
    CachingEncoder,
    is_too_long,
    scope_of,
)
from scheduler.serving.server.streams import Output, Stream
from scheduler.serving.settings import Settings

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
WINDOW_BYTES = 4 << 20  # For each call, and for all the calls on a connection together.
MAX_PARSING_SECONDS = 0.005
CREDIT_PER_CALL = 8  # A call's own frames, with a reset, a ping and updates to windows.
AGE_JITTER = 0.1  # Clients that connected together should not reconnect together.

_ANY_STREAM = 2**31 - 1
_KEEPALIVE_PING, _GOAWAY_PING = b"liveness", b"draining"
_CONFIG = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,  # `scope_of` does this.
    normalize_inbound_headers=False,
    validate_outbound_headers=False,  # They are all our own.
    normalize_outbound_headers=False,
)


class _H2Connection(H2Connection):
    MAX_CLOSED_STREAMS = 1024  # The default takes megabytes on a connection that lasts.

    def __init__(self, max_streams: int) -> None:
        super().__init__(_CONFIG)
        self.encoder: CachingEncoder = CachingEncoder()
        self.decoder = CachingDecoder(MAX_BLOCK_BYTES)
        announced = {
            SettingCodes.MAX_CONCURRENT_STREAMS: max_streams,
            SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            SettingCodes.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
        }
        self.local_settings = H2Settings(client=False, initial_values=announced)
        self.max_inbound_frame_size = MAX_FRAME_BYTES
        self.initiate_connection()
        self.increment_flow_control_window(WINDOW_BYTES - self.inbound_flow_control_window)
        # h2 would end the connection for a stream too many, so we enforce that limit.
        del self.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS]


class Http2:
    """Answers the calls of one HTTP/2 connection."""

    def __init__(self, connection: Connection, dispatcher: Dispatcher, settings: Settings) -> None:
        self._connection, self._dispatcher, self._settings = connection, dispatcher, settings
        self._h2 = _H2Connection(settings.max_concurrent_streams)
        self._frames = FrameFilter()
        self._output = Output(self._h2, connection, self._frames)
        self._streams: dict[int, Stream] = {}
        self._unstarted: list[Stream] = []
        self._last_headers: Headers | None = None  # Most calls repeat these, and so their scope.
        self._last_scope: Message | None = None
        self._last_stream_id = _ANY_STREAM  # Later streams are refused.
        self._idle_since = trio.current_time()
        self._in_service = trio.CancelScope()  # Cancelling it starts a graceful shutdown.
        self._has_seen_goaway = trio.Event()
        self._reads = trio.lowlevel.ParkingLot()  # A task waits here for the client's next bytes.

    async def serve(self, data: bytes, is_draining: bool) -> None:
        self._connection.expiry = math.inf
        if is_draining:
            self.drain()
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._output.write)
            with self._connection.scope:
                async with trio.open_nursery() as timers:
                    timers.start_soon(self._retire)
                    timers.start_soon(self._keep_alive)
                    await self._read(data)
                    timers.cancel_scope.cancel()

    def drain(self) -> None:
        self._in_service.cancel()

    async def _read(self, data: bytes) -> None:
        code, cause = ErrorCodes.NO_ERROR, ""
        try:
            self._h2.receive_data(PREFACE)
            await self._feed(data.removeprefix(PREFACE))
            while data := await self._connection.read():
                if self._reads:
                    self._reads.unpark()
                await self._feed(data)
        except ProtocolError as error:
            code, cause = error.error_code, str(error)
        finally:
            for stream in self._streams.values():
                stream.close()
            self._go_away(self._h2.highest_inbound_stream_id, code, cause)
            self._output.close()

    async def _feed(self, data: bytes) -> None:
        """Parse a read in steps, since it may hold a hundred calls and must delay no deadline."""
        pause_at = trio.current_time() + MAX_PARSING_SECONDS
        for step, frames in enumerate(self._frames.split(data)):
            if step and trio.current_time() > pause_at:
                await trio.lowlevel.checkpoint()
                pause_at = trio.current_time() + MAX_PARSING_SECONDS
            for event in self._h2.receive_data(frames):
                self._handle(event)
        for stream in self._unstarted:
            if not stream.is_closed:
                self._frames.credit += CREDIT_PER_CALL
                self._nursery.start_soon(self._answer, stream)
        self._unstarted.clear()
        self._close_if_done()
        if self._output.flush():
            await self._output.wait()

    def _handle(self, event: Any) -> None:
        match event:
            case events.RequestReceived():
                self._open(event.stream_id, event.headers)
            case events.DataReceived():
                if stream := self._streams.get(event.stream_id):
                    self._frames.credit += bool(event.data)
                    stream.add(event.data, event.flow_controlled_length)
                else:
                    self._h2.acknowledge_received_data(
                        event.flow_controlled_length, event.stream_id
                    )
            case events.StreamEnded():
                if stream := self._streams.get(event.stream_id):
                    stream.complete()
            case events.WindowUpdated():
                self._output.wake()
            case events.StreamReset():
                if stream := self._streams.get(event.stream_id):
                    self._forget(stream)
                    self._output.wake()
            case events.RemoteSettingsChanged():
                self._h2.encoder.cache.clear()
                self._output.wake()
            case events.PingAckReceived(ping_data=data) if data == _GOAWAY_PING:
                self._has_seen_goaway.set()
            case events.ConnectionTerminated():
                raise ProtocolError("The client has reported an error.")

    def _open(self, stream_id: int, headers: Headers) -> None:
        is_full = len(self._streams) >= self._settings.max_concurrent_streams
        if is_full or stream_id > self._last_stream_id:
            self._output.reset(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        if headers != self._last_headers:
            if is_too_long(headers):
                with suppress(ProtocolError):  # A later frame of this step may have reset it.
                    self._h2.send_headers(stream_id, [(b":status", b"431")], end_stream=True)
                self._output.reset(stream_id, ErrorCodes.NO_ERROR)
                return
            self._last_headers, self._last_scope = headers, scope_of(headers)
        if self._last_scope is None:
            self._output.reset(stream_id, ErrorCodes.PROTOCOL_ERROR)
            return
        scope = {**self._last_scope, ARRIVAL: self._connection.arrival}
        self._streams[stream_id] = stream = Stream(stream_id, scope, self._output)
        self._unstarted.append(stream)

    async def _answer(self, stream: Stream) -> None:
        try:
            if stream.is_complete and not stream.is_closed:
                stream.scope[WHOLE_BODY] = stream.take_body()
            await self._dispatcher.handle(stream.scope, stream.receive, stream.send)
        finally:
            stream.reset(ErrorCodes.INTERNAL_ERROR)  # That does nothing to an answered stream.
            self._forget(stream)
            self._close_if_done()

    def _forget(self, stream: Stream) -> None:
        stream.close()
        if self._streams.pop(stream.id, None) and not self._streams:
            self._idle_since = trio.current_time()

    def _close_if_done(self) -> None:
        if not self._streams and (self._frames.has_goaway or self._last_stream_id < _ANY_STREAM):
            self._connection.scope.cancel()

    async def _retire(self) -> None:
        """Shut down gracefully once the connection is too old or idle, or the server stops."""
        settings, cause = self._settings, "max_age"
        jitter = random.SystemRandom().uniform(1 - AGE_JITTER, 1 + AGE_JITTER)
        max_idle = settings.max_connection_idle or self._connection.idle_timeout
        with self._in_service:
            with trio.move_on_after(settings.max_connection_age * jitter):
                await trio.sleep(max_idle)
                while self._streams or trio.current_time() < self._idle_since + max_idle:
                    since = trio.current_time() if self._streams else self._idle_since
                    await trio.sleep_until(since + max_idle)
                cause = "max_idle"
        if self._in_service.cancelled_caught:
            cause = "shutdown"
        # Calls may be on their way. The answer to a ping comes after the last of them.
        self._go_away(_ANY_STREAM, ErrorCodes.NO_ERROR, cause)
        self._ping(_GOAWAY_PING)
        with trio.move_on_after(GRACE_SECONDS):
            await self._has_seen_goaway.wait()
        self._go_away(self._h2.highest_inbound_stream_id, ErrorCodes.NO_ERROR, cause)
        self._close_if_done()
        if cause == "max_age":
            self._connection.scope.relative_deadline = settings.max_connection_age_grace

    async def _keep_alive(self) -> None:
        """Ping a silent client, and end the connection if it stays silent."""
        connection = self._connection
        while True:
            await trio.sleep_until((heard_at := connection.arrival) + self._settings.keepalive_time)
            if connection.arrival == heard_at:
                self._ping(_KEEPALIVE_PING)
                with trio.move_on_after(self._settings.keepalive_timeout) as waiting:
                    await self._reads.park()
                if waiting.cancelled_caught:
                    connection.scope.cancel()
                    return

    def _ping(self, data: bytes) -> None:
        with suppress(ProtocolError):  # The connection may have failed in this pass of the loop.
            self._h2.ping(data)
        self._output.flush()

    def _go_away(self, last_stream_id: int, code: int, cause: str) -> None:
        """Send a GOAWAY. After h2's own, the calls in flight could not be answered."""
        self._last_stream_id = min(self._last_stream_id, last_stream_id)
        debug_data = cause[:200].encode(errors="replace")
        self._output.flush(GoAwayFrame(0, self._last_stream_id, code, debug_data).serialize())
