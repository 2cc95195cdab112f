"""Resident memory over a million calls, and over 600 cycles of load, run and unload."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import numpy as np
import trio

import devices
import scheduler
from benchmarks.bench import Bench
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.sections.load import DEVICES, two_devices
from benchmarks.system import resident_bytes
from benchmarks.targets import TARGETS

CALLS, THREADED_CALLS, CALLERS, CYCLES = 1_000_000, 200_000, 100, 600
MODELS = ("mlp", "lstm", "transformer")


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    parts = {
        f"{CALLS:,} calls": (_calls, CALLS, False),
        f"{THREADED_CALLS:,} calls on threaded devices": (_calls, THREADED_CALLS, True),
        **{f"{CYCLES} cycles of {name}": (_cycles, *bench.build(name)) for name in MODELS},
    }
    turns = {name: partial(in_fresh_process, trio.run, *part) for name, part in parts.items()}
    rows: list[list[Cell]] = []
    target = TARGETS["memory"]["late / early"]
    for name, rounds in interleave(turns, 1).items():
        early, late = rounds.best("early", "MiB"), rounds.best("late", "MiB")
        rows.append([name, early, late, late.over(early).against(target)])
    return [Table("Resident memory", ["", "after a tenth", "at the end", "ratio"], rows)]


async def _growth(tenth: Callable[[], Awaitable[None]]) -> Reading:
    await tenth()
    early = resident_bytes()
    for _ in range(9):
        await tenth()
    return {"early": early, "late": resident_bytes()}


async def _calls(count: int, threaded: bool) -> Reading:
    async def caller(x: np.ndarray) -> None:
        for _ in range(count // CALLERS // 10):
            if (await call(x))[0] != 2 * x[0] + 1:
                raise RuntimeError("A wrong answer.")

    async def tenth() -> None:
        async with trio.open_nursery() as nursery:
            for number in range(CALLERS):
                nursery.start_soon(caller, np.full(16, number, np.float32))

    given = [devices.Cpu(name, threaded=threaded) for name in DEVICES]
    async with scheduler.open_runtime(given) as runtime:
        call = await runtime.instantiate(two_devices)
        return await _growth(tenth)


async def _cycles(folder: Path) -> Reading:
    async def tenth() -> None:
        for _ in range(CYCLES // 10):
            model = scheduler.load(folder)
            function = model.signatures["serving_default"]
            inputs = {
                name: np.ones([size or 2 for size in spec.shape], spec.dtype)
                for name, spec in function.inputs.items()
            }
            for _ in range(3):
                await runtime.run(function, **inputs)
            await runtime.unload(model)

    async with scheduler.open_runtime(DEVICES) as runtime:
        return await _growth(tenth)
