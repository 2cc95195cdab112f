"""What strands and waiting kernels know of the run that drives them.

A strand is a generator that yields what it waits for, and is sent the answer:

    None          nothing: the driver may end the slice here
    a Key         the value sent under that key
    a tuple       (Key, value, Key, None): send under the first key, then as for the second
    a generator   its result, run on the strand's own stack
    an Await      the result of an async function, run in the run's nursery
    a Suspend     nothing, once something outside the run has woken it
"""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol, TypeAlias

from attrs import frozen

from devices.device import Device
from rendezvous import Key

Steps: TypeAlias = Generator[Any, Any, Any]


@frozen
class Await:
    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...] = ()


@frozen
class Suspend:
    """A wait that needs no task. `arrange(resume)` sees to it that the loop calls `resume` once."""

    arrange: Callable[[Callable[[], None]], None]


class RunContext(Protocol):
    clock: Callable[[], float]
    slice_end: float
    send: Callable[[Key, Any], None]
    program: Any
    stream: Any  # The connection to its caller: see `runtime.streams`.
    fallbacks: dict[Any, None]  # Its code adds a record of the nodes that it runs on NumPy.

    def end_speculation(self) -> None:
        """Raise if this run is only speculative: see `runtime.speculation`."""

    def activate(self, edges: int) -> int:
        """Reserve keys for one call's transfers, apart from all others. Return the first."""

    def spawn(self, device: Device, steps: Steps) -> None:
        """Start another strand."""

    def pace(self, key: Key, value: Any) -> Await | None:
        """What to wait for after sending a value, if its receivers are far behind."""

    def poll(self, is_waiting: bool) -> Steps:
        """Catch up with other calls' steps, if the loop is waiting or tests what they wrote."""
