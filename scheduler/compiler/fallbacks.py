"""The record of what a call left to NumPy."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from attrs import frozen

from devices.kernels import Trait
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG, RETURN

NEW_SHAPES = "Its shapes keep changing, and it has too little work to repay each new one."
TOO_LITTLE = "With its neighbours it is too little work to gain."


class Fallback(NamedTuple):
    """A node that ran on NumPy and not as native code, and why."""

    node: str
    op: str
    reason: str


@frozen(eq=False)  # A run notes these in a dict, and hashing must cost it nothing.
class Fallbacks:
    items: tuple[Fallback, ...]


class LastCall:
    """The records that a program's latest run made, by the time that it ended."""

    records: Iterable[Fallbacks] = ()
    was_quick = False  # So the next may be speculative: see `runtime.speculation`.

    @property
    def fallbacks(self) -> list[Fallback]:
        return [*dict.fromkeys(item for record in list(self.records) for item in record.items)]


def fallbacks_of(nodes: Iterable[Node], reason: Callable[[Node], str]) -> Fallbacks:
    """Record those of these nodes that do any work, each with its reason."""
    work = (n for n in nodes if n.schema not in (ARG, RETURN) and not n.has(Trait.INSTANT))
    return Fallbacks(tuple(Fallback(node.name, node.op, reason(node)) for node in work))
