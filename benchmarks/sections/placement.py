"""How near placement="auto" comes to the lower bound, and its estimates to real kernels."""

import timeit
from functools import partial
from random import Random
from typing import Any

import numpy as np
import threadpoolctl

from benchmarks.bench import Bench
from benchmarks.report import Cell, Figure, Table
from benchmarks.targets import TARGETS
from benchmarks.task_graphs import CHEAP, DEAR, NARROW, WIDE, lower_bound, seconds
from devices.costs import Kernel, estimate
from devices.dtypes import FLOAT32
from scheduler.graph.nodes import Output
from scheduler.graph.structure import make_node

COUNTS = (8, 64)
SEEDS = range(3)

_MATRIX, _IMAGES = (256, 1024), (4, 56, 56, 64)
_SAME = {"strides": (1, 1, 1, 1), "padding": b"SAME"}
KERNELS: list[tuple[str, list[tuple[int, ...]], dict[str, Any]]] = [
    ("AddV2", [_MATRIX, _MATRIX], {}),
    ("Tanh", [_MATRIX], {}),
    ("Softmax", [_MATRIX], {}),
    ("MatMul", [(1, 1024), (1024, 1024)], {}),
    ("MatMul", [_MATRIX, (1024, 1024)], {}),
    ("BatchMatMulV2", [(32, 128, 64), (32, 64, 128)], {}),
    ("Conv2D", [_IMAGES, (3, 3, 64, 64)], _SAME),
    ("Conv2D", [_IMAGES, (1, 1, 64, 128)], _SAME),
    ("DepthwiseConv2dNative", [_IMAGES, (3, 3, 64, 1)], _SAME),
    ("MatrixInverse", [(256, 256)], {}),
]


def measure(bench: Bench) -> list[Table]:
    return [_schedules(), _estimates()] if "trioflow" in bench.engines else []


def _schedules() -> Table:
    targets = TARGETS["auto placement"]
    rows: list[list[Cell]] = []
    for name, family in (WIDE | NARROW).items():
        row: list[Cell] = [name]
        for count in COUNTS:
            graphs = [[*family(Random(seed), count)] for seed in SEEDS]
            cheap = max(seconds(g, count, CHEAP) / lower_bound(g, count) for g in graphs)
            dear = max(seconds(graphs[0], count, link) for link in DEAR)
            over_one = round(dear / seconds(graphs[0], 1, CHEAP), 9)  # But for a sum's order.
            row.append(Figure(cheap, target=targets["over the bound"]))
            row.append(Figure(over_one, target=targets["over one device"]))
        rows.append(row)
    columns = ("cheap links / bound", "dear links / one device")
    header = ["graph", *(f"{count} devices, {column}" for count in COUNTS for column in columns)]
    note = (
        f"The worst of {len(SEEDS)} seeded graphs, and of {len(DEAR)} kinds of dear link, in "
        "virtual time. The bound is the longer of the critical path and the work for each device."
    )
    return Table('placement="auto" on simulated devices', header, rows, note)


def _estimates() -> Table:
    random = np.random.default_rng(0)
    rows: list[list[Cell]] = []
    for op, shapes, attrs in KERNELS:
        node = make_node(op, op, [Output("")] * len(shapes), [FLOAT32] * len(shapes), **attrs)
        inputs = [random.random(shape, np.float32) for shape in shapes]
        run = partial(node.schema.evaluate, inputs, node.attrs)
        with threadpoolctl.threadpool_limits(1, "blas"):
            measured = Figure(1e6 * min(timeit.repeat(run, number=1, repeat=20)), "µs")
        kernel = Kernel(op, op, tuple(shapes), tuple(output.shape for output in run()))
        estimated = Figure(1e6 * estimate(kernel), "µs")
        name = f"{op} {', '.join(str(list(shape)) for shape in shapes)}"
        rows.append([name, estimated, measured, estimated.over(measured)])
    return Table("Estimated costs, on one core", ["kernel", "estimated", "measured", "ratio"], rows)
