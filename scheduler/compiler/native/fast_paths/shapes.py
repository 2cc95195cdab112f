"""Fast paths that measure tensors, make them, or lay their elements out anew."""

from devices.dtypes import INDICES
from scheduler.compiler.native.codegen.ir import Local, Value
from scheduler.compiler.native.fast_paths.arrays import Array, Vector, walk
from scheduler.compiler.native.fast_paths.frames import MAX_ARRAYS, Frame
from scheduler.compiler.native.fast_paths.registry import FEW_PASSES, fast_path

_MAX_BOUND = 1 << 61  # No sum of three such numbers overflows.
_SOME = range(1, MAX_ARRAYS + 1)


@fast_path("Shape")
def _shape(frame: Frame, input: Array) -> None:
    output = frame.output(input.rank)
    with input.dims.items() as (axis, size):
        output[axis] = size


@fast_path("Size")
def _size(frame: Frame, input: Array) -> None:
    frame.output()[0] = input.size


def resolved(sizes: Array, count: Value) -> Vector:
    """A shape for so many elements, in which one size may be -1 for what is left."""
    frame, missing = sizes.frame, Local(count.like(-1))
    dims = frame.joined(sizes.of_rank(1))
    with dims.items() as (axis, size), frame.code.when(size.equals(-1) & (missing.value < 0)):
        dims[axis], missing.value = 1, axis
    with frame.code.when(missing.value >= 0):
        frame.require((known := dims.product()) > 0)
        dims[missing.value] = count // known
    frame.require(dims.product().equals(count))
    return dims


def _copy_as(input: Array, *dims: Vector | int) -> None:
    input.frame.output(*dims).copy(0, input, 0, input.size)


@fast_path("Reshape")
def _reshape(frame: Frame, tensor: Array, shape: Array) -> None:
    _copy_as(tensor, resolved(shape, tensor.size))


@fast_path("ExpandDims")
def _expand_dims(frame: Frame, input: Array, dim: Array) -> None:
    axis = frame.axis(dim.sole(), input.rank + 1)
    _copy_as(input, input.dims[:axis], 1, input.dims[axis:])


@fast_path("Squeeze")
def _squeeze(frame: Frame, input: Array, *, squeeze_dims: tuple[int, ...]) -> None:
    is_dropped = frame.zeros(input.rank)
    for given in squeeze_dims:
        axis = frame.axis(given, input.rank)
        frame.require(input.dims[axis].equals(1))
        is_dropped[axis] = 1
    if not squeeze_dims:
        with input.dims.items() as (axis, size):
            is_dropped[axis] = size.equals(1).convert("zext", "i64")
    _copy_as(input, frame.without(input.dims, is_dropped))


def _copy_by_strides(output: Array, input: Vector, dims: Vector, strides: Vector) -> None:
    with walk(dims, strides) as (place, source):
        output.copy(place, input, source)


@fast_path("Transpose")
def _transpose(frame: Frame, x: Array, perm: Array) -> None:
    perm.dims.require_equal(x.rank)
    dims, strides, is_seen = (frame.zeros(x.rank) for _ in range(3))
    own = x.strides_in(x.dims)
    with perm.items() as (axis, source):
        frame.require(is_seen[source].equals(0))
        dims[axis], strides[axis], is_seen[source] = x.dims[source], own[source], 1
    _copy_by_strides(frame.output(dims), x, dims, strides)


@fast_path("Slice")
def _slice(frame: Frame, input: Array, begin: Array, size: Array) -> None:
    for bounds in (begin, size):
        bounds.dims.require_equal(input.rank)
    dims, strides, offset = frame.joined(size), input.strides_in(input.dims), Local(frame.word(0))
    with begin.items() as (axis, start):
        rest = input.dims[axis] - frame.within(start, input.dims[axis] + 1)
        dims[axis] = frame.within(dims[axis].equals(-1).choose(rest, dims[axis]), rest + 1)
        offset.value += start * strides[axis]
    _copy_by_strides(frame.output(dims), input[offset.value :], dims, strides)


@fast_path("BroadcastTo")
def _broadcast_to(frame: Frame, input: Array, shape: Array) -> None:
    output = frame.output(shape.of_rank(1))
    _copy_by_strides(output, input, output.dims, input.strides_in(output.dims))


@fast_path("Tile", FEW_PASSES)
def _tile(frame: Frame, input: Array, multiples: Array) -> None:
    """Each axis is taken as two: one for the copies, and then its own."""
    multiples.dims.require_equal(input.rank)
    dims, pairs, strides = (frame.zeros(input.rank * n) for n in (1, 2, 2))
    own = input.strides_in(input.dims)
    with multiples.items() as (axis, count):
        dims[axis] = frame.joined(count, input.dims[axis]).product()
        pairs[2 * axis], pairs[2 * axis + 1] = count, input.dims[axis]
        strides[2 * axis + 1] = own[axis]
    _copy_by_strides(frame.output(dims), input, pairs, strides)


@fast_path("Fill")
def _fill(frame: Frame, dims: Array, value: Array) -> None:
    frame.output(dims.of_rank(1)).fill(value)


def range_size(frame: Frame, start: Value, limit: Value, delta: Value) -> Value:
    """How many numbers a rising range has. If it ends before it starts, this may be negative."""
    for bound in (start, limit, delta):
        frame.require((bound > -_MAX_BOUND) & (bound < _MAX_BOUND))
    frame.require(delta > 0)
    return (limit - start + delta - 1) // delta


@fast_path("Range", FEW_PASSES, Tidx=INDICES)
def _range(frame: Frame, start: Array, limit: Array, delta: Array) -> None:
    first, end, step = start.scalar(), limit.scalar(), delta.scalar()
    frame.require(first <= end)
    output = frame.output(range_size(frame, first, end, step))
    with frame.each(output.size) as index:
        output[index] = first + index * step


def _interleave(frame: Frame, output: Array, axis: Value, count: Value) -> None:
    """Fill the output with the first `count` inputs, side by side along an axis."""
    rows, place = output.dims[:axis].product(), Local(frame.word(0))
    with frame.each(rows) as row, frame.each(count) as number:
        part = frame.input(number)
        width = part.size // rows
        output.copy(place.value, part, row * width, width)
        place.value += width


@fast_path("Pack", FEW_PASSES, N=_SOME)
def _pack(frame: Frame, first: Array, *, axis: int) -> None:
    with frame.each(frame.input_count) as number:
        frame.input(number).dims.require_equal(first.dims)
    at = frame.axis(axis, first.rank + 1)
    output = frame.output(first.dims[:at], frame.input_count, first.dims[at:])
    _interleave(frame, output, at, frame.input_count)


@fast_path("ConcatV2", FEW_PASSES, N=_SOME)
def _concat(frame: Frame, first: Array) -> None:
    count, length = frame.input_count - 1, Local(frame.word(0))
    axis = frame.axis(frame.input(count).sole(), first.rank)
    before, after = first.dims[:axis], first.dims[axis + 1 :]
    with frame.each(count) as number:
        dims = frame.input(number).dims
        dims.require_equal(before, dims[axis], after)
        length.value += dims[axis]
    _interleave(frame, frame.output(before, length.value, after), axis, count)
