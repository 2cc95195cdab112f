"""The functions that are derived from a function: its gradient, and its two halves."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, TypeVar, cast

from attrs import evolve

from devices.dtypes import VARIANT, DType
from devices.errors import Code, Error
from devices.names import ANYWHERE
from devices.shapes import UNKNOWN_SHAPE
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Body, Graph, reachable
from scheduler.graph.nodes import Output
from scheduler.graph.outline import free_values
from scheduler.passes.gradients.registry import gradient_dtype
from scheduler.passes.gradients.values import Expr, Tape, body_of, call
from scheduler.passes.gradients.walk import backpropagate
from scheduler.passes.gradients.zeros import cheap_zero
from scheduler.passes.inline import inline
from scheduler.passes.rewrite import rewrite
from scheduler.passes.simplify import merge_duplicates

F = TypeVar("F", bound=Callable[..., Any])

MAX_REPEATED_NODES = 500  # This is below the optimizer's, as each remaining callee gets as many.

# Each order multiplies the nodes, and a function that holds its own gradient has no last one.
MAX_PENDING_GRADIENTS = 8
_pending = ContextVar("pending gradients", default=0)


def once_per_body(derive: F) -> F:
    """Remember a function's results on the body that is its first argument, and no longer."""

    @wraps(derive)
    def remembered(body: Body, *arguments: Any) -> Any:
        key = (derive, *arguments)
        return body.derived.get(key) or body.derived.setdefault(key, derive(body, *arguments))

    return cast(F, remembered)


@once_per_body
def gradient(body: Body, wrt: tuple[int, ...], is_of_first: bool = False) -> Body:
    """A function from `body`'s arguments and its results' gradients to those of the ones in `wrt`.

    With `is_of_first`, it takes only the first result's gradient, and gives `body`'s results first.

    It runs `body` once, effects included. Its `graph` raises if an op that has no gradient lies
    on a path from one of those arguments to a result, in any callee too.
    """
    seeded = range(1 if is_of_first else len(body.output_dtypes))

    def build() -> Graph:
        if _pending.get() == MAX_PENDING_GRADIENTS:
            raise Error(
                Code.RESOURCE_EXHAUSTED,
                f"SymbolicGradients nest more than {MAX_PENDING_GRADIENTS} deep. A function can't "
                "be differentiated if it holds its own gradient: put that in the gradient table.",
                function=body.name,
            )
        token = _pending.set(_pending.get() + 1)
        try:
            graph = _with_gradients(body, wrt, seeded, [None] * len(wrt), returns=is_of_first)
            # Halves are built lazily, so that recursion ends, but their faults are this graph's.
            list(reachable(graph, graph_of=lambda f: graph if f is derived else f.graph))
        finally:
            _pending.reset(token)
        return evolve(graph, name=derived.name)

    inputs = (*body.input_dtypes, *(gradient_dtype(body.output_dtypes[index]) for index in seeded))
    dxs = tuple(gradient_dtype(body.input_dtypes[index]) for index in wrt)
    outputs = (*body.output_dtypes, *dxs) if is_of_first else dxs
    derived = Body(f"{body.name}_gradient", inputs, outputs, build, body.noinline)
    return derived


@once_per_body
def split_callee(
    body: Body, wrt: tuple[int, ...], seeded: tuple[int, ...], lists: tuple[DType | None, ...]
) -> tuple[Body, Body]:
    """A callee in two parts, so that its gradient can come later without running it again.

    The forward one has one more result: an Optional of the residuals, the tensors that the other
    needs. The backward one maps that Optional and the gradients of the results in `seeded` to
    those of the arguments in `wrt`. `lists` has the element dtypes of any of those that are lists.
    """

    @cache
    def graphs() -> tuple[Graph, Graph]:
        return _cut(_with_gradients(body, wrt, seeded, lists, returns=True), body)

    dys = (gradient_dtype(body.output_dtypes[index]) for index in seeded)
    dxs = tuple(gradient_dtype(body.input_dtypes[index]) for index in wrt)
    results = (*body.output_dtypes, VARIANT)
    return (
        Body(
            f"{body.name}_forward", body.input_dtypes, results, lambda: graphs()[0], body.noinline
        ),
        Body(f"{body.name}_backward", (VARIANT, *dys), dxs, lambda: graphs()[1], body.noinline),
    )


def _with_gradients(
    body: Body,
    wrt: Sequence[int],
    seeded: Sequence[int],
    lists: Sequence[DType | None],
    *,
    returns: bool,
) -> Graph:
    """The graph from arguments and some results' gradients to gradients, and results if asked."""
    graph = _flattened(body)
    tape = Tape(body.name)
    arguments, results = tape.copy(graph), tape.values(graph.results)
    seeds = [(results[i], tape.argument(gradient_dtype(results[i].dtype), "dy")) for i in seeded]
    varied = [arguments[index] for index in wrt]
    gradients = backpropagate(tape, graph.nodes[len(arguments) : -1], varied, seeds)
    tape.device, tape.origin = ANYWHERE, None
    filled = [dx or cheap_zero(x, of) for x, dx, of in zip(varied, gradients, lists, strict=True)]
    # Effects run even if no gradient needs them: they may call out, or draw random numbers.
    effects = [n.name for n in graph.nodes[len(arguments) : -1] if not n.schema.is_pure]
    outputs = [value.output for value in (*(results if returns else ()), *filled)]
    return rewrite(tape.finish(outputs, [*graph.targets, *effects]), merge_duplicates())


def _flattened(body: Body) -> Graph:
    """Inline a body's calls, which keeps residuals out of Optionals and on their own devices."""
    if body.custom_gradient:
        return body_of(body.name, body.input_dtypes, lambda tape, *xs: call(tape, body, xs)).graph
    return inline(
        body.graph, budget=MAX_REPEATED_NODES, unless=lambda f: f.custom_gradient is not None
    )


def _cut(whole: Graph, body: Body) -> tuple[Graph, Graph]:
    """Split a gradient's graph. What needs no gradient runs forward, so less is kept for later."""
    arguments, results = len(body.input_dtypes), len(body.output_dtypes)
    late = set(whole.parameters[arguments:])
    for node in whole.nodes[:-1]:
        if not late.isdisjoint(node.predecessors):
            late.add(node.name)
    early, later = (
        [n for n in whole.nodes[:-1] if (n.name in late) is side] for side in (False, True)
    )
    crossing = free_values(later, whole.results[results:])
    residuals = [output for output in crossing if whole[output.node].op != "Const"]

    forward = Tape(f"{body.name}_forward")
    forward.copy(Graph(whole.name, (*early, whole.nodes[-1]), whole.parameters[:arguments]))
    (saved,) = forward.apply(
        "OptionalFromValue" if residuals else "OptionalNone", *forward.values(residuals)
    )

    backward = Tape(f"{body.name}_backward")
    dtypes = [whole.dtype(output) for output in residuals]
    restored = unpack(backward.argument(VARIANT, "residuals"), dtypes)
    moved = {old: new.output for old, new in zip(residuals, restored, strict=True)}
    for name in whole.parameters[arguments:]:
        moved[Output(name)] = backward.parameter(name, whole[name].dtypes[0])
    constants = [whole[output.node] for output in crossing if output not in moved]
    for node in (*constants, *(node for node in later if Output(node.name) not in moved)):
        # Any control inputs are forward nodes, which have all run.
        moved |= zip(node.outputs, backward.add(rewired(node, moved, ())).outputs, strict=True)
    return (
        forward.finish([*whole.results[:results], saved.output], whole.targets),
        backward.finish([moved[output] for output in whole.results[results:]]),
    )


def unpack(optional: Expr, dtypes: Sequence[DType]) -> list[Expr]:
    if not dtypes:
        return []
    attrs = {"output_types": tuple(dtypes), "output_shapes": (UNKNOWN_SHAPE,) * len(dtypes)}
    return optional.tape.apply("OptionalGetValue", optional, **attrs)
