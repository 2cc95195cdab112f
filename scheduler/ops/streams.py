"""Send and Recv between a run and its caller."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from attrs import field, frozen

from devices.dtypes import DType
from devices.kernels import Mixed, Waits
from devices.kernels.type_attrs import Tin, Tout
from scheduler.graph.nodes import Node
from scheduler.graph.structure import internal
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.protocol import RunContext
from scheduler.ops.transfers import key_of


@frozen(cache_hash=True)
class Input:
    """What one `scheduler.recv` takes. Those that take the same are equal."""

    wanted: Hashable
    flatten: Callable[[Any], Sequence[Any]] = field(eq=False)  # It checks and copies a value.
    zeros: Sequence[Any] = field(eq=False)


@internal("StreamSend")
def STREAM_SEND(
    tensors: Mixed[Tin], /, *, run: RunContext, unflatten: Callable[[Iterable[Any]], Any]
) -> Waits[None]:
    yield from run.stream.send(run, tensors, unflatten)


@internal("StreamRecv")
def STREAM_RECV(*, run: RunContext, input: Input, Tout: tuple[DType, ...]) -> Waits[Mixed[Tout]]:
    """Give whether there is more input, and then the tensors of the value."""
    outputs: Sequence[Any] = yield from run.stream.recv(run, input)
    return outputs


def is_stream_op(node: Node) -> bool:
    return node.schema is STREAM_SEND or node.schema is STREAM_RECV


def is_client_terminated(node: Node) -> bool:
    """Whether a file's node is a Send or a Recv whose other end is meant to be the caller."""
    return node.schema.name in SENDS | RECVS and node.attrs["client_terminated"]


def stream_nodes(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The nodes whose other end is the caller. As in TensorFlow, a Send and its Recv still meet."""
    found = [
        n for n in nodes if is_stream_op(n) or n.schema.name in SENDS or n.schema.name in RECVS
    ]
    sent, received = ({key_of(n) for n in found if n.schema.name in ops} for ops in (SENDS, RECVS))
    met = sent & received
    return tuple(
        node
        for node in found
        if is_stream_op(node) or (is_client_terminated(node) and key_of(node) not in met)
    )
