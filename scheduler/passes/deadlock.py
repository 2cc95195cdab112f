"""Find the Recvs that a graph alone shows will never be answered."""

from collections import defaultdict
from collections.abc import Iterable, Set

from rendezvous import Key
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.transfers import key_of
from scheduler.passes.deadness import possibly_dead


def doomed_recvs(
    graph: Graph, callees: Iterable[Graph], callers_keys: Set[Key] = frozenset()
) -> tuple[Node, ...]:
    """The Recvs that have no Send, or whose Sends all wait for such a Recv or for each other.

    A Send in a callee is given the benefit of the doubt, and so is a Recv that may be skipped.
    """
    recvs = [node for node in graph.nodes if node.schema.name in RECVS]
    if not recvs:
        return ()
    elsewhere = {key_of(n) for callee in callees for n in callee.nodes if n.schema.name in SENDS}
    elsewhere |= callers_keys
    # A need is a node's name or, in a tuple, a key.
    needs: dict[str, set[str | tuple[Key]]] = {
        node.name: {*node.predecessors} for node in graph.nodes
    }
    dead = possibly_dead(graph)
    for node in recvs:
        if dead.isdisjoint(node.control_inputs):
            needs[node.name] |= {(key,) for key in {key_of(node)} - elsewhere}
    readers = defaultdict(list)
    for name, needed in needs.items():
        for need in needed:
            readers[need].append(name)
    met: list[str | tuple[Key]] = [name for name, needed in needs.items() if not needed]
    for need in met:  # The list grows as it is walked.
        if isinstance(need, str) and graph[need].schema.name in SENDS:
            met.append((key_of(graph[need]),))
        for name in readers.pop(need, ()):
            needs[name].remove(need)
            if not needs[name]:
                met.append(name)
    return tuple(node for node in recvs if (key_of(node),) in needs[node.name])
