"""Time a few of this machine's native kernels, so that automatic placement can weigh the others.

The figures are kept on disk with the kernels. So every process here makes the same placement,
which gives the same bits.
"""

import json
import math
from collections.abc import Callable
from functools import cache
from time import perf_counter

import numpy as np
from attrs import evolve

from devices.costs import NUMPY, Kernel, Speeds, estimate
from devices.dtypes import FLOAT32, DType
from devices.kernels.windows import Axis
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen import cache as disk
from scheduler.compiler.native.codegen.machine import HOST, MACHINE_KEY
from scheduler.compiler.native.codegen.operations import OPERATIONS
from scheduler.compiler.native.program import NativeProgram, Scratch
from scheduler.compiler.native.rules.dispatch import objection
from scheduler.compiler.native.rules.tiling import matrix_product, over_windows
from scheduler.compiler.native.steps import DEPTHWISE
from scheduler.compiler.native.views import Buffer, View
from scheduler.graph.nodes import Node

_SIDE = 256  # Matrices of this side stay in the second-level cache.
_TAPS = 9
_ROUNDS = 20
_CALL = 1e-7  # A kernel's, within a program.
_SOFTMAXES = ("Softmax", "LogSoftmax")


def native_cost(node: Node, kernel: Kernel, input_dtypes: list[DType]) -> float | None:
    """The seconds that a node takes on one core, unless it has no native code."""
    return None if objection(node, input_dtypes) else estimate(kernel, _speeds())


@cache
def _speeds() -> Speeds:
    if (kept := disk.read(key := f"speeds-{MACHINE_KEY}")) is None:
        disk.write(key, kept := json.dumps(measure()).encode())
    copy, tanh, product, depthwise = json.loads(kept)
    element, instruction = copy / 2, max(tanh - copy, 0) / OPERATIONS["Tanh"].cost
    # Two tensors' elements are counted for each op, and the passes over them are fused.
    slower = {op: 1 + instruction * each.cost / copy for op, each in OPERATIONS.items()}
    slower |= dict.fromkeys(_SOFTMAXES, slower["Exp"] + 2)
    return Speeds(_CALL, element, product, depthwise, {**NUMPY.slower, **slower}, has_im2col=False)


def measure() -> list[float]:
    """Seconds for an element of a Neg and of a Tanh; and for a multiply-add, of two kinds."""
    weights = View.of(np.ones((_SIDE, _SIDE), FLOAT32))
    window = Axis(_SIDE, _SIDE, _TAPS)

    def depthwise(builder: StepBuilder, x: View) -> View:
        return over_windows(builder, DEPTHWISE, x, [window], weights.span(0, 0, _TAPS))

    return [
        _time(lambda builder, x: builder.apply("Neg", x)),
        _time(lambda builder, x: builder.apply("Tanh", x)),
        _time(lambda builder, x: matrix_product(builder, x, weights)) / _SIDE,
        _time(depthwise) / _TAPS,
    ]


def _time(write: Callable[[StepBuilder, View], View]) -> float:
    """The best time for an element of a square matrix."""
    builder, x = StepBuilder(evolve(HOST, threads=1)), np.ones((_SIDE, _SIDE), FLOAT32)
    result = write(builder, View.whole(Buffer(FLOAT32, x.size, source=0), x.shape))
    program, best = NativeProgram("timed", builder, [result]), math.inf
    binding = program.bind(program.sizes)
    with Scratch.open() as scratch:
        for _ in range(_ROUNDS):
            start = perf_counter()
            program.run_at_once(binding, [x], [], scratch, perf_counter, math.inf)
            best = min(best, perf_counter() - start)
    return best / x.size
