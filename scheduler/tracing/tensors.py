"""Make tracers: from an op, from a constant, or from whatever the user's code passes."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, NUMBERS, STRING, DType
from devices.errors import Error, invalid
from scheduler.functions.values import Spec, as_dtype
from scheduler.graph.attributes import fingerprint
from scheduler.graph.nodes import Node
from scheduler.tracing import trees
from scheduler.tracing.constant_arrays import is_frozen
from scheduler.tracing.scope import current_scope, located
from scheduler.tracing.tracer import Dims, Tracer, ValueForm
from scheduler.tracing.views import output_of

NUMERIC = NUMBERS | {BOOL}
WEAK_DTYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}

# Python's integers are kept below this. It leaves room for 2**44 small steps that are unchecked.
MAX_INTEGER = 2**63 - 2**52
MAX_UNCHECKED_STEP = 2**8

_SMALL_BYTES = 256
_SHARED_BYTES = 1 << 16

_copies: WeakValueDictionary[Hashable, NDArray[Any]] = WeakValueDictionary()


def emit(op: str, /, *inputs: Tracer, dims: Dims, **attrs: Any) -> Any:
    """Add a node, and give its output, or a list if it has several of one shape."""
    node = current_scope().add(op, [output_of(tracer) for tracer in inputs], **attrs)
    outputs = tracers_of(node, [dims] * len(node.dtypes))
    return outputs[0] if len(outputs) == 1 else outputs


def tracers_of(node: Node, dims: Iterable[Dims]) -> list[Tracer]:
    scope = current_scope()
    parts = zip(node.outputs, node.dtypes, dims, strict=True)
    return [Tracer(scope, output, dtype, sizes) for output, dtype, sizes in parts]


def parameter(name: str, dtype: DType, dims: Dims, form: ValueForm | None = None) -> Tracer:
    scope = current_scope()
    return Tracer(scope, scope.parameter(name, dtype), dtype, dims, form)


def constant(array: NDArray[Any], form: ValueForm | None = None) -> Any:
    """A tracer of the value that `array` has now."""
    scope = current_scope()
    key: Hashable = object()
    if array.nbytes <= _SMALL_BYTES:
        key = fingerprint(array)
    elif is_frozen(array):  # The node keeps its memory alive.
        key = (array.ctypes.data, array.dtype, array.shape, array.strides)
    if key not in scope.shared:
        value = np.asarray(array) if is_frozen(array) else _frozen(array)
        value.flags.writeable = False
        scope.shared[key] = scope.add("Const", [], value=value, dtype=value.dtype).outputs[0]
    return Tracer(scope, scope.shared[key], array.dtype, array.shape, form)


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Copy an array. Traces that each compute one large array, such as `w * scale`, share it."""
    copy = np.array(array)
    if copy.nbytes < _SHARED_BYTES or copy.dtype.hasobject:
        return copy
    digest = hashlib.sha256(copy.ravel("K").view(np.uint8).data).digest()
    return _copies.setdefault((copy.dtype, copy.shape, copy.strides, digest), copy)


def as_tracer(value: Any) -> Any:
    """What NumPy would make an array of, as a tracer."""
    if isinstance(value, Tracer):
        return value
    if isinstance(value, list | tuple) and has_tracer(value):
        return np.stack([as_tracer(item) for item in value])
    try:
        array = as_tensor(value, "An operand")
    except Error as error:
        raise located(error) from None
    tracer = constant(array, ValueForm.WEAK if type(value) in (str, *WEAK_DTYPES) else None)
    tracer.read_only = "it is a NumPy array's memory; np.array(a, like=x) makes a copy"
    return tracer


def as_tensor(value: Any, name: str) -> NDArray[Any]:
    """An array of a dtype that a graph can hold, which may be `value` itself."""
    if isinstance(value, np.ma.MaskedArray | np.matrix):
        raise invalid(f"{name} is a {type(value).__name__}. Make it a plain ndarray.")
    try:
        array = np.asarray(value, WEAK_DTYPES.get(type(value)))
    except (OverflowError, ValueError) as why:
        raise invalid(f"{name}, {value!r:.80}, can't be an array: {why}.") from None
    if (dtype := as_dtype(array.dtype)) in NUMERIC:
        return array.astype(dtype, copy=False)
    if dtype == STRING and (array.ndim or isinstance(array.item(), str | bytes)):
        strings: NDArray[Any] = Spec(STRING).accept(value, name)
        return strings
    raise invalid(f"{name} is {value!r:.80}, which is not a number, a string or an array of them.")


def has_tracer(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in trees.flatten(tree)[0])


def common_dims(first: Dims, second: Dims) -> Dims:
    """What is known of a tensor that has one shape or the other."""
    if first is None or second is None:
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def may_be_equal(first: Sequence[int | None] | None, second: Sequence[int | None] | None) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in pairs)
