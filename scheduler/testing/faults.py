"""Simulated devices that a seed makes slow, or makes fail, or has cancel their callers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from random import Random
from typing import Literal

import trio
from attrs import frozen

from devices.costs import Link
from devices.device import Device
from devices.errors import Code, Error
from devices.simulated import Simulated

# A seed draws one chance per kernel from each. Their range suits functions of any size, and
# the zeros let most seeds run to the end.
DELAY_CHANCES = (0, 0.01, 0.1, 0.5, 1)
ENDING_CHANCES = (0, 0, 0, 0.001, 0.01, 0.1, 0.3)
LONGEST_DELAYS = (1e-5, 1e-3, 1e-2, 0.1, 1, 10)

_INJECTED = "The device failed, as scheduler.testing told it to."

_innermost = ContextVar[trio.CancelScope | None]("cancellable", default=None)


@frozen
class Fault:
    """A delay, a failure or a cancellation that a seed has injected."""

    kind: Literal["delay", "failure", "cancellation"]
    time: float  # Since the start.
    device: str
    node: str  # The kernel or async op that was about to start.
    op: str
    seconds: float = 0.0  # Of a delay.


@contextmanager
def cancellable() -> Iterator[trio.CancelScope]:
    """A cancel scope that the seed may cancel during a call, in place of the whole function."""
    with trio.CancelScope() as scope:
        token = _innermost.set(scope)
        try:
            yield scope
        finally:
            _innermost.reset(token)


class Saboteur:
    def __init__(self, random: Random, delays: bool, failures: bool, cancellations: bool) -> None:
        self._random = random
        self._delays = random.choice(DELAY_CHANCES) * delays
        self._failures = random.choice(ENDING_CHANCES) * failures
        self._cancellations = random.choice(ENDING_CHANCES) * cancellations
        self._longest = random.choice(LONGEST_DELAYS)
        self.faults: list[Fault] = []

    def substitute(self, device: Device) -> Simulated:
        return _Unreliable(device, self)

    def strike(self, device: Simulated, node: str, op: str) -> float:
        draw, place = self._random.random, (device.now, device.name.short_name, node, op)
        scope = _innermost.get()
        if draw() < self._cancellations and scope and scope.deadline > device.now:
            scope.deadline = device.now
            self.faults.append(Fault("cancellation", *place))
        if draw() < self._failures:
            self.faults.append(Fault("failure", *place))
            raise Error(Code.UNAVAILABLE, _INJECTED)
        if draw() < self._delays:
            self.faults.append(Fault("delay", *place, draw() * self._longest))
            return self.faults[-1].seconds
        return 0.0


def is_injected(failure: BaseException) -> bool:
    if isinstance(failure, BaseExceptionGroup):
        return all(map(is_injected, failure.exceptions))
    return isinstance(failure, Error) and failure.message == _INJECTED


class _Unreliable(Simulated):
    """It has the name, the costs and the links of the device that it replaces."""

    def __init__(self, original: Device, saboteur: Saboteur) -> None:
        super().__init__(str(original.name), cost=original.cost)
        self._original = original
        self._saboteur = saboteur

    def link_to(self, other: Device) -> Link:
        assert isinstance(other, _Unreliable)
        return self._original.link_to(other._original)

    def hitch(self, name: str, op: str) -> float:
        return self._saboteur.strike(self, name, op)
