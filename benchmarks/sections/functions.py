"""Each NumPy function that can be traced, over NumPy's own, on small arrays and on large ones."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import trio

import scheduler
from benchmarks.bench import Bench
from benchmarks.numpy_cases import CASES, as_function, inputs
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Figure, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS
from scheduler.tracing import trees

RATIO = "traced / NumPy"
SHAPES = {"small": (12, 12), "large": (2004, 2004)}
TURN_SECONDS = 0.02
SHOWN = 20


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    turns = {size: partial(in_fresh_process, trio.run, _time_all, size) for size in SHAPES}
    found = interleave(turns, bench.rounds)
    return [_table(size, partial(found[size].best, unit="µs")) for size in SHAPES]


def _table(size: str, best: Callable[[str], Figure]) -> Table:
    """On small arrays what counts is the cost of a call, so those are ranked by their own time."""
    times = {case: (best(f"traced {case}"), best(f"plain {case}")) for case in CASES}
    ratios = {case: traced.over(plain) for case, (traced, plain) in times.items()}
    target = TARGETS[RATIO]["large arrays"] if size == "large" else None
    ranked = sorted(CASES, key=lambda c: (ratios[c] if target else times[c][0]).value or 0)
    missed = [case for case in ranked if (ratios[case].value or 0) > (target or math.inf)]
    rows: list[list[Cell]] = [
        [f"`{case}`".replace("|", r"\|"), *times[case], ratios[case].against(target)]
        for case in reversed(ranked[-max(SHOWN, len(missed)) :])
    ]
    rows.append(["the median case", *times[middle := ranked[len(ranked) // 2]], ratios[middle]])
    return Table(
        "The slowest of {} traced expressions, on {} x {} float32".format(
            len(CASES), *SHAPES[size]
        ),
        ["expression", "traced", "NumPy", RATIO],
        rows,
        "Where NumPy gives a view of an argument, its time includes a copy, as a call's does.",
    )


async def _time_all(size: str) -> Reading:
    values, reading = inputs(*SHAPES[size], np.float32), {}
    async with scheduler.open_runtime() as runtime:
        for case in CASES:
            function, names = as_function(case)
            call = await runtime.instantiate(scheduler.function(function))
            times = await _time(call, function, [values[name] for name in names])
            reading[f"traced {case}"], reading[f"plain {case}"] = times
            await call.release()
    return reading


async def _time(call: Any, function: Any, args: list[Any]) -> tuple[float, float]:
    """The best times of the traced function and of the plain one, which take turns."""
    answers, rights = (trees.flatten(result)[0] for result in (await call(*args), function(*args)))
    for answer, right in zip(answers, rights, strict=True):
        assert (answer.dtype, answer.shape) == (np.result_type(right), np.shape(right))
    has_views = any(np.may_share_memory(right, arg) for right in rights for arg in args)
    del answers, rights
    traced, plain, finish = list[float](), list[float](), perf_counter() + TURN_SECONDS
    while len(traced) < 2 or perf_counter() < finish:
        start = perf_counter()
        await call(*args)
        middle = perf_counter()
        _copied(function(*args)) if has_views else function(*args)
        plain.append(perf_counter() - middle)
        traced.append(middle - start)
    return min(traced), min(plain)


def _copied(result: Any) -> list[Any]:
    return [np.array(leaf, order="C") for leaf in trees.flatten(result)[0]]
