"""The devices as the scheduler sees them: numbered, with the links between them in tables."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from devices.device import SAME_THREAD, Device
from devices.names import DeviceSpec


def share_a_thread(first: Device, second: Device) -> bool:
    """Whether two devices, of any process, can only take turns, and so count as one."""
    return first.link_to(second) is SAME_THREAD


class Machine:
    """Numbered devices. 0 is the caller's, and any past the first `usable` only hold resources."""

    def __init__(self, usable: Sequence[Device], occupied: Sequence[Device]) -> None:
        self.devices = list(usable)
        self.usable = len(usable)
        self.numbers: dict[DeviceSpec, int] = {d.name: n for n, d in enumerate(usable)}
        for device in (device for device in occupied if device.name not in self.numbers):
            shared = (n for n, d in enumerate(self.devices) if share_a_thread(d, device))
            self.numbers[device.name] = next(shared, len(self.devices))
            if self.numbers[device.name] == len(self.devices):
                self.devices.append(device)
        self.links = [[a.link_to(b) for b in self.devices] for a in self.devices]
        self._latencies = np.array([[link.latency for link in row] for row in self.links])
        self._slownesses = 1 / np.array([[link.bandwidth for link in row] for row in self.links])
        np.fill_diagonal(self._latencies, 0)
        np.fill_diagonal(self._slownesses, 0)

    def delays(self, source: int, size: int) -> NDArray[np.float64]:
        """How long so many bytes take to reach each device."""
        delays: NDArray[np.float64] = self._latencies[source] + size * self._slownesses[source]
        return delays
