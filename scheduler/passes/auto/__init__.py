"""`placement="auto"`: propose a few assignments, rehearse each, and keep the best.

A list scheduler's own prediction supposes that each device keeps to its list. Real ones take what
is ready first, so only the rehearsal is believed, and it must clearly beat the caller's device.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from attrs import evolve, field, frozen

from devices.device import Device
from devices.device_set import DeviceSet
from devices.gpu import Gpu
from devices.names import DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.ops.structure import is_constant
from scheduler.passes.auto.machine import Machine
from scheduler.passes.auto.proposals import Proposal, all_on, proposals
from scheduler.passes.auto.rehearsal import Rehearsal, rehearse
from scheduler.passes.auto.ties import Ties
from scheduler.passes.auto.work import Work
from scheduler.passes.facts import Fact
from scheduler.passes.place import LOAN, Site
from scheduler.passes.sizes import LARGE, SMALL, Sized, Sizer

MAX_SHARE = 0.9  # Of the time on one device. A smaller gain is within the estimates' error.
MAX_SHARE_OF_A_SPLIT = 0.97  # For a later proposal, of the time of an earlier one.
NEAR_ENOUGH = 1.02  # To the lower bound, that no other proposal is worth the time.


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
    nodes = _in_order(graph, rehearsal.order) if any(proposal.devices) else graph.nodes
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
        if not (device.takes_turns and any(other.takes_turns for other in usable)):
            usable.append(device)
    return usable


def _sized(graph: Graph, site: Site) -> Iterator[Sized]:
    """For large inputs and, if their sizes are open, for small ones."""
    if site.loan:
        cases = site.loan.arguments
    else:
        fixed = [
            shape for shape in site.shapes if shape.dims is not None and None not in shape.dims
        ]
        assumed = (LARGE,) if len(fixed) == len(graph.parameters) else (LARGE, SMALL)
        cases = [[*map(sizes.fill, site.shapes)] for sizes in assumed]
    for sizes, arguments in zip((LARGE, SMALL), cases, strict=False):
        yield Sizer(sizes.batch).size(graph, arguments)


def _best(works: Sequence[Work]) -> tuple[Proposal, Rehearsal]:
    """The quickest for the first work, of those that are no slower than one device for any."""
    work, *others = works
    unsplit = all_on(0, work)
    best = unsplit, rehearse(unsplit, work)
    limits = [rehearse(unsplit, other).seconds for other in others]
    to_beat = MAX_SHARE * best[1].seconds
    for proposal in proposals(work):
        if to_beat <= NEAR_ENOUGH * work.lower_bound:
            break
        rehearsal = rehearse(proposal, work)
        if rehearsal.seconds < to_beat and all(
            rehearse(proposal, other).seconds <= limit
            for other, limit in zip(others, limits, strict=True)
        ):
            best, to_beat = (proposal, rehearsal), MAX_SHARE_OF_A_SPLIT * rehearsal.seconds
    return best


def _in_order(graph: Graph, order: Sequence[int]) -> list[Node]:
    given = [*map(graph.__getitem__, graph.parameters), *filter(is_constant, graph.nodes)]
    inner = (graph.nodes[task] for task in order if task < len(graph.nodes) - 1)
    return [*dict.fromkeys((*given, *inner, graph.nodes[-1]))]


def _with_loan(node: Node, loan: Loan | None) -> Node:
    return evolve(node, attrs={**node.attrs, LOAN: loan}) if loan else node


def _loans(
    works: Sequence[Work], proposal: Proposal, rehearsal: Rehearsal
) -> Iterator[tuple[str, Loan]]:
    """Lend each idle device to the longest call that it is idle for."""
    work = works[0]
    machine, nodes = work.machine, work.sized.graph.nodes
    calls = [task for task, node in enumerate(nodes) if work.sized.calls.get(node.name)]
    for task in sorted(calls, key=lambda task: rehearsal.starts[task] - rehearsal.ends[task]):
        own, name = proposal.devices[task], nodes[task].name
        start, end = rehearsal.starts[task], rehearsal.ends[task]
        lent = [
            machine.devices[device].name
            for device in range(machine.usable)
            if device != own and end > start and rehearsal.reserve(device, start, end)
        ]
        if lent:
            callees = (next(iter(each.sized.calls[name].values()))[0] for each in works)
            yield name, Loan(tuple(lent), [callee.arguments for callee in callees])
