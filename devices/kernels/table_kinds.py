"""The kinds of lookup table. Each is a dict; they differ in what they allow."""

import copy
import math
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any, Self

import numpy as np

from devices.dtypes import STRING, DType, name_of
from devices.errors import Code, Error, invalid
from devices.kernels.hashing import MASK, murmur
from devices.kernels.operands import Ints, zeros
from devices.kernels.texts import listed, strings
from devices.shapes import checked_shape
from devices.transactions import Undo, Versioned

_BYTES_PER_ENTRY = 100  # Roughly, with the objects for its key and its value.


class LookupTable(Versioned):
    """A table that can be changed at any time. A handle and a reference are both this object.

    A scalar key or value is held as a Python object, a longer key as a tuple, and a longer value
    as an array.
    """

    key_shape: Ints = ()

    def __init__(self, name: str, key_dtype: DType, value_dtype: DType, value_shape: Ints = ()):
        super().__init__()
        self.name = name
        self.key_dtype = key_dtype
        self.value_dtype = value_dtype
        self.value_shape = value_shape
        self.entries: dict[Any, Any] = {}

    def __str__(self) -> str:
        return f"table {self.name!r}" if self.name else "table"

    @property
    def nbytes(self) -> int:
        return len(self.entries) * _BYTES_PER_ENTRY

    def copy(self) -> Self:
        table = copy.copy(self)
        Versioned.__init__(table)
        table.take_value(self)
        return table

    def take_value(self, copy: Self) -> None:
        vars(self).update(vars(copy), entries=copy.entries.copy())

    def excerpt(self, keys: Any) -> Self:
        """A table that has these keys as the current call sees them."""
        newer, undos = self.history()
        if not undos:
            return newer
        table = copy.copy(newer)
        self.check_dtypes(keys.dtype, self.value_dtype)
        self._values_shape(keys)
        wanted = self._keys(keys)
        table.entries = {key: newer.entries[key] for key in wanted if key in newer.entries}
        for undo in undos:
            undo(table)
        return table

    def _saved(self, keys: Iterable[Any]) -> tuple[Undo, int]:
        old = {key: self.entries.get(key) for key in keys}

        def undo(table: LookupTable) -> None:
            table.entries.update(old)
            for key in (key for key, value in old.items() if value is None):
                del table.entries[key]

        return undo, len(old) * _BYTES_PER_ENTRY

    def read(self) -> Any:
        """What a reference to it gives as a tensor: a container and a name."""
        return strings([b"localhost", self.name.encode(errors="surrogateescape")])

    def check_dtypes(self, keys: DType, values: DType) -> None:
        if keys != self.key_dtype or values != self.value_dtype:
            raise invalid(
                f"The {self} maps {name_of(self.key_dtype)} to {name_of(self.value_dtype)}, "
                f"not {name_of(keys)} to {name_of(values)}."
            )

    def find(self, keys: Any, default: Any) -> Any:
        self.check_dtypes(keys.dtype, default.dtype)
        shape = self._values_shape(keys)
        defaults: Iterable[Any]
        if default.shape == self.value_shape:
            defaults = repeat(default if self.value_shape else default.item())
        elif default.shape == shape:
            defaults = self._values(default)
        else:
            raise invalid(
                f"The default must have the shape {list(self.value_shape)} or {list(shape)}, "
                f"not {list(default.shape)}."
            )
        found = map(self.entries.get, self._keys(keys), defaults)
        if not self.value_shape:
            return np.fromiter(found, self.value_dtype, math.prod(shape)).reshape(shape)
        checked_shape(shape, self.value_dtype)
        return np.array(list(found), self.value_dtype).reshape(shape)

    def insert(self, keys: Any, values: Any) -> None:
        new = dict(self._pairs(keys, values))
        self.before_changing(partial(self._saved, new))
        self.entries.update(new)

    def remove(self, keys: Any) -> None:
        self.check_dtypes(keys.dtype, self.value_dtype)
        self._values_shape(keys)
        self.before_changing(partial(self._saved, removed := self._keys(keys)))
        for key in removed:
            self.entries.pop(key, None)

    def replace(self, keys: Any, values: Any) -> None:
        self.before_replacing()
        self.entries = dict(self._pairs(keys, values))

    def export(self) -> tuple[Any, Any]:
        count = len(self.entries)
        keys = np.array(list(self.entries), self.key_dtype)
        values = np.array(list(self.entries.values()), self.value_dtype)
        return keys.reshape(count, *self.key_shape), values.reshape(count, *self.value_shape)

    def _values_shape(self, keys: Any) -> Ints:
        outer = keys.ndim - len(self.key_shape)
        if keys.shape[outer:] != self.key_shape:
            raise invalid(
                f"The shape of the keys, {list(keys.shape)}, must end in {list(self.key_shape)}."
            )
        return (*keys.shape[:outer], *self.value_shape)

    def _pairs(self, keys: Any, values: Any) -> Iterable[tuple[Any, Any]]:
        self.check_dtypes(keys.dtype, values.dtype)
        if values.shape != (shape := self._values_shape(keys)):
            raise invalid(f"The values must have shape {list(shape)}, not {list(values.shape)}.")
        return zip(self._keys(keys), self._values(values), strict=True)

    def _keys(self, keys: Any) -> list[Any]:
        return listed(keys)

    def _values(self, values: Any) -> list[Any]:
        if not self.value_shape:
            return listed(values)
        count = math.prod(values.shape[: -len(self.value_shape)])
        return [row.copy() for row in values.reshape(count, *self.value_shape)]


class FixedTable(LookupTable):
    """A table that is filled once."""

    is_filled = False

    def find(self, keys: Any, default: Any) -> Any:
        if not self.is_filled:
            raise self._unfilled(Code.FAILED_PRECONDITION)
        return super().find(keys, default)

    def insert(self, keys: Any, values: Any) -> None:
        raise Error(Code.UNIMPLEMENTED, f"The {self} is not mutable, so it takes no insertions.")

    def remove(self, keys: Any) -> None:
        raise Error(Code.UNIMPLEMENTED, f"The {self} is not mutable, so it allows no removals.")

    def replace(self, keys: Any, values: Any) -> None:
        pairs = list(self._pairs(keys, values))
        if not pairs:
            raise invalid(f"The {self} can't be filled from empty tensors.")
        if self.is_filled:
            if len(pairs) == len(self.entries):
                return
            raise Error(Code.FAILED_PRECONDITION, f"The {self} was filled with other data before.")
        entries = dict(pairs)
        for key, value in pairs if len(entries) < len(pairs) else ():
            if entries[key] is not value and entries[key] != value:
                raise Error(
                    Code.FAILED_PRECONDITION,
                    f"The {self} is given two values for the key {key!r:.80}: "
                    f"{value!r:.80} and {entries[key]!r:.80}.",
                )
        self.before_replacing()
        self.entries, self.is_filled = entries, True

    def export(self) -> tuple[Any, Any]:
        if not self.is_filled:
            raise self._unfilled(Code.ABORTED)
        return super().export()

    def _unfilled(self, code: Code) -> Error:
        return Error(code, f"The {self} is not initialized. Run its initializer first.")


class DenseTable(LookupTable):
    """A mutable table that is imported and exported as the buckets of TensorFlow's own.

    Two keys are reserved, to mark the buckets that are empty and those whose entry was removed.
    """

    def __init__(
        self,
        name: str,
        reserved: list[Any],
        value_dtype: DType,
        value_shape: Ints,
        buckets: int,
        max_load: float,
    ):
        empty = reserved[0]
        super().__init__(name, empty.dtype, value_dtype, value_shape)
        if empty.ndim > 1 or not empty.size or any(key.shape != empty.shape for key in reserved):
            raise invalid("The empty and deleted keys must be scalars, or vectors of one length.")
        if not 0 < max_load < 1:
            raise invalid(f"Attr 'max_load_factor' must be between 0 and 1, not {max_load}.")
        if buckets < 4 or buckets & buckets - 1:
            raise invalid(f"The number of buckets must be a power of 2 from 4 up, not {buckets}.")
        self.key_shape = empty.shape
        self._empty = np.array(empty).reshape(1, -1)
        self._reserved = {self._any_keys(key)[0] for key in reserved}
        if len(self._reserved) < len(reserved):
            raise invalid("The empty and deleted keys must differ.")
        self._buckets = buckets
        self._max_load = max_load

    def insert(self, keys: Any, values: Any) -> None:
        most = len(self.entries) + keys.size // self._empty.size
        super().insert(keys, values)
        while most > self._buckets * self._max_load:
            self._buckets *= 2

    def replace(self, keys: Any, values: Any) -> None:
        self.check_dtypes(keys.dtype, values.dtype)
        count = keys.size // self._empty.size
        if not count or values.size != count * math.prod(self.value_shape):
            raise invalid(f"The {self} needs some buckets, with a key and a value for each.")
        rows = self._values(values.reshape(count, *self.value_shape))
        pairs = zip(self._any_keys(keys), rows, strict=True)
        self.before_replacing()
        self.entries = {key: value for key, value in pairs if key not in self._reserved}
        self._buckets = 1 << (count - 1).bit_length()

    def export(self) -> tuple[Any, Any]:
        checked_shape((self._buckets, self._empty.size), self.key_dtype)
        keys = self._empty.repeat(self._buckets, axis=0)
        values = zeros((self._buckets, math.prod(self.value_shape)), self.value_dtype)
        if places := self._places():
            keys[places], values[places] = (x.reshape(len(places), -1) for x in super().export())
        return keys, values

    def _places(self) -> list[int]:
        """For each entry, a bucket where TensorFlow's quadratic probing would find it."""
        taken: dict[int, None] = {}
        for key in self.entries:
            place, step = self._hash(key) % self._buckets, 0
            while place in taken:
                step += 1
                place = (place + step) % self._buckets
            taken[place] = None
        return list(taken)

    def _hash(self, key: Any) -> int:
        if not isinstance(key, tuple):
            return murmur(key) if self.key_dtype == STRING else int(key) & MASK
        state = 0
        for part in map(self._hash, key):
            state ^= part + 0x9E3779B97F4A7800 + (state << 10) + (state >> 4) & MASK
        return state

    def _any_keys(self, keys: Any) -> list[Any]:
        if self._empty.size == 1:
            return listed(keys)
        return list(map(tuple, keys.reshape(-1, self._empty.size).tolist()))

    def _keys(self, keys: Any) -> list[Any]:
        items = self._any_keys(keys)
        if not self._reserved.isdisjoint(items):
            raise invalid(f"The empty and deleted keys of the {self} can't be used as keys.")
        return items
