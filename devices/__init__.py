"""Devices: their names, their queues, and the kernels that run on them."""

from devices.costs import Kernel, Link
from devices.cpu import Cpu
from devices.device import Device
from devices.device_set import DeviceSet
from devices.gpu import Gpu
from devices.names import DeviceSpec
from devices.simulated import Simulated
from devices.timeslice import Timeslice

__all__ = [
    "Cpu",
    "Device",
    "DeviceSet",
    "DeviceSpec",
    "Gpu",
    "Kernel",
    "Link",
    "Simulated",
    "Timeslice",
]
