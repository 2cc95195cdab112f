"""Einsum, as transposes and reshapes around one product of matrices."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from attrs import frozen

from devices.dtypes import FLOATS, HALVES, NUMBERS
from devices.errors import invalid
from devices.kernels import Many, N, T, Tensor, Trait, kernel
from devices.kernels.matmul import multiply_matrices
from devices.kernels.numerics import widened
from devices.shapes import checked_shape

# A label is a letter, or for an axis under "..." its negative index among those axes.
Label: TypeAlias = str | int
Labels: TypeAlias = tuple[Label, ...]
Sizes: TypeAlias = tuple[int, ...]

_TERM = re.compile(r"([a-zA-Z]*)(?:(\.\.\.)([a-zA-Z]*))?")


@frozen
class _Arrangement:
    """How to bring a tensor from one order of labels to another, and then to a shape."""

    given_shape: Sizes
    # NumPy's subscripts, where there are diagonals to take or axes to sum.
    reduction: tuple[list[int], list[int]] | None
    order: Sizes
    shape: Sizes

    def __call__(self, x: Any) -> Any:
        x = x.reshape(self.given_shape)
        if self.reduction:
            x = np.einsum(x, *self.reduction)
        return x.transpose(self.order).reshape(self.shape)


@frozen
class _EinsumPlan:
    """An equation, worked out for inputs of certain shapes."""

    factors: tuple[tuple[int, _Arrangement], ...]  # Each with the index of its input.
    result: _Arrangement
    shape: Sizes
    # NumPy's subscripts for the diagonal to fill, where the output repeats a label.
    diagonal: tuple[list[int], list[int]] | None
    is_dot: bool  # A vector times a vector or a matrix, which needs no arranging.


@kernel("Einsum", Trait.CONTRACTION, shaped_by="", T=NUMBERS, gpu=FLOATS)
def einsum(inputs: Many[N, T], /, *, equation: str) -> Tensor[T]:
    plan = _plan(equation, *[x.shape for x in inputs])
    dtype = inputs[0].dtype
    if plan.is_dot and dtype not in HALVES:
        return inputs[0].dot(inputs[1])
    checked_shape(plan.shape, dtype)
    factors = [arrange(widened(inputs[index])) for index, arrange in plan.factors]
    result = plan.result(multiply_matrices(*factors) if len(factors) == 2 else factors[0])
    if plan.diagonal is None:
        return result.astype(dtype, copy=False)
    output = np.zeros(plan.shape, dtype)
    np.einsum(output, *plan.diagonal)[...] = result
    return output


@lru_cache(maxsize=1024)
def _plan(equation: str, *shapes: Sizes) -> _EinsumPlan:
    terms, output = _parse(equation, [len(shape) for shape in shapes])
    sizes = _label_sizes(equation, terms, shapes)
    is_dot = len(terms) == 2 and _is_dot(terms[0], terms[1], output, sizes)
    # Axes of size one are reshaped away, which also takes care of broadcasting.
    terms = [
        tuple(label for label, size in zip(term, shape, strict=True) if size != 1)
        for term, shape in zip(terms, shapes, strict=True)
    ]
    distinct = _unique(output)
    kept = tuple(label for label in distinct if sizes[label] != 1)
    if len(terms) == 1:
        factors, product = ((0, _arrange(terms[0], _apart(kept), sizes)),), kept
    else:
        factors, product = _plan_product(terms, kept, sizes)
    return _EinsumPlan(
        factors,
        _arrange(product, [(label,) if label in kept else () for label in distinct], sizes),
        tuple(sizes[label] for label in output),
        _subscripts(output, distinct) if output != distinct else None,
        is_dot,
    )


def _is_dot(left: Labels, right: Labels, output: Labels, sizes: Mapping[Label, int]) -> bool:
    if not (left and right and len(left + right) <= 3 and output == left[:-1] + right[1:]):
        return False
    inner = left[-1]
    # With an inner size of one, `dot` may take zero times NaN for zero.
    return inner == right[0] and isinstance(inner, str) and inner not in output and sizes[inner] > 1


def _plan_product(
    terms: Sequence[Labels], output: Labels, sizes: Mapping[Label, int]
) -> tuple[Any, Labels]:
    """The factors of one batched product, and the labels of its result."""
    # Whichever input has the output's last axis goes on the right, to save a transpose.
    left, right = (1, 0) if output and output[-1] not in terms[1] else (0, 1)
    shared = set(terms[left]) & set(terms[right])
    batch = tuple(label for label in output if label in shared)
    inner = _unique(label for label in terms[right] if label in shared and label not in output)
    rows, columns = (
        _unique(label for label in terms[side] if label in output and label not in shared)
        for side in (left, right)
    )
    factors = (
        (left, _arrange(terms[left], [*_apart(batch), rows, inner], sizes)),
        (right, _arrange(terms[right], [*_apart(batch), inner, columns], sizes)),
    )
    return factors, batch + rows + columns


def _arrange(given: Labels, groups: Sequence[Labels], sizes: Mapping[Label, int]) -> _Arrangement:
    """Plan to make one axis of each group of labels. A label in no group is summed."""
    wanted = [label for group in groups for label in group]
    remaining = _unique(label for label in given if label in wanted)
    return _Arrangement(
        tuple(sizes[label] for label in given),
        _subscripts(given, remaining) if given != remaining else None,
        tuple(remaining.index(label) for label in wanted),
        tuple(math.prod(sizes[label] for label in group) for group in groups),
    )


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The label of every axis of the inputs, and of the output."""
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if not arrow or len(texts) != len(ranks) or len(ranks) > 2:
        raise invalid(
            f"The equation {equation!r:.80} must have '->' and a term for each of one or two "
            f"inputs. There are {len(ranks)}."
        )
    terms = []
    for text, rank in zip(texts, ranks, strict=True):
        term = _labels(text, rank - len(text.replace("...", "")))
        if len(term) != rank:
            raise invalid(f"The term {text!r:.80} does not fit an input of rank {rank}.")
        terms.append(term)
    known = {label for term in terms for label in term}
    unnamed = {label for label in known if isinstance(label, int)}
    output = _labels(right, len(unnamed))
    if not unnamed <= set(output) <= known:
        raise invalid(
            f"The output of {equation!r:.80} may use only the labels of the inputs, "
            "and needs '...' if that stands for any of their axes."
        )
    return terms, output


def _labels(text: str, unnamed: int) -> Labels:
    if not (match := _TERM.fullmatch(text)):
        raise invalid(f"The term {text!r:.80} may have only letters and one '...'.")
    before, ellipsis, after = match.groups("")
    return (*before, *(range(-unnamed, 0) if ellipsis else ()), *after)


def _label_sizes(
    equation: str, terms: Sequence[Labels], shapes: Sequence[Sizes]
) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            known = sizes.setdefault(label, size)
            if isinstance(label, int) and 1 in (known, size):
                sizes[label] = known * size
            elif known != size:
                name = "..." if isinstance(label, int) else label
                raise invalid(f"In {equation!r:.80}, {name!r} has both sizes {known} and {size}.")
    return sizes


def _subscripts(given: Labels, wanted: Labels) -> tuple[list[int], list[int]]:
    return [given.index(label) for label in given], [given.index(label) for label in wanted]


def _unique(labels: Iterable[Label]) -> Labels:
    return tuple(dict.fromkeys(labels))


def _apart(labels: Labels) -> list[Labels]:
    return [(label,) for label in labels]
