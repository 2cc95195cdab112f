"""What the table of expressions can't show of factorizations and Fourier transforms."""

import numpy as np
import pytest

import scheduler
from tests.tracing.comparing import assert_same, check, check_gradient

RNG = np.random.default_rng(0)
TALL = RNG.standard_normal((5, 3))
WEIGHTS = RNG.standard_normal((3, 5))


async def test_results_have_numpys_names(runtime):
    def factors(x):
        return np.linalg.svd(x), np.linalg.eigh(x.T @ x), np.linalg.qr(x)

    results = await runtime.run(scheduler.function(factors), TALL)
    assert [*map(type, results)] == [*map(type, factors(TALL))]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
async def test_complex_matrices(runtime, dtype):
    def results(z):
        u, s, vh = np.linalg.svd(z, full_matrices=False)
        e, v = np.linalg.eigh(z[:3], "U")
        solved = np.linalg.pinv(z), np.linalg.lstsq(z, z.real[:, 0]), np.linalg.qr(z)
        return u * s @ vh, s, v * e @ v.T.conj(), e, solved, np.fft.fft2(z), np.fft.irfft(z, 5)

    await check(runtime, results, (TALL + 1j * WEIGHTS.T).astype(dtype), zero_signs=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.linalg.svd, "holds NaN"),
        (np.linalg.pinv, "holds NaN"),
        (lambda x: np.linalg.lstsq(x, x), "needs a finite matrix"),
        (lambda x: np.linalg.qr(x, "raw"), "mode='raw' can't be traced"),
        (lambda x: np.linalg.svd(x.astype(np.float16)), "takes no float16"),
        (lambda x: np.fft.rfft(x[x > 9]), "needs at least one point"),
        (lambda x: np.fft.fft(x, (x.size > 0) + np.sum(x > 0) * 2**40), "past the limit"),
    ],
)
async def test_bad_input_is_an_error_with_the_users_line(runtime, function, message):
    traced = scheduler.function(lambda x: function(x))
    with pytest.raises(scheduler.Error, match=rf"(?s){message}.*test_linalg_and_fft\.py"):
        await runtime.run(traced, np.where(TALL > 1, np.nan, TALL))


async def test_a_transform_is_traced_once_for_all_lengths(runtime, traces):
    def smooth(x):
        return np.fft.irfft(np.fft.rfft(x)[..., :3], x.shape[-1])

    call = await runtime.instantiate(scheduler.function(smooth))
    for length in range(6, 11):
        x = RNG.standard_normal((length - 3, length))
        assert_same(await call(x), smooth(x))
    assert len(traces) == 2


@pytest.mark.parametrize("x", [np.eye(5, 3), TALL], ids=["equal singular values", "distinct"])
async def test_a_pseudo_inverse_has_two_gradients(runtime, x):
    def loss(x):
        return np.sin(np.linalg.pinv(x) * WEIGHTS).sum()

    await check_gradient(runtime, loss, x)
    slope = await runtime.instantiate(scheduler.grad(loss))
    second = scheduler.grad(lambda x: (scheduler.grad(loss)(x) * TALL).sum())
    expected = (await slope(x + 1e-6 * TALL) - await slope(x - 1e-6 * TALL)) / 2e-6
    np.testing.assert_allclose(await runtime.run(second, x), expected, atol=1e-6)


async def test_gradients_at_a_lower_rank(runtime):
    def of_the_inverse(x):
        return (np.linalg.pinv(x[:, :2] @ x[:3, :2].T, 1e-9) * WEIGHTS).sum()

    def of_the_first_vector(x):
        return (np.linalg.svd(x).Vh[0] ** 2 * WEIGHTS[:, 0]).sum()

    await check_gradient(runtime, of_the_inverse, TALL)
    await check_gradient(runtime, of_the_first_vector, np.eye(5, 3) * [2, 0, 0])


async def test_vectors_that_are_arbitrary_have_no_finite_gradient(runtime):
    slope = scheduler.grad(lambda x: np.linalg.eigh(x).eigenvectors[0].sum())
    assert not np.isfinite(await runtime.run(slope, np.eye(3))).all()
