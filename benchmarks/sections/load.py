"""100,000 concurrent calls, and how prompt a tiny call and a timer are on a busy runtime."""

import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

import numpy as np
import trio

import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import Array, check_answer
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.sections.deadline import LOOP
from benchmarks.targets import TARGETS

DEVICES = ["CPU:0", "CPU:1"]
CALLS = 100_000
ENDLESS_RUNS = 100
BUSY_CALLERS = 200
TINY_CALLS = 1_000
TIMERS = 200
TIMER_SECONDS = 0.01
# How many of the busy callers make endless calls, which they give up on after 0.1 to 0.3 s.
KINDS_OF_CALLS = {"tiny": 0, "mixed": BUSY_CALLERS // 2, "endless": BUSY_CALLERS}


@scheduler.function
def two_devices(x: Array) -> Array:
    with scheduler.device("CPU:1"):
        doubled = x * 2
    return doubled + 1


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    parts = {"calls": _calls, "nurseries": _nurseries, "one": _tiny_calls}
    parts |= {kind: partial(_timers, count) for kind, count in KINDS_OF_CALLS.items()}
    turns = {name: partial(in_fresh_process, trio.run, part) for name, part in parts.items()}
    results, targets = interleave(turns, bench.rounds), TARGETS["under load"]
    calls, tasks = (results[name].best("seconds", "s") for name in ("calls", "nurseries"))
    many: list[Cell] = ["trioflow", calls, tasks, calls.over(tasks).against(targets["calls"])]

    def row(name: str, part: str, target: float) -> list[Cell]:
        worst = results[part].worst
        return [name, worst("median", "ms"), worst("p99", "ms").against(target)]

    prompt = [row(f"a tiny call, beside {ENDLESS_RUNS} endless runs", "one", targets["call, ms"])]
    for kind in KINDS_OF_CALLS:
        name = f"a 10 ms timer's lateness, beside {BUSY_CALLERS} callers of {kind} calls"
        prompt.append(row(name, kind, targets["timer, ms"]))
    header = ["engine", "calls", "tasks that open a nursery", "ratio"]
    return [
        Table(f"{CALLS:,} concurrent two-device calls", header, [many]),
        Table("On a busy runtime, in the worst round", ["", "median", "p99"], prompt),
    ]


async def _all_at_once(task: Callable[[int], Awaitable[None]]) -> Reading:
    start = perf_counter()
    async with trio.open_nursery() as nursery:
        for index in range(CALLS):
            nursery.start_soon(task, index)
    return {"seconds": perf_counter() - start}


async def _nurseries() -> Reading:
    async def open_one(_: int) -> None:
        async with trio.open_nursery():
            pass

    return await _all_at_once(open_one)


async def _calls() -> Reading:
    inputs = np.random.default_rng(0).standard_normal((CALLS, 16), np.float32)
    answers = np.zeros_like(inputs)

    async def one_call(index: int) -> None:
        answers[index] = await call(inputs[index])

    async with scheduler.open_runtime(DEVICES) as runtime:
        call = await runtime.instantiate(two_devices)
        await call(inputs[0])
        reading = await _all_at_once(one_call)
    check_answer(answers, inputs * 2 + 1)
    return reading


async def _tiny_calls() -> Reading:
    x, latencies = np.ones(16, np.float32), []
    loop = scheduler.load(LOOP).subgraph(["start", "limit"], ["loop:0"])
    async with scheduler.open_runtime(DEVICES) as runtime, trio.open_nursery() as nursery:
        endless, call = await runtime.instantiate(loop), await runtime.instantiate(two_devices)
        await call(x)
        for _ in range(ENDLESS_RUNS):
            nursery.start_soon(endless, 1.0, 2.0)
        await trio.sleep(0.5)  # They are fresh work too, until each has had a slice.
        for pause in np.random.default_rng(0).uniform(0, 0.002, TINY_CALLS):
            # From when it was due, so that the wait for the loop counts too.
            due = trio.current_time() + pause
            await trio.sleep_until(due)
            check_answer(await call(x), x * 2 + 1)
            latencies.append(trio.current_time() - due)
        if len(runtime.statistics().runs) != ENDLESS_RUNS:
            raise RuntimeError("An endless run ended.")
        nursery.cancel_scope.cancel()
    return _spread(latencies)


async def _timers(endless_callers: int) -> Reading:
    loop, lateness = scheduler.load(LOOP).subgraph(["start", "limit"], ["loop:0"]), []

    async def keep_busy(number: int) -> None:
        while number < endless_callers:
            with trio.move_on_after(0.1 + number / 1000):
                await endless(1.0, 2.0)
        while True:
            await call(np.ones(16, np.float32))

    async with scheduler.open_runtime(DEVICES) as runtime, trio.open_nursery() as nursery:
        endless, call = await runtime.instantiate(loop), await runtime.instantiate(two_devices)
        for number in range(BUSY_CALLERS):
            nursery.start_soon(keep_busy, number)
        await trio.sleep(0.2)
        for _ in range(TIMERS):
            start = perf_counter()
            await trio.sleep(TIMER_SECONDS)
            lateness.append(perf_counter() - start - TIMER_SECONDS)
        nursery.cancel_scope.cancel()
    return _spread(lateness)


def _spread(seconds: list[float]) -> Reading:
    return {"median": statistics.median(seconds), "p99": statistics.quantiles(seconds, n=100)[-1]}
