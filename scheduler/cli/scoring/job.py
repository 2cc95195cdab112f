"""Score a table: map the model over its batches, and write their results in order."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from attrs import frozen

from devices.errors import invalid
from scheduler.api.instance import Instance
from scheduler.cli.scoring.batches import Batches, Rows
from scheduler.cli.scoring.checks import Checks
from scheduler.cli.scoring.output import Output
from scheduler.cli.scoring.rowwise import RowwiseFunction, Scored
from scheduler.cli.tables.feeding import Wants, require_columns
from scheduler.cli.tables.parquet_writing import ParquetSink
from scheduler.cli.tables.reading import open_table
from scheduler.cli.tables.source import Source
from scheduler.cli.tables.writing import CsvSink, JsonLinesSink, Sink
from scheduler.text import counted, listed

CALLS_IN_FLIGHT = 4
_BAR_WIDTH = 20


@frozen
class Reading:
    path: Path
    format: str
    encoding: str
    decimal: str | None
    chosen: Mapping[str, Sequence[str]]


@frozen
class Writing:
    stream: IO[bytes]
    format: str
    kept: Sequence[str]
    selected: Sequence[str]
    formulas: str | None


@frozen
class Job:
    function: Scored
    fetches: Sequence[str]
    reading: Reading
    writing: Writing
    batch_size: int | None
    show: Callable[[str], None]

    async def run(self, instance: Instance) -> Sequence[str]:
        """Write the output, and return the names of what was left to the model's defaults."""
        function = RowwiseFunction(self.function, self.fetches, self.writing.selected)
        how = self.reading
        wants = Wants(function.inputs, function.optional, function.features, how.chosen)
        expected = [*wants.names, *self.writing.kept]
        source = open_table(how.path, how.format, expected, how.encoding, how.decimal)
        feeds, defaulted = wants.match(source)
        kept = self._kept(source, function)
        batches = Batches(source, feeds, kept, *function.batch_sizes(feeds, self.batch_size))
        sink = self._sink(kept, function)
        with closing(Output(sink, source)) as output:
            await self._map(instance, function, batches, kept, output)
            if not output.count:
                empty = {name: pa.nulls(0, source.type_of(name)) for name in kept}
                sink.write(empty | function.no_results())
        return [name for name in defaulted if name not in batches.filled]

    async def _map(
        self,
        instance: Instance,
        function: RowwiseFunction,
        batches: Batches,
        kept: Sequence[str],
        output: Output,
    ) -> None:
        checks = Checks(instance, function, batches)
        in_flight: deque[tuple[Rows, bool]] = deque()

        def items() -> Iterator[Any]:
            for rows, inputs in batches:
                in_flight.append((rows, checks.keeps_rows_apart(rows, inputs)))
                yield function.item(inputs)

        async with instance.map(items(), limit=CALLS_IN_FLIGHT) as answers:
            while True:
                try:
                    answer = await anext(answers)
                except StopAsyncIteration:
                    return output.flush()
                except Exception as failure:
                    if not in_flight:  # It is the table's, which comes after all results.
                        raise
                    raise await checks.explain(in_flight[0][0], failure) from None
                rows, are_apart = in_flight.popleft()
                results = function.columns(answer, batches.padded or rows.length)
                if batches.padded:
                    results = {name: column[: rows.length] for name, column in results.items()}
                if not are_apart:
                    await checks.require_same_alone(rows, results)
                checks.succeeded(rows)
                output.add({name: rows.column(name) for name in kept} | results)
                self.show(_bar(rows.progress, rows.number + rows.length))

    def _kept(self, source: Source, function: RowwiseFunction) -> list[str]:
        kept = [*dict.fromkeys([*filter(None, [source.label]), *self.writing.kept])]
        require_columns(kept, source, "--keep")
        if both := [name for name in kept if name in function.outputs]:
            raise invalid(
                f"The output would have two columns named {listed(both)}: a kept one, and the "
                "model's. Leave one out of --keep or of --select."
            )
        return kept

    def _sink(self, kept: Sequence[str], function: RowwiseFunction) -> Sink:
        stream, format = self.writing.stream, self.writing.format
        if format == "csv":
            return CsvSink(stream, kept, function.cell_shapes, self.writing.formulas)
        return ParquetSink(stream, kept) if format == "parquet" else JsonLinesSink(stream)


def _bar(share: float, rows: int) -> str:
    bar = "#" * int(share * _BAR_WIDTH)
    return f"scoring [{bar:.<{_BAR_WIDTH}}] {int(share * 100)}%, {counted(rows, 'row')}"
