"""Devices of other processes, as the caller's runtime sees them."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from attrs import frozen

from devices.costs import Link
from devices.device import BETWEEN_THREADS, SAME_THREAD, Device
from devices.gpu import Gpu
from devices.gpu.stream import Stream
from devices.names import DeviceSpec
from scheduler.cluster.jobs import Task
from scheduler.cluster.mail import Census
from scheduler.cluster.parcels import OnArrival

CALLER = 0  # The process that opened the runtime. Workers are numbered from 1.

BETWEEN_PROCESSES = Link(latency=8e-4, bandwidth=2e9)  # As measured within one machine.


class Address(NamedTuple):
    process: int
    device: str | None = None  # Without one, the process's first.


@frozen
class Roster:
    """One runtime's workers."""

    name: str
    tasks: Sequence[Task]

    @property
    def workers(self) -> range:
        return range(1, len(self.tasks) + 1)

    def task_of(self, process: int) -> Task:
        return self.tasks[process - 1]

    def device_of(self, process: int) -> str:
        """The name by which errors speak of a worker."""
        return str(self.task_of(process).devices[0])

    def actor_name(self, process: int, census: Census) -> str:
        task = self.task_of(process)
        return f"trioflow-{self.name}-{task.job}-{task.index}-{census.replacements[process]}"


class RemoteDevice(Device):
    """A name to place nodes on. Its queue and its task are in its own process."""

    is_remote = True
    takes_turns = False

    def __init__(self, name: DeviceSpec, process: int, task: Task) -> None:
        super().__init__(str(name))
        self.process = process
        self.is_threaded = task.is_threaded

    def link_to(self, other: Device) -> Link:
        if process_of(other) != self.process:
            return BETWEEN_PROCESSES
        return BETWEEN_THREADS if self.is_threaded else SAME_THREAD


class RemoteGpu(RemoteDevice, Gpu):
    def __init__(self, name: DeviceSpec, process: int, task: Task) -> None:
        super().__init__(name, process, task)
        self.stream = cast(Stream, OnArrival(lambda host: cast(Gpu, host.devices[name]).stream))


def devices_of(task: Task, process: int) -> list[RemoteDevice]:
    kinds = {"CPU": RemoteDevice, "GPU": RemoteGpu}
    return [kinds[str(name.type)](name, process, task) for name in task.devices]


def process_of(device: Device) -> int:
    return device.process if isinstance(device, RemoteDevice) else CALLER


def address_of(device: Device) -> Address:
    return Address(process_of(device), str(device.name))
