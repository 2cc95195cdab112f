"""What a graph shows of broadcasting without any shapes, which spares most sums that undo it."""

from collections.abc import Iterable

from scheduler.graph.nodes import Node, Output

MAX_SOURCES = 8  # Without a limit, a long chain would take quadratic time.


class Broadcasts:
    """Maps each tensor to its sources: those whose shapes, broadcast together, give its own."""

    def __init__(self) -> None:
        self._sources: dict[Output, frozenset[Output]] = {}

    def note(self, node: Node) -> None:
        if node.op == "Const" and not node.attrs["value"].ndim:
            self._sources[Output(node.name)] = frozenset()
        elif node.schema.broadcasts and len(sources := self._of(node.inputs)) <= MAX_SOURCES:
            self._sources[Output(node.name)] = sources

    def may_enlarge(self, tensor: Output, others: Iterable[Output]) -> bool:
        """Whether broadcasting a tensor against others might give it another shape."""
        return not self._of(others) <= self._of([tensor])

    def _of(self, tensors: Iterable[Output]) -> frozenset[Output]:
        return frozenset(
            source for tensor in tensors for source in self._sources.get(tensor, (tensor,))
        )
