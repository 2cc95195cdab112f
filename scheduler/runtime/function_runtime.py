"""A device's function runtime, which instantiates for its device and delegates other targets."""

from typing import TYPE_CHECKING

from devices.device import Device
from scheduler.runtime.executable import Request

if TYPE_CHECKING:
    from scheduler.runtime.process import ProcessRuntime


class DeviceRuntime:
    """What is behind `runtime.on(device)`. With no device, it checks functions and runs none."""

    def __init__(self, process: "ProcessRuntime", device: Device | None) -> None:
        self._process = process
        self.device = device

    async def instantiate(self, request: Request) -> int:
        """Give a new reference to the request's handle."""
        process = self._process
        if self.device is None:
            return await process.register(request, process.builder.for_no_device)
        if request.target == self.device.name:
            return await process.register(request, process.builder.for_device)
        return await process.delegate(request)
