"""`placement="auto"`: propose a few assignments, rehearse each, and keep the best.

A list scheduler's own prediction supposes that each device keeps to its list. Real ones take what
is ready first, so only the rehearsal is believed, and it must clearly beat the caller's device.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from attrs import evolve, field, frozen

from devices.device import Device
from devices.device_set import DeviceSet
from devices.gpu import Gpu
from devices.kernels.elements import full_sizes
from devices.names import DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.passes.auto.machine import Machine, share_a_thread
from scheduler.passes.auto.proposals import Proposal, all_on, proposals
from scheduler.passes.auto.rehearsal import Rehearsal, strands_of
from scheduler.passes.auto.ties import Ties
from scheduler.passes.auto.work import Work
from scheduler.passes.facts import Fact
from scheduler.passes.place import LOAN, Site
from scheduler.passes.sizes import LARGE, SMALL, Sized, Sizer

MAX_SHARE = 0.9  # Of the time on one device. A smaller gain is within the estimates' error.
NEAR_ENOUGH = 1.1  # To the lower bound, that no other proposal is worth the time.
MAX_NODES_TO_IMPROVE = 20_000  # A larger graph keeps the first split that pays.


@frozen
class Loan:
    """The devices over which a call may split its callees."""

    devices: tuple[DeviceSpec, ...]
    # For large and small inputs. Calls that are lent the same devices share the first's schedule.
    arguments: Sequence[Sequence[Fact]] = field(eq=False)


def schedule(
    graph: Graph,
    site: Site,
    devices: DeviceSet,
    groups: Sequence[Sequence[Node]],
    settled: Callable[[Sequence[Node]], DeviceSpec | None],
) -> tuple[Sequence[Node], Mapping[str, DeviceSpec]]:
    """The nodes in the order in which they should run, and a device for each.

    The members of a group stay together, on the device that `settled` gives them, if any.
    """
    usable = _usable(site, devices)
    if len(usable) == 1:
        return graph.nodes, dict.fromkeys(graph.by_name, site.device)
    ties = Ties.of(graph, groups, settled)
    machine = Machine(usable, [devices[name] for name in ties.homes.values()])
    works = [Work(sized, machine, ties) for sized in _sized(graph, site)]
    proposal, rehearsal = _best(works)
    loans = dict(_loans(works, proposal, rehearsal))
    nodes = [graph.nodes[task] for task in proposal.order] if any(proposal.devices) else graph.nodes
    chosen = (machine.devices[number].name for number in proposal.devices)
    return (
        [_with_loan(node, loans.get(node.name)) for node in nodes],
        dict(zip(graph.by_name, chosen, strict=True)),
    )


def _usable(site: Site, devices: DeviceSet) -> list[Device]:
    """The caller's device, then those that can work beside it and beside one another."""
    usable = [devices[site.device]]
    others = [devices[name] for name in site.loan.devices] if site.loan else []
    for device in others if site.is_nested else devices:
        # Nothing says what a kernel costs on a GPU, so work moves neither to one nor from one.
        if device is usable[0] or isinstance(device, Gpu) or isinstance(usable[0], Gpu):
            continue
        if not any(share_a_thread(device, other) for other in usable):
            usable.append(device)
    return usable


def _sized(graph: Graph, site: Site) -> Iterator[Sized]:
    """For large inputs and, if their sizes are open, for small ones."""
    if site.loan:
        cases = site.loan.arguments
    else:
        fixed = sum(full_sizes(shape) is not None for shape in site.shapes)
        assumed = (LARGE,) if fixed == len(graph.parameters) else (LARGE, SMALL)
        cases = [[*map(sizes.fill, site.shapes)] for sizes in assumed]
    for sizes, arguments in zip((LARGE, SMALL), cases, strict=False):
        yield Sizer(sizes.batch).size(graph, arguments)


def _best(works: Sequence[Work]) -> tuple[Proposal, Rehearsal]:
    """The quickest for the first work, of those that are no slower than one device for any."""

    def rehearse(proposal: Proposal) -> list[Rehearsal]:
        strands = strands_of(proposal, work)
        return [Rehearsal(strands, each) for each in works]

    work = works[0]
    unsplit = rehearse(whole := all_on(0, work))
    best, to_beat = (whole, unsplit[0]), MAX_SHARE * unsplit[0].seconds
    for proposal in proposals(work) if to_beat > work.lower_bound else ():
        if proposal.hoped + work.locked_seconds >= to_beat:
            continue
        split = rehearse(proposal)
        is_safe = all(new.at_worst <= old.seconds for new, old in zip(split, unsplit, strict=True))
        if is_safe and split[0].seconds < to_beat:
            best, to_beat = (proposal, split[0]), split[0].seconds
            if to_beat <= NEAR_ENOUGH * work.lower_bound or len(work.groups) > MAX_NODES_TO_IMPROVE:
                break
    return best


def _with_loan(node: Node, loan: Loan | None) -> Node:
    return evolve(node, attrs={**node.attrs, LOAN: loan}) if loan else node


def _loans(
    works: Sequence[Work], proposal: Proposal, rehearsal: Rehearsal
) -> Iterator[tuple[str, Loan]]:
    """Lend each idle device to the longest call that it is idle for."""
    work = works[0]
    machine, nodes = work.machine, work.sized.graph.nodes
    calls = [
        (*rehearsal.spans[node.name], node.name, device)
        for node, device in zip(nodes, proposal.devices, strict=True)
        if node.name in work.sized.calls and node.name in rehearsal.spans
    ]
    for start, end, name, own in sorted(calls, key=lambda call: call[0] - call[1]):
        lent = [
            machine.devices[device].name
            for device in range(machine.usable)
            if device != own and rehearsal.reserve(device, start, end)
        ]
        if lent:
            callees = (next(iter(each.sized.calls[name].values()))[0] for each in works)
            yield name, Loan(tuple(lent), [callee.arguments for callee in callees])
