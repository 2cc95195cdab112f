"""The inverse of checking: from a checked graph to the nodes and functions that a file holds."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from devices.kernels import Arg, find_op
from scheduler.export.edits import legal, refusal
from scheduler.export.quantized import with_quantized_types
from scheduler.graph.attributes import FunctionRef
from scheduler.graph.definitions import FunctionDef, ModelDef, Reference, Statement
from scheduler.graph.editing import renamed, rewired
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG
from scheduler.ops.calls import CALL_BY_NAME
from scheduler.ops.deadness import FRAME
from scheduler.passes.check import is_known

_NOTES = ("_lower_using_switch_merge", "_noinline")
_NOT_IN_AN_ARGUMENT = re.compile(r"[^a-z0-9]+")


def uncheck(nodes: Sequence[Node], public: Collection[str], function_prefix: str = "") -> ModelDef:
    """Checked nodes as a file's top level, and the functions that they call.

    The `public` nodes keep their names, and the others do if TensorFlow allows them.
    """
    writer = _FileWriter(function_prefix)
    nodes = with_quantized_types(writer.unlifted(nodes))
    names = _legal_names(nodes, Namer(public)) | {name: name for name in public}
    top = tuple(writer.plain(renamed(node, names)) for node in nodes)
    functions = {function.name: function for function in writer.functions()}
    return ModelDef("export", top, functions)


class _FileWriter:
    def __init__(self, function_prefix: str) -> None:
        self._prefix = function_prefix
        self._function_namer = Namer()
        self._frame_namer = Namer()  # TensorFlow may inline, and so bring frames together.
        self._names: dict[Body, str] = {}
        self._unwritten: deque[Body] = deque()

    def functions(self) -> Iterator[FunctionDef]:
        while self._unwritten:  # Calls may nest too deeply for recursion.
            yield self._function(self._unwritten.popleft())

    def plain(self, node: Node) -> Node:
        """The node without what checking added, and with its callees by name."""
        notes = {name: node.attrs[name] for name in _NOTES if name in node.attrs}
        attrs: dict[str, Any] = {}
        if node.schema is CALL_BY_NAME:
            op = self._reference(node.attrs["f"]).name
        elif node.op == "IdentityN" and not node.inputs:  # An inlined call that has no results.
            op = "NoOp"
        elif find_op(op := node.schema.name) is node.schema:
            declared = node.schema.attr_names
            attrs = {name: self._attr(v) for name, v in node.attrs.items() if name in declared}
        else:
            raise refusal(node, "This op is Trioflow's own, and has no form in a file.")
        return Node(
            node.name, op, node.inputs, node.control_inputs, node.device, {**attrs, **notes}
        )

    def unlifted(self, nodes: Sequence[Node]) -> list[Node]:
        """Turn each Frame back into the cycle that it was lifted from."""
        namer = Namer(node.name for node in nodes)
        written: dict[str, Node] = {}
        exits: dict[Output, Output] = {}
        pending = list(reversed(nodes))
        while pending:
            node = rewired(pending.pop(), exits) if exits else pending.pop()
            if node.schema is not FRAME:
                written[node.name] = node
                continue
            frame_name = self._frame_namer.fresh(legal(node.name))
            for name, _ in node.inputs:
                attrs = {**written[name].attrs, "frame_name": frame_name}
                written[name] = evolve(written[name], attrs=attrs)
            *inside, end = _iteration(node, namer)
            exits.update(zip(node.outputs, end.inputs[node.attrs["carried"] :], strict=True))
            pending += reversed(inside)
        return list(written.values())

    def _attr(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._attr, value))
        return self._reference(value) if isinstance(value, Body) else value

    def _reference(self, body: Body) -> FunctionRef:
        if body not in self._names:
            wanted = self._prefix + legal(body.name)
            # A function would shadow the op of its name.
            self._names[body] = self._function_namer.fresh(wanted + "_" * is_known(wanted))
            self._unwritten.append(body)
        return FunctionRef(self._names[body])

    def _function(self, body: Body) -> FunctionDef:
        graph = body.graph
        outputs = tuple(Arg(_output_name(n), dtype) for n, dtype in enumerate(body.output_dtypes))
        nodes = with_quantized_types(self.unlifted(graph.nodes))
        namer = Namer(arg.name for arg in outputs)
        names = _legal_names([node for node in nodes if node.schema is not ARG], namer)
        names |= {name: namer.fresh(_argument_name(name)) for name in graph.parameters}
        arguments = {names[name]: graph[name].dtypes[0] for name in graph.parameters}
        *inner, end = (
            evolve(node, control_inputs=tuple(c for c in node.control_inputs if c not in arguments))
            for node in (renamed(node, names) for node in nodes if node.schema is not ARG)
        )
        references = {Output(name): Reference(name) for name in arguments}
        for node in inner:
            references.update(zip(node.outputs, _references(node), strict=True))
        return FunctionDef(
            self._names[body],
            tuple(Arg(name, dtype) for name, dtype in arguments.items()),
            outputs,
            tuple(_statement(self.plain(node), references) for node in inner),
            tuple(references[output] for output in end.inputs),
            tuple(dict.fromkeys(end.control_inputs)),
            noinline=body.noinline,
            is_stateful=not all(node.schema.is_pure for node in inner),
        )


def _iteration(frame: Node, namer: Namer) -> list[Node]:
    """An iteration's nodes, which read its NextIterations and Enters in place of its parameters."""
    graph: Graph = frame.attrs["iteration"].graph
    nodes = [node for node in graph.nodes if node.schema is not ARG]
    names = {node.name: namer.fresh(node.name) for node in nodes}
    nexts = [names[name] for name, _ in graph.results[: frame.attrs["carried"]]]
    names.update(zip(graph.parameters, [*nexts, *frame.predecessors], strict=True))
    return [renamed(node, names) for node in nodes]


def _legal_names(nodes: Sequence[Node], namer: Namer) -> dict[str, str]:
    legal_first = sorted((node.name for node in nodes), key=lambda name: legal(name) != name)
    return {name: namer.fresh(legal(name)) for name in legal_first}


def _argument_name(name: str) -> str:
    name = _NOT_IN_AN_ARGUMENT.sub("_", name.lower())
    return name if name[:1].isalpha() else f"arg_{name}"


def _output_name(position: int) -> str:
    return f"result_{position}"


def _references(node: Node) -> list[Reference]:
    """How a function's body names each of a node's outputs."""
    if node.schema is CALL_BY_NAME:
        return [Reference(node.name, _output_name(slot), 0) for slot in range(len(node.dtypes))]
    ports = node.schema.outputs
    return [Reference(node.name, p.name, i) for p in ports for i in range(p.count(node.attrs))]


def _statement(node: Node, references: Mapping[Output, Reference]) -> Statement:
    return Statement(evolve(node, inputs=()), tuple(references[output] for output in node.inputs))
