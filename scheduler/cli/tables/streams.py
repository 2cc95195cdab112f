"""Opening a table's file as a stream of bytes or of text, through gzip if its name says so."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from scheduler.cli.tables.source import Source
from scheduler.formats.files import File, accessing

Progress = Callable[[], float]

ENCODING_ADVICE = "Save the file as UTF-8, or give --encoding, such as cp1252 or utf-16"


@contextmanager
def reading_bytes(source: Source) -> Iterator[tuple[IO[bytes], Progress]]:
    size = File(source.path).size or 1
    with accessing(source.path), source.path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if source.path.suffix.lower() == ".gz" else raw
        try:
            yield cast(IO[bytes], stream), lambda: raw.tell() / size
        except (gzip.BadGzipFile, EOFError, zlib.error) as why:
            raise source.unreadable(f"its gzip is truncated or damaged ({why})") from None


@contextmanager
def reading_text(source: Source, encoding: str) -> Iterator[tuple[IO[str], Progress]]:
    """Bytes that don't decode become surrogates, and are an error only in a cell that is used."""
    with (
        reading_bytes(source) as (stream, progress),
        io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as text,
    ):
        try:
            yield text, progress
        except UnicodeError as why:
            raise source.unreadable(f"it is not {encoding} text ({why})") from None


def is_garbled(text: str) -> bool:
    """Whether text was read in the wrong encoding, or is no text at all."""
    return any(char == "\0" or "\udc80" <= char <= "\udcff" for char in text)
