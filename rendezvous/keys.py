"""Keys: which Send a Recv is waiting for."""

from typing import TypeAlias

from devices.names import DeviceSpec

# A Send or Recv written in a file has its route for a key, and so matches through any call.
# One that partitioning made has a number: its edge's, plus its activation's. Each call of a
# function, and so each iteration of a loop, is a new activation, with a range of numbers to itself.
Key: TypeAlias = str | int


def route(source: DeviceSpec, target: DeviceSpec, name: str, incarnation: int = 0) -> str:
    """A key's devices and name, as TensorFlow spells them."""
    return f"{source};{incarnation % 2**64:016x};{target};{name}"


def ends_of(route: str) -> tuple[DeviceSpec, DeviceSpec]:
    """A route's source and target."""
    source, _, target, _ = route.split(";", 3)
    return DeviceSpec.parse(source), DeviceSpec.parse(target)
