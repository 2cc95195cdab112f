"""Put any value of the traced code on one edge: as an array if it can be one, or as an object."""

import io
import pickle
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from attrs import frozen

from devices.dtypes import OBJECT, Box
from devices.errors import Error
from scheduler.functions.composites import Ragged, Sparse
from scheduler.ops.user import UserCode
from scheduler.tracing import objects
from scheduler.tracing.forms import ScalarForms, forms_at_run
from scheduler.tracing.object_tracer import is_object, unwrapped
from scheduler.tracing.scope import current_scope, refusal
from scheduler.tracing.tensors import as_tensor, as_tracer, tracers_of
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import output_of

_TENSORS = (np.ndarray, np.generic, int, float, complex, str, bytes)


def is_tensor(leaf: Any) -> bool:
    """Whether an array can stand for a leaf, as it can't for a date or an integer of 70 bits."""
    if not issubclass(type(leaf), _TENSORS):
        return type(leaf) is Tracer and not is_object(leaf)
    try:
        as_tensor(leaf, "")
    except (Error, UnicodeError):
        return False
    return True


def as_edge(leaf: Any) -> Tracer:
    """A tracer for a leaf of a tree, whose dtype is OBJECT unless the leaf is a tensor."""
    tracer: Tracer = as_tracer(leaf) if is_tensor(leaf) else as_object(leaf)
    return tracer


def as_object(value: Any) -> Tracer:
    """A tracer for a value as one object. What the traced code made is made anew by each run."""
    if is_object(value):
        tracer: Tracer = unwrapped(value)
        return tracer
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as why:
        raise refusal(
            f"Each call needs its own {type(value).__name__}, and this one can't be copied: {why}. "
            "Make it in a @scheduler.op."
        ) from None
    inputs = pickler.tracers
    template = _Template(file.getvalue(), pickler.kept, ScalarForms.of(inputs, ()))
    code = UserCode("object", False, template.fill, _boxed)
    operands = [*map(output_of, (*inputs, *forms_at_run(inputs)))]
    return tracers_of(current_scope().add_python(code, operands, (OBJECT,)), [()])[0]


class _Pickler(pickle.Pickler):
    """Pickles what the traced code made, with holes for tracers and the user's own objects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._ops = current_scope().trace.ops
        self.tracers: list[Tracer] = []
        self.kept: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        """Number the tracers from 0 upwards, and the objects that are kept from -1 downwards."""
        if type(tracer := unwrapped(value)) is Tracer:
            self.tracers.append(tracer)
            return len(self.tracers) - 1
        if (
            self._ops.is_users(value)
            or isinstance(value, type | Enum)
            # A model's sparse or ragged result has tracers for its parts.
            or (objects.is_stateless(value) and not isinstance(value, Sparse | Ragged))
        ):
            self.kept.insert(0, self._ops.with_originals(value, []))
            return -len(self.kept)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]


@frozen(eq=False)
class _Template:
    """An object that the traced code made, with holes for the values that only the run has."""

    pickled: bytes
    kept: Sequence[Any]
    forms: ScalarForms

    def fill(self, inputs: Sequence[Any]) -> Any:
        own = [x if type(x) is Box else x.copy() for x in inputs]
        return _Unpickler(self.pickled, [*self.forms.arguments(own), *self.kept]).load()


def _boxed(inputs: Sequence[Any], made: Any) -> list[Box]:
    box = Box(made)
    box.snapshots = snapshots_in(inputs)
    return [box]


def snapshots_in(inputs: Sequence[Any]) -> dict[Any, Any]:
    """The snapshots that go with these values, and so with any object that is made from them."""
    snapshots: dict[Any, Any] = {}
    for value in inputs:
        if type(value) is Box and value.snapshots:
            snapshots |= value.snapshots
    return snapshots
