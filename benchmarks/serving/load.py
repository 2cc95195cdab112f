"""An HTTP/1.1 load generator. It shares the cores with the server, so it does all it can ahead."""

import json
import select
import socket
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, Self

from benchmarks.serving.servers import HOST, MAX_WAIT_SECONDS

MAX_CONNECTIONS = 900  # Within the usual limit on open files.


class Answer(NamedTuple):
    request: int  # Its index.
    status: int
    body: bytes
    due: float  # When it was to be sent.
    seconds: float  # From then.


def predict_request(body: Any) -> bytes:
    data = json.dumps(body).encode()
    return (
        b"POST /v1/models/default:predict HTTP/1.1\r\nHost: localhost\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )


class Load:
    """Sends the requests in rotation, over connections that it keeps."""

    def __init__(self, port: int, requests: Sequence[bytes], connections: int) -> None:
        self._requests, self._numbers = requests, count()
        self._poll = select.epoll()
        self._sockets: dict[int, socket.socket] = {}
        for _ in range(connections):
            connection = socket.create_connection((HOST, port))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._sockets[connection.fileno()] = connection
            self._poll.register(connection, select.EPOLLIN)
        self._idle = list(self._sockets)
        self._busy: dict[int, tuple[int, float, bytes]] = {}
        self._answers: list[Answer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for closable in (self._poll, *self._sockets.values()):
            closable.close()

    def closed_loop(self, is_done: Callable[[], bool]) -> list[Answer]:
        """Each connection asks again as soon as it is answered."""
        while not is_done():
            while self._idle:
                self._send(time.monotonic())
            self._receive(0.1)
        return self._finish()

    def open_loop(self, rate: float, requests: int) -> list[Answer]:
        """Requests are due evenly. One that finds no connection free is late, and that counts."""
        start, sent = time.monotonic(), 0
        while sent < requests:
            now = time.monotonic()
            while sent < requests and self._idle and (due := start + sent / rate) <= now:
                self._send(due)
                sent += 1
            time.sleep(0.001)  # Waking for each answer would cost the server more than the request.
            self._receive(0)
        return self._finish()

    def _finish(self) -> list[Answer]:
        while self._busy:
            if not self._receive(MAX_WAIT_SECONDS):
                raise RuntimeError("The server has stopped answering.")
        answers, self._answers = self._answers, []
        return answers

    def _send(self, due: float) -> None:
        number, index = self._idle.pop(), next(self._numbers) % len(self._requests)
        self._sockets[number].sendall(self._requests[index])
        self._busy[number] = (index, due, b"")

    def _receive(self, timeout: float) -> bool:
        events = self._poll.poll(timeout)
        for number, _ in events:
            if not (data := self._sockets[number].recv(1 << 16)):
                raise RuntimeError("The server closed a connection.")
            index, due, earlier = self._busy.pop(number)
            data = earlier + data
            if data.endswith(b"}"):  # Which in these replies is only ever last.
                body = data.partition(b"\r\n\r\n")[2]
                self._answers.append(
                    Answer(index, int(data[9:12]), body, due, time.monotonic() - due)
                )
                self._idle.append(number)
            else:
                self._busy[number] = (index, due, data)
        return bool(events)
