"""Fast paths that read, write or find the places of elements."""

from typing import Any

from devices.dtypes import BOOL, INDICES, DType
from scheduler.compiler.native.codegen.ir import Local, Value
from scheduler.compiler.native.codegen.operations import COMMON
from scheduler.compiler.native.fast_paths.arrays import Array, position, row_of, write_point
from scheduler.compiler.native.fast_paths.frames import Frame
from scheduler.compiler.native.fast_paths.registry import FEW_PASSES, MANY_PASSES, fast_path

_GOLDEN_RATIO = 0x61C8864680B583EB  # Its multiples are spread evenly, so it serves as a hash.


@fast_path("GatherV2", FEW_PASSES, Tindices=INDICES, batch_dims={0})
def _gather(frame: Frame, params: Array, indices: Array, axis: Array) -> None:
    dim = frame.axis(axis.scalar(), params.rank)
    before, length, after = params.dims[:dim], params.dims[dim], params.dims[dim + 1 :]
    output, width = frame.output(before, indices.dims, after), after.product()
    with frame.each(before.product()) as row, indices.items() as (number, index):
        source = row * length + frame.within(index, length)
        output.copy((row * indices.size + number) * width, params, source * width, width)


def _depth(tensor: Array, indices: Array) -> Value:
    """How many of a tensor's axes each point indexes."""
    tensor.frame.require((indices.rank >= 2) & (indices.dims[-1] > 0) & (tensor.size > 0))
    return indices.dims[-1]


@fast_path("GatherNd", FEW_PASSES, Tindices=INDICES)
def _gather_nd(frame: Frame, params: Array, indices: Array) -> None:
    depth = _depth(params, indices)
    output = frame.output(indices.dims[:-1], params.dims[depth:])
    width = params.dims[depth:].product()
    with frame.each(indices.size // depth) as number:
        source = position(row_of(indices, number, depth), params.dims)
        output.copy(number * width, params, source * width, width)


@fast_path("TensorScatterUpdate", FEW_PASSES, Tindices=INDICES)
def _scatter(frame: Frame, tensor: Array, indices: Array, updates: Array) -> None:
    depth = _depth(tensor, indices)
    updates.dims.require_equal(indices.dims[:-1], tensor.dims[depth:])
    output, width = frame.output(tensor.dims), tensor.dims[depth:].product()
    output.copy(0, tensor, 0, tensor.size)
    frame.charge(updates.size)
    with frame.each(indices.size // depth) as number:
        target = position(row_of(indices, number, depth), tensor.dims)
        output.copy(target * width, updates, number * width, width)


@fast_path("Where", FEW_PASSES, T=COMMON)
def _where(frame: Frame, input: Array, *, T: DType) -> None:
    def is_set(place: Value) -> Value:
        return input.read(place, T) if T == BOOL else input.read(place, T).differs(0)

    frame.require(input.rank > 0)
    count, row = Local(frame.word(0)), Local(frame.word(0))
    with frame.each(input.size) as place:
        count.value += is_set(place).convert("zext", "i64")
    output = frame.output(count.value, input.rank)
    with frame.code.loop(0, input.size) as place, frame.code.when(is_set(place)):
        write_point(row_of(output, row.value, input.rank), place, input.dims)
        row.value += 1
    frame.require(row.value.equals(count.value))  # Another thread may be writing to the input.


def hashed(key: Any, size: Any) -> Any:
    """A key's slot in a hash table. It takes Python's integers, or native ones."""
    return (key * _GOLDEN_RATIO >> 32 & 0x7FFFFFFF) * size >> 31


@fast_path("Unique", MANY_PASSES, T=INDICES)
def _unique(frame: Frame, x: Array) -> None:
    numbers = frame.output(x.of_rank(1).size, slot=1)
    firsts, count = frame.scratch(x.size), Local(frame.word(0))
    table = frame.scratch(2 * x.size, -1)  # A hash table of the places where values first occur.
    with x.items() as (place, value):
        slot = Local(hashed(value, table.size))

        def is_another() -> Value:
            return (table[slot.value] >= 0) & x[table[slot.value].at_least(0)].differs(value)

        with frame.code.while_(is_another):
            frame.charge(1)
            slot.value = (slot.value + 1) % table.size
        with frame.code.when(table[slot.value] < 0):
            table[slot.value], firsts[count.value], numbers[place] = place, place, count.value
            count.value += 1
        numbers[place] = numbers[table[slot.value]]
    distinct = frame.output(count.value)
    with firsts[: count.value].items() as (number, place):
        distinct.copy(number, x, place)
