"""The time of a warm call, for each workload and engine."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import Bench
from benchmarks.engines import PEERS
from benchmarks.report import NOT_RUN, Cell, Figure, Table
from benchmarks.rounds import interleave
from benchmarks.targets import TARGETS
from benchmarks.workloads import WORKLOADS, Group

Times = Mapping[str, Mapping[str, Figure]]  # By workload, then by engine.

FASTEST_PEER = "fastest peer"

MEAN = "geometric mean"
APART = ("call", "pingpong", "fan", "gpt2")  # These have other peers, and are in no mean.

_RATIOS = [("trioflow", FASTEST_PEER), ("trioflow", "tf.function"), ("numpy", "tf.function")]


def measure(bench: Bench) -> list[Table]:
    times = _time(bench)
    tables = []
    for group in Group:
        if members := {name: times[name] for name in times if WORKLOADS[name].group is group}:
            rows: list[list[Cell]] = [[name, *row.values()] for name, row in members.items()]
            note = f"The median warm call, or the mean where shapes vary; best of {bench.rounds}."
            header = ["workload", *bench.engines]
            tables.append(Table(f"Times of the {group.value} workloads", header, rows, note))
            tables += _ratio_tables(group, members, bench.engines)
    return tables


def _time(bench: Bench) -> Times:
    folders = bench.build(*bench.workloads)
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(bench.process(engine)) for engine in bench.engines}
        turns = {
            (folder.name, engine): partial(process.turn, folder)
            for folder in folders
            for engine, process in processes.items()
        }
        results = interleave(turns, bench.rounds)
    return {
        workload: {engine: results[workload, engine].best(quantity, "µs") for engine in processes}
        for workload in bench.workloads
        for quantity in ["mean" if WORKLOADS[workload].varies else "median"]
    }


def _ratio_tables(group: Group, times: Times, engines: Sequence[str]) -> list[Table]:
    """One table, of the ratios that the engines which ran allow, or none."""
    peers = [engine for engine in engines if engine in PEERS]
    ran = {*engines, *([FASTEST_PEER] if peers else [])}
    ratios = [ratio for ratio in _RATIOS if ran >= {*ratio}]
    if not ratios:
        return []
    columns = {" / ".join(ratio): _ratio_column(group, times, *ratio) for ratio in ratios}
    names = [*times, *([MEAN] if len(times) > 1 else [])]
    rows: list[list[Cell]] = [[name, *(c[name] for c in columns.values())] for name in names]
    note = ""
    if ("trioflow", FASTEST_PEER) in ratios:
        note = f"The peers are {', '.join(peers)}."
        if group is Group.MAIN:
            note += " Across devices only the Session counts, which makes the transfers."
    return [Table(f"Ratios of the {group.value} workloads", ["workload", *columns], rows, note)]


def _ratio_column(group: Group, times: Times, engine: str, base: str) -> dict[str, Figure]:
    targets = TARGETS.get(f"{engine} / {base}", {})
    column = {}
    for workload, row in times.items():
        baseline = _fastest_peer(workload, row) if base == FASTEST_PEER else row[base]
        target = targets.get(workload, targets.get(group.value))
        column[workload] = row[engine].over(baseline).against(target)
    of_kernels = [ratio for name, ratio in column.items() if name not in APART]
    return {**column, MEAN: _mean(of_kernels).against(targets.get(f"{group.value} mean"))}


def _fastest_peer(workload: str, times: Mapping[str, Figure]) -> Figure:
    peers = ["session"] if WORKLOADS[workload].devices else PEERS
    figures = [times[peer] for peer in peers if peer in times]
    return min(figures, key=lambda figure: figure.value or math.inf, default=NOT_RUN)


def _mean(ratios: Sequence[Figure]) -> Figure:
    values = [ratio.value for ratio in ratios if ratio.value is not None]
    if not values or len(values) < len(ratios):
        return Figure(reason="A ratio is missing.")
    return Figure(statistics.geometric_mean(values))
