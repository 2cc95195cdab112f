"""Instantiate a model's FunctionDefs: bind their attrs, and turn their bodies into graphs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from attrs import evolve

from devices.dtypes import DType
from devices.errors import Code, Error, invalid
from devices.kernels import Arg, find_op
from devices.kernels.schema import check_inputs, flat_dtypes
from devices.names import ANYWHERE
from scheduler.graph.attributes import Attrs, FunctionRef, fingerprint, substitute
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.definitions import FunctionDef, ModelDef, Reference
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Origin, Output
from scheduler.graph.structure import make_arg, make_node, make_return
from scheduler.ops.user import supplied_ops
from scheduler.passes.check import check_node, is_known
from scheduler.passes.colocate import colocate
from scheduler.passes.prepare import prepare

# A function that calls itself with ever longer attrs would be instantiated without end.
MAX_NESTED_FUNCTION_ATTRS = 64
MAX_EXTRA_BODIES = 10_000


class Library:
    """A model's function definitions, and the bodies that have been instantiated from them."""

    def __init__(self, model: ModelDef) -> None:
        self.model = model
        # Weakly, as each refers to the library, and a cycle would keep both past an unload.
        self._bodies = WeakValueDictionary[Hashable, Body]()

    def __contains__(self, name: str) -> bool:
        return name in self.model.functions

    def origin(self, function: str, node: str) -> Origin:
        return Origin(self.model, function, node)

    def body(
        self, ref: FunctionRef, *, spans_devices: bool, given: Sequence[DType] | None = None
    ) -> Body:
        """The function with `ref`'s attrs, and with those that arguments of `given` dtypes imply.

        Called as a PartitionedCall is, it spans devices and runs only what its results and control
        outputs need. Called by name, it stays on one device and runs all its stateful nodes.
        """
        definition = self.model.functions[ref.name]
        attrs = {**definition.attr_defaults, **ref.attrs}
        if given is not None:
            check_inputs(definition.inputs, attrs, given)
        self._refuse_endless_instantiation(ref)
        key = (ref.name, fingerprint(attrs), spans_devices)
        if (body := self._bodies.get(key)) is None:
            try:
                inputs, outputs = (
                    flat_dtypes(args, attrs) for args in (definition.inputs, definition.outputs)
                )
            except Error as error:
                raise Error(error.code, f"Cannot call {ref.name!r}. {error.message}") from None
            build = partial(self._build, definition, attrs, spans_devices)
            custom = self._table_entry(ref.name, attrs)
            body = Body(ref.name, inputs, outputs, build, definition.noinline, custom)
        return self._bodies.setdefault(key, body)

    def gradient(self, ref: FunctionRef, given: Sequence[DType]) -> Body:
        """What a SymbolicGradient of a function, or of an op with inputs `given`, calls."""
        from scheduler.passes import gradients  # It is slow to load, and few graphs need it.

        body = self.body(ref, spans_devices=True) if ref.name in self else self._op(ref, given)
        if body.custom_gradient:
            return body.custom_gradient()
        if ref.name not in self:
            gradients.require_rule(body.graph.nodes[-2])
        return gradients.gradient(body, tuple(range(len(body.input_dtypes))))

    def _op(self, ref: FunctionRef, given: Sequence[DType]) -> Body:
        if not is_known(ref.name):
            raise Error(Code.NOT_FOUND, f"There is no function or op {ref.name!r}.")
        self._refuse_endless_instantiation(ref)
        key = (fingerprint(ref), tuple(given))
        if (body := self._bodies.get(key)) is None:
            node = Node(ref.name, ref.name, attrs=ref.attrs)
            checked = check_node(node, given, self, self.origin(ref.name, ref.name))
            body = self._bodies[key] = self._as_function(checked, ref.attrs, given)
        return body

    def _as_function(self, node: Node, attrs: Attrs, given: Sequence[DType]) -> Body:
        """A function that runs one checked node, and has its op's entry in the gradient table."""
        builder = GraphBuilder(node.op)
        inputs = tuple(builder.parameter("input", dtype) for dtype in given)
        node = builder.add(evolve(node, inputs=inputs, control_inputs=(), colocate_with=()))
        body = Body.of(builder.finish(node.outputs, [node.name]))
        return evolve(body, custom_gradient=self._table_entry(node.op, attrs))

    def _table_entry(self, name: str, attrs: Attrs) -> Callable[[], Body] | None:
        """A function that instantiates the gradient table's entry for a name, if it has one."""
        if (entry := self.model.gradients.get(name)) is None:
            return None

        def instantiate() -> Body:
            if entry not in self:
                message = f"The library has no function {entry!r}, the gradient of {name!r}."
                raise Error(Code.NOT_FOUND, message)
            return self.body(FunctionRef(entry, attrs), spans_devices=True)

        return instantiate

    def _with_table_entry(self, node: Node, graph: Graph) -> Node:
        """Make a node a call if the gradient table names its op, as only bodies carry entries."""
        if node.op not in self.model.gradients or node.op in self or not node.inputs:
            return node
        given = [*map(graph.dtype, node.inputs)]
        attrs = {"f": self._as_function(node, node.attrs, given), "Tout": node.dtypes}
        call = make_node(node.name, "StatefulPartitionedCall", node.inputs, given, **attrs)
        return evolve(node, op=call.op, attrs=call.attrs, schema=call.schema)

    def is_stateful(self, op: str) -> bool:
        if op in self:
            return self.model.functions[op].is_stateful
        schema = find_op(op)
        return op in supplied_ops or (schema is not None and schema.stateful)

    def _refuse_endless_instantiation(self, ref: FunctionRef) -> None:
        nested: list[Any] = [ref]
        count = 0
        while nested and count <= MAX_NESTED_FUNCTION_ATTRS:
            if isinstance(value := nested.pop(), FunctionRef):
                count += 1
                nested += value.attrs.values()
            elif isinstance(value, tuple):
                nested += value
        allowed = 2 * len(self.model.functions) + MAX_EXTRA_BODIES
        if count > MAX_NESTED_FUNCTION_ATTRS or len(self._bodies) > allowed:
            raise Error(
                Code.RESOURCE_EXHAUSTED,
                f"Function {ref.name!r} is instantiated with ever new attrs: endless recursion.",
            )

    def _build(self, definition: FunctionDef, attrs: Attrs, spans_devices: bool) -> Graph:
        try:
            graph = self._unchecked(definition, attrs, spans_devices)
        except Error as error:
            raise error.at(function=definition.name) from None
        graph = prepare(graph, self)
        if tuple(map(graph.dtype, graph.results)) != flat_dtypes(definition.outputs, attrs):
            raise invalid(f"Function {graph.name!r} returns other types than it declares.")
        if not self.model.gradients:
            return graph
        return evolve(graph, nodes=tuple(self._with_table_entry(n, graph) for n in graph.nodes))

    def _unchecked(self, definition: FunctionDef, attrs: Attrs, spans_devices: bool) -> Graph:
        nodes = {}
        for statement in definition.body:
            node = statement.node
            bound = {name: substitute(value, attrs) for name, value in node.attrs.items()}
            device = node.device if spans_devices else ANYWHERE
            nodes[node.name] = evolve(node, attrs=bound, device=device)
        namer = Namer(nodes)
        arguments = {
            arg.name: [make_arg(namer.fresh(arg.name), dtype) for dtype in arg.dtypes(attrs)]
            for arg in definition.inputs
        }

        def resolve(references: Iterable[Reference]) -> tuple[Output, ...]:
            return tuple(o for r in references for o in self._resolve(r, arguments, nodes))

        parameters = [node for listed in arguments.values() for node in listed]
        body = [evolve(nodes[s.node.name], inputs=resolve(s.inputs)) for s in definition.body]
        targets = [*definition.control_returns]
        if not spans_devices:
            targets += [node.name for node in body if self.is_stateful(node.op)]
        end = make_return(
            namer.fresh("return"), resolve(definition.returns), targets, Code.INTERNAL
        )
        names = tuple(node.name for node in parameters)
        return Graph(definition.name, (*parameters, *colocate(body), end), names)

    def _resolve(
        self, reference: Reference, arguments: dict[str, list[Node]], nodes: dict[str, Node]
    ) -> list[Output]:
        source, port, index = reference.source, reference.port, reference.index
        if port is None and source in arguments:
            outputs = [Output(node.name) for node in arguments[source]]
        elif port is None or source not in nodes:
            raise invalid(f"There is no {'node' if port else 'argument'} {source!r}.")
        elif nodes[source].op in supplied_ops:
            return [Output(source, supplied_ops[nodes[source].op].slot(port, index))]
        elif (ports := self._ports(nodes[source])) is None:
            return [Output(source, index or 0)]  # An unknown op, which matters only if needed.
        elif port in ports:
            if index is not None and index < len(ports[port]):  # One of thousands, perhaps.
                return [Output(source, ports[port][index])]
            outputs = [Output(source, slot) for slot in ports[port]]
        else:
            raise invalid(f"Node {source!r} has no output {port!r}, only {list(ports)}.")
        if index is not None and index >= len(outputs):
            raise invalid(f"{port or source!r} has {len(outputs)} tensors, so no number {index}.")
        return outputs if index is None else [outputs[index]]

    def _ports(self, node: Node) -> dict[str, range] | None:
        """The slots of each of a node's named outputs."""
        if (declared := self.outputs_of(node)) is None:
            return None
        args, attrs = declared
        ports, start = {}, 0
        for arg in args:
            ports[arg.name] = range(start, start := start + arg.count(attrs))
        return ports

    def outputs_of(self, node: Node) -> tuple[Sequence[Arg], Attrs] | None:
        """An unchecked node's outputs, and its attrs with the defaults. None for an unknown op."""
        if node.op in self:
            definition = self.model.functions[node.op]
            return definition.outputs, {**definition.attr_defaults, **node.attrs}
        if node.op not in supplied_ops and (op := find_op(node.op)):
            return op.outputs, {**op.defaults, **node.attrs}
        return None
