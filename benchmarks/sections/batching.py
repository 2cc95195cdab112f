"""Concurrent one-row searches of an index, batched and not; and what batching costs a lone call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import trio

import devices
import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import Array, check_answer
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS

CALLS, ENTRIES, WIDTH, RESULTS = 400, 100_000, 128, 10
LONE_CALLS, TRIES = 40, 3
WAYS = ("plain", "threaded", "under asyncio", "from threads")


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    turns = {
        (way, is_batched): partial(in_fresh_process, _searches, way, is_batched)
        for way in WAYS
        for is_batched in (False, True)
    }
    results, tables = interleave(turns, bench.rounds), []
    titles = {
        "searches": f"{CALLS} one-row searches of a {ENTRIES:,} x {WIDTH} index, made at once",
        "a lone search": "One such search at a time",
    }
    for quantity, title in titles.items():
        target, rows = TARGETS["batched / alone"][quantity], list[list[Cell]]()
        for way in WAYS:
            alone, batched = (results[way, flag].best(quantity, "ms") for flag in (False, True))
            rows.append([way, alone, batched, batched.over(alone).against(target)])
        tables.append(Table(title, ["devices", "not batched", "batched", "ratio"], rows))
    return tables


def _searches(way: str, is_batched: bool) -> Reading:
    generator = np.random.default_rng(0)
    index = generator.standard_normal((ENTRIES, WIDTH), np.float32)
    index.flags.writeable = False
    queries = list(generator.standard_normal((CALLS, 1, WIDTH), np.float32))

    @scheduler.function
    def search(queries: Array) -> tuple[Array, Array]:
        scores = queries @ index.T
        ids = np.argpartition(scores, -RESULTS, axis=1)[:, -RESULTS:]
        return ids, np.take_along_axis(scores, ids, axis=1)

    options: dict[str, Any] = {"batching": scheduler.Batching() if is_batched else None}
    cpus = [devices.Cpu("CPU:0", threaded=way == "threaded")]
    answers: list[Any] = []

    async def timed(call_all: Callable[[Sequence[Array]], Awaitable[list[Any]]]) -> Reading:
        async def seconds(group: Sequence[Array]) -> float:
            start = perf_counter()
            answers[:] = await call_all(group)
            return perf_counter() - start

        lone = float(np.median([await seconds([query]) for query in queries[:LONE_CALLS]]))
        return {
            "a lone search": lone,
            "searches": min([await seconds(queries) for _ in range(TRIES)]),
        }

    async def from_tasks(call_all: Callable[..., Any]) -> Reading:
        async with scheduler.open_runtime(cpus) as runtime:
            return await timed(partial(call_all, await runtime.instantiate(search, **options)))

    async def from_threads() -> Reading:
        async def call_all(group: Sequence[Array]) -> list[Any]:
            return list(pool.map(call, group))

        with scheduler.open_blocking_runtime(cpus) as runtime, ThreadPoolExecutor(CALLS) as pool:
            call = runtime.instantiate(search, **options)
            return await timed(call_all)

    if way == "from threads":
        reading = asyncio.run(from_threads())
    elif way == "under asyncio":
        reading = asyncio.run(from_tasks(lambda call, group: asyncio.gather(*map(call, group))))
    else:
        reading = trio.run(from_tasks, _in_a_nursery)
    for query, (_, scores) in zip(queries, answers, strict=True):
        check_answer(np.sort(scores), np.sort(query @ index.T)[:, -RESULTS:])
    return reading


async def _in_a_nursery(call: Callable[[Array], Any], group: Sequence[Array]) -> list[Any]:
    answers: list[Any] = [None] * len(group)

    async def one(number: int) -> None:
        answers[number] = await call(group[number])

    async with trio.open_nursery() as nursery:
        for number in range(len(group)):
            nursery.start_soon(one, number)
    return answers
