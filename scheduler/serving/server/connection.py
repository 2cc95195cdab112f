"""A client's socket, with or without TLS, and how long it may keep the server waiting."""

import re
import select
import socket
import ssl
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

import trio

from scheduler.serving.exchange import MIN_BYTES_PER_SECOND

MAX_HEAD_BYTES = 64 << 10
MAX_READ_BYTES = 64 << 10  # More than a TLS record, so no byte is left where polling can't see it.
IDLE_TIMEOUTS = 12  # An idle connection is kept for this many times the client's timeout.
LINGER_SECONDS = 1
GRACE_SECONDS = 0.25

_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_ORIGIN = re.compile(rb"^https?://[^/]*", re.IGNORECASE)  # A request for a proxy starts so.


@lru_cache(64)
def path_of(target: bytes) -> tuple[bytes, str]:
    """The path in a request's target: as it was sent, and decoded."""
    raw = _ORIGIN.sub(b"", target.partition(b"?")[0])
    return raw, unquote(raw.decode(errors="replace"))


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
        with suppress(OSError):  # The client may have gone already, or be on a Unix socket.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.timeout, self._poll_clock = timeout, poll_clock
        self.idle_timeout = IDLE_TIMEOUTS * timeout
        self.arrival = 0.0  # When the bytes that were read last had come.
        self.scope = trio.CancelScope()  # Cancelling it closes the connection.
        # The server polls this, since moving the scope's deadline for each request costs too much.
        self.expiry = trio.current_time() + timeout
        self._is_cut_short = False  # Whether a write has stopped partway. None may follow it.

    def close(self) -> None:
        self._socket.close()

    def close_if_idle(self) -> None:
        self.expiry = trio.current_time() + self.idle_timeout

    def close_soon(self) -> None:
        """Close after a short grace, since a busy client's next request may be on its way."""
        self.scope.relative_deadline = GRACE_SECONDS

    async def start_tls(self, context: ssl.SSLContext) -> None:
        """Make the TLS handshake, or raise an OSError."""
        self._socket = context.wrap_socket(self._socket, True, do_handshake_on_connect=False)
        while True:
            try:
                return self._socket.do_handshake()
            except ssl.SSLWantReadError:
                await trio.lowlevel.wait_readable(self._socket)
            except ssl.SSLWantWriteError:
                await trio.lowlevel.wait_writable(self._socket)

    async def read(self) -> bytes:
        """Wait for some bytes. Return none once the client has gone."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.arrival = self._poll_clock.last
            try:
                return self._socket.recv(MAX_READ_BYTES)
            except _NOT_READY:
                continue
            except OSError:
                return b""

    async def write(self, data: bytes | bytearray) -> None:
        """Send the bytes, or end the connection if the client has gone or reads too slowly."""
        if self._is_cut_short:
            self.scope.cancel()
            return
        left, deadline, self._is_cut_short = memoryview(data), None, True
        try:
            while left:
                try:
                    left = left[self._socket.send(left) :]
                except _NOT_READY:
                    deadline = deadline or trio.current_time() + self.time_to_read(len(data))
                    with trio.fail_at(min(deadline, trio.current_time() + self.timeout)):
                        await trio.lowlevel.wait_writable(self._socket)
            self._is_cut_short = False
        except (OSError, trio.TooSlowError):
            self.scope.cancel()

    def time_to_read(self, size: int) -> float:
        return self.timeout + size / MIN_BYTES_PER_SECOND

    def is_reset(self) -> bool:
        """Whether the client is known to have gone, though some of its bytes are still unread."""
        return bool(self._poll() & (select.POLLERR | select.POLLHUP))

    def is_writable(self) -> bool:
        return bool(self._poll() & select.POLLOUT)

    def _poll(self) -> int:
        polling = select.poll()
        polling.register(self._socket, select.POLLOUT)
        return sum(events for _, events in polling.poll(0))

    async def linger(self) -> None:
        """Discard unread bytes, with which closing would be a reset that might lose the reply."""
        if isinstance(self._socket, ssl.SSLSocket):
            with suppress(OSError, ValueError):  # It sends close_notify, and can't await an answer.
                self._socket.unwrap()
        with suppress(OSError), trio.move_on_after(LINGER_SECONDS):
            self._socket.shutdown(socket.SHUT_WR)
            while await self.read():
                pass
