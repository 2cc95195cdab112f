"""The runtime for asyncio code, whose async ops run on the caller's own loop."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

import trio
from attrs import define

from devices.errors import Code, Error
from rendezvous import NOTHING_YET
from rendezvous.signals import Attempt, Signal
from scheduler.ops.user import Work
from scheduler.runtime.asyncio_pauses import pausing
from scheduler.runtime.isolation import Receipt, receipts
from scheduler.runtime.outbox import Callback, Outbox
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.speculation import AWAKE_IN_LINE
from scheduler.runtime.trio_thread import TIMEOUT_AFTER_CTRL_C, Opener, TrioThread

SPECULATION_IN_A_PASS = 0.001  # Seconds. Calls past this wait for a later pass.


@define
class _Presses:
    count: int = 0


@asynccontextmanager
async def open_for_asyncio(opener: Opener) -> AsyncIterator[tuple[Any, Callable[..., Any]]]:
    """Give what was opened, and an async function that awaits another on its thread."""
    thread, ctrl_c = TrioThread(opener), _Presses()
    try:
        with _counting(ctrl_c):
            yield await _result(thread.opened), _Bridge(thread, ctrl_c).call
    finally:
        closed = _result(thread.stop())
        with suppress(TimeoutError):
            await asyncio.wait_for(closed, TIMEOUT_AFTER_CTRL_C if ctrl_c.count else None)


class _Bridge:
    """The way from one asyncio loop to the runtime's thread."""

    def __init__(self, thread: TrioThread, ctrl_c: _Presses) -> None:
        self._thread, self._ctrl_c = thread, ctrl_c
        self._loop = loop = asyncio.get_running_loop()
        self._await_here = partial(await_on, loop)
        self._calls = Outbox(thread.start, loop.call_soon)
        self._answers = Outbox(partial(_call_on, loop), thread.after_pass.add)
        self._spent = 0.0  # On speculative runs, in this pass of the loop.
        self._front, self._callers_waiting = asyncio.Semaphore(AWAKE_IN_LINE), 0

    async def call(
        self, work: Callable[..., Any], *args: Any, speculate: Callable[..., Any] | None = None
    ) -> Any:
        if asyncio.get_running_loop() is not self._loop:  # The runtime was opened on another.
            return await _Bridge(self._thread, self._ctrl_c)._call_there(work, *args)
        if speculate:
            if waits := self._callers_waiting or self._spent >= SPECULATION_IN_A_PASS:
                await self._wait_for_a_pass()
            start = perf_counter()
            result = self._thread.baton.borrow(speculate, *args)
            self._charge(perf_counter() - start)
            if result is not NOTHING_YET:
                if not waits:
                    await asyncio.sleep(0)
                return result
        return await self._call_there(work, *args)

    async def _wait_for_a_pass(self) -> None:
        """Wait behind earlier calls for a pass with time to spare, as `Speculator` does on trio."""
        self._callers_waiting += 1
        try:
            async with self._front:
                await asyncio.sleep(0)
                while self._spent >= SPECULATION_IN_A_PASS:  # noqa: ASYNC110
                    await asyncio.sleep(0)
        finally:
            self._callers_waiting -= 1

    def _charge(self, seconds: float) -> None:
        if not self._spent:
            self._loop.call_soon(self._begin_pass)
        self._spent += seconds

    def _begin_pass(self) -> None:
        self._spent = 0.0

    async def _call_there(self, work: Callable[..., Any], *args: Any) -> Any:
        thread, ctrl_c, ended = self._thread, self._ctrl_c, self._loop.create_future()
        # A server's requests may each make several steps, and have no caller here to cancel them.
        opened = thread.opened.result()
        receipt = Receipt(opened.runs.isolation) if isinstance(opened, ProcessRuntime) else None
        is_received = True

        def with_receipt() -> Any:
            receipts.set(receipt)
            return work(*args)

        def settle(_: object) -> None:
            if receipt and receipt.step:
                thread.call_soon(
                    partial(receipt.isolation.give_up_turn, is_kept=is_received), receipt.step
                )

        future, spawn, cancel = thread.prepare(with_receipt, self._await_here)
        future.add_done_callback(partial(self._announce, ended))
        earlier = ctrl_c.count
        try:
            self._calls.post(spawn)
            with pausing():
                await ended
            return future.result()
        except (asyncio.CancelledError, KeyboardInterrupt):
            is_received = False
            raise
        finally:
            future.add_done_callback(settle)
            if not future.done():
                cancel()
                await _ended(future, gives_up=lambda: ctrl_c.count > earlier)
            del future, spawn  # As in `TrioThread.prepare`.

    def _announce(self, ended: asyncio.Future[None], _: object) -> None:
        if self._thread.is_current:
            self._answers.post(partial(_wake, ended))
        else:
            _call_on(self._loop, partial(_wake, ended))


@contextmanager
def _counting(ctrl_c: _Presses) -> Iterator[None]:
    """Count Ctrl-Cs, which asyncio turns into cancellations like any other."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def count(number: int, frame: FrameType | None) -> None:
        ctrl_c.count += 1
        usual(number, frame)

    signal.signal(signal.SIGINT, count)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is count:
            signal.signal(signal.SIGINT, usual)


async def _result(future: futures.Future[Any]) -> Any:
    try:
        with pausing():
            return await asyncio.wrap_future(future)
    finally:
        del future


async def _ended(future: futures.Future[Any], gives_up: Callable[[], bool]) -> None:
    """Wait for cancelled work to unwind, so that nothing of a call outlives it."""
    while not future.done():
        with suppress(Exception, asyncio.CancelledError):
            await asyncio.wait_for(_result(future), TIMEOUT_AFTER_CTRL_C)
        if gives_up():
            return


async def until(changed: Signal, attempt: Attempt) -> Any:
    """Under asyncio, wait until an attempt succeeds, as `Signal.until` does under trio."""
    await asyncio.sleep(0)  # Or a caller that never has to wait would keep the loop to itself.
    loop = asyncio.get_running_loop()
    while (outcome := attempt()) is NOTHING_YET:
        woken = loop.create_future()
        changed.watch(wake := partial(_call_on, loop, partial(_wake, woken)))
        try:
            if (outcome := attempt()) is not NOTHING_YET:
                break
            with pausing():
                await woken
        finally:
            changed.unwatch(wake)
    return outcome


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
    with suppress(RuntimeError):  # The loop may be closed.
        loop.call_soon_threadsafe(callback)


async def await_on(loop: asyncio.AbstractEventLoop, work: Work) -> Any:
    """From trio, run an op as a task of an asyncio loop. If cancelled, wait for it to unwind."""
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    tasks: list[asyncio.Future[Any]] = []

    def report(task: asyncio.Future[Any]) -> None:
        if not task.cancelled():
            task.exception()  # Marks it as seen, or asyncio would log one that loses a race.
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    def start() -> None:
        tasks.append(asyncio.ensure_future(work()))
        tasks[0].add_done_callback(report)

    loop.call_soon_threadsafe(start)  # The callback gets this task's context variables.
    try:
        await done.wait()
    finally:
        if not done.is_set():
            with suppress(RuntimeError), trio.CancelScope(shield=True):  # The loop may be closed.
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                await done.wait()
    if tasks[0].cancelled():
        raise Error(Code.CANCELLED, "The op's asyncio task was cancelled.")
    return tasks.pop().result()
