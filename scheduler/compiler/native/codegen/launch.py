"""The calling convention of kernels: how a step's sizes and addresses reach code as data.

A kernel is `(arguments, bases, first, last) -> jump`. It works on cells `first` to `last` of a grid
of its own. `arguments` are words that follow from the call's shapes. `bases` belongs to one run,
and holds the addresses that views are relative to.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from attrs import evolve, frozen

from devices.dtypes import DType
from scheduler.compiler.native.codegen.ir import ADDRESS, WORD, IrFunction, Local, Pointer, Value
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.symbols import Size, Symbol, ceil_div
from scheduler.compiler.native.views import Buffer, View

# Times are estimates, in nanoseconds on one core. They only decide how work is divided.
INSTRUCTION_TIME = 0.12
BYTE_TIME = 0.02
LAUNCH_TIME = 10.0
WORTH_SHARING = 2_000.0
TASK_TIME = 8_000.0
_DEALING_TIME = WORTH_SHARING / 4

# A tree of tuples, whose leaves are sizes, views, buffers and None. A kernel's writer gets the same
# tree, with a Value for each size, a Strided for each view, and a pointer to each buffer's base.
Arguments: TypeAlias = Any


class Base(NamedTuple):
    """A word that is the number of a buffer's base."""

    buffer: Buffer


class Start(NamedTuple):
    """A word that is the distance from a buffer's base to so many bytes into the buffer."""

    buffer: Buffer
    offset: Size


class KernelScope(NamedTuple):
    """What a kernel's writer works with."""

    code: IrFunction
    first: Value
    last: Value


@frozen
class Launch:
    """A call of a kernel. Launches share code if they differ only in the leaves of `arguments`."""

    write: Callable[[KernelScope, Any, Arguments], None]
    form: Hashable  # What `write` must know as it writes.
    arguments: Arguments
    cells: Size = 1
    time: Size = LAUNCH_TIME
    is_serial: bool = False  # Its cells must be done in order.

    @property
    def signature(self) -> Hashable:
        return self.write, self.form, _outline(self.arguments)

    def words(self) -> Iterator[Size | Base | Start]:
        return _words(self.arguments)

    def only_if(self, flag: Size) -> "Launch":
        """The same launch, but with no cells in the calls for which the flag is zero."""
        return evolve(self, cells=self.cells * flag)

    def code(self) -> IrFunction:
        code = IrFunction(ADDRESS, ADDRESS, WORD, WORD)
        arguments, bases, first, last = code.parameters
        reader = _WordReader(Pointer(arguments, "i64"), Pointer(bases, "ptr"))
        self.write(KernelScope(code, first, last), self.form, reader.read(self.arguments))
        code.return_()
        return code


def task_time(total: float, target: Target) -> float:
    """How long each piece of a launch should take, for threads to share it well."""
    if total < WORTH_SHARING or target.threads == 1:
        return min(total, 8 * TASK_TIME)
    # Each further thread takes the caller a while to deal work to.
    share = max(total / target.threads, math.sqrt(total * _DEALING_TIME))
    return share / math.ceil(share / TASK_TIME)


def block_size(count: int, wanted: float, multiple: int = 1) -> int:
    """A size near `wanted` that divides `count` items into blocks of about one length."""
    blocks = max(round(count / max(wanted, 1)), 1)
    return int(max(ceil_div(ceil_div(count, blocks), multiple), 1) * multiple)


def unravel(index: Value, sizes: Sequence[Value]) -> list[Value]:
    """The coordinates of a cell, in a grid whose axes but the first have these sizes."""
    coordinates = [Local(index.code.constant(0)) for _ in range(len(sizes) + 1)]
    with index.code.when(index.differs(0)):  # A tiny kernel has one cell, and so divides nothing.
        for coordinate, size in zip(coordinates[:0:-1], sizes[::-1], strict=True):
            narrow, divisor = index.resize("i32"), size.resize("i32")  # These divide much faster.
            coordinate.value = (narrow % divisor).resize("i64")
            index = (narrow // divisor).resize("i64")
        coordinates[0].value = index
    return [coordinate.value for coordinate in coordinates]


class Strided(NamedTuple):
    """A view, in a kernel."""

    start: Pointer
    strides: Sequence[Value]

    def at(self, *indices: Value) -> "Strided":
        """Index its leading axes."""
        start = self.start
        for index, stride in zip(indices, self.strides, strict=False):
            start += index * stride
        return Strided(start, self.strides[len(indices) :])


def _outline(tree: Arguments) -> Hashable:
    if isinstance(tree, tuple):
        return tuple(map(_outline, tree))
    if isinstance(tree, View):
        return ELEMENTS[tree.dtype], tree.rank
    return (int if isinstance(tree, Symbol) else type(tree)).__name__


def _words(tree: Arguments) -> Iterator[Size | Base | Start]:
    match tree:
        case tuple():
            for branch in tree:
                yield from _words(branch)
        case View(buffer, _, strides, offset):
            yield from (Base(buffer), Start(buffer, offset * buffer.dtype.itemsize), *strides)
        case Buffer():
            yield Base(tree)
        case int() | Symbol():
            yield tree


class _WordReader:
    def __init__(self, words: Pointer, bases: Pointer) -> None:
        self._words, self._bases = words, bases
        self._count = 0

    def read(self, tree: Arguments) -> Any:
        match tree:
            case tuple():
                return getattr(tree, "_make", tuple)(map(self.read, tree))
            case View():
                return Strided(self._start(tree.dtype), [self._word() for _ in tree.strides])
            case Buffer():
                return self._bases + self._word()
            case int() | Symbol():
                return self._word()
        assert tree is None, tree
        return None

    def _start(self, dtype: DType) -> Pointer:
        base = Pointer((self._bases + self._word()).load(), "i8")
        return Pointer((base + self._word()).address, ELEMENTS[dtype])

    def _word(self) -> Value:
        address = (self._words + self._count).address
        self._count += 1
        # LLVM may then load it again where it is needed, and need not keep a copy.
        return address.code.value(WORD, f"load i64, {address}, !invariant.load !{{}}")
