"""Closure traversal: follow the variables, attributes and items that a traced function reaches.

Python has no hook for reading a variable, and `w * 2` involves no tracer. So a trace runs on
*stand-ins*: a copy of the function, whose cells and globals lead through copies of the user's
objects to a tracer in place of each array. Every value on the way gets a `Source` and a test, from
which the trace's guard is written. Writes go to the copies, where `mutations` finds them.

Only what the running code names is followed: the observer calls `enter` as each function starts.
Some code can't be copied, such as a property's. That code is given the user's *original* objects,
which are tracked where they are. An original array is a constant, which the guard compares.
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

from scheduler.tracing import objects, proxies
from scheduler.tracing.bytecode import names_in
from scheduler.tracing.captures import Captures, TrackedObject
from scheduler.tracing.guards import Source
from scheduler.tracing.objects import Item, Slots, Wrapper, is_immutable, is_library, top_package
from scheduler.tracing.specialization import Hint

MAX_ITEMS_COPIED = 64  # Of a larger container, only the items that are looked up are tracked.

_REFLECTION = frozenset(
    {"__dict__", "attrgetter", "format_map", "getattr", "hasattr", "methodcaller"}
)
_TRUSTED_PACKAGES = frozenset({"math", "numpy", "scheduler", "scipy"})
_METHODS = (FunctionType, Wrapper, staticmethod, classmethod)
_COMPOSITES = (tuple, partial, MappingProxyType, *_METHODS[1:])


class ClosureTraversal:
    """Make the stand-ins for one attempt at a trace, and record them in its `Captures`."""

    def __init__(self, captures: Captures) -> None:
        self.captures, self.specializer = captures, captures.specializer
        # The slots that are waiting to be followed, and the objects whose attributes may be next.
        self._pending: deque[tuple[TrackedObject, Iterable[Any]]] = deque()
        self._with_attributes: dict[TrackedObject, None] = {}
        # What has been reached so far.
        self._namespaces: dict[tuple[int, bool], TrackedObject] = {}
        self._classes: set[type] = set()
        self._methods: dict[CodeType, list[tuple[type, str, FunctionType]]] = defaultdict(list)
        self._known_codes: set[CodeType] = set()  # Of functions whose cells need not be searched.
        self._lookups: list[Source] = []  # Original caches and weak references.
        # What the code that has run so far does.
        self._entered: set[tuple[CodeType, int]] = set()
        self._attributes: set[str] = set()
        self._imports: set[str] = set()
        self._evaluated: dict[int, Any] = {}  # Dicts that the trace made, to be `eval`'s globals.
        self._tests_identity = self._matches = self._is_reflective = False

    def function(self, function: Callable[..., Any]) -> Any:
        """The stand-in for the function that is traced."""
        root = Source(function, ("function",), "", None, None, "function")
        self.captures.roots.append(root)
        return self.stand_in(root)

    def stand_in(self, source: Source) -> Any:
        """What the trace is given for the value at a source."""
        given = self._visit(source)
        self._follow_pending()
        return given

    def track_immutable(self, value: Any, label: str) -> None:
        """Track what is reached through a class or an immutable value, like an enum's fields."""
        if isinstance(value, type):
            self._track_original(value, value.__name__)
        elif isinstance(value, tuple | frozenset):
            for item in (*value, *([type(value)] if not is_library(type(value)) else ())):
                self.track_immutable(item, label)
        elif not is_library(type(value)) and not self.captures.is_original(value):
            root = self.captures.add_root(value, label, is_original=True)
            self.captures.visited[id(value), True] = root, value
            self._track(root, value, objects.contents(value))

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
        self.captures.lines = read | self.captures.lines | written
        self._imports |= used.imports
        self._known_codes.update(c for c in code.co_consts if type(c) is CodeType)
        self._tests_identity |= "IS_OP" in used.operations
        self._matches |= not used.operations.isdisjoint({"MATCH_MAPPING", "MATCH_SEQUENCE"})
        is_eval = code.co_name == "<module>" and "__name__" not in names
        if is_eval and id(names) not in self.captures.globals:
            self._evaluated[id(names)] = names
        if id(names) not in self._evaluated:
            self._open_globals(code, names)
        if "type" in used.globals or "__class__" in used.attributes:
            for cls in list(self._classes):
                self._track_original(cls, cls.__name__)
        if new := used.attributes - self._attributes:
            self._attributes |= new
            self._pending += ((tracked, new) for tracked in self._with_attributes)
        if not _REFLECTION.isdisjoint(used.attributes | used.globals):
            self.follow_all()
        self._follow_pending()

    def _open_globals(self, code: CodeType, names: dict[str, Any]) -> None:
        used = names_in(code).globals
        namespace = self.captures.globals.get(id(names)) or self._globals(names, is_original=True)
        self._pending.append((namespace, [*names] if "globals" in used else used))
        if namespace.source.is_original:
            self._track_original_function(code)
            return
        for name, stand_in in proxies.builtins_for(self.captures).items():
            if name in used and name not in names:
                namespace.give(name, stand_in)

    def _track_original_function(self, code: CodeType) -> None:
        """Find a running function, to track its cells. A frame doesn't lead to it."""
        for base, name, method in self._methods.get(code, ()):
            self._track_original(method, "")
            namespace = self._namespace(base, is_original=True)
            self._pending.append((namespace, [name]))
        if code.co_freevars and code not in self._methods and code not in self._known_codes:
            for function in gc.get_referrers(code):
                if type(function) is FunctionType and id(function) not in self.captures.stand_ins:
                    self._track_original(function, "")

    def follow_all(self) -> None:
        """Follow every attribute from now on, since the code computes their names."""
        if not self._is_reflective:
            self._become_reflective()
            self._follow_pending()

    def _become_reflective(self) -> None:
        self._is_reflective = True
        self._pending += ((tracked, self._names_for(tracked)) for tracked in self._with_attributes)

    def finish(self) -> None:
        """Track what was imported on the way, and guard the attributes that were not found."""
        for name in self._imports & sys.modules.keys():
            self._track_original(sys.modules[name], name)
        for source in self.specializer.large if self._matches else ():
            self.specializer.ask(Hint.COPY_WHOLE, source)
        if self._tests_identity:
            copied = (s for s, _ in self.captures.visited.values() if not s.is_original)
            self.captures.distinct = [s for s in copied if isinstance(s.value, np.ndarray)]
        for source in self._lookups:
            source.require_identity()
            for answer in objects.possible_answers(source.value):
                self._track_original(answer, source.label)
        self._follow_pending()
        classes = (tracked for tracked in self._namespaces.values() if tracked.owner)
        for tracked in {*self._with_attributes, *classes}:
            if tracked.is_namespace or type(tracked.used).__dictoffset__:
                names = "{0}" if tracked.is_namespace else "{0}.__dict__"
                own = {slot for slot in tracked.found if type(slot) is str}
                test = f"len({names}) == {{1}}[0]"
                if tracked.is_namespace or not self._is_reflective:
                    test += f" or {{1}}[1].isdisjoint({names})"
                tracked.source.require(test, (len(own), self._attributes - own))

    # From a source to what the trace is given for it.

    def _track_original(self, value: Any, label: str) -> None:
        if not self.captures.is_original(value):
            self._visit(self.captures.add_root(value, label, is_original=True))

    def _visit(self, source: Source) -> Any:
        """The stand-in or the original. An object that is reached twice gets one stand-in."""
        value, cls = source.value, type(source.value)
        if is_immutable(value) and not (issubclass(cls, tuple) and self.specializer.varies(source)):
            if not source.is_trusted:
                self.track_immutable(value, source.label)
            return self.specializer.value(source)
        if self.specializer.has_hint(Hint.ORIGINAL, source) or hasattr(cls, "__del__"):
            source.is_original = True
        if cls is FunctionType:
            source.is_original |= (Hint.ORIGINAL, id(value.__globals__)) in self.specializer.hints
        if (key := (id(value), source.is_original)) in self.captures.visited:
            first, given = self.captures.visited[key]
            if source.is_trusted or first.is_trusted or not first.parent:
                source.require_identity()
            else:
                self.captures.aliases.append((first, source))
            return given
        is_array = issubclass(cls, np.ndarray)
        given = self.specializer.array(source) if is_array else self._make_stand_in(source)
        self.captures.visited[key] = source, given
        if is_array and value.dtype == object:
            for item in (item for item in value.flat if not is_immutable(item)):
                self._track_original(item, source.label)
        if given is not value:
            self.captures.stand_ins[id(given)] = source
        return given

    def _make_stand_in(self, source: Source) -> Any:
        value, cls = source.value, type(source.value)
        if cls is FunctionType and not is_library(value):
            return self._visit_function(source)
        if issubclass(cls, _COMPOSITES) or objects.is_bound(value):
            return self._visit_composite(source)
        if issubclass(cls, ModuleType | type) or objects.is_stateless(value):
            source.require_identity()
            return self._visit_singleton(source)
        source.require("type({0}) is {1}", cls)
        if cls in objects.LOOKUPS:
            self._lookups += [source] if source.is_original else []
            return value if source.is_original else proxies.by_call(source, self)
        if not objects.is_transparent(cls):
            if not source.is_original:
                return proxies.untrackable(source)
            self.captures.opaque[id(value)] = source
            return value
        is_large = cls in (dict, list, set) and len(value) > MAX_ITEMS_COPIED
        is_whole = source.is_original or self.specializer.has_hint(Hint.COPY_WHOLE, source)
        if is_large and not is_whole:
            self.specializer.large.append(source)
            return proxies.by_item(source, self)
        return self._visit_object(source)

    def _visit_singleton(self, source: Source) -> Any:
        """Visit a module, a class or a stateless object, which the guard tests by identity."""
        value = source.value
        if isinstance(value, ModuleType):
            own = self.captures.add_root(value, source.label, is_original=source.is_original)
            own.is_trusted = top_package(value.__name__) in _TRUSTED_PACKAGES
            if not source.is_original:
                return proxies.by_attribute(own, self)
            namespace = self._globals(vars(value), is_original=True)
            namespace.source.is_trusted, namespace.source.label = own.is_trusted, source.label
            self._follow_attributes(namespace)
        elif isinstance(value, type):
            for base in self._add_classes(value):
                self._follow_attributes(self._namespace(base, is_original=True))
        elif isinstance(value, logging.Logger | logging.LoggerAdapter):
            source.require("{0}.getEffectiveLevel() == {1}", value.getEffectiveLevel())
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._become_reflective()
        elif inspect.isroutine(value) and top_package(type(value).__module__) not in objects.OURS:
            self.specializer.may_be_impure |= not is_library(value)
            if inner := getattr(value, "__wrapped__", None):  # The wrapper calls the original.
                self._track_original(inner, source.label)
        return value

    def _visit_function(self, source: Source) -> Any:
        copy = function = source.value
        code = function.__code__
        source.require("{0}.__code__ is {1}", code)
        named = enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = [self._visit(source.child(c, "{0}.__closure__[{1}]", n, v)) for n, (v, c) in named]
        parts = {
            name: self._visit(source.child(part, f"{{0}}.{name}"))
            for name in objects.DEFAULTS
            if (part := getattr(function, name))
        }
        if source.is_original:
            self._known_codes.add(code)
        is_a_method = any(name == code.co_name for _, name, _ in self._methods.get(code, ()))
        if (id(function), not source.is_original) in self.captures.visited and not is_a_method:
            self.specializer.ask(Hint.ORIGINAL, source)  # `is` would tell the copy from it.
        if not source.is_original:
            names = self._globals(function.__globals__, is_original=False).used
            copy = objects.function_like(function, names, tuple(cells), parts)
        if vars(function):
            self._track(source, copy, vars(function).copy())
        return copy

    def _visit_composite(self, source: Source) -> Any:
        """Visit an object that gets its parts as it is made, such as a tuple or a bound method."""
        value, cls = source.value, type(source.value)
        source.require("type({0}) is {1}", cls)
        if isinstance(value, tuple):
            source.require("len({0}) == {1}", len(value))
        elif isinstance(value, partial):
            arity = (len(value.args), *value.keywords)
            source.require("(len({0}.args), *{0}.keywords) == {1}", arity)
        elif inspect.isbuiltin(value):
            source.require("{0}.__name__ == {1}", value.__name__)
        if isinstance(value, tuple) and not is_library(cls):
            self._track_original(cls, cls.__name__)
        parts = [self._visit(source.child(*part)) for part in objects.parts_of(value)]
        return value if source.is_original else objects.rebuilt(value, parts)

    def _visit_object(self, source: Source) -> Any:
        value, cls = source.value, type(source.value)
        found = objects.contents(value)
        is_used_both_ways = (id(value), not source.is_original) in self.captures.visited
        if is_used_both_ways and not (objects.container_of(cls) or is_library(cls)):
            self.specializer.ask(Hint.ORIGINAL, source)  # `is` would tell the copy from it.
        if test := objects.test_of_keys(cls, found):
            source.require(*test)
        used = value if source.is_original else objects.blank(value)
        self.captures.visited[id(value), source.is_original] = source, used
        if not source.is_original:
            found = {self._with_stand_in_key(slot): held for slot, held in found.items()}
            for slot, held in found.items():
                objects.put(used, slot, held)
        self._track(source, used, found)
        return used

    def _with_stand_in_key(self, slot: Any) -> Any:
        if type(slot) is not Item or is_immutable(slot.key):
            return slot
        return Item(self._visit(self.captures.add_root(slot.key, "a key", is_original=False)))

    # From a tracked object to the values in its slots.

    def _track(self, source: Source, used: Any, found: Slots) -> None:
        self.captures.add(tracked := TrackedObject(source, used, found), source.value)
        cls = type(source.value)
        items = {slot: held for slot, held in found.items() if not objects.name_of_slot(slot)}
        if objects.container_of(cls) is set:
            items = {}
        elif len(items) > MAX_ITEMS_COPIED and all(map(is_immutable, items.values())):
            source.require(*objects.test_of_items(cls, items))
            items = {}
        self._pending.append((tracked, items))
        if cls not in (CellType, dict, list, set):
            self._add_classes(cls)
            self._follow_attributes(tracked)

    def _follow_attributes(self, tracked: TrackedObject) -> None:
        """Follow the attributes that code has named, and later those that more code names."""
        if tracked not in self._with_attributes:
            self._with_attributes[tracked] = None
            self._pending.append((tracked, self._names_for(tracked)))

    def _names_for(self, tracked: TrackedObject) -> set[str]:
        cls = type(tracked.source.value)
        is_plain = not (tracked.is_namespace or cls is FunctionType)
        if not (is_plain and (self._is_reflective or objects.is_read_by_libraries(cls))):
            return self._attributes.copy()
        return self._attributes | {*filter(None, map(objects.name_of_slot, tracked.found))}

    def _globals(self, names: dict[str, Any], *, is_original: bool) -> TrackedObject:
        namespace = self._namespace(names, is_original=is_original)
        return self.captures.globals.setdefault(id(namespace.used), namespace)

    def _namespace(self, owner: Any, *, is_original: bool) -> TrackedObject:
        """Track a class's attributes, or a dict of globals."""
        if (key := (id(owner), is_original)) not in self._namespaces:
            cls = owner if isinstance(owner, type) else None
            names, label = (owner, "") if cls is None else (vars(cls), cls.__name__)
            source = self.captures.add_root(names, label, is_original=is_original)
            source.path, used = (id(owner),), names if is_original else names.copy()
            self._namespaces[key] = TrackedObject(source, used, used.copy(), True, cls)
            self.captures.add(self._namespaces[key], owner)
        return self._namespaces[key]

    def _add_classes(self, cls: type) -> list[type]:
        """Record the methods of the classes in an MRO that the user wrote, and return those."""
        bases = [base for base in cls.__mro__ if not is_library(base)]
        for base in set(bases) - self._classes:
            self._classes.add(base)
            for name, item in list(vars(base).items()):
                for function in _functions_in(item):
                    self._methods[function.__code__].append((base, name, function))
        return bases

    def _follow_pending(self) -> None:
        while self._pending:  # Not recursion: objects may form long chains, and cycles.
            tracked, slots = self._pending.popleft()
            # The order of a set of names would differ between processes, and so would the inputs'.
            for slot in sorted(slots) if isinstance(slots, set | frozenset) else slots:
                self._open(tracked, tracked.members.get(slot, slot))

    def _open(self, tracked: TrackedObject, slot: Any) -> None:
        if slot in tracked.opened:
            return
        tracked.opened[slot] = None
        if slot in tracked.found:
            source = tracked.opened[slot] = self.captures.source_of(tracked, slot)
            given = self._visit(source)
            if given is not source.value:
                tracked.give(slot, given)
        elif type(slot) is str and not tracked.is_namespace and slot[:2] != "__":
            self._inherit(tracked, slot)

    def _inherit(self, tracked: TrackedObject, name: str) -> None:
        """Put a class attribute's stand-in on a copied instance, as its class is the original."""
        cls = type(tracked.used)
        is_original = tracked.source.is_original or not cls.__dictoffset__
        for base in cls.__mro__:
            if not is_library(base):
                namespace = self._namespace(base, is_original=is_original)
            if name in vars(base):
                break
        if name not in vars(base) or is_library(base):
            return
        self._open(namespace, name)
        found, given = namespace.found[name], namespace.given[name]
        if isinstance(found, classmethod):
            self._track_original(cls, cls.__name__)
        if type(found) is objects.LOOKUPS[0] and given is not found:
            tracked.give(name, MethodType(given, tracked.used))
        elif given is not found:
            is_method = isinstance(found, _METHODS)
            tracked.give(name, given.__get__(tracked.used, cls) if is_method else given)


def _functions_in(item: Any) -> Iterator[FunctionType]:
    """The functions that reading or writing a class's attribute may run."""
    if isinstance(item, property):
        parts = [item.fget, item.fset]
    elif isinstance(item, cached_property):
        parts = [item.func]
    elif isinstance(item, _METHODS[1:]):
        parts = [part for part, *_ in objects.parts_of(item)]
    else:
        parts = [item]
    return (part for part in parts if type(part) is FunctionType)
