"""Call the model again on parts of a batch, to check its answers or to explain its failure."""

from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from devices.errors import Error, invalid
from scheduler.api.instance import Instance
from scheduler.cli.scoring.batches import Batches, Rows
from scheduler.cli.scoring.rowwise import RowwiseFunction
from scheduler.cli.tables.feeding import Columns
from scheduler.cli.tables.source import Array

FIRST_SAMPLE = 16  # So many rows of the first batch are checked, and one of each later batch.
_MAX_TRIES = 8


class Checks:
    def __init__(self, instance: Instance, function: RowwiseFunction, batches: Batches) -> None:
        self._instance, self._function, self._batches = instance, function, batches
        self._tolerance = function.tolerance
        self._random = Random(0)
        self._analysed: dict[tuple[Any, ...], bool] = {}
        self._good: Rows | None = None  # A row on which the model has not failed.
        self._has_sampled = False

    def keeps_rows_apart(self, rows: Rows, inputs: dict[str, Any]) -> bool:
        """Whether the graph shows that these rows don't affect each other's answers."""
        if self._batches.size == 1 or (rows.length == 1 and not self._batches.padded):
            return True
        shapes = tuple(value.shape[1:] for value in inputs.values())
        if not self._analysed:  # Once, since it is slow for a large model.
            self._analysed[shapes] = self._function.keeps_rows_apart(inputs)
        return self._analysed.get(shapes, False)

    def succeeded(self, rows: Rows) -> None:
        self._good = rows

    async def require_same_alone(self, rows: Rows, results: Mapping[str, Array]) -> None:
        """Check that a sample of the rows get the answers that they would get alone."""
        count = min(1 if self._has_sampled else FIRST_SAMPLE, rows.length)
        self._has_sampled = True
        for position in sorted(self._random.sample(range(rows.length), count)):
            row = rows.part(position)
            try:
                alone = await self._answer(row)
            except _Failed as failed:
                raise await self._blame(row, failed.cause) from None
            for name, column in results.items():
                limit = self._tolerance * _largest(column)
                if _agree(column.slice(position, 1), alone[name], limit):
                    continue
                again = [(await self._answer(row))[name] for _ in range(_MAX_TRIES)]
                if all(_agree(alone[name], other, limit) for other in again):  # It is not random.
                    raise self._dependence(name, row)

    def _dependence(self, name: str, row: Rows) -> Error:
        advice = "Give --batch-size 1 to call the model on each row alone"
        return invalid(
            f"The output {name!r} for row {row.number + 1} depends on the other rows of its batch, "
            f"and so on --batch-size. {advice}, or choose the other outputs with --select."
        )

    async def explain(self, rows: Rows, failure: Exception) -> Error:
        """Halve a batch on which the model failed, until one row is left."""
        while rows.length > 1:
            half = rows.length // 2
            for part in rows.part(0, half), rows.part(half, rows.length):
                if cause := await self._failure(part.columns):
                    rows, failure = part, cause
                    break
                self._good = part
            else:
                return invalid(
                    f"The model fails on rows {rows.number + 1} to {rows.number + rows.length} of "
                    f"{self._batches.source} together, but on neither half. Give a smaller "
                    f"--batch-size. {_described(failure)}"
                )
        return await self._blame(rows, failure)

    async def _blame(self, row: Rows, failure: Exception) -> Error:
        """Find the columns at fault: the fewest in which a good row's cells would mend this one."""
        suspects, cells = self._batches.fed, row.columns
        if len(suspects) > 1 and (good := await self._good_row(row)):
            for name in [*suspects]:
                others = [x for x in suspects if x != name]
                if not await self._failure(cells | {x: good.column(x) for x in others}):
                    suspects = others
        why = f"the model fails on it. {_described(failure)}"
        return self._batches.source.bad_row(row.number, suspects, why, cells)

    async def _good_row(self, bad: Rows) -> Rows | None:
        if self._good:
            return self._good.part(0)
        after = len(bad.chunk[self._batches.fed[0]]) - bad.start - 1
        for distance in range(1, min(after, _MAX_TRIES) + 1):
            if not await self._failure((row := bad._replace(start=bad.start + distance)).columns):
                return row
        return None

    async def _failure(self, columns: Columns) -> Exception | None:
        try:
            await self._call(columns)
        except _Failed as failed:
            return failed.cause
        return None

    async def _answer(self, row: Rows) -> dict[str, Array]:
        columns = self._function.columns(await self._call(row.columns), self._batches.padded or 1)
        return {name: column.slice(0, 1) for name, column in columns.items()}

    async def _call(self, columns: Columns) -> Any:
        item = self._function.item(self._batches.inputs(columns))
        try:
            return await (self._instance(**item) if type(item) is dict else self._instance(*item))
        except Exception as failure:  # An op of the user's may raise anything.
            raise _Failed(failure) from None


class _Failed(Exception):
    def __init__(self, cause: Exception) -> None:
        self.cause = cause


def _described(failure: Exception) -> str:
    if isinstance(failure, Error):  # A parser's own count of rows would mislead.
        return str(failure).replace(", in row 0.", ".")
    return f"{type(failure).__name__}: {failure}"


def _largest(column: Array) -> float:
    """The greatest finite magnitude among a column's floats."""
    while isinstance(column.type, pa.ListType):
        column = column.flatten()
    if isinstance(column.type, pa.StructType):
        return _largest(column.field("values"))
    if not pa.types.is_floating(column.type):
        return 0
    sizes = np.abs(column.to_numpy())
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _agree(one: Array, other: Array, limit: float) -> bool:
    if one.equals(other):
        return True
    if one.type != other.type:
        return False
    if isinstance(one.type, pa.ListType):
        are_alike = pc.list_value_length(one).equals(pc.list_value_length(other))
        return are_alike and _agree(one.flatten(), other.flatten(), limit)
    if isinstance(one.type, pa.StructType):
        return all(
            _agree(*pair, limit) for pair in zip(one.flatten(), other.flatten(), strict=True)
        )
    return pa.types.is_floating(one.type) and np.allclose(one, other, 0, limit, equal_nan=True)
