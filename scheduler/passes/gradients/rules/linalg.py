"""Inverses, determinants, linear systems and Cholesky factors of stacks of matrices."""

from devices.dtypes import COMPLEX
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops, sum_to


def adjoint(matrices: Expr) -> Expr:
    return ops.Einsum(matrices.conj(), equation="...ij->...ji")


def _for_each_element(scalars: Expr) -> Expr:
    return ops.ExpandDims(ops.ExpandDims(scalars, -1), -1)


@rule("Cholesky")
def cholesky(step: Step, x: Expr) -> Gradients:
    """Give a Hermitian gradient, as TensorFlow does, though the op reads only one triangle."""
    product = ops.BatchMatMulV2(step.y, step.dy, adj_x=True)
    lower = ops.MatrixBandPart(product, -1, 0) - 0.5 * ops.MatrixBandPart(product, 0, 0)
    left = ops.MatrixTriangularSolve(step.y, lower, adjoint=True)
    both = ops.MatrixTriangularSolve(step.y, adjoint(left), adjoint=True)
    return 0.5 * (both + adjoint(both))


@rule("MatrixDeterminant")
def determinant(step: Step, x: Expr) -> Gradients:
    return _for_each_element(step.dy * step.y.conj()) * ops.MatrixInverse(x, adjoint=True)


@rule("LogMatrixDeterminant")
def log_determinant(step: Step, x: Expr) -> Gradients:
    d_sign, d_log = step.dys
    if x.dtype in COMPLEX:  # The modulus has the logarithm's real part, and the sign the other.
        turn = d_sign * step.y.conj()
        d_log = 0.5 * (d_log + d_log.conj() + turn - turn.conj())
    return _for_each_element(d_log) * ops.MatrixInverse(x, adjoint=True)


@rule("MatrixInverse")
def inverse(step: Step, x: Expr) -> Gradients:
    dx = -ops.BatchMatMulV2(step.y, ops.BatchMatMulV2(step.dy, step.y, adj_y=True), adj_x=True)
    return adjoint(dx) if step.attrs["adjoint"] else dx


@rule("MatrixSolve", "MatrixTriangularSolve")
def solve(step: Step, matrix: Expr, rhs: Expr) -> Gradients:
    attrs = step.attrs
    (d_rhs,) = step.tape.apply(
        step.node.op, matrix, step.dy, **{**attrs, "adjoint": not attrs["adjoint"]}
    )
    factors = (step.y, d_rhs) if attrs["adjoint"] else (d_rhs, step.y)
    d_matrix = -ops.BatchMatMulV2(*factors, adj_y=True)
    if "lower" in attrs:
        d_matrix = ops.MatrixBandPart(d_matrix, *((-1, 0) if attrs["lower"] else (0, -1)))
    return sum_to(d_matrix, matrix.shape), sum_to(d_rhs, rhs.shape)


@rule("Cross")
def cross(step: Step, a: Expr, b: Expr) -> Gradients:
    return ops.Cross(b, step.dy), ops.Cross(step.dy, a)
