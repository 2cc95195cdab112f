"""Serialize values for other processes: a pickle, and large arrays for Ray's object store."""

import io
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
import ray.cloudpickle
from attrs import frozen

from devices.dtypes import ARRAYS, NOT_IN_NUMPY, Box, Resource
from devices.errors import invalid
from devices.kernels.variables import Variable
from rendezvous.table import Marker
from scheduler.cluster.arrays import array_in, memory_of

if TYPE_CHECKING:
    from scheduler.cluster.peer import Peer

LARGE = 100 << 10  # Bytes. Ray itself sends what is smaller inside its messages.

_PLAIN_TYPES = frozenset({int, str, type(None), Marker})
_Pickler: Any = ray.cloudpickle.CloudPickler  # It can pickle a script's own functions.

_arrival = ContextVar[tuple["Peer", Sequence[Any]]]("arrival")


@frozen(eq=False)
class Payload:
    """A serialized value. Each part is bytes, an array of bytes, or Ray's reference to either."""

    parts: Sequence[Any]  # The pickle comes first.

    def stored(self) -> "Payload":
        """Give an equal payload whose large parts are in the object store, while it is kept."""
        return Payload([ray.put(part) if _is_large(part) else part for part in self.parts])

    def deserialize(self, peer: "Peer") -> Any:
        """Rebuild the value. Its arrays are read-only, and large ones are views of the store."""
        token = _arrival.set((peer, self.parts))
        try:
            return pickle.loads(self.parts[0])
        finally:
            _arrival.reset(token)


class OnArrival:
    """A placeholder for what only the receiver has. It arrives as `function(peer, *args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = (function, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._call


class Serializer(_Pickler):  # type: ignore[misc]
    """A pickler for one value. With `export`, a resource stays where it is, and a handle goes."""

    def __init__(self, export: Callable[[Resource], OnArrival] | None = None) -> None:
        self._file = io.BytesIO()
        self._beside: list[Any] = []
        self._export = export
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def serialize(self, value: Any) -> Payload:
        self.dump(value)
        return Payload([self._file.getvalue(), *self._beside])

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.size and _holds_numbers(value):
            memory, strides = memory_of(value)
            return array_in, (self._part(memory), value.dtype, value.shape, strides)
        if isinstance(value, np.dtype) and value in ARRAYS:
            return np.dtype, (value.type,)  # NumPy's one instance, which is quicker to compare.
        if type(value) is Box:
            return _box_from, (self._part(_pickled(value.value)),)
        if isinstance(value, Payload):
            return Payload, ([*map(self._part, value.parts)],)
        if isinstance(value, Resource) and self._export:
            return self._export(value).__reduce__()
        if isinstance(value, Variable) and value.is_initialized:
            value.read()  # A later write then copies the array.
        if isinstance(value, BaseException) and _has_only_its_own_init(type(value)):
            return _exception, (type(value), value.args), vars(value)
        return super().reducer_override(value)

    def _part(self, part: Any) -> Any:
        if not isinstance(part, ray.ObjectRef) and not _is_large(part):
            return bytes(memoryview(part))
        self._beside.append(part)
        return _Beside(len(self._beside))


def serialize_items(items: Sequence[Any], export: Callable[[Resource], OnArrival]) -> Payload:
    """Serialize a message, quickly if it is the usual kind: some names, and a small array."""
    plain = []
    for item in items:
        if type(item) in _PLAIN_TYPES:
            plain.append(item)
        elif type(item) is np.ndarray and _is_plain_and_small(item):
            plain.append(_SmallArray(item))
        else:
            return Serializer(export).serialize(items)
    return Payload([pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)])


def _is_plain_and_small(array: Any) -> bool:
    is_plain = array.dtype.kind in "biufc" and array.dtype not in NOT_IN_NUMPY
    return bool(is_plain and array.nbytes < LARGE and array.flags.c_contiguous)


class _SmallArray:
    def __init__(self, array: Any) -> None:
        strides = array.strides if array.size else None
        self._arguments = (array.shape, array.dtype.str, array.tobytes(), 0, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, self._arguments


@frozen
class _Beside:
    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _part_at, (self.index,)


def _pickled(value: Any) -> bytes:
    """Pickle a user's object apart from its message, so that its arrays arrive writeable."""
    try:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as why:
        raise invalid(
            f"A {type(value).__name__} can't be sent to another process: {why}. Return what can be "
            "pickled, or put the ops that use it on devices of one process."
        ) from why
    return file.getvalue()


def _box_from(pickled: Any) -> Box:
    return Box(pickle.loads(pickled))


def _part_at(index: int) -> Any:
    return _arrival.get()[1][index]


def _arrive(function: Callable[..., Any], *args: Any) -> Any:
    return function(_arrival.get()[0], *args)


def _is_large(part: Any) -> bool:
    return not isinstance(part, ray.ObjectRef) and len(part) >= LARGE


def _holds_numbers(array: Any) -> bool:
    return array.dtype in ARRAYS and not array.dtype.hasobject


def _has_only_its_own_init(kind: type[BaseException]) -> bool:
    """Whether pickle would call a custom `__init__` with `args`, which need not suit it."""
    init, reduce = (isinstance(f, FunctionType) for f in (kind.__init__, kind.__reduce__))
    return init and not reduce


def _exception(kind: Any, args: tuple[Any, ...]) -> BaseException:
    built_in = next(base for base in kind.__mro__ if not isinstance(base.__init__, FunctionType))
    exception: BaseException = built_in.__new__(kind, *args)
    built_in.__init__(exception, *args)
    return exception
