"""Sorts and partitions of long rows, which find only the part that is kept."""

import numpy as np
import pytest

import scheduler
from devices.kernels import find_op, ordering
from tests.tracing.comparing import assert_same, check, check_gradient
from tests.tracing.expressions import awkward

DTYPES = "float32 float64 float16 int64 uint64 int32 uint32 int8 bool".split()


def rows_of(dtype, width):
    """Rows that are random, full of ties and extremes, rising, all alike, and nearly alike."""
    rng = np.random.default_rng(width)
    noise = rng.uniform(0, 120, (3, width))
    rows = [noise[0], np.sort(noise[1]), np.ones(width), 1 + noise[2] * 2.0**-52]
    ties = awkward(dtype)(rng, (2, width))
    sparse = np.where(rng.random(width) < 3 / width, ties[0], rows[0].astype(dtype))
    return np.concatenate([np.array(rows).astype(dtype), ties, [sparse]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [9, 700, 20_011])
def test_the_quick_sort_is_numpys_stable_one(dtype, width):
    rows = rows_of(dtype, width)
    for x, axis in (rows, -1), (rows.T, 0), (rows[:, ::-1], 1), (rows[0], 0):
        assert_same(ordering.stable_argsort(x, axis), x.argsort(axis, stable=True))


@pytest.mark.parametrize("dtype", DTYPES[:-1])
@pytest.mark.parametrize("count", [2, 5, 150, 700])
def test_top_k_takes_equals_from_left_to_right(dtype, count):
    rows = rows_of(dtype, width := 20_011)
    _, columns = find_op("TopKV2").run(rows, np.int32(count))
    expected = width - 1 - rows[:, ::-1].argsort(stable=True)[:, ::-1]
    np.testing.assert_array_equal(columns, expected[:, :count])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(
    "end",
    [
        lambda sort, x, k: sort(x)[:, :k],
        lambda sort, x, k: sort(-x)[..., :k],
        lambda sort, x, k: sort(x)[:, -k:],
        lambda sort, x, k: sort(-x)[1:, -k::2],
        lambda sort, x, k: sort(x)[:, ::-1][:, :k],
        lambda sort, x, k: sort(x.T, 0)[-2],
        lambda sort, x, k: sort(x)[4, 1:k],
        lambda sort, x, k: sort(x)[2][:k],
        lambda sort, x, k: sort(x)[:, k:k],
        lambda sort, x, k: sort(x)[:, k::-1],
        lambda sort, x, k: sort(x)[:, :0:-1],
        lambda sort, x, k: sort(x)[:, k * 1000],
    ],
)
async def test_a_slice_of_a_sort(runtime, dtype, end):
    def both(x, k):
        return end(np.sort, x, k), end(lambda *args: np.argsort(*args, stable=True), x, k)

    await check(runtime, both, rows_of(dtype, 5003), 7, zero_signs=False)


async def test_a_top_k_sorts_little_and_is_traced_once(runtime, monkeypatch, traces):
    sorted_sizes, sort = [], np.lexsort
    monkeypatch.setattr(np, "lexsort", lambda keys: sorted_sizes.append(keys[0].size) or sort(keys))

    @scheduler.function
    def top(scores):
        return np.argpartition(-scores, 10, axis=1)[:, :10]

    call = await runtime.instantiate(top)
    for height in range(2, 7):
        scores = np.random.default_rng(height).random((height, 50_000))
        sorted_sizes.clear()
        assert_same(await call(scores), np.argsort(-scores)[:, :10])
        assert 0 < sum(sorted_sizes) < 20 * height
    assert len(traces) == 2


async def test_the_parts_of_a_partition_fit_together(runtime):
    @scheduler.function
    def parts(x):
        return np.argpartition(-x, 3)[:3], np.argpartition(-x, 3)[3:], np.argpartition(-x, 900)

    x = np.random.default_rng(0).integers(0, 50, 4000).astype(float)
    first, rest, other = await runtime.run(parts, x)
    assert sorted([*first, *rest]) == [*range(len(x))]
    assert x[first].min() >= x[rest].max()
    assert x[other[:900]].min() >= x[other[900]] >= x[other[900:]].max()


async def test_a_place_outside_an_open_axis_is_an_error(runtime):
    top = scheduler.function(lambda x: np.partition(x[x > 0], 900)[:2])
    with pytest.raises(scheduler.Error, match=r"(?s)`kth` is 900.*test_sorting\.py"):
        await runtime.run(top, np.arange(800.0))


async def test_the_gradient_of_a_top_k(runtime):
    x = np.random.default_rng(0).permutation(600) / 600
    await check_gradient(runtime, lambda x: (x[np.argsort(-x)[:3]] * np.sort(x)[:3]).sum(), x)


async def test_a_sort_among_ops_keeps_their_order_and_sorts_once(runtime):
    seen = []

    @scheduler.op(returns=None)
    def note(x) -> None:
        seen.append(int(x))

    @scheduler.function
    def noted(x):
        note(x[0])
        ordered = np.sort(x)
        note(x[1])
        return ordered

    call = await runtime.instantiate(noted, jit=False)
    assert_same(await call(np.array([3, 1, 2])), np.array([1, 2, 3]))
    assert seen == [3, 1]
    assert "TopKV2" not in call.source
