"""The server under its costliest requests: its memory, and the wait for a health check."""

import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import Bench
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Figure, Table
from benchmarks.serving import stress
from benchmarks.serving.servers import started
from benchmarks.system import peak_bytes
from benchmarks.targets import TARGETS


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    header = ["requests", "protocol", "statuses", "slowest health check", "peak memory"]
    title = f"The costliest requests, to a server with {stress.MEMORY_CAP >> 30} GiB"
    return [Table(title, header, [*map(_row, stress.REQUESTS)])]


def _row(name: str) -> list[Cell]:
    with started(sys.executable, "-m", stress.__name__) as server, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(in_fresh_process, stress.send, server.port, name)
        slowest = Figure(1e3 * max(stress.health_checks(server.port, sending.done)), "ms")
        peak = Figure(peak_bytes(server.pid) / 2**20, "MiB")
    target = TARGETS["serving"]["health check, ms"]
    return [name, stress.REQUESTS[name][0], sending.result(), slowest.against(target), peak]
