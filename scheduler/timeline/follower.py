"""Follow generated code through one slice, with the hook that debuggers use.

Every generated line knows its node, so Python's line events give the kernels' boundaries in the
very code that an untraced call runs.
"""

import linecache
import re
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from scheduler.compiler.module import node_at
from scheduler.compiler.native.plans import plan_if_small
from scheduler.compiler.native.program import NativeProgram
from scheduler.graph.graph import callees
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.protocol import Await, Suspend
from scheduler.ops.streams import STREAM_RECV, STREAM_SEND
from scheduler.ops.user import ASYNC_OP, op_name

# Only globals have capitals. A node's other lines test for deadness, read the clock or drop values.
_CALLS_A_KERNEL = re.compile(r" *([\w\[\], ]+ = )?(yield from )?[A-Z]\w*\(")
_NO_KERNELS = RECVS | SENDS | {op.name for op in (ASYNC_OP, STREAM_RECV, STREAM_SEND)}
_PLAN = plan_if_small.__code__
_NATIVE = NativeProgram.run.__code__
# Python 3.11 raises if two threads are in `settrace` at once, which an audit hook lets them be.
_SETTING = threading.Lock()


class Label(NamedTuple):
    """What a trace shows of a kernel. It is not the node, which may hold weights."""

    node: str
    op: str
    source: str | None


class Listener(Protocol):
    """The receiver of a follower's reports, each of which is about the strand being driven."""

    def goes_on(self) -> None: ...

    def awaits(self, node: Node | None) -> None: ...

    def compiles(self) -> None: ...

    def enters(self, kernel: Label, *, again: bool) -> None: ...

    def leaves(self) -> None: ...


class Follower:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._is_in_kernel = False
        self._is_suspended = True  # The frame may have returned, and the next be another strand's.

    def follow(self, advance: Callable[[], None]) -> None:
        earlier, own = sys.gettrace(), self._on_call
        with _SETTING:
            sys.settrace(own)
        try:
            advance()
        finally:
            if sys.gettrace() in (own, None):  # If not, an op has started a debugger.
                with _SETTING:
                    sys.settrace(earlier)
            self._leave_kernel()

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        """Handle the start of any Python function, or the resumption of any generator."""
        if self._is_in_kernel:
            return None
        if "__nodes__" in frame.f_globals:
            if self._is_suspended:
                self._is_suspended = False
                self._listener.goes_on()
            self._enter_kernel(frame, again=True)
            return self._in_generated_code
        if frame.f_code is _PLAN:
            self._listener.compiles()
            frame.f_trace_lines = False
            return self._in_compiler
        if frame.f_code is _NATIVE:
            self._is_in_kernel, frame.f_trace_lines = True, False
            label = Label(frame.f_locals["self"].name, "Native", None)
            self._listener.enters(label, again="block" in frame.f_locals)
            return self._in_native_code
        return None

    def _in_native_code(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._leave_kernel()
        return self._in_native_code

    def _in_generated_code(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "line":
            self._leave_kernel()
            self._enter_kernel(frame, again=False)
        elif event == "return":  # A yield is a return too, in each frame from the innermost out.
            self._leave_kernel()
            if type(value) in (Await, Suspend):
                self._listener.awaits(node_at(frame, frame.f_lineno))
            self._is_suspended = True
            frame.f_trace = None
            return None
        return self._in_generated_code

    def _in_compiler(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._listener.goes_on()
        return self._in_compiler

    def _enter_kernel(self, frame: FrameType, *, again: bool) -> None:
        labels = frame.f_globals.get("__labels__") or frame.f_globals.setdefault("__labels__", {})
        if (line := frame.f_lineno) not in labels:
            labels[line] = _label(frame, line)
        if label := labels[line]:
            self._is_in_kernel = True
            self._listener.enters(label, again=again)

    def _leave_kernel(self) -> None:
        if self._is_in_kernel:
            self._listener.leaves()
            self._is_in_kernel = False


def _label(frame: FrameType, line: int) -> Label | None:
    """A node that calls functions is no kernel: their own nodes are."""
    node = node_at(frame, line)
    if not node or node.schema.name in _NO_KERNELS or any(callees(node)):
        return None
    if not _CALLS_A_KERNEL.match(linecache.getline(frame.f_code.co_filename, line)):
        return None
    return Label(node.name, op_name(node), node.origin.source if node.origin else None)
