"""Sizes as symbols, so that one plan serves every shape.

A program is planned for one call's arguments, with a `Symbol` in place of each open size.
Arithmetic on symbols gives symbols. A question about them, such as `length > 512`, is answered as
it is for that call, and becomes a *guard*: the plan serves only calls that give the same answer.
Planning sees the call's sizes through guards alone. So exactly one plan fits any call, whichever
call it was made for, and a result never depends on the calls that came before.

Symbols are polynomials in a normal form, so `a == b` holds only if they are equal in every call.
It adds no guard, and suits a choice of the quicker way. `equal(a, b)` asks about this call.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from scheduler.graph.traversal import closure

# An int or a Symbol. Code that is written for ints works on both.
Size: TypeAlias = Any
# The coefficient of each product of unknowns, which are named by their slots.
_Terms: TypeAlias = dict[tuple[int, ...], int]

TYPICAL_SIZE = 128


class Symbol:
    """A value that follows from a call's shapes: `function(*operands)`, or one that is given."""

    __slots__ = ("example", "function", "operands", "slot", "table", "terms", "typical")

    def __init__(
        self,
        table: "Symbols",
        example: Any,
        typical: int = TYPICAL_SIZE,
        function: Callable[..., Any] | None = None,
        operands: Sequence[Any] = (),
        terms: _Terms | None = None,
    ) -> None:
        self.table, self.function, self.operands = table, function, operands
        self.example = example  # Its value in the call that is being planned.
        self.typical = typical  # For choices that affect only speed.
        self.slot = table.count
        table.count += 1
        self.terms = terms or {(self.slot,): 1}

    def __repr__(self) -> str:
        return "?"

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else self.table.combine(operator.add, self, other)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else self.table.combine(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if not other:
            raise ZeroDivisionError("integer division by zero")
        if isinstance(other, Symbol) or other < 0:
            quotient = exact_quotient(self, other)
            return deferred(operator.floordiv, self, other) if quotient is None else quotient
        # Whole multiples come out of the division, so that equal quotients look the same.
        if self.terms[max(self.terms, key=_degree)] < 0:
            return -((other - 1 - self) // other)
        whole = self.table.of({key: count // other for key, count in self.terms.items()})
        return whole + deferred(operator.floordiv, self - whole * other, other)

    def __rfloordiv__(self, other: int) -> Size:
        if not self:
            raise ZeroDivisionError("integer division by zero")
        return deferred(operator.floordiv, other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __abs__(self) -> Size:
        return deferred(abs, self)

    def __bool__(self) -> bool:
        return ask(bool, self)

    def __lt__(self, other: Size) -> bool:
        return ask(operator.lt, self, other)

    def __gt__(self, other: Size) -> bool:
        return ask(operator.lt, other, self)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other


class Symbols:
    """One plan's symbols and guards."""

    def __init__(self) -> None:
        self.count = 0
        self.guards: dict[Symbol, bool] = {}  # The answer that each question must have.
        self.given: dict[Hashable, Symbol] = {}  # By where in a call each is found.
        self.aliases: dict[Symbol, Size] = {}  # What guards have shown given symbols to equal.
        self._unknowns: dict[int, Symbol] = {}
        self._polynomials: dict[Hashable, Symbol] = {}
        self._results: dict[Hashable, Size] = {}

    def close(self) -> None:
        """Once the plan is made. It and its symbols refer to each other."""
        vars(self).clear()

    def symbol(self, place: Hashable, example: Any, typical: int = TYPICAL_SIZE) -> Size:
        """What stands for the number that each call has at this place."""
        if place not in self.given:
            self.given[place] = self._add(Symbol(self, example, typical))
        symbol = self.given[place]
        while symbol in self.aliases:
            symbol = self.aliases[symbol]
        return symbol

    def call(self, function: Callable[..., Any], *operands: Any) -> Symbol:
        if (key := (function, *operands)) not in self._results:
            guess = TYPICAL_SIZE
            if function in (operator.floordiv, abs, min, max):
                guess = function(*map(typical, operands))
            value = function(*map(example, operands))
            self._results[key] = self._add(Symbol(self, value, guess, function, operands))
        symbol: Symbol = self._results[key]
        return symbol

    def combine(self, function: Callable[[Any, Any], Any], a: Symbol, b: Size) -> Size:
        """A sum or a product."""
        if (key := (function, a, b)) not in self._results:
            terms = (_sum if function is operator.add else _product)(a.terms, _terms(b))
            if terms.keys() <= {()}:
                self._results[key] = terms.get((), 0)
            elif (known := self._polynomials.get(frozenset(terms.items()))) is not None:
                self._results[key] = known
            else:
                value, guess = function(a.example, example(b)), function(a.typical, _guess(b))
                self._results[key] = self._add(Symbol(self, value, guess, function, (a, b), terms))
        return self._results[key]

    def of(self, terms: _Terms) -> Size:
        total = 0
        for unknowns, term in terms.items():
            for slot in unknowns:
                term *= self._unknowns[slot]
            total += term
        return total

    def note_equal(self, a: Size, b: Size) -> None:
        """Let a given symbol stand for the other size, the next time that it is asked for."""
        simple = [s for s in (a, b) if not isinstance(s, Symbol) or s.function is None]
        if len(simple) == 2:
            first, last = sorted(simple, key=lambda size: getattr(size, "slot", -1))
            self.aliases.setdefault(last, first)

    def _add(self, symbol: Symbol) -> Symbol:
        self._polynomials[frozenset(symbol.terms.items())] = self._unknowns[symbol.slot] = symbol
        return symbol


class SizeProgram:
    """The arithmetic that gives some sizes for a call, once its guards hold."""

    def __init__(self, table: Symbols, wanted: Sequence[Size]) -> None:
        needed = _with_operands([*table.guards, *wanted])
        slots = {symbol: slot for slot, symbol in enumerate(needed)}
        self._initial: list[Any] = [None] * len(needed)

        def slot_of(value: Any) -> int:
            if isinstance(value, Symbol):
                return slots[value]
            self._initial.append(value)
            return len(self._initial) - 1

        self._given = [(slots[s], place) for place, s in table.given.items() if s in slots]
        # A guard comes before the arithmetic that it protects, since it was made before it.
        self._steps = [
            (slots[s], s.function, [*map(slot_of, s.operands)], table.guards.get(s))
            for s in needed
            if s.function
        ]
        self._wanted = [*map(slot_of, wanted)]

    def evaluate(self, find: Callable[[Any], Any]) -> list[Any] | None:
        """The wanted sizes, or None if a guard fails. `find` gives the number at a place."""
        values = self._initial.copy()
        value_of = values.__getitem__
        for slot, place in self._given:
            values[slot] = find(place)
        for slot, function, operands, expected in self._steps:
            values[slot] = value = function(*map(value_of, operands))
            if expected is not None and value != expected:
                return None
        return [*map(value_of, self._wanted)]


def is_static(*sizes: Size) -> bool:
    return not any(isinstance(size, Symbol) for size in sizes)


def example(size: Size) -> Any:
    return size.example if isinstance(size, Symbol) else size


def typical(size: Size) -> int:
    """A guess at a size, the same in every call. For a symbol it avoids the special 0 and 1."""
    return max(abs(size.typical), 2) if isinstance(size, Symbol) else int(size)


def deferred(function: Callable[..., Any], *operands: Any) -> Size:
    """Compute `function(*operands)` now or, if any operand is a symbol, for each call."""
    for operand in operands:
        if isinstance(operand, Symbol):
            return operand.table.call(function, *operands)
    return function(*operands)


def deferred_items(count: int, function: Callable[..., Any], *operands: Any) -> list[Size]:
    """Defer a function that returns `count` items, and give a size for each."""
    items = deferred(function, *operands)
    return [deferred(operator.getitem, items, index) for index in range(count)]


def ask(question: Callable[..., bool], *operands: Any) -> bool:
    """The answer for this call, which a guard then requires of every call."""
    answer = deferred(question, *operands)
    if isinstance(answer, Symbol):
        answer.table.guards[answer] = bool(answer.example)
    return bool(example(answer))


def equal(a: Size, b: Size) -> bool:
    if is_static(difference := a - b):
        return bool(difference == 0)
    if is_equal := not difference:
        difference.table.note_equal(a, b)
    return is_equal


def all_equal(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(equal, first, second))


def settled(size: Size) -> Any:
    """The value of a size in this call, with a guard that ties the plan to that value."""
    value = example(size)
    equal(size, value) if isinstance(value, int) else ask(operator.eq, size, value)
    return value


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The quotient `a / b`, if that is a whole number in every call. `b` is not zero."""
    if is_static(a, b):
        return None if a % b else a // b
    rest, divisor, quotient = _terms(a), _terms(b), {}
    leader = max(divisor, key=_degree)
    while rest:
        term = max(rest, key=_degree)
        if Counter(leader) - Counter(term) or rest[term] % divisor[leader]:
            return None
        unknowns = tuple(sorted((Counter(term) - Counter(leader)).elements()))
        quotient[unknowns] = count = rest[term] // divisor[leader]
        rest = _sum(rest, _product(divisor, {unknowns: -count}))
    return (a if isinstance(a, Symbol) else b).table.of(quotient)


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def _guess(size: Size) -> int:
    return size.typical if isinstance(size, Symbol) else int(size)


def _degree(unknowns: tuple[int, ...]) -> tuple[int, ...]:
    """A key that orders terms as long division needs."""
    return len(unknowns), *reversed(unknowns)


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Symbol) else {(): operator.index(size)} if size else {}


def _sum(a: _Terms, b: _Terms) -> _Terms:
    return {key: count for key in a | b if (count := a.get(key, 0) + b.get(key, 0))}


def _product(a: _Terms, b: _Terms) -> _Terms:
    total: _Terms = {}
    for left, count in a.items():
        total = _sum(total, {tuple(sorted(left + right)): count * n for right, n in b.items()})
    return total


def _with_operands(roots: Iterable[Size]) -> list[Symbol]:
    """These symbols and all that they are made of, in the order in which they were made."""

    def symbols(sizes: Iterable[Size]) -> list[Symbol]:
        return [size for size in sizes if isinstance(size, Symbol)]

    found = closure(symbols(roots), lambda symbol: symbols(symbol.operands))
    return sorted(found, key=operator.attrgetter("slot"))
