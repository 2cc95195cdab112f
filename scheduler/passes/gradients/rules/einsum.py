"""Einsum, whose gradient swaps an input's term with the output's."""

from collections.abc import Sequence

from devices.errors import invalid
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, concat, ops, sum_to

ELLIPSIS = "..."


@rule("Einsum")
def einsum(step: Step, *inputs: Expr) -> Gradients:
    equation: str = step.attrs["equation"]
    if ELLIPSIS not in equation.partition("->")[2]:  # Then any in the inputs stand for no axes.
        equation = equation.replace(ELLIPSIS, "")
    left, _, output = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise invalid(f"The equation {equation!r:.80} needs a term for each input.")
    factors = [(term, x.conj()) for term, x in zip(terms, inputs, strict=True)]
    return [
        _of_input(x, terms[index], [(output, step.dy), *factors[:index], *factors[index + 1 :]])
        for index, x in enumerate(inputs)
    ]


def _of_input(x: Expr, term: str, others: Sequence[tuple[str, Expr]]) -> Expr:
    before, ellipsis, after = term.partition(ELLIPSIS)
    axes = {label: axis for axis, label in enumerate(before)}
    axes |= {label: axis for axis, label in enumerate(after, -len(after))}
    given = ",".join(other for other, _ in others)
    kept = "".join(label for label in axes if label in given)
    summed = "".join(label for label in axes if label not in given)

    def sizes(labels: str) -> Expr:
        picked = x.tape.literal([axes[label] for label in labels])
        return ops.Gather(x.shape, picked % ops.Rank(x))

    # With the unnamed axes first, they line up as broadcasting has them.
    batch = ELLIPSIS if ELLIPSIS in given else ""
    dx = ops.Einsum(*(value for _, value in others), equation=f"{given}->{batch}{kept}")
    if batch:
        unnamed = x.shape[len(before) : -len(after) or None]
        dx = sum_to(dx, x.shape if term == ELLIPSIS + kept else concat(unnamed, sizes(kept)))
    if summed:
        ones = ops.Fill(sizes(summed), x.literal(1))
        return ops.Einsum(dx, ones, equation=f"{ellipsis}{kept},{summed}->{term}")
    return dx if term == ellipsis + kept else ops.Einsum(dx, equation=f"{ellipsis}{kept}->{term}")
