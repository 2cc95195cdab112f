"""A timeline in Chrome's Trace Event Format, which Perfetto reads.

Each device is a "process". Its "threads" are rows, since events in one of them may not overlap.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from scheduler.timeline.events import Call, Kernel, Timeline, Transfer, Wait
from scheduler.timeline.rows import in_rows
from scheduler.timeline.wording import call_title, wait_title

Json = dict[str, Any]

_CALLS = "calls"  # No device has this name.


def chrome_json(timeline: Timeline) -> str:
    """Write a timeline as ASCII JSON, with an event on each line."""
    about = {"is_virtual": timeline.is_virtual, "cut_at": timeline.cut_at}
    events = ",\n".join(map(json.dumps, _Writer(timeline).events()))
    return (
        f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)}, '
        f'"traceEvents": [\n{events}\n]}}\n'
    )


class _Writer:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._processes = {name: n for n, name in enumerate((_CALLS, *timeline.devices), start=1)}
        self._rows: dict[tuple[str, str, int], Json] = {}

    def events(self) -> Iterator[Json]:
        timeline = self._timeline
        groups: dict[tuple[str, str], list[Call | Kernel | Wait]] = defaultdict(list)
        groups[_CALLS, "calls"] += timeline.calls
        for kernel in timeline.kernels:
            groups[kernel.device, "kernels"].append(kernel)
        for wait in timeline.waits:
            groups[_CALLS if wait.reason == "slot" else wait.device, "waits"].append(wait)
        for (process, kind), events in groups.items():
            for number, row in enumerate(in_rows(events)):
                place = self._row(process, kind, number)
                yield from (_span(event) | place for event in row)
        for number, transfer in enumerate(timeline.transfers, start=1):
            yield from self._flow(transfer, number)
        for name, pid in self._processes.items():
            yield from _naming("process", name, {"pid": pid, "tid": 0}, pid)
        for (_, kind, _), place in self._rows.items():
            yield from _naming("thread", kind, place, place["tid"])

    def _row(self, process: str, kind: str, number: int = 0) -> Json:
        # Perfetto takes a thread that has a process's number for that process's main one.
        tid = len(self._processes) + len(self._rows) + 1
        place = {"pid": self._processes[process], "tid": tid}
        return self._rows.setdefault((process, kind, number), place)

    def _flow(self, transfer: Transfer, number: int) -> Iterator[Json]:
        """Write a transfer's arrow. It must join two spans, so each end gets an empty one."""
        args = {"from": transfer.source, "to": transfer.target, "bytes": transfer.size}
        ends: list[tuple[str, str, float, Json]] = [
            ("Send", transfer.source, transfer.start, {"ph": "s"}),
            ("Recv", transfer.target, transfer.end, {"ph": "f", "bp": "e"}),
        ]
        for op, device, time, arrow in ends:
            common = {"cat": "transfer", **self._row(device, "transfers")}
            yield common | _complete(
                f"{op} {transfer.node}", time, time, args | {"call": transfer.call}
            )
            yield common | arrow | {"name": "transfer", "id": number, "ts": _ns(time) / 1000}


def _span(event: Call | Kernel | Wait) -> Json:
    args: Json
    match event:
        case Call():
            category, name = "call", call_title(event)
            args = {"call": event.number, "outcome": event.outcome}
        case Kernel():
            category, name = "kernel", event.op
            args = {"call": event.call, "node": event.node}
            args |= {"source": event.source} if event.source else {}
        case Wait():
            category, name, args = "wait", wait_title(event), {"call": event.call}
    return {"cat": category, **_complete(name, event.start, event.end, args)}


def _complete(name: str, start: float, end: float, args: Json) -> Json:
    # Rounded first, so that a span that follows another at once can't come to overlap it.
    first, last = _ns(start), _ns(end)
    return {"ph": "X", "name": name, "ts": first / 1000, "dur": (last - first) / 1000, "args": args}


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


def _naming(kind: str, name: str, place: Json, position: int) -> Iterator[Json]:
    yield {"ph": "M", "name": f"{kind}_name", "args": {"name": name}, **place}
    yield {"ph": "M", "name": f"{kind}_sort_index", "args": {"sort_index": position}, **place}
