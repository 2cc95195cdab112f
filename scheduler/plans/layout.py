"""Arrange a function as boxes in a grid: a lane for each device, and inputs above their readers."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from attrs import frozen

from scheduler.plans.plan import FunctionPlan, PlacedNode, Transfer

MAX_LANES = 5  # Any further devices share the last.


@frozen(eq=False)
class Box:
    """One node or, in a large function, those of one lane at about one depth."""

    lane: int
    row: int
    nodes: Sequence[PlacedNode]
    fed: Sequence[PlacedNode]  # Those of them that depend on an argument.


@frozen
class Layout:
    lanes: Sequence[Sequence[str]]  # The devices of each.
    boxes: Sequence[Box]
    arrows: Mapping[tuple[Box, Box], Sequence[Transfer]]  # With none, if within a device.

    @property
    def rows(self) -> int:
        return 1 + max(box.row for box in self.boxes)


def lay_out(function: FunctionPlan, devices: Sequence[str], max_rows: int) -> Layout:
    used = [*filter({node.device for node in function.nodes}.__contains__, devices)]
    last = min(len(used), MAX_LANES) - 1
    lanes = [*([device] for device in used[:last]), used[last:]]
    lane_of = {device: lane for lane, members in enumerate(lanes) for device in members}
    fed = _fed(function.nodes)
    ordered: Sequence[PlacedNode] = function.nodes
    rows = _a_row_each(ordered, lane_of)
    if max(rows.values()) >= max_rows:
        depths = _depths(ordered, fed)
        ordered = sorted(ordered, key=lambda node: depths[node.name])
        rows = _bands(ordered, depths, max_rows // 2)
    cells = defaultdict(list)
    for node in ordered:
        cells[lane_of[node.device], rows[node.name]].append(node)
    boxes = [Box(*at, nodes, [n for n in nodes if n.name in fed]) for at, nodes in cells.items()]
    return Layout(lanes, boxes, _arrows(function, boxes))


def _fed(nodes: Sequence[PlacedNode]) -> set[str]:
    fed: set[str] = set()
    for node in nodes:
        if node.op == "Arg" or not fed.isdisjoint(node.inputs):
            fed.add(node.name)
    return fed


def _depths(nodes: Sequence[PlacedNode], fed: set[str]) -> dict[str, int]:
    """What needs no argument, such as a weight, is put just above its first reader."""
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
    """Rows of about as many nodes each."""
    rows: dict[str, int] = {}
    row, full_at = -1, 0.0
    for _, level in groupby(nodes, lambda node: depths[node.name]):
        if len(rows) >= full_at:
            row, full_at = row + 1, len(rows) + len(nodes) / count
        rows |= {node.name: row for node in level}
    return rows


def _arrows(function: FunctionPlan, boxes: Sequence[Box]) -> dict[tuple[Box, Box], list[Transfer]]:
    """One for each transfer, to its first reader, and one wherever else data flows."""
    box_of = {node.name: box for box in boxes for node in box.nodes}
    unshown = defaultdict(list)
    for transfer in function.transfers:
        unshown[transfer.node, transfer.target].append(transfer)
    is_collapsed = len(boxes) < len(function.nodes)
    arrows: dict[tuple[Box, Box], list[Transfer]] = {}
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
