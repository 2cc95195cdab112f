"""The rules of ops that leave some axes alone, and do the same at each position along them.

As in einsum, each axis of an input gets a label, and axes that the op lines up get the same one.
An axis that it acts along gets None. Rows stay apart if they are all on one label.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, repeat
from typing import TypeAlias

import numpy as np

from scheduler.passes.rows.values import (
    EVERY,
    SHARED,
    SIZES,
    Layout,
    Mixed,
    Rows,
    Rule,
    Step,
    Value,
    require,
    rows_of,
)

Labels: TypeAlias = Sequence[Hashable]
# The axes that an op acts along, which may count from the end.
Axes: TypeAlias = Callable[[Step], Iterable[int]]


def lined_up(step: Step, *labels: Labels) -> list[Value]:
    """The outputs of an op whose first inputs have these labels. The rest must be shared."""
    found = set()
    for value, own in zip(step.inputs, chain(labels, repeat(())), strict=False):
        if value.layout is not SHARED:
            rows = rows_of(value)
            require(own and own[rows.axis] is not None, "acts along the rows' axis")
            found.add((own[rows.axis], rows.outer, value.per_row))
    require(len(found) == 1, "pairs each row with other rows")
    label, outer, per_row = found.pop()
    for value, own in zip(step.inputs, labels, strict=False):
        if value.layout is SHARED and label in own:
            require(value.shape[own.index(label)] == 1, "pairs the rows with a fixed number")
    require(step.outputs[0].per_row == per_row)
    return [Value(Rows(value.growing_axis, outer), value.probes) for value in step.outputs]


def _labels(value: Value, acted_on: Iterable[int] = ()) -> Labels:
    """Labels that count from the last axis, as broadcasting does."""
    rank = value.rank
    taken = {axis - rank if axis >= 0 else axis for axis in acted_on}
    return [None if axis in taken else axis for axis in range(-rank, 0)]


def along(axes: Axes, inputs: slice = slice(1)) -> Rule:
    """The rule of an op that acts along some axes of these inputs, which broadcast together."""

    def rule(step: Step) -> list[Value]:
        chosen = range(len(step.inputs))[inputs]
        return lined_up(
            step,
            *(_labels(x, axes(step)) if n in chosen else () for n, x in enumerate(step.inputs)),
        )

    return rule


def last(count: int, inputs: slice = slice(1)) -> Rule:
    return along(lambda _: range(-count, 0), inputs)


def named_by(position: int) -> Axes:
    return lambda step: step.inputs[position].ints


def elementwise(step: Step) -> Layout | list[Value]:
    first, *others = {v for v in step.inputs if v.layout is not SHARED or v.probes[0].shape != ()}
    if not others and first.probes[0].shape is None:
        return rows_of(first)  # This needs no shape, which an op of the user's may leave open.
    return lined_up(step, *map(_labels, step.inputs))


def first_axis(*positions: int) -> Rule:
    """The rule of an op that takes a batch along the first axis of these inputs."""

    def rule(step: Step) -> list[Value]:
        inputs = enumerate(step.inputs)
        return lined_up(
            step, *([0, *[None] * (x.rank - 1)] if n in positions else () for n, x in inputs)
        )

    return rule


def reduction(step: Step) -> Layout | list[Value]:
    x, axes = step.inputs
    if step.node.op == "All" and (x.layout is EVERY or step.outputs[0].shape == ()):
        require(axes.layout is SHARED and x.layout is not SIZES)
        return EVERY
    require(axes.ints or step.node.op != "ReduceJoin")
    return lined_up(step, _labels(x, axes.ints))


def batch_norm(step: Step) -> list[Value]:
    require(not step.attr("is_training"), "takes its statistics from the whole batch")
    y, *statistics = step.outputs
    unread = Mixed(step.node, "gives statistics of the batch")
    outputs = first_axis(0)(Step(step.node, step.inputs, [y]))
    assert isinstance(outputs, list)
    return [*outputs, *(Value(unread, value.probes) for value in statistics)]


def conv_transpose(step: Step) -> Layout | Sequence[Value]:
    sizes, *others = step.inputs
    require(sizes.layout in (SHARED, SIZES))
    return first_axis(1)(Step(step.node, others, step.outputs))


def bias_add(step: Step) -> list[Value]:
    return lined_up(
        step, _labels(step.inputs[0], [1 if step.attr("data_format") == "NCHW" else -1])
    )


def select(step: Step) -> list[Value]:
    """TensorFlow 1's Select lines a vector of conditions up with the first axis."""
    return lined_up(step, *(range(value.rank) for value in step.inputs))


def matmul(step: Step) -> list[Value]:
    a, b = step.inputs
    left = ("i", None)[:: -1 if step.attr("transpose_a") or step.attr("adj_x") else 1]
    right = (None, "j")[:: -1 if step.attr("transpose_b") or step.attr("adj_y") else 1]
    return lined_up(step, [*_labels(a)[:-2], *left], [*_labels(b)[:-2], *right])


def einsum(step: Step) -> list[Value]:
    equation = step.attr("equation")
    text = equation.decode() if isinstance(equation, bytes) else equation
    terms, _, kept = text.replace(" ", "").partition("->")

    def labels(term: str, value: Value) -> Labels:
        before, _, after = term.partition("...")
        spread = range(len(before) + len(after) - value.rank, 0)
        free = {letter for letter in kept if term.count(letter) == 1}
        return [x if x in free or x in spread else None for x in (*before, *spread, *after)]

    return lined_up(step, *map(labels, terms.split(","), step.inputs))


def gather(step: Step) -> list[Value]:
    params, indices, *axis = step.inputs
    batch = step.attr("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    own = [n if n < batch else ("index", n) for n in range(indices.rank)]
    if params.layout is SHARED and not batch:  # It may be a variable.
        return lined_up(step, (), own)
    taken = axis[0].ints[0] % params.rank if axis else batch
    return lined_up(step, [None if n == taken else n for n in range(params.rank)], own)


def gather_nd(step: Step) -> list[Value]:
    params, indices = step.inputs
    own = [*(("index", n) for n in range(indices.rank - 1)), None]
    if params.layout is SHARED:
        return lined_up(step, (), own)
    return lined_up(step, _labels(params, range(indices.shape[-1])), own)


def lookup(step: Step) -> list[Value]:
    _, keys, default = step.inputs
    require(default.rank == 0)
    return lined_up(step, (), _labels(keys))


def search_sorted(step: Step) -> list[Value]:
    return lined_up(step, (0, None), (0, 1))


def pad(step: Step) -> list[Value]:
    widths = step.inputs[1].ints
    padded = [n // 2 for n, width in enumerate(widths) if width]
    return lined_up(step, _labels(step.inputs[0], padded))


def reverse_sequence(step: Step) -> list[Value]:
    x = _labels(step.inputs[0], [step.attr("seq_dim")])
    return lined_up(step, x, [x[step.attr("batch_dim")]])


def squeeze(step: Step) -> list[Value]:
    (x,) = step.inputs
    require(step.attr("squeeze_dims") or x.per_row > 1, "would drop the axis of a single row")
    return lined_up(step, _labels(x))


def slice_box(step: Step) -> list[Value]:
    x, begin, size = step.inputs
    axis = rows_of(x).axis
    require(size.layout in (SHARED, SIZES))
    lengths = [array.flat[axis] for array in size.arrays]
    is_whole = lengths in ([-1, -1], [shape[axis] for shape in x.shapes])
    require(is_whole and not begin.ints[axis], "takes only some of the rows")
    return lined_up(Step(step.node, [x], step.outputs), _labels(x))


def _sliced_axes(step: Step, also_to_the_end: int = 0) -> list[int]:
    """The axes of which a strided slice may not take everything, in order."""
    x, begin, _, strides = step.inputs[:4]
    steps, axis, axes = strides.ints, 0, []
    starts = begin.probes[0].value
    unindexed = step.attr("ellipsis_mask") | step.attr("new_axis_mask")
    indexed = sum(not unindexed >> position & 1 for position in range(len(steps)))
    for position, stride in enumerate(steps):
        is_ellipsis, is_new, is_single, has_no_start, has_no_end = (
            step.attr(f"{name}_mask") >> position & 1
            for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        has_no_end |= also_to_the_end >> position & 1
        if is_ellipsis:
            axis += x.rank - indexed
        elif not is_new:
            is_from_start = has_no_start or (starts is not None and not starts[position])
            if is_single or stride != 1 or not (is_from_start and has_no_end):
                axes.append(axis)
            axis += 1
    return axes


def strided_slice(step: Step) -> list[Value]:
    x, begin, end, _ = step.inputs
    require(begin.layout is SHARED and end.layout in (SHARED, SIZES))
    if end.layout is SHARED:
        return lined_up(step, _labels(x, _sliced_axes(step)))
    # In `x[:n, ...]`, the one end that varies must be the whole length of the rows' axis.
    axis, (first, second) = rows_of(x).axis, end.arrays
    require(not (step.attr("ellipsis_mask") or step.attr("new_axis_mask")))
    require(np.flatnonzero(first != second).tolist() == [axis] and first[axis] == x.shape[axis])
    labels = _labels(x, _sliced_axes(step, also_to_the_end=1 << axis))
    return lined_up(Step(step.node, [x], step.outputs), labels)


def strided_update(step: Step) -> list[Value]:
    x, *_, update = step.inputs
    require(not (step.attr("new_axis_mask") or update.rank > x.rank))
    labels = _labels(x, _sliced_axes(step))
    if singles := step.attr("shrink_axis_mask"):
        require(not step.attr("ellipsis_mask"))
    window = [label for axis, label in enumerate(labels) if not singles >> axis & 1]
    require(update.rank <= len(window))
    return lined_up(step, labels, (), (), (), window[len(window) - update.rank :])
