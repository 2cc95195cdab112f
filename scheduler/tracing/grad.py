"""`scheduler.grad`: a traced function's gradient, by the rules for the ops that it lowers to."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from devices.dtypes import FLOATS
from devices.errors import invalid
from scheduler.functions.function import P, R
from scheduler.tracing import trees
from scheduler.tracing.control import TracerType, add_call, passed_in
from scheduler.tracing.function import TracedFunction, require_synchronous
from scheduler.tracing.object_tracer import for_user, is_object, unwrapped
from scheduler.tracing.objects import is_immutable
from scheduler.tracing.scope import (
    TraceScope,
    at_users_line,
    call_users,
    current_scope,
    entered,
    refusal,
    this_thread,
)
from scheduler.tracing.tensors import as_tracer, constant, emit, parameter, tracers_of
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.traces import TraceCache, cache_of
from scheduler.tracing.views import local_copy, output_of

Argnums = int | tuple[int, ...]
T = TypeVar("T")


class _Options(NamedTuple):
    argnums: Argnums
    has_aux: bool
    gives_value: bool

    @property
    def name(self) -> str:
        return "value_and_grad" if self.gives_value else "grad"


def grad(
    f: Callable[P, Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> TracedFunction[P, Any]:
    """Make the function that gives the gradient of `f`, which must return a float scalar.

    The gradient has the structure of argument `argnums`. Several numbers give a tuple.
    With `has_aux`, `f` returns `(scalar, aux)`, and the new function `(gradient, aux)`.
    """
    return _differentiated(f, argnums, has_aux, gives_value=False)


def value_and_grad(
    f: Callable[P, R], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> TracedFunction[P, tuple[R, Any]]:
    """Make the function that gives what `f` returns and its gradient, and runs `f` only once.

    The options are those of `grad`. With `has_aux`, it gives `((scalar, aux), gradient)`.
    """
    return _differentiated(f, argnums, has_aux, gives_value=True)


def stop_gradient(x: T) -> T:
    """Give a copy of an array, or of a tree of them, that counts as a constant in any gradient."""

    def stopped(leaf: Any) -> Any:
        if is_object(leaf):  # An op's Python object has no gradient.
            return leaf
        if isinstance(leaf, Tracer):
            value = emit("StopGradient", leaf, dims=leaf.dims)
            return local_copy(value, leaf.form)
        if isinstance(leaf, np.ndarray):
            return leaf.copy("K")
        if not is_immutable(leaf):  # It may hold arrays, whose gradients would then pass.
            raise refusal(
                f"stop_gradient takes arrays and numbers, in tuples, lists and dicts, but got a "
                f"{type(leaf).__name__}. Apply it to the arrays themselves."
            )
        return leaf

    return cast(T, trees.map_leaves(stopped, x))


def _differentiated(
    f: Callable[P, Any], argnums: int | Sequence[int], has_aux: bool, *, gives_value: bool
) -> TracedFunction[P, Any]:
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else argnums
    options = _Options(numbers, bool(has_aux), gives_value)
    require_synchronous(f, f"scheduler.{options.name}")
    if not all(type(number) is int for number in _listed(numbers)):
        raise invalid(f"argnums is an argument's position, or a tuple of them, not {argnums!r}.")
    if this_thread.scope is not None:
        return Gradient(f, TraceCache(), options)
    if isinstance(f, MethodType):
        cache = cache_of(f.__self__, (f.__func__, options))
    else:
        cache = cache_of(f._cache if isinstance(f, TracedFunction) else f, options)
    return Gradient(f, cache, options)


def _listed(argnums: Argnums) -> tuple[int, ...]:
    return argnums if isinstance(argnums, tuple) else (argnums,)


class Gradient(TracedFunction[P, Any]):
    """A function that `scheduler.grad` or `scheduler.value_and_grad` has made."""

    def __init__(self, f: Callable[P, Any], cache: TraceCache, options: _Options) -> None:
        super().__init__(f, cache)
        self._of, self.name = self.name, f"{options.name}_{self.name}"
        self.__name__ = self.name
        self._options = options

    def _around(self, function: Callable[..., Any], cache: TraceCache | None = None) -> Any:
        return Gradient(function, cache or TraceCache(), self._options)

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
            y, aux = self._split(
                call_users(function, *arguments, **trees.map_leaves(_passed_in, kwargs))
            )
            returned, returned_structure = trees.flatten(trees.map_leaves(unwrapped, (y, aux)))
            tracers = [leaf for leaf in returned if isinstance(leaf, Tracer)]
            results = [*map(output_of, tracers)]
        argnums, has_aux, gives_value = self._options
        with at_users_line():
            forward = inner.finish(results, inner.captures)
            body = gradient(forward, tuple(range(len(xs))), has_aux or gives_value)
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
        kept = tracers if has_aux or gives_value else []
        outputs = tracers_of(node, [x.dims for x in (*kept, *xs)])
        gradients = trees.unflatten(structure, outputs[len(kept) :])
        gradients = gradients if isinstance(argnums, tuple) else gradients[0]
        if not kept:
            return gradients
        copies = map(local_copy, outputs, (TracerType.of(tracer).form for tracer in kept))
        values = (for_user(tracer, f"This result of {self._of!r}") for tracer in copies)
        y, aux = trees.unflatten(
            returned_structure, [next(values) if isinstance(x, Tracer) else x for x in returned]
        )
        if not gives_value:
            return gradients, aux
        return (y, aux) if has_aux else y, gradients

    def _positions(self, count: int) -> list[int]:
        numbers = _listed(self._options.argnums)
        positions = [number % count for number in numbers if -count <= number < count]
        if len(set(positions)) < len(numbers):
            raise refusal(
                f"argnums={self._options.argnums} must name distinct positional arguments of "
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

    def _split(self, returned: Any) -> tuple[Tracer, Any]:
        """Tell the scalar that is differentiated from the auxiliary results, if there are any."""
        if not self._options.has_aux:
            return self._scalar(returned), None
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise refusal(
                f"has_aux=True needs a function that returns a pair (scalar, aux), but "
                f"{self._of!r} returns {trees.outline(trees.flatten(returned)[1])}."
            )
        return self._scalar(returned[0]), returned[1]

    def _scalar(self, returned: Any) -> Tracer:
        leaves, structure = trees.flatten(returned)
        got = trees.outline(structure)
        if structure is trees.LEAF:
            y: Tracer = as_tracer(leaves[0])
            if y.dtype in FLOATS and not y.dims:
                return y if y.dims == () else y.reshape(())
            got = str(y.spec)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and not self._options.has_aux
        advice = "Pass has_aux=True." if is_pair else "Sum it, or pick one element."
        raise refusal(
            f"grad needs a function that returns one float scalar, but {self._of!r} returns "
            f"{got}. {advice}"
        )


def _passed_in(leaf: Any) -> Any:
    """Pass an argument in. A constant array stays one, so that the function can read its values."""
    return leaf if isinstance(leaf, np.ndarray) else passed_in(leaf)
