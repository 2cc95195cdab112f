"""Serialize Examples a column at a time, which is many times quicker than protobuf's row by row.

An Example is nested fields, each a tag, a length and its contents. Here each field is an Arrow
array that has those bytes for every row.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from devices.dtypes import FLOAT32, INT32, INT64, STRING, UINT8, UINT64, DType
from devices.kernels.texts import splits_of
from scheduler.cli.tables.source import Array
from scheduler.formats.examples.columns import KINDS
from scheduler.formats.wire import varints

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12


def feature_entries(key: str, dtype: DType, values: Any, counts: NDArray[Any]) -> Array:
    """For each row, the entry of a feature that has so many of the values."""
    if dtype == STRING:
        items = _grouped(_field(_FIRST_FIELD, values), counts)
    elif dtype == FLOAT32:
        items = _field(_FIRST_FIELD, _binary(np.ascontiguousarray(values, "<f4"), 4 * counts))
    else:
        items = _field(_FIRST_FIELD, _grouped(_varints(values), counts))
    name = key.encode(errors="surrogateescape")
    feature = _field(_SECOND_FIELD, _field(KINDS[dtype][0], items))
    return _field(_FIRST_FIELD, _joined(varints(_FIRST_FIELD, len(name)) + name, feature))


def examples_of(entries: Iterable[Array]) -> NDArray[Any]:
    """Join each row's entries into an Example. A null is a feature that the row lacks."""
    examples = _field(_FIRST_FIELD, _joined(*entries))
    return np.asarray(examples.to_numpy(zero_copy_only=False))


def _joined(*parts: Any) -> Array:
    return pc.binary_join_element_wise(*parts, b"", null_handling="replace")


def _field(tag: int, contents: Array) -> Array:
    return _joined(bytes([tag]), _varints(pc.binary_length(contents).to_numpy()), contents)


def _grouped(items: Array, counts: NDArray[Any]) -> Array:
    return pc.binary_join(pa.ListArray.from_arrays(splits_of(counts, INT32), items), b"")


def _binary(data: NDArray[Any], sizes: NDArray[Any]) -> Array:
    buffers = [None, pa.py_buffer(splits_of(sizes, INT32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(sizes), buffers)


def _varints(numbers: NDArray[Any]) -> Array:
    unsigned = numbers.astype(INT64, copy=False).view(UINT64)
    width = -(-int(unsigned.max(initial=1)).bit_length() // 7)
    if width == 1:
        return _binary(unsigned.astype(UINT8), np.ones(len(numbers), INT32))
    rests = unsigned[:, None] >> np.arange(0, 7 * width, 7, dtype=UINT64)
    digits = rests.astype(UINT8) & 0x7F | (rests > 0x7F).astype(UINT8) << 7
    are_used = rests > 0
    are_used[:, 0] = True
    return _binary(digits[are_used], are_used.sum(axis=1))
