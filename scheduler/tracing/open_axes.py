"""Which axes of a function's arguments are traced open, so that one trace serves all their sizes.

An axis is opened once it has had a second size, if the function can be traced so. Sizes of 0 and 1
are never open, since NumPy treats them apart: they broadcast, squeeze and reduce to nothing.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

# A call's structure, and then for each leaf its Python type, or its dtype and its shape.
Types = tuple[Any, ...]
Axis = tuple[int, int]  # The position of a leaf in such a tuple, and one of its axes.


def _sizes(types: Types) -> Iterator[tuple[Axis, int]]:
    for position, leaf in enumerate(types):
        if position and not isinstance(leaf, type):
            yield from (((position, axis), size) for axis, size in enumerate(leaf[1]) if size > 1)


def _opened(types: Types, axes: set[Axis]) -> Types:
    opened = list(types)
    for position in {position for position, _ in axes}:
        dtype, shape = types[position]
        opened[position] = (
            dtype,
            tuple(None if (position, a) in axes else n for a, n in enumerate(shape)),
        )
    return tuple(opened)


def with_open_rows(types: Types, are_rows: Sequence[bool]) -> Types:
    """A call's types, with the first axis open in those of its arrays that are rows."""
    arrays = (n for n, x in enumerate(types) if n and not isinstance(x, type) and x[1] != ())
    return _opened(types, {(n, 0) for n, is_rows in zip(arrays, are_rows, strict=True) if is_rows})


def family_of(types: Types) -> Hashable:
    """The key that calls share if they differ only in sizes that could be open."""
    return _opened(types, {axis for axis, _ in _sizes(types)})


class OpenAxes:
    """The axes that have varied among the calls of one family."""

    def __init__(self, first: Types) -> None:
        self._unvaried = dict(_sizes(first))
        self._open: set[Axis] = set()

    def opened(self, types: Types) -> Types:
        """A call's types, with None for each axis that has been opened so far."""
        return _opened(types, self._open)

    def widen(self, types: Types, can_trace: Callable[[Types], bool]) -> Types:
        """The types to trace this call with. Each axis is tried only when it first varies."""
        varied = {a: size for a, size in _sizes(types) if self._unvaried.get(a, size) != size}
        self._unvaried = {a: size for a, size in self._unvaried.items() if a not in varied}
        if varied and can_trace(_opened(types, self._open | varied.keys())):
            self._open = self._open | varied.keys()
        elif len(sizes := dict.fromkeys(varied.values())) > 1:
            for size in sizes:  # Axes of one size are likely to be one axis, so they go together.
                axes = {axis for axis in varied if varied[axis] == size}
                if can_trace(_opened(types, self._open | axes)):
                    self._open = self._open | axes
        wide = _opened(types, self._open)
        return wide if self._open and can_trace(wide) else types
