"""The tables that are not text: Parquet, TFRecord, NumPy's files, and a folder of files."""

import math
import os
import tempfile
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice, tee
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from devices.errors import Error
from scheduler.cli.archives import Npz, read_npy_header
from scheduler.cli.tables.columns import as_column, as_text_if_utf8, column_of
from scheduler.cli.tables.source import CHUNK_BYTES, Array, Chunk, Source, Table
from scheduler.cli.tables.streams import reading_bytes
from scheduler.formats.examples.reading import read_example
from scheduler.formats.files import File, accessing
from scheduler.formats.records import read_records
from scheduler.formats.wire import Malformed

_MAX_CHUNK_ROWS = 1 << 16
_COLUMN_BUFFER_BYTES = 1 << 16
_CLUTTER = ("Thumbs.db", "desktop.ini", "__MACOSX")  # File managers hide these too.


class Parquet(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._opened() as file:
            self._schema = file.schema_arrow
        self.names = self._schema.names

    def type_of(self, name: str) -> Any:
        return self._schema.field(name).type

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        with self._opened() as file:
            total, count = file.metadata.num_rows, 0
            # Reading the row groups one by one keeps Arrow from holding on to the earlier ones.
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                size = _rows_in_a_chunk(group.total_byte_size / max(group.num_rows, 1))
                for rows in file.iter_batches(size, [number], list(names), use_threads=False):
                    count += len(rows)
                    yield Chunk(_with_wide_indices(pa.table(rows)), count / total)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        File(self.path)  # This refuses a pipe, and a Git LFS pointer.
        options = {"buffer_size": _COLUMN_BUFFER_BYTES, "pre_buffer": False}
        try:
            with pyarrow.parquet.ParquetFile(
                pa.OSFile(os.fspath(self.path)), page_checksum_verification=True, **options
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as why:
            raise self.unreadable(str(why).strip().removesuffix(".")) from None


def _with_wide_indices(rows: Table) -> Table:
    """Each row group has dictionaries of its own, and together they may need wider indices."""
    for number, field in enumerate(rows.schema):
        if isinstance(kind := field.type, pa.DictionaryType):
            wide = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
            rows = rows.set_column(number, field.with_type(wide), rows[number].cast(wide))
    return rows


class Records(Source):
    """A TFRecord file. Its columns are the whole record, and the features of Examples."""

    is_open_ended = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with closing(self._blocks()) as blocks:
            records, _ = next(blocks, ([], 0))
        try:
            features = [name for record in records[:100] for name in read_example(record)]
        except Error:  # They are not Examples, and can only be given whole.
            features = []
        self.whole = "whole record" if "record" in features else "record"
        self.names = [self.whole, *dict.fromkeys(features)]

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        features, count = [name for name in names if name != self.whole], 0
        for records, progress in self._blocks():
            columns = {self.whole: pa.array(records, pa.binary())}
            if features:
                rows = [self._parse(*pair) for pair in enumerate(records, count)]
                columns |= {name: _feature([row.get(name) for row in rows]) for name in features}
            count += len(records)
            yield Chunk(pa.table(columns), progress)

    def _parse(self, number: int, record: bytes) -> dict[str, list[Any]]:
        try:
            return read_example(record)
        except Error as error:
            raise self.bad_row(number, (), error.message) from None

    def _blocks(self) -> Generator[tuple[list[bytes], float], None, None]:
        def records(stream: IO[bytes]) -> Iterator[bytes]:
            count = 0
            try:
                for count, record in enumerate(read_records(stream), 1):  # noqa: B007
                    yield record
            except Malformed as why:
                raise self.bad_row(count, (), f"the file is truncated or damaged: {why}") from None

        with reading_bytes(self) as (stream, progress):
            for block in _in_chunks(records(stream)):
                yield block, progress()


def _feature(rows: list[list[Any] | None]) -> Array:
    """A feature's column, of single values if no row has several, and of text if it is UTF-8."""
    is_single = all(len(row) == 1 for row in rows if row)
    values: list[Any] = [row[0] if row else None for row in rows] if is_single else rows
    kinds = {type(row[0]) for row in rows if row}
    if kinds == {float}:
        return pa.array(values, pa.float32() if is_single else pa.list_(pa.float32()))
    return as_text_if_utf8(pa.array(values)) if kinds == {bytes} else column_of(values)


class Arrays(Source):
    """A .npy file, or a .npz archive with an array for each column. The first axis is the rows."""

    def __init__(self, path: Path, is_archive: bool) -> None:
        super().__init__(path)
        File(path)  # This refuses a pipe, and a Git LFS pointer.
        self.whole = None if is_archive else "array"
        with self._explained(), path.open("rb") as stream:
            self.names = list(Npz(stream).members) if is_archive else ["array"]

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        with self._explained(), ExitStack() as stack:
            stream = stack.enter_context(self.path.open("rb"))
            if self.whole:
                files: dict[str, IO[bytes]] = {self.whole: stream}
            else:  # An array in Fortran's order can't be read row by row as it is unpacked.
                files = {name: stack.enter_context(tempfile.TemporaryFile()) for name in names}
                for name, file in files.items():
                    Npz(stream).unpack(name, file)
            arrays = {name: _MappedArray(file) for name, file in files.items()}
            lengths = {name: array.length for name, array in arrays.items()}
            if len(set(lengths.values())) > 1:
                raise ValueError(f"its arrays differ in their numbers of rows: {lengths}")
            total = max(lengths.values())
            size = _rows_in_a_chunk(sum(array.row_bytes for array in arrays.values()))
            for start in range(0, total, size):
                columns = {name: array.rows(start, start + size) for name, array in arrays.items()}
                yield Chunk(pa.table(columns), min((start + size) / total, 1))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with accessing(self.path):
                yield
        except ValueError as why:
            raise self.unreadable(str(why)) from None


class _MappedArray:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._dtype, self._shape, self._order = read_npy_header(file, size)
        self._offset = file.tell()
        if not self._shape or self._dtype.kind == "c":
            raise ValueError(
                f"{self._dtype}{list(self._shape)} is not rows of real numbers or text"
            )
        self.length = self._shape[0]
        self.row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize

    def rows(self, start: int, stop: int) -> Array:
        """Map the file anew for each chunk, so that its pages don't add up in this process."""
        mapped = np.memmap(self._file, self._dtype, "r", self._offset, self._shape, self._order)
        rows = np.array(mapped[start:stop], self._dtype.newbyteorder("="), order="C")
        return as_column(rows)


class Folder(Source):
    """A row for each file in a folder or below it, but for hidden ones, in order of their paths."""

    names = ("path", "bytes")
    label, whole = names

    def files(self, folder: Path | None = None) -> Iterator[Path]:
        with accessing(folder := folder or self.path):
            names = sorted(name for name in os.listdir(folder) if name[0] != ".")  # noqa: PTH208
        for path in (folder / name for name in names if name not in _CLUTTER):
            if (
                path.is_symlink()
                and path.is_dir()
                and folder.resolve().is_relative_to(path.resolve())
            ):
                raise self.unreadable(f"the link {path.name!r} leads back to a folder above it")
            yield from self.files(path) if path.is_dir() else [path]

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        total, count = sum(1 for _ in self.files()), 0
        paths, to_read = tee(self.files())
        for contents in _in_chunks((file := File(path)).read(0, file.size) for path in to_read):
            count += len(contents)
            labels = [bytes(path.relative_to(self.path)) for path in islice(paths, len(contents))]
            columns = [as_text_if_utf8(pa.array(labels)), pa.array(contents, pa.binary())]
            yield Chunk(pa.table(columns, names=self.names), count / total)


def _rows_in_a_chunk(row_bytes: float) -> int:
    return min(int(CHUNK_BYTES / max(row_bytes, 1)) + 1, _MAX_CHUNK_ROWS)


def _in_chunks(items: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk: list[bytes] = []
    size = 0
    for item in items:
        chunk.append(item)
        if (size := size + len(item)) >= CHUNK_BYTES or len(chunk) >= _MAX_CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
