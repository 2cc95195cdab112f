"""`scheduler.random` draws afresh at each call, from NumPy's distributions."""

import numpy as np
import pytest
from scipy import stats

import scheduler

SIZE = 4000
DRAWS = {
    "random": (),
    "standard_normal": (),
    "standard_exponential": (),
    "standard_cauchy": (),
    "uniform": (-1, 3),
    "normal": (1, 2),
    "lognormal": (1, 0.5),
    "exponential": (3,),
    "gumbel": (1, 2),
    "logistic": (1, 2),
    "laplace": (1, 2),
    "standard_gamma": (0.5,),
    "gamma": (3, 2),
    "beta": (2, 5),
    "dirichlet": ([1.0, 2.0],),
    "integers": (-3, 9),
    "choice": (7,),
    "poisson": (4.0,),
    "binomial": (9, 0.3),
    "standard_t": (3,),
    "triangular": (0, 1, 4),
}
SEEDED = scheduler.random.default_rng(1)


@pytest.mark.parametrize("name", DRAWS)
async def test_each_distribution_is_numpys(runtime, name):
    def draw(generator):
        method = getattr(generator, name)
        return method(*DRAWS[name], size=SIZE), method(*DRAWS[name], (2, 3)), method(*DRAWS[name])

    ours = await runtime.run(scheduler.function(lambda: draw(SEEDED)))
    theirs = [*map(np.asarray, draw(np.random.default_rng(0)))]
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs]
    assert stats.ks_2samp(ours[0].ravel(), theirs[0].ravel(), method="asymp").pvalue > 1e-3


async def test_draws_are_fresh_at_each_call_and_in_each_iteration(runtime):
    @scheduler.function
    def draw(x):
        def step(state):
            return state[0] + 1, state[2], scheduler.random.normal(x)

        return scheduler.while_loop(lambda s: s[0] < 2, step, (0, x, x))[1:]

    results = [x for size in (2, 2, 3, 4) for x in await runtime.run(draw, np.zeros(size))]
    assert len({x[0] for x in results}) == 8
    assert draw(np.zeros(5))[0].shape == (5,)


def test_a_seed_gives_each_runtime_the_same_draws():
    function, runs = scheduler.function(lambda: (SEEDED.random(), SEEDED.random())), []
    for _ in range(2):
        with scheduler.open_blocking_runtime() as runtime:
            runs.append([float(x) for _ in range(2) for x in runtime.run(function)])
    assert runs[0] == runs[1] and len(set(runs[0])) == 4


async def test_choices_and_permutations(runtime):
    @scheduler.function
    def draw(items, p):
        shuffled = items.copy()
        SEEDED.shuffle(shuffled)
        some = SEEDED.choice(items, 2, replace=False, p=p)
        return SEEDED.choice(items, SIZE, p=p), some, shuffled, SEEDED.permutation(3)

    items, p = np.array([5, 6, 7]), np.array([0.25, 0, 0.75])
    many, some, shuffled, order = await runtime.run(draw, items, p)
    assert np.mean(many == 7) == pytest.approx(0.75, abs=0.03) and 6 not in many
    assert (sorted(some), sorted(shuffled), sorted(order)) == ([5, 7], [5, 6, 7], [0, 1, 2])
    with pytest.raises(scheduler.Error, match="add up to 1"):
        await runtime.run(draw, items, p * 2)


async def test_a_saved_function_draws_too(runtime, tmp_path):
    noisy = scheduler.function(lambda x: x + scheduler.random.gumbel(size=x.shape))
    await runtime.save(noisy, tmp_path / "model", scheduler.Spec(float, (None,)))
    saved = scheduler.load(tmp_path / "model").signatures["serving_default"]
    first, second = [(await runtime.run(saved, x=np.zeros(3)))["output_0"] for _ in range(2)]
    assert len({*first, *second}) == 6
