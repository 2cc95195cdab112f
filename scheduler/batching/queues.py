"""Batches, and the queues in which they gather.

Calls that may be joined share a queue, which has at most one open batch. That batch takes more
calls until it is full, or until its timeout has passed and the queue has room. So batches grow with
the load, and a call on an idle queue waits for nothing.
"""

import math
from collections.abc import Hashable, Sequence
from contextvars import copy_context
from typing import Any

import trio

from scheduler.batching.recipes import Recipe

# A batch with an async op may be waiting and not computing, so the next waits only this long.
SECONDS_BEHIND_ASYNC_OPS = 0.002
QUIET_PASSES = 3  # Of the event loop. After these with no new call, a batch expects no more.
MIN_SECONDS_TO_LINGER = 0.001


class Member:
    """One call in a batch. If it is woken without results, it is to run alone."""

    batch: "Batch"
    results: Sequence[Any] | None = None

    def __init__(self, tensors: Sequence[Any], rows: int) -> None:
        self.tensors, self.rows = tensors, rows
        self.context, self.deadline = copy_context(), trio.current_effective_deadline()
        self.woken = trio.Event()


class BatchQueue:
    """The batches of calls that may be joined. It has room while fewer than `width` are running."""

    open: "Batch | None" = None
    batches = running = 0

    def __init__(self, key: Hashable, recipe: Recipe, width: int, *, is_strict: bool) -> None:
        """Unless it `is_strict`, a batch waits for room only as long as that lets it grow."""
        self.key, self.recipe = key, recipe
        self._width, self.is_strict = width, is_strict
        self._waiting = trio.lowlevel.ParkingLot()

    @property
    def has_room(self) -> bool:
        return self.running < self._width

    async def wait_for_room(self) -> None:
        while not self.has_room:
            await self._waiting.park()

    def end_run(self) -> None:
        self.running -= 1
        if self._waiting and self.has_room:
            self._waiting.unpark()


class Batch:
    """Calls that run as one. Its members may leave at any time."""

    rows = 0
    shared: Sequence[Any] = ()  # The tensors that are not rows, once it has two members.
    started: float | None = None
    is_retry = False  # It is half of one that failed.

    def __init__(self, queue: BatchQueue) -> None:
        self.queue = queue
        self.members: dict[Member, None] = {}
        self.scope, self.ended = trio.CancelScope(), trio.Event()
        self._gathering, self._timer = trio.CancelScope(), trio.CancelScope()
        queue.batches += 1

    def add(self, member: Member) -> None:
        if self.members and not self.shared:
            self.shared = self.queue.recipe.keep_shared(member.tensors)
        self.members[member], member.batch = None, self
        self.rows += member.rows

    def remove(self, member: Member) -> None:
        del self.members[member]
        self.rows -= member.rows

    def wait_at_most(self, seconds: float, member: Member) -> None:
        """Bound its timeout, which may use up no more than half of a member's time."""
        now = trio.current_time()
        due = now + min(seconds, (member.deadline - now) / 2)
        self._timer.deadline = min(self._timer.deadline, due)

    def close(self) -> None:
        if self.queue.open is self:
            self.queue.open = None
            self._gathering.cancel()

    async def gather(self, usual_seconds: float, *, has_timeout: bool) -> None:
        """Take calls until it is time to run. `usual_seconds` is what a batch takes."""
        queue = self.queue
        with self._gathering:
            if queue.open is self and has_timeout:
                with self._timer:
                    await trio.sleep_forever()
            if queue.open is self and not queue.is_strict:
                seconds = SECONDS_BEHIND_ASYNC_OPS if queue.recipe.has_async_ops else math.inf
                with trio.move_on_after(seconds):
                    await queue.wait_for_room()
            await self._linger(trio.current_time() + max(usual_seconds, MIN_SECONDS_TO_LINGER))
        if queue.is_strict:
            await queue.wait_for_room()
        self.close()

    async def _linger(self, until: float) -> None:
        """Stay open while calls trickle in, as a map's do. A kernel on the loop would stop them."""
        quiet_passes = 0
        while self.queue.open is self and quiet_passes < QUIET_PASSES:
            rows = self.rows
            await trio.lowlevel.checkpoint()
            is_growing = self.rows > rows and trio.current_time() < until
            quiet_passes = 0 if is_growing else quiet_passes + 1
