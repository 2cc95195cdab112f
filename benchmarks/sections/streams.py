"""What a streamed value and a mapped item cost, beside the same by hand on trio."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import trio

import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import check_answer
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS

VALUES, ITEMS, LIMIT = 20_000, 5_000, 16
ONE = np.int64(1)


@scheduler.function
def count_to(n: Any) -> Any:
    def step(i: Any) -> Any:
        scheduler.send(i)
        return i + ONE

    return scheduler.while_loop(lambda i: i < n, step, np.int64(0))


@scheduler.function
def double(x: Any) -> Any:
    return x + x


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    ways: dict[str, Callable[[], Reading]] = {
        "a memory channel": partial(trio.run, _channel),
        "a stream": partial(trio.run, _stream),
        "a stream, under asyncio": partial(_under_asyncio, _stream),
        "a stream, in blocking code": _blocking_stream,
        "a nursery and a semaphore": partial(trio.run, _map_by_hand),
        "a map": partial(trio.run, _map),
        "a map, under asyncio": partial(_under_asyncio, _map),
    }
    turns = {name: partial(in_fresh_process, way) for name, way in ways.items()}
    rows: list[list[Cell]] = []
    for name, result in interleave(turns, bench.rounds).items():
        time = result.best("each", "µs")
        if not name.startswith(("a stream", "a map")):
            peer = time
        target = TARGETS["a streamed value / a memory channel's"].get(name)
        rows.append([name, time, time.over(peer).against(target)])
    title = "Each value of a counting loop, and each item of a map of tiny calls"
    return [Table(title, ["through", "each", "over trio by hand"], rows)]


def _under_asyncio(way: Callable[[], Any]) -> Reading:
    reading: Reading = asyncio.run(way())
    return reading


def _reading(start: float, got: list[Any], step: int = 1) -> Reading:
    seconds = perf_counter() - start
    check_answer(np.array(got), step * np.arange(len(got)))
    return {"each": seconds / len(got)}


async def _channel() -> Reading:
    """The same loop in NumPy, which has a buffer as large as a stream's and sends arrays too."""

    async def count() -> None:
        with sender:
            i, n = np.int64(0), np.int64(VALUES)
            while i < n:
                await sender.send(np.array(i))
                i = i + ONE

    sender, receiver = trio.open_memory_channel[Any](LIMIT)
    async with trio.open_nursery() as nursery:
        start = perf_counter()
        nursery.start_soon(count)
        got = [value async for value in receiver]
    return _reading(start, got)


async def _stream() -> Reading:
    async with scheduler.open_runtime() as runtime:
        for count in (100, VALUES):
            start = perf_counter()
            async with runtime.stream(count_to, np.array(count)) as stream:
                got = [value async for value in stream]
        return _reading(start, got)


def _blocking_stream() -> Reading:
    with scheduler.open_blocking_runtime() as runtime:
        for count in (100, VALUES):
            start = perf_counter()
            with runtime.stream(count_to, np.array(count)) as stream:
                got = list(stream)
        return _reading(start, got)


async def _map_by_hand() -> Reading:
    async def one(index: int, item: Any) -> None:
        got[index] = await call(item)
        room.release()

    items, room = [*map(np.array, range(ITEMS))], trio.Semaphore(LIMIT)
    got: list[Any] = [None] * ITEMS
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(double, items[0])
        start = perf_counter()
        async with trio.open_nursery() as nursery:
            for index, item in enumerate(items):
                await room.acquire()
                nursery.start_soon(one, index, item)
        return _reading(start, got, 2)


async def _map() -> Reading:
    items = [*map(np.array, range(ITEMS))]
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(double, items[0])
        start = perf_counter()
        async with call.map(items, limit=LIMIT) as results:
            got = [value async for value in results]
        return _reading(start, got, 2)
