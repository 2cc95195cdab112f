"""Find the loops that may be waiting for another call to write a variable.

A call sees its variables as they were when it began, so a loop that polls one would never end. But
a loop that ends by itself must keep that view, or it would mix two states.

| what decides that it ends   | for example              | the loop catches up with other calls |
| --------------------------- | ------------------------ | ------------------------------------ |
| a *flag* alone              | `~stop.read()`           | at each iteration                    |
| a *limit*, with its state   | `i < epochs.read()`      | once the limit has been written      |
| what *feeds* that state     | `total += inbox.read()`  | once an iteration has changed nothing|
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from devices.dtypes import BOOL
from devices.kernels import Trait
from scheduler.graph.graph import Graph, callees, nodes_called_by
from scheduler.graph.nodes import Node, Output
from scheduler.graph.traversal import closure
from scheduler.ops.deadness import FRAME, SWITCHES
from scheduler.passes import loops
from scheduler.passes.inline import inline

# A value of a loop's condition or body.
Value: TypeAlias = tuple[Graph, Output]


class Polls(NamedTuple):
    """What a loop reads from variables, by the part that each value plays in ending it."""

    flags: set[Value]
    limits: set[Value]
    feeds: set[Value]
    progress: tuple[int, ...]  # The positions of the state that must change for it to end.


def polls_of(node: Node) -> Polls | None:
    """What a loop polls, or None if the node is not a loop that polls."""
    if not node.has(Trait.LOOP):
        return None
    bodies = tuple(callees(node))
    if (key := (Polls, *bodies[1:])) not in bodies[0].derived:
        found = _PollFinder(node).polls() if _reads(node) else None
        bodies[0].derived[key] = found if found and any(found[:3]) else None
    known: Polls | None = bodies[0].derived[key]
    return known


class _PollFinder:
    def __init__(self, node: Node) -> None:
        if node.schema is FRAME:
            cond = body = node.attrs["iteration"].graph
            self._exits = {n.name: n.inputs[1] for n in body.nodes if _ends_a_loop(n, body)}
            self._tests = [(body, test) for test in self._exits.values()]
            positions: Iterable[int] = range(node.attrs["carried"])
            self._counters, self._is_bounded = set[int](), False
        else:
            cond, body = (inline(node.attrs[name].graph) for name in ("cond", "body"))
            self._exits, self._tests = {}, [(cond, test) for test in cond.results]
            positions = set(range(len(body.parameters))) - set(loops.invariants(body).values())
            self._counters = set(loops.counters(body).values())
            self._is_bounded = loops.is_bounded(cond, body)
        self._state = {n: (body, body.results[n]) for n in positions}
        self._carried = {
            (graph, Output(graph.parameters[n])): result
            for n, result in self._state.items()
            for graph in (cond, body)
        }

    def polls(self) -> Polls:
        deciding = self._ancestors(self._tests)
        # What it computes from its own earlier results, as a decoder does its next token.
        evolving = {
            n: result
            for n, result in self._state.items()
            if result in deciding and result in self._ancestors(self._sources(result))
        }
        computed = self._descendants(evolving.values(), deciding)
        truths = {value for value in deciding - computed if _is_a_truth(value)}
        flags = _read(self._ancestors([*truths, *(t for t in self._tests if t not in computed)]))
        others = _read(deciding) - flags
        switches = set(filter(_is_a_truth, others))
        if self._is_bounded:
            return Polls(flags, switches, set(), ())
        feeds = _read(self._ancestors(evolving.values())) - flags - switches
        return Polls(flags, others - feeds, feeds, tuple(evolving.keys() - self._counters))

    def _sources(self, value: Value) -> Sequence[Value]:
        graph, (name, slot) = value
        if value in self._carried:
            return [self._carried[value]]
        inputs = graph[name].inputs
        if graph[name].op == "IdentityN" or name in self._exits:
            inputs = (inputs[0 if name in self._exits else slot],)
        return [(graph, source) for source in inputs]

    def _ancestors(self, values: Iterable[Value]) -> set[Value]:
        """The ancestors of some values in any iteration, with the values themselves."""
        return closure(values, self._sources)

    def _descendants(self, values: Iterable[Value], among: set[Value]) -> set[Value]:
        """The descendants of some values, with the values themselves."""
        users: dict[Value, set[Value]] = {value: set() for value in among}
        for value in among:
            for source in self._sources(value):
                users[source].add(value)
        return closure(values, users.__getitem__)


def _ends_a_loop(node: Node, graph: Graph) -> bool:
    """Whether a node is a Switch that leads out of the frame, and not into a branch."""
    leaving = (graph[result.node].inputs[0].node for result in graph.results)
    return node.op in SWITCHES and node.name in leaving


def _is_a_truth(value: Value) -> bool:
    return value[0].dtype(value[1]) == BOOL


def _read(values: Iterable[Value]) -> set[Value]:
    return {(graph, output) for graph, output in values if _reads(graph[output.node])}


def _reads(node: Node) -> bool:
    return any(each.has(Trait.READ_ONLY) for each in (node, *nodes_called_by(node)))
