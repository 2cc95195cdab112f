"""Fast paths for ragged tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from devices.dtypes import INDICES
from scheduler.compiler.native.codegen.ir import Local, Value
from scheduler.compiler.native.fast_paths.arrays import MAX_COUNT, Array, Vector
from scheduler.compiler.native.fast_paths.frames import Frame
from scheduler.compiler.native.fast_paths.registry import MANY_PASSES, fast_path
from scheduler.compiler.native.fast_paths.shapes import range_size

_RAGGED_RANKS = range(1, 4)
_SIZE, _ROW_IDS, _SPLITS = "FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"
_PARTITIONS = {
    (_SIZE, *kinds) if kinds[0] == _ROW_IDS else kinds
    for rank in _RAGGED_RANKS
    for kinds in product((_ROW_IDS, _SPLITS), repeat=rank)
}


@contextmanager
def _rows(splits: Array) -> Iterator[tuple[Value, Value, Value]]:
    """Check row splits, and visit each row's number, start and length."""
    frame = splits.frame
    frame.require(splits.of_rank(1)[0].equals(0))
    with splits[1:].items() as (row, end):
        frame.require((end >= splits[row]) & (end < MAX_COUNT))
        yield row, splits[row], end - splits[row]


@fast_path("RaggedRange", MANY_PASSES, T=INDICES)
def _range(frame: Frame, starts: Array, limits: Array, deltas: Array) -> None:
    given, count = (starts, limits, deltas), Local(frame.word(1))
    for bounds in given:
        count.value = bounds.rank.equals(0).choose(count.value, bounds.size)
    for bounds in given:
        with frame.code.when(bounds.rank > 0):
            bounds.dims.require_equal(count.value)
    splits = frame.output(count.value + 1)
    splits[0] = 0
    with frame.each(count.value) as row:
        size = range_size(frame, *(bounds[row * bounds.rank] for bounds in given))
        splits[row + 1] = frame.within(splits[row] + size.at_least(0), MAX_COUNT)
    values = frame.output(splits[-1], slot=1)
    with _rows(splits) as (row, start, length), frame.each(length) as column:
        values[start + column] = starts[row * starts.rank] + column * deltas[row * deltas.rank]


@fast_path("RaggedGather", MANY_PASSES, PARAMS_RAGGED_RANK=_RAGGED_RANKS)
def _gather(frame: Frame, *, PARAMS_RAGGED_RANK: int, OUTPUT_RAGGED_RANK: int) -> None:
    """It takes only a vector of indices."""
    *nested, values, indices = map(frame.input, range(PARAMS_RAGGED_RANK + 2))
    frame.require(indices.of_rank(1).rank.equals(OUTPUT_RAGGED_RANK + 1 - PARAMS_RAGGED_RANK))
    totals = [*(splits.size - 1 for splits in nested[1:]), values.dims[0]]
    chosen: Vector = indices
    for slot, (splits, total) in enumerate(zip(nested, totals, strict=True)):
        with _rows(splits):
            pass
        frame.require(splits[-1].equals(total))
        new = frame.output(chosen.size + 1, slot=slot)
        new[0] = 0
        with chosen.items() as (number, row):
            length = splits[frame.within(row, splits.size) + 1] - splits[row]
            new[number + 1] = frame.within(new[number] + length, MAX_COUNT)
        rows, chosen = chosen, frame.scratch(new[-1])
        with _rows(new) as (number, start, length), frame.each(length) as column:
            chosen[start + column] = splits[rows[number]] + column
    output = frame.output(chosen.size, values.dims[1:], slot=len(nested))
    width = values.dims[1:].product()
    with chosen.items() as (number, row):
        output.copy(number * width, values, row * width, width)


@contextmanager
def _items(partition: Array, kind: str, height: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Visit the number, the row and the column of each item on a ragged axis."""
    frame = partition.frame
    if kind == _SPLITS:
        frame.require(partition.size.equals(height + 1))
        with _rows(partition) as (row, start, length), frame.each(length) as column:
            yield start + column, row, column
    else:
        first = Local(frame.word(0))
        with partition.of_rank(1).items() as (number, row):
            first.value = row.equals(partition[first.value]).choose(first.value, number)
            yield number, frame.within(row, height), number - first.value


@fast_path("RaggedTensorToTensor", MANY_PASSES, row_partition_types=_PARTITIONS)
def _to_dense(
    frame: Frame,
    shape: Array,
    values: Array,
    default: Array,
    *,
    row_partition_types: tuple[str, ...],
) -> None:
    frame.require(frame.input_count.equals(3 + len(row_partition_types)))
    axes = [(frame.input(n), kind) for n, kind in enumerate(row_partition_types, 3)]
    counts = [axes.pop(0)[0].sole() if axes[0][1] == _SIZE else axes[0][0].size - 1]
    frame.within(counts[0], MAX_COUNT)
    widths = [Local(frame.word(0)) for _ in axes]
    for (partition, kind), width in zip(axes, widths, strict=True):
        with _items(partition, kind, counts[-1]) as (_, _, column):
            width.value = width.value.at_least(column + 1)
        counts.append(partition[-1] if kind == _SPLITS else partition.size)
    frame.require(counts[-1].equals(values.dims[0]))
    dims = frame.joined(counts[0], *(width.value for width in widths), values.dims[1:])
    with frame.code.when(shape.rank > 0):
        shape.dims.require_equal(dims.size)
    with dims.items() as (axis, bound):
        wanted = shape[axis * shape.rank]
        dims[axis] = wanted.equals(-1).choose(bound, wanted)
    dims[len(counts) :].require_equal(values.dims[1:])
    dense = frame.output(dims)
    dense.fill(default)

    places = frame.scratch(counts[0])  # Of each row of an axis, or -1 if it is cut off.
    with frame.each(counts[0]) as row:
        places[row] = (row < dims[0]).choose(row, -1)
    for number, (partition, kind) in enumerate(axes, 1):
        above, places, size = places, frame.scratch(counts[number]), dims[number]
        with _items(partition, kind, above.size) as (item, row, column):
            is_kept = (above[row] >= 0) & (column < size)
            places[item] = is_kept.choose(above[row] * size + column, -1)
    element = values.dims[1:].product()
    with places.items() as (item, place), frame.code.when(place >= 0):
        dense.copy(place * element, values, item * element, element)
