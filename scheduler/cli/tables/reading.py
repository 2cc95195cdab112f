"""Open a table by its format, read it ahead, and cut its rows into whole batches."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from scheduler.cli.table_formats import INPUT_FORMATS, format_of
from scheduler.cli.tables.binary import Arrays, Folder, Parquet, Records
from scheduler.cli.tables.delimited import Delimited
from scheduler.cli.tables.json_lines import JsonLines
from scheduler.cli.tables.source import Chunk, Source

_CHUNKS_AHEAD = 2  # The first chunk of a Parquet row group takes longer than the others.


def open_table(
    path: Path, format: str, expected: Collection[str], encoding: str, decimal: str | None
) -> Source:
    """Read a table's header. `expected` has the names that tell it from a title."""
    match format:
        case "csv" | "tsv":
            return Delimited(path, "," if format == "csv" else "\t", expected, encoding, decimal)
        case "jsonl":
            return JsonLines(path, encoding)
        case "parquet":
            return Parquet(path)
        case "tfrecord":
            return Records(path)
        case "npy" | "npz":
            return Arrays(path, is_archive=format == "npz")
    folder = Folder(path)
    if next(folder.files(), None) is None:
        raise folder.unreadable("it has no files")
    if all(format_of(x, INPUT_FORMATS) or x.name == "_SUCCESS" for x in folder.files()):
        raise folder.unreadable(
            "each file of a folder is one row of bytes, but these are tables. Give one at a time"
        )
    return folder


def read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Read chunks on a thread while earlier ones are used, as Arrow parses without the GIL."""
    thread = ThreadPoolExecutor(1)
    try:
        coming = deque(thread.submit(next, chunks, None) for _ in range(_CHUNKS_AHEAD))
        while chunk := coming.popleft().result():
            coming.append(thread.submit(next, chunks, None))
            yield chunk
    finally:
        thread.shutdown(cancel_futures=True)


def in_multiples(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Regroup rows so that each chunk is whole batches, but for the last and where types change."""
    held: list[pa.Table] = []
    for rows, progress in chunks:
        if held and rows.schema != held[0].schema:
            yield Chunk(pa.concat_tables(held), progress)
            held = []
        held += [rows] if len(rows) else []
        if (count := sum(map(len, held))) >= size:
            joined, cut = pa.concat_tables(held), count - count % size
            held = [joined.slice(cut)] if cut < count else []
            yield Chunk(joined.slice(0, cut), progress)
    if held:
        yield Chunk(pa.concat_tables(held), 1)
