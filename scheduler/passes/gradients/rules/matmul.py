"""Products of matrices."""

from collections.abc import Callable

from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops, sum_to


@rule("MatMul")
def matmul(step: Step, a: Expr, b: Expr) -> Gradients:
    def product(x: Expr, flip_x: bool, y: Expr, flip_y: bool) -> Expr:
        return ops.MatMul(x, y, transpose_a=flip_x, transpose_b=flip_y)

    flips = step.attrs["transpose_a"], step.attrs["transpose_b"]
    return _of_factors(product, step.dy, a.conj(), b.conj(), *flips)


@rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(step: Step, a: Expr, b: Expr) -> Gradients:
    def product(x: Expr, flip_x: bool, y: Expr, flip_y: bool) -> Expr:
        return ops.BatchMatMulV2(x, y, adj_x=flip_x, adj_y=flip_y)

    dy, flips = step.dy, (step.attrs["adj_x"], step.attrs["adj_y"])
    da, db = _of_factors(product, dy, a.astype(dy.dtype), b.astype(dy.dtype), *flips)
    return sum_to(da, a.shape).astype(a.dtype), sum_to(db, b.shape).astype(b.dtype)


def _of_factors(
    product: Callable[[Expr, bool, Expr, bool], Expr],
    dy: Expr,
    a: Expr,
    b: Expr,
    flip_a: bool,
    flip_b: bool,
) -> tuple[Expr, Expr]:
    return (
        product(b, flip_b, dy, True) if flip_a else product(dy, False, b, not flip_b),
        product(dy, True, a, flip_a) if flip_b else product(a, not flip_a, dy, False),
    )
