"""Fast paths that compute: elementwise, along axes and by segment.

Only what rounds exactly as NumPy does is here, so a result never depends on the path.
"""

from collections.abc import Callable, Set
from functools import partial

import numpy as np

from devices.dtypes import ARRAYS, BOOL, INDICES, DType
from scheduler.compiler.native.codegen.ir import Local, Value
from scheduler.compiler.native.codegen.operations import COMMON, ELEMENTS, FLOATS, OPERATIONS, cast
from scheduler.compiler.native.fast_paths.arrays import Array, Vector, walk
from scheduler.compiler.native.fast_paths.frames import Frame
from scheduler.compiler.native.fast_paths.registry import MANY_PASSES, fast_path

_NUMBERS = INDICES | FLOATS
_REDUCTIONS = {"Sum": "Add", "Prod": "Mul", "Max": "Maximum", "Min": "Minimum"}
_COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")


def _broadcast(frame: Frame, *arrays: Array) -> tuple[Array, list[Vector]]:
    """The output for these operands, and their strides in it."""
    rank = frame.word(0)
    for array in arrays:
        rank = rank.at_least(array.rank)
    dims = frame.zeros(rank)
    with frame.each(rank) as axis:
        dims[axis] = 1
    for array in arrays:
        own = dims[rank - array.rank :]
        with array.dims.items() as (axis, size):
            own[axis] = size.equals(1).choose(own[axis], size)
    return frame.output(dims), [array.strides_in(dims) for array in arrays]


def _binary(frame: Frame, x: Array, y: Array, *, operation: str, T: DType = BOOL) -> None:
    z, strides = _broadcast(frame, x, y)
    with walk(z.dims, *strides) as (place, left, right):
        first, second = x.read(left, T), y.read(right, T)
        if operation.startswith("floor"):
            frame.require(second.differs(0))
        result = OPERATIONS[operation].write(first, second)
        z.write(place, BOOL if operation in _COMPARISONS else T, result)


def _unary(frame: Frame, x: Array, *, operation: str, T: DType = BOOL) -> None:
    y = frame.output(x.dims)
    with frame.each(x.size) as place:
        y.write(place, T, OPERATIONS[operation].write(x.read(place, T)))


def _declare(write: Callable[..., None], ops: str, dtypes: Set[DType] = frozenset()) -> None:
    """Declare ops that are named as their operations are. Without dtypes, they are logical."""
    for op in ops.split():
        (fast_path(op, T=dtypes) if dtypes else fast_path(op))(partial(write, operation=op))


_declare(_binary, " ".join(["Add AddV2 Sub Mul", *_COMPARISONS]), _NUMBERS)
_declare(_binary, "Maximum Minimum", INDICES)
_declare(_binary, "RealDiv", FLOATS)
_declare(_binary, "LogicalAnd LogicalOr")
_declare(_unary, "Neg Abs", _NUMBERS)
_declare(_unary, "LogicalNot")
fast_path("FloorDiv", T=INDICES)(partial(_binary, operation="floor_div"))
fast_path("FloorMod", T=INDICES)(partial(_binary, operation="floor_mod"))


@fast_path("Cast", SrcT=COMMON, DstT=_NUMBERS | {BOOL}, Truncate={False})
def _cast(frame: Frame, x: Array, *, SrcT: DType, DstT: DType) -> None:
    y = frame.output(x.dims)
    with frame.each(x.size) as place:
        value = x.read(place, SrcT)
        if SrcT in FLOATS and DstT in INDICES:  # What doesn't fit is the processor's choice.
            frame.require(abs(value) < 1 << 31)
        y.write(place, DstT, cast(value, SrcT, DstT))


@fast_path("SelectV2", T=ARRAYS)
def _select(frame: Frame, condition: Array, t: Array, e: Array) -> None:
    output, strides = _broadcast(frame, condition, t, e)
    with walk(output.dims, *strides) as (place, flag, first, second):
        output.copy(place, e, second)
        with frame.code.when(condition.read(flag, BOOL)):
            output.copy(place, t, first)


@fast_path("Select", T=ARRAYS)
def _select_alike(frame: Frame, condition: Array, t: Array, e: Array) -> None:
    """It takes only a condition for each element."""
    for choice in (t, e):
        choice.dims.require_equal(condition.dims)
    _select(frame, condition, t, e)


def _identity(operation: str, dtype: DType) -> int:
    if operation in ("Maximum", "Minimum"):
        return np.iinfo(dtype).min if operation == "Maximum" else np.iinfo(dtype).max
    return operation in ("Mul", "LogicalAnd")


def _initialize(output: Array, operation: str, dtype: DType) -> None:
    with output.frame.code.loop(0, output.size) as place:
        output.write(place, dtype, _identity(operation, dtype))


@fast_path("ZerosLike", T=COMMON)
def _zeros_like(frame: Frame, x: Array, *, T: DType) -> None:
    _initialize(frame.output(x.dims), "Add", T)


def _combine(output: Array, place: Value, operation: str, dtype: DType, value: Value) -> None:
    output.write(place, dtype, OPERATIONS[operation].write(output.read(place, dtype), value))


def _reduce(
    frame: Frame, x: Array, axes: Array, *, operation: str, keep_dims: bool, T: DType = BOOL
) -> None:
    is_reduced, kept = frame.zeros(x.rank), frame.joined(x.dims)
    with axes.items() as (_, given):
        axis = frame.axis(given, x.rank)
        frame.require(is_reduced[axis].equals(0))
        is_reduced[axis], kept[axis] = 1, 1
    output = frame.output(kept if keep_dims else frame.without(x.dims, is_reduced))
    _initialize(output, operation, T)
    totals = Array(frame, output.data, output.size, output.itemsize, kept)
    with walk(x.dims, totals.strides_in(x.dims)) as (place, total):
        _combine(output, total, operation, T, x.read(place, T))


def _unsorted_segments(
    frame: Frame, data: Array, ids: Array, count: Array, *, operation: str, T: DType
) -> None:
    data.dims[: ids.rank].require_equal(ids.dims)
    output = frame.output(count.scalar(), data.dims[ids.rank :])
    _initialize(output, operation, T)
    width = data.dims[ids.rank :].product()
    with ids.items() as (row, segment), frame.code.when(segment >= 0):
        start = frame.within(segment, output.dims[0]) * width
        with frame.each(width) as column:
            _combine(output, start + column, operation, T, data.read(row * width + column, T))


for _name, _operation in _REDUCTIONS.items():
    fast_path(_name, T=INDICES)(partial(_reduce, operation=_operation))
    fast_path(f"UnsortedSegment{_name}", MANY_PASSES, T=INDICES)(
        partial(_unsorted_segments, operation=_operation)
    )
fast_path("All")(partial(_reduce, operation="LogicalAnd"))
fast_path("Any")(partial(_reduce, operation="LogicalOr"))


def _sparse_segments(
    frame: Frame, data: Array, indices: Array, ids: Array, *, kind: str, T: DType
) -> None:
    ids.dims.require_equal(indices.of_rank(1).dims)
    output = frame.output(ids[-1] + 1, data.dims[1:])
    _initialize(output, "Add", T)
    width, counts = data.dims[1:].product(), frame.scratch(output.dims[0], 0)
    with ids.items() as (item, segment):
        frame.require(segment >= ids[(item - 1).at_least(0)])
        counts[segment] += 1
        start = frame.within(indices[item], data.dims[0]) * width
        with frame.each(width) as column:
            _combine(output, segment * width + column, "Add", T, data.read(start + column, T))
    if kind != "Sum":
        with counts.items() as (segment, count), frame.each(width) as column:
            divisor = count.at_least(1).convert("sitofp", ELEMENTS[T])
            divisor = divisor if kind == "Mean" else divisor.intrinsic("sqrt")
            _combine(output, segment * width + column, "RealDiv", T, divisor)


for _name in ("Sum", "Mean", "SqrtN"):
    fast_path(f"SparseSegment{_name}", MANY_PASSES, T=FLOATS)(partial(_sparse_segments, kind=_name))


@fast_path("Cumsum", T=INDICES, reverse={False})
def _cumsum(frame: Frame, x: Array, axis: Array, *, exclusive: bool) -> None:
    frame.axis(axis.scalar(), x.of_rank(1).rank)
    output, total = frame.output(x.dims), Local(frame.word(0))
    with x.items() as (place, value):
        output[place] = total.value if exclusive else total.value + value
        total.value += value


def _count(frame: Frame, values: Array, bins: Array, weights: Array, T: DType, op: str) -> None:
    """Count the values of each row. With the operation Maximum, a count is at most 1."""
    frame.require(weights.size.equals(0) & (values.rank <= 2))
    counts = frame.output(values.dims[:-1], bins.scalar())
    _initialize(counts, "Add", T)
    with values.items() as (place, value), frame.code.when(value < bins[0]):
        own = place // values.dims[-1] * bins[0] + frame.within(value, bins[0])
        _combine(counts, own, op, T, frame.constant(1, T))


@fast_path("DenseBincount", MANY_PASSES, T=_NUMBERS)
def _dense_bincount(
    frame: Frame, input: Array, size: Array, weights: Array, *, T: DType, binary_output: bool
) -> None:
    _count(frame, input, size, weights, T, "Maximum" if binary_output else "Add")


@fast_path("Bincount", MANY_PASSES, T=_NUMBERS)
def _bincount(frame: Frame, arr: Array, size: Array, weights: Array, *, T: DType) -> None:
    _count(frame, arr.of_rank(1), size, weights, T, "Add")
