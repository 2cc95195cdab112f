"""What a trace must know of the user's ops: where they are called, and what they write."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from scheduler.tracing.bytecode import blocks_around, names_in, names_to_come
from scheduler.tracing.captures import Captures
from scheduler.tracing.changes import Change, changes_of, restored
from scheduler.tracing.holders import OURS, is_stateless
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
        self.changed_meanwhile: list[Change] = []  # What an op would have seen, had it run at once.

    def for_the_run(self, value: Any) -> Any:
        """An op's function or setting, which must lead to the user's own objects."""
        self._given[id(value)] = value
        left: list[Tracer] = []
        value = restored(value, self._captures, left)
        if left:
            raise left[0].refusal(
                "An op that is defined in a traced function can't close over a traced value. "
                "Pass that value as an argument."
            )
        return value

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


def _written_by(function: Any) -> set[str]:
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return set(names_in(code).written) if code else set()
