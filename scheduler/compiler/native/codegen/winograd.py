"""Winograd's transforms, by which a 3 x 3 convolution takes fewer multiplications.

A square of `side` outputs depends on one of `side + 2` inputs. Once those and the filter are
transformed, each of their places needs one product of matrices: 36 for 16 outputs, in place of 144.
The matrices follow from the points at which the two are evaluated as polynomials.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from scheduler.compiler.native.codegen.formulas import (
    Formula,
    Operands,
    evaluate,
    strip_widths,
    strips,
)
from scheduler.compiler.native.codegen.ir import Local, Pointer, Type, Value
from scheduler.compiler.native.codegen.launch import BYTE_TIME, KernelScope, Launch, unravel
from scheduler.compiler.native.codegen.maths import multiply_add
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.steps import Nest, TransformSquares
from scheduler.compiler.native.symbols import ceil_div, deferred

TAPS = 3
# By side. The last point is infinity. These round less than whole numbers would.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_MAX_CONTRAST = 1024  # Between the root mean squares of two pixels, if each is taken as 1 at least.
_STRIP = 16  # A cache line, since the places lie far apart.


class Matrices(NamedTuple):
    inputs: NDArray[Any]
    filter: NDArray[Any]
    outputs: NDArray[Any]


@cache
def matrices(side: int) -> Matrices:
    points = np.array(_POINTS[side])
    others = [np.delete(points, n) for n in range(len(points))]
    inputs = [*(np.append(polyfromroots(roots), 0) for roots in others), polyfromroots(points)]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def powers(count: int) -> NDArray[Any]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Matrices(
        np.array(inputs), powers(TAPS) / np.array([*scales, 1])[:, None], powers(side).T
    )


def _combinations(matrix: NDArray[Any], values: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix.tolist():
        (factor, value), *rest = sorted(
            ((f, v) for f, v in zip(row, values, strict=True) if f), key=lambda term: term[0] != 1
        )
        total = value if factor == 1 else value * factor
        for factor, value in rest:
            total = multiply_add(value, factor, total)
        results.append(total)
    return results


def _time(side: int, squares: Any, channels: int) -> Any:
    return deferred(operator.mul, squares, 10 * (side + 2) ** 2 * channels * BYTE_TIME)


def launch_inputs(step: TransformSquares, target: Target) -> Launch:
    _, height, width, channels = step.source.shape
    *_, down, across = step.flags.shape
    form = step.side, strip_widths(channels, _STRIP, target.lanes)
    views = step.source, step.zeros, step.target, step.flags
    arguments = *views, (down, across), step.before, (height, width), channels
    return Launch(
        _write_inputs, form, arguments, step.flags.size, _time(step.side, step.flags.size, channels)
    )


def _write_inputs(kernel: KernelScope, form: tuple[int, Any], arguments: Any) -> None:
    code, (side, widths) = kernel.code, form
    source, zeros, target, flags, sizes, before, (height, width), channels = arguments
    span, matrix = side + 2, matrices(side).inputs
    starts, halfway = code.stack("ptr", span * span), code.stack("float", span * span * _STRIP)
    with code.loop(kernel.first, kernel.last) as cell:
        image, down, across = unravel(cell, sizes)
        with code.loop(0, span) as row, code.loop(0, span) as column:
            y, x = down * side - before[0] + row, across * side - before[1] + column
            pixel = source.at(image, y, x).start.address
            is_inside = y.is_below(height) & x.is_below(width)
            (starts + row * span + column).store(is_inside.choose(pixel, zeros.start.address))
        squares = {lanes: Local(code.constant(0, Type("float", lanes))) for lanes in widths}
        for channel, lanes in strips(code.constant(0), channels, widths):
            with code.loop(0, span) as column:
                pixels = (
                    Pointer((starts + (n * span + column)).load(), "float") for n in range(span)
                )
                values = [(pixel + channel).load(lanes) for pixel in pixels]
                total = values[0] * values[0]
                for value in values[1:]:
                    total = multiply_add(value, value, total)
                squares[lanes].value += total
                for n, value in enumerate(_combinations(matrix, values)):
                    (halfway + (n * span + column) * _STRIP).store(value)
            with code.loop(0, span) as row:
                values = [(halfway + (row * span + n) * _STRIP).load(lanes) for n in range(span)]
                for n, value in enumerate(_combinations(matrix, values)):
                    (target.at(row * span + n, cell).start + channel).store(value)
        flag = flags.start + cell
        flag.store(code.constant(0, Type("i32")))
        power = _total(squares.values())
        with code.when(
            ~(power < channels.convert("sitofp", "float") * _MAX_CONTRAST**2), rarely=True
        ):
            is_unsafe = _has_wild_pixel(starts, span, zeros, channels, widths)
            flag.store((is_unsafe | ~(power < math.inf)).convert("zext", "i32"))


def _total(sums: Iterable[Local]) -> Value:
    return reduce(operator.add, (each.value.fold(operator.add) for each in sums))


def _has_wild_pixel(starts: Pointer, span: int, zeros: Any, channels: Value, widths: Any) -> Value:
    """Whether one pixel dwarfs another, as "no data" does. Its rounding would swamp that one."""
    code = channels.code
    least, most = (Local(code.constant(x, Type("float"))) for x in (math.inf, 0))
    with code.loop(0, span * span) as place:
        pixel = Pointer((starts + place).load(), "float")
        squares = {lanes: Local(code.constant(0, Type("float", lanes))) for lanes in widths}
        for channel, lanes in strips(code.constant(0), channels, widths):
            value = (pixel + channel).load(lanes)
            squares[lanes].value = multiply_add(value, value, squares[lanes].value)
        mean = _total(squares.values()) / channels.convert("sitofp", "float")
        is_padding = pixel.address.equals(zeros.start.address)
        least.value = least.value.at_most(is_padding.choose(math.inf, mean))
        most.value = most.value.at_least(mean)
    return most.value > least.value.at_least(1) * _MAX_CONTRAST**2


def launch_outputs(nest: Nest, target: Target) -> Launch:
    """The nest is over images, and its head's depth is the side."""
    assert nest.head is not None
    (count, height, width, channels), side = nest.shape, nest.head.depth
    formula, operands = Formula.of(nest)
    sizes = ceil_div(height, side), ceil_div(width, side)
    form = side, strip_widths(channels, _STRIP, target.lanes), formula
    cells = count * math.prod(sizes)
    arguments = nest.head.source, operands, sizes, height, width, channels
    return Launch(_write_outputs, form, arguments, cells, _time(side, cells, channels))


def _write_outputs(kernel: KernelScope, form: tuple[int, Any, Formula], arguments: Any) -> None:
    code, (side, widths, formula) = kernel.code, form
    source, operands, sizes, height, width, channels = arguments
    span, matrix = side + 2, matrices(side).outputs
    halfway, line = code.stack("float", side * span * _STRIP), code.stack("float", side * _STRIP)
    with code.loop(kernel.first, kernel.last) as cell:
        image, down, across = unravel(cell, sizes)
        square = Operands(formula, *operands).at(image)
        top, left = down * side, across * side
        for strip in strips(code.constant(0), channels, widths):
            with code.loop(0, span) as column:
                places = (source.at(n * span + column, cell).start for n in range(span))
                values = [(place + strip.column).load(strip.lanes) for place in places]
                for n, value in enumerate(_combinations(matrix, values)):
                    (halfway + (n * span + column) * _STRIP).store(value)
            with code.loop(0, (height - top).at_most(side)) as row:
                places = (halfway + (row * span + n) * _STRIP for n in range(span))
                values = [place.load(strip.lanes) for place in places]
                for n, value in enumerate(_combinations(matrix, values)):
                    (line + n * _STRIP).store(value)
                pixels = square.at(top + row)
                with code.loop(0, (width - left).at_most(side)) as column:
                    head = (line + column * _STRIP).load(strip.lanes)
                    evaluate([pixels.at(left + column)], strip, [head])
