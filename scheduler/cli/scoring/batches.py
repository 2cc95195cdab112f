"""Cut a table into batches, and make the model's inputs for each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from scheduler.cli.tables.cells import BadCell, by_row, has_decimal_points, require_utf8
from scheduler.cli.tables.columns import in_one_piece
from scheduler.cli.tables.feeding import Columns, Feed, Uneven
from scheduler.cli.tables.reading import in_multiples, read_ahead
from scheduler.cli.tables.source import Array, Source
from scheduler.functions.composite_specs import CompositeSpec


class Rows(NamedTuple):
    """A range of the rows of a chunk."""

    chunk: Columns
    start: int
    length: int
    number: int  # The position of the first in the whole table.
    progress: float

    def column(self, name: str) -> Array:
        return self.chunk[name].slice(self.start, self.length)

    @property
    def columns(self) -> dict[str, Array]:
        return {name: self.column(name) for name in self.chunk}

    def part(self, start: int, length: int = 1) -> "Rows":
        length = min(length, self.length - start)
        return Rows(self.chunk, self.start + start, length, self.number + start, self.progress)


class Batches:
    """Each batch has `size` rows at most. If the model fixes its size, they are `padded` to it."""

    def __init__(
        self,
        source: Source,
        feeds: Mapping[str, Feed],
        kept: Sequence[str],
        size: int,
        padded: int | None,
    ) -> None:
        self.source, self.size, self.padded = source, size, padded
        self._feeds, self._kept = feeds, kept
        self.fed = [*dict.fromkeys(name for feed in feeds.values() for name in feed.columns)]
        names = [*dict.fromkeys([*self.fed, *kept])]
        if twice := [name for name in names if source.names.count(name) > 1]:
            raise source.unreadable(f"it has several columns named {twice[0]!r}")
        self._names = names
        self.filled: set[str] = set()  # The fed columns that have had a value.
        numeric = [name for feed in feeds.values() for name in feed.numeric_columns]
        self._in_doubt = numeric if source.spelling.decimal is None else []

    def __iter__(self) -> Iterator[tuple[Rows, dict[str, Any]]]:
        number, before = 0, 0.0
        chunks = read_ahead(self.source.chunks(self._names))
        for table, after in in_multiples(chunks, self.size):
            columns = {name: in_one_piece(table[name]) for name in self._names}
            chunk = Rows(columns, 0, len(table), number, after)
            with self._naming_rows(chunk):
                self._check(columns)
                whole = self._convert_at_once(columns)
            for start in range(0, chunk.length, self.size):
                progress = before + (after - before) * min((start + self.size) / chunk.length, 1)
                rows = chunk.part(start, self.size)._replace(progress=progress)
                if whole is None or self.padded not in (None, rows.length):
                    yield from self._convert_apart(rows)
                else:
                    yield (
                        rows,
                        self._finished({k: v[start:][: self.size] for k, v in whole.items()}),
                    )
            number, before = number + chunk.length, after

    def inputs(self, columns: Columns) -> dict[str, Any]:
        """The inputs for one batch, padded with its last row."""
        if self.padded:
            last = len(columns[self.fed[0]]) - 1
            positions = np.arange(self.padded).clip(max=last)
            columns = {name: columns[name].take(positions) for name in self.fed}
        return self._finished({name: feed.make(columns) for name, feed in self._feeds.items()})

    def _finished(self, inputs: dict[str, Any]) -> dict[str, Any]:
        for name, feed in self._feeds.items():
            if feed.spec.shape == ():
                inputs[name] = inputs[name][:1].reshape(())
            if isinstance(inputs[name], np.ndarray):
                inputs[name].flags.writeable = False  # Then `map` need not copy it.
        return inputs

    def _check(self, columns: Columns) -> None:
        self.filled.update(x for x in self.fed if columns[x].null_count < len(columns[x]))
        self._in_doubt = [x for x in self._in_doubt if not has_decimal_points(columns[x], x)]
        for name in self._kept if self.source.spelling.is_all_text else ():
            by_row(require_utf8, columns[name], name)

    def _convert_at_once(self, columns: Columns) -> dict[str, Any] | None:
        """The inputs for a whole chunk, if they are arrays that can be sliced."""
        if any(isinstance(feed.spec, CompositeSpec) for feed in self._feeds.values()):
            return None
        try:
            return {name: feed.make(columns) for name, feed in self._feeds.items()}
        except Uneven:
            return None

    def _convert_apart(self, rows: Rows) -> Iterator[tuple[Rows, dict[str, Any]]]:
        try:
            with self._naming_rows(rows):
                inputs = self.inputs(rows.columns)
        except Uneven:  # Padding would change the answers, so each row gets a call.
            for start in range(rows.length):
                yield from self._convert_apart(rows.part(start))
        else:
            yield rows, inputs

    @contextmanager
    def _naming_rows(self, rows: Rows) -> Iterator[None]:
        try:
            yield
        except BadCell as bad:
            row = rows.part(bad.row)
            raise self.source.bad_row(row.number, [bad.column], bad.why, row.columns) from None
