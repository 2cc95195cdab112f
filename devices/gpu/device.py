"""A device whose kernels are CuPy calls, which return as soon as their work is on its stream."""

from typing import TYPE_CHECKING

from devices.device import Device
from devices.errors import invalid
from devices.timeslice import Timeslice

if TYPE_CHECKING:
    from devices.gpu.stream import Stream


class Gpu(Device):
    """A CUDA card, driven through CuPy. The number in its name is CUDA's number for it."""

    stream: "Stream"  # While its runtime is open.

    def __init__(self, name: str = "GPU:0") -> None:
        super().__init__(name)
        if self.name.type != "GPU":
            raise invalid(f"A Gpu has a name such as 'GPU:0' or '/job:a/gpu:1', not {name!r}.")

    def attach(self, timeslice: Timeslice) -> None:
        from devices.gpu.stream import Stream

        stream = Stream(self.name)
        super().attach(timeslice)
        self.stream = stream

    def detach(self) -> None:
        super().detach()
        self.stream.close()
