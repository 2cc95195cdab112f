"""`scheduler.device`, `cond` and `while_loop`: where nodes run, whether, and how often."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, TypeVarTuple, cast

import numpy as np
from attrs import evolve

from devices.device import Device
from devices.device_set import spec_of
from devices.dtypes import BOOL, DType
from scheduler.functions.values import Spec
from scheduler.graph.nodes import Node, Output
from scheduler.passes.polling import polls_of
from scheduler.tracing import trees
from scheduler.tracing.boxing import as_edge, as_object
from scheduler.tracing.function import name_of_callable
from scheduler.tracing.mutations import call_branch
from scheduler.tracing.object_tracer import for_user, is_object
from scheduler.tracing.scope import (
    TraceScope,
    at_users_line,
    current_scope,
    entered,
    refusal,
    this_thread,
    users_line,
)
from scheduler.tracing.tensors import NUMERIC, as_tracer, common_dims, may_be_equal, parameter
from scheduler.tracing.tracer import Dims, Tracer, ValueForm, lowered
from scheduler.tracing.views import local_copy, output_of

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_OBEYS_DEVICES: dict[str, Any] = {"_lower_using_switch_merge": True}
_KINDS = "bifc"


@contextmanager
def device(name: str | Device) -> Iterator[None]:
    """Run what is traced in this block on a device, which the runtime must have.

    Blocks nest: what an inner name leaves out, it takes from the outer one.
    """
    with at_users_line():
        spec = spec_of(name)
    if (scope := this_thread.scope) is None:
        yield
        return
    outer = scope.device
    scope.device = evolve(spec, type=spec.type and spec.type.upper()).filled_from(outer)
    scope.trace.named_devices.setdefault(scope.device, users_line() or "")
    scope.trace.harmless_blocks += 1
    try:
        yield
    finally:
        scope.device = outer
        scope.trace.harmless_blocks -= 1


def cond(pred: Any, if_true: Callable[[*Ts], T], if_false: Callable[[*Ts], T], *operands: *Ts) -> T:
    """Branch at run time, as `if_true(*operands) if pred else if_false(*operands)` does.

    Both functions are traced, and must return the same structure, dtypes and shapes.
    """
    if this_thread.scope is None:
        return cast(T, _by_value((if_true if pred else if_false)(*_by_value(operands))))
    truth = _truth(pred, "The predicate of cond")
    then, then_tree = _branch(if_true, operands)
    other, other_tree = _branch(if_false, operands)
    then_tree, other_tree = (
        _with_objects(then, then_tree, other_tree),
        _with_objects(other, other_tree, then_tree),
    )
    then_leaves, structure = trees.flatten(then_tree)
    other_leaves = _leaves_like(structure, other_tree, "cond's if_false", "if_true returns")
    types = []
    for path, a, b in zip(trees.paths(structure), then_leaves, other_leaves, strict=True):
        if (joined := TracerType.of(a).join(TracerType.of(b))) is None:
            raise refusal(
                f"cond's branches must return the same dtypes and shapes, but if_true gives "
                f"{a.spec}{trees.at(path)} and if_false {b.spec}. Use astype or np.broadcast_to."
            )
        types.append(joined)
    results = [_outputs(then, then_leaves, types), _outputs(other, other_leaves, types)]
    captured = then.captures | other.captures
    node = add_call(
        ("If", "StatelessIf"),
        [output_of(truth), *map(current_scope().reach, captured)],
        (then, other),
        name="cond",
        then_branch=then.finish(results[0], captured),
        else_branch=other.finish(results[1], captured),
        Tout=tuple(type_.dtype for type_ in types),
        **_OBEYS_DEVICES,
    )
    return cast(T, trees.unflatten(structure, _results(node, types)))


def while_loop(cond: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """Loop at run time, as `while cond(state): state = body(state)` does, and return the state.

    The body must keep the state's structure, dtypes and shapes.
    """
    state = trees.map_leaves(lambda leaf: np.bool_(leaf) if type(leaf) is bool else leaf, state)
    if this_thread.scope is None:
        while cond(state := _by_value(state)):
            state = body(state)
        return state
    state, step, outputs, types = _trace_body(body, trees.map_leaves(as_edge, state))
    initial, structure = trees.flatten(state)
    with entered(_inner_scope(cond)) as test:
        truth = _truth(call_branch(cond, _state(structure, types)), "while_loop's condition")
        go_on = output_of(truth)
    captured = step.captures | test.captures
    scope = current_scope()
    node = add_call(
        ("While", "StatelessWhile"),
        [*_outputs(scope, initial, types), *map(scope.reach, captured)],
        (test, step),
        name="while",
        cond=test.finish([go_on], captured),
        body=step.finish([*outputs, *map(step.reach, captured)], captured),
        **_OBEYS_DEVICES,
    )
    return cast(T, trees.unflatten(structure, _results(node, types)))


def _trace_body(
    body: Callable[[Any], Any], initial: Any
) -> tuple[Any, TraceScope, list[Output], list["TracerType"]]:
    """Trace until the state's types hold: a Python number takes the dtype that the body gives."""
    leaves, structure = trees.flatten(initial)
    types = list(map(TracerType.of, leaves))
    while True:
        with entered(_inner_scope(body)) as step:
            returned = trees.map_leaves(_local_tracer, call_branch(body, _state(structure, types)))
        if (boxed := _with_objects(current_scope(), initial, returned)) is not initial:
            return _trace_body(body, boxed)
        returned = _with_objects(step, returned, initial)
        leaves = _leaves_like(structure, returned, "while_loop's body", "the state is")
        joined = []
        for path, type_, leaf in zip(trees.paths(structure), types, leaves, strict=True):
            if (both := type_.join(TracerType.of(leaf))) is None:
                raise refusal(
                    f"while_loop's body must keep the state's dtypes and shapes, but it takes "
                    f"{Spec(type_.dtype, type_.dims)}{trees.at(path)} and returns {leaf.spec}. "
                    "Start with the dtype and shape that the body gives."
                )
            joined.append(both)
        if joined == types:
            return initial, step, _outputs(step, leaves, types), types
        types = joined


def _with_objects(scope: TraceScope, tree: Any, other: Any) -> Any:
    """The tree, with an object made of whatever it has where the other has one, such as None."""
    structure = trees.shared(trees.flatten(tree)[1], trees.flatten(other)[1])
    ours, theirs = trees.leaves_like(structure, tree), trees.leaves_like(structure, other)
    pairs = [*zip(ours, theirs, strict=True)] if ours and theirs else []
    if not any(is_object(b) and not is_object(a) for a, b in pairs):
        return tree
    with entered(scope):
        return trees.unflatten(structure, [as_object(a) if is_object(b) else a for a, b in pairs])


class TracerType(NamedTuple):
    """What is known of a value that enters or leaves a branch, a loop or a gradient."""

    dtype: DType
    dims: Dims
    form: ValueForm | None  # WEAK, or None.

    @staticmethod
    def of(tracer: Tracer) -> "TracerType":
        weak = ValueForm.WEAK if tracer.form is ValueForm.WEAK else None
        return TracerType(tracer.dtype, tracer.dims, weak)

    def join(self, other: "TracerType") -> "TracerType | None":
        """The type of a value that has one or the other, if they are near enough."""
        if not may_be_equal(self.dims, other.dims):
            return None
        dims, form = common_dims(self.dims, other.dims), self.form and other.form
        for kept, converted in ((other, self), (self, other)):
            if converted.dtype == kept.dtype or converted._adapts_to(kept):
                return TracerType(kept.dtype, dims, form)
        return None

    def _adapts_to(self, other: "TracerType") -> bool:
        if not self.form or not {self.dtype, other.dtype} <= NUMERIC:
            return False
        kind = {"u": "i", "V": "f"}.get(other.dtype.kind, other.dtype.kind)
        if other.form and kind == self.dtype.kind:
            return False
        return _KINDS.index(self.dtype.kind) <= _KINDS.index(kind)


def add_call(
    ops: tuple[str, str], inputs: Sequence[Output], scopes: Sequence[TraceScope], /, **attrs: Any
) -> Node:
    """Add the stateful or the stateless op that calls these bodies, in order with their effects."""
    scope = current_scope()
    is_stateful = any(node.schema.stateful for s in scopes for node in s.nodes.values())
    shared = [thing for inner in scopes for thing in inner.last_uses]
    node = scope.add_in_order(shared, ops[0] if is_stateful else ops[1], inputs, **attrs)
    if any(inner.targets for inner in scopes) or polls_of(node):
        scope.targets.append(node.name)
    return node


def _by_value(tree: Any) -> Any:
    """Copy the arrays that enter or leave a branch or a loop's body. 0-d ones become scalars."""
    return trees.map_leaves(lambda x: x.copy("K")[()] if isinstance(x, np.ndarray) else x, tree)


def passed_in(leaf: Any) -> Any:
    """An operand as an inner scope gets it: arrays are passed by value."""
    return _local_tracer(leaf) if isinstance(leaf, Tracer | np.ndarray) else leaf


def _local_tracer(leaf: Any) -> Tracer:
    tracer = as_edge(leaf)
    return local_copy(tracer, TracerType.of(tracer).form)


def _inner_scope(function: Callable[..., Any]) -> TraceScope:
    if not callable(function):
        raise refusal(f"Branches, conditions and bodies are functions, not {function!r:.80}.")
    outer = current_scope()
    return TraceScope(f"{outer.name}/{name_of_callable(function)}", outer)


def _branch(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[TraceScope, Any]:
    with entered(_inner_scope(function)) as scope:
        returned = call_branch(function, *trees.map_leaves(passed_in, operands))
        return scope, trees.map_leaves(_local_tracer, returned)


def _state(structure: trees.Structure, types: Sequence[TracerType]) -> Any:
    leaves = [for_user(parameter("state", *type_), "This part of the state") for type_ in types]
    return trees.unflatten(structure, leaves)


def _truth(value: Any, what: str) -> Any:
    if is_object(value):
        bool(value)  # This raises, and says what to write.
    tracer = as_tracer(value)
    if tracer.dims is None:
        tracer = tracer.reshape(())
    if tracer.dims or tracer.dtype not in NUMERIC:
        raise refusal(
            f"{what} must be one truth value, not {tracer.spec}. "
            "Use np.any or np.all, or np.where to choose element by element."
        )
    return tracer.astype(BOOL)


def _leaves_like(structure: trees.Structure, tree: Any, who: str, model: str) -> list[Tracer]:
    leaves = trees.leaves_like(structure, tree)
    if leaves is None or not all(isinstance(leaf, Tracer) for leaf in leaves):
        raise refusal(
            f"{who} returns {trees.outline(trees.flatten(tree)[1])}, but {model} "
            f"{trees.outline(structure)}. They must have one structure."
        )
    return leaves


def _outputs(scope: TraceScope, leaves: list[Tracer], types: list[TracerType]) -> list[Output]:
    with entered(scope):
        pairs = zip(leaves, types, strict=True)
        return [output_of(lowered("convert", leaf, type_.dtype)) for leaf, type_ in pairs]


def _results(node: Node, types: Sequence[TracerType]) -> list[Any]:
    pairs = zip(node.outputs, types, strict=False)  # A loop also returns what it captured.
    tracers = (Tracer(current_scope(), output, *type_) for output, type_ in pairs)
    return [for_user(tracer, "This result of a branch or a loop") for tracer in tracers]
