"""The Philox 4x32-10 generator, and TensorFlow's ways of turning its bits into numbers.

Philox has no running state: it scrambles a 128-bit counter, under a 64-bit key, into a block of
four 32-bit words. So any number of blocks can be made at once.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import evolve, frozen

from devices.dtypes import FLOAT32, FLOAT64, UINT32, UINT64, DType
from devices.kernels.numerics import MANTISSA_BITS

# A draw is given this many blocks for each number, as it can't tell how many it will reject.
BLOCKS_RESERVED = 256

_ROUNDS = 10
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], UINT64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], UINT64)
_BLOCKS_AT_ONCE = 8192  # So that the rounds work in the cache.
_LOW_WORD, _WORD_BITS = np.array(0xFFFFFFFF, UINT64), np.array(32, UINT64)

_LEAST_UNIFORM = 1e-7  # Keeps the logarithm of the Box-Muller transform finite.
_TRUNCATE_AT = 2


@frozen
class Philox:
    """A place in a stream of blocks."""

    key: int
    counter: int

    def skip(self, blocks: int) -> "Philox":
        return evolve(self, counter=(self.counter + blocks) % 2**128)

    def blocks(self, offsets: Any) -> Any:
        """A row of four words for each of the uint64 offsets from here."""
        key = np.array([[self.key % 2**32], [self.key >> 32]], UINT64)
        keys = (key + _KEY_STEPS * np.arange(_ROUNDS, dtype=UINT64)[:, None, None]) & _LOW_WORD
        low = offsets + np.uint64(self.counter % 2**64)
        counters = np.array([low, (low < offsets) + np.uint64(self.counter >> 64)])
        blocks = np.empty((len(offsets), 4), UINT32)
        for start in range(0, len(offsets), _BLOCKS_AT_ONCE):
            part = slice(start, start + _BLOCKS_AT_ONCE)
            blocks.T[0::2, part], blocks.T[1::2, part] = _scramble(counters[:, part], keys)
        return blocks

    def words(self, count: int) -> Any:
        return self.blocks(np.arange(-(-count // 4), dtype=UINT64)).reshape(-1)[:count]


def _scramble(counters: Any, keys: Any) -> tuple[Any, Any]:
    """Turn the two halves of each counter into words 0 and 2, and 1 and 3, of its block."""
    even, odd = counters & _LOW_WORD, counters >> _WORD_BITS
    for key in keys:
        products = (even * _MULTIPLIERS)[::-1]
        even = products >> _WORD_BITS
        even ^= odd
        even ^= key
        odd = products & _LOW_WORD
    return even, odd


Distribution = Callable[[Philox, int, DType], Any]


def uniform(source: Philox, count: int, dtype: DType) -> Any:
    """Numbers from 0 up to, but without, 1."""
    return fractions_of(source.words(count * _words_each(dtype)), dtype)


def bits(source: Philox, count: int, dtype: DType) -> Any:
    """Integers over the whole range of their type."""
    return source.words(count * _words_each(dtype)).view(dtype)


def uniform_integers(source: Philox, count: int, dtype: DType, low: int, high: int) -> Any:
    unsigned = bits(source, count, np.dtype(f"u{dtype.itemsize}"))
    return (unsigned % (high - low)).view(dtype) + low


def normal(source: Philox, count: int, dtype: DType) -> Any:
    words = source.words((count + count % 2) * _words_each(dtype))
    return normals_of(words, dtype)[:count].astype(dtype, copy=False)


def truncated_normal(source: Philox, count: int, dtype: DType) -> Any:
    """Normal numbers within two deviations.

    They come in groups, of as many as one block gives. Each group reads on in a stretch of the
    stream of its own, until it has accepted that many.
    """
    group_size = 4 // _words_each(dtype)
    groups = -(-count // group_size)
    numbers = np.empty(groups * group_size, dtype)
    unfinished = np.arange(groups)
    filled = np.zeros(groups, np.intp)
    while len(unfinished):  # Each pass accepts 95 numbers in 100.
        offsets = unfinished.astype(UINT64) * (group_size * BLOCKS_RESERVED // 4)
        drawn = normals_of(source.blocks(offsets).reshape(-1), dtype).reshape(-1, group_size)
        for column in drawn.T:
            accepted = (abs(column) < _TRUNCATE_AT) & (filled < group_size)
            numbers[(unfinished * group_size + filled)[accepted]] = column[accepted]
            filled += accepted
        unfinished, filled = unfinished[filled < group_size], filled[filled < group_size]
        source = source.skip(1)
    return numbers[:count]


def _words_each(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 1


def fractions_of(words: Any, dtype: DType) -> Any:
    """Read the low bits of each word, or pair of words, as a mantissa."""
    if dtype == FLOAT64:
        words = words[0::2].astype(UINT64) << _WORD_BITS | words[1::2]
    scale = 2 ** MANTISSA_BITS[dtype]
    fractions = (words & (scale - 1)).astype(FLOAT64 if dtype == FLOAT64 else FLOAT32)
    fractions /= scale
    return fractions.astype(dtype, copy=False)


def normals_of(words: Any, dtype: DType) -> Any:
    """A pair of normal numbers from each pair of uniform ones. Halves get float32."""
    numbers = fractions_of(words, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    radius = np.sqrt(-2 * np.log(np.maximum(numbers[0::2], _LEAST_UNIFORM)))
    angle = (math.tau * numbers[1::2].astype(FLOAT64)).astype(numbers.dtype)
    numbers[0::2], numbers[1::2] = radius * np.sin(angle), radius * np.cos(angle)
    return numbers
