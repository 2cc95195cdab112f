"""Reductions along any axes, softmax, which is made of them, and running totals.

The order of a sum follows from the sizes alone, and not from whether they are symbols.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

from devices.dtypes import BOOL, INDICES, INT32, INT64
from devices.kernels.operands import checked_axis, integer
from devices.kernels.windows import Axis
from scheduler.compiler.native.builder import StepBuilder, constant
from scheduler.compiler.native.codegen.operations import FLOATS, OPERATIONS
from scheduler.compiler.native.rules.indexing import counting
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.rules.tiling import over_windows
from scheduler.compiler.native.steps import Scan
from scheduler.compiler.native.symbols import ceil_div, deferred, is_static
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node

_FOLDS = {
    "All": "LogicalAnd",
    "Any": "LogicalOr",
    "Max": "Maximum",
    "Mean": "Add",
    "Min": "Minimum",
    "Prod": "Mul",
    "Sum": "Add",
}
_IDENTITIES = {"Add": 0.0, "Maximum": -math.inf, "Minimum": math.inf, "Mul": 1.0}

# Longer runs are reduced in stages, which keeps sums accurate and lets threads share them.
_LONGEST_ROW = 16_384
_LONGEST_COLUMN = 64
_SHORT_RUN = 3  # A run this short is written out, term by term.


@rule(" ".join(_FOLDS))
def reduction(builder: StepBuilder, node: Node, x: View, indices: View) -> View:
    given = constant(indices, "reduction_indices").ravel().tolist()
    axes = sorted({checked_axis(axis, x.rank) for axis in given})
    require(len(axes) == len(given))
    if not axes:
        return x
    count = math.prod(x.shape[axis] for axis in axes)
    require(count, "It reduces no elements.")
    result = reduced(builder, _FOLDS[node.schema.name], x, axes)
    if node.schema.name == "Mean":
        result = builder.apply("Div", result, count)
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if node.attrs["keep_dims"] else builder.reshape(result, shape)


def reduced(builder: StepBuilder, op: str, x: View, axes: Sequence[int]) -> View:
    """The axes, none of which is empty, are left with a size of one."""
    if not x.size:
        return builder.scratch(
            [1 if n in axes else size for n, size in enumerate(x.shape)], x.dtype
        )
    order = x.order
    x = x.transpose(order)
    is_reduced = [axis in axes for axis in order]
    for wanted, run in itertools.groupby(reversed(range(x.rank)), is_reduced.__getitem__):
        if wanted:
            neighbours = [*run]
            x = _along_neighbours(builder, op, x, neighbours[-1], neighbours[0] + 1)
    return x.transpose([order.index(axis) for axis in range(x.rank)])


def _along_neighbours(builder: StepBuilder, op: str, x: View, start: int, stop: int) -> View:
    before, after = x.shape[:start], x.shape[stop:]
    count, columns = math.prod(x.shape[start:stop]), math.prod(after)
    shape = (*before, *[1] * (stop - start), *after)
    if is_static(count) and count <= _SHORT_RUN:
        parts = builder.reshape(x, (*before, count, *after)).move_axis(start, 0)
        first = [builder.filled((), 0, x.dtype)] if op == "Add" else []  # Longer sums start at 0.
        terms = [*first, *map(parts.row, range(count))]
        return builder.reshape(reduce(partial(builder.apply, op), terms), shape)
    matrices = builder.reshape(x, (*before, count, columns))
    if columns != 1 and x.dtype in FLOATS:
        return builder.reshape(_down_columns(builder, op, matrices), shape)
    return builder.reshape(_along_rows(builder, op, matrices.move_axis(-2, -1)), shape)


def _down_columns(builder: StepBuilder, op: str, x: View) -> View:
    """Reduce each column, in two stages unless the columns are always short."""
    count, identity = x.shape[-2], _IDENTITIES[op]
    taps = deferred(_first_stage, count)
    parts = ceil_div(count, taps)
    for axis in Axis(count, parts, taps, stride=taps), Axis(parts, 1, parts):
        if axis.size != 1:
            x = over_windows(builder, op, x, [axis], initial=identity, padding=identity)
    return x


def _first_stage(count: int) -> int:
    return int(ceil_div(count, ceil_div(count, max(_LONGEST_COLUMN, math.isqrt(count)))))


def _along_rows(builder: StepBuilder, op: str, x: View) -> View:
    *outer, count = x.shape
    whole = (count - 1) // _LONGEST_ROW if count > _LONGEST_ROW else 0
    result, cut = builder.scratch((*outer, whole + 1), x.dtype), whole * _LONGEST_ROW
    builder.fold_rows(op, x.span(-1, cut, count - cut), result.span(-1, whole, 1))
    if whole == 0:
        return result
    blocks = x.span(-1, 0, _LONGEST_ROW).with_axis(-1, whole, _LONGEST_ROW * x.strides[-1])
    builder.fold_rows(op, blocks, result.span(-1, 0, whole).with_axis(x.rank))
    return _along_rows(builder, op, result)


@rule("Cumsum Cumprod")
def scan(builder: StepBuilder, node: Node, x: View, axis: View) -> View:
    dim = checked_axis(integer(constant(axis, "axis"), "axis"), x.rank)
    op = "Add" if node.schema.name == "Cumsum" else "Mul"
    require(x.dtype in OPERATIONS[op].dtypes, "It has no native code for its dtype.")
    result, length = builder.scratch(x.shape, x.dtype), x.shape[dim]
    if x.is_empty:
        return result
    shape = math.prod(x.shape[:dim]), length, math.prod(x.shape[dim + 1 :])
    direction = slice(None, None, -1 if node.attrs["reverse"] else 1)
    source, target = (
        builder.reshape(view, shape).move_axis(1, 2).sliced(2, direction) for view in (x, result)
    )
    if node.attrs["exclusive"]:
        builder.assign(target.part(2, 0, 1), builder.filled((), op == "Mul", x.dtype))
        source, target = source.part(2, 0, length - 1), target.part(2, 1, length)
    if not source.is_empty:
        builder.steps.append(Scan(source, target, op))
    return result


@rule("LastNonzero")
def last_nonzero(builder: StepBuilder, node: Node, x: View) -> View:
    require(x.rank == 1 and not x.is_empty, "Its input is no vector.")
    places = builder.apply(
        "SelectV2", builder.cast(x, BOOL), counting(builder, x.size, INT64), -(2**63)
    )
    return builder.reshape(reduced(builder, "Maximum", places, [0]), ())


@rule("ArgMax ArgMin")
def search(builder: StepBuilder, node: Node, x: View, dimension: View) -> View:
    """The first place that holds the best value, where a NaN counts as the worst."""
    axis = checked_axis(integer(constant(dimension, "dimension"), "dimension"), x.rank)
    x, dtype, apply = x.move_axis(axis, -1), node.dtypes[0], builder.apply
    require(x.shape[-1] and dtype in INDICES)
    require(x.shape[-1] < 2**31, "It is too large.")
    op, last = "Maximum" if node.schema.name == "ArgMax" else "Minimum", [x.rank - 1]
    x = builder.cast(x, INT32) if x.dtype == BOOL else x
    if x.dtype in FLOATS:
        x = apply("SelectV2", apply("IsNan", x, dtype=BOOL), _IDENTITIES[op], x)
    is_best = apply("Equal", x, reduced(builder, op, x, last), dtype=BOOL)
    places = apply("SelectV2", is_best, counting(builder, x.shape[-1], INT32), x.shape[-1])
    first = builder.reshape(reduced(builder, "Minimum", places, last), x.shape[:-1])
    return builder.cast(first, dtype)


@rule("Softmax LogSoftmax")
def softmax(builder: StepBuilder, node: Node, logits: View) -> View:
    require(logits.rank and logits.shape[-1])
    last = [logits.rank - 1]
    shifted = builder.apply("Sub", logits, reduced(builder, "Maximum", logits, last))
    weights = builder.apply("Exp", shifted)
    total = reduced(builder, "Add", weights, last)
    if node.schema.name == "LogSoftmax":
        return builder.apply("Sub", shifted, builder.apply("Log", total))
    result = builder.apply("Mul", weights, factors := builder.apply("Reciprocal", total))
    if not builder.depth and all(view.is_whole for view in (result, weights, factors)):
        builder.softmaxes[result.buffer] = weights, factors
    return result
