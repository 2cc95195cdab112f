"""The streams of an HTTP/2 connection, as ASGI's `receive` and `send`, and their shared output."""

from contextlib import suppress

import trio
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from scheduler.serving.exchange import Headers, Message
from scheduler.serving.server.connection import Connection
from scheduler.serving.server.frames import MAX_FRAME_BYTES, FrameFilter

MAX_UNSENT_BYTES = 256 << 10
CREDIT_PER_FRAME = 3  # A client may answer a DATA frame with two updates to windows and a ping.


class Output:
    """The frames that wait for the socket. Those of one pass of the loop go in one write."""

    def __init__(self, h2: H2Connection, connection: Connection, frames: FrameFilter) -> None:
        self.h2, self.connection, self.frames = h2, connection, frames
        self._unsent = bytearray()
        self._is_closed = False
        self._writer, self._waiting = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()

    def flush(self, frame: bytes = b"") -> bool:
        """Queue h2's frames and then this one. Return whether the caller should `wait`."""
        self._unsent += self.h2.data_to_send() + frame
        if self._unsent and self._writer:
            self._writer.unpark()
        return len(self._unsent) > MAX_UNSENT_BYTES

    def reset(self, stream_id: int, code: ErrorCodes) -> None:
        with suppress(ProtocolError):  # The stream may have closed already.
            self.h2.reset_stream(stream_id, code)

    async def wait(self) -> None:
        """Wait until a write starts, a window opens or a stream closes."""
        await self._waiting.park()

    def wake(self) -> None:
        if self._waiting:
            self._waiting.unpark_all()

    def close(self) -> None:
        self._is_closed = True
        self._writer.unpark()
        self.wake()

    async def write(self) -> None:
        while self._unsent or not self._is_closed:
            if self._unsent:
                data, self._unsent = self._unsent, bytearray()
                self.wake()
                await self.connection.write(data)
            else:
                await self._writer.park()


class Stream:
    """One call. The client's window opens only as the app takes the body."""

    def __init__(self, stream_id: int, scope: Message, output: Output) -> None:
        self.id, self.scope, self._output = stream_id, scope, output
        self.is_complete = self.is_closed = self._is_received = False
        self._chunks: list[bytes] = []
        self._window_taken = 0
        self._receivers = trio.lowlevel.ParkingLot()
        self._head: Headers = ()  # The reply's headers, held to go with its first bytes.
        self._has_trailers = self._is_sending = False

    def add(self, data: bytes, window_taken: int) -> None:
        self._chunks.append(data)
        self._window_taken += window_taken
        self._wake()

    def complete(self) -> None:
        self.is_complete = True
        self._wake()

    def close(self) -> None:
        """End the stream on our side. The app is told of a disconnect, and its sends are lost."""
        if not self.is_closed:
            self.is_closed = True
            self._wake()
            if self._chunks:
                self.take_body()

    def reset(self, code: ErrorCodes) -> None:
        if not self.is_closed:
            self._output.reset(self.id, code)
            self._output.flush()
            self.close()

    def _wake(self) -> None:
        if self._receivers:
            self._receivers.unpark_all()

    def take_body(self) -> bytes:
        body, self._chunks, self._is_received = b"".join(self._chunks), [], self.is_complete
        self._output.h2.acknowledge_received_data(self._window_taken, self.id)
        self._window_taken = 0
        self._output.flush()
        return body

    async def receive(self) -> Message:
        while not self.is_closed:
            if self._chunks or (self.is_complete and not self._is_received):
                body = self.take_body()
                return {"type": "http.request", "body": body, "more_body": not self.is_complete}
            await self._receivers.park()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._is_sending:  # An earlier send was cancelled, and part of its body is missing.
            self.reset(ErrorCodes.CANCEL)
        if self.is_closed:
            return
        kind, h2 = message["type"], self._output.h2
        if kind == "http.response.start":
            self._head = ((b":status", b"%d" % message["status"]), *message["headers"])
            self._has_trailers = message.get("trailers", False)
            return
        if kind == "http.response.trailers":
            # With no body, the headers are still held. That makes gRPC's Trailers-Only reply.
            h2.send_headers(self.id, (*self._head, *message["headers"]), end_stream=True)
            is_last = True
        else:
            body = b"" if self.scope["method"] == "HEAD" else message["body"]
            is_last = not (self._has_trailers or message.get("more_body"))
            if self._head and (body or not self._has_trailers):
                h2.send_headers(self.id, self._head)
                self._head = ()
            if body:
                await self._send_body(body, is_last)
            elif is_last:
                h2.end_stream(self.id)
        if is_last:
            if not self.is_complete:
                self.reset(ErrorCodes.NO_ERROR)  # This tells the client to stop sending.
            self.close()
        if self._output.flush() and not self.is_closed:
            await self._output.wait()

    async def _send_body(self, body: bytes, is_last: bool) -> None:
        """Send a frame at a time, in turn with other streams. Reset a stream that is stalled."""
        output, h2, connection = self._output, self._output.h2, self._output.connection
        sent, deadline = 0, None
        self._is_sending = True
        while not self.is_closed:
            room = min(
                h2.local_flow_control_window(self.id), h2.max_outbound_frame_size, MAX_FRAME_BYTES
            )
            if room > 0:
                piece, sent = body[sent : sent + room], sent + room
                h2.send_data(self.id, piece, end_stream=is_last and sent >= len(body))
                output.frames.credit += CREDIT_PER_FRAME
                if sent >= len(body):
                    break
            if output.flush() or room <= 0:
                now = trio.current_time()
                deadline = deadline or now + connection.time_to_read(len(body))
                # Behind a full socket, it is the writer that times a pause.
                pause_ends = now + connection.timeout if room <= 0 else deadline
                with trio.move_on_at(min(deadline, pause_ends)) as waiting:
                    await output.wait()
                if waiting.cancelled_caught:
                    self.reset(ErrorCodes.CANCEL)
        self._is_sending = False
