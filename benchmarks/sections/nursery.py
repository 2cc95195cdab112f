"""The smallest call, over an empty trio nursery; and small calls from other kinds of code."""

from functools import partial

import trio

from benchmarks.bench import Bench
from benchmarks.engines import OURS
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS
from benchmarks.timing import Stopwatch

RATIO = "call / empty nursery"


def measure(bench: Bench) -> list[Table]:
    if not (engines := bench.picked(OURS)):
        return []
    [folder] = bench.build("call")
    turns = {engine: partial(bench.fresh_turn, engine, folder) for engine in engines}
    turns["nursery"] = partial(in_fresh_process, trio.run, _time_empty_nursery)
    results = interleave(turns, bench.rounds)
    nursery = results["nursery"].best("median", "µs")
    rows: list[list[Cell]] = []
    for engine in engines:
        call = results[engine].best("median", "µs")
        rows.append([engine, call, nursery, call.over(nursery).against(TARGETS[RATIO].get(engine))])
    return [
        Table("The cost of a call", ["engine", "call", "empty nursery", RATIO], rows),
        _callers(bench),
    ]


def _callers(bench: Bench) -> Table:
    callers, targets = ("trioflow", "asyncio", "blocking"), TARGETS["another caller / trio"]
    turns = {
        (folder.name, caller): partial(bench.fresh_turn, caller, folder)
        for folder in bench.build(*targets)
        for caller in callers
    }
    results, rows = interleave(turns, bench.rounds), list[list[Cell]]()
    for name, target in targets.items():
        base, *others = (results[name, caller].best("median", "µs") for caller in callers)
        rows.append([name, base, *(time.over(base).against(target) for time in others)])
    return Table("Other callers", ["workload", "trio", "asyncio / trio", "blocking / trio"], rows)


async def _time_empty_nursery() -> Reading:
    watch = Stopwatch([None])
    for _ in watch:
        async with trio.open_nursery():
            pass
    return {"median": watch.median}
