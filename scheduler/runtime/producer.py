"""A task of the runtime that produces values for one `with` block of its user's.

The task is the runtime's own, and not in a nursery of the caller's. So the block may be under
asyncio, on another thread, or in an async generator, as a web framework's streamed answer is.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, Final, TypeAlias

import trio

from devices.errors import Code, Error
from rendezvous import NOTHING_YET
from rendezvous.signals import Attempt, Signal
from scheduler.runtime.executable import Executable
from scheduler.runtime.isolation import receipts
from scheduler.runtime.services import Services

# On the runtime's loop, it traces and compiles a function for some arguments and keywords.
Resolve: TypeAlias = Callable[
    [Sequence[Any], Mapping[str, Any]], Awaitable[tuple[Executable, list[Any]]]
]
# It waits on the caller's own loop: `Signal.until`, or its like for asyncio.
Wait: TypeAlias = Callable[[Signal, Attempt], Awaitable[Any]]


class End(Enum):
    END = "every value has been read"


END: Final = End.END


class Producer:
    """A subclass says what the task does, and how the caller takes the next value."""

    def __init__(self) -> None:
        self.to_caller, self._to_task = Signal(), Signal()  # Each says that something has changed.
        self.is_running = self.has_ended = False
        self._scope = trio.CancelScope()
        self._failure: BaseException | None = None

    async def _produce(self) -> None:
        raise NotImplementedError

    def take(self) -> Any:
        """From the caller's thread, give the next value, NOTHING_YET or END, or else raise."""
        raise NotImplementedError

    @trio.lowlevel.enable_ki_protection
    async def start(self, services: Services) -> None:
        self.is_running = True
        services.start(self._serve)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self) -> None:
        receipts.set(None)  # The call that started this task does not wait for its results.
        self._failure = Error(Code.CANCELLED, "The runtime was closed during the call.")
        try:
            with self._scope:
                await self._produce()
            self._failure = None if not self._scope.cancelled_caught else _left()
        except trio.Cancelled:
            raise
        except BaseException as failure:  # SystemExit too, which is the caller's to act on.
            self._failure = failure
        finally:
            self.is_running, self.has_ended = False, True
            self.to_caller.notify()
            self._to_task.notify()  # A waiter that is left there would keep its run alive.

    @trio.lowlevel.enable_ki_protection
    async def stop(self) -> None:
        """Cancel the task, and wait until nothing is left of it."""
        self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self.to_caller.until(lambda: NOTHING_YET if self.is_running else None)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Drop what was not read, at the end of a block in which the task has been stopped."""
        try:
            yield
        finally:
            # The failure's traceback leads back here, and a cycle would keep tensors alive.
            self._failure = _left()
            self._drop_values()

    def _drop_values(self) -> None:
        raise NotImplementedError

    def _end(self) -> End:
        if self._failure:
            raise self._failure
        return END


def _left() -> Error:
    return Error(Code.CANCELLED, "Its `with` block has been left, which cancelled it.")
