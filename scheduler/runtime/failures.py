"""Turn what went wrong in a run into what its caller should see."""

import traceback
from collections.abc import Iterable
from typing import Any

import trio

from devices.device import Device
from devices.errors import Code, Error
from scheduler.compiler.module import node_at
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Steps
from scheduler.ops.user import UsersException

# NumPy's own complaints about shapes, axes and indices are about a kernel's arguments.
_CODES: dict[type[BaseException], Code] = {
    MemoryError: Code.RESOURCE_EXHAUSTED,
    RecursionError: Code.RESOURCE_EXHAUSTED,
    ValueError: Code.INVALID_ARGUMENT,
    IndexError: Code.INVALID_ARGUMENT,
    TypeError: Code.INVALID_ARGUMENT,
    ArithmeticError: Code.INVALID_ARGUMENT,
    AttributeError: Code.INVALID_ARGUMENT,  # A resource or a variant of the wrong kind.
}


def explain(failure: BaseException, steps: Steps, device: Device) -> BaseException:
    """Turn a kernel's exception into an Error that names the node. The user's own gets a note."""
    frames = traceback.walk_tb(failure.__traceback__)
    nodes = [node for frame, line in frames if (node := node_at(frame, line))]
    node = nodes[-1] if nodes else waiting_node(steps)
    if isinstance(failure, UsersException):
        note = _located(Error(Code.UNKNOWN, "Raised by an op in a Trioflow run."), node, device)
        failure.exception.add_note(str(note))
        return failure.exception
    if not isinstance(failure, Exception):
        return failure
    if isinstance(failure, Error):
        error = failure
    else:
        code = next((c for kind, c in _CODES.items() if isinstance(failure, kind)), Code.INTERNAL)
        error = Error(code, " ".join(str(failure).split()) or type(failure).__name__)
    located = _located(error, node, device)
    located.__cause__ = failure.__cause__ if error is failure else failure
    return located.with_traceback(failure.__traceback__) if error is failure else located


def _located(error: Error, node: Node | None, device: Device) -> Error:
    return (node.blamed_for(error) if node else error).at(device=str(device.name))


def waiting_node(steps: Any) -> Node | None:
    """The node at which a suspended generator stands, in the innermost function that it called."""
    node = None
    while frame := getattr(steps, "gi_frame", None):
        node = node_at(frame, frame.f_lineno) or node
        steps = steps.gi_yieldfrom
    return node


def never_finishes(recvs: Iterable[Node | None]) -> Error:
    listed = sorted(
        f"{node.name!r} on {node.device} waits for {node.attrs['tensor_name']!r} "
        f"from {node.attrs['send_device']}"
        for node in recvs
        if node
    )
    more = f", and {len(listed) - 20} more" if listed[20:] else ""
    return Error(
        Code.FAILED_PRECONDITION,
        f"The run can never finish, as no Send will answer these Recvs: {'; '.join(listed[:20])}"
        f"{more}. Make each Send a target, and see that it does not itself wait for its Recv.",
    )


def sole_exception(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Pick the exception that a nursery's group stands for: a failure, or else the cancellation."""
    failures = (e for e in group.exceptions if not isinstance(e, trio.Cancelled))
    return next(failures, group.exceptions[0])
