"""What every kind of input table offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
from attrs import frozen

from devices.errors import Error, invalid
from scheduler.formats.files import quoted
from scheduler.text import listed

Array: TypeAlias = Any  # One of Arrow's, which has no type annotations.
Table: TypeAlias = Any

CHUNK_BYTES = 4 << 20


class Chunk(NamedTuple):
    rows: Table
    progress: float  # The share of the file that has been read.


@frozen
class Spelling:
    """How a table's text stands for values."""

    is_all_text: bool = False  # If so, as in CSV, an empty cell is a missing value.
    decimal: str | None = "."  # None means a point, in a file where that may group thousands.
    is_padded: bool = False  # Whether the spaces around a cell are only layout.


class Source(ABC):
    """A table in a file, which is read a chunk at a time."""

    names: Sequence[str]
    whole: str | None = None  # The column that is the whole row, such as a file's bytes.
    label: str | None = None  # The column that names each row, which is always kept.
    is_open_ended = False  # Whether later rows may have columns that are not in `names`.
    spelling = Spelling()

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        """Read these columns."""

    def type_of(self, name: str) -> Any:
        """A column's type, for a table that has no rows to show it."""
        return pa.string()

    def __str__(self) -> str:
        return quoted(self.path)

    def unreadable(self, why: str) -> Error:
        return invalid(f"Cannot read {self}: {why}.")

    def bad_row(
        self, row: int, columns: Collection[str], why: str, cells: Mapping[str, Any] | None = None
    ) -> Error:
        """The error for a row. Its number counts from 0 here, and from 1 in the message."""
        label = f" ({cells[self.label][0].as_py()!r})" if cells and self.label else ""
        where = f", column{'s' * (len(columns) > 1)} {listed(columns)}" if columns else ""
        return invalid(f"Row {row + 1}{label} of {self}{where}: {why.removesuffix('.')}.")
