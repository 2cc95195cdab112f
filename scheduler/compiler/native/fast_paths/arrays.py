"""Arrays as a fast path sees them. An access that is out of range declines the call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, overload

from devices.dtypes import BOOL, INT64, DType
from scheduler.compiler.native.codegen.ir import ADDRESS, Local, Pointer, Value
from scheduler.compiler.native.codegen.objects import pointer_to
from scheduler.compiler.native.codegen.operations import ELEMENTS

if TYPE_CHECKING:
    from scheduler.compiler.native.fast_paths.frames import Frame

MAX_COUNT = 1 << 31  # No product of two counts overflows.

Word = Value | int


class Vector:
    """Elements in a row. Indexing reads and writes them as integers, of 32 bits or of 64."""

    def __init__(self, frame: "Frame", data: Value, size: Value, itemsize: Value) -> None:
        self.frame, self.data, self.size, self.itemsize = frame, data, size, itemsize

    @overload
    def __getitem__(self, index: Word) -> Value: ...
    @overload
    def __getitem__(self, index: slice) -> "Vector": ...
    def __getitem__(self, index: Word | slice) -> "Value | Vector":
        if isinstance(index, slice):
            start = self._position(0 if index.start is None else index.start)
            size = (self.size if index.stop is None else self._position(index.stop)) - start
            return Vector(self.frame, self._address(start, size), size, self.itemsize)
        if self._is_of_words:
            return self.read(index, INT64)
        low, high = (half.load() for half in self._halves(index))
        wide = high.resize("i64") << 32 | low.convert("zext", "i64")
        return self.itemsize.equals(8).choose(wide, low.resize("i64"))

    def __setitem__(self, index: Word, value: Word) -> None:
        if self._is_of_words:
            self.write(index, INT64, value)
            return
        value, (low, high) = self.frame.word(value), self._halves(index)
        high.store((value >> 32).resize("i32"))
        low.store(value.resize("i32"))

    def read(self, index: Word, dtype: DType) -> Value:
        value = pointer_to(self._address(index, 1), ELEMENTS[dtype]).load()
        return value.differs(0) if dtype == BOOL else value

    def write(self, index: Word, dtype: DType, value: Value | float) -> None:
        value = self.frame.constant(value, dtype)
        stored = value.convert("zext", "i8") if dtype == BOOL else value
        pointer_to(self._address(index, 1), ELEMENTS[dtype]).store(stored)

    def of_dtype(self, dtype: DType) -> "Vector":
        """The same vector, which is quicker to index for knowing its dtype."""
        return Vector(self.frame, self.data, self.size, self.frame.word(dtype.itemsize))

    def copy(self, index: Word, source: "Vector", start: Word, count: Word = 1) -> None:
        """Copy elements of any dtype to `index` and onwards."""
        code, size = self.frame.code, self.itemsize * count
        target, origin = self._address(index, count), source._address(start, count)
        for width in (4, 8):  # A call would take longer than these do.
            with code.when(size.equals(width)):
                element = f"i{8 * width}"
                pointer_to(target, element).store(pointer_to(origin, element).load())
        with code.when(size.differs(4) & size.differs(8)):
            places = (pointer_to(address, "i8").address for address in (target, origin))
            code.call(ADDRESS, "memcpy", *places, size)

    def fill(self, value: "Array") -> None:
        self.frame.require(value.rank.equals(0))
        with self.frame.each(self.size) as index:
            self.copy(index, value, 0)

    @contextmanager
    def items(self) -> Iterator[tuple[Value, Value]]:
        with self.frame.each(self.size) as index:
            yield index, self[index]

    def product(self) -> Value:
        """The number of elements in a tensor of these sizes."""
        total = Local(self.frame.word(1))
        with self.items() as (_, size):
            total.value *= self.frame.within(size, MAX_COUNT)
            self.frame.require(total.value < MAX_COUNT)
        return total.value

    def require_equal(self, *parts: "Vector | Word") -> None:
        expected = self.frame.joined(*parts)
        self.frame.require(self.size.equals(expected.size))
        with self.items() as (index, value):
            self.frame.require(value.equals(expected[index]))

    @property
    def _is_of_words(self) -> bool:
        """Whether its elements are known to have 64 bits, before the code runs."""
        return self.itemsize.name == "8"

    def _position(self, index: Word) -> Value:
        is_from_the_end = isinstance(index, int) and index < 0
        return self.size + index if is_from_the_end else self.frame.word(index)

    def _address(self, index: Word, count: Word) -> Value:
        start = self._position(index)
        if isinstance(count, int) and count == 1:
            self.frame.within(start, self.size)
        else:
            count = self.frame.word(count)
            self.frame.require((start >= 0) & (count >= 0) & (start <= self.size - count))
        return self.data + start * self.itemsize

    def _halves(self, index: Word) -> tuple[Pointer, Pointer]:
        """An integer's low half and its high one. For one of 32 bits they are the same."""
        address = self._address(index, 1)
        return pointer_to(address, "i32"), pointer_to(address + self.itemsize - 4, "i32")


class Array(Vector):
    """A contiguous array. As a Vector it is flat."""

    def __init__(
        self, frame: "Frame", data: Value, size: Value, itemsize: Value, dims: Vector
    ) -> None:
        super().__init__(frame, data, size, itemsize)
        self.dims, self.rank = dims, dims.size

    def of_rank(self, rank: int) -> "Array":
        self.frame.require(self.rank.equals(rank))
        return self

    def scalar(self) -> Value:
        return self.of_rank(0)[0]

    def sole(self) -> Value:
        self.frame.require(self.size.equals(1))
        return self[0]

    def strides_in(self, dims: Vector) -> Vector:
        """Its strides, in elements, once it is broadcast to `dims`."""
        frame, strides = self.frame, self.frame.zeros(dims.size)
        stride = Local(frame.word(1))
        with frame.each(self.rank) as step:
            size, axis = self.dims[self.rank - 1 - step], dims.size - 1 - step
            frame.require(size.equals(1) | size.equals(dims[axis]))
            strides[axis] = size.equals(1).choose(0, stride.value)
            stride.value *= size
        return strides


@contextmanager
def walk(dims: Vector, *strides: Vector) -> Iterator[list[Value]]:
    """Visit each place of a shape, in order: its number, and its offset by each of `strides`."""
    frame = dims.frame
    # With one more axis in front, there is always a last one.
    dims, strides = frame.joined(1, dims), tuple(frame.joined(0, own) for own in strides)
    width, steps = dims[-1], [own[-1] for own in strides]
    with frame.each(dims[:-1].product()) as row:
        rest, starts = Local(row), [Local(frame.word(0)) for _ in strides]
        with frame.code.loop(1, dims.size - 1) as step:
            axis = dims.size - 1 - step
            for start, own in zip(starts, strides, strict=True):
                start.value += rest.value % dims[axis] * own[axis]
            rest.value //= dims[axis]
        with frame.each(width) as column:
            offsets = (a.value + column * b for a, b in zip(starts, steps, strict=True))
            yield [row * width + column, *offsets]


def position(point: Vector, dims: Vector) -> Value:
    """Where a point lies in a flattened tensor of this shape."""
    place = Local(dims.frame.word(0))
    with point.items() as (axis, coordinate):
        place.value = place.value * dims[axis] + dims.frame.within(coordinate, dims[axis])
    return place.value


def write_point(point: Vector, place: Value, dims: Vector) -> None:
    """The inverse of `position`."""
    rest = Local(place)
    with dims.frame.each(dims.size) as step:
        axis = dims.size - 1 - step
        point[axis] = rest.value % dims[axis]
        rest.value //= dims[axis]


def row_of(matrix: Vector, row: Value, width: Value) -> Vector:
    return matrix[row * width : (row + 1) * width]
