"""Random tensors that follow from their inputs alone: TensorFlow's own numbers, on any call."""

import math
from typing import Any

import numpy as np

from devices.dtypes import FLOAT32, FLOATS, INDICES, UINT32, UINT64, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel, philox
from devices.kernels.operands import check_rank, check_shape, integer, per_axis
from devices.kernels.philox import Philox
from devices.kernels.random import draw_integers
from devices.kernels.type_attrs import Tseed, Tshape, dtype
from devices.shapes import checked_shape

PHILOX, AUTO_SELECT = 1, 3  # These are the algorithms that TensorFlow runs on a CPU.
_SEED_KEY = 0x02461E29_3EC8F720
_WORDS = INDICES | {UINT32, UINT64}


def seeded(seed: Any) -> Philox:
    """The generator for a seed. One block with that counter gives the key and upper counter."""
    check_shape(seed, (2,), "seed")
    low, high = (part % 2**64 for part in seed.tolist())
    key, upper = Philox(_SEED_KEY, high << 64 | low).words(4).view(UINT64).tolist()
    return Philox(key, upper << 64)


def keyed(key: Any, counter: Any, alg: Any) -> Philox:
    if (algorithm := integer(alg, "alg")) not in (PHILOX, AUTO_SELECT):
        raise invalid(f"Random algorithm {algorithm} is not supported. Use Philox, which is 1.")
    check_shape(key, (1,), "key")
    check_rank(counter, 1, "counter")
    if len(counter) < 2:
        raise invalid(f"Input 'counter' must have at least 2 elements, not {len(counter)}.")
    low, high = counter[:2].tolist()
    return Philox(key.item(), high << 64 | low)


@kernel("StatelessRandomGetKeyCounter", outputs="key counter", shaped_by="", Tseed=INDICES)
def key_and_counter(seed: Tensor[Tseed], /) -> tuple[Tensor[np.uint64], Tensor[np.uint64]]:
    source = seeded(seed)
    return np.array([source.key], UINT64), np.array([0, source.counter >> 64], UINT64)


@kernel("StatelessRandomGetKeyCounterAlg", outputs="key counter alg", shaped_by="", Tseed=INDICES)
def key_counter_and_algorithm(
    seed: Tensor[Tseed], /
) -> tuple[Tensor[np.uint64], Tensor[np.uint64], Tensor[np.int32]]:
    return *key_and_counter(seed), algorithm()


@kernel("StatelessRandomGetAlg", outputs="alg", shaped_by="")
def algorithm() -> Tensor[np.int32]:
    return np.int32(PHILOX)


def _declare(
    name: str, distribution: philox.Distribution, dtypes: frozenset[DType], default: DType
) -> None:
    def draw(shape: Any, source: Philox, dtype: DType) -> Any:
        sizes = checked_shape(per_axis(shape, "shape"), dtype)
        return distribution(source, math.prod(sizes), dtype).reshape(sizes)

    @kernel(name, shaped_by="shape", T=INDICES, Tseed=INDICES, dtype=dtypes)
    def from_seed(
        shape: Tensor[T], seed: Tensor[Tseed], /, *, dtype: DType = default
    ) -> Tensor[dtype]:
        return draw(shape, seeded(seed), dtype)

    @kernel(f"{name}V2", shaped_by="shape", Tshape=INDICES, dtype=dtypes)
    def from_key(
        shape: Tensor[Tshape],
        key: Tensor[np.uint64],
        counter: Tensor[np.uint64],
        alg: Tensor[np.int32],
        /,
        *,
        dtype: DType = default,
    ) -> Tensor[dtype]:
        return draw(shape, keyed(key, counter, alg), dtype)


_declare("StatelessRandomUniform", philox.uniform, FLOATS, FLOAT32)
_declare("StatelessRandomNormal", philox.normal, FLOATS, FLOAT32)
_declare("StatelessTruncatedNormal", philox.truncated_normal, FLOATS, FLOAT32)
_declare("StatelessRandomUniformFullInt", philox.bits, _WORDS, UINT64)


@kernel("StatelessRandomUniformInt", shaped_by="shape", T=INDICES, Tseed=INDICES, dtype=INDICES)
def integers_from_seed(
    shape: Tensor[T], seed: Tensor[Tseed], minval: Tensor[dtype], maxval: Tensor[dtype], /
) -> Tensor[dtype]:
    source = seeded(seed)
    return draw_integers(shape, minval, maxval, lambda _: source)


@kernel("StatelessRandomUniformIntV2", shaped_by="shape", Tshape=INDICES, dtype=_WORDS)
def integers_from_key(
    shape: Tensor[Tshape],
    key: Tensor[np.uint64],
    counter: Tensor[np.uint64],
    alg: Tensor[np.int32],
    minval: Tensor[dtype],
    maxval: Tensor[dtype],
    /,
) -> Tensor[dtype]:
    source = keyed(key, counter, alg)
    return draw_integers(shape, minval, maxval, lambda _: source)
