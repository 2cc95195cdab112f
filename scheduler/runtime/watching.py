"""How a run reports to whoever is tracing it. A run that nobody watches calls none of this."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from attrs import frozen

from rendezvous import Key, Table, Waiter

if TYPE_CHECKING:
    from scheduler.compiler.program import Program
    from scheduler.runtime.run import Run
    from scheduler.runtime.strand import Strand


class Watcher(Protocol):
    """The observer of one run, made before it waits for a slot. Devices' threads call it too.

    `run.current` is the strand that the calling thread drives, and `run.now()` its time.
    """

    def waits_for_slot(self) -> None: ...

    def started(self, run: "Run") -> None: ...

    def queued(self, strand: "Strand") -> None:
        """Note that a strand has joined its device's queue, as none does in a hand-off."""

    def drive(self, advance: Callable[[], None]) -> None:
        """Call `advance`, which is one slice, and let what it raises pass."""

    def sent(self, key: Key, value: Any) -> None: ...

    def asked(self, key: Key, strand: "Strand") -> None:
        """Note that a strand will be given the key's next value, now or later."""

    def arrives(self, strand: "Strand", time: float) -> None:
        """Note when the value that a strand asked for comes off its simulated link."""

    def ended(self) -> None:
        """Note that the call has ended, even if it never started. No kernel of it is running."""


MakeWatcher = Callable[["Program"], Watcher | None]
make_watcher = ContextVar[MakeWatcher | None]("make_watcher", default=None)


@frozen
class WatchedTable:
    _table: Table
    _watcher: Watcher

    def send(self, key: Key, value: Any) -> None:
        self._watcher.sent(key, value)
        self._table.send(key, value)

    def take(self, key: Key, waiter: Any) -> Any:
        self._watcher.asked(key, waiter)
        return self._table.take(key, waiter)

    def swap(self, sent: Key, wanted: Key, waiter: Waiter) -> None:
        """Refuse the direct swap, so that the trace records both the Send and the Recv."""
