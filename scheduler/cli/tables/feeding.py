"""Match a table's columns to a function's inputs, and make each input from its columns."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen
from numpy.typing import NDArray

from devices.dtypes import ARRAYS, COMPLEX, INT64, STRING, DType
from devices.errors import Error, invalid
from devices.kernels.texts import splits_of
from devices.shapes import Shape
from scheduler.cli.tables.cells import Cells, by_row, read_cells
from scheduler.cli.tables.examples import examples_of, feature_entries
from scheduler.cli.tables.source import Array, Source, Spelling
from scheduler.formats.examples.declared import Feature
from scheduler.functions.composite_specs import CompositeSpec
from scheduler.functions.composites import Ragged, Sparse
from scheduler.functions.values import Spec
from scheduler.text import listed

Columns = Mapping[str, Array]


class Uneven(Exception):
    """The rows differ in shape, and so make no tensor together."""


@frozen
class TensorFeed:
    """An input that is one column, or several side by side."""

    spec: Spec
    columns: Sequence[str]
    spelling: Spelling

    @property
    def numeric_columns(self) -> Sequence[str]:
        return () if self.spec.dtype == STRING else self.columns

    def make(self, table: Columns) -> Any:
        """The input for these rows, along its first axis."""
        if len(self.columns) == 1:
            return by_row(self._tensor, table[self.columns[0]], self.columns[0])
        convert = partial(_single_values, self.spec.dtype, self.spelling)
        parts = [by_row(convert, table[name], name) for name in self.columns]
        return self.shaped(np.stack([*map(_in_numpy, parts)], axis=1))

    def _tensor(self, column: Array) -> Any:
        shape = self.spec.shape
        is_text = self.spec.dtype == STRING and (shape is None or set(shape[1:]) <= {1})
        read = partial(read_cells, dtype=self.spec.dtype, spelling=self.spelling)
        if isinstance(self.spec, CompositeSpec):
            are_present = _are_present(column, self.spelling)
            cells = read(column.filter(are_present), may_be_lists=not is_text)
            return self._composite(self.spec, cells, _in_numpy(are_present))
        cells = read(column, may_be_lists=not is_text)
        if (sizes := cells.cell_shape) is None:
            if len(column) > 1:
                raise Uneven
            raise ValueError("its lists differ in length")
        return self.shaped(_in_numpy(cells.values).reshape(len(column), *sizes))

    def shaped(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Give rows the declared shape. A flat list fills it, if it has just enough values."""
        if self.spec.shape is None:
            return rows
        wanted, sizes = self.spec.shape[1:], rows.shape[1:]
        if Shape(wanted).admits(sizes):
            return rows
        filled = tuple(1 if size is None else size for size in wanted)
        if len(sizes) <= (None not in wanted) and math.prod(filled) == math.prod(sizes):
            return rows.reshape(len(rows), *filled)
        raise ValueError(f"it has the shape {list(sizes)}, but the model takes {Shape(wanted)}")

    def _composite(
        self, spec: CompositeSpec, cells: Cells, are_present: NDArray[Any]
    ) -> Ragged | Sparse:
        """A single value is a list of one, and a missing value is an empty list."""
        counts = np.zeros(len(are_present), INT64)
        counts[are_present] = cells.lengths[0] if cells.lengths else 1
        lengths, values = [counts, *cells.lengths[1:]], _in_numpy(cells.values)
        if not len(values):  # Then the cells don't show how deeply their lists are nested.
            lengths += [counts[:0]] * (len(spec.shape or ()) - 1 - len(lengths))
        depth = len(spec.parts) - 1 if spec.kind is Ragged else len(lengths)
        if (inner := Cells(values, lengths[depth:]).cell_shape) is None:
            raise ValueError("its innermost lists differ in length")
        nested = [*map(splits_of, lengths[:depth])]
        ragged = Ragged.of_parts([values.reshape(-1, *inner), *nested])
        try:
            if spec.kind is Ragged:
                typed = zip(ragged.parts, spec.parts.values(), strict=False)
                return Ragged.of_parts([part.astype(own.dtype, copy=False) for part, own in typed])
            indices, values, sizes = ragged.to_sparse().parts
            declared = zip(sizes[1:], (spec.shape or [None] * len(sizes))[1:], strict=True)
            return Sparse(indices, values, [sizes[0], *(fixed or n for n, fixed in declared)])
        except (Error, ValueError):
            raise ValueError(f"it is no row of a {spec}") from None


@frozen
class ExampleFeed:
    """An input of serialized Examples, with a feature from each of some columns."""

    spec: Spec
    features: Mapping[Feature, Sequence[str]]
    spelling: Spelling

    @property
    def columns(self) -> Sequence[str]:
        return [name for names in self.features.values() for name in names]

    @property
    def numeric_columns(self) -> Sequence[str]:
        return [name for x, names in self.features.items() if x.dtype != STRING for name in names]

    def make(self, table: Columns) -> NDArray[Any]:
        examples = examples_of(self._entries(table))
        return examples.reshape(-1, *[1] * (len(self.spec.shape or [1]) - 1))

    def _entries(self, table: Columns) -> Iterator[Array]:
        for feature, names in self.features.items():
            if len(names) == 1:
                yield by_row(partial(self._feature, feature), table[names[0]], names[0])
                continue
            rows = TensorFeed(Spec(feature.dtype), names, self.spelling).make(table)
            values = pa.array(rows.ravel(), pa.binary()) if rows.dtype == STRING else rows.ravel()
            yield feature_entries(
                feature.key, feature.dtype, values, np.full(len(rows), len(names))
            )

    def _feature(self, feature: Feature, column: Array) -> Array:
        # A required string that is empty can only be the empty string.
        is_never_missing = feature.is_required and feature.dtype == STRING
        are_present = column.is_valid() if is_never_missing else _are_present(column, self.spelling)
        is_whole = are_present.true_count == len(column)
        if feature.is_required and not is_whole:
            raise ValueError("it has no value, and the model has no default for it")
        given = column if is_whole else column.filter(are_present)
        may_be_lists = feature.dtype != STRING or feature.count != 1
        cells = read_cells(given, feature.dtype, self.spelling, may_be_lists)
        ends = np.arange(len(given) + 1)
        for lengths in cells.lengths:
            ends = splits_of(lengths)[ends]
        counts = np.diff(ends)
        if feature.count is not None and (counts != feature.count).any():
            raise ValueError(f"it has {counts[0]} values, but the model takes {feature.count}")
        entries = feature_entries(feature.key, feature.dtype, cells.values, counts)
        if is_whole:
            return entries
        return pc.replace_with_mask(pa.nulls(len(column), pa.binary()), are_present, entries)


Feed = TensorFeed | ExampleFeed


def _are_present(column: Array, spelling: Spelling) -> Array:
    return pc.not_equal(column, "") if spelling.is_all_text else column.is_valid()


def _single_values(dtype: DType, spelling: Spelling, column: Array) -> Any:
    cells = read_cells(column, dtype, spelling, may_be_lists=False)
    if cells.lengths:
        raise ValueError("it is a list, where one value belongs")
    return cells.values


def _in_numpy(values: Any) -> NDArray[Any]:
    return values if isinstance(values, np.ndarray) else values.to_numpy(zero_copy_only=False)


@frozen
class Wants:
    """What a function takes, and the columns that `--column` names for it."""

    inputs: Mapping[str, Spec]
    optional: Collection[str]
    features: Sequence[Feature]  # Those of the Examples that it parses, if any.
    chosen: Mapping[str, Sequence[str]]

    @property
    def names(self) -> list[str]:
        """The names that a table's header may have."""
        own = [*self.inputs, *(feature.key for feature in self.features)]
        return [*own, *(f"{x}_0" for x in own), *(x for xs in self.chosen.values() for x in xs)]

    def match(self, source: Source) -> tuple[dict[str, Feed], list[str]]:
        """Give the feed of each input, and the inputs and features that are left to defaults."""
        keys = {feature.key for feature in self.features}
        if unknown := self.chosen.keys() - self.inputs.keys() - keys:
            known = listed([*self.inputs, *keys])
            raise invalid(f"--column names {listed(unknown)}, but the model takes {known}.")
        found = {name: self._columns(name, source) for name in self.inputs}
        needed = [name for name in self.inputs if name not in self.optional]
        texts = [name for name in needed if self.inputs[name].dtype == STRING]
        unmatched = [name for name in texts if not found[name] or name in keys - {*self.chosen}]
        takes_examples = unmatched[0] if keys and len(unmatched) == 1 else None
        if source.whole and (takes_examples or (len(needed) == 1 and not found[needed[0]])):
            found[takes_examples or needed[0]], takes_examples = [source.whole], None
        feeds: dict[str, Feed] = {}
        absent: dict[str, bool] = {}  # Each with whether it is required.
        for name, spec in self.inputs.items():
            if name == takes_examples:
                features = {x: self._columns(x.key, source, x.is_required) for x in self.features}
                feeds[name] = ExampleFeed(
                    spec, {k: v for k, v in features.items() if v}, source.spelling
                )
                none = not any(column in source.names for column in feeds[name].columns)
                unseen = (x for x, columns in features.items() if not {*columns} & {*source.names})
                absent |= {x.key: x.is_required or none for x in unseen}
            elif found[name]:
                feeds[name] = _tensor_feed(name, spec, found[name], source)
            else:
                absent[name] = name in needed
        used = {column for feed in feeds.values() for column in feed.columns}
        _refuse_absent(absent, [name for name in source.names if name not in used], source)
        if not feeds:
            raise invalid(f"No column of {source} is an input of the model: {listed(self.inputs)}.")
        return feeds, list(absent)

    def _columns(self, name: str, source: Source, is_required: bool = True) -> Sequence[str]:
        if name in self.chosen:
            require_columns(self.chosen[name], source, "--column")
            return self.chosen[name]
        if name in source.names:
            return [name]
        numbered = [*takewhile({*source.names}.__contains__, (f"{name}_{n}" for n in count()))]
        return numbered or [name] * (source.is_open_ended and not is_required)


def _tensor_feed(name: str, spec: Spec, columns: Sequence[str], source: Source) -> TensorFeed:
    if spec.dtype not in ARRAYS - COMPLEX:
        raise invalid(f"The input {name!r} is {spec}, which no table holds.")
    feed = TensorFeed(spec, columns, source.spelling)
    if len(columns) > 1:
        try:
            feed.shaped(np.empty((0, len(columns))))
            fits = not isinstance(spec, CompositeSpec)
        except ValueError:
            fits = False
        if not fits:
            raise invalid(f"The input {name!r} is {spec}, which {listed(columns)} don't make.")
    return feed


def require_columns(names: Collection[str], source: Source, option: str) -> None:
    if absent := [name for name in names if name not in source.names]:
        raise invalid(
            f"{option} names {listed(absent)}, but the columns of {source} are "
            f"{listed(source.names)}."
        )


def _refuse_absent(absent: Mapping[str, bool], unused: Sequence[str], source: Source) -> None:
    """Refuse to go without what is required, or to use a default beside a misspelt column."""
    by_letters = {_letters(name): name for name in unused}
    for name in absent:
        if similar := by_letters.get(_letters(name)):
            raise invalid(
                f"The model takes {name!r}, but the column of {source} is {similar!r}. Rename it, "
                f"or give --column {f'{name}={similar}'!r}."
            )
    if required := [name for name, is_required in absent.items() if is_required]:
        raise invalid(
            f"The model takes {listed(required)}, but the columns of {source} are "
            f"{listed(source.names)}. Name them in its header, or give --column NAME=COLUMN,..."
        )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()
