"""Give nodes the kernels that threaded and simulated devices need, once their order is fixed."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import trio
from attrs import evolve

from devices.costs import Kernel, Shapes
from devices.device import Device
from devices.dtypes import RESOURCE, Resource
from devices.kernels import Op
from devices.locks import with_locks
from devices.simulated import Simulated
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Await, Steps
from scheduler.ops.structure import ARG, INSTANT, RETURN
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.ops.user import ASYNC_OP, UsersException, op_name
from scheduler.passes.colocate import is_reference

_WRITTEN_OUT = (ARG, RETURN, RECV_EDGE, SEND_EDGE)


def guarded(node: Node, sources: Mapping[str, Node]) -> Node:
    """The node, holding the locks of the resources or the random stream that it uses."""
    op = node.schema
    if op.waits or not op.stateful or op in _WRITTEN_OUT:
        return node
    uses_resources = any(
        sources[value.node].dtypes[value.slot] == RESOURCE
        or is_reference(sources[value.node], value.slot)
        for value in node.inputs
    )
    has_stream = op.takes_context and "seed" in node.attrs
    return evolve(node, schema=_guarding(op)) if uses_resources or has_stream else node


@cache
def _guarding(op: Op) -> Op:
    def run(*inputs: Any, **attrs: Any) -> Any:
        owners = [value for value in _flat(inputs) if isinstance(value, Resource)]
        return with_locks(owners or (op,), op.run, *inputs, **attrs)

    return evolve(op, run=run)


def timed(node: Node, device: Device) -> Node:
    """The node, charging its cost to the device. Calls and bookkeeping are free."""
    assert isinstance(device, Simulated)
    op, name, label = node.schema, node.name, op_name(node)

    def run(*inputs: Any, **attrs: Any) -> Any:
        device.charge(device.hitch(name, label))
        outputs = op.run(*inputs, **attrs)
        made = () if outputs is None else (outputs,)
        try:
            device.charge(device.cost(Kernel(name, label, _shapes(inputs), _shapes(made))))
        except Exception as exception:  # Of the user's cost function, and not of the kernel.
            raise UsersException(exception) from None
        return outputs

    def wait(*inputs: Any, **attrs: Any) -> Steps:
        if delay := device.hitch(name, label):
            yield Await(trio.sleep, (delay,))
        return (yield from op.run(*inputs, **attrs))

    if op is ASYNC_OP:
        return evolve(node, schema=evolve(op, run=wait))
    if op.waits or op.name in INSTANT or op in _WRITTEN_OUT:
        return node
    # No kernel is taken for a small one, so the clock is read after each.
    return evolve(node, schema=evolve(op, run=run, elementwise=False))


def _shapes(values: Any) -> Shapes:
    return tuple(getattr(value, "shape", ()) for value in _flat(values))


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else (value,)
