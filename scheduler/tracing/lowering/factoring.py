"""Singular values, eigenvalues and QR, and the functions that are built on them."""

import math
from typing import Any

import numpy as np

from devices.dtypes import FLOAT64, INT32
from scheduler.tracing.lowering.casts import cast, operand
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import Array, Operand, implements, only
from scheduler.tracing.lowering.primitives import Tensor, required, stop_gradient
from scheduler.tracing.lowering.solving import adjoint, hermitian_from, matrices, square
from scheduler.tracing.lowering.statistics import squared_magnitude
from scheduler.tracing.lowering.ufuncs import part_dtype
from scheduler.tracing.scope import current_scope
from scheduler.tracing.tensors import tracers_of
from scheduler.tracing.tracer import Dims
from scheduler.tracing.views import output_of

# These namedtuples have no public names.
_SVDResult: Any = type(np.linalg.svd(np.eye(0)))
_EighResult: Any = type(np.linalg.eigh(np.eye(0)))
_QRResult: Any = type(np.linalg.qr(np.eye(0)))

_PINV_RCOND = 1e-15
_EPSILON = math.ulp(1.0)


def _factors(op: str, a: Tensor, *dims: Dims, **attrs: Any) -> list[Any]:
    return tracers_of(current_scope().add(op, [output_of(a)], **attrs), dims)


@implements(np.linalg.svd)
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if hermitian:
        return _svd_of_hermitian(a) if compute_uv else np.sort(abs(eigvalsh(a)))[..., ::-1]
    x = required(~np.isnan(a), "A matrix that holds NaN has no singular values.", matrices(a))
    *batch, rows, columns = x.shape
    rank = min(rows, columns)
    if not compute_uv:
        return _factors("Svd", x, (*batch, rank), (), (), compute_uv=False)[0].real
    bases = ((*batch, size, size if full_matrices else rank) for size in (rows, columns))
    s, u, v = _factors("Svd", x, (*batch, rank), *bases, full_matrices=bool(full_matrices))
    return _SVDResult(u, s.real, adjoint(v))


def _svd_of_hermitian(a: Tensor) -> Any:
    values, vectors = eigh(a)
    order = np.argsort(abs(values))[..., ::-1]
    values = np.take_along_axis(values, order, -1)
    u = np.take_along_axis(vectors, order[..., None, :], -1)
    return _SVDResult(u, abs(values), adjoint(np.where(values[..., None, :] < 0, -u, u)))


@implements(np.linalg.svdvals)
def svdvals(x: Array) -> Any:
    return svd(x, compute_uv=False)


def _declare_eigensolver(function: Any, *, compute_v: bool) -> Any:
    @stands_for(function, f"linalg.{function.__name__}")
    def lower(x: Tensor, *, UPLO: str) -> Any:
        whole = hermitian_from(x if UPLO == "L" else adjoint(x))
        dims = x.shape[:-1], x.shape if compute_v else ()
        values, vectors = _factors("SelfAdjointEigV2", whole, *dims, compute_v=compute_v)
        return (values.real, vectors) if compute_v else values.real

    @implements(function)
    def solve(a: Array, UPLO: str = "L") -> Any:
        if UPLO not in ("L", "U", "l", "u"):
            raise ValueError("`UPLO` must be 'L' or 'U'")
        found = lower(square(a), UPLO=UPLO.upper())
        return _EighResult(*found) if compute_v else found

    return solve


eigh = _declare_eigensolver(np.linalg.eigh, compute_v=True)
eigvalsh = _declare_eigensolver(np.linalg.eigvalsh, compute_v=False)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    only("mode", mode, "reduced", "complete", "r")
    found = _qr(matrices(a), mode=mode)
    return found if mode == "r" else _QRResult(*found)


@stands_for(np.linalg.qr, "linalg.qr")
def _qr(x: Tensor, *, mode: str) -> Any:
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    dims = (*batch, rows, inner), (*batch, inner, columns)
    q, r = _factors("Qr", x, *dims, full_matrices=mode == "complete")
    return r if mode == "r" else (q, r)


def _above(s: Tensor, share: Any) -> Any:
    """Which singular values are more than this share of the largest."""
    return s > np.expand_dims(operand(share), -1) * s.max(-1, keepdims=True, initial=0)


def _pseudo_inverse(a: Tensor, rcond: Any, hermitian: bool = False) -> tuple[Any, Any]:
    """The pseudo-inverse, and the singular values."""
    u, s, vh = svd(stop_gradient(a), full_matrices=False, hermitian=hermitian)
    is_kept = _above(s, rcond)
    inverses = np.where(is_kept, 1 / s, 0)[..., None]
    if not current_scope().is_differentiated:
        return adjoint(vh) @ (inverses * adjoint(u)), s
    # Singular vectors have no gradient where singular values are equal, as an identity's are. This
    # formula holds for any bases of the columns and the rows, so those vectors can be constants.
    a = hermitian_from(a) if hermitian else a
    columns, rows = inverses * (vh @ adjoint(a)), adjoint(inverses * (adjoint(u) @ a))
    core = columns @ a @ rows + np.eye(s.shape[-1], dtype=a.dtype) * ~is_kept[..., None]
    return rows @ np.linalg.solve(core, columns), svdvals(a)


@implements(np.linalg.pinv)
def pinv(
    a: Array, rcond: Operand = None, hermitian: bool = False, *, rtol: Operand = _PINV_RCOND
) -> Any:
    if rcond is not None and rtol is not _PINV_RCOND:
        raise ValueError("give `rcond` or `rtol`, but not both")
    x, share = matrices(a), rtol if rcond is None else rcond
    return _pseudo_inverse(x, _noise(x) if share is None else share, hermitian)[0]


def _noise(x: Tensor) -> Any:
    return max(x.shape[-2:]) * np.finfo(x.dtype).eps


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: float | None = None) -> Any:
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise ValueError(f"it takes a matrix and as many rows, not shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        x, *others = lstsq(a, b[:, None], rcond)
        return x[:, 0], *others
    # LAPACK may not return from a matrix that is not finite.
    a = required(np.isfinite(a), "np.linalg.lstsq needs a finite matrix.", matrices(a))
    share = max(a.shape) * _EPSILON if rcond is None else float(rcond)
    return _least_squares(a, matrices(b), rcond=share if 0 < share < 1 else _EPSILON / 2)


@stands_for(np.linalg.lstsq, "linalg.lstsq")
def _least_squares(a: Tensor, b: Tensor, *, rcond: float) -> Any:
    dtype = np.result_type(a.dtype, b.dtype)
    a, b = (cast(x, np.result_type(dtype, FLOAT64)) for x in (a, b))  # As NumPy does.
    inverse, s = _pseudo_inverse(a, rcond)
    x, rank = inverse @ b, _above(s, rcond).sum()
    # There are residuals only for a tall matrix of full rank.
    count = (rank == len(x)) * b.shape[1] if len(a) > len(x) else 0
    residuals = squared_magnitude(b - a @ x).sum(0)[:count]
    real = part_dtype(dtype)
    return cast(x, dtype), cast(residuals, real), cast(rank, INT32), cast(s, real)


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: Array, tol: Operand = None, hermitian: bool = False, *, rtol: Operand = None
) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("give `tol` or `rtol`, but not both")
    if A.ndim < 2:
        return np.count_nonzero(np.any(A))
    s = svd(x := matrices(A), compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.sum(s > np.expand_dims(operand(tol), -1), -1)
    return _above(s, _noise(x) if rtol is None else rtol).sum(-1)


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Any:
    only("p", p, None, 2, -2)
    s = svdvals(x)
    ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.where(np.isnan(ratio), math.inf, ratio)
