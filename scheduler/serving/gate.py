"""The bounded queue in front of one version of a model."""

from collections import OrderedDict

import trio

from devices.errors import Code, Error


class Gate:
    """Lets a few requests run at once, keeps some waiting, and refuses the rest.

    Turns go in order of arrival, until a request expires after waiting. The line is then too long
    for its clients, and each would start just in time to be cancelled. So for as long as that one
    lasted, the newest go first.
    """

    def __init__(self, max_running: int, max_queued: int) -> None:
        self.admitted = 0
        self._capacity = max_running + max_queued
        self._free_turns = max_running
        self._line: OrderedDict[trio.Event, None] = OrderedDict()
        self._newest_first_until = 0.0
        self._emptied = trio.lowlevel.ParkingLot()

    def __enter__(self) -> None:
        """Hold a place, from a request's arrival to its answer."""
        if self.admitted >= self._capacity:
            raise Error(Code.UNAVAILABLE, "The model's queue is full. Try again later.")
        self.admitted += 1

    def __exit__(self, *_: object) -> None:
        self.admitted -= 1
        if not self.admitted:
            self._emptied.unpark_all()

    async def drained(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.admitted:
            await self._emptied.park()

    def turn(self) -> "_Turn":
        return _Turn(self)


class _Turn:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._waiting_since: float | None = None

    async def __aenter__(self) -> None:
        gate = self._gate
        if gate._free_turns:
            gate._free_turns -= 1
            return
        self._waiting_since, called = trio.current_time(), trio.Event()
        gate._line[called] = None
        try:
            await called.wait()
        except trio.Cancelled:
            self._note_loss()
            if called.is_set():
                self._pass_on()
            else:
                del gate._line[called]
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is trio.Cancelled:
            self._note_loss()
        self._pass_on()

    def _note_loss(self) -> None:
        if self._waiting_since is not None:
            until = 2 * trio.current_time() - self._waiting_since
            self._gate._newest_first_until = max(self._gate._newest_first_until, until)

    def _pass_on(self) -> None:
        gate = self._gate
        if gate._line:
            gate._line.popitem(last=trio.current_time() < gate._newest_first_until)[0].set()
        else:
            gate._free_turns += 1
