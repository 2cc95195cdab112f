"""Put one call of NumPy in the place of each composite, and tell sorts what is kept of them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve

from scheduler.graph.editing import in_place_of
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.outline import standalone
from scheduler.graph.traversal import closure
from scheduler.ops.composites import COMPOSITE, NUMPY, Composite
from scheduler.ops.sorts import Sort
from scheduler.passes.rewrite import Replacement, rewrite


def call_numpy(graph: Graph, *, has_gpu: bool = False) -> Graph:
    """Replace the composites, but for those whose ops a GPU could run."""
    if not any(COMPOSITE in node.attrs for node in graph.nodes):
        return graph
    taken_by: dict[str, str] = {}  # For each node inside a composite, the call that replaces it.

    def outermost(name: str) -> str:
        while name in taken_by:
            name = taken_by[name]
        return name

    def replace(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        if not taken_by.keys().isdisjoint(node.control_inputs):
            node = _after(node, map(outermost, node.control_inputs))
        composite: Composite | None = node.attrs.get(COMPOSITE)
        if composite is None or (has_gpu and _suits_a_gpu(composite.definition)):
            return Replacement(new_nodes=[node])
        count = len(composite.definition.results)
        inside = _inside(node, count, nodes)
        # The call waits for whatever the ops waited for, and effects that followed them follow it.
        waited = (name for own in (node, *inside.values()) for name in own.control_inputs)
        call = _call(node, composite, node.inputs[count:], nodes)
        taken_by.update(dict.fromkeys(inside, node.name))
        return Replacement(new_nodes=[_after(call, (n for n in waited if n not in inside))])

    return _narrow_sorts(rewrite(graph, replace))


def _after(node: Node, names: Iterable[str]) -> Node:
    return evolve(node, control_inputs=tuple(dict.fromkeys(names)))


def _call(
    like: Node, composite: Composite, inputs: Sequence[Output], nodes: Mapping[str, Node]
) -> Node:
    given = [nodes[name].dtypes[slot] for name, slot in inputs]
    made = like.dtypes[: len(composite.definition.results)]
    return in_place_of(like, NUMPY, inputs, given, composite=composite, Tout=made)


def _suits_a_gpu(definition: Graph) -> bool:
    work = (node for node in definition.nodes[:-1] if node.inputs and COMPOSITE not in node.attrs)
    return all(node.schema.gpu_dtypes for node in work)


def _inside(marker: Node, count: int, nodes: Mapping[str, Node]) -> dict[str, Node]:
    """The nodes from a composite's inputs to its results, with the checks that they wait for."""
    inputs = {value.node for value in marker.inputs[count:]}

    def needed(node: Node) -> list[str]:
        checks = (name for name in node.control_inputs if nodes[name].op == "Assert")
        names = (*(value.node for value in node.inputs), *(checks if node.op == "Identity" else ()))
        return [name for name in names if name not in inputs and nodes[name].inputs]

    names = closure(needed(marker), lambda name: needed(nodes[name]))
    return {name: nodes[name] for name in sorted(names)}


def _narrow_sorts(graph: Graph) -> Graph:
    """Have a sort take over the slices that alone read it, and any negation before it."""
    readers = Counter(name for node in graph.nodes for name in node.predecessors)

    def narrow(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        if node.op != "StridedSlice" or node.attrs["new_axis_mask"] or node.attrs["ellipsis_mask"]:
            return None
        call = nodes[node.inputs[0].node]
        # The parts of a partition fit together only if they come from one call.
        if call.schema is not NUMPY or readers[call.name] > 1 or call.device != node.device:
            return None
        composite: Composite = call.attrs["composite"]
        if not isinstance(sort := composite.function, Sort):
            return None
        if sort.slices and dict(sort.slices[-1])["shrink_axis_mask"]:  # The axis may be gone.
            return None
        group, (x, *bounds) = [call, node], call.inputs
        source = nodes[x.node]
        is_negated = source.op == "Neg" and source.dtypes[0].kind == "f"
        if is_negated and not sort.slices and source.device == call.device:
            group, x, sort = [source, *group], source.inputs[0], evolve(sort, is_negated=True)
        masks = tuple((name, node.attrs[name]) for name in node.schema.attrs)
        inputs = [x, *bounds, *node.inputs[1:]]
        narrowed = Composite(
            composite.name,
            evolve(sort, slices=(*sort.slices, masks)),
            (),
            standalone(composite.name, group, inputs, node.outputs, nodes),
            least_shapes=(),
        )
        waited = (name for own in group for name in own.control_inputs)
        return Replacement(new_nodes=[_after(_call(node, narrowed, inputs, nodes), waited)])

    return rewrite(graph, narrow)
