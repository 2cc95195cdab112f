"""A client's socket, and how long it may keep the server waiting."""

import socket
from contextlib import suppress

import trio

from scheduler.serving.exchange import MIN_BYTES_PER_SECOND

MAX_READ_BYTES = 64 << 10
IDLE_TIMEOUTS = 12  # An idle connection is kept for this many times the client's timeout.
LINGER_SECONDS = 1
GRACE_SECONDS = 0.25


class PollClock(trio.abc.Instrument):
    """Notes when trio last polled the sockets. Under load, a request is read well after that."""

    last = 0.0

    def after_io_wait(self, timeout: float) -> None:
        self.last = trio.current_time()


class Connection:
    """A client's socket. It is a plain one, as trio's take a pass of the loop for each write."""

    def __init__(self, client: socket.socket, timeout: float, poll_clock: PollClock) -> None:
        self._socket = client
        client.setblocking(False)
        with suppress(OSError):  # The client may have gone already.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.timeout, self._poll_clock = timeout, poll_clock
        self.arrival = 0.0  # When the bytes that were read last had come.
        self.scope = trio.CancelScope()  # Cancelling it closes the connection.
        # The server polls this, since moving the scope's deadline for each request costs too much.
        self.expiry = trio.current_time() + timeout

    def close_if_idle(self) -> None:
        self.expiry = trio.current_time() + IDLE_TIMEOUTS * self.timeout

    def close_soon(self) -> None:
        """Close after a short grace, since a busy client's next request may be on its way."""
        self.scope.relative_deadline = GRACE_SECONDS

    async def read(self) -> bytes:
        """Wait for some bytes. Return none once the client has gone."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.arrival = self._poll_clock.last
            try:
                return self._socket.recv(MAX_READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    async def write(self, data: bytes) -> None:
        """Send the bytes, or end the connection if the client has gone or reads too slowly."""
        left, deadline = memoryview(data), None
        try:
            while left:
                try:
                    left = left[self._socket.send(left) :]
                except BlockingIOError:
                    deadline = deadline or trio.current_time() + self.time_to_read(data)
                    with trio.fail_at(min(deadline, trio.current_time() + self.timeout)):
                        await trio.lowlevel.wait_writable(self._socket)
        except (OSError, trio.TooSlowError):
            self.scope.cancel()

    def time_to_read(self, data: bytes) -> float:
        return self.timeout + len(data) / MIN_BYTES_PER_SECOND

    async def linger(self) -> None:
        """Discard unread bytes, with which closing would be a reset that might lose the reply."""
        with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
            self._socket.shutdown(socket.SHUT_WR)
            while await self.read():
                pass
