"""What a trace holds, as plain values.

Times are seconds since the first call began. `call` is the `number` of a `Call`.
"""

from typing import Literal, NamedTuple, TypeAlias

from attrs import frozen

Outcome: TypeAlias = Literal["returned", "failed", "cancelled", "unfinished"]
Reason: TypeAlias = Literal["slot", "queue", "recv", "async op", "compiler", "caller"]


class Call(NamedTuple):
    start: float
    end: float
    number: int
    function: str
    outcome: Outcome


class Kernel(NamedTuple):
    """One run of a node, or one part of a run that left its device in between."""

    start: float
    end: float
    call: int
    device: str
    node: str
    op: str
    source: str | None  # The user's file and line, for a node of a NumPy function.


class Wait(NamedTuple):
    """A time in which a part of a call could not go on."""

    start: float
    end: float
    call: int
    device: str
    reason: Reason
    node: str  # The async op, or the node whose value a Recv is for. Otherwise empty.


class Transfer(NamedTuple):
    """A value that a Recv has taken from another device. Only a simulated link takes any time."""

    start: float
    end: float
    call: int
    source: str
    target: str
    node: str
    size: int  # In bytes.


class Total(NamedTuple):
    name: str
    times: int
    seconds: float


class Traffic(NamedTuple):
    source: str
    target: str
    times: int
    size: int


@frozen
class Summary:
    """Sums over all that happened, even past the limit on events. The largest come first."""

    calls: tuple[Total, ...]  # By outcome.
    ops: tuple[Total, ...]
    devices: tuple[Total, ...]  # Of their kernels.
    waits: tuple[Total, ...]  # By reason.
    traffic: tuple[Traffic, ...]
    seconds: float  # From the start of the first call to the end of the last.


@frozen(repr=False)
class Timeline:
    """The events of a trace, by kind, each in the order in which they started."""

    devices: tuple[str, ...]
    calls: tuple[Call, ...]
    kernels: tuple[Kernel, ...]
    waits: tuple[Wait, ...]
    transfers: tuple[Transfer, ...]
    summary: Summary
    cut_at: float | None = None  # If the limit was reached: no event that starts later is here.
    is_virtual: bool = False  # Whether times are those of simulated devices.

    def __repr__(self) -> str:
        kinds = ("calls", "kernels", "waits", "transfers")
        return f"<Timeline: {', '.join(f'{kind} {len(getattr(self, kind)):,}' for kind in kinds)}>"
