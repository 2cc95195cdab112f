"""Where a trace found each value, and the guard that looks there again at each call.

A place is a path from the function or its arguments, such as `self.layers[0].w`. It is not tied to
the objects on the way, so a new list of new layers is as good as the old one.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from attrs import define, field

Path: TypeAlias = tuple[Hashable, ...]
# From the function and its arguments' leaves to the trace's inputs, or None if it doesn't fit them.
Guard: TypeAlias = Callable[[Any, Sequence[Any]], list[Any] | None]


@define(eq=False)
class Place:
    """In its source, `{0}` is the parent's value, or in a test its own, and `{1}` a constant."""

    value: Any
    path: Path
    label: str  # As the user would write it.
    name: str | None  # The last variable or attribute on the path.
    parent: "Place | None"
    source: str
    constant: Any = None
    is_real: bool = False  # The trace is given the user's own object, and no stand-in.
    is_fixed: bool = False  # It is a library's, so nobody changes it.
    tests: list[tuple[str, Any]] = field(factory=list)
    children: "list[Place]" = field(factory=list)

    def child(self, value: Any, source: str, key: Any = None, label: str = "") -> "Place":
        """`label` is an item's brackets, an attribute with its dot, a variable, or nothing."""
        name = label.lstrip(".") if label.lstrip(".").isidentifier() else self.name
        path = (*self.path, label or source)
        is_added = not label or (label[0] in ".[(" and self.label)
        label = self.label + label if is_added else label.lstrip(".")
        place = Place(value, path, label, name, self, source, key)
        place.is_real, place.is_fixed = self.is_real, self.is_fixed
        self.children.append(place)
        return place

    def require(self, test: str, constant: Any = None) -> None:
        if not self.is_fixed:
            self.tests.append((test, constant))

    def require_itself(self) -> None:
        self.require("{0} is {1}", self.value)


def write_guard(
    roots: Sequence[Place],
    aliases: Sequence[tuple[Place, Place]],
    distinct: Sequence[Place],
    inputs: Sequence[tuple[Place, Callable[[Any], Any] | None]],
) -> Guard:
    """Each input has a function that makes a tensor of its value, unless that is one."""
    places = list(roots)
    for place in places:  # Which grows.
        places += place.children
    needed = {place for place, *_ in inputs}.union(distinct, *aliases)
    for place in reversed(places):
        if (place.tests or place in needed) and place.parent:
            needed |= {place, place.parent}
    names = {place: f"v{number}" for number, place in enumerate(places)}
    constants: dict[str, Any] = {}

    def filled(source: str, place: Place | None, constant: Any) -> str:
        """Nothing of the user's enters the source: each constant is a global."""
        constants[name := f"c{len(constants)}"] = constant
        return source.format(names.get(place), name)  # type: ignore[arg-type]

    lines = []
    for place in (place for place in places if place in needed or place.tests):
        lines.append(f"{names[place]} = {filled(place.source, place.parent, place.constant)}")
        if tests := [f"({filled(test, place, constant)})" for test, constant in place.tests]:
            lines.append(f"if not ({' and '.join(tests)}): return None")
    lines += (f"if {names[first]} is not {names[second]}: return None" for first, second in aliases)
    if len(distinct) > 1:
        ids = ", ".join(f"id({names[place]})" for place in distinct)
        lines.append(f"if len({{{ids}}}) != {len(distinct)}: return None")
    tensors = (filled("{1}({0})" if make else "{0}", place, make) for place, make in inputs)
    lines.append(f"return [{', '.join(tensors)}]")
    body = "".join(f"        {line}\n" for line in lines)
    text = f"def guard(function, leaves):\n    try:\n{body}    except Exception:\n        pass"
    exec(compile(text, "<trioflow guard>", "exec"), constants)
    guard: Guard = constants.pop("guard")  # Or it and its globals would be a cycle.
    return guard
