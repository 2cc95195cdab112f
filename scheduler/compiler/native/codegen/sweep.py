"""The kernel of a nest that has no head: elementwise code, copies, and reductions along rows."""

import math
from typing import Any, NamedTuple

from devices.dtypes import FLOAT64
from scheduler.compiler.native.codegen.formulas import (
    Formula,
    Operands,
    Strip,
    evaluate,
    strip_widths,
    strips,
    to_memory,
)
from scheduler.compiler.native.codegen.ir import BITS, FLOATS, IrFunction, Local, Type, Value
from scheduler.compiler.native.codegen.launch import (
    BYTE_TIME,
    INSTRUCTION_TIME,
    LAUNCH_TIME,
    KernelScope,
    Launch,
    block_size,
    task_time,
    unravel,
)
from scheduler.compiler.native.codegen.operations import ELEMENTS, OPERATIONS, cost_of
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.codegen.transposes import launch_transpose
from scheduler.compiler.native.steps import Nest, with_views
from scheduler.compiler.native.symbols import Size, ceil_div, deferred_items, is_static, typical
from scheduler.compiler.native.views import View

_IN_FLIGHT = 4  # Vectors, so that one need not wait for its own last result.
_LONG_TIME = 2_000_000  # Past this, twice as many gain enough to be worth compiling.
_SHORT_ROW, _LONG_ROW = 4, 256
_STREAMS, _STREAMED_ELEMENTS = 4, 1 << 21
_STRIDED_COLUMNS = 256  # Few enough for the lines that one row touches to be there for the next.


class _Form(NamedTuple):
    formula: Formula
    widths: tuple[int, ...]
    rows_at_once: int


class _Grid(NamedTuple):
    """A sweep's grid of cells. A cell is a block of rows and columns, at one index of the rest."""

    sizes: Any  # The sizes of the grid's axes, but for the first.
    rows: Any
    columns: Any
    block_rows: Any
    block_columns: Any


def launch_sweep(nest: Nest, target: Target) -> list[Launch]:
    nest = _arranged(nest)
    transpose, suits = launch_transpose(nest, target)
    if transpose and suits == 1:
        return [transpose]
    plain = _launch(nest, target)
    return [transpose.only_if(suits), plain.only_if(1 - suits)] if transpose else [plain]


def launch_test(nest: Nest, flag: View) -> Launch | None:
    """If it is a scalar nest that stores the flag, a launch that also jumps when that is true."""
    terms = [store.term for store in nest.stores if store.view == flag]
    if nest.shape or not terms:
        return None
    formula, operands = Formula.of(_arranged(nest))
    return Launch(_write_strip, (formula, 1, terms[0]), operands)


def _launch(nest: Nest, target: Target) -> Launch:
    formula, operands = Formula.of(nest)
    *outer, rows, columns = nest.shape
    views = [*nest.loads(), *nest.targets()]
    strided = sum(view.strides[-1] not in (0, 1) for view in views)
    moved = sum(view.dtype.itemsize for view in views if view.strides[-1] != 0)
    is_wide = any(term.dtype == FLOAT64 for term in nest.terms)
    lanes = target.lanes // (2 if is_wide else 1)
    element_time = (cost_of(nest.terms) / lanes + 3 * strided) * INSTRUCTION_TIME
    element_time += moved * BYTE_TIME

    if nest.folds:  # The widths decide the order of a sum, so nothing else may decide them.
        widths = strip_widths(columns, target.lanes * _IN_FLIGHT, target.lanes)
    else:
        size = math.prod(nest.shape)
        is_long = is_static(size) and size * element_time > _LONG_TIME
        widest = lanes * (1 if strided else _IN_FLIGHT * (2 if is_long else 1))
        while is_static(columns) and widest > max(columns, lanes):
            widest //= 2
        widths = strip_widths(columns, widest, lanes)
        if widths and nest.shape == (1, widths[0]):
            return Launch(_write_strip, (formula, columns, None), operands)
    multiple = None if nest.folds else widths[0]
    shape = math.prod(outer), rows, columns
    block_rows, block_columns, down, across, time = deferred_items(
        5, _divide, target, element_time, multiple, bool(strided), *shape
    )
    sizes = (*outer, down, across)
    grid = _Grid(sizes[1:], rows, columns, block_rows, block_columns)
    form = _Form(formula, widths, _rows_at_once(nest))
    return Launch(_write, form, (grid, operands), math.prod(sizes), time)


def _rows_at_once(nest: Nest) -> int:
    """A simple sum over long rows waits for memory, which gives several streams sooner than one."""
    *_, rows, columns = nest.shape
    is_large = is_static(rows, columns) and rows * columns >= _STREAMED_ELEMENTS
    is_streamed = is_large and nest.folds and columns >= _LONG_ROW and len(nest.terms) <= 3
    return _STREAMS if is_streamed else 1


def _divide(
    target: Target,
    element_time: float,
    multiple: int | None,
    is_strided: bool,
    matrices: int,
    rows: int,
    columns: int,
) -> tuple[int, int, int, int, float]:
    """A cell's rows and columns, the cells down and across, and the time of them all.

    A cell has a multiple of so many columns, or with None all of them.
    """
    time = matrices * rows * (columns * element_time + 2) + LAUNCH_TIME
    elements = task_time(time, target) / element_time if element_time else 1
    wanted = min(elements, _STRIDED_COLUMNS) if is_strided and rows > 1 else elements
    width = block_size(columns, wanted, multiple) if multiple else columns
    height = block_size(rows, elements / width)
    return height, width, ceil_div(rows, height), ceil_div(columns, width), time


def _arranged(nest: Nest) -> Nest:
    """The same nest over as few axes as it can have but two, the last of them fit for vectors."""
    shape, first = nest.shape, nest.stores[0].view
    fixed = [len(shape) - 1] if nest.folds else []
    free = [axis for axis in range(len(shape)) if axis not in fixed and shape[axis] != 1]
    free.sort(key=lambda axis: -abs(typical(first.strides[axis])))
    views = [*nest.loads(), *nest.targets()]
    runs: list[tuple[Size, int]] = []  # Each is a size, and the axis whose strides it has.
    for axis in free:
        if runs and all(v.strides[runs[-1][1]] == v.strides[axis] * shape[axis] for v in views):
            runs[-1] = (runs[-1][0] * shape[axis], axis)
        else:
            runs.append((shape[axis], axis))
    lengths = [typical(size) for size, _ in runs[-2:]]
    if not fixed and runs[1:] and lengths[1] < _SHORT_ROW and lengths[0] > 4 * _SHORT_ROW:
        runs[-2:] = runs[-1], runs[-2]
    runs += [(shape[axis], axis) for axis in fixed]
    missing = max(2 - len(runs), 0)
    sizes = (1,) * missing + tuple(size for size, _ in runs)

    def arrange(view: View) -> View:
        return view.restrided(sizes, [0] * missing + [view.strides[axis] for _, axis in runs])

    return with_views(nest, sizes, arrange)


def _write_strip(
    kernel: KernelScope, form: tuple[Formula, int, int | None], arguments: Any
) -> None:
    """Counters, conditions and short vectors are worth a kernel that has no loops."""
    (formula, width, jump_term), zero = form, kernel.code.constant(0)
    values = evaluate([Operands(formula, *arguments).at(zero)], Strip(zero, width))
    if jump_term is not None:
        with kernel.code.when(values[jump_term]):
            kernel.code.return_(1)


def _write(kernel: KernelScope, form: _Form, arguments: Any) -> None:
    code = kernel.code
    grid, operands = arguments
    with code.loop(kernel.first, kernel.last) as cell:
        *outer, row_block, column_block = unravel(cell, grid.sizes)
        top, left = row_block * grid.block_rows, column_block * grid.block_columns
        right = (left + grid.block_columns).at_most(grid.columns)
        matrix = Operands(form.formula, *operands).at(*outer)
        row, bottom = Local(top), (top + grid.block_rows).at_most(grid.rows)
        for count in dict.fromkeys([form.rows_at_once, 1]):
            with code.while_(lambda count=count: row.value + count <= bottom):  # type: ignore[misc]
                _write_rows(
                    code, form, [matrix.at(row.value + n) for n in range(count)], left, right
                )
                row.value += count


def _write_rows(
    code: IrFunction, form: _Form, rows: list[Operands], left: Value, right: Value
) -> None:
    terms, stores = form.formula
    totals = [
        (row, term, target, _Total(code, fold, ELEMENTS[terms[term][1]], form.widths))
        for row in rows
        for (term, _, fold), target in zip(stores, row.targets, strict=True)
        if fold
    ]
    for strip in strips(left, right, form.widths):
        for row in rows:
            values = evaluate([row], strip)
            for own, term, _, total in totals:
                if own is row:
                    total.add(to_memory(values[term]))
    for _, _, target, total in totals:
        target.start.store(total.result())


class _Total:
    """A reduction in progress, with a part of it in each lane of each width."""

    def __init__(self, code: IrFunction, fold: str, element: str, widths: tuple[int, ...]) -> None:
        self._combine = OPERATIONS[fold].write
        highest = math.inf if element in FLOATS else 2 ** (BITS[element] - 1) - 1
        identities = {"Maximum": -highest - 1, "Minimum": highest, "Mul": 1, "LogicalAnd": 1}
        identity = identities.get(fold, 0)
        self._parts = {n: Local(code.constant(identity, Type(element, n))) for n in widths}

    def add(self, value: Value) -> None:
        part = self._parts[value.type.lanes]
        part.value = self._combine(part.value, value)

    def result(self) -> Value:
        value = self._parts[max(self._parts)].value
        while half := value.type.lanes // 2:
            value = self._combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
            if half in self._parts:
                value = self._combine(value, self._parts[half].value)
        return value
