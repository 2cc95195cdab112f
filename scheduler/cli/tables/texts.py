"""Columns as JSON, spelled as `trioflow run` prints it."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from devices.dtypes import INT32
from devices.kernels.texts import splits_of
from scheduler.cli.strings import to_text
from scheduler.cli.tables.source import Array


def json_texts(column: Array) -> Array:
    """The JSON of each cell, on one line."""
    return json_cells(column).fill_null("null")


def json_objects(texts: Mapping[str, Array]) -> Array:
    """An object for each row, from the JSON of its values."""
    parts: list[Any] = []
    for name, column in texts.items():
        parts += [f"{', ' if parts else '{'}{json.dumps(name)}: ", column]
    return joined(*parts, "}")


def json_cells(column: Array) -> Array:
    """As `json_texts`, but a missing value stays missing."""
    kind = column.type
    if kind == pa.json_():
        texts = _on_one_line(column.storage)
    elif isinstance(kind, pa.StructType) and kind.num_fields:
        fields = map(json_texts, column.flatten())
        texts = json_objects(dict(zip((field.name for field in kind), fields, strict=True)))
    elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        splits = splits_of(pc.list_value_length(column).fill_null(0).to_numpy(), INT32)
        lists = pa.ListArray.from_arrays(
            splits, json_texts(column.flatten()), mask=column.is_null()
        )
        texts = joined("[", pc.binary_join(lists, ", "), "]")
    elif pa.types.is_floating(kind):
        texts = column.cast(pa.string())
        if pc.is_finite(column).false_count:
            texts = pc.replace_substring(
                pc.replace_substring(texts, "nan", "NaN"), "inf", "Infinity"
            )
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind):
        texts = column.cast(pa.string())
    elif kind == pa.string() and not _needs_escapes(column):
        texts = joined('"', column, '"')
    else:
        values = column.cast(pa.string()) if pa.types.is_temporal(kind) else column
        texts = pa.array(map(_ENCODER.encode, values.to_pylist()), pa.string(), size=len(column))
    return pc.if_else(column.is_null(), None, texts) if column.null_count else texts


def _on_one_line(texts: Array) -> Array:
    """A Parquet file may hold anything as JSON. In real JSON, a line break is only white space."""
    for text in texts.drop_null().to_pylist():
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError(f"{text!r:.80} is not valid JSON") from None
    return pc.replace_substring_regex(texts, r"[\r\n]", " ")


def _needs_escapes(texts: Array) -> bool:
    return bool(pc.match_substring_regex(texts.view(pa.binary()), r'["\\]|[^ -~]').true_count)


def joined(*parts: Any) -> Array:
    return pc.binary_join_element_wise(*parts, "")


_ENCODER = json.JSONEncoder(default=lambda x: to_text(x) if isinstance(x, bytes) else str(x))
