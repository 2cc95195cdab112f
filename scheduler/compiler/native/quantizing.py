"""The layout of weights in 8 bits, and the file that holds their originals meanwhile."""

import os
import tempfile
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import FLOAT32, INT8, INT32
from devices.weights import Weight
from scheduler.background import checkpoint
from scheduler.compiler.native.codegen.cache import private_folder
from scheduler.compiler.native.codegen.quantized import WORD_BYTES
from scheduler.compiler.native.codegen.target import Dots
from scheduler.compiler.native.symbols import ceil_div
from scheduler.compiler.native.views import View, aligned_empty, strided

_CHUNK_SIZE = 1 << 18
_MAX_LEVEL = 127


def words_for(depth: int, dots: Dots) -> int:
    """How many words hold so many bytes, in whole steps of a kernel."""
    return int(ceil_div(depth, WORD_BYTES * dots.words) * dots.words)


class Quantized(NamedTuple):
    """A view [taps, depth, columns] of a weight, with a step for each column.

    It is held as int32s: the panels, the bits of each column's step, and each column's sum.
    """

    source: Any  # The layout in which that view finds the weight.
    shape: tuple[int, int, int]
    strides: tuple[int, ...]
    offset: int
    width: int
    dots: Dots

    @property
    def shares_memory(self) -> bool:
        return False

    @property
    def panels_shape(self) -> tuple[int, int, int]:
        taps, depth, columns = self.shape
        return ceil_div(columns, self.width), taps * words_for(depth, self.dots), self.width

    @property
    def size(self) -> int:
        count, words, width = self.panels_shape
        return count * (words + 2) * width

    def parts(self, whole: View) -> tuple[View, View, View]:
        """The panels, the steps and the sums."""
        (count, words, width), columns = self.panels_shape, self.shape[-1]
        steps, sums = (whole.span(0, count * (words + n) * width, columns) for n in (0, 1))
        return View.whole(whole.buffer, self.panels_shape), steps, sums

    def pack(self, weight: Weight) -> NDArray[Any]:
        matrix = strided(self.source.borrow(weight).ravel(), self.shape, self.strides, self.offset)
        (count, words, width), packed = self.panels_shape, aligned_empty((self.size,), INT32)
        panels = packed[: count * words * width].reshape(count, words, width)
        steps, sums = packed[panels.size :].reshape(2, count, width)
        at_once = max(_CHUNK_SIZE // (WORD_BYTES * words * width), 1)
        for first in range(0, count, at_once):
            checkpoint()
            own = slice(first, first + at_once)
            columns = matrix[..., first * width : own.stop * width]
            levels, step = self._quantize(columns, len(panels[own]) * width)
            in_words = levels.reshape(words, WORD_BYTES, -1, width).transpose(2, 0, 3, 1)
            panels[own].view(INT8).reshape(in_words.shape)[...] = in_words
            steps[own].flat, sums[own].flat = step.view(INT32), levels.sum(0, INT32)
        return packed

    def _quantize(self, matrix: NDArray[Any], count: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The levels of some columns, filled out with zeros to so many, and their steps."""
        taps, depth, columns = matrix.shape
        x = np.zeros((taps, WORD_BYTES * words_for(depth, self.dots), count), FLOAT32)
        x[:, :depth, :columns] = matrix
        x = x.reshape(-1, count)
        with np.errstate(all="ignore"):
            step = _pair_sums(x) / (_MAX_LEVEL - 1) if self.dots is Dots.PAIRS else _largest(x)
            step[~np.isfinite(step)] = np.nan
            levels = np.rint(np.divide(x, step, x), x)
            levels[:, ~(step >= np.finfo(FLOAT32).tiny)] = 0
        return levels.astype(INT8), step

    def can_unpack(self, size: int) -> bool:
        return False

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        raise NotImplementedError("It can't, as `can_unpack` says.")


def _largest(x: NDArray[Any]) -> Any:
    return abs(x).max(0) / _MAX_LEVEL


def _pair_sums(x: NDArray[Any]) -> Any:
    """For each column, the most that the weights of one sign in a 16-bit sum add up to.

    Such a sum has four products: a pair from each of two words. With levels that add up to 128 at
    most, rounding included, no activations can overflow it.
    """
    largest = np.zeros(x.shape[1], FLOAT32)
    for part in (np.maximum(x, 0), np.maximum(-x, 0)):
        words = part.reshape(-1, 2, WORD_BYTES, x.shape[1])
        both = words[:, 0] + words[:, 1]
        largest = np.maximum(largest, (both[:, ::2] + both[:, 1::2]).max((0, 1)))
    return largest


class Spill:
    """A file with no name, for the originals that `save`, a read or an exact call may yet need."""

    shares_memory = False

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=private_folder("weights"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def pack(self, weight: Weight) -> tuple[int, Any]:
        start = self._file.tell()
        self._file.write(np.ascontiguousarray(weight.array()).view(np.uint8).data)
        self._file.flush()
        return start, weight.dtype

    def can_unpack(self, size: int) -> bool:
        return True

    def unpack(self, packed: tuple[int, Any], size: int) -> NDArray[Any]:
        start, dtype = packed
        rest = (array := np.empty(size, dtype)).view(np.uint8).data
        while rest:  # Not `read`, whose position a forked child shares.
            if not (count := os.preadv(self._file.fileno(), [rest], start)):
                raise OSError("The file of a weight's exact values has been cut short.")
            rest, start = rest[count:], start + count
        return array
