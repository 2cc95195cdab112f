"""A run on simulated devices.

It is the same driver, on the clock of the device that is driving, which runs ahead of trio's
within a slice. So whatever that slice starts elsewhere is held back until its time has come.
"""

from collections.abc import Sequence
from typing import Any, cast

import trio
from attrs import frozen

from devices.device import Device
from devices.simulated import Simulated
from devices.sizes import size_in_bytes
from devices.timeslice import Timeslice
from rendezvous import NOTHING_YET, Key
from scheduler.compiler.program import Program
from scheduler.ops.protocol import Await
from scheduler.runtime.depth_first import stays_with_driver
from scheduler.runtime.run import Run
from scheduler.runtime.strand import Strand
from scheduler.runtime.watching import Watcher


@frozen
class _Parcel:
    value: Any
    source: Simulated
    sent_at: float


class SimulatedRun(Run):
    def __init__(self, program: Program, timeslice: Timeslice, watcher: Watcher | None = None):
        super().__init__(program, timeslice, watcher)
        self.hands_off = False
        self.send, self._take = self._post, self._collect
        self._trio_clock = trio.lowlevel.current_clock()
        self._last_slices: dict[Device, tuple[Strand, float]] = {}  # Whose each is, and its end.

    def is_driving(self, strand: Strand) -> bool:
        latest, end = self._last_slices.get(strand.device, (None, 0.0))
        return latest is strand and end > self._trio_clock.current_time()

    def now(self) -> float:
        return _device(self._current).now if self._current else trio.current_time()

    @trio.lowlevel.enable_ki_protection
    async def execute(self, args: Sequence[Any]) -> Sequence[Any]:
        try:
            results = await super().execute(args)
        finally:
            self.rendezvous.clear()
            del self.send, self._take  # They would tie the run into a cycle.
            end = max((end for _, end in self._last_slices.values()), default=0.0)
            if end > trio.current_time():  # As on a real device, the kernels in progress must end.
                with trio.CancelScope(shield=True):
                    await trio.sleep_until(end)
            self._last_slices.clear()
        await trio.lowlevel.checkpoint_if_cancelled()
        return results

    def drive(self, strand: Strand) -> float:
        device = _device(strand)
        device.catch_up()
        self.clock = device.clock
        elapsed = super().drive(strand)
        self._last_slices[device] = strand, device.now
        return elapsed

    def _post(self, key: Key, value: Any) -> None:
        assert self._current is not None
        if self._watcher:
            self._watcher.sent(key, value)
        self.rendezvous.send(key, _Parcel(value, _device(self._current), self.now()))

    def _collect(self, key: Key, strand: Strand) -> Any:
        if (parcel := self._table.take(key, strand)) is NOTHING_YET:
            return NOTHING_YET
        arrival = self._arrival(parcel, strand)
        if arrival <= self.now():
            return parcel.value
        strand.value = parcel.value
        self._enqueue_at(arrival, strand)
        return NOTHING_YET

    def _arrival(self, parcel: _Parcel, strand: Strand) -> float:
        time = parcel.sent_at
        if parcel.source is not strand.device:
            time = parcel.source.arrival(strand.device, size_in_bytes(parcel.value), time)
        if self._watcher:
            self._watcher.arrives(strand, time)
        return time

    def enqueue(self, strand: Strand) -> None:
        time = self.now()
        if isinstance(parcel := strand.value, _Parcel):
            time, strand.value = self._arrival(parcel, strand), parcel.value
        if self._timeslice.hand_off and stays_with_driver(strand, self._current):
            self.ready.append(strand)
        else:
            self._enqueue_at(time, strand)

    def _enqueue_at(self, time: float, strand: Strand) -> None:
        self._active += 1
        if time <= trio.current_time():
            self._submit(strand)
        else:
            self._nursery.start_soon(self._submit_at, time, strand)

    async def _submit_at(self, time: float, strand: Strand) -> None:
        await trio.sleep_until(time)
        if strand.run:
            self._submit(strand)

    def _start_awaiting(self, strand: Strand, request: Await) -> None:
        super()._start_awaiting(strand, Await(_await_at, (self.now(), request)))


async def _await_at(time: float, request: Await) -> Any:
    await trio.sleep_until(time)
    return await request.function(*request.args)


def _device(strand: Strand) -> Simulated:
    return cast(Simulated, strand.device)
