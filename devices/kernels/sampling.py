"""Shuffles, and draws from categories. With a seed they are TensorFlow's own."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, FLOAT64, FLOATS, INDICES, INT64, DType
from devices.errors import invalid
from devices.kernels import Context, T, Tensor, kernel, philox
from devices.kernels.bins import bisect
from devices.kernels.operands import check_rank, integer
from devices.kernels.philox import Philox
from devices.kernels.random import RandomStream
from devices.kernels.stateless_random import keyed, seeded
from devices.kernels.type_attrs import Tseed
from devices.shapes import checked_shape

output_dtype = TypeVar("output_dtype")


@kernel("RandomShuffle", stateful=True, T=ARRAYS)
def random_shuffle(
    value: Tensor[T], /, *, context: Context, seed: int = 0, seed2: int = 0
) -> Tensor[T]:
    return _shuffled(value, context.state(lambda: RandomStream(seed, seed2)).take)


@kernel("StatelessShuffle", shaped_by="", T=ARRAYS)
def stateless_shuffle(
    value: Tensor[T], key: Tensor[np.uint64], counter: Tensor[np.uint64], alg: Tensor[np.int32], /
) -> Tensor[T]:
    source = keyed(key, counter, alg)
    return _shuffled(value, lambda _: source)


def _shuffled(value: Any, source_for: Callable[[int], Philox]) -> Any:
    if value.size <= 1 or len(value) == 1:
        return value
    (count,) = checked_shape(value.shape[:1], INT64)
    steps = np.arange(count)
    # The last step has no choice, so whatever word it gets is not reserved.
    words = source_for(-(-(count - 1) // 4)).words(count)
    return value.take(_after_swaps(steps + words % (count - steps)), 0)


def _after_swaps(partners: Any) -> Any:
    """The order that a Fisher-Yates shuffle leaves, in which step i swaps i with partners[i] >= i.

    A step gets its partner's first item, unless an earlier step had the same partner and left its
    own item there. That item, in turn, may have been left by a step before it.
    """
    steps = np.arange(len(partners))
    giver = np.full(len(partners), -1)
    np.maximum.at(giver, partners[partners > steps], steps[partners > steps])
    held = np.where(giver < 0, steps, giver)
    while not np.array_equal(further := held[held], held):  # Each pass halves every chain.
        held = further
    order = partners.argsort(stable=True)
    is_repeat = partners[order[1:]] == partners[order[:-1]]
    result = partners.copy()
    result[order[1:][is_repeat]] = held[order[:-1][is_repeat]]
    return result


@kernel("Multinomial", stateful=True, T=FLOATS, output_dtype=INDICES)
def multinomial(
    logits: Tensor[T],
    num_samples: Tensor[np.int32],
    /,
    *,
    context: Context,
    seed: int = 0,
    seed2: int = 0,
    output_dtype: DType = INT64,
) -> Tensor[output_dtype]:
    stream = context.state(lambda: RandomStream(seed, seed2))
    return _categories(logits, num_samples, stream.reserve).astype(output_dtype, copy=False)


@kernel(
    "StatelessMultinomial", shaped_by="num_samples", T=FLOATS, Tseed=INDICES, output_dtype=INDICES
)
def stateless_multinomial(
    logits: Tensor[T],
    num_samples: Tensor[np.int32],
    seed: Tensor[Tseed],
    /,
    *,
    output_dtype: DType = INT64,
) -> Tensor[output_dtype]:
    source = seeded(seed)
    return _categories(logits, num_samples, lambda _: source).astype(output_dtype, copy=False)


def _categories(logits: Any, num_samples: Any, source_for: Callable[[int], Philox]) -> Any:
    """Draw what TensorFlow draws on one thread. A logit that is not finite is never drawn."""
    check_rank(logits, 2, "logits")
    if not logits.shape[1]:
        raise invalid("The logits must have at least one class.")
    rows, samples = checked_shape((len(logits), integer(num_samples, "num_samples")), FLOAT64)
    source = source_for(rows * -(-samples // 4) * 8)
    fractions = philox.uniform(source, rows * samples, FLOAT64).reshape(rows, samples)
    is_finite = np.isfinite(logits)
    wide = np.where(is_finite, logits.astype(FLOAT64), -np.inf)
    bounds = np.where(is_finite, np.exp(wide - wide.max(axis=1, keepdims=True)), 0).cumsum(axis=1)
    return bisect(bounds, fractions * bounds[:, -1:], np.less_equal)
