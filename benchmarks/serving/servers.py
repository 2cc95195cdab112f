"""A server's process, and what Linux says of it."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from attrs import frozen

from benchmarks.processes import ROOT, environment

HOST = "127.0.0.1"
MAX_WAIT_SECONDS = 120


@frozen
class Server:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"The server did not get there in {MAX_WAIT_SECONDS} s.")
        time.sleep(0.02)


@contextmanager
def started(*command: object) -> Iterator[Server]:
    """Run a command, whose last argument, a free port, is added here."""
    with socket.create_server((HOST, 0)) as finder:
        port = finder.getsockname()[1]

    def is_listening() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"The server ended with status {process.returncode}.")
        with socket.socket() as probe:
            return not probe.connect_ex((HOST, port))

    words = [*map(str, command), str(port)]
    with subprocess.Popen(words, cwd=ROOT, env=environment(), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield Server(process.pid, port)
        finally:
            process.kill()


@contextmanager
def trioflow(*arguments: object) -> Iterator[Server]:
    serve = (sys.executable, "-m", "scheduler.cli", "serve")
    with started(*serve, *arguments, "--rest_api_port=0", "--port") as server:
        yield server
