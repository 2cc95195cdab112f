"""Give an op each scalar as the code gave it: as a Python value, a NumPy scalar or a 0-d array.

A graph has only arrays, and to a database driver an id in an array is not that id. Which kind an
op returned is known only to the run, so it travels beside the value as one more tensor.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from scheduler.functions.values import Spec
from scheduler.tracing.tracer import Form, Tracer

KIND = np.dtype(np.int32)


class Kind(IntEnum):
    ARRAY = 0
    NUMPY = 1  # Or `bytes`, which is what an array of strings holds.
    PYTHON = 2


def kind_of(value: Any) -> Kind:
    if type(value) is Tracer:
        return {Form.ARRAY: Kind.ARRAY, Form.SCALAR: Kind.NUMPY, Form.WEAK: Kind.PYTHON}[value.form]
    if isinstance(value, np.number | np.bool_ | bytes):
        return Kind.NUMPY
    return Kind.PYTHON if isinstance(value, int | float | complex | str) else Kind.ARRAY


def as_kind(array: Any, kind: int) -> Any:
    if kind == Kind.ARRAY or array.ndim:
        return array
    if kind == Kind.NUMPY:
        return array[()]
    item = array.item()
    return item.decode() if isinstance(item, bytes) else item


class Kinds(NamedTuple):
    """One node's."""

    given: Sequence[Kind | None]  # For each argument. With None, the next extra input tells.
    reported: Sequence[int]  # The results that are scalars, each of which has an extra output.

    @staticmethod
    def of(leaves: Sequence[Any], results: Sequence[Spec]) -> "Kinds":
        is_told = [type(leaf) is Tracer and leaf.kind is not None for leaf in leaves]
        given = [None if told else kind_of(x) for x, told in zip(leaves, is_told, strict=True)]
        return Kinds(given, [n for n, spec in enumerate(results) if spec.shape == ()])

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        told = iter(inputs[len(self.given) :])
        return [
            as_kind(array, int(next(told)) if kind is None else kind)
            for array, kind in zip(inputs, self.given, strict=False)
        ]

    def report(self, results: Sequence[Any]) -> list[Any]:
        return [np.array(kind_of(results[n]), KIND) for n in self.reported]
