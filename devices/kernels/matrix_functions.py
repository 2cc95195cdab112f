"""Eigenvalues, roots and logarithms of general matrices, and tridiagonal systems."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from devices.dtypes import COMPLEX, FLOAT32, FLOAT64, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.operands import check_min_rank, check_shape
from devices.kernels.type_attrs import Tout

_LAPACK = COMPLEX | {FLOAT32, FLOAT64}


@kernel("Eig", outputs="e v", shaped_by="", T=_LAPACK, Tout=COMPLEX)
def eig(
    input: Tensor[T], /, *, compute_v: bool = True, Tout: DType
) -> tuple[Tensor[Tout], Tensor[Tout]]:
    """Eigenvalues in order of magnitude, and vectors of length 1, whose phases are arbitrary."""
    _check_square(input)
    try:
        values, vectors = np.linalg.eig(input) if compute_v else (np.linalg.eigvals(input), None)
    except np.linalg.LinAlgError as why:
        raise invalid(f"The eigenvalues could not be found: {why}.") from None
    # That is TensorFlow's order for a complex matrix. For a real one it keeps none.
    order = abs(values).argsort(stable=True)
    values = np.take_along_axis(values, order, -1).astype(Tout)
    if vectors is None:
        return values, np.zeros((), Tout)
    return values, np.take_along_axis(vectors, order[..., None, :], -1).astype(Tout)


@kernel("MatrixSquareRoot", shaped_by="", T=_LAPACK)
def matrix_square_root(input: Tensor[T], /) -> Tensor[T]:
    from scipy.linalg import sqrtm

    return _for_each_matrix(sqrtm, input)


@kernel("MatrixLogarithm", shaped_by="", T=COMPLEX)
def matrix_logarithm(input: Tensor[T], /) -> Tensor[T]:
    from scipy.linalg import logm

    return _for_each_matrix(logm, input)


@kernel("TridiagonalSolve", shaped_by="", T=_LAPACK)
def tridiagonal_solve(
    diagonals: Tensor[T],
    rhs: Tensor[T],
    /,
    *,
    partial_pivoting: bool = True,
    perturb_singular: bool = False,
) -> Tensor[T]:
    """Solve each system, always with pivoting. A singular one gives NaN, unless it is perturbed."""
    from scipy.linalg import get_lapack_funcs

    check_min_rank(rhs, 2, "rhs")
    *batch, size, _ = rhs.shape
    check_shape(diagonals, (*batch, 3, size), "diagonals")
    routines: Any = get_lapack_funcs(("gttrf", "gttrs"), dtype=rhs.dtype)
    factor, solve = routines
    solutions = np.empty_like(rhs)
    for index in np.ndindex(*batch) if rhs.size else ():
        # SciPy takes no system of fewer than three rows, so two trivial ones are added.
        bands = np.zeros((3, size + 2), rhs.dtype)
        bands[:, :size], bands[1, size:], bands[0, size - 1] = diagonals[index], 1, 0
        lower, pivots, *rest, is_singular = factor(bands[2, 1:], bands[1], bands[0, :-1])
        if is_singular and perturb_singular:
            pivots[pivots == 0] = np.finfo(rhs.dtype).eps * (abs(diagonals[index]).max() or 1)
        solved, _ = solve(lower, pivots, *rest, np.pad(rhs[index], ((0, 2), (0, 0))))
        solutions[index] = np.nan if is_singular and not perturb_singular else solved[:size]
    return solutions


@kernel("TridiagonalMatMul", shaped_by="", T=_LAPACK)
def tridiagonal_matmul(
    superdiag: Tensor[T], maindiag: Tensor[T], subdiag: Tensor[T], rhs: Tensor[T], /
) -> Tensor[T]:
    check_min_rank(rhs, 2, "rhs")
    for name, band in ("superdiag", superdiag), ("maindiag", maindiag), ("subdiag", subdiag):
        check_shape(band, (*rhs.shape[:-2], 1, rhs.shape[-2]), name)
    product = maindiag.mT * rhs
    product[..., :-1, :] += superdiag.mT[..., :-1, :] * rhs[..., 1:, :]
    product[..., 1:, :] += subdiag.mT[..., 1:, :] * rhs[..., :-1, :]
    return product


def _check_square(input: Any) -> None:
    check_min_rank(input, 2, "input")
    check_shape(input, (*input.shape[:-1], input.shape[-2]), "input")


def _for_each_matrix(function: Callable[[Any], Any], input: Any) -> Any:
    """A matrix that is not finite gives NaN, as does a real one whose result is not real."""
    _check_square(input)
    output = np.full_like(input, np.nan)
    for index in np.ndindex(input.shape[:-2]) if input.size else ():
        if np.isfinite(matrix := input[index]).all():
            with warnings.catch_warnings(action="ignore"):  # SciPy warns of singular matrices.
                result = function(matrix.astype(np.result_type(matrix, FLOAT64)))
            result = np.real_if_close(result, 1e-6 * min(abs(result).max(), 1))
            if np.can_cast(result.dtype, input.dtype, "same_kind"):
                output[index] = result
    return output
