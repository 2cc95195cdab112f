"""Whether a call's values fit the constants and the types that a trace was saved with."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from devices.dtypes import STRING
from scheduler.functions.composite_specs import CompositeSpec
from scheduler.functions.values import Spec, Symbolic, kind_of
from scheduler.graph.saved_functions import is_tensor_type

_PYTHON_KINDS = {bool: "b", int: "i", float: "f", complex: "c", str: "O", bytes: "O"}


class Fit(IntEnum):
    """How well a value suits a type. A call takes the first of the traces that it fits best."""

    EXACT = 0
    CONVERTED = 1  # Such as a Python number, or float64 for float32.
    DOUBTFUL = 2  # Such as a float for an integer. Converting it may still fail.
    NONE = 3


def gather(saved: Any, given: Any, tensors: list[Any]) -> bool:
    """Add what `given` has where `saved` has types. Tell whether all the rest is the same."""
    if is_tensor_type(saved):
        tensors.append(given)
        return given is not None
    if isinstance(saved, dict):
        if not isinstance(given, Mapping) or given.keys() != saved.keys():
            return False
        return all(gather(item, given[key], tensors) for key, item in saved.items())
    if isinstance(saved, list | tuple):
        if not isinstance(given, list | tuple) or len(given) != len(saved):
            return False
        return all(gather(item, other, tensors) for item, other in zip(saved, given, strict=True))
    return is_same(saved, given)


def is_same(constant: Any, given: Any) -> bool:
    if constant is None or given is None or constant is given:
        return constant is given
    if isinstance(given, Symbolic):
        # Asking for its value has the caller traced again, with that as a constant.
        kind = _PYTHON_KINDS.get(given.python_class)
        is_comparable = kind is not None and (kind == "O") == isinstance(constant, str)
        return is_comparable and bool(given == constant)
    if isinstance(constant, np.ndarray):
        return bool(np.array_equal(constant, given))
    return not isinstance(given, Spec) and not getattr(given, "ndim", 0) and bool(given == constant)


def fit(spec: Spec, value: Any) -> Fit:
    if isinstance(spec, CompositeSpec):
        if not isinstance(value, spec.kind):
            return Fit.DOUBTFUL
        if len(parts := value.parts) != len(spec.parts):
            return Fit.NONE
        return max(map(fit, spec.parts.values(), parts))
    is_typed = isinstance(value, np.ndarray | np.generic | Spec)
    if isinstance(value, Symbolic):
        is_typed = value.python_class not in _PYTHON_KINDS
    elif not is_typed:
        try:
            value = np.asarray(value)
        except ValueError:  # Its rows differ in length.
            return Fit.NONE
    if not _admits(spec.shape, value):
        return Fit.NONE
    dtype = STRING if value.dtype.kind in "SUT" else value.dtype
    if is_typed and dtype == spec.dtype:
        return Fit.EXACT
    kinds = kind_of(dtype) + kind_of(spec.dtype)
    is_natural = kinds[0] == kinds[1] or (not is_typed and kinds in ("if", "ic", "fc"))
    return Fit.CONVERTED if is_natural else Fit.DOUBTFUL


def _admits(wanted: tuple[int | None, ...] | None, value: Any) -> bool:
    if wanted is None:
        return True
    if isinstance(value, Symbolic):
        return value.has_shape(wanted)
    if value.shape is None or len(value.shape) != len(wanted):
        return False
    return all(want in (None, size) for want, size in zip(wanted, value.shape, strict=True))
