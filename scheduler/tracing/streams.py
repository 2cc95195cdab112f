"""`scheduler.send` and `recv`: how traced code exchanges values with its caller as it runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from devices.dtypes import BOOL, STRING, Box
from devices.errors import invalid
from devices.kernels import Op
from scheduler.functions.values import OBJECT, Spec, copy_of
from scheduler.graph.nodes import Node, Output
from scheduler.ops.streams import STREAM_RECV, STREAM_SEND, Input
from scheduler.tracing import trees
from scheduler.tracing.boxing import as_edge
from scheduler.tracing.object_tracer import for_user
from scheduler.tracing.op_call import flat_specs
from scheduler.tracing.scope import at_users_line, current_scope, final_refusal
from scheduler.tracing.tensors import tracers_of
from scheduler.tracing.views import output_of


def send(value: Any) -> None:
    """In traced code, give a value to the caller's stream. It may be whatever a result may be.

    This waits if the caller is far behind in reading.
    """
    _require_a_place("scheduler.send")
    leaves, structure = trees.flatten(value)
    tensors = [output_of(as_edge(leaf)) for leaf in leaves]
    _add(STREAM_SEND, tensors, name="send", unflatten=partial(trees.unflatten, structure))


def recv(spec: Any) -> tuple[Any, Any]:
    """In traced code, wait for the caller's next value, and return `more, value`.

    `spec` is a Spec, or tuples, lists and dicts of them. After the caller's `send_eof()`, `more` is
    false and the value is zeros, with 0 for each size that is unknown. An object is None.
    """
    _require_a_place("scheduler.recv")
    with at_users_line():
        structure, specs = flat_specs(spec, "The argument of scheduler.recv")
    wanted = Input((structure, *specs), partial(_flatten, structure, specs), [*map(_zeros, specs)])
    node = _add(STREAM_RECV, [], name="recv", input=wanted, Tout=(BOOL, *(s.dtype for s in specs)))
    more, *leaves = tracers_of(node, [(), *(spec.shape for spec in specs)])
    return more, trees.unflatten(structure, [for_user(x, "The value of recv") for x in leaves])


def _require_a_place(what: str) -> None:
    scope = current_scope(what)
    scope.trace.ops.require_uncovered(what)
    if scope.is_differentiated:
        raise final_refusal(f"{what} has no gradient. Call it outside the differentiated function.")


def _add(op: Op, inputs: Sequence[Output], **attrs: Any) -> Node:
    scope = current_scope()
    node = scope.add(op, inputs, **attrs)
    scope.targets.append(node.name)
    return node


def _flatten(structure: trees.Structure, specs: Sequence[Spec], value: Any) -> list[Any]:
    if (leaves := trees.leaves_like(structure, value)) is None:
        raise invalid(f"The value for recv must be {trees.outline(structure)}, not {value!r:.80}.")
    pairs = zip(specs, leaves, strict=True)
    return [copy_of(spec.accept(leaf, "The value for recv")) for spec, leaf in pairs]


def _zeros(spec: Spec) -> Any:
    if spec == OBJECT:
        return Box(None)
    shape = [size or 0 for size in spec.shape or ()]
    zeros = np.full(shape, b"" if spec.dtype == STRING else 0, spec.dtype)
    zeros.flags.writeable = False  # Every run shares it.
    return zeros
