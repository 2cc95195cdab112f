"""The rules of ops that make rows, rearrange them, or hold them in lists."""

import math
from collections.abc import Sequence

from devices.kernels.elements import full_sizes
from devices.shapes import Shape
from scheduler.ops.user import UserCode
from scheduler.passes.rows.values import (
    BLANK,
    EVERY,
    PROBES,
    SHARED,
    SIZES,
    Layout,
    Rows,
    Step,
    Unshown,
    Value,
    require,
    rows_of,
)
from scheduler.passes.shapes.abstract_values import AbstractValue


def _regrouped(output: Value, before: int) -> Rows:
    """The layout of an output whose elements, in order, go through the rows `before` times."""
    axis = output.growing_axis
    outer, rest = divmod(before, math.prod(output.shape[:axis]))
    require(outer and not rest and not output.per_row % outer, "cuts across the rows")
    return Rows(axis, outer)


def reshape(step: Step) -> Rows:
    x = step.inputs[0]
    step.require_shared(slice(1, None), SIZES)
    rows = rows_of(x)
    return _regrouped(step.outputs[0], math.prod(x.shape[: rows.axis]) * rows.outer)


def fill(step: Step) -> Rows:
    step.require_shared(slice(1, None))
    require(step.inputs[0].layout is SIZES)
    return Rows(step.outputs[0].growing_axis)


def broadcast_to(step: Step) -> Rows:
    (x, _), (output,) = step.inputs, step.outputs
    step.require_shared(slice(1, None), SIZES)
    if x.layout is SHARED:  # Only an axis of one element broadcasts to both probes.
        return Rows(output.growing_axis)
    require(output.growing_axis == rows_of(x).axis + output.rank - x.rank)
    return Rows(output.growing_axis, rows_of(x).outer)


def tile(step: Step) -> Rows:
    (x, multiples), (output,) = step.inputs, step.outputs
    axis = output.growing_axis
    if x.layout is SHARED:  # Each row gets whole copies.
        require(multiples.layout is SIZES)
        return Rows(axis)
    return Rows(axis, rows_of(x).outer * multiples.ints[axis])


def space_to_batch(step: Step) -> Rows:
    """Each position in a block gets a copy of the first axis."""
    x, (output,) = step.inputs[0], step.outputs
    step.require_shared(slice(1, None))
    outer, rest = divmod(rows_of(x).outer * output.per_row, x.per_row)
    require(rows_of(x).axis == 0 and not rest)
    return Rows(0, outer)


def ensure_shape(step: Step) -> Layout:
    rows, dims = rows_of(step.inputs[0]), step.attr("shape").dims
    require(dims is None or dims[rows.axis : rows.axis + 1] == (None,), "fixes the number of rows")
    return rows


def check(step: Step) -> Layout:
    """If an Assert fails for the batch, its members run again. It must not pass where one fails."""
    require(step.inputs[0].layout in (SHARED, EVERY), "checks the rows together")
    return SHARED


def parse_examples(step: Step) -> Layout:
    step.require_shared(slice(1, None))
    require(rows_of(step.inputs[0]).axis == 0)
    require(all(value.growing_axis == 0 for value in step.outputs))
    return step.inputs[0].layout


def users_op(step: Step) -> list[Value]:
    """Take the user's word that the op's results have a row for each row of its arguments."""
    code: UserCode = step.attr("code")
    if (declare := code.rowwise_shapes) is None:
        raise Unshown("is not declared with rowwise=True")
    batched = [value for value in step.inputs if value.layout is not SHARED]
    require(batched, "is given no rows")
    layouts = set(map(rows_of, batched))
    require(len(layouts) == 1 and rows_of(batched[0]).axis == 0, "is given rows on another axis")
    shaped = [value for value in batched if value.probes[0].shape is not None]
    require(len({value.per_row for value in shaped}) <= 1)

    def results(probe: int) -> Sequence[AbstractValue]:
        try:
            declared = declare(step.dtypes, [value.probes[probe].shape for value in step.inputs])
        except Exception:  # `returns` is the user's own code.
            raise Unshown("has a `returns` that fails for some numbers of rows") from None
        require(all(shape.dims != () for shape in declared), "returns a scalar")
        count = shaped[0].shapes[probe][0] if shaped else None
        return [AbstractValue(_with_rows(shape, count)) for shape in declared]

    layout = layouts.pop()
    return [Value(layout, probes) for probes in zip(*map(results, range(len(PROBES))), strict=True)]


def _with_rows(shape: Shape, count: int | None) -> tuple[int, ...] | None:
    if shape.dims is None or count is None:
        return None
    require(shape.dims[0] in (None, count), "returns a fixed number of rows")
    return full_sizes(Shape((count, *shape.dims[1:])))


def new_list(step: Step) -> Layout:
    step.require_shared(slice(1), SIZES)
    step.require_shared(slice(1, None))
    return BLANK


def list_from_tensor(step: Step) -> Rows:
    step.require_shared(slice(1, None), SIZES)
    rows = rows_of(step.inputs[0])
    require(rows.axis, "makes a list of the rows")
    return Rows(rows.axis - 1, rows.outer)


def list_with_item(step: Step) -> Layout:
    items, *_, item = step.inputs
    step.require_shared(slice(1, -1))
    require(items.layout in (BLANK, item.layout))
    return SHARED if item.layout is SHARED else rows_of(item)


def list_items(step: Step) -> Layout:
    """Read one item, or stack several. Those that were never set are zeros."""
    items, (output,) = step.inputs[0], step.outputs
    step.require_shared(slice(1, -1))
    step.require_shared(slice(-1, None), SIZES)
    if isinstance(items.layout, Rows):
        return Rows(output.growing_axis, items.layout.outer)
    if len(set(output.shapes)) == 1:
        return SHARED
    require(items.layout is BLANK)
    return Rows(output.growing_axis)
