"""`placement="auto"`: propose a few assignments, simulate each, and keep the best.

A list scheduler's own prediction supposes that each device keeps to its list. Real ones take what
is ready first, so only the simulation is believed, and it must clearly beat the caller's device.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from attrs import evolve, field, frozen

from devices.device import Device
from devices.device_set import DeviceSet
from devices.gpu import Gpu
from devices.kernels.elements import full_sizes
from devices.names import DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.passes.auto.constraints import ColocationConstraints
from scheduler.passes.auto.machine import Machine, share_a_thread
from scheduler.passes.auto.proposals import Proposal, all_on, proposals
from scheduler.passes.auto.simulation import Simulation, strands_of
from scheduler.passes.auto.work import TaskGraph
from scheduler.passes.colocate import LOAN

if TYPE_CHECKING:
    from scheduler.passes.place import NativeCost, Site
from scheduler.passes.shapes.abstract_values import AbstractValue
from scheduler.passes.shapes.inference import LARGE, SMALL, InferredGraph, ShapeInference

MAX_SHARE = 0.9  # A split may take this share of one device's time. Less gain is noise.
NEAR_ENOUGH = 1.1  # Within this factor of the lower bound, the search stops.
MAX_NODES_TO_IMPROVE = 20_000  # A larger graph keeps the first split that pays.


@frozen
class Loan:
    """The devices over which a call may split its callees."""

    devices: tuple[DeviceSpec, ...]
    # They are for large and small inputs. Calls with equal loans share the first's schedule.
    arguments: Sequence[Sequence[AbstractValue]] = field(eq=False)


def schedule(
    graph: Graph,
    site: "Site",
    devices: DeviceSet,
    groups: Sequence[Sequence[Node]],
    settled: Callable[[Sequence[Node]], DeviceSpec | None],
    native_cost: "NativeCost | None",
) -> tuple[Sequence[Node], Mapping[str, DeviceSpec]]:
    """The nodes in the order in which they should run, and a device for each.

    The members of a group stay together, on the device that `settled` gives them, if any.
    """
    usable = _usable(site, devices)
    if len(usable) == 1:
        return graph.nodes, dict.fromkeys(graph.by_name, site.device)
    constraints = ColocationConstraints.of(graph, groups, settled)
    machine = Machine(usable, [devices[name] for name in constraints.homes.values()])
    works = [
        TaskGraph(inferred, machine, constraints, native_cost)
        for inferred in _inferred(graph, site)
    ]
    proposal, simulation = _best(works)
    loans = dict(_loans(works, proposal, simulation))
    nodes = [graph.nodes[task] for task in proposal.order] if any(proposal.devices) else graph.nodes
    chosen = (machine.devices[number].name for number in proposal.devices)
    return (
        [_with_loan(node, loans.get(node.name)) for node in nodes],
        dict(zip(graph.by_name, chosen, strict=True)),
    )


def _usable(site: "Site", devices: DeviceSet) -> list[Device]:
    """The caller's device, then those that can work beside it and beside one another."""
    usable = [devices[site.device]]
    others = [devices[name] for name in site.loan.devices] if site.loan else []
    for device in others if site.is_nested else devices:
        # Nothing says what a kernel costs on a GPU, so work moves neither to one nor from one.
        if device is usable[0] or device.is_a(Gpu) or usable[0].is_a(Gpu):
            continue
        if not any(share_a_thread(device, other) for other in usable):
            usable.append(device)
    return usable


def _inferred(graph: Graph, site: "Site") -> Iterator[InferredGraph]:
    """Infer the graph's shapes for large inputs and, if their sizes are open, for small ones."""
    if site.loan:
        cases = site.loan.arguments
    else:
        fixed = sum(full_sizes(shape) is not None for shape in site.shapes)
        assumed = (LARGE,) if fixed == len(graph.parameters) else (LARGE, SMALL)
        cases = [[*map(sizes.fill, site.shapes)] for sizes in assumed]
    for sizes, arguments in zip((LARGE, SMALL), cases, strict=False):
        yield ShapeInference(sizes.batch).infer(graph, arguments)


def _best(works: Sequence[TaskGraph]) -> tuple[Proposal, Simulation]:
    """The quickest proposal for the first case, of those that are slower for no case."""

    def simulate(proposal: Proposal) -> list[Simulation]:
        strands = strands_of(proposal, work)
        return [Simulation(strands, each) for each in works]

    work = works[0]
    unsplit = simulate(whole := all_on(0, work))
    best, to_beat = (whole, unsplit[0]), MAX_SHARE * unsplit[0].seconds
    for proposal in proposals(work) if to_beat > work.lower_bound else ():
        if proposal.hoped + work.locked_seconds >= to_beat:
            continue
        split = simulate(proposal)
        is_safe = all(new.at_worst <= old.seconds for new, old in zip(split, unsplit, strict=True))
        if is_safe and split[0].seconds < to_beat:
            best, to_beat = (proposal, split[0]), split[0].seconds
            if to_beat <= NEAR_ENOUGH * work.lower_bound or len(work.groups) > MAX_NODES_TO_IMPROVE:
                break
    return best


def _with_loan(node: Node, loan: Loan | None) -> Node:
    return evolve(node, attrs={**node.attrs, LOAN: loan}) if loan else node


def _loans(
    works: Sequence[TaskGraph], proposal: Proposal, simulation: Simulation
) -> Iterator[tuple[str, Loan]]:
    """Lend each idle device to the longest call that it is idle for."""
    work = works[0]
    machine, nodes = work.machine, work.inferred.graph.nodes
    calls = [
        (*simulation.spans[node.name], node.name, device)
        for node, device in zip(nodes, proposal.devices, strict=True)
        if node.name in work.inferred.calls and node.name in simulation.spans
    ]
    for start, end, name, own in sorted(calls, key=lambda call: call[0] - call[1]):
        lent = [
            machine.devices[device].name
            for device in range(machine.usable)
            if device != own and simulation.reserve(device, start, end)
        ]
        if lent:
            callees = (next(iter(each.inferred.calls[name].values()))[0] for each in works)
            yield name, Loan(tuple(lent), [callee.arguments for callee in callees])
