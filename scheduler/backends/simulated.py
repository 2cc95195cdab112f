"""The backend of simulated devices: kernels that charge their costs, and a run in virtual time.

The run is the same driver, on the clock of the device that is driving, which runs ahead of trio's
within a slice. So whatever that slice starts elsewhere is held back until its time has come.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import trio
from attrs import evolve, frozen

from devices.costs import Kernel, Shapes
from devices.device import Device
from devices.device_set import DeviceSet
from devices.errors import invalid
from devices.kernels import Trait
from devices.simulated import Simulated
from devices.sizes import size_in_bytes
from devices.timeslice import Timeslice
from rendezvous import NOTHING_YET, Key
from scheduler.backends.depth_first import stays_with_driver
from scheduler.compiler.backend import WRITTEN_OUT, Backend, flat
from scheduler.compiler.program import Program
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Await, Steps
from scheduler.ops.user import ASYNC_OP, UsersException, op_name
from scheduler.runtime.run import Run
from scheduler.runtime.strand import Strand
from scheduler.runtime.watching import Watcher


@frozen
class _InTransit:
    value: Any
    source: Simulated
    sent_at: float


class SimulatedRun(Run):
    def __init__(self, program: Program, timeslice: Timeslice, watcher: Watcher | None = None):
        super().__init__(program, timeslice, watcher)
        self.may_hand_off = False
        self.send, self._take = self._post, self._collect
        self._trio_clock = trio.lowlevel.current_clock()
        self._last_slices: dict[Device, tuple[Strand, float]] = {}  # Each device's strand and end.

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
            del self.send, self._take  # Bound methods would tie the run into a cycle.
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
        self.rendezvous.send(key, _InTransit(value, _device(self._current), self.now()))

    def _collect(self, key: Key, strand: Strand) -> Any:
        if (transfer := self._table.take(key, strand)) is NOTHING_YET:
            return NOTHING_YET
        arrival = self._arrival(transfer, strand)
        if arrival <= self.now():
            return transfer.value
        strand.value = transfer.value
        self._enqueue_at(arrival, strand)
        return NOTHING_YET

    def _arrival(self, transfer: _InTransit, strand: Strand) -> float:
        time = transfer.sent_at
        if transfer.source is not strand.device:
            time = transfer.source.arrival(strand.device, size_in_bytes(transfer.value), time)
        if self._watcher:
            self._watcher.arrives(strand, time)
        return time

    def enqueue(self, strand: Strand) -> None:
        time = self.now()
        if isinstance(transfer := strand.value, _InTransit):
            time, strand.value = self._arrival(transfer, strand), transfer.value
        if self.timeslice.hand_off and stays_with_driver(strand, self._current):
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


class SimulatedBackend(Backend):
    has_native_code = False  # A device charges for NumPy's kernels, so it must run those.
    run_class = SimulatedRun

    @classmethod
    @contextmanager
    def serving(cls, devices: DeviceSet) -> Iterator[None]:
        simulated = [device for device in devices if isinstance(device, Simulated)]
        if real := [device for device in devices if device not in simulated]:
            raise invalid(
                f"{real[0]} is real, and would take no time beside simulated devices. "
                "Make all of a runtime's devices simulated, or none."
            )
        for device in simulated:
            device.check_links([other.name for other in simulated])
        yield
        for device in simulated:
            device.check_costs()

    def wrap(self, node: Node, sources: Mapping[str, Node]) -> Node:
        """Have a kernel charge its cost to its device. Calls and bookkeeping are free."""
        op, name, label, device = node.schema, node.name, op_name(node), self.devices[node.device]

        def run(*inputs: Any, **attrs: Any) -> Any:
            device.charge(device.hitch(name, label))
            outputs = op.run(*inputs, **attrs)
            made = () if outputs is None else (outputs,)
            try:
                device.charge(device.cost(Kernel(name, label, _shapes(inputs), _shapes(made))))
            except Exception as exception:  # Of the user's cost function, and not of the kernel.
                raise UsersException(exception) from None
            return outputs

        def wait(*inputs: Any, **attrs: Any) -> Steps:
            if delay := device.hitch(name, label):
                yield Await(trio.sleep, (delay,))
            return (yield from op.run(*inputs, **attrs))

        if op is ASYNC_OP:
            return evolve(node, schema=evolve(op, run=wait))
        if op.waits or Trait.INSTANT in op.traits or op in WRITTEN_OUT:
            return node
        # No kernel is taken for a small one, so the clock is read after each.
        return evolve(node, schema=evolve(op, run=run, elementwise=False))


def _shapes(values: Any) -> Shapes:
    return tuple(getattr(value, "shape", ()) for value in flat(values))
