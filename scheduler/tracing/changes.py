"""What a trace has written to the objects that it captured, and the way back from its stand-ins."""

from collections.abc import Iterator
from functools import cached_property, partial
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from attrs import define, field

from scheduler.tracing import holders
from scheduler.tracing.holders import Item, are_same
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.watched import Watched

if TYPE_CHECKING:
    from scheduler.tracing.captures import Captures

ABSENT = object()


class Change(NamedTuple):
    watched: Watched
    slot: Any
    old: Any
    new: Any

    @property
    def is_a_setup(self) -> bool:
        """Whether it looks like the filling of a cache, which nobody minds having early."""
        cls, is_unset = type(self.watched.used), self.old is ABSENT or self.old is None
        is_cached = type(self.slot) is str and isinstance(
            getattr(cls, self.slot, None), cached_property
        )
        return is_unset and (is_cached or not holders.is_value(self.new))

    def write(self, value: Any, captures: "Captures") -> None:
        """Put a value in this slot of the user's own object."""
        holder, slot = self.watched.place.value, self.slot
        if owner := self.watched.owner:
            setattr(owner, slot, value) if value is not ABSENT else delattr(owner, slot)
            return
        if self.watched.is_namespace:
            slot = Item(slot)
        elif type(slot) is Item:
            slot = Item(restored(slot.key, captures))
        if value is ABSENT:
            holders.remove(holder, slot)
        else:
            holders.put(holder, slot, value)


def changes_of(captures: "Captures") -> Iterator[Change]:
    """Items that were removed come last first, so that they can be removed from a list in turn."""
    for watched in list(captures.watched):
        before, now = watched.given, watched.contents()
        slots = [*now, *reversed([slot for slot in before if slot not in now])]
        if watched.is_namespace or watched.place.is_real:  # Other threads may write the rest.
            slots = [slot for slot in slots if slot in watched.opened or type(slot) is Item]
        for slot in slots:
            if not are_same(old := before.get(slot, ABSENT), new := now.get(slot, ABSENT)):
                yield Change(watched, slot, old, new)


def restored(
    value: Any,
    captures: "Captures",
    tracers: list[Tracer] | None = None,
    holders_made: list[Any] | None = None,
) -> Any:
    """A value that outlasts the trace, with the user's own objects in place of stand-ins.

    The trace then fits only calls that have those very objects. Any other tracer that the value
    holds is added to `tracers`, and any object that the trace made to `holders_made`.
    """
    tracers, holders_made = ([] if x is None else x for x in (tracers, holders_made))
    return _Restorer(captures, tracers, holders_made).restore(value)


@define
class _Restorer:
    captures: "Captures"
    tracers: list[Tracer]
    holders_made: list[Any]
    made: dict[int, tuple[Any, Any]] = field(factory=dict)  # By id: a value, and what it became.

    def restore(self, value: Any) -> Any:
        if place := self.captures.stands_for.get(id(value)):
            # Each access makes another bound method, so it is its parts that must stay.
            for part in place.children if holders.is_bound(place.value) else [place]:
                part.require_itself()
            return place.value
        if id(value) not in self.made:
            self.made[id(value)] = value, value  # Which ends a cycle.
            if not self.captures.is_real(value):
                self.made[id(value)] = value, self._rebuilt(value)
        return self.made[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        cls, restore = type(value), self.restore
        if cls is Tracer:
            self.tracers.append(value)
        elif cls is FunctionType:
            names = self.captures.globals.get(id(value.__globals__))
            if names and not names.place.is_real:
                cells = tuple(map(restore, value.__closure__ or ()))
                defaults = {
                    n: restore(getattr(value, n)) for n in ("__defaults__", "__kwdefaults__")
                }
                return holders.function_like(value, names.place.value, cells, defaults)
        elif issubclass(cls, tuple | partial | holders.Wrapper) or holders.is_bound(value):
            return holders.rebuilt(value, [restore(part) for part, *_ in holders.parts_of(value)])
        elif _may_hold_stand_ins(value):
            slots = holders.contents(value)
            if any(restore(held) is not held for held in slots.values()):
                value = holders.blank(value)
                for slot, held in slots.items():
                    holders.put(value, slot, restore(held))
            self.holders_made.append(value)
        return value


def _may_hold_stand_ins(value: Any) -> bool:
    cls = type(value)
    if cls is CellType or holders.container_of(cls):
        return True
    is_unique = isinstance(value, type) or holders.is_value(value) or holders.is_stateless(value)
    return not is_unique and holders.is_transparent(cls)
