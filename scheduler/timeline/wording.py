"""The words and units that the table, the picture and the JSON share."""

from scheduler.text import counted
from scheduler.timeline.events import Call, Timeline, Wait

WAITING_FOR: dict[str, str] = {
    "slot": "for a slot",
    "queue": "in a queue",
    "recv": "for a Recv",
    "async op": "for an async op",
    "compiler": "for the compiler",
    "caller": "for the stream's caller",
}


def duration(seconds: float) -> str:
    for unit, length in [("s", 1), ("ms", 1e-3), ("µs", 1e-6)]:
        if seconds >= 0.9995 * length:
            return f"{_three_digits(seconds / length)} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds >= 5e-10 else "0"


def _three_digits(number: float) -> str:
    return f"{number:.3g}" if number < 999.5 else f"{number:,.0f}"


def headline(timeline: Timeline) -> str:
    summary = timeline.summary
    if not summary.calls:
        return "No call was made within the trace"
    calls = counted(sum(total.times for total in summary.calls), "call")
    unusual = [f"{times:,} {name}" for name, times, _ in summary.calls if name != "returned"]
    outcomes = f" ({', '.join(unusual)})" if unusual else ""
    clock = " of virtual time" if timeline.is_virtual else ""
    return f"{calls}{outcomes} in {duration(summary.seconds)}{clock}"


def call_title(call: Call) -> str:
    return call.function if call.outcome == "returned" else f"{call.function} ({call.outcome})"


def wait_title(wait: Wait) -> str:
    return f"{wait.reason}: {wait.node}" if wait.node else wait.reason
