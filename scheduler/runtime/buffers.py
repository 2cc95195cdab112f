"""The values that are on their way between a stream's run and its caller, in one direction."""

import threading
from collections import deque
from typing import Any

from rendezvous import NOTHING_YET

MAX_VALUES = 16
MAX_BYTES = 1 << 20


class Buffer:
    """A queue for any thread. It takes whatever is put in, and says when its sender should wait."""

    def __init__(self) -> None:
        self._values: deque[tuple[Any, int]] = deque()
        self._lock = threading.Lock()
        self.bytes = 0
        self.is_full = False  # It stays so until it is half empty, so that its sender wakes seldom.

    def __len__(self) -> int:
        return len(self._values)

    def put(self, value: Any, size: int) -> None:
        with self._lock:
            self._values.append((value, size))
            self.bytes += size
            if len(self._values) >= MAX_VALUES or self.bytes >= MAX_BYTES:
                self.is_full = True

    def take(self) -> Any:
        with self._lock:
            if not self._values:
                return NOTHING_YET
            value, size = self._values.popleft()
            self.bytes -= size
            if len(self._values) <= MAX_VALUES // 2 and self.bytes <= MAX_BYTES // 2:
                self.is_full = False
            return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self.bytes, self.is_full = 0, False
