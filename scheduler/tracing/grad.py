"""`scheduler.grad`: a traced function's gradient, by the rules for the ops that it lowers to."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from devices.dtypes import FLOATS
from devices.errors import invalid
from scheduler.functions.function import P
from scheduler.tracing import trees
from scheduler.tracing.control import TracerType, add_call, passed_in
from scheduler.tracing.function import TracedFunction, require_synchronous
from scheduler.tracing.scope import (
    TraceScope,
    at_users_line,
    call_users,
    current_scope,
    entered,
    refusal,
    this_thread,
)
from scheduler.tracing.tensors import as_tracer, constant, parameter, tracers_of
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.traces import TraceCache, cache_of
from scheduler.tracing.views import output_of

Argnums = int | tuple[int, ...]


def grad(f: Callable[P, Any], argnums: int | Sequence[int] = 0) -> TracedFunction[P, Any]:
    """Make the function that gives the gradient of `f`, which must return a float scalar.

    The gradient has the structure of argument `argnums`. Several numbers give a tuple.
    """
    require_synchronous(f, "scheduler.grad")
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else argnums
    if not all(type(number) is int for number in _listed(numbers)):
        raise invalid(f"argnums is an argument's position, or a tuple of them, not {argnums!r}.")
    if this_thread.scope is not None:
        return Gradient(f, TraceCache(), numbers)
    if isinstance(f, MethodType):
        cache = cache_of(f.__self__, (f.__func__, numbers))
    else:
        cache = cache_of(f._cache if isinstance(f, TracedFunction) else f, numbers)
    return Gradient(f, cache, numbers)


def _listed(argnums: Argnums) -> tuple[int, ...]:
    return argnums if isinstance(argnums, tuple) else (argnums,)


class Gradient(TracedFunction[P, Any]):
    """A function that `scheduler.grad` has made."""

    def __init__(self, f: Callable[P, Any], cache: TraceCache, argnums: Argnums) -> None:
        super().__init__(f, cache)
        self._of, self.name = self.name, f"grad_{self.name}"
        self.__name__ = self.name
        self._argnums = argnums

    def _around(self, function: Callable[..., Any], cache: TraceCache | None = None) -> Any:
        return Gradient(function, cache or TraceCache(), self._argnums)

    def _apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from scheduler.passes.gradients import gradient  # With all its rules, it is slow to load.

        outer = current_scope("A gradient")
        positions = self._positions(len(args))
        leaves, structure = trees.flatten(tuple(args[position] for position in positions))
        xs = [self._variable(leaf) for leaf in leaves]
        with entered(TraceScope(self._of, outer)) as inner:
            inner.is_differentiated = True
            own = [parameter("x", *TracerType.of(x)) for x in xs]
            given = dict(zip(positions, trees.unflatten(structure, own), strict=True))
            arguments = [
                given[position] if position in given else trees.map_leaves(_passed_in, argument)
                for position, argument in enumerate(args)
            ]
            y = self._scalar(
                call_users(function, *arguments, **trees.map_leaves(_passed_in, kwargs))
            )
            result = output_of(y)
        with at_users_line():
            body = gradient(inner.finish([result], inner.captures), tuple(range(len(xs))))
            outer.trace.size += len(body.graph.nodes)  # Building it reports a missing gradient.
        seed = output_of(constant(np.ones((), y.dtype)))
        node = add_call(
            ("StatefulPartitionedCall", "PartitionedCall"),
            [*map(output_of, xs), *map(outer.reach, inner.captures), seed],
            [inner],
            name=self.name,
            f=body,
            Tout=body.output_dtypes,
        )
        gradients = trees.unflatten(structure, tracers_of(node, [x.dims for x in xs]))
        return gradients if isinstance(self._argnums, tuple) else gradients[0]

    def _positions(self, count: int) -> list[int]:
        numbers = _listed(self._argnums)
        positions = [number % count for number in numbers if -count <= number < count]
        if len(set(positions)) < len(numbers):
            raise refusal(
                f"argnums={self._argnums} must name distinct positional arguments of "
                f"{self._of!r}, which got {count}."
            )
        return positions

    def _variable(self, leaf: Any) -> Tracer:
        x: Tracer = as_tracer(leaf)
        if x.dtype not in FLOATS:
            raise refusal(
                f"grad differentiates with respect to floats, but {self._of!r} got {x.spec}. "
                "Convert it with astype, or name another argument with argnums."
            )
        return x

    def _scalar(self, returned: Any) -> Tracer:
        leaves, structure = trees.flatten(returned)
        got = trees.outline(structure)
        if structure is trees.LEAF:
            y: Tracer = as_tracer(leaves[0])
            if y.dtype in FLOATS and not y.dims:
                return y if y.dims == () else y.reshape(())
            got = str(y.spec)
        raise refusal(
            f"grad needs a function that returns one float scalar, but {self._of!r} returns "
            f"{got}. Sum it, or pick one element."
        )


def _passed_in(leaf: Any) -> Any:
    """Pass an argument in. A constant array stays one, so that the function can read its values."""
    return leaf if isinstance(leaf, np.ndarray) else passed_in(leaf)
