"""The sockets on which the server listens: TCP over IPv4 and IPv6, and a Unix socket."""

import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import trio
from attrs import frozen

from devices.errors import Code, Error, invalid
from scheduler.formats.files import quoted
from scheduler.serving.settings import Settings, log

BACKLOG = 0xFFFF  # The system lowers this to its own limit.
MAX_TRIES = 8  # A port that is free at one address may be taken at another.


@frozen
class Listener:
    socket: socket.socket
    ssl_context: ssl.SSLContext | None
    has_http2: bool = True

    @property
    def port(self) -> int | None:
        return None if self.socket.family == socket.AF_UNIX else self.socket.getsockname()[1]

    @property
    def is_local(self) -> bool:
        return self.port is None or ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.socket.getsockname()}"
        host = self.socket.getsockname()[0]
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


async def listen(
    host: str, ports: Iterable[int], settings: Settings, cleanup: ExitStack
) -> list[Listener]:
    """Open every listener, and leave it to `cleanup` to close them."""
    if context := settings.ssl_context:
        context.set_alpn_protocols(["h2", "http/1.1"])
    listeners = []
    for port in dict.fromkeys(ports):
        listeners += [Listener(each, context) for each in await _listen_tcp(host, port, cleanup)]
    if settings.socket_path:
        listeners.append(Listener(_listen_unix(Path(settings.socket_path), cleanup), context))
    if settings.plain_rest_port is not None:
        opened = await _listen_tcp(host, settings.plain_rest_port, cleanup)
        listeners += [Listener(each, None, has_http2=False) for each in opened]
    if not listeners:
        raise invalid("There is nothing to listen on. Give a port, or a socket_path.")
    return listeners


async def addresses_of(hosts: str) -> list[tuple[int, tuple[str, ...]]]:
    """Resolve hosts, with commas between them, to families and addresses. `::` is all of both."""
    names = [name.strip().removeprefix("[").removesuffix("]") for name in hosts.split(",")]
    found = [
        (family, address)
        for name in (["0.0.0.0", *names] if "::" in names else names)
        for family, *_, address in await trio.socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    ]
    return list(dict.fromkeys(found))  # type: ignore[arg-type]


async def _listen_tcp(host: str, port: int, cleanup: ExitStack) -> list[socket.socket]:
    """Listen on one port at each of the host's addresses."""
    try:
        addresses = await addresses_of(host)
        for _ in range(0 if port else MAX_TRIES):
            with suppress(OSError):
                return _bind(addresses, port, cleanup)
        return _bind(addresses, port, cleanup)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "That is no host's name"
        raise Error(
            Code.UNAVAILABLE, f"Cannot listen on port {port} of {host!r}: {cause}."
        ) from None


def _bind(
    addresses: list[tuple[int, tuple[str, ...]]], port: int, cleanup: ExitStack
) -> list[socket.socket]:
    has_ipv4 = any(family == socket.AF_INET for family, _ in addresses)
    with ExitStack() as undo:
        opened = []
        for family, (host, _, *rest) in addresses:
            try:
                listener = socket.create_server((host, port, *rest), family=family, backlog=BACKLOG)
            except OSError as error:
                is_absent = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if is_absent and has_ipv4 and host in ("::", "::1"):  # The machine has no IPv6.
                    continue
                raise
            opened.append(undo.enter_context(listener))
            port = listener.getsockname()[1]
        cleanup.push(undo.pop_all())
    return opened


def _listen_unix(path: Path, cleanup: ExitStack) -> socket.socket:
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    try:
        _remove_if_stale(path)
        listener.bind(os.fspath(path))
        listener.listen(BACKLOG)
    except OSError as error:
        message = f"Cannot listen on the socket {quoted(path)}: {error.strerror or error}."
        raise Error(Code.UNAVAILABLE, message) from None
    cleanup.callback(_remove_if_stale, path.absolute())
    cleanup.callback(listener.close)
    return listener


def _remove_if_stale(path: Path) -> None:
    """Remove a socket on which nobody listens. Another server's is left, as is any other file."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:
            path.unlink()


def announce(listeners: list[Listener]) -> None:
    """Log where the server listens, and who can reach it there."""
    for protocols, has_http2 in [("REST alone, without TLS,", False), ("gRPC and REST", True)]:
        if group := [listener for listener in listeners if listener.has_http2 == has_http2]:
            context = group[0].ssl_context
            if all(listener.is_local for listener in group):
                reach = "So only this machine can connect; the host 0.0.0.0 or :: lets others in."
            elif context and context.verify_mode == ssl.CERT_REQUIRED:
                reach = "Other machines can connect, with a certificate."
            else:
                reach = "Other machines can connect, with no authentication."
            where = " and ".join(map(str, group)) + (", with TLS" if context else "")
            log.info("Listening for %s on %s. %s", protocols, where, reach)
