"""Give each node its op, its complete attrs and its output dtypes, or say what is wrong with it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from attrs import evolve

from devices.dtypes import RESOURCE, DType, name_of
from devices.errors import Code, Error, invalid
from devices.kernels import find_op
from devices.kernels.refusals import refusal_of
from devices.kernels.schema import flat_dtypes
from scheduler.graph.attributes import FunctionRef, Unreadable
from scheduler.graph.graph import Body, Graph, callees
from scheduler.graph.nodes import Node, Origin, Output
from scheduler.graph.order import is_back_edge
from scheduler.ops.calls import (
    BATCH_FUNCTION,
    CALL_BY_NAME,
    PARTITIONED_CALLS,
    WHILES,
    spans_devices,
)
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.gradient import SYMBOLIC_GRADIENT
from scheduler.ops.transfers import key_of
from scheduler.ops.user import ASYNC_OP, HANDLE_OP, SYNC_OP, supplied_ops

_ADVICE_ON_UNKNOWN_OPS = (
    "Supply them with @scheduler.op(name=...), feed their outputs with model.subgraph(), "
    "or export the model without them."
)


class Functions(Protocol):
    """A model's library, as checking needs it."""

    def __contains__(self, name: str) -> bool: ...

    def body(
        self, ref: FunctionRef, *, spans_devices: bool, given: Sequence[DType] | None = None
    ) -> Body: ...

    def gradient(self, ref: FunctionRef, given: Sequence[DType]) -> Body: ...

    def origin(self, function: str, node: str) -> Origin: ...


class UnknownOps(Error):
    """The error for unsupported ops: UNIMPLEMENTED if all are refused by design, or NOT_FOUND."""

    def __init__(self, ops: Sequence[str]) -> None:
        groups = [f"{', '.join(map(repr, names))}. {why}" for why, names in advice_on(ops).items()]
        super().__init__(
            Code.UNIMPLEMENTED if all(map(refusal_of, ops)) else Code.NOT_FOUND,
            f"These ops are needed, but not supported: {' Also '.join(groups)}",
        )


def advice_on(unsupported: Sequence[str]) -> dict[str, list[str]]:
    """Group unsupported ops by the advice that applies to them."""
    groups: dict[str, list[str]] = {}
    for op in sorted(unsupported):
        refusal = refusal_of(op)
        groups.setdefault(refusal.advice if refusal else _ADVICE_ON_UNKNOWN_OPS, []).append(op)
    return groups


def is_known(op: str) -> bool:
    return op in supplied_ops or find_op(op) is not None


def check(graph: Graph, library: Functions) -> Graph:
    checked: dict[str, Node] = {}
    for node in graph.nodes:
        if node.schema is None and node.op not in library and not is_known(node.op):
            raise UnknownOps([node.op])
        origin = library.origin(graph.name, node.name)
        try:
            dtypes = _input_dtypes(node, graph, checked)
            checked[node.name] = node if node.schema else check_node(node, dtypes, library, origin)
        except Error as error:
            place = {} if node.schema else {"node": node.name, "op": node.op}
            raise error.at(function=graph.name, **place) from None
    return evolve(graph, nodes=tuple(checked.values()))


def check_node(node: Node, dtypes: Sequence[DType], library: Functions, origin: Origin) -> Node:
    attrs: dict[str, Any]
    if node.op == SYMBOLIC_GRADIENT:
        node = _as_call_of_gradient(node, dtypes, library)
    elif node.op == BATCH_FUNCTION and node.op not in supplied_ops:
        attrs = {name: value for name, value in node.attrs.items() if name in ("f", "Tout")}
        node = evolve(node, op="StatefulPartitionedCall", attrs=attrs)
    if node.op in library:
        public = {name: _readable(v) for name, v in node.attrs.items() if name[:1] != "_"}
        body = library.body(FunctionRef(node.op, public), spans_devices=False, given=dtypes)
        private = {name: value for name, value in node.attrs.items() if name not in public}
        schema, attrs = CALL_BY_NAME, {"f": body, "Tout": body.output_dtypes, **private}
    elif node.op in supplied_ops:
        given = {name: _readable(value) for name, value in node.attrs.items() if name[:1] != "_"}
        code, outputs = supplied_ops[node.op].bind(dtypes, given)
        schema, attrs = ASYNC_OP if code.is_async else SYNC_OP, {"code": code, "Tout": outputs}
        if outputs == (RESOURCE,) and supplied_ops[node.op].names_a_resource(dtypes, given):
            if code.is_async:
                raise invalid(
                    f"The op {code.name!r} makes a lasting resource, so it can't be async. Have it "
                    "return an empty object, and fill that in an async op."
                )
            schema, attrs = HANDLE_OP, attrs | _name_of_resource(node, origin)
    else:
        found = find_op(node.op)
        assert found is not None
        schema = found
        attrs = {name: _linked(value, node, library) for name, value in node.attrs.items()}
    attrs = schema.complete(attrs, dtypes)
    if attrs.get("shared_name") == "" and node.op != "VarHandleOp":
        attrs["shared_name"] = node.name  # Unnamed VarHandleOps, though, are all one variable.
    outputs = flat_dtypes(schema.outputs, attrs)
    node = evolve(node, attrs=attrs, schema=schema, dtypes=outputs, origin=origin)
    _check_particulars(node, dtypes)
    return node


def _name_of_resource(node: Node, origin: Origin) -> dict[str, str]:
    """Name a supplied op's resource. As in TensorFlow, each kind has names of its own."""
    is_in_function = origin.model is not None and origin.function in origin.model.functions
    is_private = is_in_function and not node.attrs.get("use_node_name_sharing")
    own_name = f"{origin.function}/{node.name}" if is_private else node.name
    container = f"{node.op}/{node.attrs.get('container') or ''!r}"
    return {"container": container, "shared_name": node.attrs.get("shared_name") or own_name}


def _as_call_of_gradient(node: Node, dtypes: Sequence[DType], library: Functions) -> Node:
    schema = find_op(SYMBOLIC_GRADIENT)
    assert schema is not None
    attrs = schema.complete({name: _readable(v) for name, v in node.attrs.items()}, dtypes)
    attrs["f"] = library.gradient(attrs["f"], dtypes[: len(attrs["Tout"])])
    return evolve(node, op="StatefulPartitionedCall", attrs=attrs)


def _input_dtypes(node: Node, graph: Graph, checked: Mapping[str, Node]) -> list[DType]:
    try:
        return [checked[name].dtypes[slot] for name, slot in node.inputs]
    except (KeyError, IndexError):
        forward = [o for o in node.inputs if not is_back_edge(graph[o.node], node)]
        if not forward or any(o.slot for o in node.inputs if o not in forward):
            raise invalid("A loop's Merge needs an Enter and a NextIteration.") from None
        dtypes = [_dtype(output, checked) for output in forward]
        return dtypes + dtypes[:1] * (len(node.inputs) - len(forward))


def _dtype(output: Output, checked: Mapping[str, Node]) -> DType:
    dtypes = checked[output.node].dtypes
    if output.slot >= len(dtypes):
        raise invalid(f"There is no tensor {str(output)!r}: its node has {len(dtypes)} outputs.")
    return dtypes[output.slot]


def _readable(value: Any) -> Any:
    if isinstance(value, Unreadable):
        raise Error(value.code, value.message)
    return value


def _linked(value: Any, node: Node, library: Functions) -> Any:
    """An attr's value, with a Body for each function that it names."""
    if isinstance(value, tuple):
        return tuple(_linked(item, node, library) for item in value)
    if not isinstance(value, FunctionRef):
        return _readable(value)
    if value.name not in library:
        code = Code.INVALID_ARGUMENT if node.op in PARTITIONED_CALLS else Code.NOT_FOUND
        raise Error(code, f"The library has no function {value.name!r}.")
    return library.body(value, spans_devices=spans_devices(node))


def _check_particulars(node: Node, inputs: Sequence[DType]) -> None:
    """Check what a schema can't express, such as the types of a node's callees."""
    name = node.schema.name
    if name == "Const" and node.attrs["value"].dtype != node.dtypes[0]:
        raise invalid(f"The value is not of the stated dtype, {name_of(node.dtypes[0])}.")
    if name in SENDS or name in RECVS:
        key_of(node)  # This checks its device names.
    if node.attrs.get("branches") == ():
        raise invalid("A Case needs at least one branch.")
    for body in callees(node):
        match_dtypes(body, "take", body.input_dtypes, node.attrs.get("Tin", tuple(inputs)))
        if name not in WHILES:
            match_dtypes(body, "return", body.output_dtypes, node.dtypes)
    if name in WHILES:
        match_dtypes(node.attrs["body"], "return", node.attrs["body"].output_dtypes, node.dtypes)
        if len(node.attrs["cond"].output_dtypes) != 1:
            raise invalid(f"The condition {node.attrs['cond'].name!r} must return one tensor.")


def match_dtypes(body: Body, verb: str, actual: Sequence[DType], wanted: Sequence[DType]) -> None:
    if tuple(actual) != tuple(wanted):
        raise invalid(
            f"Function {body.name!r} must {verb} ({', '.join(map(name_of, wanted))}), "
            f"but it {verb}s ({', '.join(map(name_of, actual))})."
        )
