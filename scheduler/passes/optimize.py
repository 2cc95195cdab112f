"""The rewrites that come before placement, so that placement can't change a result."""

from collections.abc import Mapping

from attrs import evolve

from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.graph.structure import LAST_NONZERO, is_constant
from scheduler.passes.composites import call_numpy
from scheduler.passes.hoist import hoist_from_loops
from scheduler.passes.inline import inline
from scheduler.passes.pivots import bypass_pivots
from scheduler.passes.rewrite import Replacement, rewrite
from scheduler.passes.simplify import simplify
from scheduler.passes.unused import drop_unused_variables


def optimize(graph: Graph, *, for_native: bool = False, has_gpu: bool = False) -> Graph:
    graph = simplify(inline(graph))
    if for_native and any(node.op == "Where" for node in graph.nodes):
        graph = rewrite(graph, find_last_nonzero)
    graph = bypass_pivots(graph) if for_native else graph
    rewritten = hoist_from_loops(graph, for_native=for_native)
    graph = graph if rewritten is graph else drop_unused_variables(simplify(rewritten))
    return call_numpy(graph, has_gpu=has_gpu)


def find_last_nonzero(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
    """The rule for `max(where(x))`, by which a decoder finds how much of its cache is filled.

    The shape of what Where gives depends on data, which would keep the loop from native code.
    """
    if node.op != "Max" or node.attrs["keep_dims"]:
        return None
    where, axes = (nodes[value.node] for value in node.inputs)
    if where.op != "Where" or not is_constant(axes) or axes.attrs["value"].tolist() != [0, 1]:
        return None
    after = (*node.control_inputs, *where.control_inputs)
    attrs = {"T": where.attrs["T"]}
    last = evolve(node, schema=LAST_NONZERO, inputs=where.inputs, control_inputs=after, attrs=attrs)
    return Replacement(new_nodes=[last])
