"""The layouts in which kernels read weights. A `Weight` keeps its copy in each that is used."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import FLOAT32, INT64, DType
from devices.weights import Layout, Weight
from scheduler.background import checkpoint
from scheduler.compiler.native.quantizing import Quantized, Spill
from scheduler.compiler.native.symbols import ceil_div
from scheduler.compiler.native.views import Ints, aligned_empty, strided

_CHUNK_SIZE = 1 << 21  # The elements that are copied between two checkpoints.
_TRIMMED_BYTES = 16 << 20

_layouts: WeakValueDictionary[Any, "Packed"] = WeakValueDictionary()


class Packing(NamedTuple):
    """A view of a flat array. With a `width`, it is of matrices, to be cut into such panels."""

    shape: Ints
    strides: Ints
    offset: int
    width: int | None = None

    @property
    def packed_shape(self) -> Ints:
        if self.width is None:
            return self.shape
        *batch, inner, columns = self.shape
        return (*batch, ceil_div(columns, self.width), inner, self.width)

    def covers(self, size: int) -> bool:
        """Whether the view has each of so many elements once."""
        count = 1
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride != count:
                return False
            count *= length
        return count == size

    def pack(self, flat: NDArray[Any]) -> NDArray[Any]:
        packed = aligned_empty(self.packed_shape, flat.dtype)
        if self.width and (rest := self.shape[-1] % self.width):
            packed[..., -1, :, rest:] = 0
        for original, copy in self._parts(flat, packed):
            copy[...] = original
        return packed

    def unpack(self, packed: NDArray[Any]) -> NDArray[Any]:
        flat = np.empty(math.prod(self.shape), packed.dtype)
        for original, copy in self._parts(flat, packed.reshape(self.packed_shape)):
            original[...] = copy
        return flat

    def _parts(self, flat: NDArray[Any], packed: NDArray[Any]) -> Iterator[tuple[Any, Any]]:
        """Views of the same elements in both arrays."""
        view = strided(flat.ravel(), self.shape, self.strides, self.offset)
        if (width := self.width) is None:
            yield view, packed
            return
        whole, rest = divmod(self.shape[-1], width)
        step = max(_CHUNK_SIZE * whole // max(packed.size, 1), 1)
        panels = view[..., : whole * width].reshape(*self.shape[:-1], whole, width).swapaxes(-2, -3)
        for start in range(0, whole, step):
            checkpoint()
            own = slice(start, min(start + step, whole))
            yield panels[..., own, :, :], packed[..., own, :, :]
        if rest:
            yield view[..., -rest:], packed[..., whole, :, :rest]


class Conversion(Protocol):
    """A packing that computes new elements."""

    def pack(self, array: NDArray[Any], /) -> NDArray[Any]: ...

    def covers(self, size: int) -> bool:
        """Whether it has an `unpack`, which gives the old ones back."""


class Widened(NamedTuple):
    """The conversion of a narrow type to float32."""

    dtype: DType

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.astype(FLOAT32)

    def covers(self, size: int) -> bool:
        return False  # The original is the smaller, and stays.


class Packed:
    """A weight after each of some packings. After none, it is the original."""

    def __init__(self, packings: tuple[Any, ...]) -> None:
        self.packings = packings
        self.shares_memory = not packings

    @staticmethod
    def by(*packings: "Packing | Conversion") -> "Packed":
        return _layouts.setdefault(packings, Packed(packings))

    def pack(self, weight: Weight) -> NDArray[Any]:
        return self.borrow(weight, keep=not self.packings)

    def borrow(self, weight: Weight, *, keep: bool = False) -> NDArray[Any]:
        """The weight in this layout, for another to be made from it."""
        array = _elements(weight, keep=keep)
        for packing in self.packings:
            array = packing.pack(array)
        return array

    def can_unpack(self, size: int) -> bool:
        return bool(self.packings) and all(packing.covers(size) for packing in self.packings)

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        for packing in reversed(self.packings):
            packed = packing.unpack(packed)
        return packed


class _Description(np.ndarray[Any, Any]):
    """A table's address and the width of its panels, which keeps the table alive."""

    table: NDArray[Any]


class LookupMatrix:
    """A matrix whose rows are looked up, in whichever form it is already held.

    A language model also multiplies by its embeddings, transposed. Rows are then read from those
    panels, so that the original can go.
    """

    shares_memory = True

    def __init__(self, rows: int, length: int) -> None:
        self._transposed = (length, rows), (1, length), 0

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(rows: int, length: int) -> "LookupMatrix":
        return LookupMatrix(rows, length)

    def pack(self, weight: Weight) -> NDArray[Any]:
        table, width = self._panels(weight) or (_elements(weight, keep=weight.is_freed), 1)
        description = np.array([table.ctypes.data, width], INT64).view(_Description)
        description.table = table
        return description

    def can_unpack(self, size: int) -> bool:
        return False

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        raise NotImplementedError("It can't, as `can_unpack` says.")

    def _panels(self, weight: Weight) -> tuple[NDArray[Any], int] | None:
        for layout, panels in weight.forms.copy().items() if weight.is_freed else ():
            match getattr(layout, "packings", None):
                case [packing] if packing[:3] == self._transposed and packing.width:
                    return panels, packing.width
        return None


def pack_all(wanted: Sequence[tuple[Weight, Layout]]) -> None:
    """First the originals that must stay, and last the tables, which use what is left."""
    freed, spill = 0, cache(Spill)
    for weight, layout in sorted(wanted, key=lambda pair: _turn(pair[1])):
        if layout not in weight.forms:
            weight.add_form(layout)
            if isinstance(layout, Quantized) and weight.may_be_freed:
                with suppress(OSError):  # With no room on the disk, the original stays in memory.
                    weight.add_form(spill())
            freed += weight.nbytes * weight.is_freed
            if freed >= _TRIMMED_BYTES:
                freed = _give_memory_back()
    if freed:
        _give_memory_back()


def _turn(layout: Layout) -> int:
    return 2 if isinstance(layout, LookupMatrix) else not layout.shares_memory


def _elements(weight: Weight, *, keep: bool) -> NDArray[Any]:
    """The original's, in the order in which they lie in memory."""
    flat: NDArray[Any] = weight.array(keep=keep).ravel("K")
    if weight.is_borrowed:  # Whoever uses the weight holds the original meanwhile.
        unowned = np.asarray(SimpleNamespace(__array_interface__=flat.__array_interface__))
        return unowned.view(flat.dtype)  # The interface has no name for bfloat16.
    return flat


def _give_memory_back() -> int:
    """glibc keeps freed blocks of up to 32 MiB until it is asked to return them."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)
    return 0
