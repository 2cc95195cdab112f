"""What a process runtime asks of its cluster, which has the devices of other processes."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from devices.device import Device
from devices.device_set import DeviceSet
from devices.timeslice import Timeslice
from scheduler.runtime.isolation import RemoteState


class Workers(Protocol):
    """A cluster that is open, for one runtime."""

    @property
    def remote_devices(self) -> Sequence[Device]:
        """The devices that join the runtime's own. Nodes are placed on them as on any other."""

    @property
    def transactions(self) -> RemoteState: ...

    async def copies(self, resources: Sequence[Any]) -> Sequence[Any]:
        """The resources, with a copy in place of each that is in another process."""


@runtime_checkable
class Cluster(Protocol):
    def open(
        self, devices: DeviceSet, timeslice: Timeslice
    ) -> AbstractAsyncContextManager[Workers]:
        """Start the workers, for a runtime with these devices of its own."""
