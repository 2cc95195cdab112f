"""Call into a runtime's thread from blocking code."""

from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from threading import current_thread
from typing import Any

from devices.errors import Code, Error
from rendezvous import NOTHING_YET
from scheduler.background import is_in_a_job
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.trio_thread import TIMEOUT_AFTER_CTRL_C, Opener, TrioThread


@contextmanager
def open_for_blocking_code(opener: Opener) -> Iterator[tuple[ProcessRuntime, Callable[..., Any]]]:
    """Give what was opened, and a function that calls an async function there and waits for it."""
    thread = TrioThread(opener)
    timeout = None
    try:
        yield thread.opened.result(), partial(_block, thread)
    except KeyboardInterrupt:
        timeout = TIMEOUT_AFTER_CTRL_C
        raise
    finally:
        with suppress(futures.TimeoutError):
            thread.stop().result(timeout)


def _block(
    thread: TrioThread,
    work: Callable[..., Any],
    *args: Any,
    speculate: Callable[..., Any] | None = None,
) -> Any:
    # A job may be tracing, and would take the kernels for the user's code.
    if speculate and not is_in_a_job():
        result = thread.baton.borrow(speculate, *args)
        if result is not NOTHING_YET:
            return result
    here = current_thread()
    if thread.is_current or any(here is d.thread for d in thread.opened.result().devices):
        raise Error(
            Code.FAILED_PRECONDITION,
            "An op can't make a blocking call to its own runtime, which would wait for ever. "
            "Use open_runtime() and an async op.",
        )
    future, spawn, cancel = thread.prepare(partial(work, *args))
    try:
        thread.start(spawn)  # In here, as the work may be well under way before this returns.
        return future.result()
    finally:
        if not future.done():  # Ctrl-C.
            cancel()
            futures.wait([future], TIMEOUT_AFTER_CTRL_C)
        del future, spawn  # As in `TrioThread.prepare`.
