"""Give each node a device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Final, Literal, Protocol

from attrs import evolve, field, frozen

from devices.costs import Kernel
from devices.device import Device
from devices.device_set import DeviceSet, spec_of
from devices.dtypes import RESOURCE, DType
from devices.errors import Error, invalid
from devices.kernels import Trait
from devices.names import ANYWHERE, DeviceSpec
from devices.shapes import Shape
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN, is_constant
from scheduler.ops.transfers import RECV_EDGE
from scheduler.passes.choices import Choices, PlacedGraph, Reason
from scheduler.passes.colocate import LOAN, REQUESTED, colocation_groups, is_handle, is_reference

if TYPE_CHECKING:
    from scheduler.passes.auto import Loan

AUTO: Final = "auto"
Placement = Callable[[Node], str | Device | None] | Literal["auto"]
# The seconds that a node takes on inputs of these dtypes, or None if it has no native code.
NativeCost = Callable[[Node, Kernel, list[DType]], float | None]


class ResourcePlacement(Protocol):
    """The record of where resources live. A handle's REQUESTED attr is part of its identity."""

    def find(self, handle: Node) -> DeviceSpec | None: ...

    def settle(self, handle: Node, device: DeviceSpec) -> DeviceSpec:
        """Give a handle this device, unless it must keep another. Return the one it has."""


@frozen
class Site:
    """Where a function is called."""

    device: DeviceSpec  # It has the arguments, gets the results, and runs what asks for nothing.
    request: DeviceSpec = ANYWHERE  # What the call asked for, which its handles inherit.
    handles: tuple[DeviceSpec | None, ...] = ()  # The home of each argument that is a handle.
    # The rest can steer "auto", and never a result.
    shapes: Sequence[Shape] = field(default=(), eq=False)  # Those declared for the arguments.
    is_nested: bool = False  # A nested call has only its own device, and those lent to it.
    loan: "Loan | None" = None

    @staticmethod
    def of(call: Node, parameters: int, placed: Graph) -> "Site":
        """The site of a placed call's callee, whose last parameters are the call's last inputs."""
        homes = [_home(value, placed) for value in call.inputs]
        handles = tuple(([None] * parameters + homes)[len(homes) :])
        request, loan = call.attrs.get(REQUESTED, ANYWHERE), call.attrs.get(LOAN)
        return Site(call.device, request, handles, is_nested=True, loan=loan)


def _home(value: Output, placed: Graph) -> DeviceSpec | None:
    if (source := placed[value.node]).schema is RECV_EDGE:
        return _home(placed[source.control_inputs[0]].inputs[0], placed)
    is_resource = source.dtypes[value.slot] == RESOURCE or is_reference(source, value.slot)
    return source.device if is_resource else None


def place(
    graph: Graph,
    site: Site,
    devices: DeviceSet,
    resources: ResourcePlacement,
    placement: Placement | None = None,
    native_cost: NativeCost | None = None,
) -> PlacedGraph:
    """Set each node's `device` to a full name, but for constants, which any device can have.

    A group goes where its resource lives, else where `placement` says, else where it asks to go.
    """
    grant = cache(devices.grant)
    find = cache(lambda request: devices.require(request, site.device))

    @cache
    def identifying(request: DeviceSpec) -> DeviceSpec:
        """Give one spelling to all the requests that come to the same, whatever the target."""
        candidates = devices.matching(grant(request))
        return candidates[0] if len(candidates) < len(devices) else ANYWHERE

    def with_request(node: Node) -> Node:
        if not node.schema.waits and not is_handle(node):
            return node
        request = node.attrs.get(REQUESTED, node.device.filled_from(site.request))
        return evolve(node, attrs={**node.attrs, REQUESTED: identifying(request)})

    def settled(members: Sequence[Node]) -> DeviceSpec | None:
        handles = filter(is_handle, members)
        known = [*(chosen.get(node.name) for node in members), *map(resources.find, handles)]
        return next(filter(None, known), None)

    def choose(members: Sequence[Node], leader: Node) -> tuple[DeviceSpec, Reason]:
        if device := settled(members):
            return device, _reason_for_group(members)
        if placement == AUTO:
            return scheduled[leader.name], Reason.AUTO
        if callable(placement) and (named := placement(leader)) is not None:
            return _named_device(named, leader, devices, site), Reason.PLACEMENT
        if leader.device:
            return find(grant(leader.device)), Reason.ASKED
        inputs = leader.predecessors if leader.has(Trait.FOLLOWS_INPUT) else ()
        if device := next(filter(None, map(chosen.get, inputs)), None):
            return device, Reason.FOLLOWS
        return site.device, Reason.DEFAULT

    nodes: Sequence[Node] = [with_request(node) for node in graph.nodes]
    passed = {name: d for name, d in zip(graph.parameters, site.handles, strict=False) if d}
    chosen = dict.fromkeys((*graph.parameters, graph.nodes[-1].name), site.device) | passed
    reasons = dict.fromkeys(chosen, Reason.DEFAULT) | dict.fromkeys(passed, Reason.RESOURCE)
    groups = colocation_groups(nodes)
    if placement == AUTO:
        from scheduler.passes.auto import schedule  # Most programs never load it.

        free = evolve(graph, nodes=tuple(nodes))
        nodes, scheduled = schedule(free, site, devices, groups, settled, native_cost)
    group_of = {node.name: members for members in groups for node in members}
    for node in nodes:
        if node.name in group_of:
            _refuse_split_handles(node, graph)
        if node.name not in chosen and not is_constant(node):
            members = group_of.get(node.name, (node,))
            leader = next(filter(is_handle, members), members[0])
            device, reason = choose(members, leader)
            tie = _reason_for_group(members) if members[1:] else reason
            for member in members:
                if member.schema not in (ARG, RETURN) and not is_constant(member):
                    home = resources.settle(member, device) if is_handle(member) else device
                    chosen[member.name] = home
                    reasons[member.name] = reason if member is leader and home == device else tie
    placed = tuple(evolve(node, device=chosen.get(node.name, ANYWHERE)) for node in nodes)
    requests = {node.name: node.device for node in nodes if node.device}
    choices = Choices(site.device, site.shapes, chosen, reasons, requests)
    return PlacedGraph(graph.name, placed, graph.parameters, choices=choices)


def _reason_for_group(members: Sequence[Node]) -> Reason:
    has_resource = any(is_handle(node) or RESOURCE in node.dtypes for node in members)
    return Reason.RESOURCE if has_resource else Reason.COLOCATION


def _named_device(named: str | Device, node: Node, devices: DeviceSet, site: Site) -> DeviceSpec:
    try:
        return devices.require(spec_of(named), site.device)
    except Error as error:
        raise node.blamed_for(invalid(f"The placement failed. {error.message}")) from None


def _refuse_split_handles(node: Node, graph: Graph) -> None:
    if node.schema.stateful and not node.schema.waits:
        sources = [graph[output.node] for output in node.inputs]
        requests = [source.device for source in sources if is_handle(source)]
        if other := next((r for r in requests if r.clashes(requests[0])), None):
            raise node.blamed_for(
                invalid(f"One op can't use resources that ask for {requests[0]} and for {other}.")
            )
