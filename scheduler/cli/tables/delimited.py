"""CSV and TSV. Every cell is read as text, since only the model knows which are numbers.

Arrow parses a block at a time, once a pattern has shown that the block's quotes are in order. Arrow
itself lets a stray quote swallow the rows after it. Python's strict parser reads the header, and
any block that has something to explain.
"""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from scheduler.cli.tables.columns import in_one_piece
from scheduler.cli.tables.source import CHUNK_BYTES, Chunk, Source, Spelling, Table
from scheduler.cli.tables.streams import ENCODING_ADVICE, is_garbled, reading_text

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_MAX_CELL_BYTES = 64 << 20
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|totale|totaal|sum|summe|gesamt|итого|合計|合计):?")
_AMOUNT = re.compile(r"[-+]?[\d.,]+")


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    end: int  # How many lines of the file it ends after.


class Delimited(Source):
    """Its header is the line, with the delimiter, that names the most of the `expected` columns."""

    def __init__(
        self, path: Path, usual: str, expected: Collection[str], encoding: str, decimal: str | None
    ) -> None:
        super().__init__(path)
        csv.field_size_limit(2 * _MAX_CELL_BYTES)
        self._encoding = encoding
        with reading_text(self, encoding) as (text, _):
            lines = [line.removeprefix("\ufeff") for line in islice(text, _MAX_TITLE_LINES)]
        wanted = {name.casefold() for name in expected}

        def matches(header: _Header) -> int:
            return len(wanted.intersection(name.strip().casefold() for name in header.names))

        headers = list(_possible_headers(lines, usual))
        if not headers:
            raise self.unreadable("it is empty")
        self._header = header = max(headers, key=matches)
        if not matches(header):  # The message for the missing columns should show the likeliest.
            self._header = header = max(headers, key=lambda header: len(header.names))
        self.names = _in_expected_case([name.strip() for name in header.names], expected)
        if is_garbled("".join(header.names)):
            raise self.unreadable(f"it is not text in the encoding {encoding}. {ENCODING_ADVICE}")
        is_padded = len(self.names) > 1 and all(name[:1] == " " for name in header.names[1:])
        self.spelling = Spelling(
            True, decimal or (None if header.delimiter == ";" else "."), is_padded
        )

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        positions, count = [*map(self.names.index, names)], 0
        last: list[bytes] = []
        with reading_text(self, self._encoding) as (text, progress):
            for _ in range(self._header.end):
                text.readline()
            for block, is_well_quoted in self._blocks(text):
                table = self._parse_quickly(block) if is_well_quoted else None
                table = _without_empty_rows(table or self._parse_strictly(block, count))
                count += len(table)
                last = [column[-1].as_py() for column in table.columns] if len(table) else last
                texts = [in_one_piece(table[n]).view(pa.string()) for n in positions]
                yield Chunk(pa.table(texts, names=list(names)), progress())
        if count > 1 and _is_total(last):
            why = (
                "it looks like the total of the rows above. Remove it, or move it up if it is data"
            )
            raise self.bad_row(count - 1, (), why)

    def _blocks(self, text: IO[str]) -> Iterator[tuple[bytes, bool]]:
        """Cut the text between rows, and say of each block whether its quotes are in order."""
        block = b""
        while more := text.read(len(block) or CHUNK_BYTES) + text.readline():
            block += more.encode(errors="surrogateescape")
            is_whole = self._is_well_quoted(block)
            if is_whole or len(block) > _MAX_CELL_BYTES or not self._is_well_quoted(block + b'"'):
                yield block, is_whole
                block = b""
        if block:
            yield block, False

    def _is_well_quoted(self, block: bytes) -> bool:
        if b'"' not in block:
            return True
        ends = rf"\x{ord(self._header.delimiter):02x}\r\n"
        cell = rf'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*|)'
        pattern = rf"\A{cell}(?:[{ends}]{cell})*\z"
        return bool(pc.match_substring_regex(pa.scalar(block), pattern).as_py())

    @property
    def _schema(self) -> pa.Schema:
        return pa.schema((str(n), pa.binary()) for n in range(len(self.names)))

    def _parse_quickly(self, block: bytes) -> Table | None:
        schema = self._schema
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    column_names=schema.names, block_size=len(block) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(delimiter=self._header.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=schema),
            )
        except pa.ArrowInvalid:
            return None

    def _parse_strictly(self, block: bytes, first: int) -> Table:
        lines = io.StringIO(block.decode(errors="surrogateescape"), newline="")
        rows: list[list[bytes]] = []
        delimiter, width = self._header.delimiter, len(self.names)
        try:
            for cells in csv.reader(lines, delimiter=delimiter, strict=True):
                if len(cells) == width == 1 or "".join(cells).strip():
                    if any(cells[width:]) or len(cells) < width:
                        why = f"it has {len(cells)} cells, but the header has {width}"
                        raise self.bad_row(first + len(rows), (), f"{why}: {cells!r:.200}")
                    rows.append([cell.encode(errors="surrogateescape") for cell in cells[:width]])
        except csv.Error:
            why = 'a quote is not closed at the end of its cell. Write a " in a quoted cell as ""'
            raise self.bad_row(first + len(rows), (), why) from None
        return pa.table([*zip(*rows, strict=True)] or [()] * width, schema=self._schema)


def _possible_headers(lines: Sequence[str], usual: str) -> Iterator[_Header]:
    """Each way to read each of the first lines, the earliest and the most usual first."""
    declared = _DECLARED_DELIMITER.fullmatch(lines[0]) if lines else None
    delimiters: Iterable[str] = dict.fromkeys(usual + _DELIMITERS)
    if declared and declared[1].isascii():
        delimiters = declared[1]
    for start in range(bool(declared), len(lines)):
        for delimiter in delimiters:
            reader = csv.reader(lines[start:], delimiter=delimiter)
            if "".join(names := next(reader)).strip():
                yield _Header(names, delimiter, start + reader.line_num)


def _in_expected_case(names: Sequence[str], expected: Collection[str]) -> list[str]:
    """Respell the columns that differ from an expected name, or from its NAME_7, only in case."""
    absent = {name.casefold(): name for name in expected if name not in names}

    def respelled(name: str) -> str:
        stem, mark, number = name.rpartition("_")
        if name in expected:
            return name
        if number.isdigit() and (first := absent.get(f"{stem}{mark}0".casefold())):
            return first.removesuffix("0") + number
        return absent.get(name.casefold(), name)

    return [*map(respelled, names)]


def _is_total(row: Iterable[bytes]) -> bool:
    """Whether a row is a word for "total" and then only numbers, as a spreadsheet's last may be."""
    cells = [text for cell in row if (text := cell.decode(errors="replace").strip().casefold())]
    return len(cells) > 1 and all([_TOTAL.fullmatch(cells[0]), *map(_AMOUNT.fullmatch, cells[1:])])


def _without_empty_rows(table: Table) -> Table:
    """Drop the rows of nothing but delimiters, which is how a spreadsheet saves an empty one."""
    if table.num_columns == 1 or pc.min(pc.binary_length(table[0])).as_py():
        return table
    lengths = reduce(pc.add, map(pc.binary_length, table.columns))
    return table.filter(pc.greater(lengths, 0))
