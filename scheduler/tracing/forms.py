"""The form in which Python code gets a scalar: as a Python value, a NumPy scalar or a 0-d array.

An op gets each scalar as the code gave it. A graph has only arrays, and to a database driver an id
in an array is not that id. Only the run knows the form in which an op returned a scalar, so that
travels beside the value as one more tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import OBJECT, Box
from scheduler.functions.values import Spec
from scheduler.tracing.object_tracer import is_object
from scheduler.tracing.tracer import Tracer, ValueForm

FORM_DTYPE = np.dtype(np.int32)  # That of a tensor which holds a ValueForm.


def form_of(value: Any) -> ValueForm:
    if type(value) is Tracer:
        return value.form
    if isinstance(value, np.number | np.bool_ | bytes):  # An array of strings holds `bytes`.
        return ValueForm.SCALAR
    return ValueForm.WEAK if isinstance(value, int | float | complex | str) else ValueForm.ARRAY


def in_form(array: Any, form: int) -> Any:
    if type(array) is Box:
        return array.value
    if form == ValueForm.SCALAR and not array.ndim:
        return array[()]
    if form != ValueForm.WEAK or array.ndim:
        return array
    item = array.item()
    return item.decode() if isinstance(item, bytes) else item


def forms_at_run(tracers: Sequence[Tracer]) -> list[Tracer]:
    """The extra inputs of an op that takes these tracers."""
    return [tracer.form_at_run for tracer in tracers if tracer.form_at_run is not None]


class ScalarForms(NamedTuple):
    """The forms of one op node's arguments and results."""

    given: Sequence[ValueForm | None]  # For each argument. None means: see the next extra input.
    reported: Sequence[int]  # The results that are scalars, each of which has an extra output.
    are_objects: bool  # Whether all the arguments are, which is quicker.

    @staticmethod
    def of(leaves: Sequence[Any], results: Sequence[Spec]) -> "ScalarForms":
        is_told = [type(leaf) is Tracer and leaf.form_at_run is not None for leaf in leaves]
        given = [None if told else form_of(x) for x, told in zip(leaves, is_told, strict=True)]
        scalars = [n for n, spec in enumerate(results) if spec.shape == () and spec.dtype != OBJECT]
        return ScalarForms(given, scalars, all(map(is_object, leaves)))

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        if self.are_objects:
            return [given.value for given in inputs]
        told = iter(inputs[len(self.given) :])
        return [
            in_form(array, int(next(told)) if form is None else form)
            for array, form in zip(inputs, self.given, strict=False)
        ]

    def report(self, results: Sequence[Any]) -> list[Any]:
        return [np.array(form_of(results[n]), FORM_DTYPE) for n in self.reported]
