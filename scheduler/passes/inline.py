"""Replace calls by their callees' nodes."""

from collections.abc import Callable, Iterator
from functools import cache

from attrs import evolve

from scheduler.graph.editing import renamed
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node
from scheduler.graph.structure import make_identity, make_node
from scheduler.ops.calls import is_plain_call
from scheduler.passes.deadness import possibly_dead

MAX_DEPTH = 32  # Names grow with each level.
MAX_REPEATED_NODES = 5_000  # A first copy of a callee is free; calls of calls would multiply.


def inline(
    graph: Graph,
    *,
    budget: int = MAX_REPEATED_NODES,
    unless: Callable[[Body], bool] = lambda callee: False,
) -> Graph:
    """Inline to a fixed point, but for recursion, `_noinline`, and calls that may be dead."""
    namer = Namer(graph.by_name)
    dead = possibly_dead(graph)
    has_deadness = cache(lambda body: bool(possibly_dead(body.graph)))
    inlined: set[Body] = set()
    nodes: list[Node] = []
    pending: list[tuple[Node, tuple[Body, ...]]] = [(node, ()) for node in reversed(graph.nodes)]
    while pending:
        node, callers = pending.pop()
        if is_plain_call(node) and node.name not in dead and not node.attrs.get("_noinline"):
            body: Body = node.attrs["f"]
            cost = len(body.graph.nodes) if body in inlined else 0
            within_bounds = cost <= budget and len(callers) < MAX_DEPTH and body not in callers
            if within_bounds and not (body.noinline or unless(body) or has_deadness(body)):
                budget -= cost
                inlined.add(body)
                inner = (*callers, body)
                pending += [(new, inner) for new in reversed([*_expand(node, body.graph, namer)])]
                continue
        nodes.append(node)
    return evolve(graph, nodes=tuple(nodes)) if inlined else graph


def _expand(call: Node, callee: Graph, namer: Namer) -> Iterator[Node]:
    """The nodes that replace a call. No effect precedes its inputs or follows its outputs."""
    names = {node.name: namer.fresh(f"{call.name}/{node.name}") for node in callee.nodes}
    start = make_node(namer.fresh(f"{call.name}/start"), "NoOp", [], [])
    yield evolve(start, control_inputs=tuple(dict.fromkeys(call.predecessors)))
    for name, argument in zip(callee.parameters, call.inputs, strict=True):
        passed = make_identity(names[name], argument, callee[name].dtypes[0])
        yield evolve(passed, control_inputs=call.control_inputs)

    for node in callee.nodes[len(callee.parameters) : -1]:
        labels = tuple(f"{call.name}/{label}" for label in node.colocate_with)
        device = node.device.filled_from(call.device)
        after = () if node.schema.is_pure else (start.name,)
        yield renamed(node, names, after, device=device, colocate_with=labels)
    returned = renamed(callee.nodes[-1], names)
    end = make_node(call.name, "IdentityN", returned.inputs, call.dtypes)
    # Even a call that returns only constants comes after its inputs.
    yield evolve(end, control_inputs=(*returned.control_inputs, start.name))
