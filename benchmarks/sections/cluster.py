"""A call through two Ray workers, beside plain actors and Dask; and what 100 workers would give."""

import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
import trio
from trio.testing import MockClock

import devices
import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import Array
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Figure, Table
from benchmarks.rounds import Reading, Rounds, interleave
from benchmarks.targets import TARGETS
from benchmarks.timing import Stopwatch

SIZES = {"1 kB": 1_000, "100 MB": 100_000_000}
WORKERS = [f"/job:worker/task:{task}" for task in range(2)]
TURNS_PER_ROUND = 2
MIN_CALLS_PER_TURN = 7  # The first few touch new parts of the object store.
CONCURRENT_CALLS = 1_000
SIMULATED_WORKERS = (1, 2, 10, 30, 100, 300)
SIMULATED_WORK = {"10 ms": 0.01, "100 ms": 0.1, "1 s": 1.0, "10 s": 10.0}

Call = Callable[[Array], Awaitable[Array]]


def _add_one(x: Array) -> Array:
    return x + 1


class _Plain:
    def add_one(self, x: Array) -> Array:
        return x + 1


def _through(workers: list[str]) -> scheduler.Function:
    @scheduler.function
    def chain(x: Array) -> Array:
        for worker in workers:
            with scheduler.device(worker):
                x = x + 1
        return x

    return chain


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    title = "A call through two workers"
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        reason = "Ray is started only where loopback is the only network interface."
        return [Table(title, ["engine", "time"], [["trioflow", Figure(reason=reason)]])]
    results = in_fresh_process(trio.run, _measure_all, bench.rounds * TURNS_PER_ROUND)
    with_dask = {
        (size, "dask"): partial(in_fresh_process, _measure_dask, length)
        for size, length in SIZES.items()
    }
    results |= interleave(with_dask, bench.rounds)
    rows: list[list[Cell]] = []
    for size in SIZES:
        ours, ray, dask = (results[size, e].best("time", "ms") for e in ("trioflow", "ray", "dask"))
        target = TARGETS["two workers / plain actors"][size]
        rows.append([size, ours, ray, dask, ours.over(ray).against(target), ours.over(dask)])
    header = ["array", "trioflow", "plain Ray actors", "Dask", "over Ray", "over Dask"]
    return [Table(title, header, rows), *_scaling(results)]


async def _measure_all(rounds: int) -> dict[tuple[str, str], Rounds]:
    import ray

    async with scheduler.open_runtime(cluster=scheduler.RayCluster({"worker": 2})) as runtime:
        one, two = [await runtime.instantiate(_through(WORKERS[:n])) for n in (1, 2)]
        first, second = (ray.remote(num_cpus=0)(_Plain).remote() for _ in WORKERS)

        async def with_ray(x: Array) -> Array:
            return ray.get(second.add_one.remote(first.add_one.remote(x)))

        measures: dict[tuple[str, str], Callable[[], Reading]] = {
            (size, engine): partial(trio.from_thread.run, _time, call, length, 2)
            for size, length in SIZES.items()
            for engine, call in {"trioflow": two, "ray": with_ray}.items()
        }
        measures["1 kB", "one"] = partial(trio.from_thread.run, _time, one, SIZES["1 kB"], 1)
        measures["1 kB", "many"] = partial(trio.from_thread.run, _time_many, two)
        return await trio.to_thread.run_sync(interleave, measures, rounds)


def _measure_dask(length: int) -> Reading:
    """By itself, since its processes are busy even between calls."""
    from distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(host="127.0.0.1", **options) as client:
        first, second = client.nthreads()

        async def call(x: Array) -> Array:
            if x.nbytes > SIZES["1 kB"]:  # As Dask advises.
                x = client.scatter(x, workers=[first], direct=True, hash=False)
            y = client.submit(_add_one, x, workers=first, pure=False)
            return client.gather(
                client.submit(_add_one, y, workers=second, pure=False), direct=True
            )

        turns = [trio.run(_time, call, length, 2) for _ in range(TURNS_PER_ROUND)]
    return min(turns, key=lambda turn: turn["time"])


async def _time(call: Call, length: int, hops: int) -> Reading:
    watch = Stopwatch([np.ones(length // 4, np.float32)] * MIN_CALLS_PER_TURN)
    calls, start = 0, time.process_time()
    for x in watch:
        answer = await call(x)  # Not the watch's, or they would all stay in the object store.
        calls += 1
    cpu = (time.process_time() - start) / calls
    if not (answer == 1 + hops).all():
        raise RuntimeError("The answer is wrong.")
    return {
        "time": watch.median,
        "cpu a message": cpu / 2,
        "hop": watch.median / (hops + 1),
    }


async def _time_many(call: Call) -> Reading:
    x, start = np.ones(SIZES["1 kB"] // 4, np.float32), time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(CONCURRENT_CALLS):
            nursery.start_soon(call, x)
    return {"time": (time.perf_counter() - start) / CONCURRENT_CALLS}


def _scaling(results: dict[tuple[str, str], Rounds]) -> list[Table]:
    hop = results["1 kB", "trioflow"].best("hop", "ms")
    cpu = results["1 kB", "one"].best("cpu a message", "ms")
    batched = results["1 kB", "many"].best("time", "ms")
    costs: list[list[Cell]] = [
        ["a message, from strand to strand", hop],
        ["the caller's CPU, to send or receive one", cpu],
        [f"a call through two workers, among {CONCURRENT_CALLS:,} at once", batched],
    ]
    tables = [Table("What a message costs", ["1 kB", "time"], costs)]
    if hop.value and cpu.value:
        simulate = partial(_speed_up, hop.value / 1000, cpu.value / 1000)
        rows: list[list[Cell]] = [
            [name, *(Figure(simulate(work, count)) for count in SIMULATED_WORKERS)]
            for name, work in SIMULATED_WORK.items()
        ]
        title = "Simulated speed-up of one call that is split over so many workers"
        tables.append(Table(title, ["work", *map(str, SIMULATED_WORKERS)], rows))
    return tables


def _speed_up(hop: float, cpu: float, work: float, count: int) -> float:
    """The caller pays for each message in turn. The rest of a hop is the link's."""
    message, share = (
        scheduler.op(returns=lambda x: x)(function) for function in (_message, _share)
    )
    link = devices.Link(latency=max(hop - cpu, 0))
    costs = {"_message": cpu, "_share": work / count}
    names = [f"CPU:{number}" for number in range(count + 1)]

    @scheduler.function
    def scatter_and_gather(x: Array) -> list[Array]:
        results = []
        for name in names[1:]:
            sent = message(x)
            with scheduler.device(name):
                results.append(share(sent))
        return [*map(message, results)]

    async def seconds() -> float:
        simulated = [devices.Simulated(name, cost=costs, link=link) for name in names]
        async with scheduler.open_runtime(simulated) as runtime:
            await runtime.run(scatter_and_gather, np.float32(0))
            return trio.current_time()

    return work / trio.run(seconds, clock=MockClock(autojump_threshold=0))


def _message(x: Array) -> Array:
    return x


def _share(x: Array) -> Array:
    return x
