"""Link a program whose strands are in several processes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from attrs import evolve

from devices.device_set import DeviceSet
from devices.kernels import Op
from devices.names import LOCALHOST, DeviceSpec
from scheduler.cluster import errands
from scheduler.cluster.handles import RemoteHandle
from scheduler.cluster.part import Entry, Part
from scheduler.cluster.remote import RemoteDevice, address_of, process_of
from scheduler.compiler.linker import Placed, Wiring
from scheduler.compiler.program import Environment, ProgramLinker
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.protocol import Steps
from scheduler.ops.structure import INSTANT
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.passes.access import resource_inputs, uses_resources, writes_state
from scheduler.passes.colocate import is_handle
from scheduler.passes.place import AUTO, Placement

if TYPE_CHECKING:
    from scheduler.cluster.environment import ClusterEnvironment

_READ_FILES = frozenset({"ReadFile", "RestoreV2"})


def is_seeded(node: Node) -> bool:
    return node.schema.takes_context and bool(node.attrs.get("seed") or node.attrs.get("seed2"))


def callers_cpu(environment: Environment) -> DeviceSpec:
    return next(d.name for d in environment.devices if d.name.type == "CPU" and not d.is_remote)


class SetupLinker(ProgramLinker):
    """Keeps all in the caller's process, though it settles where each resource is to live."""

    def moved(self, placed: Graph) -> Graph:
        graph, cpu = super().moved(placed), callers_cpu(self._environment)
        is_away = {device.name: device.is_remote for device in self.devices}
        nodes = (evolve(n, device=cpu) if is_away.get(n.device) else n for n in graph.nodes)
        return evolve(graph, nodes=tuple(nodes))


class ClusterLinker(ProgramLinker):
    _environment: "ClusterEnvironment"

    def __init__(
        self,
        environment: "ClusterEnvironment",
        target: DeviceSpec,
        placement: Placement | None,
        number: int,
    ) -> None:
        if environment.devices[target].is_remote and placement != AUTO:
            placement = partial(_near_target, environment.devices, target, placement)
        super().__init__(environment, placement)
        self._number = number
        self._has_threads |= any(
            isinstance(d, RemoteDevice) and d.is_threaded for d in self.devices
        )
        self._forwarders: dict[Op, Op] = {}
        self.roots: dict[int, set[str]] = defaultdict(set)  # What each process is told to start.

    def entry(self, name: str, device: DeviceSpec) -> Entry:
        address = address_of(self.devices[device])
        self.roots[address.process].add(name)
        return Entry(address, self._number, name)

    def _process(self, device: DeviceSpec) -> int:
        return process_of(self.devices[device])

    # Nodes that must be in one process, wherever they were placed.

    def moved(self, placed: Graph) -> Graph:
        graph = super().moved(placed)
        graph = evolve(graph, nodes=tuple(map(self._at_home, graph.nodes)))
        for node in graph.nodes:
            for value in resource_inputs(node) if writes_state(node) else ():
                self._environment.note_change(_handle_behind(value, graph))
        return graph

    def _at_home(self, node: Node) -> Node:
        name = node.schema.name
        if name in SENDS or name in RECVS:
            # Both ends of a key go to one process, so only ordinary edges cross.
            wish = self.devices.grant(DeviceSpec.parse(node.attrs["recv_device"]))
            home = self.devices.require(wish, self.devices.default.name)
            home = self.devices.host_of(home) if home.type == "GPU" else home
        elif name in _READ_FILES:
            home = callers_cpu(self._environment)
        elif is_seeded(node):
            home = self._environment.home_of_stream(node)
        else:
            return node
        is_there = self._process(node.device) == self._process(home)
        return node if is_there else evolve(node, device=home)

    # Ops whose resources may turn out to be in another process.

    def as_written(self, strands: list[list[Node]], graph: Graph) -> list[list[Node]]:
        def forwarding(plain: Node, node: Node) -> Node:
            if not uses_resources(plain):
                return node
            sources = [graph.by_name.get(value.node) for value in resource_inputs(plain)]
            if all(source and is_handle(source) for source in sources):
                return node
            if node.schema not in self._forwarders:
                self._forwarders[node.schema] = evolve(node.schema, run=_forwarding(node.schema))
            return evolve(node, schema=self._forwarders[node.schema])

        pairs = zip(strands, super().as_written(strands, graph), strict=True)
        return [[*map(forwarding, plain, written)] for plain, written in pairs]

    def keywords(self, node: Node, caller: Graph) -> dict[str, str]:
        keywords = super().keywords(node, caller)
        return {**keywords, "run": "run"} if node.schema in self._forwarders.values() else keywords

    # Strands and transfers.

    def wiring(
        self, function: Placed, others: Mapping[str, Sequence[Node]], main: Sequence[Node]
    ) -> Wiring:
        """A strand that begins by waiting for a value is started by that value's sender.

        So a chain of workers costs one letter for each link, and none from the caller to the rest.
        """
        site = self._process(function.site.device)
        strands = (*others.values(), main)
        nodes = [node for strand in strands for node in strand]
        tails = {route: ", is_last=True" for strand in strands for route in _last_sent(strand)}
        homes = {node.name: self._process(node.device) for node in nodes}
        calls = {
            node.attrs["route"]: f"run.send_to({homes[node.name]}"
            for node in nodes
            if node.schema is RECV_EDGE and homes[node.name] != homes[node.control_inputs[0]]
        }
        starts: dict[str, str | None] = {}
        for name, strand in others.items():
            if self._process(strand[0].device) != site:
                entry = self.module.bind(name.upper(), self.entry(name, strand[0].device))
                starts[name] = f"run.start({entry}, {{}})"
                if route := _awaited_first(strand, function.graph.parameters):
                    starts[name] = None
                    calls[route] = f"run.start_with({entry}, activation"
        sends = {r: f"{call}, {{}}, {{}}{tails.get(r, '')})" for r, call in calls.items()}
        return Wiring(sends, starts)


def _near_target(devices: DeviceSet, target: DeviceSpec, placement: Any, node: Node) -> Any:
    """A file that names no job, or `/job:localhost`, means the process that runs the model."""
    if placement and (named := placement(node)) is not None:
        return named
    wish, is_from_a_file = node.device, node.origin and node.origin.model and not node.origin.source
    if (
        is_from_a_file
        and wish
        and (wish.job == LOCALHOST.job or (wish.job, wish.task) == (None, None))
    ):
        near = evolve(wish, job=None, replica=None, task=None).filled_from(target)
        return str(near if near in devices else target)
    return None


def _last_sent(strand: Sequence[Node]) -> Iterator[str]:
    """The route of each Send after which a strand sends nothing until it has waited."""
    transfers = [node for node in strand if node.schema in (SEND_EDGE, RECV_EDGE)]
    for node, after in pairwise([*transfers, None]):
        if node and node.schema is SEND_EDGE and not (after and after.schema is SEND_EDGE):
            yield node.attrs["route"]


def _awaited_first(strand: Sequence[Node], parameters: Sequence[str]) -> str | None:
    """The route of a value without which a strand has nothing to do, if it needs no argument."""
    names = set(parameters)
    if any(not names.isdisjoint(node.predecessors) for node in strand):
        return None
    first = next((node for node in strand if node.schema.name not in INSTANT), None)
    return first.attrs["route"] if first and first.schema is RECV_EDGE else None


def _handle_behind(value: Output, graph: Graph) -> Node | None:
    """The node that names a resource, if the graph shows it."""
    node = graph[value.node]
    while node.inputs and (node.schema.name == "Identity" or _returns_its_reference(node)):
        node = graph[node.inputs[0].node]
    return node if is_handle(node) else None


def _returns_its_reference(node: Node) -> bool:
    return uses_resources(node) and node.schema.inputs[0].is_ref


def _forwarding(op: Op) -> Callable[..., Steps]:
    kernel, name, waits = op.run, op.name, op.waits

    def forward(*inputs: Any, run: Part, **attrs: Any) -> Steps:
        if RemoteHandle in map(type, inputs):
            return (yield from errands.run_at_home(run, name, inputs, attrs))
        outputs = kernel(*inputs, **attrs)
        return (yield from outputs) if waits else outputs

    return forward
