"""Whether an array, a number or a string is an input of a trace, or a constant of it.

| value                           | is an input                  | as a constant, its guard    |
| ------------------------------- | ---------------------------- | --------------------------- |
| a writeable array               | always                       | compares its contents       |
| a number that is an argument    | always                       | compares it                 |
| a read-only array               | once it has had three values | checks that it is the same  |
| any other number, or a string   | once it has had three values | compares it                 |

Whatever Python turns out to need the value of is marked, and is a constant of the next attempt.
"""

from collections.abc import Callable, Hashable, Set
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from attrs import define, field

from devices.dtypes import STRING, DType
from scheduler.functions.values import Spec
from scheduler.tracing.holders import are_same
from scheduler.tracing.pinned import is_frozen, pin
from scheduler.tracing.places import Path, Place
from scheduler.tracing.scope import Scope
from scheduler.tracing.tensors import MAX_INTEGER, NUMERIC, WEAK_DTYPES
from scheduler.tracing.tracer import Form, Tracer

MAX_CONSTANT_VALUES = 2
MAX_PLACES_REMEMBERED = 10_000
MIN_BYTES_WORTH_FREEING = 1 << 16


class Mark(Enum):
    """What an attempt at a trace has found out about a value, for the next to act on."""

    CONSTANT = auto()  # As is all that is reached through it.
    REAL = auto()  # No stand-in will do for this object.
    WHOLE = auto()  # This large container is used by more than its keys.


class Retrace(BaseException):
    """It ends an attempt that has asked for a mark. No `except Exception` may catch it."""


class Input(NamedTuple):
    place: Place
    tracer: Tracer
    convert: Callable[[Any], Any] | None  # From the place's value to a tensor, unless it is one.

    @property
    def is_captured(self) -> bool:
        """As opposed to an argument, whose place is straight below the call's."""
        return not (self.place.parent and self.place.parent.source == "leaves")

    @property
    def tensor(self) -> Any:
        return self.convert(self.place.value) if self.convert else self.place.value


class History:
    """The values that were constants of a function's traces."""

    def __init__(self) -> None:
        self._seen: dict[Path, list[Any]] = {}

    def varies(self, path: Path, value: Any) -> bool:
        seen = self._seen.get(path, ())
        return len(seen) >= MAX_CONSTANT_VALUES and not any(are_same(value, old) for old in seen)

    def note(self, path: Path, value: Any) -> None:
        if len(self._seen) > MAX_PLACES_REMEMBERED:
            self._seen = {}
        seen = self._seen.setdefault(path, [])
        if len(seen) < MAX_CONSTANT_VALUES and not any(are_same(value, old) for old in seen):
            seen.append(value)


@define(eq=False)
class Leaves:
    """One attempt's."""

    scope: Scope
    history: History
    marks: Set[Hashable]
    asked: set[Hashable] = field(factory=set)
    inputs: dict[str, Input] = field(factory=dict)  # By the name of the parameter.
    constants: list[tuple[Path, Any]] = field(factory=list)
    real_arrays: list[tuple[Place, Any]] = field(factory=list)  # Each with a copy.
    large: list[Place] = field(factory=list)  # Containers that are watched by key.
    holds_much: bool = False  # The trace keeps a large array alive.
    is_doubtful: bool = False  # It may have called C code whose answers vary.

    def is_marked(self, mark: Mark, place: Place) -> bool:
        return _key(mark, place) in self.marks

    def ask(self, mark: Mark, place: Place) -> None:
        self.asked.add(_key(mark, place))

    def retrace(self, mark: Mark, place: Place) -> NoReturn:
        self.ask(mark, place)
        raise Retrace

    def varies(self, place: Place) -> bool:
        return self.history.varies(place.path, place.value)

    def value(self, place: Place, *, name: str | None = None, is_open: bool = False) -> Any:
        """For a value that never changes. With `is_open`, it need not have varied."""
        value, cls = place.value, type(place.value)
        is_input = self._may_be_input(place) and (is_open or self.varies(place))
        if is_input and (dtype := _dtype_of(value)) is not None:
            place.require("type({0}) is {1}", cls)
            if cls is int:
                place.require("-{1} < {0} < {1}", MAX_INTEGER)
            form = Form.WEAK if cls is str or cls in WEAK_DTYPES else Form.SCALAR
            convert = _text if cls is str else partial(np.array, dtype=dtype)
            return self._input(place, name, Spec(dtype, ()), form, convert)
        place.require("{0} is {1}[0] or {1}[1]({0}, {1}[0])", (value, are_same))
        self.constants.append((place.path, value))
        return value

    def argument(self, place: Place, name: str, spec: Spec) -> Tracer:
        """For an array, whose dtype and shape have selected the trace already."""
        return self._input(place, name, spec, Form.ARRAY, None)

    def array(self, place: Place) -> Any:
        array, cls = place.value, type(place.value)
        if place.is_fixed:
            return array
        place.require("type({0}) is {1}", cls)
        place.require("{0}.shape == {1}", array.shape)
        place.require("{0}.dtype == {1}", array.dtype)
        is_steady = is_frozen(array) and not array.dtype.hasobject
        is_plain = cls in (np.ndarray, np.memmap) and array.dtype in NUMERIC
        may_change = not is_steady or self.history.varies(place.path, id(array))
        if is_plain and may_change and self._may_be_input(place):
            convert = None if cls is np.ndarray else np.asarray
            tracer = self._input(place, None, Spec(array.dtype, array.shape), Form.ARRAY, convert)
            tracer.captured_as = place.label
            return tracer
        pinned = pin(array)
        self.holds_much |= array.nbytes > MIN_BYTES_WORTH_FREEING
        if is_steady:
            place.require("{0} is {1} and not {0}.flags.writeable", array)
            self.constants.append((place.path, id(array)))
        else:
            place.require("{1}[0]({0}, {1}[1])", (have_same_contents, pinned))
            self.real_arrays += [(place, pinned)] if place.is_real else []
        return array if place.is_real else pinned

    def _may_be_input(self, place: Place) -> bool:
        paths = (place.path[: length + 1] for length in range(len(place.path) if self.marks else 0))
        is_constant = any((Mark.CONSTANT, path) in self.marks for path in paths)
        return not (place.is_real or place.is_fixed or is_constant)

    def _input(
        self, place: Place, name: str | None, spec: Spec, form: Form, convert: Any
    ) -> Tracer:
        output = self.scope.parameter(name or place.name or "captured", spec.dtype)
        tracer = Tracer(self.scope, output, spec.dtype, spec.shape, form)
        self.inputs[output.node] = Input(place, tracer, convert)
        return tracer


def _text(value: str) -> Any:
    return Spec(STRING).accept(value, "A string")


def have_same_contents(first: Any, second: Any) -> bool:
    """To the bit. For arrays of objects, they must be the same objects."""
    if first.nbytes < MIN_BYTES_WORTH_FREEING or first.dtype.itemsize not in (1, 2, 4, 8):
        return bool(first.tobytes() == second.tobytes())
    if first.dtype.hasobject or isinstance(first, np.ma.MaskedArray):
        return bool(first.tobytes() == second.tobytes())
    words = f"u{first.dtype.itemsize}"
    return np.array_equal(np.asarray(first).view(words), np.asarray(second).view(words))


def _key(mark: Mark, place: Place) -> Hashable:
    return mark, place.path if mark is Mark.CONSTANT else id(place.value)


def _dtype_of(value: Any) -> DType | None:
    """If it can be an input. A bool can't: nothing would answer `flag is True`."""
    cls = type(value)
    if cls in (str, bytes):
        return STRING
    if cls in (float, complex) or (cls is int and abs(value) < MAX_INTEGER):
        return WEAK_DTYPES[cls]
    return value.dtype if isinstance(value, np.generic) and value.dtype in NUMERIC else None
