"""The records that a plan is made of.

A device is named as `open_runtime` takes it: `CPU:1`, or in full if it is remote.
"""

from attrs import frozen

from scheduler.functions.values import Spec
from scheduler.passes.choices import Reason


@frozen
class PlacedNode:
    """A node, the device that runs it, and why. Constants have none, as every device has them."""

    name: str
    op: str
    device: str
    reason: Reason
    inputs: tuple[str, ...]  # The nodes whose values it reads.
    control_inputs: tuple[str, ...]
    source: str | None = None  # The user's `file:line`, for a traced node.


@frozen
class PlannedTransfer:
    """One value, on its way to all its readers on another device."""

    node: str
    slot: int | None  # None for a control edge, which says only that the node has run.
    source: str
    target: str
    spec: Spec | None
    size: int | None  # In bytes, if that is known before the call.

    @property
    def tensor(self) -> str:
        """The value's name as TensorFlow writes it: `node:0`, or `^node` for a control edge."""
        return f"^{self.node}" if self.slot is None else f"{self.node}:{self.slot}"


@frozen
class Move:
    """A node that does not run where it asks to."""

    node: str
    asked_for: str
    device: str
    reason: Reason


@frozen
class FunctionPlan:
    """The placement of one function. A function has a plan for each device that calls it."""

    name: str
    caller: str
    nodes: tuple[PlacedNode, ...]  # In topological order.
    transfers: tuple[PlannedTransfer, ...]
    moves: tuple[Move, ...]
