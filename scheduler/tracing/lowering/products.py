"""Products of vectors, matrices and tensors."""

import math
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devices.dtypes import BOOL, INDICES, INEXACT, INT32, INT64, DType
from scheduler.tracing.lowering.casts import cast, cast_safely, promote
from scheduler.tracing.lowering.dispatch import AnySize, Operand, Result, implements
from scheduler.tracing.lowering.primitives import (
    broadcast,
    broadcast_dims,
    broadcast_size,
    flatten,
    size_of,
    transpose,
)
from scheduler.tracing.tensors import as_tracer, emit, may_be_equal
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import local_copy, make_view

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # In the order of NumPy's numbers.
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_TYPICAL_SIZE = 32  # For weighing a product with an open size.

# An operand of a contraction, and a letter for each of its axes.
Term = tuple[Any, str]


def _working_dtype(dtype: DType) -> DType:
    """A dtype that TensorFlow multiplies. Integers wrap to the same answer in a wider one."""
    if dtype in INEXACT or dtype in INDICES:
        return dtype
    return INT32 if dtype.itemsize <= 4 and dtype != BOOL else INT64


def _matmul(x: Tracer, y: Tracer) -> Any:
    if not x.ndim or not y.ndim:
        raise ValueError("the operands must have at least one dimension; use `*` for a scalar")
    if not may_be_equal(x.shape[-1:], y.shape[-2:][:1]):
        raise ValueError(f"the shapes {x.shape} and {y.shape} can't be multiplied")
    if x.ndim == 1 or y.ndim == 1:
        return _contract_axes(x, y, [x.ndim - 1], [max(y.ndim - 2, 0)])
    batch = broadcast_dims(x.shape[:-2], y.shape[:-2]) or ()
    a, b = (cast(operand, _working_dtype(x.dtype)) for operand in (x, y))
    op = "BatchMatMulV2" if batch else "MatMul"
    return cast(emit(op, a, b, dims=(*batch, x.shape[-2], y.shape[-1])), x.dtype)


def _vecdot(x: Any, y: Any, axis: int = -1) -> Any:
    x, y = np.moveaxis(x, axis, -1), np.moveaxis(y, axis, -1)
    return _matmul(x.conj()[..., None, :], y[..., None])[..., 0, 0]


GENERALIZED_UFUNCS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "vecdot": _vecdot,
    "matvec": lambda matrix, x: _matmul(matrix, x[..., None])[..., 0],
    "vecmat": lambda x, matrix: _matmul(x.conj()[..., None, :], matrix)[..., 0, :],
}


@implements(np.linalg.matmul)
def linalg_matmul(x1: AnySize, x2: AnySize) -> Any:
    return np.matmul(x1, x2)


@implements(np.linalg.vecdot)
def linalg_vecdot(x1: AnySize, x2: AnySize, *, axis: int = -1) -> Any:
    x, y = promote([x1, x2])
    return _vecdot(x, y, axis)


def _contract_axes(x: Tracer, y: Tracer, left: Sequence[int], right: Sequence[int]) -> Any:
    if not may_be_equal([x.shape[k] for k in left], [y.shape[k] for k in right]):
        raise ValueError(f"the shapes {x.shape} and {y.shape} don't match on the summed axes")
    letters = string.ascii_letters
    of_x, fresh = letters[: x.ndim], iter(letters[x.ndim :])
    shared = {theirs: of_x[ours] for ours, theirs in zip(left, right, strict=True)}
    of_y = "".join(shared.get(k) or next(fresh) for k in range(y.ndim))
    output = "".join(label for label in of_x + of_y if label not in shared.values())
    x, y = promote([x, y])
    a, b = (cast(operand, _working_dtype(x.dtype)) for operand in (x, y))
    return cast(_einsum([(a, of_x), (b, of_y)], output), x.dtype)


def _einsum(terms: Sequence[Term], output: str) -> Any:
    pairs = [pair for x, labels in terms for pair in zip(labels, x.shape, strict=True)]
    sizes = {label: size for label, size in pairs if size is not None}
    equation = f"{','.join(labels for _, labels in terms)}->{output}"
    dims = tuple(map(sizes.get, output))
    return emit("Einsum", *(x for x, _ in terms), dims=dims, equation=equation)


@implements(np.dot)
def dot(a: AnySize, b: AnySize) -> Any:
    if not a.ndim or not b.ndim:
        return a * b
    return np.matmul(a, b) if b.ndim <= 2 else _contract_axes(a, b, [a.ndim - 1], [b.ndim - 2])


@implements(np.vdot)
def vdot(a: AnySize, b: AnySize) -> Any:
    return np.matmul(flatten(a).conj(), flatten(b))


@implements(np.inner)
def inner(a: AnySize, b: AnySize) -> Any:
    return _contract_axes(a, b, [a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else a * b


@implements(np.outer, np.linalg.outer)
def outer(a: AnySize, b: AnySize) -> Any:
    return flatten(a)[:, None] * flatten(b)


@implements(np.tensordot, np.linalg.tensordot, returns=Result.NEW_ARRAY)
def tensordot(a: AnySize, b: AnySize, axes: Any = 2) -> Any:
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    return _contract_axes(
        a, b, normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    )


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Operand) -> Any:
    """Multiply in the order that takes the fewest steps, as NumPy does."""
    xs = [as_tracer(array) for array in arrays]
    inner, ends = xs[1:-1], (xs[0], xs[-1])
    if len(xs) < 2 or (
        inner and ({x.ndim for x in inner} != {2} or {x.ndim for x in ends} - {1, 2})
    ):
        raise ValueError("it takes two or more matrices, of which the outer two may be vectors")
    if not inner:
        return dot(*xs)
    rows, columns = (*xs[0].shape[:-1], 1)[0], (*xs[-1].shape[1:], 1)[0]
    sizes = [size or _TYPICAL_SIZE for size in (rows, *(x.shape[0] for x in xs[1:]), columns)]
    best: dict[tuple[int, int], tuple[int, int]] = {}  # For a span, its cost and where to cut it.
    for start, stop in sorted(combinations(range(len(sizes)), 2), key=lambda s: s[1] - s[0]):
        outer = sizes[start] * sizes[stop]
        cuts = range(start + 1, stop)
        costs = ((best[start, k][0] + best[k, stop][0] + outer * sizes[k], k) for k in cuts)
        best[start, stop] = min(costs, default=(0, 0))

    def product(start: int, stop: int) -> Any:
        cut = best[start, stop][1]
        return dot(product(start, cut), product(cut, stop)) if cut else xs[start]

    return product(0, len(xs))


@implements(np.einsum, returns=Result.AS_RETURNED)
def einsum(
    *operands: Operand, dtype: Any = None, casting: Any = "safe", optimize: Any = False
) -> Any:
    equation, arrays = _spelled_out(operands)
    xs = [local_copy(as_tracer(array)) for array in arrays]
    dtype = np.result_type(*(x.dtype for x in xs)) if dtype is None else np.dtype(dtype)
    terms, output = _parse(equation, [cast_safely(x, dtype, casting) for x in xs])
    (x, labels), *others = terms
    if not others and sorted(labels) == sorted(output):
        result = transpose(x, [*map(labels.index, output)])
    else:
        terms = [(cast(x, _working_dtype(dtype)), text) for x, text in _broadcast(_squeezed(terms))]
        while len(terms) > 2:
            terms = _with_one_pair_contracted(terms, output)
        result = cast(_einsum(terms, output), dtype)
    if output and not others and set(labels) == set(output) and isinstance(arrays[0], Tracer):
        return make_view(result, arrays[0], None, None)  # With no sum, NumPy gives a view.
    return local_copy(result)


def _spelled_out(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The equation and the arrays, from either of NumPy's ways to give them."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]

    def term(numbers: Any) -> str:
        return "".join("..." if number is ... else _LETTERS[number] for number in numbers)

    output = f"->{term(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(term, operands[1::2])) + output, operands[: len(operands) // 2 * 2 : 2]


def _parse(equation: str, xs: Sequence[Tracer]) -> tuple[list[Term], str]:
    """Letters for every axis, those under an ellipsis included, and for the output's."""
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if len(texts) != len(xs) or not all(map(_TERM.fullmatch, (*texts, right))):
        raise ValueError(f"{equation!r} must have a term of letters for each of {len(xs)} arrays")
    unnamed = [x.ndim - len(text.replace("...", "")) for x, text in zip(xs, texts, strict=True)]
    spare = "".join(letter for letter in _LETTERS if letter not in equation)[: max(*unnamed, 0)]
    terms = []
    for x, text, count in zip(xs, texts, unnamed, strict=True):
        if count < 0 or (count and "..." not in text):
            raise ValueError(f"the term {text!r} doesn't fit an array of shape {x.shape}")
        terms.append((x, text.replace("...", spare[len(spare) - count :])))
    uses = Counter(filter(str.isalpha, left))
    once = "".join(sorted(label for label in uses if uses[label] == 1))
    output = (right if arrow else f"...{once}").replace("...", spare)
    if len(set(output)) < len(output) or not set(spare) <= set(output) <= {*uses, *spare}:
        raise ValueError(f"the output of {equation!r} must use the inputs' labels, each once")
    for x, labels in terms:
        own = dict(zip(labels, x.shape, strict=True))
        if not may_be_equal([own[label] for label in labels], x.shape):
            raise ValueError(f"a repeated label has two sizes in the shape {x.shape}")
    return terms, output


def _squeezed(terms: Sequence[Term]) -> list[Term]:
    """Drop the axes of size one that NumPy would broadcast."""
    wide: dict[str, set[int | None]] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            wide.setdefault(label, set()).update({size} - {1})
    if any(len(sizes - {None}) > 1 for sizes in wide.values()):
        raise ValueError(f"the shapes {[x.shape for x, _ in terms]} don't fit the equation")
    squeezed = []
    for x, labels in terms:
        ones = tuple(k for k, label in enumerate(labels) if x.shape[k] == 1 and wide[label])
        kept = "".join(label for k, label in enumerate(labels) if k not in ones)
        squeezed.append((np.squeeze(x, ones) if ones else x, kept))
    return squeezed


def _broadcast(terms: list[Term]) -> list[Term]:
    """Broadcast the open sizes, which may turn out to be 1, since Einsum does not."""
    axes = [(label, x, axis) for x, labels in terms for axis, label in enumerate(labels)]
    uses = Counter(label for _, labels in terms for label in set(labels))
    unsized = dict.fromkeys(k for k, x, axis in axes if x.shape[axis] is None and uses[k] > 1)
    wide = {k: broadcast_size([size_of(x, a) for own, x, a in axes if own == k]) for k in unsized}

    def widened(x: Tracer, labels: str) -> Any:
        sizes = [wide[k] if k in wide else size_of(x, axis) for axis, k in enumerate(labels)]
        return x if wide.keys().isdisjoint(labels) else broadcast(x, sizes)

    return [(widened(x, labels), labels) for x, labels in terms]


def _with_one_pair_contracted(terms: Sequence[Term], output: str) -> list[Term]:
    """Contract the two terms whose product is the smallest, since Einsum takes only two."""
    sizes = {k: size for x, labels in terms for k, size in zip(labels, x.shape, strict=True)}

    def still_needed(pair: tuple[int, int]) -> str:
        later = output + "".join(labels for k, (_, labels) in enumerate(terms) if k not in pair)
        return "".join(dict.fromkeys(c for k in pair for c in terms[k][1] if c in later))

    pair = min(
        combinations(range(len(terms)), 2),
        key=lambda pair: math.prod(sizes[label] or 2 for label in still_needed(pair)),
    )
    product = _einsum([terms[k] for k in pair], still_needed(pair))
    return [*(t for k, t in enumerate(terms) if k not in pair), (product, still_needed(pair))]
