"""The hooks by which a kind of device changes how a function is compiled and run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

from attrs import field, frozen

from devices.device import Device
from devices.device_set import DeviceSet
from devices.kernels import Context
from devices.names import DeviceSpec
from scheduler.compiler.module import Module
from scheduler.compiler.program import Program
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG, RETURN
from scheduler.ops.protocol import Steps
from scheduler.ops.regions import NativeCode
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.passes.place import Placement, ResourcePlacement, Site

WRITTEN_OUT = (ARG, RETURN, RECV_EDGE, SEND_EDGE)  # They are statements, with no kernel to wrap.


class Bindings(ResourcePlacement, Protocol):
    """What the compiler binds its code to: one runtime's devices and state."""

    devices: DeviceSet
    backends: Sequence["Backend"]

    def is_native(self, device: DeviceSpec) -> bool: ...

    def context(self, node: Node) -> Context: ...

    def native(self, region: Graph, device: DeviceSpec) -> NativeCode: ...

    def remote(self, body: Body, caller: DeviceSpec) -> Callable[..., Steps]:
        """A RemoteCall's callee: (run, target, *args) -> results."""


@frozen
class TransferStubs:
    """Source for what crosses between processes, with a `{}` for each thing to be filled in."""

    sends: Mapping[str, str] = field(factory=dict)  # By route. It takes the key and the value.
    # By a strand's name. It takes the arguments, and is None if a Send starts the strand.
    starts: Mapping[str, str | None] = field(factory=dict)


class Backend:
    """One instantiation's handling of all the devices of one kind.

    These defaults suit a CPU on the event loop, which therefore has no backend of its own. Each
    method is shown the nodes of every device, in the order of `pipeline`.
    """

    has_native_code = True
    run_class: ClassVar[Any] = None  # Its kind of `Run`. A runtime uses the first in BACKENDS.

    def __init__(self, devices: Sequence[Device], bindings: Any) -> None:
        self.devices: Mapping[DeviceSpec, Any] = {device.name: device for device in devices}

    @classmethod
    @contextmanager
    def serving(cls, devices: DeviceSet) -> Iterator[None]:
        """The block in which a runtime with these devices is open."""
        yield

    # What it can run.

    def steer(self, site: Site, placement: Placement | None) -> tuple[Site, Placement | None]:
        """Adjust what the user has asked of placement."""
        return site, placement

    def relocate(self, graph: Graph) -> Graph:
        """Move the nodes that can't run where they were placed."""
        return graph

    def add_copies(self, graph: Graph) -> Graph:
        """Add the nodes that take values out of its memory."""
        return graph

    # How its kernels are called.

    def wrap(self, node: Node, sources: Mapping[str, Node]) -> Node:
        """Give a node another kernel, once its order is fixed. `sources` has its inputs' nodes."""
        return node

    def finish(self, program: Program) -> Program:
        """Make the last change to a compiled program, such as wrapping its entry."""
        return program

    # For devices in other processes.

    def stubs(
        self, module: Module, site: Site, graph: Graph, strands: Mapping[str, Sequence[Node]]
    ) -> TransferStubs | None:
        """Write the statements that reach other processes. The function's own strand is last."""
        return None

    def context(self, node: Node, context: Context) -> Context:
        return context

    def native(self, region: Graph, device: DeviceSpec) -> NativeCode | None:
        return None

    def remote(self, body: Body, caller: DeviceSpec) -> Callable[..., Steps] | None:
        return None

    async def deploy(self, program: Program, body: Body) -> Program:
        """Make a program ready for calls, once its models are restored."""
        return program


def flat(values: Any) -> Iterator[Any]:
    """A kernel's inputs or outputs one by one, though some of them come in lists."""
    for value in values:
        yield from flat(value) if isinstance(value, list | tuple) else (value,)
