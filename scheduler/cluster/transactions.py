"""The caller's record of which workers each transaction has reached, and its orders to them."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import trio

from devices import transactions
from devices.errors import Error
from scheduler.cluster.part import Part
from scheduler.ops.protocol import Steps
from scheduler.runtime.isolation import Call

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller
    from scheduler.cluster.worker import Worker


class RemoteTransactions:
    def __init__(self, caller: "Caller") -> None:
        self._caller = caller
        self._numbers: dict[Call, int] = {}
        self._workers: dict[Call, set[int]] = {}

    def join(self, workers: Collection[int]) -> tuple[int | None, bool]:
        """Note that the current transaction reaches these workers, and give it for the run's id."""
        call = transactions.current.get()
        if not (workers and isinstance(call, Call)) or call.is_over:
            return None, False
        return self._reach(call, workers)

    def _reach(self, call: Call, workers: Collection[int]) -> tuple[int, bool]:
        if call not in self._numbers:
            self._numbers[call], self._workers[call] = self._caller.hold_number(), set()
        self._workers[call].update(workers)
        return self._numbers[call], call.is_step

    def reaches(self, call: Call) -> bool:
        return call in self._numbers

    def start(self, work: Callable[..., Awaitable[None]], *args: Any) -> None:
        self._caller.services.start(work, *args)

    async def settle(self, step: Call, readers: Sequence[Call] | None) -> None:
        workers = self._workers[step]
        known = None if readers is None else [self._reach(call, workers) for call in readers]
        await self._tell(step, _settle, self._numbers[step], step.is_over, known)

    async def catch_up(self, call: Call) -> None:
        if self.reaches(call):
            await self._tell(call, _catch_up, self._numbers[call])

    def forget(self, call: Call) -> None:
        if self._workers.pop(call, None) is not None:
            self._caller.release_number(self._numbers.pop(call))

    async def _tell(self, call: Call, order: Callable[..., Steps], *args: Any) -> None:
        async def tell(process: int) -> None:
            with transactions.apart(), suppress(Error):  # A lost worker's state is lost with it.
                await self._caller.ask(process, order, *args)

        async with trio.open_nursery() as nursery:
            for process in self._workers[call]:
                nursery.start_soon(tell, process)


def _settle(
    part: Part, number: int, is_over: bool, readers: Sequence[tuple[int, bool]] | None
) -> Steps:
    worker = cast("Worker", part.peer)
    step = worker.transaction(number, is_step=True)
    step.is_over = is_over
    if readers is None:
        step.roll_back()
    else:
        step.commit(worker.transaction(n, is_step=is_step) for n, is_step in readers)
    yield from ()


def _catch_up(part: Part, number: int) -> Steps:
    if transaction := cast("Worker", part.peer).transactions.get(number):
        transaction.catch_up()
    yield from ()
