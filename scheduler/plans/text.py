"""The plan in words, for print and for the picture's labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from scheduler.plans.records import FunctionPlan, PlannedTransfer
from scheduler.text import amount, counted, printable

if TYPE_CHECKING:
    from scheduler.plans.plan import Plan

_MAX_COLUMN = 100
_MAX_DEVICES_NAMED = 4


def lines(plan: "Plan") -> Iterator[str]:
    yield headline(plan)
    for function in plan.functions:
        yield ""
        yield title(function)
        rows = defaultdict(list)
        for node in function.nodes:
            rows[node.device].append((node.name, node.op, node.reason.value))
        for device in filter(rows.__contains__, plan.devices):
            yield from _table(f"on {device}", rows[device])
        transfers = [(t.tensor, f"{t.source} -> {t.target}", load(t)) for t in function.transfers]
        yield from _table("transfers", transfers)
        moves = [(m.node, f"{m.asked_for} -> {m.device}", m.reason.value) for m in function.moves]
        yield from _table("moves", moves)


def headline(plan: "Plan") -> str:
    used = plan.devices_used
    where = ", ".join(used) if len(used) <= _MAX_DEVICES_NAMED else f"{len(used)} devices"
    return (
        f"Plan of {printable(plan.functions[0].name)}: {counted(len(plan.nodes), 'node')} on "
        f"{where}; {counted(len(plan.transfers), 'transfer')}, {counted(len(plan.moves), 'move')}"
    )


def title(function: FunctionPlan) -> str:
    return f"{printable(function.name)}, called on {function.caller}"


def load(transfer: PlannedTransfer) -> str:
    """The type and size of what a transfer carries."""
    if transfer.spec is None:
        return "control edge"
    return str(transfer.spec) + ("" if transfer.size is None else f", {amount(transfer.size)}")


def _table(heading: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield f"  {heading}:"
    cells = [[*map(printable, row)] for row in rows]
    widths = [min(max(map(len, column)), _MAX_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        yield f"    {'  '.join(map(str.ljust, row, widths)).rstrip()}"
