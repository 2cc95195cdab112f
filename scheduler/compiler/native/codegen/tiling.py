"""Choose the tile of results that a kernel keeps in registers, and the panels that feed it."""

from functools import lru_cache
from typing import NamedTuple

from devices.dtypes import DType
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.steps import PRODUCT
from scheduler.compiler.native.symbols import Size, ceil_div, is_static

MAX_ROWS = 6  # Each takes a general register for its address.
LONGEST_SUM = 4096  # A longer one is added up in such parts, or its errors would grow with it.
_MAX_VECTORS = 8
_MANY = 3 * 4 * 5 * 7 * 64  # Every tile divides this, so it stands for a size that varies.


class Tile(NamedTuple):
    """The tile's shape changes no bit of a result."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def has_short_sums(inner: Size, is_large: bool) -> bool:
    """Whether each sum is known to have one part. Only a large matrix is worth a guard for it."""
    return bool((is_large or is_static(inner)) and inner <= LONGEST_SUM)


def panel_width(kind: str, columns: Size, dtype: DType, target: Target) -> int:
    """The columns in a panel. They ignore the rows, so one copy of the weights serves all calls."""
    return choose_tile(kind, _MANY, columns, None, dtype, target).columns


def choose_tile(
    kind: str, rows: Size, columns: Size, panel: int | None, dtype: DType, target: Target
) -> Tile:
    """The tile that covers the results soonest, of those that are whole panels wide."""
    rows, columns = (size if is_static(size) else _MANY for size in (rows, columns))
    lanes = target.lanes_of(dtype)
    words = target.dots.words if dtype.kind == "i" else 1
    return _quickest(kind, rows, columns, (panel or lanes) // lanes, lanes, target.registers, words)


@lru_cache(maxsize=1024)
def _quickest(
    kind: str, rows: int, columns: int, step: int, lanes: int, registers: int, words: int
) -> Tile:
    spare = 1 if words == 1 else 2 * words  # For the other side's operands, and partial sums.
    tiles = [
        Tile(height, vectors, lanes)
        for height in range(1, min(rows, MAX_ROWS) + 1)
        for vectors in range(step, _MAX_VECTORS + 1, step)
        if height * vectors + words * min(height, vectors) + spare <= registers
    ]

    def total(tile: Tile) -> float:
        return float(
            ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * cycles(kind, tile)
        )

    return min(tiles, key=total)


def cycles(kind: str, tile: Tile) -> float:
    """The cycles for one tap. A core starts two sums and two loads in each; a sum takes four."""
    sums = tile.rows * tile.vectors
    if kind != PRODUCT:
        return max((sums + tile.vectors) / 2 + tile.rows, 4) + 0.5
    # Weights come from further away than inputs do, and no load is quite free.
    bound = max(sums / 2, (tile.rows + tile.vectors) / 2, 4, tile.vectors * 1.5)
    return bound + tile.vectors / 8 + tile.rows / 20 + 0.25
