"""The layouts of Python's and NumPy's objects, and their functions that native code calls."""

from enum import IntEnum

from scheduler.compiler.native.codegen.ir import VOID, WORD, Pointer, Type, Value

INT = Type("i32")
C_CONTIGUOUS = 1  # Among an array's flags.


class ArrayField(IntEnum):
    """The words of an array, after the header that every object has."""

    DATA = 0
    RANK = 1
    DIMS = 2
    DTYPE = 5
    FLAGS = 6


class DTypeField(IntEnum):
    SCALAR_TYPE = 0
    KIND = 1  # With its byte order and its number.
    FLAGS = 2
    ITEMSIZE = 3


class NumpyApi(IntEnum):
    """Places in the table of NumPy's C API."""

    ARRAY_TYPE = 2
    NEW_COPY = 85
    NEW_FROM_DESCR = 94


def pointer_to(address: Value, element: str) -> Pointer:
    return Pointer(address.convert("inttoptr", "ptr"), element)


def words_at(address: Value) -> Pointer:
    return pointer_to(address, "i64")


def field(instance: Value, number: int, element: str = "i64") -> Value:
    place = words_at(instance + object.__basicsize__) + number
    return Pointer(place.address, element).load().resize("i64")


def type_of(instance: Value) -> Value:
    return (words_at(instance + object.__basicsize__) + -1).load()


def items_of(tuple_: Value) -> Pointer:
    return words_at(tuple_ + tuple.__basicsize__)


def call_numpy(api: Value, function: NumpyApi, *arguments: Value) -> Value:
    address = Pointer((words_at(api) + function).address, "ptr").load()
    return api.code.call(WORD, address, *arguments)


def hold(instance: Value) -> None:
    """Count one more reference to an object. It may be null."""
    instance.code.call(VOID, "Py_IncRef", instance)


def release(instance: Value) -> None:
    instance.code.call(VOID, "Py_DecRef", instance)
