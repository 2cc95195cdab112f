"""Accepting connections, and ending them with no request lost."""

import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial

import trio

from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.server.connection import GRACE_SECONDS, Connection, PollClock
from scheduler.serving.server.http1 import Http1
from scheduler.serving.server.http2 import PREFACE, Http2
from scheduler.serving.server.listeners import Listener, announce, listen
from scheduler.serving.settings import Settings, log

MAX_ACCEPTS_AT_ONCE = 256
ACCEPT_RETRY_SECONDS = 0.1
SECONDS_BETWEEN_REPORTS = 10


async def serve(
    dispatcher: Dispatcher,
    host: str,
    ports: Iterable[int],
    settings: Settings,
    until: Callable[[], Awaitable[object]],
    task_status: trio.TaskStatus[list[int]],
) -> None:
    """Serve until `until` returns, then close the listeners and finish what is in flight."""
    with ExitStack() as listening:
        listeners = await listen(host, ports, settings, listening)
        async with trio.open_nursery() as sweeping:
            server = _Server(dispatcher, settings)
            await sweeping.start(server.expire_connections)
            async with trio.open_nursery() as connections:
                async with trio.open_nursery() as accepting:
                    for listener in listeners:
                        accepting.start_soon(server.accept, listener, connections)
                    announce(listeners)
                    task_status.started([*{each.port: None for each in listeners if each.port}])
                    await until()
                    accepting.cancel_scope.cancel()
                listening.close()
                log.info("Stopping, once the requests in flight are answered.")
                server.drain()
                connections.cancel_scope.relative_deadline = settings.shutdown_timeout
            sweeping.cancel_scope.cancel()


class _Server:
    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        self._dispatcher, self._settings = dispatcher, settings
        self._timeout = settings.client_timeout
        self._poll_clock = PollClock()
        self._drains: dict[Connection, Callable[[], None]] = {}
        self._is_draining = False
        self._next_report = 0.0

    def drain(self) -> None:
        self._is_draining = True
        self._dispatcher.drain()
        for drain in self._drains.values():
            drain()

    async def expire_connections(self, task_status: trio.TaskStatus[None]) -> None:
        """Note when requests arrive, and close the connections that have expired."""
        trio.lowlevel.add_instrument(self._poll_clock)
        try:
            task_status.started()
            while True:
                await trio.sleep(self._timeout / 4)
                now = trio.current_time()
                for connection in self._drains:
                    if connection.expiry < now:
                        connection.scope.cancel()
        finally:
            trio.lowlevel.remove_instrument(self._poll_clock)

    async def accept(self, listener: Listener, connections: trio.Nursery) -> None:
        """Accept many clients in each pass of the loop. One by one, they would queue unseen."""

        def accept_waiting() -> None:
            with suppress(BlockingIOError):
                for _ in range(MAX_ACCEPTS_AT_ONCE):
                    connections.start_soon(self._handle, listener.socket.accept()[0], listener)

        listener.socket.setblocking(False)
        try:
            while True:
                await trio.lowlevel.wait_readable(listener.socket)
                try:
                    accept_waiting()
                except OSError as error:  # Too many open files, most likely.
                    log.warning("Cannot accept a connection: %s.", error.strerror)
                    await trio.sleep(ACCEPT_RETRY_SECONDS)
        finally:
            with suppress(OSError):
                accept_waiting()

    async def _handle(self, client: socket.socket, listener: Listener) -> None:
        with closing(Connection(client, self._timeout, self._poll_clock)) as connection:
            try:
                await self._serve_protocol(connection, listener)
            except Exception:
                log.exception("A connection raised an exception, and is closed.")
            finally:
                self._drains.pop(connection, None)

    async def _serve_protocol(self, connection: Connection, listener: Listener) -> None:
        with trio.move_on_after(self._timeout) as opening:
            # A request that is on its way is in flight. A client that says nothing has none.
            self._drains[connection] = partial(_cancel_soon, opening)
            if self._is_draining:
                _cancel_soon(opening)
            data = await self._open(connection, listener)
        if opening.cancelled_caught or not data:
            return
        protocol = (
            Http2(connection, self._dispatcher, self._settings)
            if listener.has_http2 and data.startswith(PREFACE)
            else Http1(connection, self._dispatcher)
        )
        self._drains[connection] = protocol.drain
        await protocol.serve(data, self._is_draining)
        await connection.linger()

    async def _open(self, connection: Connection, listener: Listener) -> bytes:
        """Start any TLS, and read enough to tell the protocol. Return nothing if that fails."""
        if listener.ssl_context:
            try:
                await connection.start_tls(listener.ssl_context)
            except OSError as error:
                self._report_handshake(error)
                await connection.linger()
                return b""
        data = b""
        while len(data) < len(PREFACE) and PREFACE.startswith(data):
            if not (more := await connection.read()):
                return b""
            data += more
        return data

    def _report_handshake(self, error: OSError) -> None:
        """Log a failed handshake, at a bounded rate. A probe that only connects is no failure."""
        is_probe = isinstance(error, ssl.SSLEOFError) or not isinstance(error, ssl.SSLError)
        if not is_probe and trio.current_time() >= self._next_report:
            self._next_report = trio.current_time() + SECONDS_BETWEEN_REPORTS
            log.warning("A client's TLS handshake failed: %s", error)


def _cancel_soon(scope: trio.CancelScope) -> None:
    scope.deadline = min(scope.deadline, trio.current_time() + GRACE_SECONDS)
