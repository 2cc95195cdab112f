"""Send and Recv: those that a file holds, and those that cutting a graph makes."""

from functools import lru_cache
from typing import TypeVar

from devices.dtypes import DType
from devices.kernels import T, Tensor, Waits, kernel
from devices.names import DeviceSpec
from rendezvous import Key, route
from scheduler.graph.nodes import Node
from scheduler.graph.structure import internal
from scheduler.ops.protocol import RunContext

tensor_type = TypeVar("tensor_type")


@lru_cache(maxsize=1024)
def written_key(source: str, incarnation: int, target: str, name: str) -> Key:
    return route(DeviceSpec.parse(source), DeviceSpec.parse(target), name, incarnation)


@kernel("Send", stateful=True)
@kernel("_Send", stateful=True)
@kernel("_HostSend", stateful=True)
def send(
    tensor: Tensor[T],
    /,
    *,
    run: RunContext,
    tensor_name: str,
    send_device: str,
    send_device_incarnation: int,
    recv_device: str,
    client_terminated: bool = False,
) -> Waits[None]:
    key = written_key(send_device, send_device_incarnation, recv_device, tensor_name)
    if client_terminated and key in run.program.callers_keys:
        yield from run.stream.send_named(run, tensor_name, tensor)
        return
    run.send(key, tensor)
    if pause := run.pace(key, tensor):
        yield pause


@kernel("Recv", outputs="tensor", stateful=True)
@kernel("_Recv", outputs="tensor", stateful=True)
@kernel("_HostRecv", outputs="tensor", stateful=True)
def recv(
    *,
    run: RunContext,
    tensor_type: DType,
    tensor_name: str,
    send_device: str,
    send_device_incarnation: int,
    recv_device: str,
    client_terminated: bool = False,
) -> Waits[Tensor[tensor_type]]:
    key = written_key(send_device, send_device_incarnation, recv_device, tensor_name)
    if client_terminated and key in run.program.callers_keys:
        return (yield from run.stream.recv_named(run, tensor_name, tensor_type))
    tensor = yield key
    dtype = getattr(tensor, "dtype", tensor_type)  # A dead value has none.
    if dtype != tensor_type:
        raise TypeError(f"{tensor_name!r} was sent as {dtype}, but is received as {tensor_type}")
    return tensor


@internal("SendEdge")
def SEND_EDGE(tensor: Tensor[T], /, *, route: str) -> None:
    """Send a cut edge, or several as a tuple once `passes.bundles` has joined them."""
    raise NotImplementedError("The compiler writes it out, with the activation in its key.")


@internal("RecvEdge")
def RECV_EDGE(*, route: str, tensor_type: DType) -> Tensor[tensor_type]:
    """Receive a cut edge. Its Send is its one control input, so the graph stays in order."""
    raise NotImplementedError("The compiler writes it out, with the activation in its key.")


def key_of(node: Node) -> Key:
    """The key of a checked Send or Recv that a file holds."""
    names = ("send_device", "send_device_incarnation", "recv_device", "tensor_name")
    return written_key(*(node.attrs[name] for name in names))
