"""Fast paths for sparse tensors."""

from devices.dtypes import BOOL
from scheduler.compiler.native.codegen.ir import Local
from scheduler.compiler.native.fast_paths.arrays import Array, position, row_of, write_point
from scheduler.compiler.native.fast_paths.frames import Frame
from scheduler.compiler.native.fast_paths.registry import FEW_PASSES, MANY_PASSES, fast_path
from scheduler.compiler.native.fast_paths.shapes import resolved


@fast_path("SparseToDense", MANY_PASSES)
def _to_dense(
    frame: Frame,
    indices: Array,
    shape: Array,
    values: Array,
    default: Array,
    *,
    validate_indices: bool,
) -> None:
    count, rank = indices.dims[0], shape.of_rank(1).size
    indices.dims.require_equal(count, rank)
    with frame.code.when(values.rank > 0):
        values.dims.require_equal(count)
    dense, last = frame.output(shape), Local(frame.word(-1))
    dense.fill(default)
    with frame.each(count) as number:
        place = position(row_of(indices, number, rank), dense.dims)
        if validate_indices:
            frame.require(place > last.value)
            last.value = place
        dense.copy(place, values, number * values.rank)


@fast_path("SparseReshape", FEW_PASSES)
def _reshape(frame: Frame, indices: Array, shape: Array, new_shape: Array) -> None:
    count, rank = indices.dims[0], shape.of_rank(1).size
    indices.dims.require_equal(count, rank)
    dims = resolved(new_shape, shape.product())
    points = frame.output(count, dims.size)
    frame.output(dims.size, slot=1).copy(0, dims, 0, dims.size)
    with frame.each(count) as number:
        place = position(row_of(indices, number, rank), shape)
        write_point(row_of(points, number, dims.size), place, dims)


@fast_path("SparseFillEmptyRows", MANY_PASSES)
def _fill_empty_rows(
    frame: Frame, indices: Array, values: Array, shape: Array, default: Array
) -> None:
    """It takes only points whose rows are in order."""
    code, count, rank = frame.code, values.of_rank(1).size, shape.of_rank(1).size
    indices.dims.require_equal(count, rank)
    shape.product()
    default.of_rank(0)
    counts, total = frame.scratch(shape[0], 0), Local(count + shape[0])
    with frame.each(count) as number:
        row = indices[number * rank]
        frame.require(row >= indices[(number - 1).at_least(0) * rank])
        total.value -= counts[row].equals(0).convert("zext", "i64")
        counts[row] += 1
    points, items = frame.output(total.value, rank), frame.output(total.value, slot=1)
    is_empty, places = frame.output(counts.size, slot=2), frame.output(count, slot=3)
    source, target = Local(frame.word(0)), Local(frame.word(0))
    with counts.items() as (row, length):
        is_empty.write(row, BOOL, length.equals(0))
        points.copy(target.value * rank, indices, source.value * rank, length * rank)
        items.copy(target.value, values, source.value, length)
        with frame.each(length) as number:
            places[source.value + number] = target.value + number
        with code.when(length.equals(0)):
            with frame.each(rank) as axis:
                points[target.value * rank + axis] = axis.equals(0).choose(row, 0)
            items.copy(target.value, default, 0)
        source.value += length
        target.value += length.at_least(1)
