"""Turn reference variables and tables into resources, whose handles can cross a call or a Send."""

from collections.abc import Collection, Iterator, Sequence

from attrs import evolve

from devices.dtypes import RESOURCE, DType
from devices.kernels import find_op
from devices.shapes import UNKNOWN_SHAPE
from scheduler.export.edits import refusal, when_done
from scheduler.graph.editing import in_place_of, rewired
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import READ_REF, RETURN, make_arg, make_node
from scheduler.ops.deadness import FRAME
from scheduler.passes.colocate import is_handle, is_reference, wants_reference
from scheduler.passes.deadness import possibly_dead

# Any other op's counterpart has "Resource" before its name, lacks the "Ref", or ends in "V2".
_COUNTERPARTS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
}


def use_resources(graph: Graph, references: Collection[str] = ()) -> Graph:
    """Convert a graph. `references` names the parameters of a loop that are references."""
    if not references and not any(is_reference(node, 0) for node in graph.nodes):
        return graph
    return _Converter(graph).convert(references)


class _Converter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._namer = Namer(graph.by_name)
        self._dead = possibly_dead(graph)
        self._nodes: dict[str, Node] = {}

    def convert(self, references: Collection[str]) -> Graph:
        for node in self._graph.nodes:
            if node.name in references:
                self._nodes[node.name] = make_arg(node.name, RESOURCE, may_be_dead=True)
            else:
                self._nodes.update((new.name, new) for new in self._replacements(node))
        return evolve(self._graph, nodes=tuple(self._nodes.values()))

    def _replacements(self, node: Node) -> Iterator[Node]:
        dtypes = [self._nodes[name].dtypes[slot] for name, slot in node.inputs]
        handles = [o for o, d in zip(node.inputs, dtypes, strict=True) if d != self._graph.dtype(o)]
        if node.op in ("Variable", "VariableV2"):
            # An Assign may change a reference's shape, whatever its node declares.
            yield in_place_of(node, "VarHandleOp", [], [], **{**node.attrs, "shape": UNKNOWN_SHAPE})
        elif node.op == "TemporaryVariable":
            raise refusal(node, "A temporary variable can't be exported. Use AddN for the sum.")
        elif is_handle(node) and is_reference(node, 0):
            yield from self._counterpart(node, dtypes)
        elif not handles or (node.schema is RETURN and node.attrs["if_dead"] is None):
            yield node
        elif node.schema is READ_REF:
            yield in_place_of(node, "ReadVariableOp", handles, dtypes, dtype=node.dtypes[0])
        elif node.schema is FRAME:
            yield _loop(node, dtypes)
        elif node.op == "Identity":  # It is a loop's Exit or an inlined call's argument.
            yield in_place_of(node, "Identity", handles, dtypes)
        elif wants_reference(node, 0):
            yield from self._counterpart(node, dtypes)
        else:
            yield from self._reading(node, handles)

    def _counterpart(self, node: Node, dtypes: Sequence[DType]) -> Iterator[Node]:
        name = node.op.removeprefix("Ref") if node.op.startswith("Ref") else f"Resource{node.op}"
        name = f"{node.op}V2" if "Table" in node.op else _COUNTERPARTS.get(node.op, name)
        if (op := find_op(name)) is None or len(op.inputs) != len(node.schema.inputs):
            raise refusal(node, "This op can't be exported: it has no form for resources.")
        attrs = {name: node.attrs[name] for name in op.attrs if name in node.attrs}
        new = in_place_of(node, op.name, node.inputs, dtypes, **attrs)
        if node.dtypes and not new.dtypes:  # An update of a reference passes the reference on.
            yield (update := evolve(new, name=self._namer.fresh(f"{node.name}/update")))
            new = in_place_of(node, "Identity", node.inputs[:1], [RESOURCE])
            new = evolve(new, control_inputs=(update.name,))
        yield new

    def _reading(self, end: Node, handles: Sequence[Output]) -> Iterator[Node]:
        """Read the references that are returned, once the whole function has run."""
        yield (done := when_done(end.predecessors, self._dead, self._namer))
        values = {}
        for handle in dict.fromkeys(handles):
            name, dtype = self._namer.fresh(f"{handle.node}/value"), self._graph.dtype(handle)
            read = make_node(name, "ReadVariableOp", [handle], [RESOURCE], dtype=dtype)
            yield evolve(read, control_inputs=(done.name,))
            values[handle] = Output(name)
        yield rewired(end, values)


def _loop(frame: Node, dtypes: Sequence[DType]) -> Node:
    iteration, carried = frame.attrs["iteration"].graph, frame.attrs["carried"]
    are_handles = [
        *(is_reference(iteration[name], slot) for name, slot in iteration.results[:carried]),
        *(new != old for new, old in zip(dtypes, frame.attrs["T"], strict=True)),
    ]
    references = {name for name, yes in zip(iteration.parameters, are_handles, strict=True) if yes}
    body = Body.of(use_resources(iteration, references))
    exits = body.output_dtypes[carried:]
    attrs = {**frame.attrs, "iteration": body, "T": tuple(dtypes), "Tout": exits}
    return evolve(frame, attrs=attrs, dtypes=exits)
