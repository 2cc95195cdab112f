"""GraphDefs and their libraries of functions, decoded."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from devices.errors import Error, invalid
from devices.kernels import Arg
from scheduler.formats import messages
from scheduler.formats.files import parsing
from scheduler.formats.nodes import NodeDecoder, check_unique, split_inputs
from scheduler.formats.tensors import decode_dtype
from scheduler.formats.wire import Malformed
from scheduler.graph.definitions import SCATTERS, FunctionDef, ModelDef, Reference, Statement
from scheduler.graph.nodes import Node, Output

_REFERENCE = re.compile(r"([^:]+)(?::([^:0-9][^:]*))?(?::([0-9]{1,9}))?")


def decode_graph(outline: Any, name: str, label: str) -> ModelDef:
    """Decode a GraphOutline. `label` is how errors speak of its file."""
    decoder = NodeDecoder(outline.versions.producer)
    try:
        nodes = _nodes(outline.node, decoder)
        functions = LazyLibrary(outline.library.function, decoder, label)
    except Error as error:
        raise error.at(source=label) from None
    if not nodes and not functions:
        raise Malformed("it has no nodes and no functions")
    gradients = {pair.function_name: pair.gradient_func for pair in outline.library.gradient}
    return ModelDef(
        name,
        nodes,
        functions,
        gradients,
        function_nodes=functions.node_count,
        functions_scatter=functions.scatter,
    )


def _nodes(outlines: Iterable[Any], decoder: NodeDecoder) -> tuple[Node, ...]:
    parse_output = cache(Output.parse)
    nodes = []
    for outline in outlines:
        tensors, control_inputs = split_inputs(outline)
        nodes.append(decoder.node(outline, tuple(map(parse_output, tensors)), control_inputs))
    check_unique([node.name for node in nodes])
    return tuple(nodes)


class LazyLibrary(Mapping[str, FunctionDef]):
    """A library that holds each function as bytes until it is first used.

    A parsed message would keep alive the whole file's message, weights and all.
    """

    def __init__(self, encoded: Iterable[bytes], decoder: NodeDecoder, label: str) -> None:
        self._decoder = decoder
        self._label = label
        self._entries: dict[str, bytes | FunctionDef] = {}
        self.node_count = 0
        self.scatter = False  # Whether any function's bytes have the name of a scatter op.
        parse = messages.FunctionDef.FromString
        for data in encoded:
            outline = messages.FunctionOutline.FromString(data)
            name = outline.signature.name
            if not name:
                raise Malformed("a function has no name")
            if name not in self._entries:
                self._entries[name] = data
                self.node_count += len(outline.node_def)
                self.scatter |= any(op.encode() in data for op in SCATTERS)
            elif parse(data) != parse(self._entries[name]):
                raise invalid(f"Two different functions are named {name!r:.200}.")

    def __getitem__(self, name: str) -> FunctionDef:
        entry = self._entries[name]
        if isinstance(entry, bytes):
            try:
                with parsing("The function"):
                    entry = _function(messages.FunctionOutline.FromString(entry), self._decoder)
            except Error as error:
                raise error.at(function=name, source=self._label) from None
            self._entries[name] = entry
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _function(outline: Any, decoder: NodeDecoder) -> FunctionDef:
    signature = outline.signature
    inputs = tuple(map(_arg, signature.input_arg))
    outputs = tuple(map(_arg, signature.output_arg))
    body = tuple(_statement(messages.NodeOutline.FromString(n), decoder) for n in outline.node_def)
    check_unique([statement.node.name for statement in body])
    if missing := [arg.name for arg in outputs if arg.name not in outline.ret]:
        raise invalid(f"The function does not say what its output {missing[0]!r:.200} is.")
    controls = outline.control_ret
    control_keys = (
        key for key in (*signature.control_output, *sorted(controls)) if key in controls
    )
    return FunctionDef(
        name=signature.name,
        inputs=inputs,
        outputs=outputs,
        body=body,
        returns=tuple(_reference(outline.ret[arg.name]) for arg in outputs),
        control_returns=tuple(dict.fromkeys(controls[key] for key in control_keys)),
        attr_types={attr.name: attr.type for attr in signature.attr},
        attr_defaults={
            attr.name: decoder.value(attr.default_value)
            for attr in signature.attr
            if attr.HasField("default_value")
        },
        noinline=decoder.attr(outline.attr.get("_noinline", b"")) is True,
        is_stateful=signature.is_stateful,
    )


def _arg(proto: Any) -> Arg:
    if not (proto.type or proto.type_attr or proto.type_list_attr):
        raise invalid(f"The function's argument {proto.name!r:.200} has no type.")
    return Arg(
        proto.name,
        decode_dtype(proto.type) if proto.type else None,
        proto.type_attr or None,
        proto.number_attr or None,
        proto.type_list_attr or None,
        proto.is_ref,
    )


def _statement(outline: Any, decoder: NodeDecoder) -> Statement:
    tensors, control_inputs = split_inputs(outline)
    return Statement(decoder.node(outline, (), control_inputs), tuple(map(_reference, tensors)))


def _reference(text: str) -> Reference:
    if not (match := _REFERENCE.fullmatch(text)):
        raise invalid(f"{text!r:.200} is none of 'arg', 'arg:1', 'node:out' and 'node:out:1'.")
    source, port, index = match.groups()
    return Reference(source, port, None if index is None else int(index))
