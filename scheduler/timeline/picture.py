"""A timeline as a picture: a band for the calls, and one for each device's kernels and waits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from scheduler import pictures
from scheduler.pictures import FAINT_INK, INK, RULE, add, add_text, fitted, text_width
from scheduler.text import amount, counted
from scheduler.timeline.bars import CELL, Bar, joined, merged
from scheduler.timeline.events import Call, Kernel, Timeline, Transfer, Wait
from scheduler.timeline.rows import in_rows
from scheduler.timeline.wording import WAITING_FOR, call_title, duration, headline, wait_title

Span = Call | Kernel | Wait

WIDTH, MARGIN, TOP = 880, 14, 58
KERNEL_HEIGHT, WAIT_HEIGHT, GAP, PADDING, LINE_HEIGHT = 26, 14, 2, 9, 20
SMALL_TYPE = 10
MAX_NAME_WIDTH = 220
MAX_ROWS = 6  # Of a band's calls or waits. If there are more, the last stands for the rest.
MAX_BARS = 200  # In a row, with a tooltip each. The narrower ones are merged.
MAX_ARROWS = 60  # More would hide the kernels, and are drawn as marks at their ends.

OP_COLOURS = ["#6fb1f5", "#ffb457", "#6fd08c", "#f58f9b", "#b9a0f5", "#5fd3d0", "#e3cf4a"]
OTHER_OPS = "#9aa4af"
WAIT_COLOURS = {
    "slot": "#f3d9ee",
    "queue": "#fbe0d0",
    "recv": "#e6eaef",
    "async op": "#d5efe6",
    "compiler": "#f7efc0",
    "caller": "#f6dfe9",
}
CALL_COLOURS = {
    "returned": "#d8e6f7",
    "failed": "#ffb3ad",
    "cancelled": "#f7d88a",
    "unfinished": "#f7d88a",
}


class _Row(NamedTuple):
    events: Sequence[Span]
    height: int
    stands_for: int = 1  # So many rows.


def picture(timeline: Timeline) -> str:
    return pictures.markup(_Drawing(timeline).finish())


class _Drawing:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._seconds = timeline.cut_at or timeline.summary.seconds or 1e-6
        widest = max(map(text_width, ("+99,999", *map(_brief, timeline.devices))))
        self._left = 2 * MARGIN + min(widest, MAX_NAME_WIDTH)
        self._scale = (WIDTH - MARGIN - self._left) / self._seconds
        self._op_colours = {
            total.name: colour
            for total, colour in zip(timeline.summary.ops, OP_COLOURS, strict=False)
        }
        self._body = Element("g")
        self._y: float = TOP
        self._kernels_at: dict[str, float] = {}  # The top of each device's row of them.

    def finish(self) -> Element:
        timeline = self._timeline
        title = headline(timeline)
        if timeline.cut_at is not None:
            title += f", of which this is the first {duration(timeline.cut_at)}"
        if not timeline.calls:
            svg = pictures.document(WIDTH, 2 * LINE_HEIGHT, title)
        else:
            self._draw_bands()
            bottom = self._y
            self._draw_transfers()
            self._draw_legend()
            svg = pictures.document(WIDTH, self._y + MARGIN, title)
            self._draw_axis(svg, bottom)
            svg.append(self._body)
        add_text(svg, title, MARGIN, 24, font_weight="bold")
        return svg

    def _x(self, time: float) -> float:
        return self._left + min(time, self._seconds) * self._scale

    def _draw_axis(self, svg: Element, bottom: float) -> None:
        power = 10 ** math.floor(math.log10(self._seconds / 8))
        step = next(n * power for n in (1, 2, 5, 10) if self._seconds / (n * power) <= 8)
        for number in range(int(self._seconds / step + 1e-9) + 1):
            x, label = self._x(number * step), duration(number * step)
            add(svg, "path", d=f"M{x:.1f} {TOP - 4}V{bottom}", stroke=RULE, stroke_dasharray="2 3")
            x = min(x, WIDTH - 4 - text_width(label) / 2)
            add_text(svg, label, x, TOP - 9, fill=FAINT_INK, text_anchor="middle")

    def _draw_bands(self) -> None:
        kernels: dict[str, list[Span]] = defaultdict(list)
        waits: dict[str | None, list[Span]] = defaultdict(list)
        for kernel in self._timeline.kernels:
            kernels[kernel.device].append(kernel)
        for wait in self._timeline.waits:
            waits[None if wait.reason == "slot" else wait.device].append(wait)
        self._draw_band("calls", [*_few_rows(self._timeline.calls), *_few_rows(waits[None])])
        for device in self._timeline.devices:
            self._kernels_at[device] = self._y + PADDING
            rows = [_Row(kernels[device], KERNEL_HEIGHT), *_few_rows(waits[device])]
            self._draw_band(device, rows)
        self._draw_rule()

    def _draw_rule(self) -> None:
        add(self._body, "path", d=f"M{MARGIN} {self._y}H{WIDTH - MARGIN}", stroke=RULE)

    def _draw_band(self, name: str, rows: Sequence[_Row]) -> None:
        self._draw_rule()
        self._y += PADDING
        label = fitted(_brief(name), MAX_NAME_WIDTH)
        add_text(self._body, label, MARGIN, self._y + rows[0].height / 2 + 4, font_weight="bold")
        for row in rows:
            if row.stands_for > 1:
                more = f"+{row.stands_for:,}"
                self._write(more, self._left - 6, self._y + 11, fill=FAINT_INK, text_anchor="end")
            for bar in self._bars(row):
                self._draw_bar(bar, row.height)
            self._y += row.height + GAP
        self._y += PADDING - GAP

    def _bars(self, row: _Row) -> Iterator[Bar]:
        spans = [(self._x(e.start), self._x(e.end), self._colour(e)) for e in row.events]
        if row.stands_for > 1:
            colours = dict.fromkeys(colour for *_, colour in spans)
            covered = {c: joined(span[:2] for span in spans if span[2] == c) for c in colours}
            yield from merged((*stretch, c) for c in colours for stretch in covered[c])
            return
        widths = [right - left for left, right, _ in spans]
        least = 0 if len(spans) <= MAX_BARS // 4 else max(CELL, sorted(widths)[-MAX_BARS:][0])
        yield from merged(span for span, width in zip(spans, widths, strict=True) if width < least)
        for event, span, width in zip(row.events, spans, widths, strict=True):
            if width >= least:
                labels, details = _describe(event)
                yield Bar(*span, labels, (labels[0], *details, duration(event.end - event.start)))

    def _colour(self, event: Span) -> str:
        if isinstance(event, Kernel):
            return self._op_colours.get(event.op, OTHER_OPS)
        return (
            WAIT_COLOURS[event.reason] if isinstance(event, Wait) else CALL_COLOURS[event.outcome]
        )

    def _draw_bar(self, bar: Bar, height: int) -> None:
        width = bar.right - bar.left
        # A sliver of paper parts a bar from the next.
        drawn = max(width - min(1, width / 8), 1) if bar.tooltip else width
        top, tall = self._y + height * (1 - bar.height), height * bar.height
        box = add(self._body, "rect", x=bar.left, y=top, width=drawn, height=tall, fill=bar.colour)
        if bar.tooltip:
            pictures.add_tooltip(box, *(fitted(line, WIDTH) for line in bar.tooltip))
        if label := _label(bar.labels, (width - 6) * pictures.FONT_SIZE / SMALL_TYPE):
            self._write(label, bar.left + 3, self._y + height / 2 + 3.5)

    def _write(self, text: str, x: float, y: float, **style: str) -> None:
        add_text(self._body, text, x, y, font_size=SMALL_TYPE, pointer_events="none", **style)

    def _draw_transfers(self) -> None:
        transfers = self._timeline.transfers
        if len(transfers) <= MAX_ARROWS:
            for transfer in transfers:
                self._draw_arrow(transfer)
            return
        arrivals: dict[str, list[float]] = defaultdict(list)
        for transfer in transfers:
            arrivals[transfer.target].append(self._x(transfer.end))
        for device, places in arrivals.items():
            top = self._kernels_at[device] - 5
            marks = (f"M{a:.1f} {top}H{b:.1f}" for a, b in joined((x, x + 1) for x in places))
            add(self._body, "path", d="".join(marks), stroke=INK, stroke_width=4)

    def _draw_arrow(self, transfer: Transfer) -> None:
        x1, x2 = self._x(transfer.start), self._x(transfer.end)
        y1, y2 = self._kernels_at[transfer.source], self._kernels_at[transfer.target]
        y1, y2 = (y1 + KERNEL_HEIGHT, y2) if y1 < y2 else (y1, y2 + KERNEL_HEIGHT)
        arrow = add(self._body, "g", fill=INK)
        add(arrow, "line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=INK, stroke_width=0.9)
        turn = math.degrees(math.atan2(y2 - y1, x2 - x1))
        place = f"translate({x2:.1f} {y2}) rotate({turn:.0f})"
        add(arrow, "path", d="M0 0L-7 -3V3Z", transform=place)
        pictures.add_tooltip(
            arrow,
            fitted(transfer.node, WIDTH),
            f"{amount(transfer.size)} from {transfer.source} to {transfer.target}",
            duration(transfer.end - transfer.start),
        )

    def _draw_legend(self) -> None:
        summary = self._timeline.summary
        named, others = summary.ops[: len(OP_COLOURS)], summary.ops[len(OP_COLOURS) :]
        ops = [(self._op_colours[total.name], total.name, total.seconds) for total in named]
        ops += [(OTHER_OPS, "others", sum(total.seconds for total in others))] if others else []
        waits = [(WAIT_COLOURS[name], WAITING_FOR[name], time) for name, _, time in summary.waits]
        self._y += 4
        for name, entries in [("kernels", ops), ("waits", waits)]:
            self._draw_entries(name, [(c, f"{text} {duration(time)}") for c, text, time in entries])
        if summary.traffic:
            total = amount(sum(traffic.size for traffic in summary.traffic))
            times = counted(sum(traffic.times for traffic in summary.traffic), "transfer")
            shown = "arrows" if len(self._timeline.transfers) <= MAX_ARROWS else "marks"
            self._draw_entries(shown, [(None, f"{times}, {total}")])

    def _draw_entries(self, name: str, entries: Sequence[tuple[str | None, str]]) -> None:
        x = math.inf
        for number, (colour, text) in enumerate(entries):
            text = fitted(text, WIDTH / 3)
            if x + 16 + text_width(text) > WIDTH - MARGIN:
                x, self._y = self._left, self._y + LINE_HEIGHT
            if not number:
                add_text(self._body, name, MARGIN, self._y, fill=FAINT_INK)
            if colour:
                add(self._body, "rect", x=x, y=self._y - 10, width=11, height=11, fill=colour)
                x += 16
            add_text(self._body, text, x, self._y)
            x += text_width(text) + 16


def _brief(device: str) -> str:
    """Measure the column of devices' names, which must have room for a remote device's job."""
    return device.replace("/replica:0/", "/").replace("/device:", "/")


def _few_rows(events: Sequence[Span]) -> list[_Row]:
    rows = in_rows(events)
    shown, rest = (
        (rows, []) if len(rows) <= MAX_ROWS else (rows[: MAX_ROWS - 1], rows[MAX_ROWS - 1 :])
    )
    last = [_Row([event for row in rest for event in row], WAIT_HEIGHT, len(rest))] if rest else []
    return [*(_Row(row, WAIT_HEIGHT) for row in shown), *last]


def _describe(event: Span) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Give an event's labels, the longest first, and what its tooltip adds."""
    match event:
        case Call():
            return (call_title(event),), (f"call {event.number}",)
        case Kernel():
            return (event.op,), (event.node, f"call {event.call}")
        case Wait():
            short = event.node if event.reason == "async op" else event.reason
            return (wait_title(event), short), (f"call {event.call}",)


def _label(choices: Sequence[str], width: float) -> str:
    """Pick the first label that fits, or else the end of the last, unless that says nothing."""
    if whole := [label for label in choices if text_width(label) <= width]:
        return whole[0]
    part = fitted(choices[-1], width) if choices else ""
    return part if len(part) > 8 else ""
