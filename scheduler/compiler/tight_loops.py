"""Write a While whose functions call nothing as one Python loop, which saves two calls a trip."""

from attrs import evolve

from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.calls import LEAVE_UNLESS, LOOP, WHILES, spans_devices
from scheduler.ops.structure import make_return
from scheduler.passes.building import GraphBuilder
from scheduler.passes.liveness import makes_dead
from scheduler.passes.strands import MAX_NODES


def tighten_loops(graph: Graph) -> Graph:
    nodes = tuple(_as_loop(node) if _is_tight(node) else node for node in graph.nodes)
    return graph if nodes == graph.nodes else evolve(graph, nodes=nodes)


def _is_tight(node: Node) -> bool:
    if node.schema.name not in WHILES or not node.inputs:
        return False
    inner = [*node.attrs["cond"].graph.nodes, *node.attrs["body"].graph.nodes]
    return len(inner) < MAX_NODES and not any(n.schema.waits or makes_dead(n) for n in inner)


def _as_loop(node: Node) -> Node:
    cond, body = node.attrs["cond"].graph, node.attrs["body"].graph
    builder = GraphBuilder(body.name)
    # With no waits it is one strand, so its nodes run in the order in which they are added.
    state = [Output(builder.add(body[name]).name) for name in body.parameters]
    (go_on,) = builder.splice(cond, state)[cond.nodes[-1].name].inputs
    builder.op(LEAVE_UNLESS, [go_on, *state], is_lowered=spans_devices(node))
    results = builder.splice(body, state)[body.nodes[-1].name].inputs
    end = make_return("return", results, (), if_dead=None)
    builder.add(evolve(end, attrs={**end.attrs, "repeats": True}))
    trip = Graph(body.name, tuple(builder.nodes.values()), tuple(value.node for value in state))
    return evolve(node, schema=LOOP, attrs={"T": node.dtypes, "f": Body.of(trip)})
