"""Declare that one call of NumPy can stand in for a lowering. `ops/composites.py` says how."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any

from devices.dtypes import BFLOAT16, INEXACT, STRING
from scheduler.graph.outline import standalone
from scheduler.graph.traversal import ancestors
from scheduler.ops.composites import COMPOSITE, Composite
from scheduler.tracing.lowering.primitives import Tensor
from scheduler.tracing.scope import current_scope
from scheduler.tracing.tensors import tracers_of
from scheduler.tracing.views import output_of

Lowering = Callable[..., Any]

_FOREIGN = frozenset({BFLOAT16, STRING})  # NumPy's functions don't treat these as the ops do.


def stands_for(
    function: Callable[..., Any], name: str | None = None, *, fuses: bool = False
) -> Callable[[Lowering], Lowering]:
    """Have a run call `function` in place of the ops that the decorated lowering makes.

    Both take arrays by position and hashable settings by keyword, and give an array or a tuple of
    them. The lowering uses no other tracer. The function writes to no input, and gives no warning.
    """

    def decorate(lowering: Lowering) -> Lowering:
        @wraps(lowering)
        def lower(*arrays: Tensor, **settings: Hashable) -> Any:
            scope, inputs = current_scope(), [*map(output_of, arrays)]
            start = len(scope.trace.log)
            returned = lowering(*arrays, **settings)
            results = returned if isinstance(returned, tuple) else (returned,)
            outputs = [*map(output_of, results)]
            made = ancestors(scope.trace.log[start:], (output.node for output in outputs))
            group = [node for node in made if node.inputs]
            is_one_op = [node.inputs for node in group] == [
                tuple(inputs)
            ]  # Whose kernel is as quick.
            if not group or is_one_op or not _can_be_replaced(arrays, results):
                return returned
            label = name or function.__name__
            composite = Composite(
                f"np.{label}",
                function,
                tuple(settings.items()),
                standalone(label, group, inputs, outputs, scope.nodes),
                tuple(tuple(1 if n is None else n for n in y.dims or ()) for y in results),
                fuses,
            )
            attrs: dict[str, Any] = {COMPOSITE: composite}
            marker = scope.add(
                "IdentityN", [*outputs, *inputs], name=label.replace(".", "_"), **attrs
            )
            marked = tracers_of(marker, [x.dims for x in (*results, *arrays)])[: len(results)]
            return tuple(marked) if isinstance(returned, tuple) else marked[0]

        return lower

    return decorate


def _can_be_replaced(arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    if current_scope().is_differentiated and any(y.dtype in INEXACT for y in results):
        return False  # The gradient reads what the ops compute, so they must run anyway.
    if all(x.dims == () for x in (*arrays, *results)):
        return False  # Passes follow the arithmetic on sizes and counters.
    return _FOREIGN.isdisjoint(x.dtype for x in arrays)
