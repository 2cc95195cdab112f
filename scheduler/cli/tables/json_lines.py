"""JSON Lines: an object on each line.

Python's parser reads the first block, since Arrow's would take some strings for dates. Arrow's is
several times as fast, and reads each later block whose values have the types of the one before.
"""

import json
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from scheduler.cli.inputs import unique_keys
from scheduler.cli.tables.columns import column_of
from scheduler.cli.tables.source import CHUNK_BYTES, Chunk, Source, Table
from scheduler.cli.tables.streams import ENCODING_ADVICE, is_garbled, reading_text

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_MAX_EXACT_FLOAT = 2**53
_FIRST_BLOCK_BYTES = 1 << 20
_BYTES_FOR_A_THREAD = 1 << 18  # Arrow parses pieces of this size at once. No line may be longer.
_MAX_BYTES_IN_A_CHARACTER = 4


class JsonLines(Source):
    is_open_ended = True

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self._encoding = encoding
        with closing(self._blocks()) as blocks:
            lines, _ = next(blocks, ([], 0))
        if not lines:
            raise self.unreadable("it is empty")
        rows = (self._parse(line, number) for number, line in enumerate(lines))
        self.names = list(dict.fromkeys(name for row in rows for name in row))

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        table, count = None, 0
        for lines, progress in self._blocks():
            if table is None or (table := _parse_quickly(lines, table.schema)) is None:
                rows = [self._parse(line, number) for number, line in enumerate(lines, count)]
                table = pa.table({x: column_of([row.get(x) for row in rows]) for x in names})
            count += len(lines)
            yield Chunk(table, progress)

    def _blocks(self) -> Generator[tuple[list[str], float], None, None]:
        with reading_text(self, self._encoding) as (text, progress):
            size = min(_FIRST_BLOCK_BYTES, CHUNK_BYTES)
            while lines := text.readlines(size):
                size = CHUNK_BYTES
                if filled := [*filter(None, (x.removeprefix("\ufeff").strip() for x in lines))]:
                    yield filled, progress()

    def _parse(self, line: str, number: int) -> dict[str, Any]:
        try:
            if type(row := _DECODER.decode(line)) is dict:
                return row
            why = "it is not a JSON object"
        except (ValueError, RecursionError) as error:
            why = f"it is not valid JSON ({error})"
        advice = ENCODING_ADVICE if is_garbled(line) else "Each line must hold one whole object"
        raise self.bad_row(number, (), f"{why}: {line!r:.80}. {advice}")


def _parse_quickly(lines: Sequence[str], schema: pa.Schema) -> Table | None:
    """The lines as a table of these types, unless that could differ from what Python reads."""
    if any(_item_type(field.type) in (pa.json_(), pa.null()) for field in schema):
        return None
    if not all(line[0] == "{" and line[-1] == "}" for line in lines):
        return None
    try:
        # The block is in Arrow's own memory, which its threads can free without the GIL.
        block = pa.scalar("\n".join(lines), pa.large_string()).as_buffer()
        longest = _MAX_BYTES_IN_A_CHARACTER * max(map(len, lines))
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(block_size=max(_BYTES_FOR_A_THREAD, longest + 1)),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    floats = (column for column in table.columns if _item_type(column.type) == pa.float64())
    sizes = (pc.max(pc.abs(_items(column))).as_py() or 0 for column in floats)
    may_be_rounded = any(size >= _MAX_EXACT_FLOAT for size in sizes)
    return table if len(table) == len(lines) and not may_be_rounded else None


def _item_type(kind: pa.DataType) -> pa.DataType:
    return _item_type(kind.value_type) if isinstance(kind, pa.ListType) else kind


def _items(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return _items(pc.list_flatten(column)) if isinstance(column.type, pa.ListType) else column
