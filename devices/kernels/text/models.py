"""Reading the models of the fast tokenizers: FlatBuffers, with tries in Darts-clone's format.

A model is a tensor of bytes that each call is given. It is read once into Python's own structures,
with every offset checked, so a damaged one is an error.
"""

import struct
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import INT64, STRING, UINT8, UINT32
from devices.errors import invalid
from devices.kernels.text import library
from devices.kernels.texts import runs, strings

M = TypeVar("M")

MAX_KEY_BYTES = 1 << 10
MAX_TRIE_BYTES = 1 << 28  # In the prefixes of all its keys. A real trie has a few millions.

_HAS_VALUE, _IS_VALUE = 1 << 8, 1 << 31
_BYTES = strings(bytes([byte]) for byte in range(256))


class Table:
    """A table of a FlatBuffer, whose fields are numbered as its schema orders them."""

    def __init__(self, data: bytes, place: int = 0) -> None:
        """`place` is where the offset of the table is."""
        self._data = data
        self._table = library("flatbuffers").table.Table(data, 0)
        self._table.Pos = self._table.Indirect(place)

    def _slot(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def _required(self, field: int) -> int:
        if not (slot := self._slot(field)):
            raise ValueError(f"field {field} is missing")
        return slot

    def number(self, field: int, code: str, default: int = 0) -> Any:
        """`code` is its type, as `struct` writes it."""
        if not (slot := self._slot(field)):
            return default
        return struct.unpack_from(f"<{code}", self._data, self._table.Pos + slot)[0]

    def vector(self, field: int, dtype: Any) -> Any:
        slot = self._required(field)
        count, start = self._table.VectorLen(slot), self._table.Vector(slot)
        return np.frombuffer(self._data, dtype, count, start)

    def string(self, field: int) -> bytes:
        return bytes(self.vector(field, UINT8))

    def strings(self, field: int) -> list[bytes]:
        offsets, start = self.vector(field, UINT32), self._table.Vector(self._required(field))
        found, room = [], len(self._data)
        for index in range(len(offsets)):
            found.append(self._table.String(start + 4 * index))
            if (room := room - len(found[-1])) < 0:
                raise ValueError("its strings are longer than it is")
        return found

    def table(self, field: int) -> "Table":
        return Table(self._data, self._table.Pos + self._required(field))


def model_reader(kind: str) -> Callable[[Callable[[Table], M]], Callable[[Any], M]]:
    """Make a reader of a root table take a tensor. What it reads lives as long as the tensor."""

    def decorate(read: Callable[[Table], M]) -> Callable[[Any], M]:
        known: dict[int, tuple[bytes, M]] = {}

        @wraps(read)
        def read_once(tensor: Any) -> M:
            if entry := known.get(id(tensor)):
                data, model = entry
                # A variable, or a caller's array, may have been written to since.
                if len(data) == tensor.size and data.startswith(np.ascontiguousarray(tensor).data):
                    return model
            data = tensor.tobytes()
            try:
                model = read(Table(data))
            except (ValueError, TypeError, IndexError, RuntimeError, struct.error) as error:
                raise invalid(f"The {kind} model is damaged: {error}.") from None
            if not entry:
                weakref.finalize(tensor, known.pop, id(tensor), None)
            known[id(tensor)] = data, model
            return model

        return read_once

    return decorate


def trie_entries(units: Any, root: int = 0) -> dict[bytes, int]:
    """Every key below a node of a trie, with its value.

    A node's child for a byte is the unit at `base ^ byte`, if that unit has the byte for its label.
    The node's value, if it has one, is in the unit at `base`.
    """
    units = units.astype(INT64)
    places = np.arange(len(units))
    bases = places ^ (units >> 10 << ((units & 0x200) >> 6))
    children = places[(units & _IS_VALUE == 0) & (units & 0xFF > 0)]
    parents = children ^ (units[children] & 0xFF)
    order = parents.argsort()
    children, parents = children[order], parents[order]

    entries: dict[bytes, int] = {}
    nodes, keys, room = np.array([root]), np.array([b""], STRING), MAX_TRIE_BYTES
    for depth in range(1, MAX_KEY_BYTES):
        starts = parents.searchsorted(bases[nodes])
        counts = parents.searchsorted(bases[nodes], "right") - starts
        if not (total := int(counts.sum())):
            return entries
        if (room := room - total * (depth + 64)) < 0:
            break
        nodes = children[runs(starts, counts)]
        keys = keys.repeat(counts) + _BYTES[units[nodes] & 0xFF]
        has_value = units[nodes] & _HAS_VALUE > 0
        values = units[bases[nodes[has_value]]] & ~_IS_VALUE
        entries.update(zip(keys[has_value].tolist(), values.tolist(), strict=True))
    raise ValueError("its trie has no end")
