"""Each NumPy function that can be traced, over NumPy's own, on small arrays and on large ones."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count
from time import perf_counter, sleep
from typing import Any

import numpy as np
import trio

import scheduler
from benchmarks.bench import Bench
from benchmarks.numpy_cases import CASES, as_function, inputs
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Figure, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.system import QUIET_SECONDS, settle
from benchmarks.targets import TARGETS
from scheduler.tracing import trees

RATIO = "traced / NumPy"
SHAPES = {"small": (12, 12), "large": (2004, 2004), "larger": (4004, 4004)}
QUICK_MICROSECONDS = 500  # Below this, a call's fixed cost shows, so larger arrays are timed too.
TURN_SECONDS = 0.02
CROWDED_SECONDS = 0.25
SHOWN = 20

Times = dict[str, tuple[Figure, Figure]]


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    small, large = (_best_times(bench, size, [*CASES]) for size in ("small", "large"))
    quick = [case for case, (_, plain) in large.items() if (plain.value or 0) < QUICK_MICROSECONDS]
    larger = _best_times(bench, "larger", quick)
    return [_table("small", small), _table("large", large), _table("larger", larger)]


def _best_times(bench: Bench, size: str, cases: list[str]) -> Times:
    turn = partial(in_fresh_process, trio.run, _time_all, size, cases)
    best = partial(interleave({size: turn}, bench.rounds)[size].best, unit="µs")
    return {case: (best(f"traced {case}"), best(f"plain {case}")) for case in cases}


def _table(size: str, times: Times) -> Table:
    """On small arrays what counts is the cost of a call, so those are ranked by their own time."""
    ratios = {case: traced.over(plain) for case, (traced, plain) in times.items()}
    target = TARGETS[RATIO]["large arrays"] if size != "small" else None
    ranked = sorted(times, key=lambda c: (ratios[c] if target else times[c][0]).value or 0)
    missed = [case for case in ranked if (ratios[case].value or 0) > (target or math.inf)]
    rows: list[list[Cell]] = [
        [f"`{case}`".replace("|", r"\|"), *times[case], ratios[case].against(target)]
        for case in reversed(ranked[-max(SHOWN, len(missed)) :])
    ]
    rows.append(["the median case", *times[middle := ranked[len(ranked) // 2]], ratios[middle]])
    return Table(
        "The slowest of {} traced expressions, on {} x {} float32".format(
            len(times), *SHAPES[size]
        ),
        ["expression", "traced", "NumPy", RATIO],
        rows,
        "Where NumPy gives a view of an argument, its time includes a copy, as a call's does.",
    )


async def _time_all(size: str, cases: list[str]) -> Reading:
    values, reading = inputs(*SHAPES[size], np.float32), {}
    async with scheduler.open_runtime() as runtime:
        for case in cases:
            function, names = as_function(case)
            call = await runtime.instantiate(scheduler.function(function))
            times = await _time(call, function, [values[name] for name in names])
            reading[f"traced {case}"], reading[f"plain {case}"] = times
            await call.release()
    return reading


async def _time(call: Any, function: Any, args: list[Any]) -> tuple[float, float]:
    """The best times of the traced function and of the plain one, each with the cores to itself."""
    answers, rights = (trees.flatten(result)[0] for result in (await call(*args), function(*args)))
    for answer, right in zip(answers, rights, strict=True):
        assert (answer.dtype, answer.shape) == (np.result_type(right), np.shape(right))
    has_views = any(np.may_share_memory(right, arg) for right in rights for arg in args)
    del answers, rights
    traced, plain = _Laps(), _Laps()
    _wait_for_idle_threads()
    for _ in traced:
        await call(*args)
    _wait_for_idle_threads()
    for _ in plain:
        _copied(function(*args)) if has_views else function(*args)
    return traced.best, plain.best


class _Laps:
    """Times the body of a loop, at least twice and for TURN_SECONDS."""

    best = math.inf

    def __iter__(self) -> Iterator[None]:
        finish = perf_counter() + TURN_SECONDS
        for lap in count():
            if lap >= 2 and perf_counter() > finish:
                return
            start = perf_counter()
            yield
            self.best = min(self.best, perf_counter() - start)


def _wait_for_idle_threads() -> None:
    """After a product, BLAS's threads spin on cores that ours need, and ours then keep away."""
    start = perf_counter()
    settle()
    if perf_counter() - start > 2 * QUIET_SECONDS:
        sleep(CROWDED_SECONDS)


def _copied(result: Any) -> list[Any]:
    return [np.array(leaf, order="C") for leaf in trees.flatten(result)[0]]
