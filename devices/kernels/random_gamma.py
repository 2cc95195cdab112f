"""Draws from gamma distributions, which give beta ones too. With a seed they are TensorFlow's."""

import math
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import FLOAT64, FLOATS, INDICES, UINT64
from devices.errors import invalid
from devices.kernels import Context, T, Tensor, kernel, philox
from devices.kernels.operands import integers, per_axis
from devices.kernels.philox import Philox
from devices.kernels.random import RandomStream
from devices.kernels.stateless_random import keyed, seeded
from devices.kernels.type_attrs import S, Tseed, dtype
from devices.shapes import checked_shape

shape_dtype = TypeVar("shape_dtype")

_SQUEEZE = 0.0331  # Marsaglia and Tsang's quick test, which also ends the draws for a bad alpha.


@kernel("RandomGamma", stateful=True, S=INDICES, T=FLOATS)
def random_gamma(
    shape: Tensor[S], alpha: Tensor[T], /, *, context: Context, seed: int = 0, seed2: int = 0
) -> Tensor[T]:
    sizes = checked_shape((*integers(shape, "shape"), *alpha.shape), FLOAT64)
    source = context.state(lambda: RandomStream(seed, seed2)).reserve(math.prod(sizes))
    return _gamma(source, sizes, alpha)


@kernel("StatelessRandomGammaV2", shaped_by="shape", T=INDICES, Tseed=INDICES, dtype=FLOATS)
def gamma_from_seed(
    shape: Tensor[T], seed: Tensor[Tseed], alpha: Tensor[dtype], /
) -> Tensor[dtype]:
    return _gamma(seeded(seed), checked_shape(per_axis(shape, "shape"), FLOAT64), alpha)


@kernel("StatelessRandomGammaV3", shaped_by="shape", shape_dtype=INDICES, dtype=FLOATS)
def gamma_from_key(
    shape: Tensor[shape_dtype],
    key: Tensor[np.uint64],
    counter: Tensor[np.uint64],
    alg: Tensor[np.int32],
    alpha: Tensor[dtype],
    /,
) -> Tensor[dtype]:
    return _gamma(keyed(key, counter, alg), checked_shape(per_axis(shape, "shape"), FLOAT64), alpha)


def _gamma(source: Philox, sizes: tuple[int, ...], alpha: Any) -> Any:
    """Draw gamma variates, each from its own stretch of the stream, adjacent for one alpha."""
    if not (count := math.prod(sizes)):
        return np.zeros(sizes, alpha.dtype)
    if sizes[len(sizes) - alpha.ndim :] != alpha.shape:
        raise invalid(f"The shape {list(sizes)} must end with that of alpha, {list(alpha.shape)}.")
    alphas = alpha.astype(FLOAT64).reshape(-1).repeat(count // alpha.size)
    offsets = np.arange(count, dtype=UINT64) * philox.BLOCKS_RESERVED
    normals = _StretchReader(source, offsets, philox.normals_of)
    uniforms = _StretchReader(source, offsets, philox.fractions_of)
    numbers = np.empty(count)

    (exponential,) = (alphas == 1).nonzero()
    numbers[exponential] = -np.log1p(-uniforms.read(exponential))

    # Marsaglia and Tsang's method. An alpha under 1 is drawn as 1 more, and then scaled down.
    is_unfinished = alphas != 1
    modes = alphas + np.where(alphas < 1, 2 / 3, -1 / 3)
    while len(lanes := is_unfinished.nonzero()[0]):  # Each pass accepts 95 numbers in 100.
        x = normals.read(lanes)
        root = 1 + x / (3 * np.sqrt(modes[lanes]))
        is_usable = ~(root <= 0)
        lanes, x, cube = lanes[is_usable], x[is_usable], root[is_usable] ** 3
        u, mode = uniforms.read(lanes), modes[lanes]
        bound = x * x / 2 + mode * (1 - cube + np.log(cube))
        numbers[lanes] = mode * cube
        is_unfinished[lanes] = ~((u < 1 - _SQUEEZE * x**4) | (np.log(u) < bound))
    (small,) = (alphas < 1).nonzero()
    numbers[small] *= uniforms.read(small) ** (1 / alphas[small])
    return numbers.reshape(alpha.size, -1).T.astype(alpha.dtype, order="C").reshape(sizes)


class _StretchReader:
    """Numbers of one kind from many stretches. A block gives a pair, which is used last first.

    `offsets` says where each stretch has come to. Readers share it, and each moves it on.
    """

    def __init__(self, source: Philox, offsets: Any, convert: Any) -> None:
        self._source = source
        self._offsets = offsets
        self._convert = convert
        self._pairs = np.empty((len(offsets), 2))
        self._is_spent = np.ones(len(offsets), bool)

    def read(self, lanes: Any) -> Any:
        is_spent = self._is_spent[lanes]
        spent = lanes[is_spent]
        words = self._source.blocks(self._offsets[spent]).reshape(-1)
        self._pairs[spent] = self._convert(words, FLOAT64).reshape(-1, 2)
        self._offsets[spent] += 1
        self._is_spent[lanes] = ~is_spent
        return self._pairs[lanes, is_spent.astype(np.intp)]
