"""Devices of other processes, as the caller's runtime sees them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from attrs import frozen

from devices.costs import Link
from devices.device import Device
from devices.device_set import device_named
from devices.names import DeviceSpec
from scheduler.cluster.serialization import OnArrival
from scheduler.cluster.transport import ClusterState

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller
    from scheduler.cluster.jobs import Task

CALLER = 0  # The process that opened the runtime. Workers are numbered from 1.

BETWEEN_PROCESSES = Link(latency=8e-4, bandwidth=2e9)  # As measured within one machine.


class Address(NamedTuple):
    process: int
    device: str | None = None  # Without one, the process's first.


@frozen
class ClusterSpec:
    """The workers of one runtime, and their names."""

    name: str
    tasks: Sequence["Task"]

    @property
    def workers(self) -> range:
        return range(1, len(self.tasks) + 1)

    def task_of(self, process: int) -> "Task":
        return self.tasks[process - 1]

    def device_of(self, process: int) -> str:
        """The name by which errors speak of a worker."""
        return str(self.task_of(process).devices[0])

    def actor_name(self, process: int, state: ClusterState) -> str:
        task = self.task_of(process)
        return f"trioflow-{self.name}-{task.job}-{task.index}-{state.replacements[process]}"


class RemoteDevice(Device):
    """A device of another process. Nodes are placed on it here, and its queue is there."""

    is_remote = True
    takes_turns = False

    def __init__(self, name: DeviceSpec, caller: "Caller", process: int) -> None:
        super().__init__(str(name))
        self.caller, self.process = caller, process
        self._there = device_named(str(name), threaded=caller.spec.task_of(process).is_threaded)
        # Code for a GPU is bound to its stream, which only its own process has.
        self.stream = OnArrival(lambda peer: peer.devices[name].stream)

    def is_a(self, kind: type[Device]) -> bool:
        return super().is_a(kind) or self._there.is_a(kind)

    def link_to(self, other: Device) -> Link:
        if isinstance(other, RemoteDevice) and other.process == self.process:
            return self._there.link_to(other._there)
        return BETWEEN_PROCESSES


def devices_of(caller: "Caller", process: int) -> list[RemoteDevice]:
    return [RemoteDevice(name, caller, process) for name in caller.spec.task_of(process).devices]


def process_of(device: Device) -> int:
    return device.process if isinstance(device, RemoteDevice) else CALLER


def address_of(device: Device) -> Address:
    return Address(process_of(device), str(device.name))
