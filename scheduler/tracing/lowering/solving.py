"""Inverses, determinants and linear systems."""

from typing import Any

import numpy as np

from devices.dtypes import FLOAT64, HALVES, INEXACT
from scheduler.tracing.lowering.casts import cast, promote
from scheduler.tracing.lowering.dispatch import Array, implements
from scheduler.tracing.lowering.primitives import broadcast, required
from scheduler.tracing.tensors import emit

_SlogdetResult = type(np.linalg.slogdet(np.eye(0)))  # A namedtuple that has no public name.


def _for_lapack(x: Any) -> Any:
    if x.dtype in HALVES:
        raise TypeError(f"it takes no {x.dtype}; use float32")
    return x if x.dtype in INEXACT else cast(x, FLOAT64)


def _square(a: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"it takes square matrices, not the shape {a.shape}")
    return _for_lapack(a)


@implements(np.linalg.inv)
def inv(a: Array) -> Any:
    return emit("MatrixInverse", _square(a), dims=a.shape)


@implements(np.linalg.det)
def det(a: Array) -> Any:
    return emit("MatrixDeterminant", _square(a), dims=a.shape[:-2])


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> Any:
    sign, logarithm = emit("LogMatrixDeterminant", _square(a), dims=a.shape[:-2])
    return _SlogdetResult(sign, logarithm.real)


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Any:
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    x, y = promote([_square(a), _for_lapack(b)])
    if x.shape[-1:] != y.shape[-2:-1]:
        raise ValueError(f"the shapes {x.shape} and {y.shape} differ in their rows")
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (broadcast(matrices, batch + matrices.shape[-2:]) for matrices in (x, y))
    return emit("MatrixSolve", x, y, dims=y.shape)


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Any:
    if upper:
        return cholesky(a.mT).mT
    x = _square(a)
    # The op's gradient treats both triangles alike, and NumPy reads only the lower one.
    factor = emit("Cholesky", np.tril(x) + np.tril(x, -1).mT.conj(), dims=x.shape)
    return required(~np.isnan(factor), "The matrix is not positive definite.", factor)
