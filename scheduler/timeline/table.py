"""A trace's sums, as text."""

from collections.abc import Iterator, Sequence

from scheduler.text import amount, printable
from scheduler.timeline.events import Timeline, Total
from scheduler.timeline.wording import WAITING_FOR, duration, headline

Row = tuple[str, ...]

MAX_NAME_LENGTH = 60


def table(timeline: Timeline) -> str:
    summary = timeline.summary
    in_kernels = sum(total.seconds for total in summary.ops)
    ops = [_row(total, in_kernels) for total in summary.ops]
    devices = [_row(total, summary.seconds) for total in summary.devices]
    waits = [_row(total._replace(name=WAITING_FOR[total.name])) for total in summary.waits]
    traffic = [
        (f"{t.source} -> {t.target}", f"{t.times:,}", amount(t.size)) for t in summary.traffic
    ]
    sections: list[tuple[Row, Sequence[Row]]] = [
        (("op", "kernels", "time", "mean", "share"), ops),
        (("device", "kernels", "time", "mean", "busy"), devices),
        (("waiting", "times", "time", "mean"), waits),
        (("transfers", "times", "size"), traffic),
    ]
    rows = [row for heading, body in sections if body for row in ((), heading, *body)]
    lines = [f"{headline(timeline)}.", *_aligned(rows)]
    if timeline.cut_at is not None:
        lines += ["", f"The timeline ends at {duration(timeline.cut_at)}. These sums are whole."]
    return "\n".join(lines)


def _row(total: Total, whole: float | None = None) -> Row:
    name, times, seconds = total
    share = [f"{seconds / whole:.0%}"] if whole else []
    return (name, f"{times:,}", duration(seconds), duration(seconds / times), *share)


def _aligned(rows: Sequence[Row]) -> Iterator[str]:
    rows = [(printable(row[0])[-MAX_NAME_LENGTH:], *row[1:]) if row else ("",) for row in rows]
    widths = [max((len(row[n]) for row in rows if row[n:]), default=0) for n in range(5)]
    for name, *numbers in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]).rstrip()
