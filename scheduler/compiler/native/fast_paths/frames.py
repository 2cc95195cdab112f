"""One call of a fast path: reading its arguments, making its arrays, and returning or declining.

The function is a builtin of Python's, so it holds the GIL. Its `self` is a tuple, whose items
`Closure` lists. Loops and arrays are charged to a budget of steps, so a call is always short.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from devices.dtypes import BOOL, INT64, DType
from scheduler.compiler.native.codegen import objects
from scheduler.compiler.native.codegen.ir import FLAG, VOID, WORD, IrFunction, Local, Type, Value
from scheduler.compiler.native.codegen.objects import (
    INT,
    ArrayField,
    DTypeField,
    NumpyApi,
    field,
    items_of,
)
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.fast_paths.arrays import Array, Vector, Word

MAX_ARRAYS = 64  # The most inputs, and the most arrays that a call makes.
_MAX_RANK = 16
_MAX_ELEMENT_BYTES = 64  # What `checked_shape` counts for a string.
_HOLDS_OBJECTS = 1  # Among a dtype's flags.
_DECLINE = "decline"


class Closure(NamedTuple):
    kernel: Any  # It takes the same arguments.
    numpy_api: int
    max_tensor_bytes: Any
    input_dtypes: tuple[DType, ...]
    output_dtypes: tuple[DType, ...]
    scratch_dtype: DType


class _Record(IntEnum):
    """What is noted of each input."""

    DATA = 0
    SIZE = 1
    ITEMSIZE = 2
    DIMS = 3
    RANK = 4


class Frame:
    def __init__(self, budget: int) -> None:
        self.code = code = IrFunction(WORD, WORD, WORD)
        self._self, self._arguments, self.input_count = code.parameters
        self._records = code.stack("i64", MAX_ARRAYS * len(_Record))
        self._outputs = code.stack("i64", MAX_ARRAYS)
        self._output_count = 0
        # The arrays that it has made. Their strings are only borrowed, until `_hold_strings`.
        self._made, self._made_count = code.stack("i64", MAX_ARRAYS), Local(self.word(0))
        self._copies, self._copy_count = code.stack("i64", MAX_ARRAYS), Local(self.word(0))
        self._api = code.call(WORD, "PyLong_AsSsize_t", self._closed("numpy_api"))
        self._array_type = (objects.words_at(self._api) + NumpyApi.ARRAY_TYPE).load()
        self._budget = Local((self._max_tensor_bytes() // _MAX_ELEMENT_BYTES).at_most(budget))
        self.require(self.input_count.equals(field(self._closed("input_dtypes"), 0)))
        with code.loop(0, self.input_count) as number:
            self._note_input(number)

    def word(self, value: Word) -> Value:
        return self.code.constant(0).like(value)

    def constant(self, value: Value | float, dtype: DType) -> Value:
        return self.code.constant(0, FLAG if dtype == BOOL else Type(ELEMENTS[dtype])).like(value)

    def require(self, condition: Value) -> None:
        """Decline the call unless this holds."""
        with self.code.when(~condition, rarely=True):
            self.code.jump(_DECLINE)

    def within(self, index: Value, limit: Word) -> Value:
        """Require an index to be in [0, limit). The limit must not be negative."""
        self.require(index.is_below(limit))
        return index

    def axis(self, axis: Word, rank: Value) -> Value:
        """The axis as counted from the front."""
        axis = self.word(axis)
        return self.within((axis < 0).choose(axis + rank, axis), rank)

    def charge(self, steps: Word) -> None:
        self._budget.value -= self.within(self.word(steps), self._budget.value)

    @contextmanager
    def each(self, count: Word) -> Iterator[Value]:
        self.charge(count)
        with self.code.loop(0, count) as index:
            yield index

    def input(self, number: Word) -> Array:
        record = self._records + self.word(number) * len(_Record)
        data, size, itemsize, dims, rank = ((record + n).load() for n in _Record)
        return Array(self, data, size, itemsize, Vector(self, dims, rank, self.word(8)))

    def zeros(self, rank: Word) -> Vector:
        """A vector for a shape."""
        room = self.code.stack("i64", _MAX_RANK)
        room.store(self.code.constant(0, Type("i64", _MAX_RANK)))
        size = self.within(self.word(rank), _MAX_RANK + 1)
        return Vector(self, room.address.convert("ptrtoint", "i64"), size, self.word(8))

    def joined(self, *parts: Vector | Word) -> Vector:
        """A shape that is made of sizes, and of runs of them."""
        whole, count = self.zeros(_MAX_RANK), self.word(0)
        for part in parts:
            if isinstance(part, Vector):
                with part.items() as (index, size):
                    whole[count + index] = size
            else:
                whole[count] = part
            count += part.size if isinstance(part, Vector) else 1
        return whole[:count]

    def without(self, dims: Vector, is_dropped: Vector) -> Vector:
        kept, count = self.zeros(dims.size), Local(self.word(0))
        with dims.items() as (axis, size), self.code.when(is_dropped[axis].equals(0)):
            kept[count.value] = size
            count.value += 1
        return kept[: count.value]

    def output(self, *dims: Vector | Word, slot: int = 0) -> Array:
        """Make one of the results. Each of its elements must then be written."""
        dtype = (items_of(self._closed("output_dtypes")) + slot).load()
        instance, array = self._new(dtype, self.joined(*dims))
        (self._outputs + slot).store(instance)
        self._output_count = max(self._output_count, slot + 1)
        return array

    def scratch(self, size: Word, value: int | None = None) -> Vector:
        _, vector = self._new(self._closed("scratch_dtype"), self.joined(size))
        if value is not None:
            with self.code.loop(0, vector.size) as index:
                vector[index] = value
        return vector.of_dtype(INT64)

    def finish(self) -> IrFunction:
        code, count = self.code, self._output_count
        self._hold_strings()
        if count == 1:
            objects.hold(result := self._outputs.load())
        else:
            outputs = [(self._outputs + slot).load() for slot in range(count)]
            result = code.call(WORD, "PyTuple_New", self.word(count))
            with code.when(result.differs(0)):
                for slot, output in enumerate(outputs):
                    objects.hold(output)
                    code.call(INT, "PyTuple_SetItem", result, self.word(slot), output)
        self._release_arrays()
        code.return_(result)

        code.mark(_DECLINE)
        self._hold_strings()
        self._release_arrays()
        code.call(VOID, "PyErr_Clear")  # If memory was refused, the kernel will say so.
        given = self._closed("kernel"), self._arguments, self.input_count, self.word(0)
        code.return_(code.call(WORD, "PyObject_Vectorcall", *given))
        return code

    def _closed(self, name: str) -> Value:
        return (items_of(self._self) + Closure._fields.index(name)).load()

    def _max_tensor_bytes(self) -> Value:
        code, found = self.code, self.code.stack("i64", 1)
        variable = self._closed("max_tensor_bytes")
        code.call(INT, "PyContextVar_Get", variable, self.word(0), found.address)
        limit = code.call(WORD, "PyLong_AsSsize_t", found.load())
        objects.release(found.load())
        return limit

    def _note_input(self, number: Value) -> None:
        code, record = self.code, self._records + number * len(_Record)
        given = (objects.words_at(self._arguments) + number).load()
        dtype = (items_of(self._closed("input_dtypes")) + number).load()
        # These are right for a NumPy scalar, whose value follows its header.
        data, size = Local(given + object.__basicsize__), Local(self.word(1))
        dims, rank = Local(self.word(0)), Local(self.word(0))
        with code.when(objects.type_of(given).differs(field(dtype, DTypeField.SCALAR_TYPE))):
            self.require(objects.type_of(given).equals(self._array_type))
            own = field(given, ArrayField.DTYPE)
            self.require(field(own, DTypeField.KIND).equals(field(dtype, DTypeField.KIND)))
            dims.value = field(given, ArrayField.DIMS)
            rank.value = field(given, ArrayField.RANK, "i32")
            size.value = Vector(self, dims.value, rank.value, self.word(8)).product()
            data.value = field(self._contiguous(given, size.value), ArrayField.DATA)
        noted = data.value, size.value, field(dtype, DTypeField.ITEMSIZE), dims.value, rank.value
        for place, value in zip(_Record, noted, strict=True):
            (record + place).store(value)

    def _contiguous(self, given: Value, size: Value) -> Value:
        array = Local(given)
        flags = field(given, ArrayField.FLAGS, "i32")
        with self.code.when((flags & objects.C_CONTIGUOUS).equals(0)):
            self.charge(size)
            c_order = self.code.constant(0, INT)
            array.value = objects.call_numpy(self._api, NumpyApi.NEW_COPY, given, c_order)
            self.require(array.value.differs(0))
            (self._copies + self._copy_count.value).store(array.value)
            self._copy_count.value += 1
        return array.value

    def _new(self, dtype: Value, dims: Vector) -> tuple[Value, Array]:
        self.charge(size := dims.product())
        place = self._made + self.within(self._made_count.value, MAX_ARRAYS)
        objects.hold(dtype)  # NumPy takes this reference.
        null, rank = self.word(0), dims.size.resize("i32")
        given = self._array_type, dtype, rank, dims.data, null, null, rank.like(0), null
        instance = objects.call_numpy(self._api, NumpyApi.NEW_FROM_DESCR, *given)
        self.require(instance.differs(0))
        place.store(instance)
        self._made_count.value += 1
        data, itemsize = field(instance, ArrayField.DATA), field(dtype, DTypeField.ITEMSIZE)
        return instance, Array(self, data, size, itemsize, dims)

    def _hold_strings(self) -> None:
        code = self.code
        with code.loop(0, self._made_count.value) as number:
            array = (self._made + number).load()
            flags = field(field(array, ArrayField.DTYPE), DTypeField.FLAGS)
            with code.when((flags & _HOLDS_OBJECTS).differs(0)):
                size, dims = Local(self.word(1)), objects.words_at(field(array, ArrayField.DIMS))
                with code.loop(0, field(array, ArrayField.RANK, "i32")) as axis:
                    size.value *= (dims + axis).load()
                with code.loop(0, size.value) as index:
                    objects.hold((objects.words_at(field(array, ArrayField.DATA)) + index).load())

    def _release_arrays(self) -> None:
        for arrays, count in (self._made, self._made_count), (self._copies, self._copy_count):
            with self.code.loop(0, count.value) as number:
                objects.release((arrays + number).load())
