"""The rules of arithmetic on the batch's size, as in `reshape(x, [shape(x)[0] * 8, -1])`."""

import numpy as np

from devices.dtypes import INDICES
from devices.kernels import Trait
from scheduler.passes.rows.values import PROBES, SHARED, SIZES, Step, Value, require

_USES_THE_SIZE = "computes with the number of rows"

# These only move the elements of some inputs about. The other inputs say how.
_MOVES = {
    **dict.fromkeys(
        "Cast ExpandDims GatherV2 Reshape ReverseV2 Slice SplitV Squeeze StridedSlice".split(),
        slice(1),
    ),
    **dict.fromkeys("BroadcastArgs Pack Unpack".split(), slice(None)),
    "ConcatV2": slice(-1),
    "Split": slice(1, None),
}
# These give polynomials of one term, or of the first degree, which two probes tell apart.
_ARITHMETIC = {
    **dict.fromkeys("Add AddV2 FloorDiv Mul Sub".split(), slice(None)),
    "Prod": slice(1),
}
_COMPARISONS = frozenset("Equal Greater GreaterEqual Less LessEqual NotEqual".split())
_CHOICES = frozenset({"Maximum", "Minimum"})


def is_arithmetic(step: Step) -> bool:
    """Whether the node computes sizes, as opposed to using them for a tensor's shape."""
    name = step.node.schema.name
    is_known = any(name in ops for ops in (_MOVES, _ARITHMETIC, _COMPARISONS, _CHOICES))
    has_only_sizes = all(value.layout in (SHARED, SIZES) for value in step.inputs)
    return step.node.has(Trait.MEASURES) or (is_known and has_only_sizes)


def arithmetic(step: Step) -> list[Value]:
    name = step.node.schema.name
    if name in _COMPARISONS | _CHOICES:
        _require_one_order(*step.inputs)
    elif not step.node.has(Trait.MEASURES):
        operands = range(len(step.inputs))[(_MOVES | _ARITHMETIC)[name]]
        steering = (value for n, value in enumerate(step.inputs) if n not in operands)
        require(all(value.layout is SHARED for value in steering), _USES_THE_SIZE)
        require(INDICES.issuperset(step.node.dtypes), _USES_THE_SIZE)
    if name == "FloorDiv":
        pairs = zip(*(value.arrays for value in step.inputs), strict=True)
        require(all(np.all(b) and not np.any(a % b) for a, b in pairs), _USES_THE_SIZE)
    return [*map(_classified, step.outputs)]


def _classified(value: Value) -> Value:
    require(all(known.value is not None for known in value.probes), _USES_THE_SIZE)
    first, second = value.arrays
    if np.array_equal(first, second):
        return Value(SHARED, value.probes)
    require(first.shape == second.shape, _USES_THE_SIZE)
    require(np.all((first == second) | (first * PROBES[1] == second * PROBES[0])), _USES_THE_SIZE)
    return Value(SIZES, value.probes)


def _require_one_order(left: Value, right: Value) -> None:
    """Require that two sizes compare in the same way for any number of rows, from one up."""
    first, second = (a.astype(np.int64) - b for a, b in zip(left.arrays, right.arrays, strict=True))
    slope = (second - first) // (PROBES[1] - PROBES[0])
    for_one_row = first - slope * (PROBES[0] - 1)
    require(np.all((slope == 0) | (slope * for_one_row > 0)), _USES_THE_SIZE)
