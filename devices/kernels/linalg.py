"""Solving, inverting and factoring batches of matrices. Ops named Batch... are the old names."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import INDICES, INEXACT, INT32, REALS, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.numerics import widened
from devices.kernels.operands import check_min_rank, check_same_shape, scalar, zeros
from devices.shapes import checked_shape

output_idx_type = TypeVar("output_idx_type")

_SINGULAR = "The matrix is not invertible."


@kernel("Cholesky", Trait.MAY_FAIL, shaped_by="", T=INEXACT)
@kernel("BatchCholesky", shaped_by="", T=INEXACT)
def cholesky(input: Tensor[T], /) -> Tensor[T]:
    return _cholesky(_square(input, "input")).astype(input.dtype, copy=False)


@kernel("MatrixInverse", Trait.MAY_FAIL, shaped_by="", T=INEXACT)
@kernel("BatchMatrixInverse", shaped_by="", T=INEXACT)
def matrix_inverse(input: Tensor[T], /, *, adjoint: bool = False) -> Tensor[T]:
    a = _square(input, "input")
    inverse = _unless_singular(np.linalg.inv, _adjoint(a) if adjoint else a)
    return inverse.astype(input.dtype, copy=False)


@kernel("MatrixDeterminant", shaped_by="", T=INEXACT)
@kernel("BatchMatrixDeterminant", shaped_by="", T=INEXACT)
def matrix_determinant(input: Tensor[T], /) -> Tensor[T]:
    return np.linalg.det(_square(input, "input")).astype(input.dtype)


@kernel("LogMatrixDeterminant", outputs="sign log_abs_determinant", shaped_by="", T=INEXACT)
def log_matrix_determinant(input: Tensor[T], /) -> tuple[Tensor[T], Tensor[T]]:
    sign, logarithm = np.linalg.slogdet(_square(input, "input"))
    return sign.astype(input.dtype), logarithm.astype(input.dtype)


@kernel("MatrixSolve", Trait.MAY_FAIL, shaped_by="", T=INEXACT)
@kernel("BatchMatrixSolve", shaped_by="", T=INEXACT)
def matrix_solve(matrix: Tensor[T], rhs: Tensor[T], /, *, adjoint: bool = False) -> Tensor[T]:
    a, b = _square(matrix, "matrix"), _matrices(rhs, "rhs")
    _check_system(a, b, slice(-1))
    if not b.size:
        return rhs
    x = _unless_singular(np.linalg.solve, _adjoint(a) if adjoint else a, b)
    return x.astype(rhs.dtype, copy=False)


@kernel("MatrixTriangularSolve", shaped_by="", T=INEXACT)
@kernel("BatchMatrixTriangularSolve", shaped_by="", T=INEXACT)
def matrix_triangular_solve(
    matrix: Tensor[T], rhs: Tensor[T], /, *, lower: bool = True, adjoint: bool = False
) -> Tensor[T]:
    a, b = _square(matrix, "matrix"), _matrices(rhs, "rhs")
    _check_system(a, b, slice(-2, -1))
    x = zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype)
    if x.size:
        a = _adjoint(a) if adjoint else a
        if lower != adjoint:
            x[...] = b
            _substitute(a, x)
        else:  # An upper triangle is a lower one read backwards.
            x[...] = b[..., ::-1, :]
            _substitute(a[..., ::-1, ::-1].copy(), x)
            x = x[..., ::-1, :]
    return x.astype(rhs.dtype, copy=False)


@kernel("MatrixSolveLs", shaped_by="", T=INEXACT)
@kernel("BatchMatrixSolveLs", shaped_by="", T=INEXACT)
def matrix_solve_ls(
    matrix: Tensor[T], rhs: Tensor[T], l2_regularizer: Tensor[np.float64], /, *, fast: bool = True
) -> Tensor[T]:
    a, b = _matrices(matrix, "matrix"), _matrices(rhs, "rhs")
    _check_system(a, b, slice(-1))
    if (penalty := float(scalar(l2_regularizer, "l2_regularizer"))) < 0:
        raise invalid(f"Input 'l2_regularizer' must not be negative, but is {penalty}.")
    rows, columns = a.shape[-2:]
    shape = checked_shape((*a.shape[:-2], columns, b.shape[-1]), rhs.dtype)
    if not a.size or not b.size:
        return np.zeros(shape, rhs.dtype)
    if not fast:  # As in TensorFlow, this way ignores the regularizer.
        noise = max(rows, columns) * np.finfo(a.dtype).eps
        x = _where_finite(a, lambda a: [np.linalg.pinv(a, noise)])[0] @ b
    elif rows >= columns:
        x = _solve_normal(_adjoint(a) @ a, penalty, _adjoint(a) @ b)
    else:
        x = _adjoint(a) @ _solve_normal(a @ _adjoint(a), penalty, b)
    return x.astype(rhs.dtype, copy=False)


@kernel("Qr", outputs="q r", shaped_by="", T=INEXACT)
def qr(input: Tensor[T], /, *, full_matrices: bool = False) -> tuple[Tensor[T], Tensor[T]]:
    a = _matrices(input, "input")
    if full_matrices:
        checked_shape((*a.shape[:-1], a.shape[-2]), a.dtype)
    q, r = np.linalg.qr(a, "complete" if full_matrices else "reduced")
    return q.astype(input.dtype, copy=False), r.astype(input.dtype, copy=False)


@kernel("Svd", outputs="s u v", shaped_by="", T=INEXACT)
@kernel("BatchSvd", outputs="s u v", shaped_by="", T=INEXACT)
def svd(
    input: Tensor[T], /, *, compute_uv: bool = True, full_matrices: bool = False
) -> tuple[Tensor[T], Tensor[T], Tensor[T]]:
    a, dtype = _matrices(input, "input"), input.dtype
    if not compute_uv:
        (s,) = _where_finite(a, lambda a: [np.linalg.svdvals(a)])
        return s.astype(dtype), np.zeros((), dtype), np.zeros((), dtype)
    if full_matrices:
        checked_shape((*a.shape[:-2], *[max(a.shape[-2:])] * 2), a.dtype)
    u, s, vh = _where_finite(a, lambda a: np.linalg.svd(a, full_matrices))
    return s.astype(dtype), u.astype(dtype, copy=False), _adjoint(vh).astype(dtype, copy=False)


@kernel("SelfAdjointEigV2", Trait.MAY_FAIL, outputs="e v", shaped_by="", T=INEXACT)
@kernel("BatchSelfAdjointEigV2", outputs="e v", shaped_by="", T=INEXACT)
def self_adjoint_eig(input: Tensor[T], /, *, compute_v: bool = True) -> tuple[Tensor[T], Tensor[T]]:
    a = np.tril(_square(input, "input"))
    if not np.isfinite(a).all():
        raise invalid("Cannot find the eigenvalues of a matrix that holds NaN or infinity.")
    e, v = np.linalg.eigh(a) if compute_v else (np.linalg.eigvalsh(a), np.zeros(()))
    return e.astype(input.dtype), v.astype(input.dtype, copy=False)


@kernel("Lu", outputs="lu p", shaped_by="", T=INEXACT, output_idx_type=INDICES)
def lu(
    input: Tensor[T], /, *, output_idx_type: DType = INT32
) -> tuple[Tensor[T], Tensor[output_idx_type]]:
    import scipy.linalg

    a = _square(input, "input")
    if not a.size:
        return input, zeros(a.shape[:-1], output_idx_type)
    rows, lower, upper = scipy.linalg.lu(a, check_finite=False, p_indices=True)
    if not (abs(upper.diagonal(0, -2, -1)) > 0).all():
        raise invalid(_SINGULAR)
    order = rows.argsort().astype(output_idx_type).reshape(a.shape[:-1])
    return (np.tril(lower, -1) + upper).astype(input.dtype), order


@kernel("Cross", outputs="product", shaped_by="", T=REALS)
def cross(a: Tensor[T], b: Tensor[T], /) -> Tensor[T]:
    check_same_shape(a, b)
    if a.shape[-1:] != (3,):
        raise invalid(f"The inputs must be vectors of 3 elements, not of shape {list(a.shape)}.")
    return np.cross(widened(a), widened(b)).astype(a.dtype, copy=False)


def _matrices(x: Any, name: str) -> Any:
    check_min_rank(x, 2, name)
    return widened(x)


def _square(x: Any, name: str) -> Any:
    x = _matrices(x, name)
    if x.shape[-1] != x.shape[-2]:
        raise invalid(f"Input {name!r} must be square matrices, but has shape {list(x.shape)}.")
    return x


def _check_system(a: Any, b: Any, shared_axes: slice) -> None:
    if a.shape[shared_axes] != b.shape[shared_axes]:
        raise invalid(
            f"Matrices of shape {list(a.shape)} and right-hand sides of shape {list(b.shape)} "
            "differ in their batches or their rows."
        )


def _adjoint(a: Any) -> Any:
    return a.mT.conj()


def _unless_singular(function: Callable[..., Any], *operands: Any) -> Any:
    try:
        return function(*operands)
    except np.linalg.LinAlgError:
        raise invalid(_SINGULAR) from None


def _where_finite(a: Any, factor: Callable[[Any], Any]) -> list[Any]:
    """Factors, which are NaN for a matrix that is not finite: LAPACK may not return from one."""
    if (are_finite := np.isfinite(a)).all():
        return list(factor(a))
    is_finite = are_finite.all((-2, -1))
    factors = list(factor(np.where(is_finite[..., None, None], a, 0)))
    for part in factors:
        part[~is_finite] = np.nan
    return factors


def _cholesky(a: Any) -> Any:
    """Factor each matrix. One that is not positive definite gives NaN, and spoils no other."""
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        if a.ndim == 2:
            return np.tril(np.full_like(a, np.nan))
        return np.array([_cholesky(part) for part in a])


def _substitute(lower: Any, x: Any) -> None:
    """Turn right-hand sides into solutions, by halves: nearly all the work is then products."""
    if half := x.shape[-2] // 2:
        top, bottom = x[..., :half, :], x[..., half:, :]
        _substitute(lower[..., :half, :half], top)
        bottom -= lower[..., half:, :half] @ top
        _substitute(lower[..., half:, half:], bottom)
    else:
        x /= lower


def _solve_normal(gram: Any, penalty: float, b: Any) -> Any:
    gram += penalty * np.eye(gram.shape[-1], dtype=gram.dtype)
    try:
        return np.linalg.solve(gram, b)
    except np.linalg.LinAlgError:
        raise invalid(
            "The matrix lacks full rank. Raise 'l2_regularizer', or set the attr 'fast' to false."
        ) from None
