"""Refuse `is` and `match` on a traced object, for which Python calls no method.

`if hit is None` would silently take one branch for every call. So a function that has such a test
is followed one instruction at a time. Its stack can't be read, but a test drops its references to
its operands: an object that has fewer after the test was one of them.
"""

import sys
from types import FrameType
from typing import Any

from scheduler.tracing.bytecode import IdentityTest, identity_tests
from scheduler.tracing.object_tracer import TO_BRANCH, ObjectTracer, refuse
from scheduler.tracing.scope import users_frames


class IdentityWatch:
    """The traced objects of one attempt at a trace, and the hook that sees them tested."""

    def __init__(self) -> None:
        self._objects: list[ObjectTracer] = []
        self._may_be_none: list[ObjectTracer] = []
        self._replaced: list[Any] = []  # A debugger's hook, or None, while ours is in its place.
        self._suspects: list[ObjectTracer] = []  # For the test that is under way.
        self._counts: list[int] = []
        self._steps_left = 0

    def add(self, value: ObjectTracer, may_be_none: bool) -> None:
        self._objects.append(value)
        if may_be_none:
            self._may_be_none.append(value)
        if len(self._objects) == 1:
            for frame in users_frames():
                self.follow(frame)

    def follow(self, frame: FrameType) -> None:
        """Watch a frame of the user's, if it could test an object."""
        if self._objects and identity_tests(frame.f_code):
            self._replaced = self._replaced or [sys.gettrace()]
            # Only in this order do these take effect on every version of Python.
            frame.f_trace_opcodes = True
            sys.settrace(lambda *_: None)  # A frame's own hook is called only while there is one.
            frame.f_trace = self._on_event

    def close(self) -> None:
        if self._replaced:
            sys.settrace(self._replaced.pop())

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            self._steps_left -= 1
            if self._steps_left == 0:
                self._end_test()
            if test := identity_tests(frame.f_code).get(frame.f_lasti):
                self._begin_test(test, frame)
        return self._on_event

    def _begin_test(self, test: IdentityTest, frame: FrameType) -> None:
        self._suspects = self._may_be_none if test.is_for_none else self._objects
        for name in test.uncounted:
            if id(value := frame.f_locals.get(name)) in map(id, self._suspects):
                _refuse_test(value)
        self._counts, self._steps_left = [*map(sys.getrefcount, self._suspects)], test.steps

    def _end_test(self) -> None:
        for position, count in enumerate([*map(sys.getrefcount, self._suspects)]):
            if count < self._counts[position]:
                _refuse_test(self._suspects[position])


def _refuse_test(value: Any) -> None:
    refuse(value, "be tested by `is` or `match`", TO_BRANCH)
