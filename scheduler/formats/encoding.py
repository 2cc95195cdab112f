"""Attrs, nodes, functions and graphs, as the messages that TensorFlow reads."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from devices.errors import Code, Error, invalid
from devices.kernels import Arg
from devices.shapes import Shape
from scheduler.formats import messages
from scheduler.formats.nodes import COLOCATION_ATTR, COLOCATION_PREFIX
from scheduler.formats.tensors import encode_dtype, encode_shape, encode_tensor
from scheduler.graph.attributes import AttrPlaceholder, Attrs, FunctionRef, Unreadable
from scheduler.graph.definitions import FunctionDef, ModelDef, Reference
from scheduler.graph.nodes import Node

PRODUCER = 2474  # The GraphDef version of TensorFlow 2.22.
MAX_MESSAGE_BYTES = 2 << 30  # This is protobuf's limit.


def encode_graph(model: ModelDef, function_devices: Mapping[str, str] | None = None) -> bytes:
    """A binary GraphDef of a model's nodes and library. Equal models give equal bytes."""
    graph = messages.GraphDef()
    fill_graph(graph, model)
    devices = function_devices or {}
    for function in graph.library.function:
        if function.signature.name in devices:
            function.attr["device"].s = devices[function.signature.name].encode()
    return serialized(graph)


def fill_graph(graph: Any, model: ModelDef) -> None:
    inner = (s.node for function in model.functions.values() for s in function.body)
    values = (node.attrs.get("value") for node in (*model.nodes, *inner))
    _check_size(sum(v.nbytes for v in values if isinstance(v, np.ndarray) and any(v.strides)))
    graph.versions.producer = PRODUCER
    graph.node.extend(map(encode_node, model.nodes))
    graph.library.function.extend(map(encode_function, model.functions.values()))
    for function, gradient in model.gradients.items():
        graph.library.gradient.add(function_name=function, gradient_func=gradient)


def serialized(message: Any) -> bytes:
    try:
        data = bytes(message.SerializeToString(deterministic=True))
    except EncodeError:
        raise _too_large() from None
    _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size >= MAX_MESSAGE_BYTES:
        raise _too_large()


def _too_large() -> Error:
    return Error(
        Code.RESOURCE_EXHAUSTED,
        "The graph and its constants take 2 GiB or more, which no GraphDef can hold. Keep the "
        "weights in variables and use runtime.save(), which writes those to a checkpoint.",
    )


def encode_node(node: Node, inputs: Iterable[str] | None = None) -> Any:
    """Encode a NodeDef. In a function's body, `inputs` names the tensors that it takes."""
    if inputs is None:
        inputs = (str(tensor) if tensor.slot else tensor.node for tensor in node.inputs)
    attrs = dict(node.attrs)
    if node.colocate_with:
        attrs[COLOCATION_ATTR] = tuple(COLOCATION_PREFIX + n.encode() for n in node.colocate_with)
    try:
        encoded = _encode_attrs(attrs)
    except Error as error:
        raise node.blamed_for(error) from None
    return messages.NodeDef(
        name=node.name,
        op=node.op,
        input=[*inputs, *(f"^{name}" for name in node.control_inputs)],
        device=str(node.device),
        attr=encoded,
    )


def encode_attr(value: Any) -> Any:
    if not isinstance(value, tuple):
        kind, encoded = _encode_item(value)
        return messages.AttrValue(**{kind: encoded})
    lists: dict[str, list[Any]] = {}
    for kind, encoded in map(_encode_item, value):
        lists.setdefault(kind, []).append(encoded)
    if len(lists) > 1 or "placeholder" in lists:
        raise invalid(f"An attr's list must have values of one kind, unlike {value!r:.200}.")
    return messages.AttrValue(list=lists)


def _encode_attrs(attrs: Attrs) -> dict[str, Any]:
    return {name: encode_attr(value) for name, value in attrs.items()}


def _encode_item(value: Any) -> tuple[str, Any]:
    """The field of AttrValue that holds this value, and what it holds."""
    match value:
        case bool():
            return "b", value
        case int() if -(1 << 63) <= value < 1 << 63:
            return "i", value
        case float():
            return "f", value
        case bytes():
            return "s", value
        case str():
            return "s", value.encode(errors="surrogateescape")
        case np.dtype():
            return "type", encode_dtype(value)
        case Shape():
            return "shape", encode_shape(value)
        case np.ndarray():
            return "tensor", encode_tensor(value)
        case FunctionRef(name, attrs):
            return "func", messages.NameAttrList(name=name, attr=_encode_attrs(attrs))
        case AttrPlaceholder(name):
            return "placeholder", name
        case Unreadable(code, message):
            raise Error(code, message)
    raise invalid(f"No attr can hold {value!r:.200}.")


def encode_function(function: FunctionDef) -> Any:
    returns = zip(function.outputs, function.returns, strict=True)
    return messages.FunctionDef(
        signature={
            "name": function.name,
            "input_arg": [_arg_fields(arg) for arg in function.inputs],
            "output_arg": [_arg_fields(arg) for arg in function.outputs],
            "attr": [_attr_fields(name, function) for name in function.attr_types],
            "control_output": function.control_returns,
            "is_stateful": function.is_stateful,
        },
        node_def=[
            encode_node(statement.node, map(_reference_text, statement.inputs))
            for statement in function.body
        ],
        ret={arg.name: _reference_text(reference) for arg, reference in returns},
        control_ret={name: name for name in function.control_returns},
        attr=_encode_attrs({"_noinline": True} if function.noinline else {}),
    )


def _arg_fields(arg: Arg) -> Mapping[str, Any]:
    return {
        "name": arg.name,
        "type": None if arg.dtype is None else encode_dtype(arg.dtype),
        "type_attr": arg.type_attr,
        "number_attr": arg.number_attr,
        "type_list_attr": arg.type_list_attr,
        "is_ref": arg.is_ref,
    }


def _attr_fields(name: str, function: FunctionDef) -> Mapping[str, Any]:
    defaults = function.attr_defaults
    return {
        "name": name,
        "type": function.attr_types[name],
        "default_value": encode_attr(defaults[name]) if name in defaults else None,
        # TensorFlow wants a minimum, which is 0 unless given, for the length of a list.
        "has_minimum": any(arg.number_attr == name for arg in function.inputs + function.outputs),
    }


def _reference_text(reference: Reference) -> str:
    parts = (reference.source, reference.port, reference.index)
    return ":".join(str(part) for part in parts if part is not None)
