"""The rules of calls, conditionals and loops.

None runs its callee again, since that may have waited, drawn random numbers or assigned. The
forward node is replaced by one that also gives the callee's residuals.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from devices.dtypes import VARIANT
from devices.shapes import UNKNOWN_SHAPE
from scheduler.graph.graph import Body, callees, with_callees
from scheduler.graph.nodes import Output
from scheduler.graph.structure import make_node
from scheduler.ops.calls import CALL_BY_NAME, PARTITIONED_CALLS, WHILES, is_plain_call
from scheduler.passes.check import match_dtypes
from scheduler.passes.gradients.bodies import once_per_body, split_callee
from scheduler.passes.gradients.dependence import after_iterating, bits, members, summary, union
from scheduler.passes.gradients.registry import Gradients, Step, gradient_dtype, rule
from scheduler.passes.gradients.values import Expr, Tape, body_of, call, ops
from scheduler.passes.gradients.zeros import cheap_zero, element_dtype

_CALLEE_ATTRS = ("branches", "else_branch", "f", "then_branch")
# Other private attrs count a node's inputs or outputs, which change.
_KEPT_ATTRS = ("_lower_using_switch_merge", "_noinline", "parallel_iterations")


@rule(CALL_BY_NAME.name, *PARTITIONED_CALLS, "RemoteCall")
@rule("If", "StatelessIf", "Case", "StatelessCase")
def call_one_of(step: Step, *inputs: Expr) -> Gradients:
    """Differentiate a call or a branch. The backward node picks its callee as the forward did."""
    node, bodies = step.node, list(callees(step.node))
    if is_plain_call(node) and (custom := bodies[0].custom_gradient):
        return _by_table(step, custom())
    selectors = inputs[: len(inputs) - len(bodies[0].input_dtypes)]
    seeded = members(bits(step.given))
    needed = union(summary(body)[result] for body in bodies for result in seeded)
    wrt = members(needed & bits(step.wanted[len(selectors) :]))
    lists = tuple(element_dtype(bodies, index) for index in wrt)

    def attrs_of(half: int) -> dict[str, Any]:
        changed = with_callees(node, lambda body: split_callee(body, wrt, seeded, lists)[half])
        functions = {name: changed.attrs[name] for name in _CALLEE_ATTRS if name in node.attrs}
        return {**functions, "Tout": next(callees(changed)).output_dtypes, **_kept_attrs(step)}

    op = "StatefulPartitionedCall" if is_plain_call(node) else node.op.removeprefix("Stateless")
    residuals = _replace_forward(step, op, inputs, attrs_of(0))
    dys = filter(None, step.given)
    gradients = step.tape.apply(op, *selectors, residuals, *dys, **attrs_of(1))
    return [*[None] * len(selectors), *_placed_at(wrt, gradients)]


def _by_table(step: Step, entry: Body) -> Gradients:
    inputs, dys = step.inputs, step.dys
    match_dtypes(entry, "take", entry.input_dtypes, [value.dtype for value in (*inputs, *dys)])
    match_dtypes(entry, "return", entry.output_dtypes, [gradient_dtype(x.dtype) for x in inputs])
    return call(step.tape, entry, [*inputs, *dys])


@rule(*WHILES)
def loop(step: Step, *state: Expr) -> Gradients:
    """Differentiate a While, which pushes each trip's residuals for a backward loop to pop."""
    cond, body = step.attrs["cond"], step.attrs["body"]
    sources = after_iterating(summary(body), [1 << index for index in range(len(state))])
    needed = union(sources[index] for index in members(bits(step.given)))
    carried = tuple(index for index in members(needed) if sources[index] & bits(step.wanted))
    lists = tuple(element_dtype([body], index) for index in carried)
    forward, backward = split_callee(body, carried, carried, lists)

    def attrs_of(cond: Body, body: Body) -> dict[str, Any]:
        shapes = (UNKNOWN_SHAPE,) * len(body.output_dtypes)  # TensorFlow would fix them otherwise.
        return {"cond": cond, "body": body, "output_shapes": shapes} | _kept_attrs(step)

    no_trips = ops.EmptyTensorList(step.tape.literal([]), -1, element_dtype=VARIANT)
    pushing = attrs_of(_with_spare_list(cond), _pushing(forward))
    trips = _replace_forward(step, "While", [*state, no_trips], pushing)
    ends = step.outputs
    dys = [step.given[i] or cheap_zero(ends[i], of) for i, of in zip(carried, lists, strict=True)]
    _, *gradients = step.tape.apply("While", trips, *dys, **attrs_of(*_popping(backward)))
    return _placed_at(carried, gradients)


@once_per_body
def _with_spare_list(cond: Body) -> Body:
    def test(tape: Tape, *state: Expr) -> Sequence[Expr]:
        return call(tape, cond, state[:-1])

    return body_of(f"{cond.name}_forward", (*cond.input_dtypes, VARIANT), test)


@once_per_body
def _pushing(forward: Body) -> Body:
    def trip(tape: Tape, *state: Expr) -> Sequence[Expr]:
        *results, residuals = call(tape, forward, state[:-1])
        return [*results, ops.TensorListPushBack(state[-1], residuals)]

    return body_of(f"{forward.name}_trip", (*forward.input_dtypes, VARIANT), trip)


@once_per_body
def _popping(backward: Body) -> tuple[Body, Body]:
    """The condition and the body of a backward loop."""

    def test(tape: Tape, trips: Expr, *dys: Expr) -> Sequence[Expr]:
        return [ops.TensorListLength(trips) > 0]

    def trip(tape: Tape, trips: Expr, *dys: Expr) -> Sequence[Expr]:
        popped = tape.apply("TensorListPopBack", trips, tape.literal([]), element_dtype=VARIANT)
        return [popped[0], *call(tape, backward, [popped[1], *dys])]

    return (
        body_of(f"{backward.name}_cond", backward.input_dtypes, test),
        body_of(f"{backward.name}_trip", backward.input_dtypes, trip),
    )


def _kept_attrs(step: Step) -> dict[str, Any]:
    return {name: step.node.attrs[name] for name in _KEPT_ATTRS if name in step.node.attrs}


def _replace_forward(step: Step, op: str, inputs: Sequence[Expr], attrs: Mapping[str, Any]) -> Expr:
    """Put a node with one more output in the forward node's place, and return that output."""
    old = step.node
    new = make_node(old.name, op, [x.output for x in inputs], [x.dtype for x in inputs], **attrs)
    step.tape.nodes[old.name] = evolve(
        old, op=op, inputs=new.inputs, attrs=new.attrs, schema=new.schema, dtypes=new.dtypes
    )
    return Expr(step.tape, Output(old.name, len(old.dtypes)))


def _placed_at(indices: Sequence[int], gradients: Sequence[Expr]) -> list[Expr | None]:
    by_index = dict(zip(indices, gradients, strict=True))
    return [by_index.get(index) for index in range(max(indices, default=-1) + 1)]
