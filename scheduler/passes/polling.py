"""Find the loops that wait for another call to write a variable.

A call sees its variables as they were when it began. A loop that polls one would then never end, so
it catches up with other calls' steps before each iteration.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from devices.dtypes import BOOL
from scheduler.graph.graph import Graph, callees, reachable
from scheduler.graph.nodes import Node, Output
from scheduler.ops.calls import WHILES
from scheduler.ops.deadness import FRAME, SWITCHES
from scheduler.ops.structure import READERS
from scheduler.passes import loops
from scheduler.passes.inline import inline


class Polls(NamedTuple):
    """The nodes of one of a loop's functions that read what the loop polls."""

    graph: Graph
    tested: Sequence[Node]  # They decide whether it goes on, whatever it has computed so far.
    others: Sequence[Node]  # They bear on that, and no counter bounds the loop.


def polls_of(node: Node) -> list[Polls]:
    """Empty, unless the node is a loop that polls."""
    if node.schema is not FRAME and node.schema.name not in WHILES:
        return []
    bodies = tuple(callees(node))
    if (key := (Polls, *bodies[1:])) not in bodies[0].derived:
        found = _in_loop(node) if _reads(node) else []
        bodies[0].derived[key] = [polls for polls in found if polls.tested or polls.others]
    known: list[Polls] = bodies[0].derived[key]
    return known


def _in_loop(node: Node) -> list[Polls]:
    if node.schema is FRAME:
        graph = node.attrs["iteration"].graph
        tests = (n.inputs[1] for n in graph.nodes if n.op in SWITCHES and _ends_a_loop(n, graph))
        cone = _cone(graph, tests, _back_edges(graph, range(node.attrs["carried"])))
        return [Polls(graph, [read for read in cone if _reads(read)], ())]
    cond, body = (inline(node.attrs[name].graph) for name in ("cond", "body"))
    settled = {*loops.invariants(body).values(), *loops.counters(body).values()}
    back_edges = _back_edges(body, range(len(body.parameters)))
    in_cond = _cone(cond, cond.results, {})
    given = dict(zip(cond.parameters, body.results, strict=True))
    in_body = _cone(body, (given[n.name] for n in in_cond if n.name in given), back_edges)
    # What the loop computes from its own earlier results, as a decoder does its next token.
    evolving = _below(body, (name for n, name in enumerate(body.parameters) if n not in settled))
    computed = _below(cond, (name for name, result in given.items() if result in evolving))
    is_bounded = loops.is_bounded(cond, body)
    tested_in_cond = _cone(cond, _truths(in_cond) - computed, {})
    flags = _truths(in_body) - evolving | {given[n.name] for n in tested_in_cond if n.name in given}
    return [
        Polls(graph, [*filter(_reads, tested)], [] if is_bounded else [*filter(_reads, cone)])
        for graph, tested, cone in (
            (cond, tested_in_cond, in_cond),
            (body, _cone(body, flags, {}), in_body),
        )
    ]


def _ends_a_loop(switch: Node, graph: Graph) -> bool:
    """Whether it leads out of the frame, as opposed to into a branch."""
    return any(graph[result.node].inputs[0].node == switch.name for result in graph.results)


def _back_edges(graph: Graph, positions: Iterable[int]) -> dict[str, Output]:
    return {graph.parameters[position]: graph.results[position] for position in positions}


def _cone(graph: Graph, values: Iterable[Output], back_edges: Mapping[str, Output]) -> list[Node]:
    """The nodes that these values are computed from."""
    seen: set[Output] = set()
    frontier = list(values)
    while frontier:
        if (value := frontier.pop()) not in seen:
            seen.add(value)
            node = graph[value.node]
            frontier += _sources(node, value)
            frontier += [back_edges[node.name]] if node.name in back_edges else []
    return [graph[name] for name in {value.node for value in seen}]


def _below(graph: Graph, parameters: Iterable[str]) -> set[Output]:
    """These parameters, and the values that are computed from them."""
    found = set(map(Output, parameters))
    for node in graph.nodes:
        found.update(value for value in node.outputs if not found.isdisjoint(_sources(node, value)))
    return found


def _sources(node: Node, value: Output) -> Sequence[Output]:
    return [node.inputs[value.slot]] if node.op == "IdentityN" else node.inputs


def _truths(nodes: Iterable[Node]) -> set[Output]:
    return {Output(node.name) for node in nodes if node.dtypes == (BOOL,)}


def _reads(node: Node) -> bool:
    inner = (n for graph in reachable(*(body.graph for body in callees(node))) for n in graph.nodes)
    return any(n.schema.name in READERS for n in (node, *inner))
