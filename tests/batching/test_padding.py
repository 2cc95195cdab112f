"""Padding of lengths and of batches' sizes, which only a setting turns on."""

import numpy as np
import pytest

import scheduler
from scheduler import Batching, Spec
from scheduler.batching import padding
from tests.batching.calls import at_once

OPEN = Spec("int64", (None, None))
PADDED = Batching(pad_variable_length_inputs=True)


async def outcomes(function, calls, batching, *specs):
    """Each call's result as lists. The calls are made twice, so that the second time all join."""
    async with scheduler.open_runtime() as runtime:
        instance = await runtime.instantiate(
            scheduler.function(function), *(specs or [OPEN]), batching=batching
        )
        await at_once(instance, calls)
        return [getattr(y, "tolist", lambda y=y: y)() for y in await at_once(instance, calls)]


async def test_lengths_are_padded_with_each_tensors_first_element_and_results_are_not_cut():
    calls = [np.array(x) for x in ([[7]], [[1, 2, 3]], [[0, 4], [5, 6]])]
    expected = [[[7, 7, 7]], [[1, 2, 3]], [[0, 4, 0], [5, 6, 0]]]
    assert await outcomes(lambda x: x + 0, calls, PADDED) == expected
    assert await outcomes(lambda x: x + 0, calls, Batching()) == [x.tolist() for x in calls]


@pytest.mark.parametrize("seed", range(5))
async def test_each_axis_of_each_argument_is_padded_to_its_longest(seed):
    random = np.random.default_rng(seed)
    calls = [
        (random.integers(99, size=(n, *random.integers(2, 5, 2))), random.integers(99, size=(n, m)))
        for n, m in random.integers(2, 5, (6, 2))
    ]

    def padded(n, x):
        extra = np.max([call[n].shape for call in calls], axis=0) - x.shape
        return np.pad(x, [(0, 0), *((0, more) for more in extra[1:])], constant_values=x.flat[0])

    def total(x, y):
        return x.sum(axis=(1, 2)) - y.sum(axis=1)

    found = await outcomes(total, calls, PADDED, Spec("int64", (None,) * 3), OPEN)
    assert found == [total(padded(0, x), padded(1, y)).tolist() for x, y in calls]


async def test_results_are_cut_apart_as_the_padded_length_needs():
    calls = [np.array([[1, 2]]), np.array([[3, 4, 5]])]
    assert await outcomes(lambda x: x.reshape(-1), calls, PADDED) == [[1, 2, 1], [3, 4, 5]]


async def test_an_empty_call_and_a_huge_one_are_left_as_they_are(monkeypatch):
    monkeypatch.setattr(padding, "MAX_PADDING_BYTES", 100)
    calls = [np.ones((1, length), np.int64) for length in (1, 2, 0, 50)]
    found = await outcomes(lambda x: x + 0, calls, PADDED)
    assert [len(rows[0]) for rows in found] in ([1, 2, 0, 50], [2, 2, 0, 50])


def test_strings_are_padded_whole():
    short, long = np.array([[b"a\0"]], object), np.array([[b"b", b"c"]], object)
    assert padding.to_one_length([[short], [long]], [0])[0][0].tolist() == [[b"a\0"] * 2]


@pytest.mark.parametrize(("counts", "size"), [([1], 2), ([2], 2), ([1, 2], 4), ([2, 2, 1], 8)])
async def test_a_batch_is_filled_up_to_an_allowed_size(counts, size):
    @scheduler.op(returns=OPEN, rowwise=True)
    def tell(x):
        return x + len(x)

    calls = [np.full((count, 1), 10 * n) for n, count in enumerate(counts)]
    batching = Batching(max_batch_size=8, allowed_batch_sizes=[2, 4, 8])
    assert await outcomes(lambda x: tell(x), calls, batching) == [
        (x + size).tolist() for x in calls
    ]


async def test_a_call_that_fails_with_filler_gets_its_own_failure():
    table = np.arange(3)
    batching = Batching(max_batch_size=4, allowed_batch_sizes=[4])
    good, bad = await outcomes(
        lambda x: np.take(table, x), [np.array([[2]]), np.array([[9]])], batching
    )
    assert good == [[2]] and isinstance(bad, scheduler.Error)


@pytest.mark.parametrize("sizes", [[4, 2, 8], [0, 8], [2, 4], 8, [2.5, 8]])
def test_allowed_sizes_increase_up_to_the_largest(sizes):
    with pytest.raises(scheduler.Error, match="allowed_batch_sizes"):
        Batching(max_batch_size=8, allowed_batch_sizes=sizes)
