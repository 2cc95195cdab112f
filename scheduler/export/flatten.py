"""The first step of any export: inline the calls, and leave the user's own nodes as they are."""

from collections.abc import Mapping, Set

from attrs import evolve

from devices.kernels import Trait
from scheduler.export.edits import refusal, when_done
from scheduler.export.references import use_resources
from scheduler.graph.graph import Graph, all_nodes, everywhere
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node
from scheduler.graph.structure import make_identity
from scheduler.ops.deadness import EXITS, FRAME
from scheduler.ops.streams import is_stream_op
from scheduler.ops.user import ASYNC_OP, HANDLE_OP, SYNC_OP
from scheduler.passes.inline import inline
from scheduler.passes.rewrite import Replacement, rewrite
from scheduler.passes.simplify import forward


def flatten(graph: Graph) -> Graph:
    """Inline a graph's calls for export. Nothing is folded or merged, and targets keep names."""
    graph = everywhere(graph, _flatten_one)
    for node in all_nodes(graph):
        if node.schema in (SYNC_OP, ASYNC_OP, HANDLE_OP):
            raise refusal(
                node,
                f"The op {node.attrs['code'].name!r} is Python code, which a file can't hold. "
                "Write it in NumPy as a @scheduler.function, or call it outside the exported "
                "function and pass its result in as an argument.",
            )
        if is_stream_op(node):
            raise refusal(
                node,
                "A SavedModel has no stream to its caller. Save the function that makes one value, "
                "and write the loop around the loaded one.",
            )
        if node.has(Trait.READS_FILE):
            raise refusal(
                node,
                "This op reads a file in the model's folder, which an export leaves behind. "
                "Feed what it gives as an input instead.",
            )
    return graph


def _flatten_one(graph: Graph) -> Graph:
    graph = _targets_by_exits(graph)
    inlined = inline(graph)
    own = {node.name for node in graph.nodes if inlined.by_name.get(node.name, node).op == node.op}
    gates = {n.name for n in inlined.nodes if n.op == "NoOp" and n.name not in own}
    kept = {*graph.targets, *(name for name in own if graph[name].predecessors)}

    def bypass(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        return None if node.name in kept else forward(node, nodes)

    tidy = rewrite(use_resources(_without_implied(inlined, gates)), bypass)
    end = evolve(tidy.nodes[-1], control_inputs=graph.targets)
    return evolve(tidy, nodes=(*tidy.nodes[:-1], end))


def _targets_by_exits(graph: Graph) -> Graph:
    """Have a loop's Exits wait for the targets inside it, which a file can't name."""
    *nodes, end = graph.nodes
    namer, targets = Namer(graph.by_name), []
    for node in map(graph.__getitem__, graph.targets):
        if node.schema is FRAME and not node.dtypes:
            raise refusal(node, "A loop can't be exported unless one of its Exits is needed.")
        if node.schema is FRAME:
            node = make_identity(namer.fresh(f"{node.name}/end"), node.outputs[0], node.dtypes[0])
            nodes.append(node)
        targets.append(node.name)
    exits = [node for node in nodes if node.op in EXITS]  # Only an iteration's graph has any.
    if exits and (inside := sorted({*targets} - {node.name for node in exits})):
        done = when_done(inside, {*inside}, namer)
        nodes = [*(node for node in nodes if node.op not in EXITS), done]
        nodes += (evolve(e, control_inputs=(*e.control_inputs, done.name)) for e in exits)
    return evolve(graph, nodes=(*nodes, evolve(end, control_inputs=tuple(targets))))


def _without_implied(graph: Graph, gates: Set[str]) -> Graph:
    """Drop each edge from an inlined call's gate to a node that follows the gate's inputs anyway.

    Between devices, such an edge would cost a Send and a Recv.
    """
    watched = dict.fromkeys(name for gate in gates for name in graph[gate].predecessors)
    # Sets of watched nodes, as bits. Arguments, constants and handles are there from the start.
    bits = {name: 1 << n for n, name in enumerate(watched) if not _is_given(graph[name])}
    follows: dict[str, int] = {}
    waits_for: dict[str, int] = {}
    nodes = []
    for node in graph.nodes if gates else ():
        known = 0
        for output in node.inputs:
            known |= follows[output.node]
        after = [c for c in node.control_inputs if c not in gates or waits_for[c] & ~known]
        for name in after:
            known |= follows[name]
        if node.name in gates:
            waits_for[node.name] = 0
            for name in after:
                waits_for[node.name] |= waits_for.get(name, bits.get(name, 0))
        # TensorFlow may return one result of a call or a loop before it has all the inputs.
        follows[node.name] = bits.get(node.name, 0) | (0 if node.schema.waits else known)
        nodes.append(evolve(node, control_inputs=tuple(after)))
    return evolve(graph, nodes=tuple(nodes)) if gates else graph


def _is_given(node: Node) -> bool:
    return not node.predecessors and node.schema.name in ("Arg", "Const", "VarHandleOp")
