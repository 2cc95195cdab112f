"""The kernel of a copy that transposes: it turns squares of elements in registers."""

import math
import operator
from typing import Any

from scheduler.compiler.native.codegen.ir import Value
from scheduler.compiler.native.codegen.launch import BYTE_TIME, KernelScope, Launch, unravel
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.steps import Nest
from scheduler.compiler.native.symbols import Size, ceil_div, deferred

_MAX_SIDE = 8
_BLOCK = 64  # A cell is a square of this side, so it uses all of each cache line that it touches.


def launch_transpose(nest: Nest, target: Target) -> tuple[Launch | None, Size]:
    """The launch of a transposing copy, or None; and 1 in calls where it holds a whole square.

    The nest's last axis is the one that its store runs along.
    """
    side, source, (store, *others) = min(target.lanes, _MAX_SIDE), nest.terms[0].view, nest.stores
    if others or nest.terms[1:] or store.fold or source is None or store.view.strides[-1] != 1:
        return None, 0
    if 1 not in source.strides[:-1] or source.strides[-1] in (0, 1):
        return None, 0
    axis = source.strides.index(1)
    source, result = source.move_axis(axis, -2), store.view.move_axis(axis, -2)
    *outer, rows, columns = result.shape
    if (suits := deferred(operator.ge, rows, side) * deferred(operator.ge, columns, side)) == 0:
        return None, 0
    sizes = (*outer, ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK))
    time = deferred(operator.mul, result.size, 3 * result.dtype.itemsize * BYTE_TIME)
    arguments = sizes[1:], rows, columns, source, result
    return Launch(_write, side, arguments, math.prod(sizes), time), suits


def _write(kernel: KernelScope, side: int, arguments: Any) -> None:
    code = kernel.code
    sizes, rows, columns, source, result = arguments
    with code.loop(kernel.first, kernel.last) as cell:
        *outer, down, across = unravel(cell, sizes)
        with (
            code.loop(down * _BLOCK, ((down + 1) * _BLOCK).at_most(rows), side) as row,
            code.loop(across * _BLOCK, ((across + 1) * _BLOCK).at_most(columns), side) as column,
        ):
            # The last square overlaps the one before it.
            top, left = row.at_most(rows - side), column.at_most(columns - side)
            reading, writing = source.at(*outer, top), result.at(*outer)
            lines = [reading.at(left + n).start.load(side) for n in range(side)]
            for n, line in enumerate(_turned(lines)):
                (writing.at(top + n).start + left).store(line)


def _turned(lines: list[Value]) -> list[Value]:
    """Transpose a square. Each round swaps one bit of a line's number with that of a lane's."""
    side = len(lines)
    for bit in (1 << n for n in range(side.bit_length() - 1)):
        picks = [
            [lane & ~bit | own | side * bool(lane & bit) for lane in range(side)]
            for own in (0, bit)
        ]
        lines = [lines[n & ~bit].pick(picks[bool(n & bit)], lines[n | bit]) for n in range(side)]
    return lines
