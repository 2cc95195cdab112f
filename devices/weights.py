"""A weight: a read-only tensor that is held once, in the layout that its readers need.

Native kernels read a matrix packed in panels. Once a weight has been packed in a layout that loses
nothing, its original array is freed, and is rebuilt only if NumPy code asks for it.
"""

import itertools
import weakref
from typing import Any, Protocol

import numpy as np

MIN_BYTES_FREED = 256 << 10  # A smaller original is not worth the cost of rebuilding it.

_serial_numbers = itertools.count()
_of_arrays: dict[int, "Weight"] = {}  # By the id of an array that something else owns.


class Layout(Protocol):
    """A way to hold a weight's elements. Layouts that hold them alike must be equal."""

    def pack(self, weight: "Weight") -> Any: ...

    @property
    def shares_memory(self) -> bool:
        """Whether what `pack` gives may keep the original alive."""

    def can_unpack(self, size: int) -> bool: ...

    def unpack(self, packed: Any, size: int) -> Any:
        """The original's elements, in a flat array."""


class Weight:
    """A tensor that never changes, with its packed forms. Any thread may use it."""

    __slots__ = (
        *("__weakref__", "_is_kept", "_original", "_owned", "dtype", "forms", "is_lent"),
        *("nbytes", "serial_number", "shape", "size"),
    )

    def __init__(self, array: Any, *, owns: bool = True) -> None:
        self.dtype, self.shape = array.dtype, array.shape
        self.size, self.nbytes = array.size, array.size * array.dtype.itemsize
        self.serial_number = next(_serial_numbers)  # Unlike an id, it is never used again.
        self.forms: dict[Layout, Any] = {}
        self.is_lent = False  # NumPy code has had the original, and may still hold a view of it.
        self._owned = array if owns else None
        self._original = weakref.ref(array)
        self._is_kept = not owns or self.nbytes < MIN_BYTES_FREED

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the plain array, since another process packs it for its own kernels."""
        return Weight, (self.lend(keep=False),)

    @property
    def is_freed(self) -> bool:
        return self._owned is None and not self._is_kept

    @property
    def may_be_freed(self) -> bool:
        """Whether a form that can be unpacked would free the original."""
        return self._owned is not None and not self._is_kept

    @property
    def is_borrowed(self) -> bool:
        """Whether something else owns the original, which no form may then keep alive."""
        return self._owned is None and self._is_kept

    def lend(self, *, keep: bool) -> Any:
        """The original, for NumPy code. A reader that will come again should `keep` it."""
        array = self.array(keep=keep)
        if not self.is_lent and isinstance(array, np.ndarray):  # One on a GPU has no such flag.
            array.flags.writeable, self.is_lent = False, True
        return array

    def array(self, *, keep: bool = False) -> Any:
        """The original, for code that keeps no view of it."""
        if (array := self._original()) is None:
            forms = self.forms.copy().items()
            layout, packed = next(form for form in forms if form[0].can_unpack(self.size))
            array = layout.unpack(packed, self.size).reshape(self.shape)
            array.flags.writeable = False
            self._original = weakref.ref(array)
        if keep and not self._is_kept:
            self._owned, self._is_kept = array, True
        return array

    def add_form(self, layout: Layout) -> None:
        """Pack it in a layout. If threads do this at once, one of their copies stays."""
        if layout not in self.forms:
            self.forms.setdefault(layout, layout.pack(self))
            if not self._is_kept and layout.can_unpack(self.size):
                self._owned = None
                for borrower in [other for other in self.forms.copy() if other.shares_memory]:
                    self.forms.pop(borrower, None)


def as_weight(value: Any) -> Weight:
    """Give the one weight of an array that nobody writes to. It lasts as long as the array."""
    if type(value) is Weight:
        return value
    if (weight := _of_arrays.get(id(value))) is None:
        weight = _of_arrays.setdefault(id(value), Weight(value, owns=False))
        weakref.finalize(value, _of_arrays.pop, id(value), None)
    return weight
