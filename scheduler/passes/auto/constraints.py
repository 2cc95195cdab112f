"""Colocation constraints: which nodes must share a device, and which can't move."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from attrs import frozen

from devices.names import DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.passes.colocate import REQUESTED, is_handle, resource_name


@frozen
class ColocationConstraints:
    groups: Sequence[int]  # For each node, the position of a node that stands for its group.
    homes: Mapping[int, DeviceSpec]  # Only the groups that can't move have one.

    @staticmethod
    def of(
        graph: Graph,
        colocated: Sequence[Sequence[Node]],
        settled: Callable[[Sequence[Node]], DeviceSpec | None],
    ) -> "ColocationConstraints":
        members_of = {node.name: members for members in colocated for node in members}
        numbers: dict[Hashable, int] = {}  # By a node's name, and by a resource's identity.
        homes: dict[int, DeviceSpec] = {}
        for position, node in enumerate(graph.nodes):
            if node.name not in numbers:
                members = members_of.get(node.name, (node,))
                resources = [_identity(member) for member in members if is_handle(member)]
                group = next((numbers[key] for key in resources if key in numbers), position)
                numbers |= dict.fromkeys((*resources, *(member.name for member in members)), group)
                if home := settled(members):
                    homes[group] = home
        return ColocationConstraints([numbers[node.name] for node in graph.nodes], homes)


def _identity(handle: Node) -> Hashable:
    return handle.origin and handle.origin.model, resource_name(handle), handle.attrs[REQUESTED]
