"""From one row's events to bars that can be seen: what is too narrow is merged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

CELL = 2  # Pixels. Narrower bars are merged, cell by cell.
LEVELS = 5  # Of how full a cell is.


class Bar(NamedTuple):
    left: float
    right: float
    colour: str
    labels: tuple[str, ...] = ()  # The first that fits is written.
    tooltip: tuple[str, ...] = ()
    height: float = 1.0  # As a part of its row's.


def merged(narrow: Iterable[tuple[float, float, str]]) -> Iterator[Bar]:
    """Spans of (left, right, colour) as cells.

    A cell has the colour that fills the most of it, and is as tall as it is full.
    """
    cells: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for left, right, colour in narrow:
        for cell in range(int(left // CELL), int(max(left, right - 1e-9) // CELL) + 1):
            cells[cell][colour] += min(right, (cell + 1) * CELL) - max(left, cell * CELL)

    def look(numbered: tuple[int, int]) -> tuple[int, str, float]:
        position, cell = numbered  # Their difference stays the same along a run of neighbours.
        widths = cells[cell]
        level = min(int(LEVELS * sum(widths.values()) / CELL) + 1, LEVELS)
        return cell - position, max(widths, key=widths.__getitem__), level / LEVELS

    for (_, colour, height), run in groupby(enumerate(sorted(cells)), look):
        alike = [cell for _, cell in run]
        yield Bar(alike[0] * CELL, (alike[-1] + 1) * CELL, colour, height=height)


def joined(spans: Iterable[tuple[float, float]]) -> Iterator[tuple[float, float]]:
    """The stretches that any of the spans covers."""
    stretch = None
    for left, right in sorted(spans):
        if stretch and left > stretch[1]:
            yield stretch
            stretch = None
        stretch = (stretch[0], max(stretch[1], right)) if stretch else (left, right)
    if stretch:
        yield stretch
