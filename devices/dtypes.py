"""TensorFlow's element types as NumPy dtypes, and the sets of them that ops accept."""

from typing import Any, ClassVar, TypeAlias

import ml_dtypes
import numpy as np

from devices.errors import Code, Error

DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT8, INT16, INT32, INT64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
UINT8, UINT16, UINT32, UINT64 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
COMPLEX64, COMPLEX128 = map(np.dtype, ("complex64", "complex128"))
STRING = np.dtype(object)  # Of `bytes`: NumPy's own "S" drops trailing NULs.


def named(name: str) -> DType:
    """A dtype for a type that NumPy lacks. It only labels edges; no array has it."""
    return np.dtype([(name, object)])


RESOURCE = named("resource")
VARIANT = named("variant")
OBJECT = named("pyobject")  # Any Python object. NumPy's own "object" is taken for strings.

INDICES = frozenset({INT32, INT64})
SIGNED = INDICES | {INT8, INT16}
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
# These only store values: a graph moves them, and casts them to compute.
FLOAT8S: frozenset[DType] = frozenset(
    np.dtype(getattr(ml_dtypes, f"float8_{form}"))
    for form in ("e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz")
)
# TensorFlow's quantized types are read as the integers that hold them, as a Session returns them.
QUANTIZED = frozenset({INT8, INT16, INT32, UINT8, UINT16})
COMPLEX = frozenset({COMPLEX64, COMPLEX128})
INEXACT = FLOATS | COMPLEX
REALS = INTEGERS | FLOATS
NUMBERS = REALS | COMPLEX
ARRAYS = NUMBERS | FLOAT8S | {BOOL, STRING}
OPAQUE = frozenset({RESOURCE, VARIANT, OBJECT})
ANY = ARRAYS | OPAQUE
NOT_IN_NUMPY = FLOAT8S | {BFLOAT16}  # The floats that ml_dtypes adds. Each fits in a float32.


def name_of(dtype: DType) -> str:
    if dtype.names:
        return dtype.names[0]
    return "string" if dtype == STRING else dtype.name


def quantized(dtype: DType) -> DType:
    """The label under which a file has the quantized type that these integers hold."""
    return named(f"q{dtype.name}")


class Opaque:
    """A value that travels along an edge as a scalar does, but is no array."""

    __slots__ = ()
    dtype: ClassVar[DType]
    shape: ClassVar[tuple[int, ...]] = ()
    strides: ClassVar[tuple[int, ...]] = ()
    ndim: ClassVar[int] = 0
    size: ClassVar[int] = 1


class Box(Opaque):
    """A Python object on an edge. Nothing but the user's ops and the caller looks inside."""

    __slots__ = ("snapshots", "value")
    dtype = OBJECT

    def __init__(self, value: Any) -> None:
        self.value = value
        # Of the traced code's lists and dicts that the object may hold, which no op may change.
        self.snapshots: dict[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Box, (self.value,)


def box(value: Any) -> Box:
    return value if type(value) is Box else Box(value)


def unbox(value: Any) -> Any:
    """The object in a Box. Any other value is given back."""
    return value.value if type(value) is Box else value


class Resource(Opaque):
    """Mutable state, such as a variable or a stack. The object is its own handle."""

    __slots__ = ()
    dtype = RESOURCE


class Variant(Opaque):
    """An immutable value, such as a list of tensors."""

    __slots__ = ()
    dtype = VARIANT

    def reshape(self, shape: tuple[int, ...]) -> "Variant":
        """What Reshape gives. Most kinds of variant can only be scalars."""
        if shape:
            raise Error(Code.UNIMPLEMENTED, f"A {type(self).__name__} can only be a scalar.")
        return self

    def zeros_like(self) -> "Variant":
        """What ZerosLike gives: the same structure, with zeros for the tensors in it."""
        raise NotImplementedError

    def __add__(self, other: "Variant") -> "Variant":
        """What AddN gives: the same structure, with the tensors in it added."""
        raise NotImplementedError
