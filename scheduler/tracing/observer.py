"""See which functions a trace runs, through Python's profiling hook.

Each function of the user's is shown to the closure traversal before it starts. Calls of C code
reveal what no guard could test: clocks, files, sockets and the system's randomness.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import FrameType
from typing import Any

import numpy as np

from scheduler.background import checkpoint
from scheduler.tracing import trees
from scheduler.tracing.bytecode import names_in
from scheduler.tracing.identity import IdentityWatch
from scheduler.tracing.objects import EVENT_LOOPS, LIBRARIES, OURS, is_bound, is_library
from scheduler.tracing.proxies import refuse_untrackable
from scheduler.tracing.scope import TraceState, final_refusal, package_of
from scheduler.tracing.specialization import Hint
from scheduler.tracing.tracer import Tracer, ValueForm
from scheduler.tracing.traversal import ClosureTraversal

# Nothing that these call can change a result.
_UNSEEN = OURS | {"bdb", "importlib", "logging", "pdb", "warnings"}
_SEEN_LIBRARIES = frozenset({"os"})  # Its code is followed, so that `getenv` is guarded.
_REFLECTIVE_LIBRARIES = frozenset({"copy", "dataclasses"})
_OUTSIDE = frozenset({"_io", "_socket", "io", "nt", "posix", "select", "time"})
_CLOCKS = frozenset({"date.today", "datetime.now", "datetime.today", "datetime.utcnow", "input"})
_HARMLESS = frozenset({"fspath", "sleep", "text_encoding"})
_ARRAY_ATTRIBUTES = frozenset("__array__ __iter__ __len__ dtype ndim shape size".split())
# The `with` blocks that need not cover an op, and whether each method opens one or closes it.
_BLOCKS = {
    getattr(cls, method).__code__: step
    for cls in (np.errstate, nullcontext)
    for method, step in (("__enter__", 1), ("__exit__", -1))
}


class Observer:
    """The profiling hook of one attempt at a trace.

    Only a strict one refuses impure calls, since a first attempt may make them to fill a cache.
    """

    def __init__(self, traversal: ClosureTraversal, trace: TraceState, *, is_strict: bool) -> None:
        self._traversal, self.captures = traversal, traversal.captures
        self._specializer = traversal.specializer
        self._trace = trace
        self._is_strict = is_strict
        self._skipped: FrameType | None = None  # Events are ignored until this frame returns.
        self._builtin: Any = None  # The C function that is running.
        self.identity = IdentityWatch()
        self.on_enter: Callable[[FrameType], None] | None = None

    @property
    def is_printing(self) -> bool:
        skipped = self._skipped and package_of(self._skipped)
        return self._builtin is print or skipped in _UNSEEN - OURS

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of the user's with the hook in place."""
        skipped, hook, self._skipped = self._skipped, sys.getprofile(), None
        sys.setprofile(self._on_event)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(hook)
            self._skipped = skipped

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call":
            self._builtin = called
            self._on_builtin(frame, called)
        elif event != "return":
            self._builtin = None
        elif frame.f_code not in _BLOCKS:
            self.captures.check_copies()
        else:
            self._trace.harmless_blocks += _BLOCKS[frame.f_code]
            is_errstate = frame.f_code is np.errstate.__enter__.__code__
            is_users = package_of(frame.f_back or frame) not in LIBRARIES
            if is_errstate and is_users and "raise" in np.geterr().values():
                raise final_refusal(
                    "np.errstate can't make a traced operation raise. Test its result with "
                    "np.isfinite."
                )

    def _on_call(self, frame: FrameType) -> None:
        package = package_of(frame)
        # In a notebook, `print` runs Python code that uses sockets and locks.
        if package in _UNSEEN or self._builtin is print or frame.f_code.co_name == "__del__":
            self._skipped = frame
            # NumPy imports `random` at first use, too late for its generator to be tracked.
            if package == "importlib" and frame.f_locals.get("name") == "numpy.random":
                self._specializer.may_be_impure = True
        elif package in EVENT_LOOPS:
            raise _impure_call(f"{package}.{frame.f_code.co_name}")
        elif package not in LIBRARIES or package in _SEEN_LIBRARIES:
            checkpoint()
            self._traversal.enter(frame)
            self.captures.check_copies()
            self.identity.follow(frame)
            if self.on_enter:
                self.on_enter(frame)
            names = names_in(frame.f_code)
            has_builtin_type = "type" in names.globals and "type" not in frame.f_globals
            if names.needs_concrete_values or has_builtin_type:
                self._specialize_numbers(frame)

    def _on_builtin(self, frame: FrameType, called: Any) -> None:
        package, owner = package_of(frame), getattr(called, "__self__", None)
        if package in OURS:
            return
        if source := self.captures.opaque.get(id(owner)):
            if not isinstance(owner, np.random.Generator | np.random.RandomState):
                refuse_untrackable(source)
        elif called in (getattr, hasattr, setattr, vars, dir):
            if package not in LIBRARIES or package in _REFLECTIVE_LIBRARIES:
                self._traversal.follow_all()
                named = names_in(frame.f_code).attributes
                if called is hasattr or not _ARRAY_ATTRIBUTES.isdisjoint(named):
                    self._specialize_numbers(frame)
        elif _reaches_outside(called.__module__, called.__qualname__):
            if self._is_strict:
                raise _impure_call(called.__qualname__)
            self._specializer.may_be_impure = True
        elif not (package in LIBRARIES or is_library(type(owner) if is_bound(called) else called)):
            self._specializer.may_be_impure = True
            self._traversal.follow_all()  # C code reads what it likes, and knows no tracers.
            for found in list(self._specializer.inputs.values()):
                if found.is_captured and not found.tracer.is_array:
                    self._specializer.retrace(Hint.CONSTANT, found.source)

    def _specialize_numbers(self, frame: FrameType) -> None:
        """Ask for traced numbers to be constants, as this frame inspects its values' types."""
        captured = (x.tracer for x in self._specializer.inputs.values() if x.is_captured)
        local = trees.flatten([*frame.f_locals.values()])[0]
        tracers = [*captured, *(value for value in local if type(value) is Tracer)]
        self._trace.to_specialize += (tracer for tracer in tracers if tracer.form is ValueForm.WEAK)


@cache
def _reaches_outside(module: str | None, name: str) -> bool:
    return (module in _OUTSIDE and name not in _HARMLESS) or name in _CLOCKS


def _impure_call(name: str) -> Exception:
    if name == "urandom":
        return final_refusal(
            "A generator or an id that is made in a traced function would be the same at every "
            "call. Write scheduler.random.normal(...) or the like, or use a @scheduler.op."
        )
    return final_refusal(
        f"`{name}` would be called only as the function is traced, and not at each call. "
        "Call it in a @scheduler.op, or pass what it gives as an argument."
    )
