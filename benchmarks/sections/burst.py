"""A burst of six times the calls that their common deadline allows: how many are answered."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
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
from benchmarks.report import Cell, Figure, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS

POSSIBLE, OVERLOAD = 50, 6
WIDTH = 256
ROWS = {"short calls": 16, "long calls": 256}


@scheduler.function
def layers(x: Array, w: Array) -> Array:
    for _ in range(8):
        x = np.tanh(x @ w)
    with scheduler.device("CPU:1"):
        for _ in range(16):
            x = np.tanh(x @ w)
    return x


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    ways = {"plain": (False, False), "threaded": (True, False), "under asyncio": (False, True)}
    turns = {
        f"{way}, {length}": partial(in_fresh_process, _burst, rows, *options)
        for way, options in ways.items()
        for length, rows in ROWS.items()
    }
    target = TARGETS["under load"]["share of a burst lost"]
    rows: list[list[Cell]] = [
        [name, result.best("call", "ms"), result.best("lost", "s").over(Figure(1)).against(target)]
        for name, result in interleave(turns, bench.rounds).items()
    ]
    title = f"{POSSIBLE * OVERLOAD} calls at once, with a deadline that {POSSIBLE} could meet"
    return [Table(title, ["devices", "a call", "share of the possible calls lost"], rows)]


def _burst(rows: int, is_threaded: bool, is_asyncio: bool) -> Reading:
    if is_asyncio:
        return asyncio.run(_measure(rows, is_threaded, _under_asyncio))
    return trio.run(_measure, rows, is_threaded, _under_trio)


async def _measure(rows: int, is_threaded: bool, at_once: Callable[..., Any]) -> Reading:
    """What is possible is what as many calls as that, and no more, take when made at once."""
    generator, answers = np.random.default_rng(0), []
    x = generator.standard_normal((rows, WIDTH), np.float32)
    w = generator.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5

    async def one_call() -> None:
        answers.append(await call(x, w))

    cpus = [devices.Cpu(f"CPU:{number}", threaded=is_threaded) for number in range(2)]
    async with scheduler.open_runtime(cpus) as runtime:
        call = await runtime.instantiate(layers)
        for _ in range(POSSIBLE):
            await one_call()
        start = perf_counter()
        await at_once(one_call, POSSIBLE, 60)
        seconds, expected = perf_counter() - start, answers[0]
        answers.clear()
        await at_once(one_call, POSSIBLE * OVERLOAD, seconds)
    for answer in answers:
        check_answer(answer, expected)
    return {"call": seconds / POSSIBLE, "lost": max(1 - len(answers) / POSSIBLE, 0)}


async def _under_trio(call: Callable[[], Any], count: int, seconds: float) -> None:
    with trio.move_on_after(seconds):
        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(call)


async def _under_asyncio(call: Callable[[], Any], count: int, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(call())
