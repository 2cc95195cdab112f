"""Arrange a function as boxes in a grid: a lane for each device, and inputs above their readers."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from attrs import evolve, frozen

from scheduler.plans.records import FunctionPlan, PlacedNode, PlannedTransfer

MAX_LANES = 5  # Any further devices share the last.


@frozen(eq=False)
class Box:
    """One node or one line of traced code. In a large function, all those at about one depth."""

    lane: int
    row: int
    nodes: Sequence[PlacedNode]
    fed: Sequence[PlacedNode]  # Those of the nodes that depend on an argument.

    @property
    def sources(self) -> list[str]:
        """The lines of code that the box stands for: none, if it has a loaded model's nodes."""
        lines = dict.fromkeys(
            node.source for node in self.nodes if node.op not in ("Arg", "Return")
        )
        return [] if None in lines else [*filter(None, lines)]


@frozen
class PictureLayout:
    lanes: Sequence[Sequence[str]]  # The devices of each lane.
    boxes: Sequence[Box]
    arrows: Mapping[
        tuple[Box, Box], Sequence[PlannedTransfer]
    ]  # One within a device has no transfers.

    @property
    def rows(self) -> int:
        return 1 + max(box.row for box in self.boxes)


def lay_out(function: FunctionPlan, devices: Sequence[str], max_rows: int) -> PictureLayout:
    used = [*filter({node.device for node in function.nodes}.__contains__, devices)]
    last = min(len(used), MAX_LANES) - 1
    lanes = [*([device] for device in used[:last]), used[last:]]
    lane_of = {device: lane for lane, members in enumerate(lanes) for device in members}
    groups = _groups(function.nodes)
    ordered = _contracted(groups)
    rows = _a_row_each(ordered, lane_of)
    if max(rows.values()) >= max_rows:
        depths = _depths(ordered, _fed(ordered))
        ordered.sort(key=lambda node: depths[node.name])
        rows = _bands(ordered, depths, max_rows // 2)
    cells: dict[tuple[int, int], list[PlacedNode]] = defaultdict(list)
    for node in ordered:
        cells[lane_of[node.device], rows[node.name]] += groups[node.name]
    fed = _fed(function.nodes)
    boxes = [Box(*at, nodes, [n for n in nodes if n.name in fed]) for at, nodes in cells.items()]
    return PictureLayout(
        lanes, boxes, _arrows(function, boxes, is_collapsed=len(boxes) < len(groups))
    )


def _groups(nodes: Sequence[PlacedNode]) -> dict[str, list[PlacedNode]]:
    """The nodes that share a box, under the name of the first.

    On each device, a traced function's arguments share one, and so do the nodes of each line.
    """
    groups = defaultdict(list)
    for node in nodes:
        line = "arguments" if node.op == "Arg" else node.source
        groups[(line, node.device) if node.source else node.name].append(node)
    return {members[0].name: members for members in groups.values()}


def _contracted(groups: Mapping[str, Sequence[PlacedNode]]) -> list[PlacedNode]:
    """A graph with one node for each group.

    A line that runs again, in a loop or a helper, may read from a later line. Such edges are left
    out, so that the graph has no cycle.
    """
    earlier: dict[str, str] = {}
    nodes = []
    for name, members in groups.items():
        inputs = tuple(earlier[n] for member in members for n in member.inputs if n in earlier)
        after = tuple(earlier[n] for m in members for n in m.control_inputs if n in earlier)
        nodes.append(evolve(members[0], inputs=inputs, control_inputs=after))
        earlier |= {member.name: name for member in members}
    return nodes


def _fed(nodes: Sequence[PlacedNode]) -> set[str]:
    fed: set[str] = set()
    for node in nodes:
        if node.op == "Arg" or not fed.isdisjoint(node.inputs):
            fed.add(node.name)
    return fed


def _depths(nodes: Sequence[PlacedNode], fed: set[str]) -> dict[str, int]:
    """Each node's depth. What needs no argument, such as a weight, is just above its readers."""
    depths: dict[str, int] = {}
    for node in nodes:
        depths[node.name] = 1 + max(map(depths.__getitem__, _needs(node)), default=-1)
    needed_at: dict[str, int] = {}
    for node in reversed(nodes):
        if node.name not in fed and node.name in needed_at:
            depths[node.name] = needed_at[node.name] - 1
        for name in _needs(node):
            needed_at[name] = min(needed_at.get(name, len(nodes)), depths[node.name])
    return depths


def _a_row_each(nodes: Sequence[PlacedNode], lane_of: Mapping[str, int]) -> dict[str, int]:
    rows: dict[str, int] = {}
    filled: Counter[int] = Counter()
    for node in nodes:
        lane = lane_of[node.device]
        rows[node.name] = max([filled[lane], *(rows[name] + 1 for name in _needs(node))])
        filled[lane] = rows[node.name] + 1
    return rows


def _bands(nodes: Sequence[PlacedNode], depths: Mapping[str, int], count: int) -> dict[str, int]:
    """Merge the depths into about `count` rows, with about as many nodes in each."""
    rows: dict[str, int] = {}
    row, full_at = -1, 0.0
    for _, level in groupby(nodes, lambda node: depths[node.name]):
        if len(rows) >= full_at:
            row, full_at = row + 1, len(rows) + len(nodes) / count
        rows |= {node.name: row for node in level}
    return rows


def _arrows(
    function: FunctionPlan, boxes: Sequence[Box], is_collapsed: bool
) -> dict[tuple[Box, Box], list[PlannedTransfer]]:
    """An arrow for each transfer, to its first reader, and one wherever else data flows."""
    box_of = {node.name: box for box in boxes for node in box.nodes}
    unshown = defaultdict(list)
    for transfer in function.transfers:
        unshown[transfer.node, transfer.target].append(transfer)
    arrows: dict[tuple[Box, Box], list[PlannedTransfer]] = {}
    for node in function.nodes:
        for name in _needs(node):
            source, target = box_of[name], box_of[node.name]
            carried = unshown.pop((name, node.device), [])
            flows = name in node.inputs and (source.lane == target.lane or not is_collapsed)
            if source is not target and (carried or flows):
                arrows.setdefault((source, target), []).extend(carried)
    return arrows


def _needs(node: PlacedNode) -> dict[str, None]:
    return dict.fromkeys((*node.inputs, *node.control_inputs))
