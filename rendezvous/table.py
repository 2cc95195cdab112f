"""The matching of Sends and Recvs. Synchronous: whoever waits brings the means to be woken."""

from collections import deque
from collections.abc import Iterator
from enum import Enum
from typing import Any, Final, Protocol

from attrs import frozen

from rendezvous.keys import Key


class Marker(Enum):
    DEAD = "the value of an untaken branch, which is sent like any other"
    NOTHING_YET = "no value has been sent"


DEAD: Final = Marker.DEAD
NOTHING_YET: Final = Marker.NOTHING_YET


class Waiter(Protocol):
    def wake(self, value: Any) -> None: ...

    def fail(self, failure: BaseException) -> None: ...


@frozen
class TableStatistics:
    values: int  # Sent, and not yet received.
    waiters: int


class Table:
    """For each key, a queue of values or a queue of waiters.

    Nearly every queue has one item, so the first is kept by itself, and only the rest in a deque.
    """

    __slots__ = ("_behind", "_values", "_waiters", "failure")

    def __init__(self) -> None:
        self._values: dict[Key, Any] = {}
        self._waiters: dict[Key, Waiter] = {}
        self._behind: dict[Key, deque[Any]] = {}
        self.failure: BaseException | None = None

    def send(self, key: Key, value: Any) -> None:
        """Give `value` to the key's first waiter, or keep it for the next. Never waits."""
        if (waiter := self._waiters.pop(key, None)) is not None:
            if self._behind:
                self._move_up(key, self._waiters)
            waiter.wake(value)
        elif self.failure is not None:
            raise self.failure
        elif key in self._values:
            self._behind.setdefault(key, deque()).append(value)
        else:
            self._values[key] = value

    def take(self, key: Key, waiter: Waiter) -> Any:
        """The key's first value. Without one, NOTHING_YET, and `waiter` gets it later."""
        if self._values and (value := self._values.pop(key, NOTHING_YET)) is not NOTHING_YET:
            if self._behind:
                self._move_up(key, self._values)
            return value
        if self.failure is not None:
            raise self.failure
        if self._waiters.setdefault(key, waiter) is not waiter:
            self._behind.setdefault(key, deque()).append(waiter)
        return NOTHING_YET

    def swap(self, sent: Key, wanted: Key, waiter: Waiter) -> Waiter | None:
        """A send and a take in one step, for when the send has a waiter and the take must wait.

        Return the first key's waiter, for the caller to wake. Otherwise change nothing.
        """
        waiters = self._waiters
        if self._behind or wanted in waiters or (self._values and wanted in self._values):
            return None
        if (peer := waiters.pop(sent, None)) is not None:
            waiters[wanted] = waiter
        return peer

    def withdraw(self, key: Key, waiter: Waiter) -> None:
        if self._waiters[key] is waiter:
            del self._waiters[key]
            self._move_up(key, self._waiters)
        else:
            self._behind[key].remove(waiter)
            if not self._behind[key]:
                del self._behind[key]

    def _move_up(self, key: Key, firsts: dict[Key, Any]) -> None:
        if queue := self._behind.get(key):
            firsts[key] = queue.popleft()
            if not queue:
                del self._behind[key]

    def abort(self, failure: BaseException) -> None:
        """Drop all values, and fail every waiter and later operation. The first abort stands."""
        if self.failure is None:
            self.failure = failure
            waiting = list(self.waiting())
            self.clear()
            for _, waiter in waiting:
                waiter.fail(failure)

    def clear(self) -> None:
        """Forget all values and waiters, and wake nobody."""
        for items in (self._values, self._waiters, self._behind):
            items.clear()

    def waiting(self) -> Iterator[tuple[Key, Waiter]]:
        for key, first in list(self._waiters.items()):
            yield from ((key, waiter) for waiter in (first, *self._behind.get(key, ())))

    def unreceived(self, key: Key) -> int:
        return 1 + len(self._behind.get(key, ())) if key in self._values else 0

    def statistics(self) -> TableStatistics:
        behind = dict(self._behind)  # Copies, since another thread may be asking.
        values, waiters = (
            sum(1 + len(behind.get(key, ())) for key in list(firsts))
            for firsts in (self._values, self._waiters)
        )
        return TableStatistics(values, waiters)

    def __len__(self) -> int:
        """How many values and waiters the table holds."""
        return len(self._values) + len(self._waiters) + sum(map(len, self._behind.values()))
