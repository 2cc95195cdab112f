"""The walk from results back to the tensors that are varied."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from devices.errors import Error
from scheduler.graph.nodes import Node, Output
from scheduler.passes.gradients.dependence import spread
from scheduler.passes.gradients.registry import DIFFERENTIABLE, Gradients, Step, require_rule
from scheduler.passes.gradients.values import Expr, Tape, ops


def backpropagate(
    tape: Tape,
    nodes: Sequence[Node],
    sources: Sequence[Expr],
    seeds: Iterable[tuple[Expr, Expr | None]],
) -> list[Expr | None]:
    """Add the gradients of `sources` to a tape, given some results of `nodes` and theirs."""
    varying = spread(nodes, tape.dtype, {x.output: 1 for x in sources if x.dtype in DIFFERENTIABLE})
    contributions: dict[Output, list[Expr]] = defaultdict(list)

    def contribute(pairs: Iterable[tuple[Expr, Expr | None]]) -> None:
        for value, gradient in pairs:
            if gradient and value.output in varying:
                contributions[value.output].append(gradient)

    def total(output: Output) -> Expr | None:
        terms = contributions.get(output, ())
        return ops.AddN(*terms) if len(terms) > 1 else next(iter(terms), None)

    contribute(seeds)
    for node in reversed(nodes):
        if not contributions.keys().isdisjoint(node.outputs):
            rule = require_rule(node)
            tape.device, tape.origin = node.device, node.origin
            wanted = [output in varying for output in node.inputs]
            step = Step(tape, node, [*map(total, node.outputs)], wanted)
            try:
                gradients = rule(step, *step.inputs)
            except Error as error:
                raise node.blamed_for(error) from None
            listed = [gradients] if isinstance(gradients, Expr) else gradients
            contribute(zip(step.inputs, listed, strict=False))

    def near_its_terms(source: Expr) -> Expr | None:
        if terms := contributions.get(source.output):
            last = tape.nodes[terms[-1].output.node]
            tape.device, tape.origin = last.device, last.origin
        return total(source.output)

    return [*map(near_its_terms, sources)]


def by_definition(step: Step, definition: Callable[..., Expr | Sequence[Expr]]) -> Gradients:
    """A rule's answer, from a function that computes the node's first outputs with simpler ops."""
    tape = step.tape
    inputs = [ops.Identity(x) for x in step.inputs]  # Two inputs may be one tensor.
    start = len(tape.nodes)
    outputs = definition(*inputs)
    seeds = zip([outputs] if isinstance(outputs, Expr) else outputs, step.given, strict=False)
    return backpropagate(tape, tape.nodes_since(start), inputs, seeds)
