"""Classify the objects that a function can capture, and read, write and copy their slots.

A *slot* is anywhere that an object holds another: an attribute, an item, or a cell's contents.
"""

import datetime
import functools
import gc
import inspect
import logging
import operator
import re
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    UnionType,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np

OURS = frozenset({"devices", "rendezvous", "scheduler"})
EVENT_LOOPS = frozenset({"anyio", "asyncio", "trio"})
# Their code is trusted to depend on its arguments alone, but for the calls that `observer` refuses.
LIBRARIES = sys.stdlib_module_names | OURS | EVENT_LOOPS | {"ml_dtypes", "numpy", "scipy"}

# A call of a cache or a weak reference is a look-up: with the same arguments, it can be repeated.
LOOKUPS = (functools._lru_cache_wrapper, weakref.ref)

DEFAULTS = ("__defaults__", "__kwdefaults__")  # The attributes in which a function holds them.

_VALUES = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, range, Enum, Decimal, Fraction),
    *(np.number, np.bool_, np.datetime64, np.dtype, PurePath, re.Pattern),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)
_STATELESS = (
    *(np.ufunc, type(np.sum), type(np.s_), type(np.r_), type(np.c_), type(np.mgrid), np.finfo),
    *(type(np.ogrid), GenericAlias, UnionType, slice),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(BaseException, logging.Logger, logging.LoggerAdapter),
)
_CONTAINERS = (OrderedDict, dict, list, deque, set)
_HEAP_TYPE, _IMMUTABLE = 1 << 9, 1 << 8  # Bits of a class's `__flags__`.
_BASES_WITHOUT_STATE = frozenset({"abc", "builtins", "collections.abc", "typing"})


class Item(NamedTuple):
    """A container's slot, as opposed to an attribute."""

    key: Any


# What an object holds, by an Item, an attribute's name,
# a descriptor of `__slots__`, or None for a cell's one slot.
Slots: TypeAlias = dict[Any, Any]


class Wrapper:
    """A callable of ours around the user's function, which a trace must see through."""

    __wrapped__: Callable[..., Any]

    def _around(self, function: Callable[..., Any]) -> Any:
        """The same wrapper around another function."""
        raise NotImplementedError


def top_package(module: object) -> str:
    return str(module).partition(".")[0]


def is_library(value: Any) -> bool:
    """Whether a class or a function belongs to one of the trusted LIBRARIES."""
    if type(value) is FunctionType:  # `wraps` changes its `__module__`, and not its globals.
        return top_package(value.__globals__.get("__name__")) in LIBRARIES
    owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
    module = getattr(value, "__module__", None) or getattr(owner, "__module__", "builtins")
    return top_package(module) in LIBRARIES


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A function that is written in C may have none.
        return inspect.signature(lambda *args, **kwargs: None)


def is_bound(value: Any) -> bool:
    """Whether a value is a bound method, of Python or of C."""
    is_method = issubclass(type(value), MethodType | BuiltinFunctionType | MethodWrapperType)
    return is_method and not isinstance(value.__self__, ModuleType | NoneType)


def is_immutable(value: Any) -> bool:
    """Whether a value never changes, so that any equal one would do in its place."""
    if issubclass(type(value), tuple | frozenset):
        return all(map(is_immutable, value))
    return issubclass(type(value), _VALUES)


def are_same(first: Any, second: Any) -> bool:
    """Whether two values are interchangeable. 1 and 1.0 are not, nor are 0.0 and -0.0."""
    if first is second:
        return True
    if type(first) is not type(second) or not is_immutable(first):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(are_same, first, second))
    is_inexact = isinstance(first, float | complex | np.inexact)
    return bool(repr(first) == repr(second) if is_inexact else first == second)


def is_stateless(value: Any) -> bool:
    """Whether a trace can depend only on an object's identity, as with a ufunc."""
    cls = type(value)
    if top_package(cls.__module__) in OURS:
        return not cls.__module__.startswith("scheduler.runtime")
    if cls is frozenset:
        return all(is_immutable(item) or isinstance(item, type) for item in value)
    is_code = inspect.isroutine(value) or inspect.isdatadescriptor(value)
    is_listed = cls is object or cls.__module__ == "typing" or issubclass(cls, _STATELESS)
    return is_listed or (is_code and cls not in LOOKUPS)


def possible_answers(lookup: Any) -> list[Any]:
    """All that a weak reference or a cached function may have given."""
    if isinstance(lookup, weakref.ref):
        return [lookup()]
    return [held for held in gc.get_referents(lookup) if held is not vars(lookup)]


def container_of(cls: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def is_transparent(cls: type) -> bool:
    """Whether all the state of a class's instances is in slots that `contents` finds."""
    if container_of(cls) or issubclass(cls, SimpleNamespace | CellType):
        return True
    is_ours = top_package(cls.__module__) in OURS | EVENT_LOOPS
    return not is_ours and all(map(_is_written_in_python, cls.__mro__[:-1]))


def _is_written_in_python(cls: type) -> bool:
    if cls.__module__ == "typing":  # Generic is written in C, and adds no state.
        return True
    is_made_in_c = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return bool(cls.__flags__ & _HEAP_TYPE) and not (cls.__flags__ & _IMMUTABLE or is_made_in_c)


def is_read_by_libraries(cls: type) -> bool:
    """Whether code that is not observed may use any attribute of a class's instances."""
    return any(is_library(b) and b.__module__ not in _BASES_WITHOUT_STATE for b in cls.__mro__)


def contents(obj: Any) -> Slots:
    """What an object holds now, read without running any of its own code."""
    cls = type(obj)
    if cls is CellType:
        with suppress(ValueError):  # The cell is empty.
            return {None: obj.cell_contents}
        return {}
    slots: Slots = {Item(key): value for key, value in _items(obj)}
    if cls.__dictoffset__:
        slots |= vars(obj).copy()
    for member in _members(cls) if cls is not FunctionType else ():
        with suppress(AttributeError):
            slots[member] = member.__get__(obj)
    return slots


def _items(obj: Any) -> Iterable[tuple[Any, Any]]:
    """A container's items, copied in one call, since other threads may change them."""
    if (base := container_of(type(obj))) is None:
        return ()
    if issubclass(base, dict):
        return list(base.items(obj))
    items = list(base.__iter__(obj))
    return dict.fromkeys(items).items() if base is set else enumerate(items)


def _members(cls: type) -> Iterator[MemberDescriptorType]:
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and name != "__dict__":
                yield member


def name_of_slot(slot: Any) -> str | None:
    """The slot's name if it is an attribute, or else None."""
    return slot if type(slot) is str else getattr(slot, "__name__", None)


def expression_of_slot(cls: type, slot: Any) -> tuple[str, Any, str]:
    """For a `Source`: the expression that reads a slot, its constant, and its label."""
    if type(slot) is Item:
        label = f"[{slot.key!r}]" if is_immutable(slot.key) else f"[{object.__repr__(slot.key)}]"
        if cls in _CONTAINERS:  # A subclass may compute its items.
            return "{0}[{1}]", slot.key, label
        return "{1}[0]({0}, {1}[1])", (container_of(cls).__getitem__, slot.key), label
    if slot is None:
        return "{0}.cell_contents", None, ""
    if type(slot) is str:
        return "{0}.__dict__[{1}]", slot, f".{slot}"
    return "{1}({0})", slot.__get__, f".{slot.__name__}"


def test_of_keys(cls: type, slots: Slots) -> tuple[str, Any] | None:
    """A guard's test that a container has the keys or the length that it has now."""
    keys = [slot.key for slot in slots if type(slot) is Item]
    if (base := container_of(cls)) is None:
        return None
    if base is set:
        return "{0} == {1}", set(keys)
    if issubclass(base, dict):
        return "[*{1}[0]({0})] == {1}[1]", (base.__iter__, keys)
    return "{1}[0]({0}) == {1}[1]", (base.__len__, len(keys))


def test_of_items(cls: type, items: Slots) -> tuple[str, Any]:
    """A guard's test that a container holds the immutable values that it holds now."""
    base = container_of(cls)
    values = base.values if issubclass(base, dict) else base.__iter__
    test = "[*{1}[0]({0})] == {1}[1] and [*map(type, {1}[0]({0}))] == {1}[2]"
    return test, (values, [*items.values()], [*map(type, items.values())])


def parts_of(value: Any) -> list[tuple[Any, str, Any, str]]:
    """The parts of a tuple, a partial or the like, each as the arguments of `Source.child`."""
    if isinstance(value, tuple):
        return [(item, "{0}[{1}]", n, f"[{n}]") for n, item in enumerate(value)]
    if isinstance(value, partial):
        return [
            (value.func, "{0}.func", None, ""),
            *((arg, "{0}.args[{1}]", n, f".args[{n}]") for n, arg in enumerate(value.args)),
            *((arg, "{0}.keywords[{1}]", k, f".{k}") for k, arg in value.keywords.items()),
        ]
    if isinstance(value, Wrapper):
        return [(value.__wrapped__, "{0}.__wrapped__", None, "")]
    if isinstance(value, MappingProxyType):
        return [(gc.get_referents(value)[0], "{1}({0})[0]", gc.get_referents, "")]
    owner = getattr(value, "__self__", None)
    parts = [("__self__", "self" if not is_library(type(owner)) else ""), ("__func__", "")]
    return [
        (getattr(value, n), f"{{0}}.{n}", None, label) for n, label in parts if hasattr(value, n)
    ]


def rebuilt(value: Any, parts: Sequence[Any]) -> Any:
    """An object like `value` that has these parts in place of `parts_of(value)`."""
    if all(new is old for new, (old, *_) in zip(parts, parts_of(value), strict=True)):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    if isinstance(value, partial):
        count = 1 + len(value.args)
        return partial(
            parts[0], *parts[1:count], **dict(zip(value.keywords, parts[count:], strict=True))
        )
    if isinstance(value, Wrapper):
        return value._around(parts[0])
    if isinstance(value, staticmethod | classmethod | MappingProxyType):
        return type(value)(parts[0])
    if type(value) is MethodType and type(parts[0]) is type(value.__self__):
        return MethodType(parts[1], parts[0])
    return partial(_call_method, parts[0], value.__name__)


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def function_like(
    function: Any, names: dict[str, Any], cells: tuple[CellType, ...], defaults: Mapping[str, Any]
) -> FunctionType:
    copy = FunctionType(function.__code__, names, function.__name__, None, cells)
    for name in ("__module__", "__qualname__", "__doc__", *DEFAULTS):
        setattr(copy, name, defaults.get(name, getattr(function, name)))
    vars(copy).update(vars(function))
    return copy


def blank(obj: Any) -> Any:
    """An empty object of the same class, made without calling its `__init__`."""
    cls = type(obj)
    if cls is CellType:
        return CellType()
    base = container_of(cls) or (SimpleNamespace if issubclass(cls, SimpleNamespace) else object)
    made = base.__new__(cls)
    if base is deque:
        deque.__init__(made, (), obj.maxlen)
    return made


def put(obj: Any, slot: Any, value: Any) -> None:
    if type(slot) is Item:
        base = container_of(type(obj))
        if base is set:
            set.add(obj, slot.key)
        elif base in (list, deque) and slot.key >= base.__len__(obj):
            base.append(obj, value)
        else:
            base.__setitem__(obj, slot.key, value)
    elif slot is None:
        obj.cell_contents = value
    elif type(slot) is str:
        vars(obj)[slot] = value
    else:
        slot.__set__(obj, value)


def remove(obj: Any, slot: Any) -> None:
    with suppress(LookupError, AttributeError, ValueError):  # The slot is empty already.
        if type(slot) is Item:
            base = container_of(type(obj))
            (set.remove if base is set else base.__delitem__)(obj, slot.key)
        elif slot is None:
            del obj.cell_contents
        elif type(slot) is str:
            del vars(obj)[slot]
        else:
            slot.__delete__(obj)


def empty(obj: Any) -> None:
    """Clear every slot, without hashing any key, which may have been emptied already."""
    if base := container_of(type(obj)):
        base.clear(obj)
    for slot in contents(obj):
        remove(obj, slot)
