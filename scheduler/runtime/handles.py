"""The one table of instantiated functions. Synchronous: building an entry is the caller's job."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from attrs import define

from devices.errors import Code, Error

V = TypeVar("V")


@define
class _Entry(Generic[V]):
    key: Hashable
    value: V
    references: int = 0


class HandleTable(Generic[V]):
    """A map from keys to handles to values, which counts references. No handle is used twice."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._handles: dict[Hashable, int] = {}
        self._entries: dict[int, _Entry[V]] = {}

    def find(self, key: Hashable) -> int | None:
        return self._handles.get(key)

    def add(self, key: Hashable, value: V) -> int:
        handle = self._handles[key] = next(self._numbers)
        self._entries[handle] = _Entry(key, value)
        return handle

    def retain(self, handle: int) -> None:
        self._entry(handle).references += 1

    def release(self, handle: int) -> V | None:
        """Drop a reference. After the last, return the value, which the caller then frees."""
        entry = self._entry(handle)
        entry.references -= 1
        return None if entry.references else self.remove(handle)

    def remove(self, handle: int) -> V:
        entry = self._entries.pop(handle)
        del self._handles[entry.key]
        return entry.value

    def __getitem__(self, handle: int) -> V:
        return self._entry(handle).value

    def __contains__(self, handle: int) -> bool:
        return handle in self._entries

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _entry(self, handle: int) -> _Entry[V]:
        if handle not in self._entries:
            raise Error(
                Code.NOT_FOUND,
                f"There is no handle {handle}: it was released, or its model was unloaded. "
                "Instantiate the function again.",
            )
        return self._entries[handle]
