"""The caller's part of a run, whose ending is the whole run's."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import trio

from scheduler.cluster.part import Channel, Part
from scheduler.graph.nodes import Node
from scheduler.runtime.failures import never_finishes

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller


class CallersPart(Part):
    peer: "Caller"

    def __init__(self, workers: Collection[int], *args: Any) -> None:
        super().__init__(*args)
        self.workers = workers  # Those that the run may reach.
        self._waiting_on: dict[int, list[Node | None]] = {}  # Each worker, when it last fell idle.

    @trio.lowlevel.enable_ki_protection
    async def execute(self, args: Sequence[Any]) -> Sequence[Any]:
        has_results = False
        try:
            results = await self.run.execute(args)
            has_results = True
            return results
        finally:
            self.close()
            self.peer.end(self, has_results=has_results)

    def note_stall(
        self, worker: int, counts: Mapping[Channel, int], waiting: list[Node | None]
    ) -> None:
        with self._counting:
            self._in_transit.update(counts)
            self._waiting_on[worker] = waiting

    def stalled(self) -> None:
        if self.run_id.may_stall:
            with self._counting:
                is_stuck = not any(self._in_transit.values())
                elsewhere = [node for nodes in self._waiting_on.values() for node in nodes]
            if is_stuck:
                self.run.abort(never_finishes([*self.run.waiting_recvs(), *elsewhere]))
