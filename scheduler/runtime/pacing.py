"""Keep a loop of Sends from running far ahead of the Recvs that answer them.

Loops that partitioning spreads need none of this, as each iteration ends on all devices before the
next begins. Those with a file's own Sends do. But such a sender may have to finish before anything
is received, so it can only be slowed: whenever a pause has not helped, it gets twice the room.
"""

from collections.abc import Callable
from typing import Any

import trio

from devices.errors import Code, Error
from devices.sizes import size_in_bytes
from rendezvous import Key, Table
from scheduler.ops.protocol import Await

ROOM = 1 << 20  # Bytes that may wait under one key, at first.
MAX_ROOM = 1 << 30
MIN_SIZE = 4096  # What any value counts for.
PATIENCE = 16  # Slices without a receipt, at first. It grows with the room.


class Pacer:
    def __init__(self, table: Table, slice_length: float) -> None:
        self._table = table
        self._slice = slice_length
        self._room = ROOM
        self._paused = 0

    def pause(self, key: Key, value: Any, count_active: Callable[[], int]) -> Await | None:
        """What the strand that has just sent this value should wait for, if anything."""
        # For strings, the first counts only their pointers, and the second only their text.
        size = max(getattr(value, "nbytes", 0), size_in_bytes(value), MIN_SIZE)
        if (backlog := self._backlog(key, size)) > MAX_ROOM:
            raise Error(
                Code.RESOURCE_EXHAUSTED,
                f"{self._table.unreceived(key):,} values that this Send has sent are waiting for "
                f"a Recv, which is past the limit of {MAX_ROOM >> 30} GiB. Is its loop endless?",
            )
        return Await(self._wait, (key, size, count_active)) if backlog > self._room else None

    def _backlog(self, key: Key, size: int) -> int:
        return (self._table.unreceived(key) - 1) * size

    async def _wait(self, key: Key, size: int, count_active: Callable[[], int]) -> None:
        self._paused += 1
        try:
            idle_slices = 0
            while (backlog := self._backlog(key, size)) > self._room // 2:
                is_alone = count_active() <= self._paused
                if is_alone or idle_slices * ROOM >= PATIENCE * self._room:
                    self._room = 2 * max(self._room, backlog)
                    return
                await trio.sleep(self._slice)
                idle_slices = idle_slices + 1 if self._backlog(key, size) >= backlog else 0
        finally:
            self._paused -= 1
