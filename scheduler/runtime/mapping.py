"""`map`: call a function on each item of an iterable, a bounded number at a time.

The iterable is read on the caller's own loop or thread, since a cursor or a socket may belong
there. An item counts against the limit from when it is read until its result is.
"""

from collections import deque
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, TypeAlias

import numpy as np
import outcome
import trio

from devices.errors import invalid
from rendezvous import NOTHING_YET
from scheduler.ops.user import on_callers_loop
from scheduler.runtime.failures import sole_exception
from scheduler.runtime.producer import END, Producer, Wait

DEFAULT_LIMIT = 16

Start: TypeAlias = Callable[[], Awaitable[Any]]
# It does what is slow about a first call, such as tracing, and gives what makes the call.
Bind: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Awaitable[Start]]


class Mapper(Producer):
    def __init__(self, bind: Bind, items: Any, limit: int, is_ordered: bool, wait: Wait | None):
        super().__init__()
        if type(limit) is not int or limit < 1:
            raise invalid(f"limit must be a whole number of at least 1, not {limit!r:.80}.")
        self._bind, self._limit, self._is_ordered, self._wait = bind, limit, is_ordered, wait
        self._async_items = items if wait and isinstance(items, AsyncIterable) else None
        self._items: Iterator[Any] | None = None if self._async_items else _iterator(items)
        # A generator may fill one buffer again and again, while earlier calls have yet to read it.
        self._copies = not isinstance(items, Sequence | np.ndarray)
        self._unbound: deque[tuple[int, Any]] = deque()
        self._unstarted: deque[tuple[int, Start]] = deque()
        self._outcomes: dict[int, outcome.Outcome[Any]] = {}  # By their turn to be read.
        self._items_read = self._calls_ended = self._results_read = 0
        self._last: outcome.Outcome[Any] | None = None  # How the iterable ended, once it has.

    # The task.

    async def _produce(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                if self._async_items:
                    elsewhere = on_callers_loop.get()
                    nursery.start_soon(*([elsewhere, self._feed] if elsewhere else [self._feed]))
                while True:
                    await self._to_task.until(lambda: bool(self._unbound) or NOTHING_YET)
                    while self._unbound:
                        await self._bind_next(nursery)
        except BaseExceptionGroup as group:
            raise sole_exception(group) from None

    async def _bind_next(self, nursery: trio.Nursery) -> None:
        """Bind one item at a time, so that steps take their turns in the order of the items."""
        index, item = self._unbound.popleft()
        try:
            self._unstarted.append((index, await self._bind(*_as_arguments(item))))
        except Exception as failure:
            self._finish(index, outcome.Error(failure))
        else:
            nursery.start_soon(self._call_next)

    async def _call_next(self) -> None:
        index, start = (
            self._unstarted.popleft()
        )  # Tasks start in any order, so each picks only now.
        try:
            self._finish(index, outcome.Value(await start()))
        except Exception as failure:
            self._finish(index, outcome.Error(failure))

    def _finish(self, index: int, result: outcome.Outcome[Any]) -> None:
        if isinstance(result, outcome.Error):
            result.error.add_note(f"It was raised for item {index} of the map, counting from 0.")
        self._outcomes[index if self._is_ordered else self._calls_ended] = result
        self._calls_ended += 1
        if self._results_read in self._outcomes:
            self.to_caller.notify()

    # The caller's end.

    async def _feed(self) -> None:
        assert self._wait and self._async_items
        try:
            async for item in self._async_items:
                self._add(item)
                if not self._has_room:
                    await self._wait(self.to_caller, lambda: self._has_room or NOTHING_YET)
        except Exception as failure:
            self._last = outcome.Error(failure)
        else:
            self._last = outcome.Value(END)
        self.to_caller.notify()

    @property
    def _has_room(self) -> bool:
        return self._items_read - self._results_read < self._limit

    def _add(self, item: Any) -> None:
        self._unbound.append((self._items_read, _copied(item) if self._copies else item))
        self._items_read += 1
        self._to_task.notify()

    def _read_items(self, items: Iterator[Any]) -> None:
        """Read as many as there is room for, but don't keep a result waiting for a slow source."""
        try:
            while self._has_room:
                self._add(next(items))
                if self._results_read in self._outcomes:
                    return
        except StopIteration:
            self._last = outcome.Value(END)
        except Exception as failure:
            self._last = outcome.Error(failure)

    def take(self) -> Any:
        if self._items and not (self._last or self.has_ended):
            self._read_items(self._items)
        if self._results_read in self._outcomes:
            self._results_read += 1
            if self._async_items:
                self.to_caller.notify()
            return self._outcomes.pop(self._results_read - 1).unwrap()
        if self._last and self._results_read == self._items_read:
            return self._ending().unwrap()
        return self._end() if self.has_ended else NOTHING_YET

    def _ending(self) -> outcome.Outcome[Any]:
        last, self._last = self._last, outcome.Value(END)
        assert last is not None
        return last

    def _drop_values(self) -> None:
        self._unbound.clear()
        self._unstarted.clear()
        self._outcomes.clear()
        self._items = self._async_items = self._last = None


def _iterator(items: Iterable[Any]) -> Iterator[Any]:
    if isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
        raise invalid("A blocking runtime can't read an async iterable. Use open_runtime().")
    try:
        return iter(items)
    except TypeError:
        raise invalid(f"map takes an iterable of items, not {items!r:.80}.") from None


def _as_arguments(item: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    if isinstance(item, tuple):
        return item, {}
    return ((), item) if isinstance(item, dict) else ((item,), {})


def _copied(item: Any) -> Any:
    from scheduler.tracing import trees  # A program that only loads models never imports tracing.

    return trees.map_leaves(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) and leaf.flags.writeable else leaf,
        item,
    )
