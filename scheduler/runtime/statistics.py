"""What a runtime is doing at one instant, as frozen values that print as a report."""

import sys
import traceback
from collections.abc import Mapping
from typing import Literal

from attrs import frozen

from devices.device import DeviceStatistics
from devices.names import DeviceSpec
from rendezvous import TableStatistics, ends_of
from scheduler.compiler.module import node_at
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import RECVS
from scheduler.ops.transfers import RECV_EDGE
from scheduler.ops.user import op_name
from scheduler.runtime.failures import waiting_node
from scheduler.runtime.run import Run
from scheduler.runtime.strand import Strand
from scheduler.text import abridged

MAX_LINES = 20

State = Literal["running", "queued", "receiving", "awaiting"]


@frozen
class Activity:
    """Where one strand stands."""

    state: State
    device: str
    node: str | None = None  # None before its first.
    op: str | None = None
    source: str | None = None  # The device that it is receiving from.

    def __str__(self) -> str:
        at = f" at {self.node!r}" if self.node else ""
        if self.op != self.node:
            at += f" ({self.op!r})"
        source = f" from {self.source}" if self.source else ""
        return f"{self.state}{source}{at} on {self.device}"


@frozen
class RunStatistics:
    function: str
    seconds: float  # Since it got its slot.
    activities: tuple[Activity, ...]  # Those that hold the others up come first.
    rendezvous: TableStatistics

    def __str__(self) -> str:
        lines = abridged([f"  {activity}" for activity in self.activities], MAX_LINES)
        return "\n".join([f"{self.function!r}, for {self.seconds:.3g} s:", *lines])


@frozen
class RuntimeStatistics:
    max_runs: int
    callers_waiting: int  # For a slot.
    handles: int
    devices: Mapping[str, DeviceStatistics]
    runs: tuple[RunStatistics, ...]  # In flight, the oldest first.

    def __str__(self) -> str:
        head = (
            f"{len(self.runs):,} of {self.max_runs:,} runs in flight, "
            f"{self.callers_waiting:,} callers waiting, {self.handles:,} handles"
        )
        devices = [
            f"{name}: {'busy' if device.is_busy else 'idle'}, {device.fresh + device.spent} queued"
            for name, device in self.devices.items()
        ]
        runs = [*map(str, self.runs)]
        return "\n".join([head, *abridged(devices, MAX_LINES), *abridged(runs, MAX_LINES)])


def describe(run: Run, seconds: float) -> RunStatistics:
    """Describe a run. Any thread may ask, so this reads copies, and strands may end meanwhile."""
    receiving = {waiter for _, waiter in run.rendezvous.waiting()}
    activities = [_activity(run, strand, strand in receiving) for strand in list(run.strands)]
    order = ["running", "awaiting", "queued", "receiving"]
    activities.sort(key=lambda activity: (order.index(activity.state), str(activity)))
    return RunStatistics(run.program.name, seconds, (*activities,), run.rendezvous.statistics())


def _activity(run: Run, strand: Strand, is_receiving: bool) -> Activity:
    node = waiting_node(strand.steps)
    state: State = "awaiting"
    if run.is_driving(strand):
        state, node = "running", _running_node(strand) or node
    elif strand in strand.device.queue or strand in run.ready:
        state = "queued"
    elif is_receiving or (node and node.schema is RECV_EDGE):
        state = "receiving"
    device = strand.device.name.short_name
    if node is None:
        return Activity(state, device)
    source = None
    if state == "receiving" and node.schema is RECV_EDGE:
        source = ends_of(node.attrs["route"])[0].short_name
    elif state == "receiving" and node.schema.name in RECVS:
        source = DeviceSpec.parse(node.attrs["send_device"]).short_name
    return Activity(state, device, node.name, op_name(node), source)


def _running_node(strand: Strand) -> Node | None:
    """Find a running strand's node on its thread's stack, since the generator hides its callees."""
    own = getattr(strand.steps, "gi_frame", None)
    for innermost in sys._current_frames().values():
        stack = list(traceback.walk_stack(innermost))
        if any(frame is own for frame, _ in stack):
            return next((node for frame, line in stack if (node := node_at(frame, line))), None)
    return None
