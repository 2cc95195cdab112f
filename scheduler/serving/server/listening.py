"""Accepting connections, and ending them with no request lost."""

import ipaddress
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial

import trio

from devices.errors import Code, Error
from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.server.connection import GRACE_SECONDS, Connection, PollClock
from scheduler.serving.server.http1 import Http1
from scheduler.serving.server.http2 import PREFACE, Http2
from scheduler.serving.settings import Settings, log

MAX_ACCEPTS_AT_ONCE = 256
ACCEPT_RETRY_SECONDS = 0.1


async def serve(
    dispatcher: Dispatcher,
    host: str,
    ports: Iterable[int],
    settings: Settings,
    until: Callable[[], Awaitable[object]],
    task_status: trio.TaskStatus[list[int]],
) -> None:
    """Serve until `until` returns, then close the listeners and finish what is in flight."""
    listeners = await _listen(host, ports)
    async with trio.open_nursery() as sweeping:
        server = _Server(dispatcher, settings.client_timeout)
        await sweeping.start(server.expire_connections)
        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                for listener in listeners:
                    accepting.start_soon(server.accept, listener, connections)
                addresses = [listener.getsockname()[:2] for listener in listeners]
                _announce(addresses)
                task_status.started([port for _, port in addresses])
                await until()
                accepting.cancel_scope.cancel()
            log.info("Stopping, once the requests in flight are answered.")
            server.drain()
            connections.cancel_scope.relative_deadline = settings.shutdown_timeout
        sweeping.cancel_scope.cancel()


async def _listen(host: str, ports: Iterable[int]) -> list[socket.socket]:
    with ExitStack() as undo:
        listeners = []
        for port in dict.fromkeys(ports):
            try:
                opened = await trio.open_tcp_listeners(port, host=host)
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", "That is no host's name")
                message = f"Cannot listen on port {port} of {host!r}: {cause}."
                raise Error(Code.UNAVAILABLE, message) from None
            listeners += [
                undo.enter_context(socket.socket(fileno=o.socket.detach())) for o in opened
            ]
        undo.pop_all()
    return listeners


def _announce(addresses: list[tuple[str, int]]) -> None:
    listed = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in addresses)
    reach = (
        "That is loopback, so only this machine can connect; the host 0.0.0.0 lets others in."
        if all(ipaddress.ip_address(host).is_loopback for host, _ in addresses)
        else "Other machines can connect, with no authentication."
    )
    log.info("Listening for gRPC and REST on %s. %s", " and ".join(listed), reach)


class _Server:
    def __init__(self, dispatcher: Dispatcher, timeout: float) -> None:
        self._dispatcher, self._timeout = dispatcher, timeout
        self._poll_clock = PollClock()
        self._drains: dict[Connection, Callable[[], None]] = {}
        self._is_draining = False

    def drain(self) -> None:
        self._is_draining = True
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

    async def accept(self, listener: socket.socket, connections: trio.Nursery) -> None:
        """Accept many clients in each pass of the loop. One by one, they would queue unseen."""

        def accept_waiting() -> None:
            with suppress(BlockingIOError):
                for _ in range(MAX_ACCEPTS_AT_ONCE):
                    connections.start_soon(self._handle, listener.accept()[0])

        with listener:
            listener.setblocking(False)
            try:
                while True:
                    await trio.lowlevel.wait_readable(listener)
                    try:
                        accept_waiting()
                    except OSError as error:  # Too many open files, most likely.
                        log.warning("Cannot accept a connection: %s.", error.strerror)
                        await trio.sleep(ACCEPT_RETRY_SECONDS)
            finally:
                with suppress(OSError):
                    accept_waiting()

    async def _handle(self, client: socket.socket) -> None:
        with client:
            connection = Connection(client, self._timeout, self._poll_clock)
            try:
                await self._serve_protocol(connection)
            except Exception:
                log.exception("A connection raised an exception, and is closed.")
            finally:
                self._drains.pop(connection, None)

    async def _serve_protocol(self, connection: Connection) -> None:
        data = b""
        with trio.move_on_after(self._timeout) as opening:
            # A request that is on its way is in flight. A client that says nothing has none.
            self._drains[connection] = partial(_cancel_soon, opening)
            if self._is_draining:
                _cancel_soon(opening)
            while len(data) < len(PREFACE) and PREFACE.startswith(data):
                if not (more := await connection.read()):
                    return
                data += more
        if opening.cancelled_caught:
            return
        protocol = (Http2 if data.startswith(PREFACE) else Http1)(connection, self._dispatcher)
        self._drains[connection] = protocol.drain
        await protocol.serve(data, self._is_draining)
        await connection.linger()


def _cancel_soon(scope: trio.CancelScope) -> None:
    scope.deadline = min(scope.deadline, trio.current_time() + GRACE_SECONDS)
