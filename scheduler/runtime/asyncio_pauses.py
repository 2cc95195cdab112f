"""Pause a busy asyncio loop that waits for the runtime, whose thread needs the GIL too.

`sharing.Stint` says why. asyncio has no hook for its polls, so a timer looks at the thread's time.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from time import thread_time
from weakref import WeakKeyDictionary

from devices import sharing

_waits = WeakKeyDictionary[asyncio.AbstractEventLoop, int]()  # For each loop that has a timer.


@contextmanager
def pausing() -> Iterator[None]:
    loop = asyncio.get_running_loop()
    if loop not in _waits:
        _set_timer(loop)
    _waits[loop] = _waits.get(loop, 0) + 1
    try:
        yield
    finally:
        _waits[loop] -= 1


def _set_timer(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(sharing.STINT_SECONDS, _pause_if_busy, loop, thread_time(), context=Context())


def _pause_if_busy(loop: asyncio.AbstractEventLoop, used_before: float) -> None:
    if not _waits[loop]:
        del _waits[loop]
        return
    if thread_time() - used_before > sharing.STINT_SECONDS / 2:
        sharing.pause()
    _set_timer(loop)
