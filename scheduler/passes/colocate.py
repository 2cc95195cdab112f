"""Find the nodes that must share a device, while the graph is still whole."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from attrs import evolve

from devices.dtypes import RESOURCE
from devices.kernels import Arg, Op, find_op
from devices.names import ANYWHERE
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import RETURN
from scheduler.ops.calls import spans_devices
from scheduler.ops.deadness import FRAME

# What a handle or a call asked for, kept in an attr once `device` says where it went.
REQUESTED = "_requested"
LOAN = "_loan"  # On a call, the devices that "auto" has left idle meanwhile.


def colocate(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Give each group's members one label and one request, which then survive any rewrite."""
    changed: dict[str, Node] = {}
    for members in colocation_groups(nodes):
        anchors = {name for node in members for name in node.colocate_with}
        # A handle's request beats its consumers', and a node's beats those that are put with it.
        ranked = sorted(members, key=lambda n: (not is_handle(n), n.name not in anchors, n.name))
        request = next((node.device for node in ranked if node.device), ANYWHERE)
        for node in members:
            device = node.device if is_handle(node) and node.device else request
            changed[node.name] = evolve(node, device=device, colocate_with=(ranked[0].name,))
    return tuple(changed.get(node.name, node) for node in nodes)


def colocation_groups(nodes: Sequence[Node]) -> list[list[Node]]:
    """The nodes tied together by `colocate_with`, resource edges or reference edges."""
    by_name = {node.name: node for node in nodes}
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = parents[parent]  # Halve the path.
            name = parents[name]
        return name

    for node in nodes:
        for other in (*node.colocate_with, *_handle_sources(node, by_name)):
            parents[root(other)] = root(node.name)
    groups = defaultdict(list)
    for node in nodes:
        if node.name in parents:
            groups[root(node.name)].append(node)
    return list(groups.values())


def is_handle(node: Node) -> bool:
    """Whether a node names state that outlives the run, such as a variable or a table."""
    op = _op(node)
    return op is not None and "shared_name" in op.attrs


def resource_name(node: Node) -> tuple[str, str]:
    """A checked handle's container and name."""
    return node.attrs["container"], node.attrs["shared_name"]


def is_reference(producer: Node, slot: int) -> bool:
    op = _op(producer)
    return op is not None and bool(op.outputs) and _at(op.outputs, slot).is_ref


def wants_reference(consumer: Node, index: int) -> bool:
    op = _op(consumer)
    return op is not None and bool(op.inputs) and _at(op.inputs, index).is_ref


def _handle_sources(node: Node, by_name: Mapping[str, Node]) -> list[str]:
    if spans_devices(node) or node.op == "RemoteCall" or node.schema in (FRAME, RETURN):
        return []  # One call may take resources of several devices.
    return [
        output.node
        for index, output in enumerate(node.inputs)
        if output.node in by_name
        and (_is_resource(by_name[output.node], output) or wants_reference(node, index))
    ]


def _is_resource(producer: Node, output: Output) -> bool:
    if producer.schema:
        return bool(producer.dtypes[output.slot] == RESOURCE)
    op = _op(producer)
    if op is None or not op.outputs:
        return False
    arg = _at(op.outputs, output.slot)
    dtype = producer.attrs.get(arg.type_attr) if arg.type_attr else arg.dtype
    return isinstance(dtype, np.dtype) and dtype == RESOURCE


def _at(args: Sequence[Arg], position: int) -> Arg:
    # This is exact for ops with handles, whose lists come last.
    return args[min(position, len(args) - 1)]


def _op(node: Node) -> Op | None:
    return node.schema or find_op(node.op)
