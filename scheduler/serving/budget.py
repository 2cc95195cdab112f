"""The memory that requests and their answers take, outside their runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from devices.errors import Code, Error

MAX_MESSAGES_HELD = 8  # All requests and answers together take no more than so many of the largest.
SMALL_REQUEST_BYTES = 64 << 10  # These are never refused for the memory that others hold.
ITEM_BYTES = 128  # What a string or a message takes, with its copies, besides its contents.
MIN_ITEMS = 1 << 10


class TooLarge(Error):
    def __init__(self, limit: int, unit: str = "bytes") -> None:
        super().__init__(
            Code.RESOURCE_EXHAUSTED, f"The request is past the server's limit of {limit:,} {unit}."
        )


class ServerBudget:
    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes, self.held = max_message_bytes, 0
        self.lock = threading.Lock()  # Large messages are converted on a thread.


class RequestBudget:
    """What one request holds: its body, whatever that expands to, and then its answer."""

    def __init__(self, server: ServerBudget) -> None:
        self._server, self.limit = server, server.max_message_bytes
        self.held = self._items = 0
        self._is_closed = False

    def spend(self, size: int) -> None:
        """Hold memory for something that must fit in one message."""
        if size > self.limit:
            raise TooLarge(self.limit)
        self.hold(size)

    def hold(self, size: int) -> None:
        with self._server.lock:
            if self._is_closed:  # A conversion on a thread can outlast its cancelled request.
                raise client_has_gone()
            self.held += size
            self._server.held += size
        room = MAX_MESSAGES_HELD * self.limit
        if size > 0 and self.held > SMALL_REQUEST_BYTES and self._server.held > room:
            if self.held > room:
                message = f"The request and its answer would take over {room:,} bytes of memory."
                raise Error(Code.RESOURCE_EXHAUSTED, message)
            raise Error(Code.UNAVAILABLE, "The server holds too many large messages. Try later.")

    def hold_tensor(self, array: NDArray[Any]) -> None:
        if array.dtype.hasobject:
            self.count_items(array.size)
        else:
            self.hold(array.nbytes)

    def count_items(self, count: int) -> None:
        """Count what becomes an object of its own, however few bytes it is sent as."""
        self._items += count
        if self._items > (most := max(self.limit // ITEM_BYTES, MIN_ITEMS)):
            raise TooLarge(most, "strings, examples and fields")
        self.hold(count * ITEM_BYTES)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """Give back, at the end of the block, what it has held."""
        before = self.held
        yield
        self.hold(before - self.held)

    def close(self, keeping: int = 0) -> None:
        """Give back all but these bytes, and take no more."""
        with self._server.lock:
            self._server.held += keeping - self.held
            self.held, self._is_closed = keeping, True


def outputs_too_large(limit: int) -> Error:
    message = f"The outputs are past the server's limit of {limit:,} bytes."
    return Error(Code.RESOURCE_EXHAUSTED, message)


def client_has_gone() -> Error:
    return Error(Code.CANCELLED, "The client has gone.")
