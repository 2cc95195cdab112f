"""DataType, TensorShapeProto and TensorProto, to and from NumPy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from devices import dtypes
from devices.dtypes import DType, name_of
from devices.errors import Code, Error, invalid
from devices.kernels.operands import MAX_RANK
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.formats import messages
from scheduler.formats.wire import Malformed, as_field, read_varints

MAX_CONSTANT_BYTES = 2 << 30
MAX_PADDING_BYTES = 256 << 20  # This bounds all the constants of a model together.
_FREE_PADDING_BYTES = 1 << 10  # A constant's node takes as much anyway.
_ITEMS_AT_ONCE = 1 << 16  # Each is a Python object meanwhile, made with the GIL held.
_REF_OFFSET = 100

# For each dtype: its DataType, the list that holds its values, and the dtype of that list's items.
_STORAGE: dict[DType, tuple[str, str, DType]] = {
    dtypes.BOOL: ("DT_BOOL", "bool_val", dtypes.BOOL),
    dtypes.INT8: ("DT_INT8", "int_val", dtypes.INT8),
    dtypes.INT16: ("DT_INT16", "int_val", dtypes.INT16),
    dtypes.INT32: ("DT_INT32", "int_val", dtypes.INT32),
    dtypes.INT64: ("DT_INT64", "int64_val", dtypes.INT64),
    dtypes.UINT8: ("DT_UINT8", "int_val", dtypes.UINT8),
    dtypes.UINT16: ("DT_UINT16", "int_val", dtypes.UINT16),
    dtypes.UINT32: ("DT_UINT32", "uint32_val", dtypes.UINT32),
    dtypes.UINT64: ("DT_UINT64", "uint64_val", dtypes.UINT64),
    dtypes.FLOAT16: ("DT_HALF", "half_val", dtypes.UINT16),
    dtypes.BFLOAT16: ("DT_BFLOAT16", "half_val", dtypes.UINT16),
    dtypes.FLOAT32: ("DT_FLOAT", "float_val", dtypes.FLOAT32),
    dtypes.FLOAT64: ("DT_DOUBLE", "double_val", dtypes.FLOAT64),
    dtypes.COMPLEX64: ("DT_COMPLEX64", "scomplex_val", dtypes.FLOAT32),
    dtypes.COMPLEX128: ("DT_COMPLEX128", "dcomplex_val", dtypes.FLOAT64),
    dtypes.STRING: ("DT_STRING", "string_val", dtypes.STRING),
    **{dtype: (f"DT_{dtype.name.upper()}", "float8_val", dtypes.UINT8) for dtype in dtypes.FLOAT8S},
}
_ARRAY_DTYPES = {name: dtype for dtype, (name, _, _) in _STORAGE.items()}
_DTYPES: dict[int, DType] = {
    value.number: _ARRAY_DTYPES.get(value.name, dtypes.named(value.name[len("DT_") :].lower()))
    for value in messages.DataType.values
    if value.number < _REF_OFFSET
}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
# A quantized type is read as its integers. Its label remains, for writing the ops that need it.
_DTYPES |= {_NUMBERS[dtypes.quantized(dtype)]: dtype for dtype in dtypes.QUANTIZED}


def decode_dtype(number: int) -> DType:
    """Decode a DataType. A ref type gives its base type, and one that NumPy lacks a label."""
    base = number - _REF_OFFSET if number > _REF_OFFSET else number
    return _DTYPES[base] if base in _DTYPES else dtypes.named(f"type_{number}")


def encode_dtype(dtype: DType) -> int:
    if dtype not in _NUMBERS:
        raise invalid(f"TensorFlow has no type for {name_of(dtype)}.")
    return _NUMBERS[dtype]


def decode_shape(proto: Any) -> Shape:
    if proto.unknown_rank:
        return UNKNOWN_SHAPE
    return Shape(tuple(None if dim.size < 0 else dim.size for dim in proto.dim))


def encode_shape(shape: Shape) -> Any:
    if shape.dims is None:
        return messages.TensorShapeProto(unknown_rank=True)
    return messages.TensorShapeProto(dim=[{"size": -1 if n is None else n} for n in shape.dims])


def array_shape(proto: Any) -> tuple[int, ...]:
    """Decode a shape, which must be one that an array can have."""
    if proto.unknown_rank or len(proto.dim) > MAX_RANK:
        raise Malformed(f"a tensor's rank is unknown or past {MAX_RANK}")
    shape = tuple(dim.size for dim in proto.dim)
    # NumPy counts the bytes along the other axes even if one is empty.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 59:
        raise Malformed(f"no tensor can have the shape {list(shape)}")
    return shape


class PaddingBudget:
    """Bounds the memory of the elements that a file implies but does not hold."""

    def __init__(self) -> None:
        self._left = MAX_PADDING_BYTES

    def spend(self, size: int) -> None:
        if size <= _FREE_PADDING_BYTES:
            return
        if size > self._left:
            raise Error(
                Code.RESOURCE_EXHAUSTED,
                "The constant lists a few values and repeats the last, and this model's repeats "
                f"would take more than {MAX_PADDING_BYTES >> 20} MiB. Build it with Fill or Pad.",
            )
        self._left -= size


class Budget(Protocol):
    def spend(self, size: int) -> None:
        """Raise an Error unless this many bytes may be taken."""


class RawValues(NamedTuple):
    """A field that was kept out of a TensorProto, to save protobuf's copies of it."""

    field: str
    data: memoryview


def decode_tensor(
    proto: Any, budget: Budget, kind: str = "constant", raw: RawValues | None = None
) -> NDArray[Any]:
    """Decode a read-only array. Its size is checked before any memory is taken for it."""
    dtype = decode_dtype(proto.dtype)
    if proto.dtype == 0 or proto.dtype not in _DTYPES:
        raise invalid(f"The {kind} is malformed: {proto.dtype} is not the type of a tensor.")
    if dtype not in _STORAGE:
        raise Error(Code.UNIMPLEMENTED, f"A {kind} of type {name_of(dtype)} is not supported.")
    try:
        shape = array_shape(proto.tensor_shape)
        count = math.prod(shape)
        if count * dtype.itemsize > MAX_CONSTANT_BYTES:
            raise invalid(
                f"A {name_of(dtype)} {kind} of shape {list(shape)} is past the limit of 2 GiB."
            )
        if raw and not _is_whole(raw, dtype, count):
            number = proto.DESCRIPTOR.fields_by_name[raw.field].number
            proto.MergeFromString(b"".join(as_field(number, [bytes(raw.data)])))
            raw = None
        if not count:
            values = np.empty(0, dtype)
        elif raw:
            values = from_bytes(raw.data, dtype, count).copy()  # The copy is aligned.
        elif not (content := proto.tensor_content):
            values = _listed_values(proto, dtype, count)
        elif dtype == dtypes.STRING:
            lengths, start = read_varints(content, count)
            values = split_strings(content, start, lengths)
        else:
            values = from_bytes(content, dtype, count)
    except (Malformed, DecodeError) as error:
        raise invalid(f"The {kind} is malformed: {error}.") from None
    if len(values) < count:
        if len(values) == 1:
            return np.broadcast_to(values.reshape(()), shape)
        budget.spend((count - len(values)) * dtype.itemsize)
        values = np.concatenate([values, np.broadcast_to(values[-1:], count - len(values))])
    values.flags.writeable = False
    return values.reshape(shape)


def _is_whole(raw: RawValues, dtype: DType, count: int) -> bool:
    is_its_field = raw.field in ("tensor_content", _STORAGE[dtype][1]) and dtype != dtypes.STRING
    return is_its_field and len(raw.data) == count * dtype.itemsize


def _listed_values(proto: Any, dtype: DType, count: int) -> NDArray[Any]:
    """Read from 1 to `count` values off a tensor's list. An empty list means one zero."""
    _, field, item_dtype = _STORAGE[dtype]
    items_per_value = dtype.itemsize // item_dtype.itemsize
    listed = getattr(proto, field)
    if dtype == dtypes.STRING:
        return np.array(listed[:count] or [b""], dtype)
    length = min(count, len(listed) // items_per_value) * items_per_value
    if not length or isinstance(listed, bytes):
        return np.frombuffer(listed[:length] or bytes(dtype.itemsize), dtype)
    # Narrow integers are listed as int32, and wrap.
    listed_dtype = dtypes.INT32 if field in ("int_val", "half_val") else item_dtype
    items = np.empty(length, listed_dtype)
    for start in range(0, length, _ITEMS_AT_ONCE):
        part = slice(start, min(start + _ITEMS_AT_ONCE, length))
        items[part] = listed[part]
    return items.astype(item_dtype, copy=False).view(dtype)


def from_bytes(data: bytes | memoryview, dtype: DType, count: int) -> NDArray[Any]:
    """A flat array of numbers, which shares the memory of `data` if it can."""
    if len(data) != count * dtype.itemsize:
        raise Malformed(f"{len(data)} bytes cannot be {count} values of type {name_of(dtype)}")
    if dtype == dtypes.BOOL:  # NumPy's logic goes wrong on a byte other than 0 or 1.
        return np.frombuffer(data, np.uint8).astype(dtype)
    return np.frombuffer(data, dtype)


def split_strings(data: bytes, start: int, lengths: Sequence[int]) -> NDArray[Any]:
    """A flat array of the strings that fill `data` from `start` on."""
    if start + sum(lengths) != len(data):
        raise Malformed("the lengths of its strings do not add up")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=start))
    return np.array([data[begin:end] for begin, end in bounds], dtypes.STRING)


def encode_tensor(array: NDArray[Any]) -> Any:
    proto = messages.TensorProto(
        dtype=array_dtype_number(array), tensor_shape=encode_shape(Shape(array.shape))
    )
    if array.dtype == dtypes.STRING:
        proto.string_val.extend(strings_of(array))
    elif array.size > 1 and not any(array.strides):  # One value, repeated.
        proto.MergeFrom(_listed(array.flat[:1]))
    else:
        proto.tensor_content = array.tobytes()
    return proto


def tensor_pieces(array: NDArray[Any], *, as_content: bool) -> list[bytes]:
    """A TensorProto's bytes, made in short steps, since messages end to end are their union.

    Unless `as_content`, its values are in its dtype's list, as TensorFlow Serving gives them.
    """
    shape = encode_shape(Shape(array.shape))
    head = messages.TensorProto(dtype=array_dtype_number(array), tensor_shape=shape)
    pieces, flat = [head.SerializeToString()], array.reshape(-1)
    parts = (flat[at : at + _ITEMS_AT_ONCE] for at in range(0, array.size, _ITEMS_AT_ONCE))
    _, field, item_dtype = _STORAGE[array.dtype]
    if as_content and array.dtype != dtypes.STRING:
        field = "tensor_content"
    elif item_dtype.kind != "f" and array.dtype not in dtypes.FLOAT8S:
        return pieces + [_listed(part).SerializeToString() for part in parts]
    # On the wire, these fields are the array's own bytes.
    number = head.DESCRIPTOR.fields_by_name[field].number
    return pieces + as_field(number, [part.tobytes() for part in parts]) if array.size else pieces


def _listed(values: NDArray[Any]) -> Any:
    _, field, item_dtype = _STORAGE[values.dtype]
    if values.dtype in dtypes.FLOAT8S:
        return messages.TensorProto(float8_val=values.tobytes())
    if values.dtype == dtypes.STRING:
        return messages.TensorProto(string_val=strings_of(values))
    return messages.TensorProto(**{field: np.ascontiguousarray(values).view(item_dtype).tolist()})


def array_dtype_number(array: NDArray[Any]) -> int:
    if array.dtype not in _STORAGE:
        raise invalid(
            f"An array of dtype {array.dtype} cannot be saved. "
            "Use numbers in the machine's byte order, bools, or an object array of bytes."
        )
    return _NUMBERS[array.dtype]


def strings_of(array: NDArray[Any]) -> list[bytes]:
    strings: list[bytes] = array.ravel().tolist()
    if not all(isinstance(string, bytes) for string in strings):
        raise invalid("An object array can be saved only if every element is bytes.")
    return strings
