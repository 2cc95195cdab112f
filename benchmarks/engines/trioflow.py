"""Trioflow, called from the main thread: unless a variant says otherwise, from a trio task."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import trio

import scheduler
from benchmarks.engines.turns import Call, Turn, inexact, play_blocking
from benchmarks.workloads import CPU_DEVICES, OUTPUT, SIGNATURE

DEVICES = [f"CPU:{index}" for index in range(CPU_DEVICES)]


def play_default(turns: Iterable[Turn]) -> None:
    trio.run(_play, turns, {})


def play_numpy(turns: Iterable[Turn]) -> None:
    trio.run(_play, turns, {"jit": False})


def play_int8(turns: Iterable[Turn]) -> None:
    trio.run(_play, inexact(turns), {"precision": "int8"})


def play_under_asyncio(turns: Iterable[Turn]) -> None:
    asyncio.run(_play(turns, {}))


def play_from_blocking_code(turns: Iterable[Turn]) -> None:
    def load(folder: Path) -> Call:
        call = runtime.instantiate(scheduler.load(folder).signatures[SIGNATURE])
        return lambda x: call(x=x)[OUTPUT]

    with scheduler.open_blocking_runtime(DEVICES) as runtime:
        play_blocking(load, turns)


async def _play(turns: Iterable[Turn], options: dict[str, Any]) -> None:
    calls: dict[Path, scheduler.Instance] = {}
    async with scheduler.open_runtime(DEVICES) as runtime:
        for turn in turns:  # This blocks the loop, which has nothing to do between turns.
            with turn.stopwatch() as watch:
                if turn.folder not in calls:
                    function = scheduler.load(turn.folder).signatures[SIGNATURE]
                    calls[turn.folder] = await runtime.instantiate(function, **options)
                call = calls[turn.folder]
                for x in watch:
                    watch.answer = (await call(x=x))[OUTPUT]
