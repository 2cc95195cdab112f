"""Arithmetic on shapes, which is done while planning, or else once for each set of shapes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import INDICES, DType
from devices.kernels.operands import per_axis
from scheduler.compiler.native.builder import StepBuilder, known
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.symbols import (
    Size,
    all_equal,
    ask,
    deferred,
    deferred_items,
    equal,
    is_static,
)
from scheduler.compiler.native.views import Ints, View, broadcast_shapes
from scheduler.graph.nodes import Node
from scheduler.passes.fold import attempt

MAX_ITEMS = 64

# These keep their results as polynomials, which can be seen to be equal.
ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Cast": lambda size: size,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": partial(deferred, max),
    "Minimum": partial(deferred, min),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_TOTALS: dict[str, Callable[..., Size]] = {"Prod": math.prod, "Sum": sum}
# The inputs whose elements each of these ops moves. The others steer it.
_MOVED = {"ConcatV2": slice(-1), "GatherV2": slice(1), "Pack": slice(None), "Reshape": slice(1)}
_ALSO_DEFERRED = frozenset("All Any Max Min Select SelectV2".split())


def fold(node: Node, inputs: Sequence[Any]) -> list[View] | None:
    """The outputs of a pure node whose inputs are short and known, if they can be worked out."""
    if not (inputs and node.schema.is_pure and all(map(_is_short, inputs))):
        return None
    values = [view.known for view in inputs]
    if any(value is None for value in values) or any(d not in ELEMENTS for d in node.dtypes):
        return None
    name, dtypes = node.schema.name, [view.dtype for view in inputs]
    if all(map(_is_constant, values)):
        results = attempt(node.schema, node.attrs, values, 8 * MAX_ITEMS)
        return None if results is None else [*map(View.of, results)]
    if name in _MOVED:
        items = _moved(node, values)
    elif name in ARITHMETIC | _TOTALS and {*dtypes, *node.dtypes} <= INDICES:
        items = _computed(node, values)
    elif node.schema.elementwise or name in _ALSO_DEFERRED:
        items = _deferred(node, values, dtypes)
    else:
        return None
    return None if items is None else [View.of_sizes(items, node.dtypes[0])]


def _is_short(value: Any) -> bool:
    return isinstance(value, View) and is_static(*value.shape) and value.size <= MAX_ITEMS


def _is_constant(value: NDArray[Any]) -> bool:
    return not value.dtype.hasobject


def _moved(node: Node, values: list[NDArray[Any]]) -> Any:
    """Run the kernel on the elements' numbers, to see where each goes."""
    items: list[Size] = []
    numbered = values.copy()
    for position in range(len(values))[_MOVED[node.schema.name]]:
        value = values[position]
        numbered[position] = np.arange(len(items), len(items) + value.size).reshape(value.shape)
        items += value.ravel().tolist()
    if not all(map(_is_constant, numbered)):
        return None
    results = attempt(node.schema, node.attrs, numbered, 8 * MAX_ITEMS)
    return results and np.array(items, object)[results[0]]


def _computed(node: Node, values: Sequence[NDArray[Any]]) -> Any:
    if total := _TOTALS.get(node.schema.name):
        sizes, axes = values
        if sizes.ndim != 1 or axes.ravel().tolist() not in ([0], [-1]):
            return None
        items = np.array(total(sizes.tolist()), object, ndmin=node.attrs["keep_dims"])
    else:
        operands = np.broadcast(*(value.astype(object) for value in values))
        items = np.array([ARITHMETIC[node.schema.name](*own) for own in operands], object)
        items = items.reshape(operands.shape)
    return items if _fit(items.ravel().tolist(), node.dtypes[0]) else None


def _fit(sizes: Sequence[Size], dtype: DType) -> bool:
    """Integers wrap around in a graph, and symbols don't."""
    limit = int(np.iinfo(dtype).max)
    return all(ask(_is_within, size, limit) for size in sizes)


def _is_within(size: int, limit: int) -> bool:
    return -limit - 1 <= size <= limit


def _deferred(node: Node, values: Sequence[NDArray[Any]], dtypes: Sequence[DType]) -> Any:
    """Have the op's own kernel run for each set of shapes."""
    if node.schema.shaped_by and not _is_constant(values[-1]):  # A reduction's axes.
        return None
    shapes = [value.shape for value in values]
    items = [item for value in values for item in value.ravel().tolist()]
    result = deferred(partial(_evaluate, node, shapes, dtypes), *items)
    if ask(operator.is_, result, None) or result.example.size > MAX_ITEMS:
        return None
    listed = deferred(_as_list, result)
    items = deferred_items(result.example.size, tuple, listed)
    return np.array(items, object).reshape(result.example.shape)


def _evaluate(node: Node, shapes: Sequence[Ints], dtypes: Sequence[DType], *items: Any) -> Any:
    rest = iter(items)
    inputs = [
        np.fromiter(rest, dtype, math.prod(shape)).reshape(shape)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    results = attempt(node.schema, node.attrs, inputs, 8 * MAX_ITEMS)
    return results and results[0]


def _as_list(array: NDArray[Any]) -> Any:
    return array.ravel().tolist()


@rule("Shape ShapeN Size Rank", computes=False)
def measure(builder: StepBuilder, node: Node, *inputs: View) -> list[View]:
    part = {"Size": "size", "Rank": "rank"}.get(node.schema.name, "shape")
    measures = [np.array(getattr(view, part), object) for view in inputs]
    require(all(_fit(sizes.ravel().tolist(), node.dtypes[0]) for sizes in measures))
    return [View.of_sizes(sizes, node.dtypes[0]) for sizes in measures]


@rule("BroadcastArgs BroadcastGradientArgs", computes=False)
def broadcast_args(builder: StepBuilder, node: Node, *inputs: View) -> list[View]:
    shapes = [per_axis(known(view, "shape"), "shape") for view in inputs]
    require(all(size >= 0 for shape in shapes for size in shape), "It has a negative size.")
    result, dtype = broadcast_shapes(*shapes), node.dtypes[0]
    if node.schema.name == "BroadcastArgs":
        return [View.of_sizes(result, dtype)]
    if all_equal(*shapes):
        return [View.of_sizes([], dtype)] * 2
    full = [(1,) * (len(result) - len(shape)) + shape for shape in shapes]
    return [View.of_sizes([n for n, size in enumerate(s) if equal(size, 1)], dtype) for s in full]
