"""The kernel of a nest that has a head: products, convolutions, pools and sums down columns.

It keeps a tile of results in registers while it goes through the taps, and then runs the nest's
formula on the tile, so that a bias, a residual or an activation costs no pass over memory.
"""

import math
import operator
from typing import Any

import numpy as np

from scheduler.compiler.native.codegen.formulas import (
    Formula,
    Operands,
    Strip,
    evaluate,
    strip_widths,
    strips,
)
from scheduler.compiler.native.codegen.ir import FLAG, Pointer, Value
from scheduler.compiler.native.codegen.launch import (
    BYTE_TIME,
    INSTRUCTION_TIME,
    LAUNCH_TIME,
    WORTH_SHARING,
    KernelScope,
    Launch,
    block_size,
    task_time,
    unravel,
)
from scheduler.compiler.native.codegen.operations import ELEMENTS, cost_of
from scheduler.compiler.native.codegen.sums import LINE_BYTES, Form, Sums, Taps, TileGrid
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.codegen.tiling import choose_tile, cycles, has_short_sums
from scheduler.compiler.native.steps import PRODUCT, Head, Nest
from scheduler.compiler.native.symbols import ceil_div, deferred, deferred_items, is_static, typical

CYCLE_TIME = 0.28
_DOTS_FACTOR = 1.5  # A step of bytes takes this much longer than one of floats.
_BLOCK_TILES = 24  # A panel of weights serves this many tiles while it is near.
_LONGEST_CELL = 100_000  # Nanoseconds.
_NEAR_BYTES = 16 << 10  # Half of a first-level cache.
_FAR_BYTES = 256 << 10  # Weights of this size are not in the second-level cache when next wanted.
_FEW_ROWS = 128  # With more, a tile's worth of wasted rows is not worth more code.
_SHORTER_BY = 2
# A far matrix that is not packed has each row on another page. So a cell takes it in bands of a few
# rows, and keeps the sums of many tiles in memory meanwhile.
_BAND_ROWS, _BAND_BYTES, _BAND_TILES_DOWN = 64, 2048, 8
_THIN_BAND_ROWS, _THIN_BAND_BYTES = 8, 16384  # For one row of results.
_LONGEST_BANDED_CELL = 1_000_000
_LONG_FORMULA = 20
_ROWS_ADVANTAGE = 4
_LONG_TILE = 64  # So many steps hide the time that fetching the lines of its results takes.

_Span = tuple[Value, Value]  # The extent of a cell's tiles along one axis.


def launch_tiles(nest: Nest, target: Target) -> list[Launch]:
    head, rows = nest.head, nest.shape[-2]
    assert head is not None
    if is_static(rows) or head.kind != PRODUCT or head.table or head.source.rank > 1:
        return [_launch(nest, head, rows, target)]
    # One row is a common case, and needs a wide tile to keep the core busy.
    is_one = deferred(operator.eq, rows, 1)
    one, many = _launch(nest, head, 1, target), _launch(nest, head, rows, target)
    return [one.only_if(is_one), many.only_if(1 - is_one)]


def _launch(nest: Nest, head: Head, rows: Any, target: Target) -> Launch:
    *batch, _, columns = nest.shape
    dtype, weights, is_product = head.source.dtype, head.weights, head.kind == PRODUCT
    panel = weights.shape[-1] if weights and head.is_packed else None
    tile = choose_tile(head.kind, rows, columns, panel, dtype, target)
    taps = head.table.shape[0] if head.table else 1
    inner = taps * head.depth
    matrix_bytes = max(typical(inner * columns) * dtype.itemsize, _FAR_BYTES * head.is_large)
    may_waste = not is_static(rows) or (rows < _FEW_ROWS and -rows % tile.rows >= _SHORTER_BY)
    formula, operands = Formula.of(nest)
    rest = columns % tile.columns if is_static(columns) else columns
    is_long = not head.table and not has_short_sums(inner, head.is_large)
    is_far = is_product and matrix_bytes >= _FAR_BYTES
    in_bands = is_far and not (panel or head.table or is_long)
    form = Form(
        formula,
        head.kind,
        dtype,
        tile,
        panel,
        last_widths=strip_widths(rest, tile.lanes, tile.lanes),
        by_rows=not is_product or matrix_bytes <= _NEAR_BYTES,
        has_short_tiles=is_product and may_waste and not in_bands and tile.rows > 2 * _SHORTER_BY,
        is_long=is_long,
        prefetches=is_far and tile.columns == panel,
        in_bands=in_bands,
        pairs_rows=tile.rows > 1 and cost_of(nest.terms) >= _LONG_FORMULA,
        fetches_results=is_product and typical(inner) >= _LONG_TILE and tile.rows > 1,
        dots=target.dots if dtype.kind == "i" else None,
    )
    formula_time = tile.rows * tile.vectors * (cost_of(nest.terms) + 2) * INSTRUCTION_TIME
    shape = math.prod(batch), rows, columns, taps, head.depth
    # Layers that differ only in their formulas share one division of the work.
    bare = form._replace(formula=None)  # type: ignore[arg-type]
    major, minor, columns_first, *others, time = deferred_items(
        8, _divide, bare, target, formula_time, *shape
    )
    sizes = (*batch, major, minor)
    initial = int(np.array(head.initial, dtype).view(f"i{dtype.itemsize}"))
    arguments = (
        TileGrid(sizes[1:], columns_first, rows, columns, *others),
        Taps(head.source, head.table, head.padding, weights, taps, head.depth, initial),
        operands,
    )
    return Launch(_write, form, arguments, math.prod(sizes), time)


def _divide(
    form: Form,
    target: Target,
    formula_time: float,
    matrices: int,
    rows: int,
    columns: int,
    taps: int,
    depth: int,
) -> tuple[float, ...]:
    """The grid's last two sizes, the rest of a `TileGrid`, and the time of all its cells."""
    tile, itemsize = form.tile, form.dtype.itemsize
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    step_time = cycles(form.kind, tile) * CYCLE_TIME * (_DOTS_FACTOR if form.dots else 1)
    if taps * depth * columns * itemsize >= _FAR_BYTES:
        step_time = max(step_time, tile.columns * itemsize * 2 * BYTE_TIME / down)
    tile_time = taps * depth * step_time + formula_time
    time = matrices * down * across * tile_time + LAUNCH_TIME

    wanted = task_time(time, target) / tile_time
    if form.in_bands:
        # The kernel has room for the sums of no larger a block than this.
        block_down = ceil_div(down, ceil_div(down, _tiles_down(form)))
        widest = min(_tiles_in_a_band(form), int(_LONGEST_BANDED_CELL / (tile_time * block_down)))
        sharers = ceil_div(target.threads, matrices)
        block_across = ceil_div(across, ceil_div(across, max(widest, 1) * sharers) * sharers)
    elif form.by_rows:
        block_across = block_size(across, wanted)
        block_down = block_size(down, wanted / block_across)
    else:
        is_narrow = matrices * across < 2 * target.threads
        block_down = block_size(
            down, min(_BLOCK_TILES, wanted if is_narrow else _LONGEST_CELL / tile_time)
        )
        block_across = block_size(across, wanted / block_down)
    # Threads take neighbouring cells, so each reads only its share of the larger operand. But rows
    # have the advantage, since a thread then finds the last layer's results in its own cache.
    columns_first = form.kind == PRODUCT and columns * taps > _ROWS_ADVANTAGE * rows
    if matrices == 1 and not (form.in_bands or columns_first):
        shares = ceil_div(ceil_div(down, block_down), target.threads) * target.threads
        block_down = ceil_div(down, shares) if time >= WORTH_SHARING else block_down
    blocks = ceil_div(down, block_down), ceil_div(across, block_across)
    short = min((down * tile.rows - rows) // _SHORTER_BY, down) * form.has_short_tiles
    ahead = ceil_div(tile.columns * itemsize, down if columns_first else block_down)
    order = blocks[::-1] if columns_first else blocks
    return *order, int(columns_first), block_down, block_across, down - short, ahead, time


def _tiles_down(form: Form) -> int:
    return _BAND_TILES_DOWN if form.tile.rows > 1 else 1


def _tiles_in_a_band(form: Form) -> int:
    width = _BAND_BYTES if form.tile.rows > 1 else _THIN_BAND_BYTES
    return max(width // (form.tile.columns * form.dtype.itemsize), 1)


def _write(kernel: KernelScope, form: Form, arguments: Any) -> None:
    code, tile = kernel.code, form.tile
    grid, taps, operands = arguments
    tiles = _tiles_down(form) * _tiles_in_a_band(form) if form.in_bands else 1
    results = code.stack(ELEMENTS[form.dtype], tiles * tile.rows * tile.columns)
    with code.loop(kernel.first, kernel.last) as cell:
        *batch, major, minor = unravel(cell, grid.sizes)
        is_swapped = grid.columns_first.differs(0)
        blocks = is_swapped.choose(minor, major), is_swapped.choose(major, minor)
        down = _span(blocks[0], grid.block_down, grid.rows, tile.rows)
        across = _span(blocks[1], grid.block_across, grid.columns, tile.columns)
        matrix = Operands(form.formula, *operands).at(*batch)
        own = taps._replace(
            source=taps.source.at(*batch), weights=taps.weights and taps.weights.at(*batch)
        )
        if form.in_bands:
            _write_in_bands(form, grid, own, matrix, down, across, results)
        else:
            _write_by_tiles(form, grid, own, matrix, down, across, results)


def _write_by_tiles(
    form: Form,
    grid: TileGrid,
    own: Taps,
    matrix: Operands,
    down: _Span,
    across: _Span,
    results: Pointer,
) -> None:
    code, tile, is_swapped = down[0].code, form.tile, grid.columns_first.differs(0)
    outer, inner = (down, across) if form.by_rows else (across, down)
    with code.loop(*outer) as slow, code.loop(*inner) as fast:
        number, column = (slow, fast) if form.by_rows else (fast, slow)
        top, height = number * tile.rows, code.constant(tile.rows)
        turn = number - is_swapped.choose(0, down[0])  # Among the tiles that share a panel.
        if form.fetches_results:
            _fetch_results(form, matrix, top, column * tile.columns)
        if form.has_short_tiles:
            is_tall = number < grid.tall_tiles
            top -= (number - grid.tall_tiles).at_least(0) * _SHORTER_BY
            height = is_tall.choose(height, tile.rows - _SHORTER_BY)
            for suits, rows in (is_tall, tile.rows), (~is_tall, tile.rows - _SHORTER_BY):
                with code.when(suits):
                    Sums(form, rows, grid, own, top, column, turn).write(results)
        else:
            Sums(form, tile.rows, grid, own, top, column, turn).write(results)
        height = (grid.rows - top).at_most(height)
        _write_formula(form, matrix, results, top, height, column * tile.columns, grid.columns)


def _fetch_results(form: Form, matrix: Operands, top: Value, left: Value) -> None:
    """Another core may hold the lines that a tile will write."""
    for target in matrix.targets[-1:]:
        with top.code.loop(top, top + form.tile.rows) as row:
            for column in range(0, form.tile.columns, LINE_BYTES // form.dtype.itemsize):
                (target.at(row).start + (left + column)).prefetch(to_write=True)


def _write_in_bands(
    form: Form,
    grid: TileGrid,
    own: Taps,
    matrix: Operands,
    down: _Span,
    across: _Span,
    results: Pointer,
) -> None:
    """Sum band by band. Each sum carries on from the last band, so its bits are as by tiles."""
    code, tile = down[0].code, form.tile

    def sums_of(number: Value, column: Value) -> Pointer:
        index = (column - across[0]) * grid.block_down + (number - down[0])
        sums: Pointer = results + index * (tile.rows * tile.columns)
        return sums

    # One row reads each weight once. More gain by a copy, whose lines don't crowd one cache set.
    depth = _BAND_ROWS if tile.rows > 1 else _THIN_BAND_ROWS
    size = _tiles_in_a_band(form) * depth * tile.columns
    band = code.stack(ELEMENTS[form.dtype], size) if tile.rows > 1 else None
    spans = [(form, across)]
    if form.last_widths and not band:  # Loads through a mask are slow, and few need one.
        whole = across[1].at_most(grid.columns // tile.columns)
        spans = [(form._replace(last_widths=()), (across[0], whole)), (form, (whole, across[1]))]
    with code.loop(0, own.depth, depth) as first:
        last = (first + depth).at_most(own.depth)
        if band:
            with code.loop(first, last) as k, code.loop(*across) as column:
                row = (column - across[0]) * depth + (k - first)
                sums = Sums(form, tile.rows, grid, own, down[0] * tile.rows, column, down[0])
                sums.copy_weights(k, band + row * tile.columns)
        for own_form, span in spans:
            with code.loop(*span) as column, code.loop(*down) as number:
                panel = band and band + (column - across[0]) * (depth * tile.columns)
                sums = Sums(own_form, tile.rows, grid, own, number * tile.rows, column, number)
                sums.add_band(sums_of(number, column), first, last, panel)
    with code.loop(*down) as number, code.loop(*across) as column:
        top, left = number * tile.rows, column * tile.columns
        height = (grid.rows - top).at_most(tile.rows)
        _write_formula(form, matrix, sums_of(number, column), top, height, left, grid.columns)


def _span(block: Value, length: Value, total: Value, unit: int) -> _Span:
    start = block * length
    return start, (start + length).at_most((total + (unit - 1)) // unit)


def _write_formula(
    form: Form,
    matrix: Operands,
    results: Pointer,
    top: Value,
    height: Value,
    left: Value,
    end: Value,
) -> None:
    code, tile = top.code, form.tile
    # The most vectors, up to four, that divide the tile and that LLVM can halve down to one.
    width = math.gcd(tile.vectors, 4) * tile.lanes
    is_whole = left + tile.columns <= end if form.last_widths else code.constant(1, FLAG)
    together = 2 if form.pairs_rows and width < 4 * tile.lanes else 1
    with code.when(is_whole), code.loop(0, height, together) as row:
        rows = [row, (row + 1).at_most(height - 1)][
            :together
        ]  # The last may be paired with itself.
        operands = [matrix.at(top + own) for own in rows]
        for start in range(0, tile.columns, width):
            heads = [(results + own * tile.columns + start).load(width) for own in rows]
            evaluate(operands, Strip(left + start, width), heads)
    with code.when(~is_whole), code.loop(0, height) as row:
        operands = [matrix.at(top + row)]
        for strip in strips(left, end, form.last_widths):
            head = (results + row * tile.columns + (strip.column - left)).load(strip.lanes)
            evaluate(operands, strip, [head])
