"""A small language for writing LLVM IR: typed values with Python's operators, loops and pointers.

A vector may be wider than the machine's. LLVM then keeps it in several registers, which is how
kernels have several vectors in flight.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from attrs import frozen

Operand: TypeAlias = "Value | float"

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}
FLOATS = ("float", "double")


class Type(NamedTuple):
    element: str
    lanes: int = 1  # One is a scalar.

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells this type."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)


VOID, FLAG, WORD, ADDRESS = map(Type, ("void", "i1", "i64", "ptr"))


def _arithmetic(of_floats: str, of_integers: str, *, reflected: bool = False) -> "_Operator":
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        opcode = of_floats if self.is_float else of_integers
        return self.code.value(self.type, f"{opcode} {left}, {right.name}")

    return apply


def _comparison(of_floats: str, of_integers: str) -> "_Operator":
    def apply(self: "Value", other: Operand) -> "Value":
        test = f"fcmp {of_floats}" if self.is_float else f"icmp {of_integers}"
        return self.code.value(self.type.of("i1"), f"{test} {self}, {self.like(other).name}")

    return apply


_Operator: TypeAlias = Callable[["Value", Operand], "Value"]


@frozen(eq=False)
class Value:
    """A value in LLVM's IR. Integers are signed and wrap, and `//` and `%` round as C's do."""

    code: "IrFunction"
    type: Type
    name: str

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = __floordiv__ = _arithmetic("fdiv", "sdiv")
    __rtruediv__ = _arithmetic("fdiv", "sdiv", reflected=True)
    __mod__ = _arithmetic("frem", "srem")
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")
    is_below = _comparison("", "ult")  # As unsigned numbers, so a negative one never is.
    differs = _comparison("une", "ne")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> "Value":
        return self.code.value(self.type, f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.is_float else (self < 0).choose(-self, self)

    def __invert__(self) -> "Value":
        return self ^ -1

    @property
    def is_float(self) -> bool:
        return self.type.element in FLOATS

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.code.constant(other, self.type)

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        choices = f"{model.like(if_true)}, {model.like(if_false)}"
        return self.code.value(model.type, f"select {self}, {choices}")

    def at_least(self, floor: Operand) -> "Value":
        """A NaN stays one."""
        return (self < floor).choose(floor, self)

    def at_most(self, ceiling: Operand) -> "Value":
        return (self > ceiling).choose(ceiling, self)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        function = f"llvm.{name}.{self.type.suffix}"
        return self.code.call(self.type, function, self, *map(self.like, others))

    def convert(self, opcode: str, element: str) -> "Value":
        target = self.type.of(element)
        return self.code.value(target, f"{opcode} {self} to {target}")

    def reinterpret(self, type: Type) -> "Value":
        return self.code.value(type, f"bitcast {self} to {type}")

    def resize(self, element: str) -> "Value":
        """This integer, with more or fewer bits."""
        growth = BITS[element] - BITS[self.type.element]
        return self.convert("sext" if growth > 0 else "trunc", element) if growth else self

    def splat(self, lanes: int) -> "Value":
        if lanes == 1:
            return self
        vector = Type(self.type.element, lanes)
        first = self.code.value(vector, f"insertelement {vector} poison, {self}, i32 0")
        return first.pick([0] * lanes)

    def pick(self, lanes: Sequence[int], following: "Value | None" = None) -> "Value":
        """Lanes of this vector, and past its end, of the one `following`."""
        picked = Type(self.type.element, len(lanes))
        if len(lanes) == 1:
            return self.code.value(picked, f"extractelement {self}, i32 {lanes[0]}")
        order = self.code.vector("i32", lanes)
        return self.code.value(picked, f"shufflevector {self}, {following or self}, {order}")

    def fold(self, combine: "_Operator") -> "Value":
        """Combine its lanes, whose number is a power of two."""
        value = self
        while half := value.type.lanes // 2:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value

    def any(self) -> "Value":
        if self.type.lanes == 1:
            return self
        return self.code.call(FLAG, f"llvm.vector.reduce.or.{self.type.suffix}", self)


@frozen(eq=False)
class Pointer:
    """Adding to one moves it by elements. Nothing is assumed of its alignment."""

    address: Value  # A vector of addresses gathers and scatters.
    element: str

    def __add__(self, count: "Value | int") -> "Pointer":
        code = self.address.code
        count = count if isinstance(count, Value) else code.constant(count)
        moved = f"getelementptr {self.element}, {self.address}, {count}"
        return Pointer(code.value(count.type.of("ptr"), moved), self.element)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask touch no memory, and are zero."""
        code, type = self.address.code, Type(self.element, lanes)
        if mask is None and self.address.type.lanes == 1:
            return code.value(type, f"load {type}, {self.address}, align 1")
        kind = "load" if self.address.type.lanes == 1 else "gather"
        name, arguments = self._masked(kind, type, mask)
        return code.call(type, name, *arguments, code.constant(0, type))

    def store(self, value: Value) -> None:
        code = self.address.code
        if self.address.type.lanes == 1:
            code.do(f"store {value}, {self.address}, align 1")
        else:
            name, arguments = self._masked("scatter", value.type, None)
            code.call(VOID, name, value, *arguments)

    def prefetch(self, *, to_write: bool = False) -> None:
        """Have it read into the second-level cache, or the first to write. Any address will do."""
        code = self.address.code
        options = (code.constant(n, Type("i32")) for n in (to_write, 3 if to_write else 2, 1))
        code.call(VOID, "llvm.prefetch.p0", self.address, *options)

    def _masked(self, kind: str, type: Type, mask: Value | None) -> tuple[str, list[Value]]:
        code = self.address.code
        name = f"llvm.masked.{kind}.{type.suffix}.{self.address.type.suffix}"
        alignment = code.constant(1, Type("i32"))
        return name, [self.address, alignment, mask or code.constant(-1, type.of("i1"))]


class Local:
    """A value that a loop or a branch may change. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.type.lanes
        self._cell = initial.code.stack(initial.type.element, self._lanes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._cell.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._cell.store(value)


class IrFunction:
    """One function that returns a word, as it is being written."""

    def __init__(self, *parameters: Type) -> None:
        self.parameters = [Value(self, type, f"%p{n}") for n, type in enumerate(parameters)]
        self._declarations: dict[str, str] = {}
        self._stack: list[str] = []
        self._lines: list[str] = []

    def text(self, name: str) -> str:
        header = f"define i64 @{name}({', '.join(map(str, self.parameters))}) nounwind #0 {{"
        attributes = 'attributes #0 = { "min-legal-vector-width"="512" }'
        body = [header, *self._stack, *self._lines, "unreachable", "}"]
        return "\n".join([*self._declarations.values(), *body, attributes])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, type: Type, instruction: str) -> Value:
        name = f"%v{len(self._lines)}"
        self.do(f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, number: float, type: Type = WORD) -> Value:
        if type.element == "float":
            (number,) = struct.unpack("f", struct.pack("f", number))
        if type.element in FLOATS:  # LLVM spells either as the bits of the equal double.
            text = f"0x{struct.pack('>d', number).hex()}"
        else:
            text = str(int(number))
        return Value(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def vector(self, element: str, integers: Sequence[int]) -> Value:
        listed = ", ".join(f"{element} {integer}" for integer in integers)
        return Value(self, Type(element, len(integers)), f"<{listed}>")

    def stack(self, element: str, count: int) -> Pointer:
        name = f"%s{len(self._stack)}"
        self._stack.append(f"{name} = alloca [{count} x {element}], align 64")
        return Pointer(Value(self, ADDRESS, name), element)

    def call(self, returns: Type, function: str | Value, *arguments: Value) -> Value:
        """Call a function by its address, or one of LLVM's or of this process by its name."""
        if isinstance(function, str):
            types = ", ".join(str(argument.type) for argument in arguments)
            self._declarations[function] = f"declare {returns} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        instruction = f"call {returns} {callee}({', '.join(map(str, arguments))})"
        if returns != VOID:
            return self.value(returns, instruction)
        self.do(instruction)
        return Value(self, VOID, "")

    def return_(self, result: "Value | int" = 0) -> None:
        self.do(f"ret {self.constant(0).like(result)}")
        self.do(f"{self._label()}:")

    def jump(self, label: str) -> None:
        """Go to where `mark` puts this label."""
        self.do(f"br label %{label}")
        self.do(f"{self._label()}:")

    def mark(self, label: str) -> None:
        self.do(f"br label %{label}")
        self.do(f"{label}:")

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        label = self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rarely
        self.do(f"br {condition}, label %{label}.then, label %{label}.end{weights}")
        self.do(f"{label}.then:")
        yield
        self.mark(f"{label}.end")

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        label = self._label()
        self.mark(label)
        with self.when(condition()):
            yield
            self.jump(label)

    @contextmanager
    def loop(
        self, start: "Value | int", stop: "Value | int", step: "Value | int" = 1
    ) -> Iterator[Value]:
        counter = Local(self.constant(0).like(start))
        with self.while_(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def _label(self) -> str:
        return f"b{len(self._lines)}"
