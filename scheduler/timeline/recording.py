"""`scheduler.trace()`, and the object that it gives."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from time import perf_counter

import trio

from devices.errors import invalid
from scheduler.compiler.program import Program
from scheduler.formats.files import quoted, writing
from scheduler.runtime.watching import Watcher, make_watcher
from scheduler.timeline.chrome import chrome_json
from scheduler.timeline.events import Timeline
from scheduler.timeline.log import Log
from scheduler.timeline.picture import picture
from scheduler.timeline.table import table
from scheduler.timeline.watcher import CallWatcher, Clock

DEFAULT_LIMIT = 200_000

_FORMATS = {".json": chrome_json, ".svg": picture}


class Trace:
    """What the calls made within a `with scheduler.trace()` block did.

    It prints as a table and shows in a notebook as a picture. Any thread may read it, at any time.
    """

    def __init__(self, limit: int) -> None:
        self._log = Log(limit)
        self._lock = RLock()
        self._in_flight: dict[CallWatcher, None] = {}
        self._calls_begun = 0
        self._origins: dict[Callable[[], float], float] = {}  # For each clock.
        self._last_read: Timeline | None = None  # While nothing has happened since.
        self._is_open = True

    @property
    def timeline(self) -> Timeline:
        """The events so far. Whatever is still under way ends at this moment."""
        with self._lock:
            if self._last_read:
                return self._last_read
            log = self._log.copy()
            for watcher in self._in_flight:
                for event in watcher.unfinished():
                    log.add(event)
            timeline = log.timeline(is_virtual=bool(self._origins.keys() - {perf_counter}))
            self._last_read = None if self._in_flight else timeline
        return timeline

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a picture to a `.svg` file, or Chrome's trace format to a `.json` one."""
        path = Path(path)
        text = format_for(path)(self.timeline)
        with writing(path) as stream:
            stream.write(text.encode())

    def __str__(self) -> str:
        return table(self.timeline)

    __repr__ = __str__

    def _repr_svg_(self) -> str:
        return picture(self.timeline)

    def _watch(self, program: Program) -> Watcher | None:
        if not self._is_open:  # The caller is a task that was started within the block.
            return None
        is_simulated = program.device.has_virtual_time
        read = trio.lowlevel.current_clock().current_time if is_simulated else perf_counter
        with self._lock:
            # Clocks have nothing in common, so each starts where those before it have got to.
            clock = Clock(read, self._origins.setdefault(read, read() - self._log.latest))
            number, self._calls_begun = self._calls_begun, self._calls_begun + 1
            watcher = CallWatcher(
                program, number, clock, self._log, self._lock, self._in_flight.pop
            )
            self._in_flight[watcher] = self._last_read = None
        return watcher


@contextmanager
def trace(*, limit: int = DEFAULT_LIMIT) -> Iterator[Trace]:
    """Record each call that begins within the block, in this task or in one that it starts.

    The timeline ends after `limit` events. The table counts them all.
    """
    if not isinstance(limit, int) or limit < 0:
        raise invalid(f"limit must be a whole number of events, 0 or more, not {limit!r:.80}.")
    recording = Trace(limit)
    token = make_watcher.set(recording._watch)
    try:
        yield recording
    finally:
        recording._is_open = False
        make_watcher.reset(token)


def format_for(path: Path) -> Callable[[Timeline], str]:
    if (render := _FORMATS.get(path.suffix.lower())) is None:
        raise invalid(
            f"Cannot tell how to write a trace to {quoted(path)}. "
            "End its name with .svg for a picture, or with .json for Perfetto."
        )
    return render
