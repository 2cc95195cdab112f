"""Ops that read or replace a part of a tensor, at a place that comes from data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from devices.dtypes import INT64
from devices.kernels.operands import per_axis
from scheduler.compiler.native.builder import StepBuilder, known
from scheduler.compiler.native.codegen.operations import OPERATIONS
from scheduler.compiler.native.rules.indexing import gathered
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.steps import Scatter
from scheduler.compiler.native.symbols import Size, all_equal, settled
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node

_SCATTERS = {"ScatterNd": "Add", "TensorScatterAdd": "Add", "TensorScatterSub": "Sub"}


class Patch(NamedTuple):
    target: View
    starts: Sequence[View]  # One for each axis.
    update: View


def apply_patch(builder: StepBuilder, patch: Patch) -> None:
    target, starts, update = patch
    builder.assign(_window(builder, target, starts, update.shape), update)


def _window(builder: StepBuilder, x: View, starts: Sequence[View], sizes: Sequence[Size]) -> View:
    """The window of `x` at these starts. As in XLA, one that would stick out is moved back in."""
    window = x.restrided(sizes, x.strides)
    for start, size, limit, stride in zip(starts, sizes, x.shape, x.strides, strict=True):
        if (room := limit - size) != 0 and not window.is_empty:
            start = builder.apply("Maximum", builder.cast(start, INT64), 0)
            window = builder.shifted(window, builder.apply("Minimum", start, room), stride)
    return window


def _starts(x: View, indices: View, sizes: Sequence[Size]) -> list[View]:
    require(all_equal(indices.shape, [x.rank]) and len(sizes) == x.rank)
    require(all(0 <= size <= limit for size, limit in zip(sizes, x.shape, strict=True)))
    return [indices.row(axis) for axis in range(x.rank)]


@rule("XlaDynamicSlice", computes=False)
def dynamic_slice(builder: StepBuilder, node: Node, x: View, indices: View, sizes: View) -> View:
    shape = builder.checked_shape(per_axis(known(sizes, "size_indices"), "size_indices"), x.dtype)
    return _window(builder, x, _starts(x, indices, shape), shape)


@rule("XlaDynamicUpdateSlice", computes=False)
def dynamic_update_slice(
    builder: StepBuilder, node: Node, x: View, update: View, indices: View
) -> View:
    """The copy is dropped if nothing reads it but a loop, which can apply the patch in place."""
    starts, result = _starts(x, indices, update.shape), builder.copy(x)
    apply_patch(builder, Patch(result, starts, update))
    base, earlier = builder.patched.get(x, (x, ()))
    builder.patched[result] = base, (*earlier, Patch(base, starts, update))
    return result


@rule("GatherNd", computes=False)
def gather_nd(builder: StepBuilder, node: Node, params: View, indices: View) -> View:
    rows, places = _rows_and_places(builder, node, params, indices)
    shape = (*indices.shape[:-1], *params.shape[settled(indices.shape[-1]) :])
    return builder.reshape(gathered(builder, rows.with_axis(0), places), shape)


@rule("ScatterNd")
def scatter_nd(builder: StepBuilder, node: Node, indices: View, updates: View, shape: View) -> View:
    zeros = builder.filled(per_axis(known(shape, "shape"), "shape"), 0, updates.dtype)
    return tensor_scatter(builder, node, zeros, indices, updates)


@rule("TensorScatterAdd TensorScatterSub TensorScatterUpdate")
def tensor_scatter(builder: StepBuilder, node: Node, x: View, indices: View, updates: View) -> View:
    op = _SCATTERS.get(node.schema.name)
    require(not op or x.dtype in OPERATIONS[op].dtypes, "It has no native code for its dtype.")
    require(indices.rank > 1, "Its indices are a vector.")
    result = builder.copy(x)
    rows, places = _rows_and_places(builder, node, result, indices)
    require(all_equal(updates.shape, (*indices.shape[:-1], *x.shape[settled(indices.shape[-1]) :])))
    updates = builder.reshape(updates, (places.size, rows.shape[1]))
    builder.steps.append(Scatter(updates, places, rows, op))
    return result


def _rows_and_places(builder: StepBuilder, node: Node, x: View, indices: View) -> tuple[View, View]:
    """View `x` as a matrix, and find the checked row that each list of coordinates names."""
    require(indices.rank)
    depth = settled(indices.shape[-1])
    require(0 < depth <= x.rank and not (x.is_empty or indices.is_empty), "It has an empty tensor.")
    require(node.attrs.get("bad_indices_policy") != "IGNORE", "It passes over bad indices.")
    coordinates = builder.reshape(indices, (math.prod(indices.shape[:-1]), depth)).move_axis(1, 0)
    places = builder.filled((), 0, INT64)
    for axis, size in enumerate(x.shape[:depth]):
        own = builder.cast(coordinates.row(axis), INT64)
        builder.check(own, size)
        places = builder.apply("Add", builder.apply("Mul", places, size), own)
    return builder.reshape(x, (math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))), places
