"""Gather the results of batches, and write them while later ones are computed."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from scheduler.cli.tables.cells import BadCell
from scheduler.cli.tables.source import Array, Source
from scheduler.cli.tables.writing import Sink

# Writing is quicker, and a Parquet file smaller, in large pieces.
MAX_BYTES_HELD = 2 << 20
MAX_BATCHES_HELD = 1024


class Output:
    def __init__(self, sink: Sink, source: Source) -> None:
        self._sink, self._source = sink, source
        self._held: list[pa.RecordBatch] = []
        self._bytes = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.count = 0  # The rows that have been written.

    def add(self, columns: Mapping[str, Array]) -> None:
        batch = pa.RecordBatch.from_arrays([*columns.values()], [*columns])
        if self._held and batch.schema != self._held[0].schema:
            self._start_writing()
        self._held.append(batch)
        self._bytes += batch.nbytes
        if self._bytes >= MAX_BYTES_HELD or len(self._held) >= MAX_BATCHES_HELD:
            self._start_writing()

    def flush(self) -> None:
        """Write all that has been added, or raise the error for a cell that can't be."""
        if self._held:
            self._start_writing()
        self._finish_writing()

    def close(self) -> None:
        self._thread.shutdown()
        self._sink.close()

    def _start_writing(self) -> None:
        self._finish_writing()
        self._writing = self._thread.submit(self._write, self._held)
        self._held, self._bytes = [], 0

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, batches: list[pa.RecordBatch]) -> None:
        rows = pa.concat_batches(batches)
        try:
            self._sink.write(dict(zip(rows.schema.names, rows.columns, strict=True)))
        except BadCell as bad:
            raise self._source.bad_row(self.count + bad.row, [bad.column], bad.why) from None
        self.count += len(rows)
        pa.default_memory_pool().release_unused()  # Arrow keeps what each thread has freed.
