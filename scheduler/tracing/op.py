"""`@scheduler.op`: the user's own Python, async or not, as one node of a graph."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, Self, overload

import numpy as np
from attrs import evolve

from devices.dtypes import Box
from devices.errors import invalid
from scheduler.functions.function import P, needs_a_runtime
from scheduler.functions.values import OBJECT
from scheduler.ops.user import supplied_ops
from scheduler.tracing import trees
from scheduler.tracing.boxing import as_edge, as_object, is_tensor
from scheduler.tracing.forms import FORM_DTYPE, ScalarForms, form_of, forms_at_run, in_form
from scheduler.tracing.function import Q
from scheduler.tracing.object_tracer import ObjectTracer, for_user, is_object
from scheduler.tracing.op_call import Key, NamedOp, OpCall, OpDefinition, flat_specs, specs_of
from scheduler.tracing.op_tracker import use_of_objects
from scheduler.tracing.proxies import Proxy
from scheduler.tracing.scope import (
    TraceScope,
    at_users_line,
    current_scope,
    located,
    refusal,
    this_thread,
)
from scheduler.tracing.shared_objects import USE
from scheduler.tracing.tensors import as_tensor, tracers_of
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import output_of

_TRACED = (Tracer, ObjectTracer, np.ndarray)


@overload
def op(
    function: Callable[Q, Any],
    /,
    *,
    returns: Any = ...,
    name: str | None = ...,
    rowwise: bool = ...,
) -> "UserOp[Q]": ...
@overload
def op(
    *, returns: Any = ..., name: str | None = ..., rowwise: bool = ...
) -> Callable[[Callable[Q, Any]], "UserOp[Q]"]: ...
def op(
    function: Any = ..., /, *, returns: Any = OBJECT, name: str | None = None, rowwise: bool = False
) -> Any:
    """Make a function, async or not, an op that traced functions call at each run.

    `returns` is a Spec, a tree of Specs, or a function from the arguments' Specs to one. Without
    it the op is a Python stage, whose result is any object and passes on untouched.
    With `name`, loaded graphs that have an op of that name use this function for it.
    `rowwise` says that each row of its results depends only on that row of its arguments.
    """
    if not callable(returns):
        flat_specs(returns, "returns")
    if name is not None and not isinstance(name, str):
        raise invalid(f"An op's name is a string, not {name!r:.80}.")

    def declare(function: Callable[Q, Any]) -> UserOp[Q]:
        if not callable(function):
            raise invalid(f"scheduler.op takes a function, not {function!r:.80}.")
        user_op = UserOp[Q](OpDefinition(function, returns, name, bool(rowwise)))
        if name is not None:
            supplied_ops[name] = NamedOp(user_op._definition)
        return user_op

    return declare if function is ... else declare(function)


class UserOp(Generic[P]):
    """A function declared with `scheduler.op`. Its result has the types that `returns` gives."""

    def __init__(self, definition: OpDefinition) -> None:
        update_wrapper(self, definition.function, updated=())
        self._definition = definition
        self.name = self._definition.name
        self._is_local = this_thread.scope is not None  # If so, it may hold what the trace made.

    def __repr__(self) -> str:
        return f"<op {self.name!r}>"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "UserOp[Concatenate[Any, Q]]", instance: object, owner: type | None = None
    ) -> "UserOp[Q]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> "UserOp":
        if instance is None:
            return self
        method = MethodType(self._definition.function, instance)
        return UserOp(self._definition.with_code(method, self._definition.returns))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Add the op to the current trace, or outside any traced function just call it."""
        if this_thread.scope is None and not this_thread.is_eager:
            return self._definition.function(*args, **kwargs)
        with at_users_line():
            leaves, call = self._bind(args, kwargs)
            if this_thread.scope is not None:
                return self._add_node(call, leaves)
        if self._definition.is_async:
            raise located(needs_a_runtime(f"The async op {self.name!r}"))
        if self._definition.returns is OBJECT:
            return self._definition.function(*args, **kwargs)
        inputs = [
            as_tensor(leaf, "An argument") if is_tensor(leaf) else Box(leaf) for leaf in leaves
        ]
        structure, _ = call.results(specs_of(inputs))
        returned = call.call(leaves)
        outputs = call.accept(inputs, returned)
        forms = map(form_of, trees.leaves_like(structure, returned) or ())
        return trees.unflatten(structure, map(in_form, outputs, forms))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], OpCall]:
        """Split a call into the leaves that are tensors, and what is passed as it is."""
        op = self._definition
        try:
            bound = op.signature.bind(*args, **kwargs)
        except TypeError as why:
            raise refusal(f"Cannot call the op {self.name}{op.signature}: {why}.") from None
        given: dict[Key, Any] = dict([*enumerate(bound.args), *bound.kwargs.items()])
        scope = this_thread.scope
        as_they_are, lasting = self._prepare(given, scope) if scope else (set(), set())
        as_they_are |= {key for key, x in given.items() if _is_passed_as_it_is(key, x)}
        objects = {n: given[n] for n in range(len(bound.args)) if n in as_they_are}
        settings = {name: given[name] for name in bound.kwargs if name in as_they_are}
        args = tuple(None if n in objects else given[n] for n in range(len(bound.args)))
        keywords = {name: given[name] for name in bound.kwargs if name not in settings}
        leaves, structure = trees.flatten((args, keywords))
        if scope is None:
            return leaves, OpCall(op, structure, settings, objects)
        made: list[Any] = []
        with_originals = scope.trace.ops.with_originals
        settings = {name: with_originals(value, made) for name, value in settings.items()}
        objects = {position: with_originals(value, made) for position, value in objects.items()}
        function = with_originals(op.function, made if self._is_local else [])
        returns = with_originals(op.returns, [])
        if function is not op.function or returns is not op.returns:
            op = op.with_code(function, returns)
        snapshot = scope.trace.ops.snapshot(made)
        return leaves, OpCall(op, structure, settings, objects, snapshot, lasting - as_they_are)

    def _prepare(self, given: dict[Key, Any], scope: TraceScope) -> tuple[set[Key], set[Key]]:
        """Find the captured containers that a stage gets as they are, and what is read later.

        Any other object that was made for a stage is replaced in `given`, so that each run has its
        own, which the stage may change and pass on.
        """
        ops, is_stage = scope.trace.ops, self._definition.returns is OBJECT
        for value in given.values():
            if is_stage or any(map(is_object, trees.flatten(value)[0])):
                scope.trace.given_to_stages.add(id(value))
        made = {key: ids for key, value in given.items() if (ids := ops.mutables_in([value]))}
        read_later = ops.read_later() if made else set()
        lasting = {key for key in made if not read_later.isdisjoint(made[key])}
        if not is_stage:
            return set(), lasting
        for key in [key for key in made if key not in lasting]:
            given[key] = trees.map_leaves(
                lambda leaf: as_object(leaf) if ops.mutables_in([leaf]) else leaf, given[key]
            )
        containers = (key for key, value in given.items() if type(value) in (list, dict))
        return {key for key in containers if ops.is_users(given[key])}, lasting

    def _add_node(self, call: OpCall, leaves: Sequence[Any]) -> Any:
        scope = current_scope()
        scope.trace.ops.require_uncovered(f"The op {self.name!r}")
        inputs = [as_object(x) if isinstance(x, Enum) else as_edge(x) for x in leaves]
        structure, specs = results = call.results([tracer.spec for tracer in inputs])
        if all(tracer.is_static for tracer in inputs):
            call.known_results = results
        call.forms = ScalarForms.of(leaves, specs)
        added = (FORM_DTYPE,) * len(call.forms.reported)
        operands = [*map(output_of, (*inputs, *forms_at_run(inputs)))]
        dtypes, objects = (*call.fix_dtypes(specs), *added), [*filter(is_object, inputs)]
        use = use_of_objects(call.function, self._definition.is_async) if objects else None
        node = scope.add_user_op(call.code(), operands, dtypes, **{USE: use} if use else {})
        # In another process it changes a copy, so whatever follows must be given that one.
        for x in (x for x in objects if use and use.changes and x.scope is scope):
            x.output = scope.add("Snapshot", [output_of(x)], after=[node.name]).outputs[0]
        scope.nodes[node.name] = evolve(node, op=self._definition.given_name or node.op)
        scope.trace.ops.add(self.name, call.function, node.name)
        outputs = tracers_of(node, [*(spec.shape for spec in specs), *(() for _ in added)])
        for number, form in zip(call.forms.reported, outputs[len(specs) :], strict=True):
            outputs[number].form_at_run = form
        label = f"The result of the op {self.name!r}"
        return trees.unflatten(structure, [for_user(output, label) for output in outputs])


def _is_passed_as_it_is(key: Key, argument: Any) -> bool:
    """Whether no tensor could stand for an argument, such as a connection or an enum.

    A keyword-only one is a setting unless it holds an array or a traced value.
    """
    leaves, cls = trees.flatten(argument)[0], type(argument)
    if cls is Proxy:
        return True
    if any(type(leaf) in _TRACED for leaf in leaves):
        return False
    return type(key) is str or not all(
        is_tensor(leaf) and not isinstance(leaf, Enum) for leaf in leaves
    )
