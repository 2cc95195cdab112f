"""An object that a trace has reached, with what it held at the start."""

import inspect
from collections.abc import Iterable
from typing import Any

from attrs import define, field

from scheduler.tracing import holders
from scheduler.tracing.holders import Slots
from scheduler.tracing.places import Place


@define(eq=False)
class Watched:
    """An object with slots, and the copy that the trace has of it, or else itself."""

    place: Place
    used: Any
    found: Slots  # What the user's object held.
    is_namespace: bool = False  # It is a module's or a class's dict, whose slots are names.
    owner: type | None = None  # The class, if it is a class's.
    given: Slots = field(init=False)  # What `used` held before the trace wrote anything.
    members: Slots = field(init=False)  # The descriptors of its `__slots__`, by name.
    opened: dict[Any, Place | None] = field(factory=dict)

    def __attrs_post_init__(self) -> None:
        self.given = self.found.copy()
        self.members = {s.__name__: s for s in self.found if inspect.ismemberdescriptor(s)}

    def contents(self) -> Slots:
        return self.used.copy() if self.is_namespace else holders.contents(self.used)

    def give(self, slot: Any, value: Any) -> None:
        self.given[slot] = value
        if self.is_namespace:
            self.used[slot] = value
        else:
            holders.put(self.used, slot, value)

    def agrees_with(self, real: "Watched") -> bool:
        """Whether neither this copy nor the real object has been written to."""
        slots = self.opened.keys() & real.opened.keys() if self.is_namespace else None
        return all(
            _are_alike(before, watched.used if watched.is_namespace else watched.contents(), slots)
            for before, watched in ((self.given, self), (real.found, real))
        )


def _are_alike(before: Slots, now: Slots, slots: Iterable[Any] | None) -> bool:
    slots = before.keys() | now.keys() if slots is None else slots
    return all(holders.are_same(before.get(slot, ...), now.get(slot, ...)) for slot in slots)
