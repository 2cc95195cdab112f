"""Arrow columns from tensors, and from the values that JSON gives."""

import json
import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from devices.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, STRING
from scheduler.cli.strings import to_bytes, to_text
from scheduler.cli.tables.source import Array
from scheduler.functions.composites import Ragged, Sparse


def as_column(value: NDArray[Any] | Ragged | Sparse) -> Array:
    """A tensor as a column, with nested lists for its axes after the first."""
    if isinstance(value, Sparse):
        order = np.argsort(value.indices[:, 0], stable=True)
        splits = value.indices[order, 0].searchsorted(np.arange(value.shape[0] + 1))
        parts = (as_column(Ragged(x[order], splits)) for x in (value.indices[:, 1:], value.values))
        return pa.StructArray.from_arrays(list(parts), ["indices", "values"])
    if isinstance(value, Ragged):
        return pa.ListArray.from_arrays(value.row_splits.astype(INT32), as_column(value.values))
    column = _flat_column(value.reshape(-1))
    for axis in range(value.ndim - 1, 0, -1):
        splits = np.arange(math.prod(value.shape[:axis]) + 1, dtype=INT32) * value.shape[axis]
        column = pa.ListArray.from_arrays(splits, column)
    return column


def _flat_column(values: NDArray[Any]) -> Array:
    if values.dtype.kind in "SU":
        return as_text_if_utf8(pa.array(to_bytes(values), pa.binary()))
    if values.dtype in (FLOAT16, BFLOAT16):
        values = values.astype(FLOAT32)
    return pa.array(values, pa.binary() if values.dtype == STRING else None)


def in_one_piece(column: Any) -> Array:
    """A table's column as one array. Arrow's own method copies even a single piece."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_text_if_utf8(column: Array) -> Array:
    def with_text(kind: Any) -> Any:
        if isinstance(kind, pa.ListType):
            return pa.list_(with_text(kind.value_type))
        return pa.string() if kind == pa.binary() else kind

    with suppress(pa.ArrowInvalid):
        return column.cast(with_text(column.type))
    return column


def column_of(values: list[Any]) -> Array:
    """Give values the Arrow type that holds them all unchanged, or else keep each as its JSON."""
    kinds, items = set(map(type, values)), values
    while kinds - {type(None)} == {list}:
        items = [inner for item in items if item for inner in item]
        kinds = set(map(type, items))
    kinds.discard(type(None))
    if kinds <= {int, float} or kinds in ({str}, {bool}):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    texts = [None if value is None else json.dumps(value, default=to_text) for value in values]
    return pa.array(texts, pa.string()).cast(pa.json_())
