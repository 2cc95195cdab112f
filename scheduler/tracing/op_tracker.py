"""Check that the ops which a trace calls can be put off until the run.

Python would call an op at once. Putting it off goes wrong if a `try` or a `with` was meant to cover
it, or if it and the traced code mutate what the other reads.
"""

import inspect
from collections.abc import Iterable, Iterator, Set
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from scheduler.tracing.bytecode import (
    ArgumentUse,
    blocks_around,
    names_in,
    names_to_come,
    use_of_arguments,
    values_to_come,
)
from scheduler.tracing.mutations import Mutation, Restorer, Snapshot, is_mutable, mutations_of
from scheduler.tracing.objects import contents, is_library, is_stateless
from scheduler.tracing.observer import Observer
from scheduler.tracing.scope import (
    TraceScope,
    current_scope,
    final_refusal,
    users_frames,
    users_line,
)


class _MutatingOp(NamedTuple):
    """A call of an op that writes to some names, and the names that are used after it."""

    name: str
    scope: TraceScope
    node: str
    line: str | None
    written: set[str]
    used_later: set[str]


class OpTracker:
    """The ops that one attempt at a trace has called."""

    def __init__(self, observer: Observer) -> None:
        self.captures = observer.captures
        self._observer = observer
        self._given: dict[int, Any] = {}
        self._mutating_ops: list[_MutatingOp] = []
        self._snapshots: list[Snapshot] = []
        # The writes that an op would have seen, had it run as soon as it was called.
        self.mutations_before_ops: list[Mutation] = []

    def with_originals(self, value: Any, made: list[Any]) -> Any:
        """Replace the stand-ins in an op's function or setting with the user's own objects.

        The objects in it that the trace itself made are added to `made`.
        """
        self._given[id(value)] = value
        value = (restorer := Restorer(self.captures)).restore(value)
        made += restorer.new_objects
        if restorer.tracers:
            raise restorer.tracers[0].refusal(
                "An op can't close over a traced value, or get one inside an object that the "
                "traced function made. Pass that value as an argument."
            )
        return value

    def snapshot(self, made: Iterable[Any]) -> Snapshot:
        """Snapshot objects that the trace made. All calls share them, so no op may change them."""
        self._snapshots.append(Snapshot(made))
        return self._snapshots[-1]

    def is_users(self, value: Any) -> bool:
        """Whether a value is a captured one, and not one that the trace made."""
        return id(value) in self.captures.stand_ins or self.captures.is_original(value)

    def mutables_in(self, values: Iterable[Any]) -> set[int]:
        """The ids of the trace's own lists, dicts and other objects, among these or inside them."""
        found, mutables = list(values), set[int]()
        for value in found:  # The list grows as it is read.
            if issubclass(type(value), tuple):
                found += value
            elif id(value) not in mutables and not self.is_users(value) and is_mutable(value):
                mutables.add(id(value))
                found += contents(value).values()
        return mutables

    def read_later(self) -> set[int]:
        """The ids of the trace's own objects that its code may read after the current call."""
        return self.mutables_in(x for frame in users_frames() for x in values_to_come(frame))

    def is_given(self, value: Any) -> bool:
        return id(value) in self._given

    def require_uncovered(self, what: str) -> None:
        """Refuse an effect inside a block that will have ended by the time that it happens."""
        blocks = [block for frame in users_frames() for block in blocks_around(frame)]
        if "try" in blocks:
            raise final_refusal(
                f"{what} runs only after the trace, so this `try` would not cover it. Put the "
                "`try` inside a @scheduler.op, or around the call to the runtime."
            )
        if len(blocks) > current_scope().trace.harmless_blocks:
            raise final_refusal(
                f"{what} runs only after the trace, so this `with` would not cover it. Put the "
                "`with` inside a @scheduler.op, or around the call to the runtime."
            )

    def add(self, name: str, function: Any, node: str) -> None:
        if written := _written_by(function):
            later = set().union(*map(names_to_come, users_frames()))
            op = _MutatingOp(name, current_scope(), node, users_line(), written, later)
            self._mutating_ops.append(op)
            self._observer.on_enter = self._on_enter
        if any(names_in(frame.f_code).written for frame in users_frames()):
            self.mutations_before_ops += mutations_of(self.captures)

    def _on_enter(self, frame: FrameType) -> None:
        for op in self._mutating_ops:
            op.used_later.update(names_in(frame.f_code).lines)

    def finish(self) -> None:
        """Refuse reads that would miss an op's write: captured values are read as a call starts."""
        for snapshot in self._snapshots:  # An import in the function may have made some originals.
            snapshot.before = [x for x in snapshot.before if not self.captures.is_original(x[0])]
        sources = (p for tracked in self.captures.tracked for p in tracked.opened.values() if p)
        read = {p.name for p in sources if not callable(p.value) and not is_stateless(p.value)}
        for op in self._mutating_ops:
            if stale := op.written & read & op.used_later:
                raise final_refusal(
                    f"The op {op.name!r} changes `{min(stale)}`, and the traced code after it "
                    "would not see that. Have the op return the new value.",
                    op.line,
                )
            if op.written & read:
                op.scope.fences.add(op.node)


def _written_by(op: Any) -> set[str]:
    return set().union(*(names_in(code).written for code in _code_of(op)))


def use_of_objects(op: Any, is_async: bool) -> ArgumentUse:
    """What an op may do with its arguments. To be cautious would stop async ops overlapping."""
    uses = [use_of_arguments(code, is_cautious=not is_async) for code in _code_of(op)]
    return ArgumentUse(*map(any, zip(*uses, strict=True))) if uses else ArgumentUse(True, True)


def _code_of(op: Any) -> Iterator[CodeType]:
    """An op's code, and that of the user's functions that it names."""
    found, seen = [op], set[int]()
    for function in found:  # The list grows as it is read.
        function = function.func if isinstance(function, partial) else function
        owner = getattr(function, "__self__", None)
        if not inspect.isroutine(function):
            owner, function = function, type(function).__call__
        function = inspect.unwrap(getattr(function, "__func__", function))
        if type(function) is not FunctionType or is_library(function) or id(function) in seen:
            continue
        seen.add(id(function))
        names = names_in(function.__code__)
        yield function.__code__
        named = [owner, *map(function.__globals__.get, names.globals)]
        named += (contents(cell).get(None) for cell in function.__closure__ or ())
        found += _callables(named, names.attributes)


def _callables(values: list[Any], attributes: Set[str]) -> Iterator[Any]:
    """The functions among these values, or reached from them through those attributes."""
    seen: set[int] = set()
    for value in values:  # The list grows as it is read.
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if type(value) in (FunctionType, MethodType, partial):
            yield value
        elif not is_library(type(value)):
            for name in attributes:
                held = inspect.getattr_static(value, name, None)
                values.append(MethodType(held, value) if type(held) is FunctionType else held)
