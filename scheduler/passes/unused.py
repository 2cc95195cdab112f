"""Drop the loop variables that hoisting has left with no reader."""

from collections.abc import Mapping, Sequence

from attrs import evolve

from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.traversal import prune, readers_of
from scheduler.ops.calls import WHILES
from scheduler.passes import loops
from scheduler.passes.deadness import possibly_dead
from scheduler.passes.rewrite import Replacement, rewrite


def drop_unused_variables(graph: Graph) -> Graph:
    read = {output for node in graph.nodes for output in node.inputs}
    namer, dead = Namer(graph.by_name), possibly_dead(graph)

    def narrow(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        if node.schema.name not in WHILES or node.name in dead:
            return None
        cond, body = node.attrs["cond"].graph, node.attrs["body"].graph
        unused = {i for i in _unread(cond, body) if Output(node.name, i) not in read}
        kept = [index for index in range(len(node.inputs)) if index not in unused]
        if not unused or not kept:
            return None
        # The loop still comes after what made those inputs, unless that could have no effect.
        makers = (nodes[node.inputs[index].node] for index in sorted(unused))
        after = [maker.name for maker in makers if not _is_negligible(maker)]
        functions = _narrowed(cond, kept, range(1)), _narrowed(body, kept, kept)
        inputs = [node.inputs[index] for index in kept]
        narrowed = loops.rebuilt(node, *functions, inputs, [*node.control_inputs, *after])
        narrowed = evolve(narrowed, name=namer.fresh(node.name))
        outputs = dict(zip(kept, narrowed.outputs, strict=True))
        replaced = [outputs.get(index, unread) for index, unread in enumerate(node.inputs)]
        return Replacement(replaced, (narrowed.name,), (narrowed,))

    return rewrite(graph, narrow)


def _is_negligible(node: Node) -> bool:
    return node.op in ("Const", "TensorListFromTensor", "VarHandleOp") and not node.control_inputs


def _unread(cond: Graph, body: Graph) -> list[int]:
    """The invariants that nothing reads but their own way round."""
    readers, tested = readers_of(body.nodes), readers_of(cond.nodes)
    return [
        index
        for parameter, index in loops.invariants(body).items()
        if cond.parameters[index] not in tested
        and body.results[index] == parameter
        and len(readers[parameter.node]) == 1
    ]


def _narrowed(graph: Graph, parameters: Sequence[int], results: Sequence[int]) -> Graph:
    *nodes, end = graph.nodes
    attrs = {**end.attrs, "names": tuple(end.attrs["names"][index] for index in results)}
    end = evolve(end, inputs=tuple(end.inputs[index] for index in results), attrs=attrs)
    return prune(Graph(graph.name, (*nodes, end), tuple(graph.parameters[i] for i in parameters)))
