"""Find the variables that a function names, and make their handles its parameters.

A file names a variable by its container, its name and its device alone. So each variable gets one
handle node, at the top of the file, and callees are passed it. A table counts as a variable here.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

from attrs import evolve, frozen
from numpy.typing import NDArray

from devices.dtypes import RESOURCE
from devices.errors import Code, Error
from devices.kernels import Trait, find_op
from devices.kernels.variables import ANONYMOUS
from devices.names import DeviceSpec
from devices.shapes import Shape
from scheduler.export.edits import refusal
from scheduler.graph.editing import in_place_of
from scheduler.graph.graph import Body, Graph, callees, nodes_called_by, with_callees
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, make_arg, make_node
from scheduler.ops.calls import WHILES
from scheduler.ops.deadness import FRAME
from scheduler.passes.colocate import REQUESTED, is_handle, resource_name

Key: TypeAlias = Hashable  # What a handle node names. Several keys may be one variable.

_HANDLES = ("VarHandleOp", "HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2")
_STATEFUL_FORMS = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessCase": "Case",
    "StatelessIf": "If",
    "StatelessWhile": "While",
}


@frozen(eq=False)
class Captured:
    """A variable or a table, with what it held: a value, keys and values, or nothing at all."""

    handle: Node
    contents: tuple[NDArray[Any], ...] = ()

    @property
    def is_table(self) -> bool:
        return self.handle.op != "VarHandleOp"

    def named(self, shared_name: str) -> Node:
        """The handle node that stands for it in a file."""
        attrs = {**self.handle.attrs, "shared_name": shared_name}
        if not self.is_table:
            attrs["allowed_devices"] = ()
            for value in self.contents:
                attrs["dtype"] = value.dtype
                attrs["shape"] = attrs["shape"] if attrs["shape"].admits(value.shape) else Shape()
        return evolve(self.handle, attrs=attrs)


def find_handles(graphs: Iterable[Graph], request: DeviceSpec) -> dict[Key, Node]:
    """A node for each key in these graphs and their callees, as it would stand at the top.

    `request` is what their caller asks for, which the handles inherit.
    """
    found: dict[Key, Node] = {}
    pending = [(graph, request) for graph in graphs]
    seen = set(pending)
    for graph, inherited in pending:  # The list grows as it is walked.
        for node in graph.nodes:
            if _names_state(node):
                key, asked = key_of(node, inherited), _request(node, inherited)
                attrs = {**node.attrs, REQUESTED: asked}
                if key not in found:
                    found[key] = evolve(
                        node, control_inputs=(), device=node.device or asked, attrs=attrs
                    )
            for body in callees(node):
                if (call := (body.graph, _request(node, inherited))) not in seen:
                    seen.add(call)
                    pending.append(call)
    return found


def pass_handles(
    graph: Graph, request: DeviceSpec, variables: Mapping[Key, Captured]
) -> tuple[Graph, list[Captured]]:
    """The graph with no handle node left in it or below it, and what its new parameters are."""
    passed = tuple(dict.fromkeys(variables.values()))
    return _Hoister(variables).graph(graph, request, passed), list(passed)


def require_values(functions: Sequence[tuple[Graph, Sequence[Captured]]]) -> None:
    """Fail if a variable that `pass_handles` has passed has no value, and no function gives one."""
    assigned: set[Captured] = set()
    for graph, passed in functions:
        names = _maybe_assigned(graph)
        pairs = zip(reversed(graph.parameters), reversed(passed), strict=False)
        assigned.update(variable for name, variable in pairs if name in names)
    for variable in (variable for _, passed in functions for variable in passed):
        if not variable.contents and variable not in assigned:
            raise variable.handle.blamed_for(
                Error(
                    Code.FAILED_PRECONDITION,
                    f"The {'table' if variable.is_table else 'variable'} "
                    f"{variable.handle.attrs['shared_name']!r} has no value, and the function "
                    "gives it none, so the file could not run. Run its initializer and then "
                    "runtime.save(), or use a model that has a checkpoint.",
                )
            )


class _Hoister:
    def __init__(self, variables: Mapping[Key, Captured]) -> None:
        self._variables = variables
        self._bodies: dict[Hashable, Body] = {}

    def graph(
        self, graph: Graph, request: DeviceSpec, passed: Sequence[Captured], returned: bool = False
    ) -> Graph:
        namer = Namer(graph.by_name)
        uses = {n: self._variables[key_of(n, request)] for n in graph.nodes if _names_state(n)}
        # A handle that waits for nothing gives way to the parameter, which keeps its name.
        given_up = {uses[node]: node.name for node in reversed(uses) if not node.control_inputs}
        names = {v: given_up.get(v) or namer.fresh(v.handle.name) for v in passed}
        added = [make_arg(name, RESOURCE) for name in names.values()]
        nodes = [*(node for node in graph.nodes if node.schema is ARG), *added]
        for node in graph.nodes[:-1]:
            if node in uses and node.name != names[uses[node]]:
                nodes.append(in_place_of(node, "Identity", [Output(names[uses[node]])], [RESOURCE]))
            elif node not in uses and node.schema is not ARG:
                nodes += self._passing(node, _request(node, request), names, namer)
        end = graph.nodes[-1]
        if returned:
            end = evolve(end, inputs=(*end.inputs, *map(Output, names.values())))
        return Graph(graph.name, (*nodes, end), (*graph.parameters, *names.values()))

    def _passing(
        self, node: Node, request: DeviceSpec, names: Mapping[Captured, str], namer: Namer
    ) -> list[Node]:
        """A node that also takes the handles that its callees name."""
        keys = find_handles([body.graph for body in callees(node)], request)
        if not keys:
            return [node]
        if node.op == "RemoteCall":
            raise refusal(
                node,
                "The function that this calls names a variable of the target device, which is "
                "known only at run time. Pass the variable's handle as an argument.",
            )
        needed = {self._variables[key] for key in keys}
        passed = tuple(variable for variable in names if variable in needed)
        handles, types = [Output(names[v]) for v in passed], (RESOURCE,) * len(passed)
        attrs = dict(with_callees(node, lambda body: self._body(body, request, passed)).attrs)
        enters = []
        attrs["Tin" if "Tin" in attrs else "T"] += types
        if node.schema is FRAME:
            attrs["is_constant"] += (True,) * len(passed)
            enters = [_enter(namer.fresh(f"{handle.node}/Enter"), handle) for handle in handles]
            handles = [Output(enter.name) for enter in enters]
        elif node.op in WHILES:
            attrs["body"] = self._body(node.attrs["body"], request, passed, returned=True)
            attrs["output_shapes"] += (Shape(()),) * len(passed) if attrs["output_shapes"] else ()
            node = evolve(node, dtypes=node.dtypes + types)
        if node.op in _STATEFUL_FORMS and (op := find_op(_STATEFUL_FORMS[node.op])):
            node = evolve(node, op=op.name, schema=op)
        return [*enters, evolve(node, inputs=(*node.inputs, *handles), attrs=attrs)]

    def _body(
        self, body: Body, request: DeviceSpec, passed: tuple[Captured, ...], returned: bool = False
    ) -> Body:
        types = (RESOURCE,) * len(passed)
        new = evolve(
            body,
            input_dtypes=body.input_dtypes + types,
            output_dtypes=body.output_dtypes + types * returned,
            build=lambda: self.graph(body.graph, request, passed, returned),
        )
        return self._bodies.setdefault((body, request, passed, returned), new)


def _enter(name: str, handle: Output) -> Node:
    # Frames are given their names as they are written out.
    return make_node(name, "Enter", [handle], [RESOURCE], frame_name="", is_constant=True)


def _maybe_assigned(graph: Graph) -> set[str]:
    """The nodes whose handles reach an assignment, or a call that has one in it."""
    assigned: set[str] = set()
    for node in reversed(graph.nodes):
        handles = [output.node for output in node.inputs if graph.dtype(output) == RESOURCE]
        inside = chain([node], nodes_called_by(node))
        if handles and (node.name in assigned or any(n.has(Trait.INITIALIZES) for n in inside)):
            assigned.update(handles)
    return assigned


def _names_state(node: Node) -> bool:
    if not is_handle(node) or node.attrs["shared_name"] == ANONYMOUS:
        return False
    if node.op not in _HANDLES:
        raise refusal(
            node,
            "An export can't hold this kind of state, only variables and plain hash tables. "
            "Feed what it gives as an input, or use the original model for it.",
        )
    return True


def _request(node: Node, inherited: DeviceSpec) -> DeviceSpec:
    request: DeviceSpec = node.attrs.get(REQUESTED, node.device.filled_from(inherited))
    return request


def key_of(handle: Node, inherited: DeviceSpec) -> Key:
    return handle.origin and handle.origin.model, resource_name(handle), _request(handle, inherited)
