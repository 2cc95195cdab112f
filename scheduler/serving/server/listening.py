"""Accepting connections, and ending them with no request lost."""

import ipaddress
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial

import trio

from devices.errors import Code, Error
from scheduler.serving.server.connection import LAST_CALL_SECONDS, Asgi, Connection
from scheduler.serving.server.http1 import Http1
from scheduler.serving.server.http2 import PREFACE, Http2
from scheduler.serving.settings import Settings, log


async def serve(
    app: Asgi,
    host: str,
    ports: Iterable[int],
    settings: Settings,
    until: Callable[[], Awaitable[object]],
    task_status: trio.TaskStatus[list[int]],
) -> None:
    server = _Server(app, settings.client_timeout)
    with ExitStack() as listening:
        listeners = []
        for port in dict.fromkeys(ports):
            for listener in await _listen(host, port):
                listening.enter_context(listener.socket)
                listeners.append(listener)
        addresses = [listener.socket.getsockname()[:2] for listener in listeners]
        async with trio.open_nursery() as sweeping:
            sweeping.start_soon(server.close_expired)
            async with trio.open_nursery() as connections:
                async with trio.open_nursery() as accepting:
                    accept = partial(trio.serve_listeners, handler_nursery=connections)
                    await accepting.start(accept, server.handle, listeners)
                    _announce(addresses)
                    task_status.started([port for _, port in addresses])
                    await until()
                    accepting.cancel_scope.cancel()  # Which closes the listeners.
                log.info("Stopping, once the requests in flight are answered.")
                server.drain()
                connections.cancel_scope.relative_deadline = settings.shutdown_timeout
            sweeping.cancel_scope.cancel()


async def _listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "That is no host's name")
        raise Error(
            Code.UNAVAILABLE, f"Cannot listen on port {port} of {host!r}: {cause}."
        ) from None


def _announce(addresses: list[tuple[str, int]]) -> None:
    listed = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in addresses)
    reach = (
        "That is loopback, so only this machine can connect; the host 0.0.0.0 lets others in."
        if all(ipaddress.ip_address(host).is_loopback for host, _ in addresses)
        else "Other machines can connect, with no authentication."
    )
    log.info("Listening for gRPC and REST on %s. %s", " and ".join(listed), reach)


class _Server:
    def __init__(self, app: Asgi, patience: float) -> None:
        self._app, self._patience = app, patience
        self._drains: dict[Connection, Callable[[], None]] = {}
        self._is_draining = False

    def drain(self) -> None:
        self._is_draining = True
        for drain in self._drains.values():
            drain()

    async def close_expired(self) -> None:
        while True:
            await trio.sleep(self._patience / 4)
            now = trio.current_time()
            for connection in self._drains:
                if connection.expiry < now:
                    connection.scope.cancel()

    async def handle(self, stream: trio.SocketStream) -> None:
        with closing(Connection(stream, self._patience)) as connection:
            try:
                await self._converse(connection)
            except Exception:
                log.exception("A connection raised an exception, and is closed.")
            finally:
                self._drains.pop(connection, None)

    async def _converse(self, connection: Connection) -> None:
        data = b""
        with trio.move_on_after(self._patience) as opening:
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
        protocol = (Http2 if data.startswith(PREFACE) else Http1)(connection, self._app)
        self._drains[connection] = protocol.drain
        await protocol.serve(data, self._is_draining)
        await connection.hang_up()


def _cancel_soon(scope: trio.CancelScope) -> None:
    scope.deadline = min(scope.deadline, trio.current_time() + LAST_CALL_SECONDS)
