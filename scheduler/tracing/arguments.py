"""A function works on copies of its arguments, so a write to one is lost unless it is returned."""

from collections.abc import Iterator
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


class Containers:
    """The lists and dicts among a call's arguments, with what each held at the start."""

    def __init__(self, arguments: Any) -> None:
        self._before = [(container, contents(container)) for container in _within(arguments)]

    def refuse_lost_writes(self, returned: Any, source: str | None) -> None:
        kept = set(map(id, _within(returned)))
        for container, before in self._before:
            now = contents(container)
            is_same = now.keys() == before.keys() and all(now[key] is before[key] for key in now)
            if not is_same and id(container) not in kept:
                raise lost_write(f"A {type(container).__name__} that is an argument", source)


def _within(tree: Any) -> Iterator[Any]:
    if issubclass(cls := type(tree), list | dict | tuple):
        if not issubclass(cls, tuple):
            yield tree
        for child in tree.values() if issubclass(cls, dict) else tree:
            yield from _within(child)
