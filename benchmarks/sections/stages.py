"""A pipeline of Python stages, beside the same functions called by hand."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

import scheduler
from benchmarks.bench import Bench
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.timing import Stopwatch

WORDS = {"10 words": 10, "10,000 words": 10_000}


@dataclass
class Request:
    text: str


def _split(request: Request) -> list[str]:
    return request.text.split()


def _measure(words: list[str]) -> dict[str, int]:
    return {word: len(word) for word in words}


def _total(lengths: dict[str, int]) -> int:
    return sum(lengths.values())


def _pipelines(sleep: Callable[[float], Awaitable[None]]) -> tuple[Any, Any]:
    """Five stages, two of which yield to the event loop: as a traced function, and by hand."""

    async def fetch(value: Any) -> Any:
        await sleep(0)
        return value

    async def by_hand(request: Request) -> Any:
        return await fetch(_total(_measure(await fetch(_split(request)))))

    split, measure, total, wait = map(scheduler.op, (_split, _measure, _total, fetch))
    return scheduler.function(lambda request: wait(total(measure(wait(split(request)))))), by_hand


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    timers = {"trio": _under_trio, "asyncio": _under_asyncio, "blocking code": _blocking}
    turns = {
        f"{caller}, {size}": partial(in_fresh_process, timer, words)
        for caller, timer in timers.items()
        for size, words in WORDS.items()
    }
    rows: list[list[Cell]] = []
    for name, rounds in interleave(turns, bench.rounds).items():
        call, by_hand = rounds.best("call", "µs"), rounds.best("by hand", "µs")
        rows.append([name, call, by_hand, call.over(by_hand)])
    note = "By hand, blocking code awaits the stages on a thread that runs trio."
    return [Table("Five Python stages", ["caller", "call", "by hand", "ratio"], rows, note)]


def _under_trio(words: int) -> Reading:
    return trio.run(_awaited, trio.sleep, words)


def _under_asyncio(words: int) -> Reading:
    return asyncio.run(_awaited(asyncio.sleep, words))


async def _awaited(sleep: Callable[[float], Awaitable[None]], words: int) -> Reading:
    traced, by_hand = _pipelines(sleep)
    reading = {}
    async with scheduler.open_runtime() as runtime:
        for name, call in {"call": await runtime.instantiate(traced), "by hand": by_hand}.items():
            for request in (watch := _stopwatch(words)):
                watch.answer = await call(request)
            reading[name] = _checked(watch, words)
    return reading


def _blocking(words: int) -> Reading:
    traced, by_hand = _pipelines(trio.sleep)

    def time(call: Callable[[Request], Any]) -> float:
        for request in (watch := _stopwatch(words)):
            watch.answer = call(request)
        return _checked(watch, words)

    with scheduler.open_blocking_runtime() as runtime:
        call = time(runtime.instantiate(traced))
    from_thread = partial(trio.from_thread.run, by_hand)
    return {"call": call, "by hand": trio.run(trio.to_thread.run_sync, time, from_thread)}


def _stopwatch(words: int) -> Stopwatch:
    return Stopwatch([Request(" ".join(f"{n:05}" for n in range(words)))])


def _checked(watch: Stopwatch, words: int) -> float:
    if watch.answers != [5 * words]:
        raise RuntimeError(f"The pipeline gave {watch.answers}, not {5 * words}.")
    return watch.median
