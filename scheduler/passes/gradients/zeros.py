"""Zero gradients for lists, in constant time.

ZerosLike visits every element, so in a loop it would take quadratic time. A list with no element
set reads as zeros too, but making one takes the elements' dtype, which an edge does not carry.
"""

from collections.abc import Sequence

from devices.dtypes import INEXACT, INT32, VARIANT, DType
from devices.kernels import Trait
from scheduler.graph.graph import Body, callees
from scheduler.graph.nodes import Output
from scheduler.passes.gradients.registry import zero_gradient
from scheduler.passes.gradients.values import Expr, ops


def cheap_zero(value: Expr, element_dtype: DType | None) -> Expr:
    """A zero gradient for any value, which is a list if it has an `element_dtype`."""
    if element_dtype not in INEXACT:
        return zero_gradient(value)
    shape = ops.TensorListElementShape(value, shape_type=INT32)
    return ops.TensorListReserve(shape, ops.TensorListLength(value), element_dtype=element_dtype)


def element_dtype(bodies: Sequence[Body], index: int) -> DType | None:
    """What the list that is these functions' argument `index` holds, if an op in them tells."""
    pending = [(body, index) for body in bodies if body.input_dtypes[index] == VARIANT]
    seen = set(pending)
    for body, position in pending:  # The list grows as it is walked.
        aliases = {Output(body.graph.parameters[position])}
        for node in body.graph.nodes:
            for slot in (slot for slot, output in enumerate(node.inputs) if output in aliases):
                if slot == 0 and (dtype := node.attrs.get("element_dtype")) is not None:
                    return dtype  # type: ignore[no-any-return]
                if node.has(Trait.FORWARDS):
                    aliases.add(Output(node.name, slot))
                for callee in callees(node):
                    place = (callee, slot - len(node.inputs) + len(callee.input_dtypes))
                    if place[1] >= 0 and place not in seen:
                        seen.add(place)
                        pending.append(place)
    return None
