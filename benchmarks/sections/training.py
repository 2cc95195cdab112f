"""A step of gradient descent on dense layers, over the same with jit=False."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import scheduler
from benchmarks.bench import Bench
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS
from benchmarks.timing import Stopwatch

# The batch, and the widths of the layers.
CASES = [(n, (784, 512, 512, 10)) for n in (1, 32, 256)] + [(64, (2048, 2048, 2048, 10))]


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    turns = {
        (case, jit): partial(in_fresh_process, _time, *case, jit)
        for case in CASES
        for jit in (True, False)
    }
    results, rows = interleave(turns, bench.rounds), list[list[Cell]]()
    for case in CASES:
        native, plain = (results[case, jit].best("median", "ms") for jit in (True, False))
        ratio = native.over(plain).against(TARGETS["training step / jit=False"]["trioflow"])
        rows.append([*map(str, case), native, plain, ratio])
    return [Table("Training steps", ["batch", "widths", "trioflow", "jit=False", "ratio"], rows)]


def _loss(weights: list[Any], x: Any, y: Any) -> Any:
    for w in weights[:-1]:
        x = np.maximum(x @ w, 0)
    return np.mean((x @ weights[-1] - y) ** 2)


def _time(batch: int, widths: tuple[int, ...], jit: bool) -> Reading:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    variables = [scheduler.Variable(normal(shape) / shape[0] ** 0.5) for shape in pairwise(widths)]

    @scheduler.function
    def step(x: Any, y: Any) -> Any:
        weights = [variable.read() for variable in variables]
        loss, gradients = scheduler.value_and_grad(_loss)(weights, x, y)
        for variable, w, gradient in zip(variables, weights, gradients, strict=True):
            variable.assign(w - 1e-4 * gradient)
        return loss

    x, y = normal((batch, widths[0])), normal((batch, widths[-1]))
    with scheduler.open_blocking_runtime() as runtime:
        call = runtime.instantiate(step, jit=jit)
        first = call(x, y)
        for _ in (watch := Stopwatch([None] * 5)):
            watch.answer = call(x, y)
    if not watch.answer < first:
        raise ValueError("The loss has not fallen.")
    return {"median": watch.median}
