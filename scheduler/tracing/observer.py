"""See which functions a trace runs, through Python's profiling hook.

Each function of the user's is shown to `Captures` before it starts. Calls of C code show what no
guard could watch: clocks, files, sockets and the system's randomness.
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
from scheduler.tracing.captures import Captures
from scheduler.tracing.holders import EVENT_LOOPS, LIBRARIES, OURS, is_bound, is_library
from scheduler.tracing.leaves import Mark
from scheduler.tracing.proxies import refuse_unwatchable
from scheduler.tracing.scope import Trace, final_refusal, package_of
from scheduler.tracing.tracer import Form, Tracer

# Nothing that these call can change a result.
_UNSEEN = OURS | {"bdb", "importlib", "logging", "pdb", "warnings"}
_SEEN_LIBRARIES = frozenset({"os"})  # For `getenv`.
_REFLECTIVE_LIBRARIES = frozenset({"copy", "dataclasses"})
_OUTSIDE = frozenset({"_io", "_socket", "io", "nt", "posix", "select", "time"})
_CLOCKS = frozenset({"date.today", "datetime.now", "datetime.today", "datetime.utcnow", "input"})
_HARMLESS = frozenset({"fspath", "sleep", "text_encoding"})
_ARRAY_ATTRIBUTES = frozenset("__array__ __iter__ __len__ dtype ndim shape size".split())
_BLOCKS = {
    getattr(cls, method).__code__: step
    for cls in (np.errstate, nullcontext)
    for method, step in (("__enter__", 1), ("__exit__", -1))
}


class Observer:
    def __init__(self, captures: Captures, trace: Trace, *, is_strict: bool) -> None:
        """Unless it `is_strict`, it lets a call to the outside pass: that may be made just once."""
        self._captures = captures
        self._trace = trace
        self._is_strict = is_strict
        self._skipped: FrameType | None = None
        self._builtin: Any = None  # The C function that is running.
        self.on_enter: Callable[[FrameType], None] | None = None

    @property
    def is_printing(self) -> bool:
        skipped = self._skipped and package_of(self._skipped)
        return self._builtin is print or skipped in _UNSEEN - OURS

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the user's code, from ours."""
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
            self._captures.keep_twins_alike()
        else:
            self._trace.harmless_blocks += _BLOCKS[frame.f_code]
            if _BLOCKS[frame.f_code] > 0 and package_of(frame.f_back or frame) not in LIBRARIES:
                _refuse_raising(frame)

    def _on_call(self, frame: FrameType) -> None:
        package = package_of(frame)
        # In a notebook, `print` runs Python code that uses sockets and locks.
        if package in _UNSEEN or self._builtin is print or frame.f_code.co_name == "__del__":
            self._skipped = frame
            self._captures.leaves.is_doubtful |= package == "importlib" and _is_of_draws(frame)
        elif package in EVENT_LOOPS:
            raise _varies(f"{package}.{frame.f_code.co_name}")
        elif package not in LIBRARIES or package in _SEEN_LIBRARIES:
            checkpoint()
            self._captures.enter(frame)
            self._captures.keep_twins_alike()
            if self.on_enter:
                self.on_enter(frame)
            names = names_in(frame.f_code)
            if names.needs_real_values or (
                "type" in names.globals and "type" not in frame.f_globals
            ):
                self._need_numbers(frame)

    def _on_builtin(self, frame: FrameType, called: Any) -> None:
        package, owner = package_of(frame), getattr(called, "__self__", None)
        if package in OURS:
            return
        if place := self._captures.opaque.get(id(owner)):
            if not isinstance(owner, np.random.Generator | np.random.RandomState):
                refuse_unwatchable(place)
        elif called in (getattr, hasattr, setattr, vars, dir):
            if package not in LIBRARIES or package in _REFLECTIVE_LIBRARIES:
                self._captures.follow_all()
                named = names_in(frame.f_code).attributes
                if called is hasattr or not _ARRAY_ATTRIBUTES.isdisjoint(named):
                    self._need_numbers(frame)
        elif _reaches_outside(called.__module__, called.__qualname__):
            if self._is_strict:
                raise _varies(called.__qualname__)
            self._captures.leaves.is_doubtful = True
        elif package not in LIBRARIES and not is_library(
            type(owner) if is_bound(called) else called
        ):
            self._captures.leaves.is_doubtful = True
            self._captures.follow_all()  # C code reads what it likes, and knows no tracers.
            for found in list(self._captures.leaves.inputs.values()):
                if found.is_captured and found.tracer.form is not Form.ARRAY:
                    self._captures.leaves.retrace(Mark.CONSTANT, found.place)

    def _need_numbers(self, frame: FrameType) -> None:
        """This code asks what its values are, in a way that a traced number can't answer."""
        captured = (x.tracer for x in self._captures.leaves.inputs.values() if x.is_captured)
        local = trees.flatten([*frame.f_locals.values()])[0]
        tracers = [*captured, *(value for value in local if type(value) is Tracer)]
        self._trace.wanted += (tracer for tracer in tracers if tracer.form is Form.WEAK)


def _is_of_draws(frame: FrameType) -> bool:
    """NumPy imports its `random` at first use, too late for its generator to be watched."""
    return frame.f_locals.get("name") == "numpy.random"


@cache
def _reaches_outside(module: str | None, name: str) -> bool:
    return (module in _OUTSIDE and name not in _HARMLESS) or name in _CLOCKS


def _varies(name: str) -> Exception:
    if name == "urandom":
        return final_refusal(
            "A generator or an id that is made in a traced function would be the same at every "
            "call. Write scheduler.random.normal(...) or the like, or use a @scheduler.op."
        )
    return final_refusal(
        f"`{name}` would be called only as the function is traced, and not at each call. "
        "Call it in a @scheduler.op, or pass what it gives as an argument."
    )


def _refuse_raising(frame: FrameType) -> None:
    if frame.f_code is np.errstate.__enter__.__code__ and "raise" in np.geterr().values():
        raise final_refusal(
            "np.errstate can't make a traced operation raise. Test its result with np.isfinite."
        )
