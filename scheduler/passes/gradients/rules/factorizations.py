"""Singular values, eigenvalues and QR of stacks of matrices.

A basis that is arbitrary has no gradient of its own: the phase of a complex vector, or the columns
that only `full_matrices` gives. These rules are for results that any such basis would give alike.
"""

from devices.dtypes import BOOL, INT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.rules.linalg import adjoint
from scheduler.passes.gradients.values import Expr, except_where, ops


def _product(a: Expr, b: Expr, *, adj_x: bool = False, adj_y: bool = False) -> Expr:
    return ops.BatchMatMulV2(a, b, adj_x=adj_x, adj_y=adj_y)


def _split_columns(x: Expr, count: Expr) -> list[Expr]:
    sizes = ops.Pack(count, x.shape[-1] - count)
    return x.tape.apply("SplitV", x, sizes, x.tape.literal(-1), num_split=2)


def _as_row(values: Expr) -> Expr:
    return ops.ExpandDims(values, -2)


def _as_column(values: Expr) -> Expr:
    return ops.ExpandDims(values, -1)


def _is_used(*d_vectors: Expr) -> Expr:
    """For each column, whether any of these gradients of vectors reaches it."""
    counts = (ops.Sum(ops.NotEqual(d, d.literal(0)).astype(INT32), -2) for d in d_vectors)
    return ops.AddN(*counts).astype(BOOL)


def _over(numerators: Expr, divisors: Expr, matters: Expr) -> Expr:
    """Divide. A zero divisor that `matters` gives NaN or infinity: there is no gradient."""
    is_idle = divisors.equals(0) & ops.LogicalNot(matters)
    return except_where(is_idle, numerators / ops.SelectV2(is_idle, divisors.literal(1), divisors))


def _pairs(is_used: Expr) -> Expr:
    """Mark each pair of two different columns, either of which is used."""
    numbers = ops.Range(0, is_used.shape[-1], 1)
    are_two = ops.NotEqual(_as_row(numbers), _as_column(numbers))
    return ops.LogicalOr(_as_row(is_used), _as_column(is_used)) & are_two


def _leading(basis: Expr, d_basis: Expr, count: Expr) -> tuple[Expr, Expr]:
    """A basis's first columns and their gradient. When they turn, the other columns follow."""
    (first, rest), (d_first, d_rest) = _split_columns(basis, count), _split_columns(d_basis, count)
    return first, d_first - _product(rest, _product(d_rest, first, adj_x=True))


@rule("SelfAdjointEigV2")
def eigenvalues(step: Step, x: Expr) -> Gradients:
    """Give a Hermitian gradient, as TensorFlow does, though the op reads only one triangle."""
    has_vectors = step.attrs["compute_v"]
    e, v = step.outputs if has_vectors else step.tape.apply("SelfAdjointEigV2", x)
    left = v * _as_row(step.dy)
    if has_vectors and (dv := step.given[1]):
        gaps = _as_row(e) - _as_column(e)
        left += _product(v, _over(_product(v, dv, adj_x=True), gaps, _pairs(_is_used(dv))))
    dx = _product(left, v, adj_y=True)
    return 0.5 * (dx + adjoint(dx))


@rule("Svd")
def singular_values(step: Step, x: Expr) -> Gradients:
    ds = 0.5 * (step.dy + step.dy.conj())  # The values are real, whatever their dtype.
    if not step.attrs["compute_uv"] or not any(step.given[1:]):
        _, u, v = step.tape.apply(
            "Svd", x
        )  # This is merged with the node itself, if that is alike.
        return _product(u * _as_row(ds), v, adj_y=True)
    (s, u, v), (_, du, dv) = step.outputs, step.dys
    (u, du), (v, dv) = _leading(u, du, s.shape[-1]), _leading(v, dv, s.shape[-1])
    of_u, of_v = _product(u, du, adj_x=True), _product(v, dv, adj_x=True)
    turn_u, turn_v = of_u - adjoint(of_u), of_v - adjoint(of_v)
    pairs = _pairs(_is_used(du, dv))
    together = _over(turn_u + turn_v, _as_row(s) - _as_column(s), pairs)
    apart = _over(turn_u - turn_v, _as_row(s) + _as_column(s), pairs)

    def outward(basis: Expr, d_basis: Expr, within: Expr) -> Expr:
        """The part of the gradient that leaves the basis's span, which a square one can't."""
        has_room = basis.shape[-2] > basis.shape[-1]
        beyond = (d_basis - _product(basis, within)) * has_room.astype(basis.dtype)
        return _over(beyond, _as_row(s), _as_row(_is_used(d_basis)) & has_room)

    left = u * _as_row(ds) + _product(u, 0.5 * (together + apart)) + outward(u, du, of_u)
    return _product(left, v, adj_y=True) + _product(u, outward(v, dv, of_v), adj_y=True)


@rule("Qr")
def qr(step: Step, x: Expr) -> Gradients:
    """The first columns give Q and the square part of R. The rest of R is Q* times the rest."""
    (q, r), (dq, dr) = step.outputs, step.dys
    count = ops.Minimum(x.shape[-2], x.shape[-1])
    q, dq = _leading(q, dq, count)
    r, dr = (adjoint(_split_columns(adjoint(rows), count)[0]) for rows in (r, dr))
    (r, _), (dr, d_rest), (_, rest) = (_split_columns(whole, count) for whole in (r, dr, x))
    dq += _product(rest, d_rest, adj_y=True)
    mixed = _product(dr, r, adj_y=True) - _product(q, dq, adj_x=True)
    upper = ops.MatrixBandPart(mixed, 0, -1) - 0.5 * ops.MatrixBandPart(mixed, 0, 0)
    scaled = _product(q, upper + adjoint(upper)) + dq
    d_first = adjoint(ops.MatrixTriangularSolve(r, adjoint(scaled), lower=False))
    return ops.ConcatV2(d_first, _product(q, d_rest), -1)
