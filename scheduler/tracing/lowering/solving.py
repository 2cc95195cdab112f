"""Inverses, determinants and linear systems."""

from typing import Any

import numpy as np

from devices.dtypes import FLOAT64, HALVES, INEXACT
from scheduler.tracing.lowering.casts import cast, promote
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import Array, implements
from scheduler.tracing.lowering.primitives import broadcast, required
from scheduler.tracing.tensors import emit

_SlogdetResult = type(np.linalg.slogdet(np.eye(0)))  # A namedtuple that has no public name.


def matrices(x: Any) -> Any:
    """A stack of matrices, in a dtype that LAPACK takes."""
    if x.ndim < 2:
        raise ValueError(f"it takes matrices, not the shape {x.shape}")
    if x.dtype in HALVES:
        raise TypeError(f"it takes no {x.dtype}; use float32")
    return x if x.dtype in INEXACT else cast(x, FLOAT64)


def square(a: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"it takes square matrices, not the shape {a.shape}")
    return matrices(a)


def adjoint(x: Any) -> Any:
    return x.mT.conj()


def hermitian_from(x: Any) -> Any:
    """Mirror the lower triangle. NumPy reads only that, but an op's gradient treats both alike."""
    return np.tril(x) + adjoint(np.tril(x, -1))


@implements(np.linalg.inv)
def inv(a: Array) -> Any:
    return emit("MatrixInverse", square(a), dims=a.shape)


@implements(np.linalg.det)
def det(a: Array) -> Any:
    return emit("MatrixDeterminant", square(a), dims=a.shape[:-2])


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> Any:
    sign, logarithm = emit("LogMatrixDeterminant", square(a), dims=a.shape[:-2])
    return _SlogdetResult(sign, logarithm.real)


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Any:
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    x, y = promote([square(a), matrices(b)])
    if x.shape[-1:] != y.shape[-2:-1]:
        raise ValueError(f"the shapes {x.shape} and {y.shape} differ in their rows")
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (broadcast(part, batch + part.shape[-2:]) for part in (x, y))
    return emit("MatrixSolve", x, y, dims=y.shape)


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Any:
    if upper:
        return cholesky(a.mT).mT
    factor = _cholesky(square(a))
    # Any NaN spreads to the diagonal.
    is_real = ~np.isnan(np.linalg.diagonal(factor))
    return required(is_real, "The matrix is not positive definite.", factor)


@stands_for(np.linalg.cholesky, "linalg.cholesky")
def _cholesky(x: Any) -> Any:
    return emit("Cholesky", hermitian_from(x), dims=x.shape)
