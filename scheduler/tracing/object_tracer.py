"""What a traced function gets in place of a Python object, which only ops can look into.

On an edge an object is a `Tracer` whose dtype is OBJECT. The user's code never sees that one, as it
would answer to names such as `shape`. It sees an `ObjectTracer`, which refuses every use.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from devices.dtypes import OBJECT
from scheduler.tracing.objects import OURS
from scheduler.tracing.scope import current_scope, package_of, this_thread
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import output_of

_IN_AN_OP = "Do that in a @scheduler.op, which gets the object itself."
_TO_AN_ARRAY = "Have an op with `returns=scheduler.Spec(...)` make an array of it."
TO_BRANCH = (
    'Test it in an op with `returns=scheduler.Spec("bool", ())`, and give that to scheduler.cond.'
)
_OPERATORS = "add and divmod floordiv lshift matmul mod mul or pow rshift sub truediv xor".split()

# What each special method would have the object do, and what to write instead.
_USES = {
    ("be used as an array", _TO_AN_ARRAY): (
        *"abs array array_function array_ufunc complex float index int invert neg pos".split(),
        *(side + name for name in _OPERATORS for side in ("", "r")),
        "round",
    ),
    ("be tested by `if`, `while`, `and`, `or` or `not`", TO_BRANCH): ("bool",),
    ("be compared", TO_BRANCH): ("contains", "eq", "ge", "gt", "le", "lt", "ne"),
    ("be looped over or unpacked", _IN_AN_OP): ("iter", "len", "next", "reversed"),
    ("be indexed", _IN_AN_OP): ("delitem", "getitem", "setitem"),
    ("be changed", _IN_AN_OP): ("delattr", "setattr"),
    ("be called", _IN_AN_OP): ("call",),
    ("be a key of a dict or a set", _IN_AN_OP): ("hash",),
    ("be used by `with`", _IN_AN_OP): ("enter", "exit"),
    ("be copied or inspected", _IN_AN_OP): ("bytes", "copy", "dir", "fspath"),
}


class ObjectTracer:
    """A Python object of the graph that is being traced. It can only be passed on."""

    __slots__ = ("_parts",)

    def __init__(self, tracer: Tracer, label: str, advice: str) -> None:
        object.__setattr__(self, "_parts", (tracer, label, advice))

    def __getattribute__(self, name: str) -> Any:
        if name != "__class__":
            if name.startswith("__array"):  # NumPy is about to convert it.
                refuse(self, "be used as an array", _TO_AN_ARRAY)
            refuse(self, f"give its `{name}`")
        if not _is_harmless(sys._getframe(1)):
            refuse(self, "show its type, or be used as an array,", f"{_IN_AN_OP} {_TO_AN_ARRAY}")
        return ObjectTracer

    def __repr__(self) -> str:
        if not _is_harmless(sys._getframe(1)):
            refuse(self, "be put in a string")
        return "<traced object>"

    def __format__(self, spec: str) -> str:
        if not _is_harmless(sys._getframe(1)):
            refuse(self, "be put in a string")
        return repr(self)


def _refusing(use: str, advice: str) -> Callable[..., NoReturn]:
    return lambda self, /, *args, **kwargs: refuse(self, use, advice)


for _use, _names in _USES.items():
    for _name in _names:
        setattr(ObjectTracer, f"__{_name}__", _refusing(*_use))


def _is_harmless(asker: FrameType) -> bool:
    """Whether it is our own code that asks about an object, or `print`, or no trace at all."""
    while package_of(asker) == "abc" and asker.f_back:
        asker = asker.f_back
    observer = this_thread.scope and getattr(this_thread.scope.trace, "observer", None)
    return not observer or observer.is_printing or package_of(asker) in OURS


def refuse(value: ObjectTracer, use: str, advice: str = _IN_AN_OP) -> NoReturn:
    tracer, label, other_advice = object.__getattribute__(value, "_parts")
    output_of(tracer)  # This raises if the tracer has outlived its trace.
    raise tracer.refusal(
        f"{label} is a Python object that only the run has, so it can't {use} in a traced "
        f"function. {advice} {other_advice}".rstrip()
    )


def for_user(tracer: Tracer, label: str, *, may_be_none: bool = True, advice: str = "") -> Any:
    """What the user's code gets for a tensor. If that is an object, errors call it `label`."""
    if tracer.dtype != OBJECT:
        return tracer
    value = ObjectTracer(tracer, label, advice)
    current_scope().trace.observer.identity.add(value, may_be_none)
    return value


def unwrapped(value: Any) -> Any:
    """The Tracer behind an ObjectTracer. Any other value is given back."""
    return object.__getattribute__(value, "_parts")[0] if type(value) is ObjectTracer else value


def is_object(value: Any) -> bool:
    """Whether a value is a traced object, wrapped or not."""
    return type(tracer := unwrapped(value)) is Tracer and tracer.dtype == OBJECT
