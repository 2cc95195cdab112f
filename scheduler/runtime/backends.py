"""Which backend serves each kind of device."""

from pkgutil import resolve_name

from devices import Device, DeviceSet, Gpu, Simulated
from devices.cpu import ThreadedCpu
from scheduler.compiler.backend import Backend
from scheduler.runtime.run import Run

# In the order in which they wrap kernels. One that is named is imported only for such a device.
BACKENDS: dict[type[Device], type[Backend] | str] = {
    ThreadedCpu: "scheduler.backends.threaded:ThreadedBackend",
    Simulated: "scheduler.backends.simulated:SimulatedBackend",
    Gpu: "scheduler.backends.gpu:GpuBackend",
}


def backends_of(devices: DeviceSet) -> dict[type[Backend], list[Device]]:
    """The backends that these devices need, each with those that it serves."""
    return {
        resolve_name(backend) if isinstance(backend, str) else backend: served
        for kind, backend in BACKENDS.items()
        if (served := [device for device in devices if device.is_a(kind)])
    }


def run_class_for(devices: DeviceSet) -> type[Run]:
    return next(filter(None, (backend.run_class for backend in backends_of(devices))), Run)
