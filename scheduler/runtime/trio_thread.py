"""A runtime on one background thread, for callers that are not under trio."""

import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any

import trio

from devices.errors import Code, Error
from scheduler.background import closed_runtime
from scheduler.ops.user import Work, on_callers_loop
from scheduler.runtime import forks
from scheduler.runtime.baton import Baton
from scheduler.runtime.failures import sole_exception
from scheduler.runtime.outbox import AfterPass, Callback
from scheduler.runtime.process import ProcessRuntime

Opener = Callable[[], AbstractAsyncContextManager[ProcessRuntime]]

# Seconds. A kernel can't be interrupted on another thread, and the user has asked to leave.
TIMEOUT_AFTER_CTRL_C = 0.25


class TrioThread:
    """A thread that keeps a runtime open, and runs other threads' calls as its tasks."""

    def __init__(self, opener: Opener) -> None:
        self.opened: futures.Future[ProcessRuntime] = _uncancellable_future()
        self.closed: futures.Future[None] = _uncancellable_future()
        self.baton = Baton()
        self.after_pass = AfterPass()
        self._is_closing = False
        self._fork = forks.current
        self._stop = trio.Event()
        self._started: futures.Future[None] = _uncancellable_future()
        self._thread = threading.Thread(
            target=self._main, args=[opener], name="trioflow", daemon=True
        )
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _main(self, opener: Opener) -> None:
        try:
            trio.run(self._serve, opener, instruments=[self.after_pass, self.baton])
        except BaseException as raised:
            failure = sole_exception(raised) if isinstance(raised, BaseExceptionGroup) else raised
            if not self.opened.done():
                self.opened.set_exception(failure)
                self.closed.set_result(None)
            else:
                self.closed.set_exception(failure)
        else:
            self.closed.set_result(None)

    async def _serve(self, opener: Opener) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._nursery:
            self._started.set_result(None)
            try:
                async with opener() as runtime:
                    self.opened.set_result(runtime)
                    await self._stop.wait()
            finally:
                self._is_closing = True
            self._nursery.cancel_scope.cancel()

    def prepare(
        self, work: Work, on_loop: Callable[[Work], Awaitable[Any]] | None = None
    ) -> tuple[futures.Future[Any], Callback, Callback]:
        """The work's future, a callback for `start`, and a function that cancels the work."""
        if self._fork is not forks.current:
            raise forks.inherited_runtime()
        if self._is_closing:
            raise closed_runtime()
        future, scope = _uncancellable_future(), trio.CancelScope()

        async def task(future: futures.Future[Any]) -> None:
            on_callers_loop.set(on_loop)
            try:
                with scope:
                    future.set_result(await work())
            except trio.Cancelled:
                raise
            except BaseException as failure:  # SystemExit too, which is the caller's to act on.
                future.set_exception(failure)
            finally:
                if not future.done():
                    future.set_exception(Error(Code.CANCELLED, "The runtime was closed."))
                del future  # Its failure leads back here, and a cycle would keep arguments alive.

        def spawn() -> None:
            if self._is_closing:
                future.set_exception(closed_runtime())
            else:
                self._nursery.start_soon(task, future)

        context = contextvars.copy_context()
        return future, partial(context.run, spawn), partial(self.call_soon, scope.cancel)

    def start(self, spawn: Callback) -> None:
        """Start prepared work. If the thread has ended, its future gets an error that says so."""
        try:
            self._token.run_sync_soon(spawn)
        except trio.RunFinishedError:
            spawn()

    def call_soon(self, function: Callable[..., None], *args: Any) -> None:
        """Call a function on the thread, ahead of any later work, unless the thread has ended."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)

    def stop(self) -> futures.Future[None]:
        """Close the runtime. The future is done when the thread is."""
        if self._fork is not forks.current:  # The thread stayed with the parent.
            self.closed = futures.Future()
            self.closed.set_result(None)
        else:
            self._is_closing = True
            self._started.add_done_callback(self._stop_soon)
        return self.closed

    def _stop_soon(self, _: futures.Future[None]) -> None:
        def stop() -> None:
            self._stop.set()
            if not self.opened.done():  # A cluster may take long to start.
                self._nursery.cancel_scope.cancel()

        self.call_soon(stop)


def _uncancellable_future() -> futures.Future[Any]:
    """Make a future that asyncio can't mark as cancelled while its work goes on."""
    future: futures.Future[Any] = futures.Future()
    future.set_running_or_notify_cancel()
    return future
