"""Decide whether an array, a number or a string is an input of a trace, or a constant of it.

| value                           | is an input                  | as a constant, its guard    |
| ------------------------------- | ---------------------------- | --------------------------- |
| a writeable array               | always                       | compares its contents       |
| a number that is an argument    | always                       | compares it                 |
| a read-only array               | once it has had three values | checks that it is the same  |
| any other number, or a string   | once it has had three values | compares it                 |
| an argument such as a date      | once it has had three values | compares it                 |
| any other object as an argument | always                       |                             |

Where Python turns out to need an input's value, a hint makes it a constant of the next attempt.
"""

from collections.abc import Callable, Hashable, Iterable, Set
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from attrs import define, field

from devices.dtypes import OBJECT, STRING, Box, DType
from scheduler.functions.values import Spec
from scheduler.graph.nodes import Output
from scheduler.tracing.constant_arrays import as_constant_array, have_same_contents, is_frozen
from scheduler.tracing.guards import Path, Source
from scheduler.tracing.object_tracer import for_user
from scheduler.tracing.objects import are_same
from scheduler.tracing.scope import TraceScope
from scheduler.tracing.tensors import MAX_INTEGER, NUMERIC, WEAK_DTYPES
from scheduler.tracing.tracer import Tracer, ValueForm

MAX_CONSTANT_VALUES = 2
MAX_SOURCES_REMEMBERED = 10_000
MIN_BYTES_WORTH_FREEING = 1 << 16


class Hint(Enum):
    """What an attempt at a trace has found out about a value, for the next to act on."""

    CONSTANT = auto()  # The value, and all that is reached through it, must be a constant.
    ORIGINAL = auto()  # No stand-in will do for this object.
    COPY_WHOLE = auto()  # This large container is used in other ways than by key.


class Retrace(BaseException):
    """Raised to end an attempt that has asked for a hint. No `except Exception` may catch it."""


class TraceInput(NamedTuple):
    """A parameter of the traced graph, and where each call finds its value."""

    source: Source
    tracer: Tracer
    convert: Callable[[Any], Any] | None  # Makes a tensor of the value, if it is not one.

    @property
    def is_captured(self) -> bool:
        """Whether it is no argument. An argument's source is straight below the call's."""
        return not (self.source.parent and self.source.parent.expression == "leaves")

    @property
    def is_data(self) -> bool:
        """Whether it is an array that the caller passed, which can't become a constant."""
        return self.tracer.is_array and not self.tracer.captured_as

    @property
    def tensor(self) -> Any:
        return self.convert(self.source.value) if self.convert else self.source.value


class ValueHistory:
    """The values that were constants of a function's traces."""

    def __init__(self) -> None:
        self._seen: dict[Path, list[Any]] = {}

    def varies(self, path: Path, value: Any) -> bool:
        seen = self._seen.get(path, ())
        return len(seen) >= MAX_CONSTANT_VALUES and not any(are_same(value, old) for old in seen)

    def note(self, path: Path, value: Any) -> None:
        if len(self._seen) > MAX_SOURCES_REMEMBERED:
            self._seen = {}
        seen = self._seen.setdefault(path, [])
        if len(seen) < MAX_CONSTANT_VALUES and not any(are_same(value, old) for old in seen):
            seen.append(value)


@define(eq=False)
class Specializer:
    """Make each value that one attempt reaches an input or a constant, and guard it as such."""

    scope: TraceScope
    history: ValueHistory
    hints: Set[Hashable]  # From earlier attempts.
    asked: set[Hashable] = field(factory=set)  # The hints for the next attempt.
    inputs: dict[str, TraceInput] = field(factory=dict)  # By the name of the parameter.
    constants: list[tuple[Path, Any]] = field(factory=list)
    original_arrays: list[tuple[Source, Any]] = field(factory=list)  # Each with a copy.
    large: list[Source] = field(factory=list)  # Containers that are tracked by key.
    holds_large_array: bool = False  # Whether the trace keeps one alive.
    may_be_impure: bool = False  # Whether it may have called C code whose answers vary.

    def has_hint(self, hint: Hint, source: Source) -> bool:
        return _key(hint, source) in self.hints

    def ask(self, hint: Hint, source: Source) -> None:
        self.asked.add(_key(hint, source))

    def retrace(self, hint: Hint, source: Source) -> NoReturn:
        self.ask(hint, source)
        raise Retrace

    def varies(self, source: Source) -> bool:
        return self.history.varies(source.path, source.value)

    def value(self, source: Source, *, name: str | None = None, is_open: bool = False) -> Any:
        """An immutable value, or a tracer for it if it has varied or `is_open`."""
        value, cls = source.value, type(source.value)
        is_input = self._may_be_input(source) and (is_open or self.varies(source))
        if is_input and (dtype := _dtype_of(value)) is not None:
            source.require("type({0}) is {1}", cls)
            if cls is int:
                source.require("-{1} < {0} < {1}", MAX_INTEGER)
            form = ValueForm.WEAK if cls is str or cls in WEAK_DTYPES else ValueForm.SCALAR
            convert = _text if cls is str else partial(np.array, dtype=dtype)
            return self.add_input(source, name, Spec(dtype, ()), form, convert)
        if name and self._may_be_input(source) and _is_an_object(value) and self.varies(source):
            source.require("type({0}) is {1}", cls)
            tracer = self.add_input(source, name, Spec(OBJECT, ()), ValueForm.SCALAR, Box)
            return for_user(tracer, f"The argument {name!r}", may_be_none=False)
        source.require("{0} is {1}[0] or {1}[1]({0}, {1}[0])", (value, are_same))
        self.constants.append((source.path, value))
        return value

    def array(self, source: Source) -> Any:
        """A tracer for a captured array that may change, or else the array as a constant."""
        array, cls = source.value, type(source.value)
        if source.is_trusted:
            return array
        source.require("type({0}) is {1}", cls)
        source.require("{0}.shape == {1}", array.shape)
        source.require("{0}.dtype == {1}", array.dtype)
        is_steady = is_frozen(array) and not array.dtype.hasobject
        is_plain = cls in (np.ndarray, np.memmap) and array.dtype in NUMERIC
        may_change = not is_steady or self.history.varies(source.path, id(array))
        if is_plain and may_change and self._may_be_input(source):
            convert = None if cls is np.ndarray else np.asarray
            spec = Spec(array.dtype, array.shape)
            tracer = self.add_input(source, None, spec, ValueForm.ARRAY, convert)
            tracer.captured_as = source.label
            return tracer
        constant = as_constant_array(array)
        self.holds_large_array |= array.nbytes > MIN_BYTES_WORTH_FREEING
        if is_steady:
            source.require("{0} is {1} and not {0}.flags.writeable", array)
            self.constants.append((source.path, id(array)))
        else:
            source.require("{1}[0]({0}, {1}[1])", (have_same_contents, constant))
            self.original_arrays += [(source, constant)] if source.is_original else []
        return array if source.is_original else constant

    def specialize(self, inputs: Iterable[TraceInput]) -> None:
        """Have the next attempt make these inputs constants."""
        for found in inputs:
            self.ask(Hint.CONSTANT, found.source)

    def specialize_after_failure(self, is_careful: bool, has_open_sizes: bool) -> bool:
        """Ask for the likeliest hints to avoid a failure. Return whether any of them is new."""
        if (trace := self.scope.trace).is_unrecoverable:
            return False
        inputs = [found for found in self.inputs.values() if not found.is_data]
        behind = self._inputs_behind(trace.blamed)[0]
        guesses = [
            self.constants_behind(trace.blamed) if is_careful else inputs,
            [found for found in behind if type(found.source.value) is int],  # They may be sizes.
            [found for found in inputs if not found.tracer.is_array],
        ]
        if not self.asked:
            self.specialize(next(filter(None, guesses[: 1 if has_open_sizes else None]), []))
        if not (self.asked or has_open_sizes):
            for source in self.large:
                self.ask(Hint.COPY_WHOLE, source)
            self.specialize([] if self.large else inputs)
        return not self.asked <= self.hints

    def constants_behind(self, tracers: Iterable[Tracer]) -> list[TraceInput]:
        """The inputs that, as constants, would give some of these tracers a value."""
        found: list[TraceInput] = []
        for tracer in tracers:
            inputs, is_pure = self._inputs_behind([tracer])
            found += inputs if is_pure and not any(x.is_data for x in inputs) else ()
        return [x for x in found if not x.tracer.is_array] or found

    def _inputs_behind(self, tracers: Iterable[Tracer]) -> tuple[list[TraceInput], bool]:
        """The inputs that these tracers depend on, and whether they depend on nothing else."""
        trace = self.scope.trace
        frontier = [(t.scope, t.output) for t in tracers if t.output and t.scope.trace is trace]
        seen, inputs, is_pure = set(frontier), [], True
        while frontier:
            scope, (name, _) = frontier.pop()
            node, operands = scope.nodes[name], []
            if scope is self.scope and name in self.inputs:
                inputs.append(self.inputs[name])
            elif outer := [s for s, own in scope.captures.items() if own == Output(name)]:
                operands = outer
            else:
                operands = [(scope, value) for value in node.inputs]
                is_pure &= node.schema.is_pure
            frontier += (new := set(operands) - seen)
            seen |= new
        return inputs, is_pure

    def _may_be_input(self, source: Source) -> bool:
        lengths = range(1, len(source.path) + 1) if self.hints else ()
        is_constant = any((Hint.CONSTANT, source.path[:n]) in self.hints for n in lengths)
        return not (source.is_original or source.is_trusted or is_constant)

    def add_input(
        self, source: Source, name: str | None, spec: Spec, form: ValueForm, convert: Any = None
    ) -> Tracer:
        output = self.scope.parameter(name or source.name or "captured", spec.dtype)
        tracer = Tracer(self.scope, output, spec.dtype, spec.shape, form)
        self.inputs[output.node] = TraceInput(source, tracer, convert)
        return tracer


def _text(value: str) -> Any:
    return Spec(STRING).accept(value, "A string")


def _key(hint: Hint, source: Source) -> Hashable:
    return hint, source.path if hint is Hint.CONSTANT else id(source.value)


def _is_an_object(value: Any) -> bool:
    """Whether an immutable value is data that no array can hold, and not one of a few choices."""
    return _dtype_of(value) is None and not isinstance(value, bool | Enum | type | np.dtype)


def _dtype_of(value: Any) -> DType | None:
    """A value's dtype, if it can be an input. A bool can't, as `flag is True` would be false."""
    cls = type(value)
    if cls in (str, bytes):
        return STRING
    if cls in (float, complex) or (cls is int and abs(value) < MAX_INTEGER):
        return WEAK_DTYPES[cls]
    return value.dtype if isinstance(value, np.generic) and value.dtype in NUMERIC else None
