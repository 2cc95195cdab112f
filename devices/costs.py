"""What a kernel and a transfer take, in seconds: for simulating devices, and for placing work."""

import math
from typing import Any

from attrs import Attribute, field, frozen

from devices.errors import invalid

Shapes = tuple[tuple[int, ...], ...]


@frozen
class Kernel:
    """One run of a node. A value that is not an array, such as a handle, has the shape ()."""

    name: str
    op: str
    inputs: Shapes
    outputs: Shapes


def checked_seconds(what: str, value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value < math.inf:
        raise invalid(f"{what} must be a number of seconds, 0 or more, not {value!r:.80}.")
    return float(value)


@frozen
class Link:
    """The way from one device to another."""

    latency: float = field(default=0.0)
    bandwidth: float = field(default=math.inf)  # Bytes a second.

    @latency.validator
    def _check_latency(self, _: "Attribute[float]", value: Any) -> None:
        checked_seconds("A latency", value)

    @bandwidth.validator
    def _check_bandwidth(self, _: "Attribute[float]", value: Any) -> None:
        if not isinstance(value, int | float) or not value > 0:
            raise invalid(f"A bandwidth must be more than 0 bytes a second, not {value!r:.80}.")

    def seconds(self, size: int) -> float:
        return self.latency + size / self.bandwidth


def estimate(kernel: Kernel) -> float:
    """About what NumPy takes on one core."""
    elements = sum(map(math.prod, (*kernel.inputs, *kernel.outputs)))
    return 1e-6 + 3e-10 * elements
