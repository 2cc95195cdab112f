"""Let each call see its variables and tables as they were between two steps.

A *step* is a call that writes. It changes a resource in place, and leaves with it a record of how
to undo that. Whoever else reads the resource meanwhile is given the undone value. If the step is
cancelled, the record is applied. If it commits, the record passes to each reader that began
earlier, and goes when that reader ends. So nothing is copied unless the whole of an old value
is asked for.

This module keeps the records. `scheduler.runtime.isolation` decides whose turn it is.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from devices.dtypes import Resource
from devices.errors import Code, Error
from devices.locks import lock_of

Undo = Callable[[Any], None]  # Puts back, in a resource or its copy, what a write replaced.

_BYTES_PER_UNDO = 512  # What one costs, besides the values that it holds.


class Transaction:
    """One call's reads and writes of the resources of this process."""

    is_over = False

    def __init__(self, is_step: bool) -> None:
        self.is_step = is_step
        self.written: list[Versioned] = []
        self.outdated: list[Versioned] = []  # Those that keep an old value for it.

    def commit(self, readers: Iterable["Transaction"]) -> None:
        """Let its writes stand. These readers go on seeing what was there before."""
        readers = [reader for reader in readers if not reader.is_over]
        while self.written:
            with lock_of(resource := self.written.pop()):
                resource.commit(readers)

    def roll_back(self) -> None:
        while self.written:
            with lock_of(resource := self.written.pop()):
                resource.roll_back()

    def catch_up(self) -> None:
        """From now on, see what other steps have committed."""
        while self.outdated:
            with lock_of(resource := self.outdated.pop()):
                del resource.pasts[self]


current = ContextVar[Transaction | None]("transaction", default=None)


@contextmanager
def apart() -> Iterator[None]:
    """The writes in this block belong to no step, and so are final."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)


class _Past:
    """An old value: a copy of the resource, or else the resource itself, less some writes."""

    def __init__(self) -> None:
        self.copy: Any = None
        self.undos: list[Undo] = []
        self.nbytes = 0

    def value(self, latest: Callable[[], Any]) -> Any:
        if self.undos or self.copy is None:
            self.copy = (self.copy or latest()).copy()
            self.undo_in(self.copy)
        return self.copy

    def undo_in(self, resource: Any) -> None:
        with apart():
            while self.undos:
                self.undos.pop()(resource)


class Versioned(Resource):
    """A resource that calls share. On threaded devices, its methods are called under its lock."""

    __slots__ = ("_writer", "is_shared", "pasts")

    def __init__(self, *, is_shared: bool = True) -> None:
        self.is_shared = is_shared
        self._writer: Transaction | None = None
        # By reader. Under None is the value before the step that is writing to it now.
        self.pasts: dict[Transaction | None, _Past] = {}

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    def copy(self) -> Self:
        """Copy the latest value, without its past. Writing to the copy leaves this one alone."""
        raise NotImplementedError

    def take_value(self, copy: Self) -> None:
        raise NotImplementedError

    def seen(self) -> Self:
        """What the current call reads: the resource itself, or a copy with an older value."""
        if not self.pasts or (reader := current.get()) is self._writer is not None:
            return self
        past = self.pasts.get(reader) if reader else None
        seen: Self = past.value(self._committed) if past else self._committed()
        return seen

    def history(self) -> tuple[Self, list[Undo]]:
        """Give a newer value than the current call sees, and the writes to undo in it, in order."""
        undos: list[Undo] = []
        if self.pasts and not (reader := current.get()) is self._writer is not None:
            for past in filter(None, map(self.pasts.get, (reader, None) if reader else (None,))):
                undos[:0] = reversed(past.undos)
                if past.copy is not None:
                    return past.copy, undos
        return self, undos

    def _committed(self) -> Any:
        return self.pasts[None].value(lambda: self) if self._writer else self

    def before_replacing(self) -> None:
        if past := self._unfinished_past():
            past.copy = self.copy()

    def before_changing(self, save: Callable[[], tuple[Undo, int]]) -> None:
        """Record a coming write to a part. `save` gives a way to undo it, and its size in bytes."""
        if past := self._unfinished_past():
            undo, nbytes = save()
            past.undos.append(undo)
            past.nbytes += nbytes + _BYTES_PER_UNDO
            if past.nbytes > self.nbytes:
                past.value(lambda: self)

    def _unfinished_past(self) -> _Past | None:
        """The current step's record, unless that holds the whole of the old value already."""
        step = current.get()
        if step is None or not (step.is_step and self.is_shared):
            return None
        if self._writer is None and not step.is_over:
            self._writer, self.pasts[None] = step, _Past()
            step.written.append(self)
        if self._writer is not step:
            raise Error(Code.ABORTED, f"The {self} can't be written: it is another step's turn.")
        past = self.pasts[None]
        if step.is_over:  # It ended on another thread just now, and may have missed this resource.
            if past.copy is None and not past.undos:
                self.roll_back()
            raise Error(Code.CANCELLED, f"The {self} can't be written by a step that has ended.")
        return past if past.copy is None else None

    def commit(self, readers: Iterable[Transaction]) -> None:
        if (step := self.pasts.pop(None, None)) is None:
            return
        self._writer = None
        for reader in readers:
            if reader not in self.pasts:
                self.pasts[reader] = _Past()
                reader.outdated.append(self)
            if (past := self.pasts[reader]).copy is None:
                past.copy = step.copy
                past.undos += step.undos
                past.nbytes += step.nbytes
                if past.copy is None and past.nbytes > self.nbytes:
                    past.value(lambda: self)

    def roll_back(self) -> None:
        if (step := self.pasts.pop(None, None)) is None:
            return
        self._writer = None
        if step.copy is not None:
            self.take_value(step.copy)
        step.undo_in(self)
