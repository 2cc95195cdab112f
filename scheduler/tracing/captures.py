"""The record of what one attempt at a trace has captured: objects, their sources and stand-ins.

`traversal` fills it in. `mutations` reads it to find writes, and `guards` to write the guard.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from attrs import define, field

from scheduler.tracing import objects
from scheduler.tracing.guards import Source
from scheduler.tracing.objects import Item, Slots
from scheduler.tracing.specialization import Hint, Specializer


@define(eq=False)
class TrackedObject:
    """A captured object that has slots, with what they held when the trace first reached it."""

    source: Source
    used: Any  # The object that the traced code works on: a copy, or else the original.
    found: Slots  # What the original held.
    is_namespace: bool = False  # Whether it is a module's or a class's dict, whose slots are names.
    owner: type | None = None  # The class, if it is a class's dict.
    given: Slots = field(init=False)  # What `used` held before the trace wrote anything.
    members: Slots = field(init=False)  # The descriptors of its `__slots__`, by name.
    opened: dict[Any, Source | None] = field(factory=dict)  # The slots that have been followed.

    def __attrs_post_init__(self) -> None:
        self.given = self.found.copy()
        self.members = {s.__name__: s for s in self.found if inspect.ismemberdescriptor(s)}

    def contents(self) -> Slots:
        return self.used.copy() if self.is_namespace else objects.contents(self.used)

    def give(self, slot: Any, stand_in: Any) -> None:
        """Put a stand-in in a slot, without that counting as a mutation."""
        self.given[slot] = stand_in
        objects.put(self.used, Item(slot) if self.is_namespace else slot, stand_in)

    def still_holds(self, before: Slots, slots: Iterable[Any] | None) -> bool:
        """Whether these slots, or with None all slots, hold what they did `before`."""
        now = self.used if self.is_namespace else self.contents()
        slots = before.keys() | now.keys() if slots is None else slots
        return all(objects.are_same(before.get(slot, ...), now.get(slot, ...)) for slot in slots)


class Captures:
    """Everything that the traced code has reached, besides its arguments."""

    def __init__(self, specializer: Specializer) -> None:
        self.specializer = specializer
        self.roots: list[Source] = []
        self.aliases: list[tuple[Source, Source]] = []  # Each pair must go on holding one object.
        self.distinct: list[Source] = []  # No two of these may come to hold one object.
        self.tracked: list[TrackedObject] = []
        # By a value's id and whether the original is used: its first source, and what is used.
        self.visited: dict[tuple[int, bool], tuple[Source, Any]] = {}
        self.stand_ins: dict[int, Source] = {}  # By the stand-in's id.
        self.opaque: dict[int, Source] = {}  # Originals that can't be looked into, by their ids.
        self.lines: dict[str, str] = {}  # For each name, where it is written, or else first read.
        self.globals: dict[int, TrackedObject] = {}  # By the id of the dict that code runs with.
        self._first_tracked: dict[int, TrackedObject] = {}  # By the original's id.
        self._copies_with_originals: list[tuple[TrackedObject, TrackedObject]] = []

    def add_root(self, value: Any, label: str, *, is_original: bool) -> Source:
        """A source that always gives this very object."""
        self.roots.append(Source(value, (id(value),), label, None, None, "{1}", value, is_original))
        return self.roots[-1]

    def add(self, tracked: TrackedObject, original: Any) -> None:
        self.tracked.append(tracked)
        first = self._first_tracked.setdefault(id(original), tracked)
        if first is not tracked and not tracked.owner:
            pair = (first, tracked) if tracked.source.is_original else (tracked, first)
            self._copies_with_originals.append(pair)

    def check_copies(self) -> None:
        """Where a copy and its original are both in use, give up the copy if either is written."""
        for copy, original in self._copies_with_originals:
            slots = copy.opened.keys() & original.opened.keys() if copy.is_namespace else None
            is_unwritten = copy.still_holds(copy.given, slots)
            if not (is_unwritten and original.still_holds(original.found, slots)):
                self.specializer.ask(Hint.ORIGINAL, copy.source)

    def is_original(self, value: Any) -> bool:
        """Whether the traced code has been given this very object of the user's."""
        return (id(value), True) in self.visited

    def source_of(self, tracked: TrackedObject, slot: Any) -> Source:
        """A new source for one slot of a tracked object."""
        value = tracked.found.get(slot)
        if tracked.is_namespace:
            return tracked.source.child(value, "{0}[{1}]", slot, f".{slot}")
        if type(slot) is Item and id(slot.key) in self.stand_ins:
            slot = Item(self.stand_ins[id(slot.key)].value)
        return tracked.source.child(value, *objects.expression_of_slot(type(tracked.used), slot))

    def close(self) -> None:
        """Break the cycles among copies and sources, which would keep the user's arrays alive."""
        for copy in (tracked for tracked in self.tracked if not tracked.source.is_original):
            objects.empty(copy.used)
        while self.roots:
            self.roots += (source := self.roots.pop()).children
            source.children = []
        vars(self).clear()
