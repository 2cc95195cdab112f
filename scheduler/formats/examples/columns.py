"""One feature across a batch, and the tensors that it can become."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from devices.dtypes import FLOAT32, INT64, STRING, DType, name_of
from devices.errors import Error, invalid
from devices.kernels.operands import Ints, filled
from devices.kernels.texts import runs, shown, sparse_layout, splits_of
from devices.shapes import Shape
from scheduler.formats import messages

# For each dtype, the tag with which a Feature of it starts, and that field's name.
KINDS = {STRING: (0x0A, "bytes_list"), FLOAT32: (0x12, "float_list"), INT64: (0x1A, "int64_list")}
FEATURE_DTYPES = frozenset(KINDS)


class Column(NamedTuple):
    """The values of one feature in all the rows of a batch."""

    key: bytes
    values: Any  # These are joined end to end.
    counts: Any
    missing: Sequence[int]  # The rows that lack the feature, unlike those that have an empty list.


def parse(message: Any, data: bytes, what: str) -> Any:
    try:
        return message.FromString(data)
    except DecodeError:
        raise invalid(f"Cannot parse {shown(data)} as a serialized {what}.") from None


def by_key(feature_map: Any) -> dict[bytes, bytes]:
    size = feature_map.ByteSize()
    feature_map.DiscardUnknownFields()
    if feature_map.ByteSize() != size:  # Protobuf takes a damaged tag for a field of the future.
        raise invalid("An example is malformed: its features hold more than keys and values.")
    return {entry.key: entry.value for entry in feature_map.entries}


def read_column(key: bytes, features: Sequence[bytes | None], dtype: DType) -> Column:
    """Parse a serialized Feature for each row. One that is empty is missing."""
    tag, field = KINDS[dtype]
    values: list[Any] = []
    counts, missing = [], []
    for row, feature in enumerate(features):
        if not feature:
            counts.append(0)
            missing.append(row)
            continue
        if feature[0] != tag:
            held = [name_of(other) for other, kind in KINDS.items() if kind[0] == feature[0]]
            raise _feature_error(
                key, row, f"holds {''.join(held) or 'no list'}, not {name_of(dtype)}"
            )
        items = getattr(parse(messages.Feature, feature, "Feature"), field).value[:]
        values += items
        counts.append(len(items))
    return Column(key, np.array(values, dtype), np.array(counts, INT64), missing)


def sparse(column: Column, is_batch: bool) -> tuple[Any, Any, Any]:
    indices, shape = sparse_layout(column.counts)
    if is_batch:
        return indices, column.values, shape
    return indices[:, 1:], column.values, shape[1:]


def ragged(column: Column, splits_dtype: DType) -> tuple[Any, Any]:
    return column.values, splits_of(column.counts, splits_dtype)


def dense(column: Column, shape: Shape, default: Any) -> Any:
    """A tensor with a leading axis for the rows. If `shape` starts with None, rows are padded."""
    if shape.dims and shape.dims[0] is None:
        return _padded(column, known_sizes(Shape(shape.dims[1:])), default)
    sizes = known_sizes(shape)
    if default.size and default.shape != sizes:
        raise invalid(
            f"The default of the feature {shown(column.key)} must have the shape {shape}, "
            f"not {list(default.shape)}."
        )
    if len(column.missing) and not default.size:
        raise _feature_error(column.key, column.missing[0], "is missing, and has no default")
    check_counts(column, math.prod(sizes), column.missing)
    rows = len(column.counts)
    if not len(column.missing):
        return column.values.reshape(rows, *sizes)
    output = filled((rows, *sizes), default)
    output[column.counts > 0] = column.values.reshape(-1, *sizes)
    return output


def check_counts(column: Column, count: int, exempt: Sequence[int] = ()) -> None:
    wrong = column.counts != count
    if len(exempt):
        wrong[exempt] = False
    if np.count_nonzero(wrong):
        row = wrong.argmax()
        raise _feature_error(column.key, row, f"has {column.counts[row]} values, not {count}")


def known_sizes(shape: Shape) -> Ints:
    if shape.dims is None or not all(shape.dims):
        raise invalid(f"The sizes of a dense feature must be known and positive, unlike {shape}.")
    return shape.dims  # type: ignore[return-value]


def _padded(column: Column, sizes: Ints, padding: Any) -> Any:
    if padding.size != 1:
        raise invalid(
            f"The feature {shown(column.key)} varies in length, so its default is the value to "
            f"pad it with, and can't have the shape {list(padding.shape)}."
        )
    stride = math.prod(sizes)
    if (uneven := column.counts % stride).any():
        row = uneven.argmax()
        raise _feature_error(
            column.key, row, f"has {column.counts[row]} values: no multiple of {stride}"
        )
    return pad_rows(column.values, column.counts // stride, sizes, padding.reshape(()))


def pad_rows(values: Any, lengths: Any, sizes: Ints, padding: Any) -> Any:
    """Pad rows to the longest. `lengths` counts each row's tensors of the shape `sizes`."""
    longest, stride = int(lengths.max(initial=0)), math.prod(sizes)
    output = filled((len(lengths), longest, *sizes), padding)
    output.ravel()[runs(np.arange(len(lengths)) * (longest * stride), lengths * stride)] = values
    return output


def _feature_error(key: bytes, row: int, what: str) -> Error:
    return invalid(f"The feature {shown(key)} {what}, in row {row}.")
