"""What a trace must know of the user's ops: where they are called, and what they write."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from devices.errors import Error
from scheduler.tracing.arguments import Snapshot
from scheduler.tracing.bytecode import blocks_around, names_in, names_to_come
from scheduler.tracing.captures import Captures
from scheduler.tracing.changes import Change, changes_of, restored
from scheduler.tracing.holders import OURS, are_same, contents, is_library, is_stateless
from scheduler.tracing.observer import Observer
from scheduler.tracing.scope import Scope, current_scope, final_refusal, package_of, users_line
from scheduler.tracing.tracer import Tracer


class _Writer(NamedTuple):
    name: str
    scope: Scope
    node: str
    source: str | None
    written: set[str]
    used_later: set[str]


class OpCalls:
    def __init__(self, captures: Captures, observer: Observer) -> None:
        self._captures = captures
        self._observer = observer
        self._given: dict[int, Any] = {}
        self._writers: list[_Writer] = []
        self._snapshots: list[Snapshot] = []
        self.changed_meanwhile: list[Change] = []  # What an op would have seen, had it run at once.

    def for_the_run(self, value: Any, made: list[Any] | None = None) -> Any:
        """An op's function or setting, which must lead to the user's own objects.

        Those that the trace made instead are added to `made`.
        """
        self._given[id(value)] = value
        left: list[Tracer] = []
        value = restored(value, self._captures, left, made)
        if left:
            raise left[0].refusal(
                "An op that is defined in a traced function can't close over a traced value. "
                "Pass that value as an argument."
            )
        return value

    def watch(self, made: Iterable[Any]) -> Snapshot:
        """All calls share these objects, where Python would make them anew, so none may change."""
        self._snapshots.append(snapshot := Snapshot(made))
        return snapshot

    def require_no_changes_in(self, function: Callable[[], Any]) -> Any:
        """Call a branch or a loop's body, whose Python runs once however often the run takes it."""
        before = {
            (change.watched, change.slot): change.new for change in changes_of(self._captures)
        }
        returned = function()
        for change in changes_of(self._captures):
            earlier = before.get((change.watched, change.slot), change.old)
            if not (are_same(earlier, change.new) or change.is_a_setup):
                raise changed_in_a_branch(
                    self._captures.place_of(change.watched, change.slot).label
                )
        return returned

    def is_given(self, value: Any) -> bool:
        return id(value) in self._given

    def require_uncovered(self, what: str) -> None:
        """Refuse an effect inside a block that will have ended by the time that it happens."""
        blocks = [block for frame in _users_frames() for block in blocks_around(frame)]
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
            later = set().union(*map(names_to_come, _users_frames()))
            self._writers.append(_Writer(name, current_scope(), node, users_line(), written, later))
            self._observer.on_enter = self._on_enter
        if any(names_in(frame.f_code).written for frame in _users_frames()):
            self.changed_meanwhile += changes_of(self._captures)

    def _on_enter(self, frame: FrameType) -> None:
        for writer in self._writers:
            writer.used_later.update(names_in(frame.f_code).lines)

    def finish(self) -> None:
        """Captured values are read as a call starts, so they would miss what its ops write."""
        for snapshot in self._snapshots:  # An import in the function has shown more real ones.
            snapshot.before = [x for x in snapshot.before if not self._captures.is_real(x[0])]
        places = (p for watched in self._captures.watched for p in watched.opened.values() if p)
        read = {p.name for p in places if not callable(p.value) and not is_stateless(p.value)}
        for writer in self._writers:
            if stale := writer.written & read & writer.used_later:
                raise final_refusal(
                    f"The op {writer.name!r} changes `{min(stale)}`, and the traced code after it "
                    "would not see that. Have the op return the new value.",
                    writer.source,
                )
            if writer.written & read:
                writer.scope.fences.add(writer.node)


def _users_frames() -> Iterator[FrameType]:
    """Those of this trace, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "scheduler.tracing.attempt":
        if package_of(frame) not in OURS:
            yield frame
        frame = frame.f_back


def changed_in_a_branch(name: str) -> Error:
    return final_refusal(
        f"A branch or a loop's body changes `{name}`, which would happen once, as it is traced. "
        "Return the new value from it, or use a scheduler.Variable."
    )


def _written_by(op: Any) -> set[str]:
    """By its own code, and by the user's functions and methods that this names."""
    found, seen, written = [op], set[int](), set[str]()
    for function in found:  # Which grows.
        function = function.func if isinstance(function, partial) else function
        owner = getattr(function, "__self__", None)
        if not inspect.isroutine(function):
            owner, function = function, type(function).__call__
        function = inspect.unwrap(getattr(function, "__func__", function))
        if type(function) is not FunctionType or is_library(function) or id(function) in seen:
            continue
        seen.add(id(function))
        names = names_in(function.__code__)
        written.update(names.written)
        named = [owner, *map(function.__globals__.get, names.globals)]
        named += (contents(cell).get(None) for cell in function.__closure__ or ())
        found += _callables(named, names.attributes)
    return written


def _callables(values: list[Any], attributes: Set[str]) -> Iterator[Any]:
    """Among these, or reached from them by those attributes."""
    seen: set[int] = set()
    for value in values:  # Which grows.
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if type(value) in (FunctionType, MethodType, partial):
            yield value
        elif not is_library(type(value)):
            for name in attributes:
                held = inspect.getattr_static(value, name, None)
                values.append(MethodType(held, value) if type(held) is FunctionType else held)
