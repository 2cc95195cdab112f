"""The few words that a picture has room for."""

import re
from collections import Counter
from collections.abc import Sequence

from scheduler.ops.structure import INSTANT
from scheduler.plans.layout import Box
from scheduler.plans.plan import FunctionPlan, PlacedNode, Transfer
from scheduler.plans.text import load
from scheduler.text import abridged, amount

MAX_TOOLTIP_LINES = 16

_CALL_SCOPE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/")
_TELLING_OP = re.compile("Conv|MatMul|Einsum|Gather|Pool|While|Frame|If$|Case|Call")


class Labels:
    def __init__(self, function: FunctionPlan) -> None:
        self._asked_for = {move.node: move.asked_for for move in function.moves}
        # Most of a model's nodes are in one scope, such as its name, which tells none apart.
        scopes = Counter(
            _short(node).rpartition("/")[0].partition("/")[0] for node in function.nodes
        )
        scope, members = scopes.most_common(1)[0]
        self._shared = f"{scope}/" if scope and members > len(function.nodes) / 3 else ""

    def of(self, box: Box) -> tuple[str, str]:
        if len(box.nodes) == 1:
            return _short(box.nodes[0]), self._details(box.nodes[0])
        working = [node for node in box.fed if node.op not in INSTANT] or box.nodes
        layers = [_short(n).removeprefix(self._shared).partition("/")[0] for n in working]
        counts = Counter(node.op for node in working)
        ops = sorted(counts, key=lambda op: (not _TELLING_OP.search(op), -counts[op]))[:3]
        listed = ", ".join(f"{counts[op]:,} {op}" for op in ops)
        ends = dict.fromkeys((layers[0], layers[-1]))
        return " to ".join(ends), f"{len(box.nodes):,} nodes: {listed}"

    def tooltip(self, box: Box) -> list[str]:
        return few([f"{node.name} on {node.device}, {self._details(node)}" for node in box.nodes])

    def has_move(self, box: Box) -> bool:
        return any(node.name in self._asked_for for node in box.nodes)

    def _details(self, node: PlacedNode) -> str:
        instead = f", not {self._asked_for[node.name]}" if node.name in self._asked_for else ""
        return f"{node.op}: {node.reason}{instead}"


def cargo(sent: Sequence[Transfer]) -> str:
    if len(sent) == 1:
        return load(sent[0])
    sizes = [transfer.size for transfer in sent if transfer.size is not None]
    total = f", {amount(sum(sizes))}" if len(sizes) == len(sent) else ""
    return f"{len(sent):,} transfers{total}"


def few(lines: Sequence[str]) -> list[str]:
    return abridged(lines, MAX_TOOLTIP_LINES)


def _short(node: PlacedNode) -> str:
    return _CALL_SCOPE.sub("", node.name)
