"""What the two versions of HTTP share: a client's socket, and each request's events."""

import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

import trio

from scheduler.serving.exchange import Message, Receive, Send

Asgi: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]

MAX_READ_BYTES = 64 << 10
IDLE_TIMEOUTS = 12  # An idle connection is kept for this many times the client's timeout.
LINGER_SECONDS = 1


class Connection:
    """A plain socket, as trio's own take a pass of the event loop for each write."""

    def __init__(self, stream: trio.SocketStream, app: Asgi, patience: float) -> None:
        self._socket = socket.socket(fileno=stream.socket.detach())
        self._socket.setblocking(False)
        self._app = app
        self.patience = patience
        self.reading = trio.CancelScope()  # Its end is the connection's.

    def close_if_idle(self) -> None:
        self.reading.relative_deadline = IDLE_TIMEOUTS * self.patience

    async def read(self) -> bytes:
        """Nothing, once the client has gone."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(MAX_READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    async def write(self, data: bytes) -> None:
        """A client that has gone, or has stopped reading, ends the connection."""
        left = memoryview(data)
        try:
            while left:
                try:
                    left = left[self._socket.send(left) :]
                except BlockingIOError:
                    with trio.fail_after(self.patience):
                        await trio.lowlevel.wait_writable(self._socket)
        except (OSError, trio.TooSlowError):
            self.reading.cancel()

    async def run_app(self, scope: Message, inbox: "Inbox", send: Send) -> None:
        await self._app(scope, inbox.receive, send)
        if not inbox.has_ended:  # The app gave up on a client that was slow to take its reply.
            self.reading.cancel()

    async def hang_up(self) -> None:
        """Closing with bytes unread would reset the connection, and might lose the last reply."""
        with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
            self._socket.shutdown(socket.SHUT_WR)
            while await self.read():
                pass

    def close(self) -> None:
        self._socket.close()


class Inbox:
    """One request's ASGI events. It needs no bound: the app takes a body as fast as it comes."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._waiting = trio.lowlevel.ParkingLot()
        self.has_ended = False

    def put(self, message: Message) -> None:
        self.has_ended |= message["type"] == "http.disconnect"
        self._messages.append(message)
        if self._waiting:
            self._waiting.unpark()

    async def receive(self) -> Message:
        while not self._messages:
            await self._waiting.park()
        return self._messages.popleft()
