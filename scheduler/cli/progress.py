"""One line on a terminal, which says what long work is doing and is gone when the work is."""

import os
import sys
from contextlib import suppress

from scheduler.text import printable

QUIET_SECONDS = 0.5  # Work that takes less shows nothing.
_USUAL_COLUMNS = 80  # This serves for a terminal that reports no width.


class ProgressLine:
    """A status line with no escape codes. The cursor stays at its start, to be written over."""

    def __init__(self) -> None:
        self.is_wanted = sys.stderr is not None and sys.stderr.isatty()
        self._length = 0

    def show(self, seconds: float, text: str) -> None:
        if self.is_wanted and seconds >= QUIET_SECONDS:
            # In ASCII a character is a column, so the line never wraps, which would stop erasing.
            text = printable(text).encode("ascii", "backslashreplace").decode()
            self._write(f"{seconds:.1f} s: {text}")

    def clear(self) -> None:
        if self._length:
            self._write("")

    def _write(self, text: str) -> None:
        with suppress(OSError):  # The terminal may have gone, which is no reason to stop.
            room = (os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS) - 1
            text = text if len(text) <= room else f"{text[: max(room - 3, 0)]}..."
            sys.stderr.write(f"\r{text.ljust(min(self._length, room))}\r")
            sys.stderr.flush()
            self._length = len(text)
