"""What every kind of output table offers, and the two kinds that are text."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from devices.errors import invalid
from scheduler.cli.tables.cells import by_row
from scheduler.cli.tables.source import Array
from scheduler.cli.tables.texts import joined, json_cells, json_objects, json_texts

MAX_CSV_COLUMNS = 4096  # For one result. A larger one is a single cell of JSON.

_FORMULA = r"^(\s*[-=+@]|[\t\r])"
_HARMLESS = r"^\s*([-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?|[-+]+)\s*$"


class Sink(ABC):
    """An output file, which takes many rows at a time. A cell that it can't hold is a BadCell."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    @abstractmethod
    def write(self, columns: Mapping[str, Array]) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass


class JsonLinesSink(Sink):
    def write(self, columns: Mapping[str, Array]) -> None:
        texts = {name: by_row(json_texts, column, name) for name, column in columns.items()}
        lines = joined(json_objects(texts), "\n")
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")
        self._stream.write(text[0].as_buffer())


class CsvSink(Sink):
    """`shapes` has the declared shape of each result's cell. One that is known fills columns."""

    def __init__(
        self,
        stream: IO[bytes],
        kept: Collection[str],
        shapes: Mapping[str, tuple[int | None, ...] | None],
        formulas: str | None,
    ) -> None:
        super().__init__(stream)
        self._kept, self._shapes, self._formulas = kept, shapes, formulas
        self._has_header = False

    def write(self, columns: Mapping[str, Array]) -> None:
        flat = [pair for name, column in columns.items() for pair in self._spread(name, column)]
        names = pa.array([name for name, _ in flat])
        if len(names.unique()) < len(names):
            raise invalid(
                "Two columns of the CSV would have one name. Write Parquet or JSON Lines."
            )
        names = self._without_formulas(names, may_change=True).to_pylist()
        table = pa.table([column for _, column in flat], names=names)
        options = pyarrow.csv.WriteOptions(include_header=not self._has_header, batch_size=8192)
        pyarrow.csv.write_csv(table, self._stream, options)
        self._has_header = True

    def _spread(self, name: str, column: Array) -> Iterator[tuple[str, Array]]:
        sizes = self._shapes.get(name)
        width = math.prod(size or 0 for size in sizes) if sizes else 0
        if not 0 < width <= MAX_CSV_COLUMNS:
            yield name, by_row(partial(self._cells, name in self._kept), column, name)
            return
        values = column
        while isinstance(values.type, pa.ListType):
            values = values.flatten()
        if len(values) != width * len(column):
            raise invalid(f"The output {name!r} does not have the shape that the model declares.")
        for n in range(width):
            part = values.take(np.arange(n, len(values), width)) if width > 1 else values
            yield (
                f"{name}_{n}" if width > 1 else name,
                by_row(partial(self._cells, False), part, name),
            )

    def _cells(self, is_kept: bool, column: Array) -> Array:
        if column.type == pa.json_():
            pairs = ((text, text and json.loads(text)) for text in column.storage.to_pylist())
            column = pa.array([x if type(x) is str else text for text, x in pairs], pa.string())
        elif pa.types.is_nested(column.type):
            return json_cells(column)
        elif column.type == pa.uuid():
            return pa.array([x and str(x) for x in column.to_pylist()], pa.string())
        elif pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
            return column
        try:
            return self._without_formulas(column.cast(pa.string()), may_change=not is_kept)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            why = "is not UTF-8 text, which is all that CSV holds. Write Parquet or JSON Lines"
            raise ValueError(f"{column[0].as_py()!r:.80} {why}") from None

    def _without_formulas(self, texts: Array, may_change: bool) -> Array:
        """Put an apostrophe before text that a spreadsheet would take for a formula."""
        if self._formulas == "keep":
            return texts
        are_formulas = pc.match_substring_regex(texts, _FORMULA)
        if are_formulas.true_count:
            are_formulas = pc.and_not(are_formulas, pc.match_substring_regex(texts, _HARMLESS))
        if not are_formulas.true_count:
            return texts
        if not (may_change or self._formulas == "escape"):
            raise ValueError(
                f"a spreadsheet would take {texts[0].as_py()!r:.80} for a formula, and --keep "
                "changes nothing. Write Parquet or JSON Lines, or give --formulas escape to put "
                "an apostrophe before it, or --formulas keep to write it as it is"
            )
        return pc.if_else(are_formulas, joined("'", texts), texts)
