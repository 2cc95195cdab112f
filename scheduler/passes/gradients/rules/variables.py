"""Reads of a resource variable, whose handle gets the gradient of its value."""

from devices.dtypes import FLOATS, RESOURCE, name_of
from devices.errors import Code, Error
from scheduler.passes.gradients.registry import Gradients, Step, gradient_dtype, rule
from scheduler.passes.gradients.rules.indexing import ungather, ungather_nd
from scheduler.passes.gradients.values import Expr, ops


@rule("ReadVariableOp")
def read(step: Step, handle: Expr) -> Gradients:
    return _for_a_handle(step.dy)


@rule("ResourceGather")
def gather(step: Step, handle: Expr, indices: Expr) -> Gradients:
    batch_dims: int = step.attrs["batch_dims"]
    axis = step.tape.literal(batch_dims) if batch_dims >= 0 else ops.Rank(indices) + batch_dims
    return ungather(_for_a_handle(step.dy), _shape(step, handle), indices, axis, batch_dims)


@rule("ResourceGatherNd")
def gather_nd(step: Step, handle: Expr, indices: Expr) -> Gradients:
    return ungather_nd(_for_a_handle(step.dy), _shape(step, handle), indices)


def _shape(step: Step, handle: Expr) -> Expr:
    """After the read, before which the variable may have had no value."""
    return ops.VariableShape(handle, after=[step.node.name])


def _for_a_handle(dy: Expr) -> Expr:
    if dy.dtype not in FLOATS:
        raise Error(
            Code.UNIMPLEMENTED,
            f"A handle's gradient is float32, which can't stand for a {name_of(dy.dtype)}. "
            "Read the variable outside the differentiated function, and pass its value in.",
        )
    return dy.astype(gradient_dtype(RESOURCE))
