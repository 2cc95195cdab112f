"""Let the kernels in TensorFlow 1's branches and loops read constants and weights directly.

Such a value comes through a Switch or an Enter, or waits for the branch's *pivot*, so that it is
dead whenever the branch is. Native code could then neither pack it nor take a shape from it. Here
its reader waits for the pivot in its place, which leaves every other node as dead as it was.
"""

from collections.abc import Mapping, Set

from attrs import evolve

from scheduler.graph.editing import rewired
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import is_constant, make_identity
from scheduler.ops.deadness import FRAME
from scheduler.passes.deadness import possibly_dead, steers_deadness
from scheduler.passes.rewrite import Replacement, rewrite
from scheduler.passes.weights import is_read


def bypass_pivots(graph: Graph) -> Graph:
    if not (dead := possibly_dead(graph)):
        return graph
    namer = Namer(graph.by_name)

    def bypass(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        if node.schema is FRAME:
            return Replacement(new_nodes=[_with_constants(node, nodes, dead)])
        if node.name not in dead or not node.schema.is_pure or steers_deadness(node, nodes):
            return None
        made, direct, pivots = list[Node](), dict[Output, Output](), [*node.control_inputs]
        for value in dict.fromkeys(node.inputs):
            source = nodes[value.node]
            if source.op == "Const" and source.name in dead:
                made.append(evolve(source, name=namer.fresh(source.name), control_inputs=()))
                direct[value] = Output(made[-1].name)
                pivots += source.control_inputs
            elif source.op == "Switch" and _is_steady(nodes[source.inputs[0].node]):
                pivot = make_identity(namer.fresh(f"{source.name}/pivot"), value, source.dtypes[0])
                made.append(evolve(pivot, device=source.device))
                direct[value] = source.inputs[0]
                pivots.append(pivot.name)
        if not made:
            return None
        return Replacement(new_nodes=[*made, rewired(node, direct, dict.fromkeys(pivots))])

    return rewrite(graph, bypass)


def _is_steady(node: Node) -> bool:
    return is_constant(node) or is_read(node)


def _with_constants(frame: Node, nodes: Mapping[str, Node], dead: Set[str]) -> Node:
    """Copy the constants that enter a loop into it, and say which other values are always live."""
    graph = frame.attrs["iteration"].graph
    namer, entering = Namer(graph.by_name), graph.parameters[frame.attrs["carried"] :]
    live, constants = set[str](), dict[Output, Node]()
    for name, value, stays in zip(entering, frame.inputs, frame.attrs["is_constant"], strict=True):
        if stays and value.node not in dead:
            live.add(name)
            if is_constant(source := nodes[nodes[value.node].inputs[0].node]):
                constants[Output(name)] = evolve(source, name=namer.fresh(source.name))
    direct = {value: Output(constant.name) for value, constant in constants.items()}
    body = [
        evolve(node, attrs={**node.attrs, "may_be_dead": False})
        if node.name in live
        else rewired(node, direct, node.control_inputs)
        for node in graph.nodes
    ]
    iteration = Body.of(evolve(graph, nodes=(*constants.values(), *body)))
    return evolve(frame, attrs={**frame.attrs, "iteration": iteration})
