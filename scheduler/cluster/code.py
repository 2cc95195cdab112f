"""Serialize the part of a generated module that one worker runs, with all that it is bound to."""

import operator
import pkgutil
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np
from attrs import evolve

from devices.device import Device
from devices.device_set import DeviceSet
from devices.errors import invalid
from devices.kernels import Op, find_op
from scheduler.cluster.serialization import OnArrival, Payload, Serializer
from scheduler.compiler.module import Excerpt, Module
from scheduler.graph.definitions import ModelDef
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node
from scheduler.ops.user import UserCode

_ATTRS_IN_MESSAGES = ("tensor_name", "send_device")


def serialize_code(module: Module, roots: Iterable[str], device: str) -> Payload:
    excerpt = module.excerpt(roots)
    nodes = {node for *_, lines in excerpt.functions for _, node in lines if node}
    labels = {node: _label(node) for node in nodes}
    functions = [
        (name, parameters, [(text, node and labels[node]) for text, node in lines])
        for name, parameters, lines in excerpt.functions
    ]
    try:
        serializer = _CodeSerializer({node.schema for node in nodes})
        return serializer.serialize(Excerpt(functions, excerpt.globals))
    except Exception:
        for node in nodes:
            _require_portable(node, device)
        raise


def _label(node: Node) -> Node:
    """Strip a node down to what an error message needs."""
    attrs = {name: node.attrs[name] for name in _ATTRS_IN_MESSAGES if name in node.attrs}
    origin = node.origin and node.origin._replace(model=None)
    return Node(node.name, node.op, device=node.device, attrs=attrs, origin=origin)


def _require_portable(node: Node, device: str) -> None:
    if isinstance(code := node.attrs.get("code"), UserCode):
        try:
            Serializer().serialize(code)
        except Exception as why:
            raise node.blamed_for(
                invalid(
                    f"The op {code.name!r} can't be sent to {device}: {why}. Have it make what "
                    "can't be pickled when it first runs, or put it on one of the caller's devices."
                )
            ) from why


class _CodeSerializer(Serializer):
    def __init__(self, ops: Iterable[Op]) -> None:
        super().__init__()
        # Many kernels are closures, or have their op's name, so pickle could not name them.
        self._ops_by_kernel = {id(op.run): op for op in ops if _recipe(op)}

    def reducer_override(self, value: Any) -> Any:
        match value:
            case np.ndarray() if value.flags.writeable and type(value) is np.ndarray:
                view = value.view()  # Constants are read-only, so this is an op's own.
                view.flags.writeable = False
                return np.copy, (view,)
            case Op():
                return _recipe(value) or NotImplemented
            case Body():  # Only a region's body is sent, and that needs no more passes.
                return Body.of, (value.graph,)
            case Graph():
                return Graph, (value.name, value.nodes, value.parameters)
            case Node() if any(name[0] == "_" for name in value.attrs):
                read = value.schema.attrs  # Other notes may be large, and only passes use them.
                kept = {
                    name: v for name, v in value.attrs.items() if name[0] != "_" or name in read
                }
                return evolve(value, attrs=kept).__reduce_ex__(2)
            case ModelDef():
                return type(None), ()
            case Device():
                return OnArrival(lambda peer, name: peer.devices[name], value.name).__reduce__()
            case DeviceSet():
                return OnArrival(operator.attrgetter("devices")).__reduce__()
        if op := self._ops_by_kernel.get(id(value)):
            return getattr, (op, "run")
        return super().reducer_override(value)


def _recipe(op: Op) -> tuple[Any, ...] | None:
    """How another process finds an op, unless it was made for this program."""
    module, name = op.declaration.__module__, op.declaration.__name__
    if getattr(sys.modules[module], name, None) is op:
        return pkgutil.resolve_name, (f"{module}:{name}",)
    return (_registered, (module, op.name)) if find_op(op.name) is op else None


def _registered(module: str, name: str) -> Op | None:
    import_module(module)
    return find_op(name)
