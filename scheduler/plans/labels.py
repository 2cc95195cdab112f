"""The labels and tooltips of a picture's boxes and arrows."""

import linecache
import re
from collections import Counter
from collections.abc import Sequence

from devices.kernels import Trait, find_op
from scheduler.graph.structure import READ_REF
from scheduler.plans.layout import Box
from scheduler.plans.records import FunctionPlan, PlacedNode, PlannedTransfer
from scheduler.plans.text import load
from scheduler.text import abridged, amount, counted

MAX_TOOLTIP_LINES = 16

_CALL_SCOPE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/")
_CHIEF_OP = re.compile("Conv|MatMul|Einsum|Gather|Pool|While|Frame|If$|Case|Call")


class Labels:
    """The texts for the boxes of one function."""

    def __init__(self, function: FunctionPlan) -> None:
        self._asked_for = {move.node: move.asked_for for move in function.moves}
        # Most of a model's nodes are in one scope, such as its name, which tells none apart.
        scopes = Counter(
            _short(node).rpartition("/")[0].partition("/")[0] for node in function.nodes
        )
        scope, members = scopes.most_common(1)[0]
        self._shared = f"{scope}/" if scope and members > len(function.nodes) / 3 else ""

    def of(self, box: Box) -> tuple[str, str]:
        """A box's two lines of text: its line of code or its names, and its chief ops."""
        if all(node.op == "Arg" and node.source for node in box.nodes):
            return counted(len(box.nodes), "argument"), ", ".join(node.name for node in box.nodes)
        working = [node for node in box.fed if not _is_instant(node.op)] or box.nodes
        if len(box.nodes) == 1:
            name, details = _short(box.nodes[0]), self._details(box.nodes[0])
        else:
            layers = [_short(n).removeprefix(self._shared).partition("/")[0] for n in working]
            name = " to ".join(dict.fromkeys((layers[0], layers[-1])))
            details = f"{len(box.nodes):,} nodes: {', '.join(_op_counts(working)[:3])}"
        if not (sources := box.sources):
            return name, details
        more = f"and {counted(len(sources) - 1, 'more line')}; " if sources[1:] else ""
        return _numbered_line(sources[0]), more + details

    def tooltip(self, box: Box) -> list[str]:
        lines = [f"{node.name} on {node.device}, {self._details(node)}" for node in box.nodes]
        nodes = abridged(lines, MAX_TOOLTIP_LINES)
        if not (sources := box.sources):
            return nodes
        code = [f"{source.rpartition(':')[0]}, {_numbered_line(source)}" for source in sources]
        return [*abridged(code, MAX_TOOLTIP_LINES), ", ".join(_op_counts(box.nodes)), *nodes]

    def has_move(self, box: Box) -> bool:
        return any(node.name in self._asked_for for node in box.nodes)

    def _details(self, node: PlacedNode) -> str:
        instead = f", not {self._asked_for[node.name]}" if node.name in self._asked_for else ""
        return f"{node.op}: {node.reason}{instead}"


def transfers_caption(sent: Sequence[PlannedTransfer]) -> str:
    if len(sent) == 1:
        return load(sent[0])
    sizes = [transfer.size for transfer in sent if transfer.size is not None]
    total = f", {amount(sum(sizes))}" if len(sizes) == len(sent) else ""
    return f"{len(sent):,} transfers{total}"


def transfers_tooltip(sent: Sequence[PlannedTransfer]) -> list[str]:
    return abridged([f"{t.tensor} to {t.target}: {load(t)}" for t in sent], MAX_TOOLTIP_LINES)


def _numbered_line(source: str) -> str:
    """A line's number and its code. Like a traceback, this has no code for a missing file."""
    file, _, number = source.rpartition(":")
    code = linecache.getline(file, int(number)).strip()
    return f"{number}: {code}" if code else f"line {number}"


def _op_counts(nodes: Sequence[PlacedNode]) -> list[str]:
    """How many nodes have each op, with the chief ops first."""
    counts = Counter(node.op for node in nodes)
    ops = sorted(counts, key=lambda op: (not _CHIEF_OP.search(op), -counts[op]))
    return [f"{counts[op]:,} {op}" for op in ops]


def _short(node: PlacedNode) -> str:
    return _CALL_SCOPE.sub("", node.name)


def _is_instant(op: str) -> bool:
    schema = READ_REF if op == READ_REF.name else find_op(op)
    return schema is not None and Trait.INSTANT in schema.traits
