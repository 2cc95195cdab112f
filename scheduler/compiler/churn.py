"""Which calls of a stage are better run node by node, because their shapes keep changing.

The index arithmetic of ragged and sparse tensors has a new shape at almost every call. On small
tensors, binding a program to each costs ten times what the program saves.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from devices.dtypes import INEXACT
from devices.kernels import Trait
from scheduler.graph.graph import Graph, reachable
from scheduler.graph.nodes import Node
from scheduler.graph.structure import is_constant

MAX_ELEMENTS, MAX_NODES = 1 << 14, 1000
# Past a few shapes, a new one is bound only once it recurs.
FREE_BINDINGS, CALLS_BEFORE_BINDING, MAX_SHAPES_COUNTED = 4, 16, 512
# A shape that depends on data ends a program. To enter the next takes as long as so many nodes do.
NODES_PER_PROGRAM = 100


class Churn:
    def __init__(self, graph: Graph) -> None:
        nodes = [node for own in reachable(graph) for node in own.nodes]
        work = [node for node in nodes if node.inputs]
        floats = [node for node in nodes if not INEXACT.isdisjoint(node.dtypes)]
        has_loop = any(node.has(Trait.LOOP) for node in work)
        programs = sum(map(_is_shaped_by_data, work))
        self._is_ragged = not has_loop and len(work) <= NODES_PER_PROGRAM * programs
        # NumPy rounds floats otherwise, and an answer must not depend on the calls before it.
        self._may_wait = not has_loop and not floats and len(nodes) <= MAX_NODES
        self._room = MAX_ELEMENTS - sum(n.attrs["value"].size for n in floats if is_constant(n))
        self._calls: dict[Hashable, int] = {}

    def never_binds(self, args: Sequence[Any]) -> bool:
        return self._is_ragged and self._are_small(args)

    def is_worth_binding(self, args: Sequence[Any], key: Hashable, bindings: int) -> bool:
        """Count a call that has no binding, of a stage that has so many."""
        if self.never_binds(args):
            return False
        if not self._may_wait or bindings < FREE_BINDINGS or not self._are_small(args):
            return True
        if len(self._calls) >= MAX_SHAPES_COUNTED:
            self._calls = {}
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        return calls >= CALLS_BEFORE_BINDING

    def _are_small(self, args: Sequence[Any]) -> bool:
        elements: int = sum([arg.size for arg in args])
        return elements <= self._room


def _is_shaped_by_data(node: Node) -> bool:
    op = node.schema
    return (
        op.is_pure and op.shaped_by is None and bool(node.dtypes) and not node.has(Trait.FORWARDS)
    )
