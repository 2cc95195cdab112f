"""A nest's formula as vector code, for one strip of a row at a time."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import count
from typing import Any, NamedTuple

from devices.dtypes import BOOL, DType
from scheduler.compiler.native.codegen.ir import BITS, FLOATS, Local, Pointer, Value
from scheduler.compiler.native.codegen.launch import Arguments, Strided
from scheduler.compiler.native.codegen.operations import ELEMENTS, OPERATIONS, cast
from scheduler.compiler.native.steps import CAST, HEAD, LITERAL, LOAD, Nest
from scheduler.compiler.native.symbols import Size, is_static
from scheduler.compiler.native.views import Ints, View


class RowAccess(Enum):
    """How a view moves along a row."""

    STILL = auto()
    CONTIGUOUS = auto()
    STRIDED = auto()

    @staticmethod
    def of(view: View) -> "RowAccess":
        if view.has_contiguous_rows:
            return RowAccess.CONTIGUOUS
        return RowAccess.STILL if view.strides[-1] == 0 else RowAccess.STRIDED


def strip_widths(columns: Size, widest: int, lanes: int) -> Ints:
    """The widths that cover a row, if each is used for as long as it fits. None needs a mask."""
    every = tuple(dict.fromkeys((widest, *(lanes >> n for n in range(lanes.bit_length())))))
    if not is_static(columns):
        return every
    widths = []
    for width in every:
        if columns >= width:
            widths.append(width)
            columns %= width
    return tuple(widths)


def strips(left: Value, right: Value, widths: Ints) -> "Iterator[Strip]":
    """Write a loop for each width. Its body is what the caller writes with the strip."""
    code, column = left.code, Local(left)
    for width in widths:
        with code.while_(lambda width=width: column.value + width <= right):  # type: ignore[misc]
            yield Strip(column.value, width)
            column.value += width


class Strip(NamedTuple):
    """Neighbouring elements of a row."""

    column: Value
    lanes: int

    def pointer(self, row: Strided, access: RowAccess) -> Pointer:
        if access is RowAccess.CONTIGUOUS:
            return row.start + self.column
        start = row.at(self.column).start
        if self.lanes == 1:
            return start
        steps = self.column.code.vector("i64", range(self.lanes))
        return start + steps * row.strides[0].splat(self.lanes)


class Formula(NamedTuple):
    """A nest's terms and stores, without their views and literals, which are data."""

    terms: tuple[tuple[str, DType, Ints, RowAccess | None], ...]
    stores: tuple[tuple[int, RowAccess, str | None], ...]

    @staticmethod
    def of(nest: Nest) -> "tuple[Formula, Arguments]":
        terms = [
            (term.op, term.dtype, term.arguments, RowAccess.of(term.view) if term.view else None)
            for term in nest.terms
        ]
        stores = [(store.term, RowAccess.of(store.view), store.fold) for store in nest.stores]
        sources = [term.bits if term.op == LITERAL else term.view for term in nest.terms]
        return Formula(tuple(terms), tuple(stores)), (tuple(sources), tuple(nest.targets()))


class Operands(NamedTuple):
    """What each term of a formula reads within a kernel, and where each store goes."""

    formula: Formula
    sources: Sequence[Any]
    targets: Sequence[Strided]

    def at(self, *indices: Value) -> "Operands":
        sources = [s.at(*indices) if isinstance(s, Strided) else s for s in self.sources]
        return Operands(self.formula, sources, [target.at(*indices) for target in self.targets])


def evaluate(rows: Sequence[Operands], strip: Strip, heads: Sequence[Value] = ()) -> list[Value]:
    """Evaluate every term on a strip of one row or two, and make the stores that fold nothing.

    Two rows are taken as one vector, so that a long formula has more of it in flight.
    """
    values: list[Value] = []
    terms, stores = rows[0].formula
    for number, (op, dtype, arguments, access) in enumerate(terms):
        sources = [row.sources[number] for row in rows]
        if op == HEAD:
            values.append(_joined(heads))
        elif op == LITERAL:
            literal = from_bits(sources[0], dtype).splat(strip.lanes * len(rows))
            values.append(_from_memory(literal, dtype))
        elif op == LOAD:
            assert access is not None
            values.append(_from_memory(_joined([_load(s, access, strip) for s in sources]), dtype))
        elif op == CAST:
            values.append(cast(values[arguments[0]], terms[arguments[0]][1], dtype))
        else:
            values.append(OPERATIONS[op].write(*(values[index] for index in arguments)))
    for number, (term, access, fold) in enumerate(stores):
        for start, row in zip(count(0, strip.lanes), () if fold else rows):
            value = (
                values[term].pick(range(start, start + strip.lanes)) if rows[1:] else values[term]
            )
            strip.pointer(row.targets[number], access).store(to_memory(value))
    return values


def _joined(vectors: Sequence[Value]) -> Value:
    first, *others = vectors
    return first.pick(range(2 * first.type.lanes), *others) if others else first


def _load(row: Strided, access: RowAccess, strip: Strip) -> Value:
    if access is RowAccess.STILL:
        return row.start.load().splat(strip.lanes)
    return strip.pointer(row, access).load(strip.lanes)


def from_bits(bits: Value, dtype: DType) -> Value:
    element = ELEMENTS[dtype]
    narrow = bits.resize(f"i{BITS[element]}")
    return narrow.convert("bitcast", element) if element in FLOATS else narrow


def _from_memory(value: Value, dtype: DType) -> Value:
    return value.differs(0) if dtype == BOOL else value


def to_memory(value: Value) -> Value:
    return value.convert("zext", "i8") if value.type.element == "i1" else value
