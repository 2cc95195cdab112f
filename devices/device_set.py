"""The devices of a runtime, and the ways to find one by name."""

from collections.abc import Iterable, Iterator

from attrs import evolve

from devices.cpu import Cpu
from devices.device import Device
from devices.errors import Code, Error, invalid
from devices.gpu import Gpu
from devices.names import DeviceSpec


class DeviceSet:
    """Devices in the order given. The first is the default. A GPU brings a CPU if it has none."""

    def __init__(self, devices: Iterable[Device | str]) -> None:
        self._by_name: dict[DeviceSpec, Device] = {}
        for given in devices:
            device = given if isinstance(given, Device) else device_named(given)
            if device.name in self._by_name:
                raise invalid(f"The device {device.name} is listed twice.")
            self._by_name[device.name] = device
        if not self._by_name:
            raise invalid("A runtime needs at least one device, such as 'CPU:0'.")
        for gpu in [device.name for device in self if isinstance(device, Gpu)]:
            if not self.matching(evolve(gpu, type="CPU", id=None)):
                host = Cpu(str(evolve(gpu, type="CPU", id=0)))
                self._by_name[host.name] = host
        self.default = next(iter(self._by_name.values()))

    def __iter__(self) -> Iterator[Device]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def __getitem__(self, name: DeviceSpec) -> Device:
        return self._by_name[name]

    def __contains__(self, name: DeviceSpec) -> bool:
        return name in self._by_name

    def matching(self, request: DeviceSpec) -> list[DeviceSpec]:
        return [name for name in self._by_name if request.admits(name)]

    def host_of(self, gpu: DeviceSpec) -> DeviceSpec:
        """The first CPU of a GPU's task."""
        return self.matching(evolve(gpu, type="CPU", id=None))[0]

    def find(self, request: DeviceSpec, near: DeviceSpec) -> DeviceSpec | None:
        """The device that satisfies `request`, as much like `near` as may be."""
        if (resolved := request.filled_from(near)) in self:
            return resolved
        return next(iter(self.matching(request)), None)

    def require(self, request: DeviceSpec, near: DeviceSpec) -> DeviceSpec:
        """Find a device that the user's code names. It must exist."""
        if found := self.find(request, near):
            return found
        raise self.no_such_device(request)

    def grant(self, wish: DeviceSpec) -> DeviceSpec:
        """Soften a file's request until some device satisfies it: first its task, then the rest."""
        local = evolve(wish, job=None, replica=None, task=None)
        task = evolve(wish, type=None, id=None)
        other_gpus = (evolve(wish, id=None), evolve(local, id=None)) if wish.type == "GPU" else ()
        softer = (wish, local, *other_gpus, task, DeviceSpec())
        return next(spec for spec in softer if self.matching(spec))

    def no_such_device(self, request: DeviceSpec, code: Code = Code.INVALID_ARGUMENT) -> Error:
        return Error(
            code,
            f"There is no device {request}: the runtime has only "
            f"{', '.join(map(str, self._by_name))}. "
            "Name one of those, or add the device to open_runtime().",
        )


def device_named(name: str, *, threaded: bool = False) -> Device:
    """A new device of the kind that the name says. Only a CPU can have a thread."""
    return Gpu(name) if DeviceSpec.parse_any(name).type == "GPU" else Cpu(name, threaded=threaded)


def spec_of(device: str | Device) -> DeviceSpec:
    """Give the name that the user means by a device, or by any form of its name."""
    return device.name if isinstance(device, Device) else DeviceSpec.parse_any(device)
