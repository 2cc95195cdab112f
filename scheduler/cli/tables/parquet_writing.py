"""Write Parquet, whose columns each have one type, from rows whose types may change."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from scheduler.cli.tables.columns import as_text_if_utf8, in_one_piece
from scheduler.cli.tables.source import Array
from scheduler.cli.tables.texts import json_cells
from scheduler.cli.tables.writing import Sink


class ParquetSink(Sink):
    """Each column has a type that holds all its rows. A model's strings are text if all are UTF-8.

    When later rows need a wider type, the earlier ones are read back and written again.
    """

    def __init__(self, stream: IO[bytes], kept: Collection[str]) -> None:
        super().__init__(stream)
        self._kept = kept
        self._writer: Any = None

    def write(self, columns: Mapping[str, Array]) -> None:
        columns = {k: x if k in self._kept else as_text_if_utf8(x) for k, x in columns.items()}
        if self._writer is None:
            self._start({name: column.type for name, column in columns.items()})
        wider = {
            field.name: kind
            for field in self._writer.schema
            if (kind := _common_type(field.type, columns[field.name])) != field.type
        }
        if wider:
            self._rewrite(wider)
        self._append(columns)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _start(self, types: Mapping[str, Any]) -> None:
        # Trying a dictionary on floats takes longer than the rest of writing them.
        texts = [name for name, kind in types.items() if kind in (pa.string(), pa.binary())]
        schema = pa.schema(types)
        self._writer = pyarrow.parquet.ParquetWriter(self._stream, schema, use_dictionary=texts)

    def _append(self, columns: Mapping[str, Array]) -> None:
        schema = self._writer.schema
        converted = [_converted(columns[field.name], field.type) for field in schema]
        self._writer.write_table(pa.table(converted, schema=schema))

    def _rewrite(self, wider: Mapping[str, Any]) -> None:
        types = {field.name: field.type for field in self._writer.schema}
        self.close()
        with tempfile.TemporaryFile() as copy:
            self._stream.seek(0)
            shutil.copyfileobj(self._stream, copy)
            self._stream.seek(0)
            self._stream.truncate()
            earlier = pyarrow.parquet.ParquetFile(copy, pre_buffer=False)
            for name, kind in wider.items():
                parts = earlier.iter_batches(columns=[name], use_threads=False)
                types[name] = _if_exact(kind, (part[name] for part in parts))
            self._start(types)
            for number in range(earlier.num_row_groups):
                rows = earlier.read_row_group(number, use_threads=False)
                self._append({name: in_one_piece(rows[name]) for name in types})


def _common_type(kind: Any, column: Array) -> Any:
    """The type for earlier rows of this `kind` and for the column. JSON holds any mixture."""
    if column.type == kind:
        return kind
    schemas = [pa.schema({"": kind}), pa.schema({"": column.type})]
    try:
        common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.json_()
    return _if_exact(common, [column])


def _if_exact(kind: Any, columns: Iterable[Array]) -> Any:
    """The type, or JSON if it would change a value, as float64 does a large integer."""
    if kind == pa.json_():
        return kind
    try:
        for column in columns:
            column.cast(kind)
    except pa.ArrowException:
        return pa.json_()
    return kind


def _converted(column: Array, kind: Any) -> Array:
    if column.type == kind:
        return column
    if kind == pa.json_():
        return json_cells(column).cast(kind)
    return column.cast(kind)
