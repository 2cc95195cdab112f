"""Random tensors. With a seed they are TensorFlow's own numbers, call after call."""

import math
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from devices.dtypes import FLOATS, INDICES, DType
from devices.errors import invalid
from devices.kernels import Context, T, Tensor, kernel, philox
from devices.kernels.operands import integer, integers
from devices.kernels.type_attrs import Tout, dtype
from devices.shapes import checked_shape


class RandomStream:
    """How far one node has come in the numbers that its seeds stand for."""

    def __init__(self, seed: int, seed2: int) -> None:
        if seed == seed2 == 0:
            seed, seed2 = secrets.randbits(64), secrets.randbits(64)
        self._next = philox.Philox(key=seed % 2**64, counter=(seed2 % 2**64) << 64)

    def reserve(self, count: int) -> philox.Philox:
        """The start of a stretch for `count` numbers, which no later draw will use."""
        return self.take(count * philox.BLOCKS_RESERVED)

    def take(self, blocks: int) -> philox.Philox:
        start = self._next
        self._next = start.skip(blocks)
        return start


def _declare(name: str, distribution: philox.Distribution) -> None:
    @kernel(name, stateful=True, T=INDICES, dtype=FLOATS)
    def draw(
        shape: Tensor[T], /, *, context: Context, dtype: DType, seed: int = 0, seed2: int = 0
    ) -> Tensor[dtype]:
        sizes = checked_shape(integers(shape, "shape"), dtype)
        count = math.prod(sizes)
        source = context.state(lambda: RandomStream(seed, seed2)).reserve(count)
        return distribution(source, count, dtype).reshape(sizes)


_declare("RandomUniform", philox.uniform)
_declare("RandomStandardNormal", philox.normal)
_declare("TruncatedNormal", philox.truncated_normal)


@kernel("RandomUniformInt", stateful=True, T=INDICES, Tout=INDICES)
def random_uniform_int(
    shape: Tensor[T],
    minval: Tensor[Tout],
    maxval: Tensor[Tout],
    /,
    *,
    context: Context,
    seed: int = 0,
    seed2: int = 0,
) -> Tensor[Tout]:
    stream = context.state(lambda: RandomStream(seed, seed2))
    return draw_integers(shape, minval, maxval, stream.reserve)


def draw_integers(
    shape: Any, minval: Any, maxval: Any, source_for: Callable[[int], philox.Philox]
) -> Any:
    low, high = integer(minval, "minval"), integer(maxval, "maxval")
    sizes = checked_shape(integers(shape, "shape"), minval.dtype)
    if not (count := math.prod(sizes)):
        return np.zeros(sizes, minval.dtype)
    if low >= high:
        raise invalid(f"There is no integer from {low} up to {high}: minval must be the smaller.")
    return philox.uniform_integers(source_for(count), count, minval.dtype, low, high).reshape(sizes)
