"""What a trace reads besides its arguments: the variables, attributes and items that it reaches.

Python has no hook for reading a variable, and `w * 2` involves no tracer. So a trace runs on
*stand-ins*: a copy of the function, whose cells and globals lead through copies of the user's
objects to a tracer in place of each array. Every value on the way gets a `Place` and a test, from
which the trace's guard is written. Writes go to the copies, where `changes` finds them.

Only what the running code names is followed: the observer calls `enter` as each function starts.
Some code can't be copied, such as a property's. What that reaches is *real*: the user's own object,
watched where it is. A real array is a constant of the trace, which the guard compares each time.
"""

import gc
import inspect
import logging
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from scheduler.tracing import holders, proxies
from scheduler.tracing.bytecode import names_in
from scheduler.tracing.holders import Item, Slots, Wrapper, is_library, is_value
from scheduler.tracing.leaves import Leaves, Mark
from scheduler.tracing.places import Place
from scheduler.tracing.watched import Watched

MAX_ITEMS_COPIED = 64  # Of a larger container, only the items that are looked up are watched.

_REFLECTION = frozenset(
    {"__dict__", "attrgetter", "format_map", "getattr", "hasattr", "methodcaller"}
)
_FIXED_PACKAGES = frozenset({"math", "numpy", "scheduler", "scipy"})
_METHODS = (FunctionType, Wrapper, staticmethod, classmethod)
_COMPOSITES = (tuple, partial, MappingProxyType, *_METHODS[1:])


class Captures:
    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves
        self.roots: list[Place] = []
        self.aliases: list[tuple[Place, Place]] = []
        self.distinct: list[Place] = []  # No two of these may come to hold one object.
        self.watched: list[Watched] = []
        self.stands_for: dict[int, Place] = {}  # By a stand-in's id.
        self.opaque: dict[int, Place] = {}  # Real objects that can't be looked into, by their ids.
        self.lines: dict[str, str] = {}  # For each name, where it is written, or else first read.
        self.globals: dict[int, Watched] = {}  # By the id of the dict that code runs with.
        self._met: dict[tuple[int, bool], tuple[Place, Any]] = {}
        self._namespaces: dict[tuple[int, bool], Watched] = {}
        self._unopened: deque[tuple[Watched, Iterable[Any]]] = deque()
        self._with_attributes: dict[Watched, None] = {}
        self._classes: set[type] = set()
        self._methods: dict[CodeType, list[tuple[type, str, FunctionType]]] = defaultdict(list)
        self._inner_codes: set[CodeType] = set()  # Of the functions that the trace itself makes.
        self._real_codes: set[CodeType] = set()
        self._objects: dict[int, Watched] = {}
        self._twins: list[tuple[Watched, Watched]] = []  # A copy and the real one, both in use.
        self._tests_identity = self._matches = False
        self._entered: set[tuple[CodeType, int]] = set()
        self._attributes: set[str] = set()
        self._evaluated: dict[int, Any] = {}  # Dicts that the trace made, to be `eval`'s globals.
        self._imports: set[str] = set()
        self._lookups: list[Place] = []  # Real ones, whose calls are not seen.
        self._is_reflective = False

    def function(self, function: Callable[..., Any]) -> Any:
        """The stand-in for the function that is traced."""
        self.roots.append(root := Place(function, ("function",), "", None, None, "function"))
        return self.stand_in(root)

    def stand_in(self, place: Place) -> Any:
        """What the trace is given for the value in a place."""
        given = self._reach(place)
        self._settle()
        return given

    def given(self, value: Any, label: str) -> None:
        """Watch what the trace can reach through a value that it uses as it is."""
        if isinstance(value, type):
            self._expose(value, value.__name__)
        elif isinstance(value, tuple | frozenset):
            for item in (*value, *([type(value)] if not is_library(type(value)) else ())):
                self.given(item, label)
        elif not is_library(type(value)) and (id(value), True) not in self._met:
            self._met[id(value), True] = (root := self._root(value, label, is_real=True)), value
            self._watch(root, value, holders.contents(value))

    def keep_twins_alike(self) -> None:
        """Code that can't be copied uses the real one, so neither may miss a write to the other."""
        for copy, real in self._twins:
            if not copy.agrees_with(real):
                self.leaves.ask(Mark.REAL, copy.place)

    def is_real(self, value: Any) -> bool:
        return (id(value), True) in self._met

    def enter(self, frame: FrameType) -> None:
        """Follow the names in a function of the user's, which is about to run."""
        code, names = frame.f_code, frame.f_globals
        if (code, id(names)) in self._entered:
            return
        self._entered.add((code, id(names)))
        used = names_in(code)
        read, written = (
            {name: f"{code.co_filename}:{line}" for name, line in lines.items()}
            for lines in (used.lines, used.written)
        )
        self.lines = read | self.lines | written
        self._imports |= used.imports
        self._inner_codes.update(c for c in code.co_consts if type(c) is CodeType)
        self._tests_identity |= "IS_OP" in used.operations
        self._matches |= not used.operations.isdisjoint({"MATCH_MAPPING", "MATCH_SEQUENCE"})
        if id(names) not in self.globals and "__name__" not in names and code.co_name == "<module>":
            self._evaluated[id(names)] = names
        if id(names) not in self._evaluated:
            self._open_globals(code, names)
        if "type" in used.globals or "__class__" in used.attributes:
            for cls in list(self._classes):
                self._expose(cls, cls.__name__)
        if new := used.attributes - self._attributes:
            self._attributes |= new
            self._unopened += ((watched, new) for watched in self._with_attributes)
        if not _REFLECTION.isdisjoint(used.attributes | used.globals):
            self.follow_all()
        self._settle()

    def _open_globals(self, code: CodeType, names: dict[str, Any]) -> None:
        used = names_in(code).globals
        namespace = self.globals.get(id(names)) or self._globals(names, is_real=True)
        self._unopened.append((namespace, [*names] if "globals" in used else used))
        if namespace.place.is_real:
            self._watch_real_function(code)
            return
        for name, stand_in in proxies.builtins_for(self).items():
            if name in used and name not in names:
                namespace.give(name, stand_in)

    def _watch_real_function(self, code: CodeType) -> None:
        """A frame doesn't lead to its function's cells, but its class or the collector does."""
        for base, name, method in self._methods.get(code, ()):
            self._expose(method, "")
            namespace = self._namespace(base, vars(base), base.__name__, is_real=True)
            self._unopened.append((namespace, [name]))
        is_known = code in self._methods or code in self._inner_codes or code in self._real_codes
        if code.co_freevars and not is_known:
            for function in gc.get_referrers(code):
                if type(function) is FunctionType and id(function) not in self.stands_for:
                    self._expose(function, "")

    def follow_all(self) -> None:
        """The code computes names, so it may use any attribute."""
        if not self._is_reflective:
            self._is_reflective = True
            self._unopened += ((w, self._names_for(w)) for w in self._with_attributes)
            self._settle()

    def finish(self) -> None:
        """Watch what was imported on the way, and the attributes that were looked for in vain."""
        for name in self._imports & sys.modules.keys():
            self._expose(sys.modules[name], name)
        for place in self.leaves.large if self._matches else ():
            self.leaves.ask(Mark.WHOLE, place)
        if self._tests_identity:
            met = (place for place, _ in self._met.values() if not place.is_real)
            self.distinct = [place for place in met if isinstance(place.value, np.ndarray)]
        for place in self._lookups:
            place.require_itself()
            for answer in holders.possible_answers(place.value):
                self._expose(answer, place.label)
        self._settle()
        classes = (watched for watched in self._namespaces.values() if watched.owner)
        for watched in {*self._with_attributes, *classes}:
            if watched.is_namespace or type(watched.used).__dictoffset__:
                names = "{0}" if watched.is_namespace else "{0}.__dict__"
                own = {slot for slot in watched.found if type(slot) is str}
                test = f"len({names}) == {{1}}[0]"
                if watched.is_namespace or not self._is_reflective:
                    test += f" or {{1}}[1].isdisjoint({names})"
                watched.place.require(test, (len(own), self._attributes - own))

    def close(self) -> None:
        """Copies and places form cycles, which would keep the user's arrays past their time."""
        for watched in (watched for watched in self.watched if not watched.place.is_real):
            holders.empty(watched.used)
        while self.roots:
            self.roots += (place := self.roots.pop()).children
            place.children = []
        vars(self).clear()

    # From a place to what the trace is given for it.

    def _root(self, value: Any, label: str, *, is_real: bool) -> Place:
        self.roots.append(Place(value, (id(value),), label, None, None, "{1}", value, is_real))
        return self.roots[-1]

    def _expose(self, value: Any, label: str) -> None:
        if not self.is_real(value):
            self._reach(self._root(value, label, is_real=True))

    def _reach(self, place: Place) -> Any:
        value, cls = place.value, type(place.value)
        if is_value(value) and not (issubclass(cls, tuple) and self.leaves.varies(place)):
            if not place.is_fixed:
                self.given(value, place.label)
            return self.leaves.value(place)
        place.is_real |= self.leaves.is_marked(Mark.REAL, place) or hasattr(cls, "__del__")
        if cls is FunctionType:
            place.is_real |= (Mark.REAL, id(value.__globals__)) in self.leaves.marks
        if (key := (id(value), place.is_real)) in self._met:
            first, given = self._met[key]
            if place.is_fixed or first.is_fixed or not first.parent:
                place.require_itself()
            else:
                self.aliases.append((first, place))
            return given
        given = self.leaves.array(place) if issubclass(cls, np.ndarray) else self._make(place)
        self._met[key] = place, given
        if issubclass(cls, np.ndarray) and value.dtype == object:
            for item in (item for item in value.flat if not is_value(item)):
                self._expose(item, place.label)
        if given is not value:
            self.stands_for[id(given)] = place
        return given

    def _make(self, place: Place) -> Any:
        value, cls = place.value, type(place.value)
        if cls is FunctionType and not is_library(value):
            return self._function(place)
        if issubclass(cls, _COMPOSITES) or holders.is_bound(value):
            return self._composite(place)
        if issubclass(cls, ModuleType | type) or holders.is_stateless(value):
            place.require_itself()
            return self._unique(place)
        place.require("type({0}) is {1}", cls)
        if cls in holders.LOOKUPS:
            self._lookups += [place] if place.is_real else []
            return value if place.is_real else proxies.remembering(place, self)
        if not holders.is_transparent(cls):
            if not place.is_real:
                return proxies.unwatchable(place)
            self.opaque[id(value)] = place
            return value
        is_large = cls in (dict, list, set) and len(value) > MAX_ITEMS_COPIED
        if is_large and not (place.is_real or self.leaves.is_marked(Mark.WHOLE, place)):
            self.leaves.large.append(place)
            return proxies.by_item(place, self)
        return self._object(place)

    def _unique(self, place: Place) -> Any:
        """A module, a class, or something that has no state."""
        value = place.value
        if isinstance(value, ModuleType):
            own = self._root(value, place.label, is_real=place.is_real)
            own.is_fixed = holders.package_of(value.__name__) in _FIXED_PACKAGES
            if not place.is_real:
                return proxies.by_attribute(own, self)
            namespace = self._globals(vars(value), is_real=True)
            namespace.place.is_fixed, namespace.place.label = own.is_fixed, place.label
            self._follow(namespace)
        elif isinstance(value, type):
            for base in self._bases(value):
                self._follow(self._namespace(base, vars(base), base.__name__, is_real=True))
        elif isinstance(value, logging.Logger | logging.LoggerAdapter):
            place.require("{0}.getEffectiveLevel() == {1}", value.getEffectiveLevel())
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._is_reflective = True
            self._unopened += ((w, self._names_for(w)) for w in self._with_attributes)
        elif (
            inspect.isroutine(value)
            and holders.package_of(type(value).__module__) not in holders.OURS
        ):
            self.leaves.is_doubtful |= not is_library(value)
            if inner := getattr(value, "__wrapped__", None):  # It calls that, and not a copy.
                self._expose(inner, place.label)
        return value

    def _function(self, place: Place) -> Any:
        copy = function = place.value
        code = function.__code__
        place.require("{0}.__code__ is {1}", code)
        named = enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = [self._reach(place.child(c, "{0}.__closure__[{1}]", n, v)) for n, (v, c) in named]
        parts = {
            name: self._reach(place.child(part, f"{{0}}.{name}"))
            for name in ("__defaults__", "__kwdefaults__")
            if (part := getattr(function, name))
        }
        if place.is_real:
            self._real_codes.add(code)
        is_a_method = any(name == code.co_name for _, name, _ in self._methods.get(code, ()))
        if (id(function), not place.is_real) in self._met and not is_a_method:
            self.leaves.ask(Mark.REAL, place)  # Or `is` would tell the two apart.
        if not place.is_real:
            names = self._globals(function.__globals__, is_real=False).used
            copy = holders.function_like(function, names, tuple(cells), parts)
        if vars(function):
            self._watch(place, copy, vars(function).copy())
        return copy

    def _composite(self, place: Place) -> Any:
        """One that gets its parts as it is made."""
        value, cls = place.value, type(place.value)
        place.require("type({0}) is {1}", cls)
        if isinstance(value, tuple):
            place.require("len({0}) == {1}", len(value))
        elif isinstance(value, partial):
            place.require("(len({0}.args), *{0}.keywords) == {1}", holders.arity(value))
        elif inspect.isbuiltin(value):
            place.require("{0}.__name__ == {1}", value.__name__)
        if isinstance(value, tuple) and not is_library(cls):
            self._expose(cls, cls.__name__)
        parts = [self._reach(place.child(*part)) for part in holders.parts_of(value)]
        return value if place.is_real else holders.rebuilt(value, parts)

    def _object(self, place: Place) -> Any:
        value, cls = place.value, type(place.value)
        found = holders.contents(value)
        is_met_both_ways = (id(value), not place.is_real) in self._met
        if is_met_both_ways and not (holders.container_of(cls) or is_library(cls)):
            self.leaves.ask(Mark.REAL, place)  # Or `is` would tell the two apart.
        if test := holders.test_of_keys(cls, found):
            place.require(*test)
        used = value if place.is_real else holders.blank(value)
        self._met[id(value), place.is_real] = place, used
        if not place.is_real:
            found = {self._with_key_stood_in(slot): held for slot, held in found.items()}
            for slot, held in found.items():
                holders.put(used, slot, held)
        self._watch(place, used, found)
        return used

    def _with_key_stood_in(self, slot: Any) -> Any:
        if type(slot) is not Item or is_value(slot.key):
            return slot
        return Item(self._reach(self._root(slot.key, "a key", is_real=False)))

    # Slots.

    def _watch(self, place: Place, used: Any, found: Slots) -> None:
        self._add(watched := Watched(place, used, found), place.value)
        cls = type(place.value)
        items = {slot: held for slot, held in found.items() if not holders.name_of_slot(slot)}
        if holders.container_of(cls) is set:
            items = {}
        elif len(items) > MAX_ITEMS_COPIED and all(map(is_value, items.values())):
            place.require(*holders.test_of_items(cls, items))
            items = {}
        self._unopened.append((watched, items))
        if cls not in (CellType, dict, list, set):
            self._bases(cls)
            self._follow(watched)

    def _follow(self, watched: Watched) -> None:
        """Open the attributes that code has named, and later those that more code names."""
        if watched not in self._with_attributes:
            self._with_attributes[watched] = None
            self._unopened.append((watched, self._names_for(watched)))

    def _names_for(self, watched: Watched) -> set[str]:
        cls = type(watched.place.value)
        if watched.is_namespace or cls is FunctionType:
            return self._attributes.copy()
        if not (self._is_reflective or holders.is_read_by_libraries(cls)):
            return self._attributes.copy()
        return self._attributes | {*filter(None, map(holders.name_of_slot, watched.found))}

    def _globals(self, names: dict[str, Any], *, is_real: bool) -> Watched:
        namespace = self._namespace(names, names, "", is_real=is_real)
        return self.globals.setdefault(id(namespace.used), namespace)

    def _namespace(self, owner: Any, names: Any, label: str, *, is_real: bool) -> Watched:
        if (key := (id(owner), is_real)) not in self._namespaces:
            place = self._root(names, label, is_real=is_real)
            cls = owner if isinstance(owner, type) else None
            place.path, used = (id(owner),), names if is_real else names.copy()
            self._namespaces[key] = Watched(place, used, used.copy(), True, cls)
            self._add(self._namespaces[key], owner)
        return self._namespaces[key]

    def _add(self, watched: Watched, owner: Any) -> None:
        self.watched.append(watched)
        twin = self._objects.setdefault(id(owner), watched)
        if twin is not watched and not watched.owner:
            self._twins.append((twin, watched) if watched.place.is_real else (watched, twin))

    def _bases(self, cls: type) -> list[type]:
        """Those that the user wrote."""
        bases = [base for base in cls.__mro__ if not is_library(base)]
        for base in set(bases) - self._classes:
            self._classes.add(base)
            for name, item in list(vars(base).items()):
                for function in _functions_in(item):
                    self._methods[function.__code__].append((base, name, function))
        return bases

    def _settle(self) -> None:
        while self._unopened:  # Not recursion: objects may form long chains, and cycles.
            watched, slots = self._unopened.popleft()
            for slot in slots:
                self._open(watched, watched.members.get(slot, slot))

    def _open(self, watched: Watched, slot: Any) -> None:
        if slot in watched.opened:
            return
        watched.opened[slot] = None
        if slot in watched.found:
            place = watched.opened[slot] = self.place_of(watched, slot)
            given = self._reach(place)
            if given is not place.value:
                watched.give(slot, given)
        elif type(slot) is str and not watched.is_namespace and slot[:2] != "__":
            self._inherit(watched, slot)

    def place_of(self, watched: Watched, slot: Any) -> Place:
        value = watched.found.get(slot)
        if watched.is_namespace:
            return watched.place.child(value, "{0}[{1}]", slot, f".{slot}")
        if type(slot) is Item and id(slot.key) in self.stands_for:
            slot = Item(self.stands_for[id(slot.key)].value)
        return watched.place.child(value, *holders.source_of_slot(type(watched.used), slot))

    def _inherit(self, watched: Watched, name: str) -> None:
        """A copy is of the user's own class, so it holds its own copies of what that defines."""
        cls = type(watched.used)
        is_real = watched.place.is_real or not cls.__dictoffset__
        for base in cls.__mro__:
            if not is_library(base):
                namespace = self._namespace(base, vars(base), base.__name__, is_real=is_real)
            if name in vars(base):
                break
        if name not in vars(base) or is_library(base):
            return
        self._open(namespace, name)
        found, given = namespace.found[name], namespace.given[name]
        if isinstance(found, classmethod):
            self._expose(cls, cls.__name__)
        if type(found) is holders.LOOKUPS[0] and given is not found:
            watched.give(name, MethodType(given, watched.used))
        elif given is not found:
            is_method = isinstance(found, _METHODS)
            watched.give(name, given.__get__(watched.used, cls) if is_method else given)


def _functions_in(item: Any) -> Iterator[FunctionType]:
    """Those that a class's attribute may run."""
    if isinstance(item, property):
        parts = [item.fget, item.fset]
    elif isinstance(item, cached_property):
        parts = [item.func]
    elif isinstance(item, _METHODS[1:]):
        parts = [part for part, *_ in holders.parts_of(item)]
    else:
        parts = [item]
    return (part for part in parts if type(part) is FunctionType)
