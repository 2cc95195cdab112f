"""Write the statements by which a function's strands reach those in other processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

from devices.kernels import Trait
from devices.names import DeviceSpec
from scheduler.compiler.backend import TransferStubs
from scheduler.graph.nodes import Node
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE


def transfer_stubs(
    strands: Mapping[str, Sequence[Node]],
    parameters: Sequence[str],
    site: int,
    process_of: Callable[[DeviceSpec], int],
    entry_of: Callable[[str, DeviceSpec], str],
) -> TransferStubs:
    """A strand that begins by waiting for a value is started by that value's sender.

    So a chain of workers costs one message for each link, and none from the caller to the rest.
    """
    nodes = [node for strand in strands.values() for node in strand]
    tails = {route: ", is_last=True" for strand in strands.values() for route in _last_sent(strand)}
    homes = {node.name: process_of(node.device) for node in nodes}
    calls = {
        node.attrs["route"]: f"run.part.send_to({homes[node.name]}"
        for node in nodes
        if node.schema is RECV_EDGE and homes[node.name] != homes[node.control_inputs[0]]
    }
    starts: dict[str, str | None] = {}
    for name, strand in list(strands.items())[:-1]:
        if process_of(strand[0].device) != site:
            entry = entry_of(name, strand[0].device)
            starts[name] = f"run.part.start({entry}, {{}})"
            if route := _awaited_first(strand, parameters):
                starts[name] = None
                calls[route] = f"run.part.start_with({entry}, activation"
    sends = {route: f"{call}, {{}}, {{}}{tails.get(route, '')})" for route, call in calls.items()}
    return TransferStubs(sends, starts)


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
    first = next((node for node in strand if not node.has(Trait.INSTANT)), None)
    return first.attrs["route"] if first and first.schema is RECV_EDGE else None
