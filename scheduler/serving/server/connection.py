"""A client's socket, and how long it may keep the server waiting."""

import socket
from contextlib import suppress
from typing import Protocol

import trio

from scheduler.serving.exchange import MIN_BYTES_PER_SECOND, Message, Receive, Send


class Service(Protocol):
    async def handle(self, scope: Message, receive: Receive, send: Send) -> None:
        """The ASGI app."""

    def shed(self, path: str, arrived: float) -> bytes | None:
        """The JSON of a 503, for a POST that need go no further."""


MAX_READ_BYTES = 64 << 10
IDLE_TIMEOUTS = 12  # An idle connection is kept for this many times the client's timeout.
LINGER_SECONDS = 1
LAST_CALL_SECONDS = 0.25


class Polls(trio.abc.Instrument):
    """When the loop last looked at the sockets. On a busy one, reading them all takes a while."""

    last = 0.0

    def after_io_wait(self, timeout: float) -> None:
        self.last = trio.current_time()


class Connection:
    """A plain socket, as trio's own take a pass of the event loop for each write."""

    def __init__(self, client: socket.socket, patience: float, polls: Polls) -> None:
        self._socket = client
        client.setblocking(False)
        with suppress(OSError):  # It has gone already.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.patience, self._polls = patience, polls
        self.arrival = 0.0  # Of the bytes that were read last.
        self.scope = trio.CancelScope()  # Cancelling it closes the connection.
        # The server looks at this now and then. Moving the scope's deadline costs too much.
        self.expiry = trio.current_time() + patience

    def close_if_idle(self) -> None:
        self.expiry = trio.current_time() + IDLE_TIMEOUTS * self.patience

    def close_soon(self) -> None:
        """Not at once, since a busy client's next request may be on its way."""
        self.scope.relative_deadline = LAST_CALL_SECONDS

    async def read(self) -> bytes:
        """Nothing, once the client has gone."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.arrival = self._polls.last
            try:
                return self._socket.recv(MAX_READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    async def write(self, data: bytes) -> None:
        """A client that has gone, or is too slow to read, ends the connection."""
        left, deadline = memoryview(data), None
        try:
            while left:
                try:
                    left = left[self._socket.send(left) :]
                except BlockingIOError:
                    deadline = deadline or trio.current_time() + self.time_to_read(data)
                    with trio.fail_at(min(deadline, trio.current_time() + self.patience)):
                        await trio.lowlevel.wait_writable(self._socket)
        except (OSError, trio.TooSlowError):
            self.scope.cancel()

    def time_to_read(self, data: bytes) -> float:
        return self.patience + len(data) / MIN_BYTES_PER_SECOND

    async def hang_up(self) -> None:
        """Closing with bytes unread would reset the connection, and might lose the last reply."""
        with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
            self._socket.shutdown(socket.SHUT_WR)
            while await self.read():
                pass

    def close(self) -> None:
        self._socket.close()
