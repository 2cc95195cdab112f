"""The runtime for blocking code."""

from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from threading import current_thread
from typing import Any

from devices.cpu import ThreadedCpu
from devices.errors import Code, Error
from scheduler.ops.user import Work
from scheduler.runtime.facade import Facade
from scheduler.runtime.process import Runtime
from scheduler.runtime.trio_thread import PATIENCE_AFTER_CTRL_C, Opener, TrioThread


@contextmanager
def open_for_blocking_code(opener: Opener) -> Iterator[Facade]:
    thread = TrioThread(opener)
    patience = None
    try:
        yield Facade(thread.opened.result(), partial(_block, thread))
    except KeyboardInterrupt:
        patience = PATIENCE_AFTER_CTRL_C
        raise
    finally:
        with suppress(futures.TimeoutError):
            thread.stop().result(patience)


def _block(thread: TrioThread, work: Work) -> Any:
    if thread.is_current or _is_on_a_device(thread.opened.result()):
        raise Error(
            Code.FAILED_PRECONDITION,
            "An op can't make a blocking call to its own runtime, which would wait for ever. "
            "Use open_runtime() and an async op.",
        )
    future, start, cancel = thread.prepare(work)
    try:
        start()  # In here, as the work may be well under way before this returns.
        return future.result()
    finally:
        if not future.done():  # Ctrl-C.
            cancel()
            futures.wait([future], PATIENCE_AFTER_CTRL_C)


def _is_on_a_device(runtime: Runtime) -> bool:
    here = current_thread()
    return any(isinstance(d, ThreadedCpu) and d.thread is here for d in runtime.devices)
