"""Find the writes that traced code makes to its arguments, and to the objects that it captured.

Such a write would happen once, as the function is traced, and not at each call.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

from attrs import define, field

from devices.errors import Error
from scheduler.tracing import objects
from scheduler.tracing.captures import Captures, TrackedObject
from scheduler.tracing.guards import Source
from scheduler.tracing.object_tracer import unwrapped
from scheduler.tracing.objects import Item, are_same
from scheduler.tracing.scope import call_users, current_scope, final_refusal
from scheduler.tracing.tracer import Tracer

ABSENT = object()


class Mutation(NamedTuple):
    """A write to one slot of a captured object. Either value may be ABSENT."""

    tracked: TrackedObject
    slot: Any
    old: Any
    new: Any

    @property
    def is_initialization(self) -> bool:
        """Whether it looks like the filling of a cache, which does no harm if it happens early."""
        is_unset = self.old is ABSENT or self.old is None
        defined = type(self.slot) is str and getattr(type(self.tracked.used), self.slot, None)
        is_cached = isinstance(defined, cached_property)
        return is_unset and (is_cached or not objects.is_immutable(self.new))

    def source(self, captures: Captures) -> Source:
        return captures.source_of(self.tracked, self.slot)

    def apply(self, captures: Captures) -> None:
        """If the write went to a copy, make it to the original too."""
        if not self.tracked.source.is_original:
            self._write(Restorer(captures).restore(self.new), captures)

    def undo(self, captures: Captures) -> None:
        self._write(self.tracked.found.get(self.slot, ABSENT), captures)

    def _write(self, value: Any, captures: Captures) -> None:
        obj, slot = self.tracked.source.value, self.slot
        if owner := self.tracked.owner:
            setattr(owner, slot, value) if value is not ABSENT else delattr(owner, slot)
            return
        if self.tracked.is_namespace:
            slot = Item(slot)
        elif type(slot) is Item:
            slot = Item(Restorer(captures).restore(slot.key))
        if value is ABSENT:
            objects.remove(obj, slot)
        else:
            objects.put(obj, slot, value)


def mutations_of(captures: Captures) -> Iterator[Mutation]:
    """The writes so far. Removed items come from last to first, as a list can lose them."""
    for tracked in list(captures.tracked):
        before, now = tracked.given, tracked.contents()
        slots = [*now, *reversed([slot for slot in before if slot not in now])]
        if tracked.is_namespace or tracked.source.is_original:  # Other threads may write the rest.
            slots = [slot for slot in slots if slot in tracked.opened or type(slot) is Item]
        for slot in slots:
            if not are_same(old := before.get(slot, ABSENT), new := now.get(slot, ABSENT)):
                yield Mutation(tracked, slot, old, new)


def call_branch(function: Callable[..., Any], *args: Any) -> Any:
    """Trace a branch or a loop's body, which must mutate nothing, as its Python runs only once."""
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    cells = dict(zip(names, getattr(function, "__closure__", None) or (), strict=False))
    cells_before = {name: _shallow_state(cell) for name, cell in cells.items()}
    captures = current_scope().trace.ops.captures
    before = {(m.tracked, m.slot): m.new for m in mutations_of(captures)}
    returned = call_users(function, *args)
    for m in mutations_of(captures):
        if not (are_same(before.get((m.tracked, m.slot), m.old), m.new) or m.is_initialization):
            raise _mutated_in_a_branch(m.source(captures).label)
    for name, cell in cells.items():  # The traced function's own variables are not tracked.
        now = _shallow_state(cell)
        if len(now) != len(cells_before[name]) or not all(map(are_same, now, cells_before[name])):
            raise _mutated_in_a_branch(name)
    return returned


def _shallow_state(cell: CellType) -> list[Any]:
    held = objects.contents(cell).get(None)
    return [held, *(objects.contents(held).values() if type(held) in (list, dict, set) else ())]


def _mutated_in_a_branch(name: str) -> Error:
    return final_refusal(
        f"A branch or a loop's body changes `{name}`, which would happen once, as it is traced. "
        "Return the new value from it, or use a scheduler.Variable."
    )


@define
class Restorer:
    """Rebuild values that will outlast the trace, with originals in place of their stand-ins.

    The trace then fits only calls that have those very objects.
    """

    captures: Captures
    tracers: list[Tracer] = field(factory=list)  # Those that were found, and are not stand-ins.
    new_objects: list[Any] = field(factory=list)  # Those that were found, and that the trace made.
    made: dict[int, tuple[Any, Any]] = field(factory=dict)  # By id: a value, and what it became.

    def restore(self, value: Any) -> Any:
        if source := self.captures.stand_ins.get(id(value)):
            # Each access makes another bound method, so it is its parts that must stay.
            for part in source.children if objects.is_bound(source.value) else [source]:
                part.require_identity()
            return source.value
        if id(value) not in self.made:
            self.made[id(value)] = value, value  # This entry ends the recursion in a cycle.
            if not self.captures.is_original(value):
                self.made[id(value)] = value, self._rebuilt(value)
        return self.made[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        cls, restore = type(value), self.restore
        if type(tracer := unwrapped(value)) is Tracer:
            self.tracers.append(tracer)
        elif cls is FunctionType:
            names = self.captures.globals.get(id(value.__globals__))
            if names and not names.source.is_original:
                cells = tuple(map(restore, value.__closure__ or ()))
                defaults = {name: restore(getattr(value, name)) for name in objects.DEFAULTS}
                return objects.function_like(value, names.source.value, cells, defaults)
        elif issubclass(cls, tuple | partial | objects.Wrapper) or objects.is_bound(value):
            return objects.rebuilt(value, [restore(part) for part, *_ in objects.parts_of(value)])
        elif is_mutable(value):
            slots = objects.contents(value)
            if any(restore(held) is not held for held in slots.values()):
                value = objects.blank(value)
                for slot, held in slots.items():
                    objects.put(value, slot, restore(held))
            self.new_objects.append(value)
        return value


def is_mutable(value: Any) -> bool:
    """Whether a value has slots that code can write, and `contents` can read."""
    cls = type(value)
    if cls is CellType or objects.container_of(cls):
        return True
    if isinstance(value, type) or objects.is_immutable(value) or objects.is_stateless(value):
        return False
    return objects.is_transparent(cls)


def lost_write(what: str, line: str | None) -> Error:
    return final_refusal(
        f"{what} is changed in place, and the caller would never see that. Return it, or leave "
        "it as it is: write `x = x + y`, or change a copy.",
        line,
    )


class Snapshot:
    """The contents of some lists, dicts or other objects, kept to find later writes to them.

    A function or an op works on copies of its arguments, so its caller would miss such a write.
    """

    def __init__(self, mutables: Iterable[Any]) -> None:
        self.before = [(obj, objects.contents(obj)) for obj in mutables]

    @staticmethod
    def of_arguments(
        args: Iterable[Any], kwargs: Mapping[str, Any], but: Iterable[Any] = ()
    ) -> "Snapshot":
        """Snapshot a call's lists and dicts, `but` for those objects, which are no copies."""
        return Snapshot(_containers_in((*args, *kwargs.values()), set(map(id, but))))

    def changed(self, returned: Any = ()) -> Any:
        """The first object that has changed and is not among those `returned`, or else None."""
        for obj, before in self.before:
            now = objects.contents(obj)
            is_same = now.keys() == before.keys() and all(now[key] is before[key] for key in now)
            if not (is_same or any(obj is kept for kept in _containers_in(returned, set()))):
                return obj
        return None

    def refuse_lost_writes(self, returned: Any, line: str | None) -> None:
        if (changed := self.changed(returned)) is not None:
            raise lost_write(f"A {type(changed).__name__} that is an argument", line)


def _containers_in(tree: Any, seen: set[int]) -> Iterator[Any]:
    """The lists and dicts in a tree, at any depth, whose ids have not been seen."""
    if issubclass(cls := type(tree), list | dict | tuple) and id(tree) not in seen:
        seen.add(id(tree))
        if not issubclass(cls, tuple):
            yield tree
        for child in tree.values() if issubclass(cls, dict) else tree:
            yield from _containers_in(child, seen)
