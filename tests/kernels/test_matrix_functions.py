import numpy as np
import pytest
from scipy.linalg import expm

from devices.dtypes import COMPLEX128
from tests.kernels.calling import call
from tests.kernels.samples import refused

RNG = np.random.default_rng(0)
MATRICES = RNG.normal(size=(2, 3, 3)) + 4 * np.eye(3)


def test_eigenvalues_rise_in_magnitude_with_their_vectors():
    values, vectors = call("Eig", MATRICES, Tout=COMPLEX128)
    np.testing.assert_allclose(MATRICES @ vectors, vectors * values[:, None])
    assert (np.diff(abs(values)) >= 0).all()
    with refused("could not be found"):
        call("Eig", MATRICES * np.nan, Tout=COMPLEX128)


def test_roots_and_logarithms_are_inverses():
    root = call("MatrixSquareRoot", MATRICES)
    np.testing.assert_allclose(root @ root, MATRICES)
    np.testing.assert_allclose(expm(call("MatrixLogarithm", MATRICES + 1j)), MATRICES + 1j)


def test_a_real_matrix_with_no_real_root():
    assert np.isnan(call("MatrixSquareRoot", np.diag([-1.0, 1]))).all()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_tridiagonal_product_undoes_a_solution(size):
    bands, rhs = RNG.normal(size=(2, 3, size)), RNG.normal(size=(2, size, 4))
    solved = call("TridiagonalSolve", bands, rhs)
    np.testing.assert_allclose(call("TridiagonalMatMul", *np.split(bands, 3, 1), solved), rhs)


def test_a_singular_system_gives_nan():
    assert np.isnan(call("TridiagonalSolve", np.ones((3, 2)), np.ones((2, 1)))).all()
