"""Draw a plan: for each function, a lane of boxes for each device, and an arrow for each transfer.

Arrows keep to the gaps between rows and the gutters between lanes, and so never cross a box.
"""

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from scheduler import pictures
from scheduler.pictures import FAINT_INK, FONT_SIZE, add, add_text, fitted, text_width, truncated
from scheduler.plans.labels import Labels, transfers_caption, transfers_tooltip
from scheduler.plans.layout import Box, lay_out
from scheduler.plans.records import FunctionPlan, PlannedTransfer
from scheduler.plans.text import headline, title
from scheduler.text import counted

if TYPE_CHECKING:
    from scheduler.plans.plan import Plan

MAX_CALLEES = 4
MAX_ROWS, MAX_CALLEES_ROWS = 28, 10

_MARGIN = 16
_LINE = 16
_SMALL_FONT = 10
_LANES_WIDTH = 760  # The lanes share this, within the bounds on a box.
_CODE_LANES_WIDTH = 1000  # Lines of code are longer than the names of nodes.
_MIN_BOX_WIDTH, _MAX_BOX_WIDTH = 190, 560
_PADDING = 8
_BOX_HEIGHT = 40
_GAP = 24
_GUTTER = 44
_TRACKS = 4  # So many arrows fit side by side in a gutter.
_HEADING = 64


def picture(plan: "Plan") -> str:
    entry, *callees = plan.functions
    shown = sorted(callees, key=lambda f: (-len(f.transfers), -len(f.nodes)))[:MAX_CALLEES]
    panels = [
        _Panel(function, plan.devices, MAX_ROWS if function is entry else MAX_CALLEES_ROWS)
        for function in (entry, *shown)
    ]
    notes = ["Coloured arrows are transfers; dotted ones carry no value."] if plan.transfers else []
    notes += ["A dashed box has a node that asked for another device."] if plan.moves else []
    if hidden := len(callees) - len(shown):
        notes.append(f"The printed plan has {counted(hidden, 'more function')}.")
    texts = (text_width(text) + 2 * _MARGIN for text in (headline(plan), *notes))
    width = max(min(max(texts), _LANES_WIDTH), *(panel.width for panel in panels))
    top = _MARGIN + _LINE
    height = top + sum(panel.height for panel in panels) + _LINE * len(notes) + _MARGIN
    svg = pictures.document(width, height, headline(plan))
    add_text(svg, fitted(headline(plan), width - 2 * _MARGIN), _MARGIN, top - 4, font_weight="bold")
    for panel in panels:
        panel.draw(add(svg, "g", transform=f"translate(0 {top})"), width)
        top += panel.height
    for line, note in enumerate(notes, 1):
        add_text(svg, note, _MARGIN, top + line * _LINE - 4, fill=FAINT_INK)
    return pictures.markup(svg)


class _Panel:
    """One function's part of the picture."""

    def __init__(self, function: FunctionPlan, devices: Sequence[str], max_rows: int) -> None:
        self._function = function
        self._layout = lay_out(function, devices, max_rows)
        self._colours = [devices.index(members[0]) for members in self._layout.lanes]
        self._labels = Labels(function)
        lanes = len(self._layout.lanes)
        labels = (text for box in self._layout.boxes for text in self._labels.of(box))
        wanted = max(map(text_width, labels)) + 2 * _PADDING
        is_code = any(box.sources for box in self._layout.boxes)
        room = min((_CODE_LANES_WIDTH if is_code else _LANES_WIDTH) // lanes, _MAX_BOX_WIDTH)
        self._box_width = max(min(wanted, room), _MIN_BOX_WIDTH)
        self.width = self._left(lanes) - _GUTTER + _MARGIN
        self.height = self._top(self._layout.rows)

    def draw(self, parent: Element, width: float) -> None:
        add_text(
            parent, fitted(title(self._function), width - 2 * _MARGIN), _MARGIN, 24, fill=FAINT_INK
        )
        for lane, members in enumerate(self._layout.lanes):
            nodes = sum(len(box.nodes) for box in self._layout.boxes if box.lane == lane)
            name = f"{len(members)} more devices" if members[1:] else members[0]
            heading = fitted(f"{name}: {counted(nodes, 'node')}", self._box_width + _GUTTER - 8)
            colour = pictures.device_colour(self._colours[lane])
            add_text(
                parent, heading, self._left(lane), _HEADING - 12, fill=colour, font_weight="bold"
            )
        tracks = [count() for _ in self._layout.lanes]
        arrows = sorted(self._layout.arrows.items(), key=lambda arrow: bool(arrow[1]))
        for (source, target), transfers in arrows:
            is_straight = source.lane == target.lane and source.row + 1 == target.row
            track = None if is_straight else next(tracks[target.lane]) % _TRACKS
            self._arrow(add(parent, "g"), source, target, transfers, track)
        for box in self._layout.boxes:
            self._box(add(parent, "g"), box)
            if sent := [t for (source, _), carried in arrows if source is box for t in carried]:
                self._caption(parent, box, sent)

    def _left(self, lane: int) -> float:
        return _GUTTER + lane * (self._box_width + _GUTTER)

    def _top(self, row: int) -> int:
        return _HEADING + row * (_BOX_HEIGHT + _GAP)

    def _box(self, group: Element, box: Box) -> None:
        x, y, colour = self._left(box.lane), self._top(box.row), self._colours[box.lane]
        pictures.add_tooltip(group, *self._labels.tooltip(box))
        frame = add(group, "rect", x=x, y=y, width=self._box_width, height=_BOX_HEIGHT, rx=5)
        frame.attrib |= {
            "fill": pictures.device_tint(colour),
            "stroke": pictures.device_colour(colour),
        }
        if self._labels.has_move(box):
            frame.set("stroke-dasharray", "5 3")
        name, details = self._labels.of(box)
        room = self._box_width - 2 * _PADDING
        add_text(group, (truncated if box.sources else fitted)(name, room), x + _PADDING, y + _LINE)
        add_text(group, truncated(details, room), x + _PADDING, y + 2 * _LINE, fill=FAINT_INK)

    def _arrow(
        self,
        group: Element,
        source: Box,
        target: Box,
        sent: Sequence[PlannedTransfer],
        track: int | None,
    ) -> None:
        colour = pictures.device_colour(self._colours[source.lane]) if sent else FAINT_INK
        x, y = self._left(source.lane) + 2 * _PADDING, self._top(source.row) + _BOX_HEIGHT
        if track is None:
            route, head = f"M{x} {y}v{_GAP - 6}", f"M{x} {y + _GAP}l-4 -7h8z"
        else:
            edge = self._left(target.lane)
            gutter, level = edge - 14 - 7 * track, self._top(target.row) + 9 + 7 * track
            if source.lane == target.lane:
                route = f"M{edge} {y - 5}H{gutter}V{level}H{edge - 6}"
            else:
                drop = _GAP - 4 - 2 * (source.lane % 3)
                route = f"M{x + _PADDING} {y}v{drop}H{gutter}V{level}H{edge - 6}"
            head = f"M{edge} {level}l-7 -4v8z"
        if sent:
            pictures.add_tooltip(group, *transfers_tooltip(sent))
        line = add(group, "path", d=route, fill="none", stroke=colour)
        if any(transfer.spec for transfer in sent):
            line.set("stroke-width", "2")
        elif sent:
            line.set("stroke-dasharray", "2 3")
        add(group, "path", d=head, fill=colour)

    def _caption(self, parent: Element, box: Box, sent: Sequence[PlannedTransfer]) -> None:
        """Write under a box what it sends to other lanes."""
        x, y = self._left(box.lane) + 4 * _PADDING, self._top(box.row) + _BOX_HEIGHT + 12
        colour = pictures.device_colour(self._colours[box.lane])
        room = (self._box_width - 3 * _PADDING) * FONT_SIZE / _SMALL_FONT
        caption = fitted(transfers_caption(sent), room)
        add_text(parent, caption, x, y, fill=colour, font_size=_SMALL_FONT)
