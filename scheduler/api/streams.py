"""What the blocks of `stream` and `map` give, to async code and to blocking code."""

import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Generic, Self

import trio

from devices.errors import Code, Error
from rendezvous.signals import Signal
from scheduler.functions.function import R
from scheduler.runtime.mapping import Mapper, Start
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.producer import END, Producer, Resolve, Wait
from scheduler.runtime.streams import Connection

# It calls `function(*args)` on the runtime's loop, which under trio is the caller's own. It gives
# async code something to await, and blocking code the result. From another thread, it first tries
# the keyword `speculate(*args)` there, if that is given and the loop is asleep.
Bridge = Callable[..., Any]


class EndOfStream(Error, EOFError):
    """What `receive` raises once the function has returned, and all that it sent has been read."""

    def __init__(self) -> None:
        super().__init__(Code.OUT_OF_RANGE, "The stream has ended. Its `result` is ready.")


class _BaseStream(Generic[R]):
    def __init__(self, connection: Connection, current_task: Callable[[], Hashable]) -> None:
        self._connection, self._current_task = connection, current_task
        self._note_reader()

    @property
    def result(self) -> R:
        """What the function returned. It is there once the stream has been read to its end."""
        result: R = self._connection.result
        return result

    def _note_reader(self) -> None:
        if len(readers := self._connection.readers) < 2:
            readers.add(self._current_task())


class Stream(_BaseStream[R]):
    """A call in progress, which sends values to its caller and receives others.

    `async for` gives the values that the function sends, until it returns.
    """

    def __init__(self, connection: Connection) -> None:
        self._wait, current_task = _this_loop()
        super().__init__(connection, current_task)

    async def send(self, value: Any) -> None:
        """Give a copy of a value to the function's next `recv`. Wait if that is far behind."""
        attempt = self._connection.sending(value, self._current_task())
        await self._wait(self._connection.to_caller, attempt)

    async def send_eof(self) -> None:
        """End the input. After the values sent so far, `recv` says that there are no more."""
        await self._wait(self._connection.to_caller, self._connection.end_input)

    async def receive(self) -> Any:
        """Wait for the next value that the function sends. After the last, raise `EndOfStream`."""
        try:
            return await self.__anext__()
        except StopAsyncIteration:
            raise EndOfStream from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._note_reader()
        if (value := await self._wait(self._connection.to_caller, self._connection.take)) is END:
            raise StopAsyncIteration
        return value


class BlockingStream(_BaseStream[R]):
    """A `Stream` of a blocking runtime, for a plain `for`. Its methods need no `await`."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, threading.get_ident)

    def send(self, value: Any) -> None:
        """Give a copy of a value to the function's next `recv`. Wait if that is far behind."""
        attempt = self._connection.sending(value, self._current_task())
        self._connection.to_caller.block_until(attempt)

    def send_eof(self) -> None:
        """End the input. After the values sent so far, `recv` says that there are no more."""
        self._connection.end_input()

    def receive(self) -> Any:
        """Wait for the next value that the function sends. After the last, raise `EndOfStream`."""
        for value in self:
            return value
        raise EndOfStream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._note_reader()
        return _next(self._connection)


class _Results:
    def __init__(self, mapper: Mapper, wait: Wait) -> None:
        self._mapper, self._wait = mapper, wait

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (value := await self._wait(self._mapper.to_caller, self._mapper.take)) is END:
            raise StopAsyncIteration
        return value


class _BlockingResults:
    def __init__(self, mapper: Mapper) -> None:
        self._mapper = mapper

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return _next(self._mapper)


def _next(producer: Producer) -> Any:
    if (value := producer.to_caller.block_until(producer.take)) is END:
        raise StopIteration
    return value


def _this_loop() -> tuple[Wait, Callable[[], Hashable]]:
    """How to wait on the event loop that is running, and how to tell its tasks apart."""
    if trio.lowlevel.in_trio_task():
        return Signal.until, trio.lowlevel.current_task
    import asyncio  # It is slow to import.

    from scheduler.runtime.under_asyncio import until

    return until, asyncio.current_task


class _BaseBlocks:
    def __init__(
        self, process: ProcessRuntime, bridge: Bridge, resolve: Resolve, batcher: Any = None
    ) -> None:
        self._process, self._bridge = process, bridge
        self._resolve, self._batcher = resolve, batcher

    async def _start(self, producer: Producer) -> None:
        self._process.runs.require_open()
        await producer.start(self._process.services)

    async def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Start:
        if self._batcher:
            return partial(self._batcher.call, args, kwargs)
        executable, tensors = await self._resolve(args, kwargs)
        return partial(executable.call_flat, tensors)


class Blocks(_BaseBlocks):
    """Opens the blocks of `stream` and `map` for async code, around one function."""

    @asynccontextmanager
    async def stream(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> AsyncIterator[Stream[Any]]:
        async with self._running(connection := Connection(self._resolve, args, kwargs)):
            yield Stream(connection)

    @asynccontextmanager
    async def map(self, items: Any, limit: int, ordered: bool) -> AsyncIterator[AsyncIterator[Any]]:
        wait, _ = _this_loop()
        async with self._running(mapper := Mapper(self._bind, items, limit, ordered, wait)):
            yield _Results(mapper, wait)

    @asynccontextmanager
    async def _running(self, producer: Producer) -> AsyncIterator[None]:
        with producer.closing():
            try:
                await self._bridge(self._start, producer)
                yield
            finally:
                if not producer.has_ended:
                    with suppress(Error):  # A runtime that has closed has stopped it.
                        await self._bridge(producer.stop)


class BlockingBlocks(_BaseBlocks):
    """Opens the blocks of `stream` and `map` for blocking code, around one function."""

    @contextmanager
    def stream(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[BlockingStream[Any]]:
        with self._running(connection := Connection(self._resolve, args, kwargs)):
            yield BlockingStream(connection)

    @contextmanager
    def map(self, items: Any, limit: int, ordered: bool) -> Iterator[Iterator[Any]]:
        with self._running(mapper := Mapper(self._bind, items, limit, ordered, None)):
            yield _BlockingResults(mapper)

    @contextmanager
    def _running(self, producer: Producer) -> Iterator[None]:
        with producer.closing():
            try:
                self._bridge(self._start, producer)
                yield
            finally:
                if not producer.has_ended:
                    with suppress(Error):  # A runtime that has closed has stopped it.
                        self._bridge(producer.stop)
