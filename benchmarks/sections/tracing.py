"""Traced functions, over the same code in plain NumPy: of small ops, and with captured weights."""

from collections.abc import Callable
from functools import partial

import numpy as np
import trio

import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import Array, check_answer
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS
from benchmarks.timing import Stopwatch

RATIO = "traced / NumPy"
OPS = 1000
WIDTH = 16
INPUTS = 4
LAYERS = 4
NETWORKS = [(1, 256), (1, 1024), (8, 512), (32, 256), (32, 1024), (256, 1024)]  # Batch, width.


def _elementwise(x: Array, w: Array) -> Array:
    for _ in range(OPS // 4):
        x = np.tanh(x * w + 0.25) - w
    return x


def _matrix_products(x: Array, w: Array) -> Array:
    for _ in range(OPS):
        x = x @ w
    return x


def _vector_products(x: Array, w: Array) -> Array:
    for _ in range(OPS // 4):
        y = w @ x
        x = y / np.sqrt(y @ y)
    return x


def _reductions_and_slices(x: Array, w: Array) -> Array:
    for _ in range(OPS // 10):
        x = x - x.mean(axis=0)
        x = x[::-1] / np.abs(x).max()
        x = x + w[:, 1:].sum(axis=1, keepdims=True) * 0.5
    return x


# Each has the shape of its `x`, and that of its `w`.
PROGRAMS: dict[str, tuple[Callable[[Array, Array], Array], tuple[int, ...], tuple[int, ...]]] = {
    "elementwise": (_elementwise, (WIDTH,), (WIDTH,)),
    "matrix products": (_matrix_products, (WIDTH, WIDTH), (WIDTH, WIDTH)),
    "vector products": (_vector_products, (WIDTH,), (WIDTH, WIDTH)),
    "reductions and slices": (_reductions_and_slices, (WIDTH, WIDTH), (WIDTH, WIDTH)),
}


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    turns = {name: partial(in_fresh_process, trio.run, _time, name) for name in PROGRAMS}
    rows: list[list[Cell]] = []
    for name, rounds in interleave(turns, bench.rounds).items():
        traced, plain = rounds.best("traced", "µs"), rounds.best("plain", "µs")
        rows.append([name, traced, plain, traced.over(plain).against(TARGETS[RATIO]["trioflow"])])
    return [
        Table(f"Functions of {OPS:,} small ops", ["ops", "traced", "NumPy", RATIO], rows),
        _weights(bench),
    ]


def _weights(bench: Bench) -> Table:
    turns = {case: partial(in_fresh_process, trio.run, _time_network, *case) for case in NETWORKS}
    rows: list[list[Cell]] = []
    for (batch, width), rounds in interleave(turns, bench.rounds).items():
        writeable, frozen, plain = (
            rounds.best(way, "µs") for way in ("writeable", "frozen", "plain")
        )
        ratios = writeable.over(plain).against(TARGETS[RATIO]["writeable"]), frozen.over(plain)
        rows.append([f"{batch} x {width}", plain, *ratios])
    header = ["batch x width", "NumPy", "writeable / NumPy", "read-only / NumPy"]
    return Table(f"A network of {LAYERS} dense layers, whose weights it captures", header, rows)


async def _time_network(batch: int, width: int) -> Reading:
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((batch, width), np.float32) for _ in range(INPUTS)]
    weights = [random.standard_normal((width, width), np.float32) / width for _ in range(LAYERS)]
    biases = [random.standard_normal(width, np.float32) for _ in range(LAYERS)]

    def network(x: Array) -> Array:
        for w, b in zip(weights, biases, strict=True):
            x = np.tanh(x @ w + b)
        return x

    watches = {way: Stopwatch(inputs) for way in ("plain", "writeable", "frozen")}
    for x in watches["plain"]:
        watches["plain"].answer = network(x)
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(scheduler.function(network))
        for way in ("writeable", "frozen"):
            for x in watches[way]:
                watches[way].answer = await call(x)
            for answer, right in zip(watches[way].answers, watches["plain"].answers, strict=True):
                check_answer(answer, right)
            for array in (*weights, *biases):
                array.flags.writeable = False
            call = await runtime.instantiate(scheduler.function(network))
    return {way: watch.median for way, watch in watches.items()}


async def _time(name: str) -> Reading:
    program, x_shape, w_shape = PROGRAMS[name]
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(x_shape, np.float32) for _ in range(INPUTS)]
    w = random.standard_normal(w_shape, np.float32)
    if w.ndim == 2:
        w = np.linalg.qr(w).Q  # So that a thousand products neither overflow nor vanish.

    traced, plain = Stopwatch(inputs), Stopwatch(inputs)
    async with scheduler.open_runtime() as runtime:
        call = await runtime.instantiate(scheduler.function(program))
        for x in traced:
            traced.answer = await call(x, w)
    for x in plain:
        plain.answer = program(x, w)
    for answer, right in zip(traced.answers, plain.answers, strict=True):
        check_answer(answer, right)
    return {"traced": traced.median, "plain": plain.median}
