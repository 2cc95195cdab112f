"""A function or an op works on copies of its arguments, so a write to one would be lost."""

from collections.abc import Iterable, Iterator
from typing import Any

from devices.errors import Error
from scheduler.tracing.holders import contents
from scheduler.tracing.scope import final_refusal


def lost_write(what: str, source: str | None) -> Error:
    return final_refusal(
        f"{what} is changed in place, and the caller would never see that. Return it, or leave "
        "it as it is: write `x = x + y`, or change a copy.",
        source,
    )


class Snapshot:
    """Some lists, dicts or other objects, with what each holds now."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self.before = [(holder, contents(holder)) for holder in holders]

    def changed(self, returned: Any = ()) -> Any:
        """The first that has changed since, and is not among those `returned`, or else None."""
        for holder, before in self.before:
            now = contents(holder)
            is_same = now.keys() == before.keys() and all(now[key] is before[key] for key in now)
            if not (is_same or any(holder is kept for kept in containers_in(returned))):
                return holder
        return None

    def refuse_lost_writes(self, returned: Any, source: str | None) -> None:
        if (changed := self.changed(returned)) is not None:
            raise lost_write(f"A {type(changed).__name__} that is an argument", source)


def containers_in(tree: Any) -> Iterator[Any]:
    if issubclass(cls := type(tree), list | dict | tuple):
        if not issubclass(cls, tuple):
            yield tree
        for child in tree.values() if issubclass(cls, dict) else tree:
            yield from containers_in(child)
