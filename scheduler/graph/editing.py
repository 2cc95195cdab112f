"""Make changed copies of nodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve

from devices.dtypes import DType
from devices.kernels import Op
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node


def with_edges(node: Node, inputs: Iterable[Output], controls: Iterable[str]) -> Node:
    """The node with these inputs and control inputs. It is copied only if they differ."""
    inputs, controls = tuple(inputs), tuple(controls)
    if inputs == node.inputs and controls == node.control_inputs:
        return node
    return evolve(node, inputs=inputs, control_inputs=controls)


def rewired(
    node: Node, values: Mapping[Output, Output], controls: Iterable[str] | None = None
) -> Node:
    """The node, reading what `values` maps its inputs to. Any `controls` replace its own."""
    inputs = [values.get(value, value) for value in node.inputs]
    return with_edges(node, inputs, node.control_inputs if controls is None else controls)


def renamed(
    node: Node, names: Mapping[str, str], after: Sequence[str] = (), **changes: Any
) -> Node:
    """The node, with the new names of itself and of the nodes that it needs.

    It also waits for those in `after`, which are not renamed.
    """
    return evolve(
        node,
        name=names.get(node.name, node.name),
        inputs=tuple([Output(names.get(name, name), slot) for name, slot in node.inputs]),
        control_inputs=(*[names.get(name, name) for name in node.control_inputs], *after),
        **changes,
    )


def in_place_of(
    node: Node, op: str | Op, inputs: Sequence[Output], dtypes: Sequence[DType], /, **attrs: Any
) -> Node:
    """A node of another op, with this node's name, control inputs, device and origin."""
    return evolve(
        make_node(node.name, op, inputs, dtypes, **attrs),
        control_inputs=node.control_inputs,
        device=node.device,
        colocate_with=node.colocate_with,
        origin=node.origin,
    )
