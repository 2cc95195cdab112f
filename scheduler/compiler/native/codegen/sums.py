"""The innermost code of a product, a convolution or a pool: one tile's sums, in registers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devices.dtypes import DType
from scheduler.compiler.native.codegen.formulas import Formula, from_bits
from scheduler.compiler.native.codegen.ir import Local, Pointer, Value
from scheduler.compiler.native.codegen.maths import multiply_add
from scheduler.compiler.native.codegen.operations import OPERATIONS
from scheduler.compiler.native.codegen.quantized import add_dots
from scheduler.compiler.native.codegen.target import Dots
from scheduler.compiler.native.codegen.tiling import LONGEST_SUM, Tile
from scheduler.compiler.native.steps import DEPTHWISE, PADDING, PRODUCT
from scheduler.compiler.native.views import Ints

LINE_BYTES = 64


class Form(NamedTuple):
    formula: Formula
    kind: str
    dtype: DType
    tile: Tile
    panel: int | None  # The columns of a panel, if the weights are packed.
    last_widths: Ints  # The strips' widths in the last tile, if it is narrower than the others.
    by_rows: bool  # A cell finishes each row of tiles before the next, and not each column.
    has_short_tiles: bool  # The last few have fewer rows, so that together they waste at most one.
    is_long: bool  # Its sums may have several parts.
    prefetches: bool
    in_bands: bool
    pairs_rows: bool  # Its formula is long, and is evaluated for two rows at once.
    fetches_results: bool
    dots: Dots | None  # For a product of bytes.


class TileGrid(NamedTuple):
    """A product's grid of cells. A cell is a block of tiles, at one index of the batch."""

    sizes: Any  # The sizes of the grid's axes, but for the first.
    columns_first: Any  # Whether the last two of those are (across, down), not (down, across).
    rows: Any
    columns: Any
    block_down: Any  # The tiles of a block.
    block_across: Any
    tall_tiles: Any
    stride_ahead: Any  # The bytes that are prefetched at each step of a tile.


class Taps(NamedTuple):
    source: Any
    table: Any
    padding: Any
    weights: Any
    count: Any
    depth: Any
    initial: Any


class Sums:
    """Writes the code that computes one tile."""

    def __init__(
        self,
        form: Form,
        rows: int,
        grid: TileGrid,
        taps: Taps,
        top: Value,
        column: Value,
        turn: Value,
    ) -> None:
        self._form, self._grid, self._taps, self._top, self._turn = form, grid, taps, top, turn
        self._code, tile, lanes = top.code, form.tile, form.tile.lanes
        self._left = column * tile.columns
        self._initial = from_bits(taps.initial, form.dtype).splat(lanes)
        self._totals = [[Local(self._initial) for _ in range(tile.vectors)] for _ in range(rows)]
        starts = range(0, tile.columns, lanes)
        self._masks: list[Value | None] = [None] * tile.vectors
        if form.last_widths:
            room = (grid.columns - self._left).at_most(tile.columns).resize("i32").splat(lanes)
            self._masks = [self._code.vector("i32", range(n, n + lanes)) < room for n in starts]
        if form.panel:  # Past the last panel, the last is read again.
            first, last = column * (tile.columns // form.panel), (grid.columns - 1) // form.panel
            numbers = [first, *((first + n).at_most(last) for n in range(1, tile.vectors))]
            panels = [taps.weights.at(number).start for number in numbers]
            self._weights = [panels[n // form.panel] + n % form.panel for n in starts]
        elif taps.weights:
            self._weights = [taps.weights.start + self._left + n for n in starts]

    def write(self, results: Pointer) -> None:
        """Leave the tile in `results`."""
        code, taps = self._code, self._taps
        if taps.table:
            with code.loop(0, taps.count) as tap:
                entries = taps.table.at(tap).start + self._top
                starts = [self._start((entries + row).load()) for row in range(len(self._totals))]
                if self._form.kind == PRODUCT:
                    self._multiply(starts, tap * taps.depth, code.constant(0), taps.depth)
                else:
                    self._combine(starts, tap)
            self._store(results)
            return
        starts, zero = self._row_starts(), code.constant(0)
        if not self._form.is_long:
            self._multiply(starts, zero, zero, taps.depth)
            self._store(results)
            return
        self._store(results)
        with code.loop(0, taps.depth, LONGEST_SUM) as first:
            self._multiply(starts, zero, first, (first + LONGEST_SUM).at_most(taps.depth))
            for place, total in self._places(results):
                place.store(place.load(self._form.tile.lanes) + total.value)
                total.value = self._initial

    def copy_weights(self, index: Value, target: Pointer) -> None:
        for vector in range(self._form.tile.vectors):
            (target + vector * self._form.tile.lanes).store(self._weight(index, vector))

    def add_band(self, results: Pointer, first: Value, last: Value, copy: Pointer | None) -> None:
        """Add to the tile in `results`, or with the first band begin it."""
        code, tile, starts = self._code, self._form.tile, self._row_starts()
        with code.when(first.differs(0)):
            for place, total in self._places(results):
                total.value = place.load(tile.lanes)
        with code.loop(first, last) as k:
            if copy:  # The next band comes in while this one is multiplied.
                ahead = self._weights[0] + (k + (last - first)) * self._taps.weights.strides[0]
                for column in range(0, tile.columns, LINE_BYTES // self._form.dtype.itemsize):
                    (ahead + column).prefetch()

            def weight(vector: int) -> Value:
                if copy is None:
                    return self._weight(k, vector)
                return (copy + (k - first) * tile.columns + vector * tile.lanes).load(tile.lanes)

            inputs = [[start + k] for start in starts]
            _add_outer_product(self._totals, inputs, lambda vector: [weight(vector)], None)
        self._store(results)

    def _row_starts(self) -> list[Pointer]:
        rows = ((self._top + n).at_most(self._grid.rows - 1) for n in range(len(self._totals)))
        return [self._taps.source.at(row).start for row in rows]

    def _places(self, results: Pointer) -> list[tuple[Pointer, Local]]:
        totals = (total for row in self._totals for total in row)
        return [(results + n * self._form.tile.lanes, total) for n, total in enumerate(totals)]

    def _store(self, results: Pointer) -> None:
        for place, total in self._places(results):
            place.store(total.value)

    def _start(self, entry: Value) -> Pointer:
        start: Pointer = self._taps.source.start + entry.resize("i64")
        if not (padding := self._taps.padding):
            return start
        address = entry.equals(PADDING).choose(padding.start.address, start.address)
        return Pointer(address, start.element)

    def _weight(self, index: Value, vector: int) -> Value:
        lanes, panel = self._form.tile.lanes, self._form.panel
        start: Pointer = self._weights[vector] + index * (panel or self._taps.weights.strides[0])
        return start.load(lanes, None if panel else self._masks[vector])

    def _multiply(
        self, starts: Sequence[Pointer], before: Value, first: Value, last: Value
    ) -> None:
        """Add the products of these elements of each row. `before` weights have been used."""
        dots = self._form.dots
        words = range(dots.words if dots else 1)
        with self._code.loop(first, last, len(words)) as k:
            if self._form.prefetches:
                for word in words:
                    self._prefetch(before + k + word)
            _add_outer_product(
                self._totals,
                [[start + (k + word) for word in words] for start in starts],
                lambda vector: [self._weight(before + k + word, vector) for word in words],
                dots,
            )

    def _prefetch(self, index: Value) -> None:
        """The tiles that share a panel each fetch a part of the next one, at an even pace."""
        taps = self._taps
        following = Pointer((self._weights[0] + taps.weights.strides[0]).address, "i8")
        place = following + (self._turn * taps.count * taps.depth + index) * self._grid.stride_ahead
        place.prefetch()

    def _combine(self, starts: Sequence[Pointer], tap: Value) -> None:
        kind, lanes = self._form.kind, self._form.tile.lanes
        for vector, mask in enumerate(self._masks):
            weight = self._weight(tap, vector) if kind == DEPTHWISE else None
            for start, totals in zip(starts, self._totals, strict=True):
                total, value = (
                    totals[vector],
                    (start + (self._left + vector * lanes)).load(lanes, mask),
                )
                if weight:
                    total.value = multiply_add(value, weight, total.value)
                else:
                    total.value = OPERATIONS[kind].write(total.value, value)


def _add_outer_product(
    totals: list[list[Local]],
    inputs: list[list[Pointer]],
    weights: Callable[[int], list[Value]],
    dots: Dots | None,
) -> None:
    """The shorter of its sides stays in registers. Only bytes come several at a step."""
    rows, vectors = len(totals), len(totals[0])
    pairs = [(row, vector) for row in range(rows) for vector in range(vectors)]
    if vectors > rows:
        pairs.sort(key=lambda pair: pair[1])
    across: dict[int, list[Value]] = {}
    down: dict[int, list[Value]] = {}
    for row, vector in pairs:
        total = totals[row][vector]
        if vector not in across:
            across[vector] = weights(vector)
        if row not in down:
            down[row] = [x.load().splat(across[vector][0].type.lanes) for x in inputs[row]]
        if dots:
            total.value = add_dots(dots, total.value, down[row], across[vector])
        else:
            total.value = multiply_add(down[row][0], across[vector][0], total.value)
