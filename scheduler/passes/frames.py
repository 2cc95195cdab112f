"""Lift TensorFlow 1's loops out of a graph, which leaves it without cycles."""

from collections import defaultdict
from collections.abc import Sequence

from attrs import evolve

from devices.errors import Error, invalid
from devices.names import ANYWHERE
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.order import is_back_edge, stable_order
from scheduler.graph.structure import RETURN, make_arg, make_identity, make_node, make_return
from scheduler.ops.deadness import ENTERS, EXITS, FRAME, NEXT_ITERATIONS

Frame = tuple[str, ...]  # The names of the loops that a node is in, outermost first.


def lift_frames(graph: Graph) -> Graph:
    """Replace each loop by a Frame node, which calls one iteration of it again and again.

    The iteration keeps its Merges and Switches, so any loop that TensorFlow runs is lifted,
    whether or not it has the form that `tf.while_loop` writes.
    """
    if not any(node.op in ENTERS | EXITS | NEXT_ITERATIONS for node in graph.nodes):
        return graph
    members, enters = _sort_into_frames(graph)
    namer = Namer(graph.by_name)
    targets = set(graph.targets)  # One that is in a loop runs in each iteration.
    for frame in sorted(enters, key=len, reverse=True):
        own = [node.name for node in members[frame] if node.name in targets]
        loop, *exits = _lift(frame[-1], members[frame], enters[frame], own, namer)
        members[frame[:-1]] += (loop, *exits)
        if own:
            targets.add(loop.name)
    *outermost, end = sorted(members[()], key=lambda node: node.schema is RETURN)
    end = evolve(end, control_inputs=tuple(n.name for n in outermost if n.name in targets))
    return stable_order(evolve(graph, nodes=(*outermost, end)))


def _sort_into_frames(graph: Graph) -> tuple[dict[Frame, list[Node]], dict[Frame, list[Node]]]:
    """The nodes that run in each frame, and the Enters that lead into each."""
    members, enters = defaultdict(list), defaultdict(list)
    leads_to: dict[str, Frame] = {}
    for node in graph.nodes:
        forward = (name for name in node.predecessors if not is_back_edge(graph[name], node))
        frames = {leads_to[name] for name in forward} or {()}
        if node.schema is RETURN:
            frames = {()}
            if name := next((o.node for o in node.inputs if leads_to[o.node]), None):
                raise invalid(f"{name!r} is inside a loop, and so can't be fetched. Fetch an Exit.")
        frame = frames.pop()
        if frames or (not frame and node.op in EXITS | NEXT_ITERATIONS):
            raise _misplaced(node)
        members[frame].append(node)
        if node.op in ENTERS:
            frame = (*frame, node.attrs["frame_name"])
            enters[frame].append(node)
        leads_to[node.name] = frame[:-1] if node.op in EXITS else frame
    for node in graph.nodes:
        for name in node.predecessors:
            if is_back_edge(graph[name], node) and leads_to[name] != leads_to[node.name]:
                raise _misplaced(node)
    return members, enters


def _lift(
    name: str, inside: Sequence[Node], enters: Sequence[Node], targets: Sequence[str], namer: Namer
) -> list[Node]:
    """The nodes that stand for a frame in its parent: the Frame, and one for each Exit."""
    nexts = [node for node in inside if node.op in NEXT_ITERATIONS]
    exits = [node for node in inside if node.op in EXITS]
    # A NextIteration is both a result of one iteration and a parameter of the next.
    renamed = {node.name: evolve(node, name=namer.fresh(f"{node.name}/out")) for node in nexts}
    parameters = [make_arg(n.name, n.dtypes[0], may_be_dead=True) for n in (*nexts, *enters)]
    results = [Output(node.name) for node in (*renamed.values(), *exits)]
    nodes = (
        *parameters,
        *(renamed.get(node.name, node) for node in inside),
        make_return(namer.fresh("return"), results, targets, if_dead=None),
    )
    iteration = stable_order(Graph(name, nodes, tuple(node.name for node in parameters)))
    requests = {node.device for node in inside}
    frame = make_node(
        namer.fresh(name),
        FRAME,
        [Output(node.name) for node in enters],
        [node.dtypes[0] for node in enters],
        iteration=Body.of(iteration),
        is_constant=tuple(node.attrs["is_constant"] for node in enters),
        carried=len(nexts),
        Tout=tuple(node.dtypes[0] for node in exits),
    )
    device = requests.pop() if len(requests) == 1 else ANYWHERE
    frame = evolve(frame, device=device, origin=enters[0].origin)
    pairs = zip(exits, frame.outputs, strict=True)
    return [frame, *(make_identity(node.name, output, node.dtypes[0]) for node, output in pairs)]


def _misplaced(node: Node) -> Error:
    return node.blamed_for(
        invalid("A value may enter a loop only through an Enter, and leave only through an Exit.")
    )
