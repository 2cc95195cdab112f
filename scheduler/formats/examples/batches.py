"""Reading features from a batch of Examples.

Protobuf costs a microsecond or two for each feature of each row. So a large batch is scanned with
NumPy, all rows in step. The scan knows only the plain encoding that writers produce, and judges
nothing: whatever else it meets, well-formed or not, it leaves to protobuf.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from devices.dtypes import FLOAT32, INT64, STRING, UINT8, UINT64, DType
from devices.kernels.texts import lengths, runs, splits_of, strings
from devices.shapes import checked_shape
from scheduler.formats import messages
from scheduler.formats.examples.columns import KINDS, Column, by_key, parse, read_column

Wanted: TypeAlias = Sequence[tuple[bytes, DType]]

MIN_SCANNED_ROWS = 32
_BLOCK_ROWS = 2048  # So many rows stay in the cache.
_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12


class _CannotScan(Exception):
    """The bytes are not in the plain encoding, or would be slow to scan."""


def read_columns(examples: list[bytes], wanted: Wanted) -> list[Column]:
    checked_shape((len(wanted), len(examples)), INT64)
    if len(examples) >= MIN_SCANNED_ROWS:
        try:
            return _scan_blocks(examples, wanted)
        except _CannotScan:
            pass
    rows = [by_key(parse(messages.ExampleOutline, row, "Example").features) for row in examples]
    return [read_column(key, [row.get(key) for row in rows], dtype) for key, dtype in wanted]


def _scan_blocks(examples: list[bytes], wanted: Wanted) -> list[Column]:
    if (blocks := round(len(examples) / _BLOCK_ROWS)) <= 1:
        return _Scanner(examples).columns(wanted)
    size = -(-len(examples) // blocks)
    firsts = range(0, len(examples), size)
    scanned = [_Scanner(examples[first : first + size]).columns(wanted) for first in firsts]
    columns = []
    for parts in zip(*scanned, strict=True):
        keys, values, counts, gaps = zip(*parts, strict=True)
        missing = [first + row for first, rows in zip(firsts, gaps, strict=True) for row in rows]
        columns.append(Column(keys[0], np.concatenate(values), np.concatenate(counts), missing))
    return columns


def _require(condition: Any) -> None:
    if np.count_nonzero(condition) < condition.size:
        raise _CannotScan


class _Scanner:
    """Scans a block of Examples, joined end to end. Its methods work on vectors of positions."""

    def __init__(self, examples: list[bytes]) -> None:
        self._data = b"".join([*examples, b"\0\0"])  # The padding keeps the first reads in range.
        self._bytes = np.frombuffer(self._data, UINT8)
        self._bounds = splits_of(lengths(examples))

    def columns(self, wanted: Wanted) -> list[Column]:
        spans = self._features({key for key, _ in wanted})
        columns = {}
        for dtype in {dtype for _, dtype in wanted}:  # All the features of a dtype are read as one.
            keys = [key for key, other in wanted if other == dtype]
            starts, ends = np.concatenate([spans[key] for key in keys], axis=1)
            values, counts = self._lists(starts, ends, dtype)
            counts, absent = counts.reshape(len(keys), -1), (starts == ends).reshape(len(keys), -1)
            parts = pairwise(splits_of(counts.sum(axis=1)).tolist())
            for key, (first, last), sizes, gaps in zip(keys, parts, counts, absent, strict=True):
                missing = gaps.nonzero()[0].tolist()
                columns[key, dtype] = Column(key, values[first:last], sizes, missing)
        return [columns[pair] for pair in wanted]

    def _field(self, starts: Any, tag: int) -> tuple[Any, Any]:
        """Where the contents of these length-delimited fields start and end."""
        _require(self._bytes.take(starts, mode="clip") == tag)
        sizes = self._bytes[1:].take(starts, mode="clip")
        longer = (sizes > 0x7F).nonzero()[0]
        starts, sizes = starts + 2, sizes.astype(INT64)
        for shift in 7, 14, 21:
            if not longer.size:
                break
            digits = self._bytes.take(starts[longer], mode="clip").astype(INT64)
            sizes[longer] += digits - 1 << shift  # The 1 is the flag of the digit before.
            starts[longer] += 1
            longer = longer[digits > 0x7F]
        if longer.size:
            raise _CannotScan
        return starts, starts + sizes

    def _sole_field(self, starts: Any, ends: Any, tag: int) -> Any:
        """Where the contents start, of messages that must consist of one such field."""
        starts, field_ends = self._field(starts, tag)
        _require(field_ends == ends)
        return starts

    def _repeated_field(self, starts: Any, ends: Any) -> tuple[Any, Any, Any]:
        """For each item of each message's first field: which message, its start and its end."""
        owners = (starts < ends).nonzero()[0]
        starts, ends = starts[owners], ends[owners]
        steps = [(owners[:0],) * 3]
        credit = 16 * MIN_SCANNED_ROWS
        while owners.size:
            # A step for only a few messages costs more than protobuf would.
            if (credit := credit + owners.size - MIN_SCANNED_ROWS // 2) < 0:
                raise _CannotScan
            contents, starts = self._field(starts, _FIRST_FIELD)
            steps.append((owners, contents, starts))
            if np.count_nonzero(more := starts < ends) < more.size:
                _require(starts <= ends)
                owners, starts, ends = owners[more], starts[more], ends[more]
        owners, starts, ends = map(np.concatenate, zip(*steps, strict=True))
        return owners, starts, ends

    def _slices(self, starts: Any, size: int) -> Any:
        """So many bytes from each start, as an array of fixed-length strings."""
        return np.ndarray((len(self._data) - size + 1,), f"S{size}", self._data, 0, (1,))[starts]

    def _features(self, keys: set[bytes]) -> dict[bytes, Any]:
        """For each key, the start and end of each row's Feature: 0 and 0 if it has none."""
        starts, ends = self._bounds[:-1].copy(), self._bounds[1:]
        filled = starts < ends
        starts[filled] = self._sole_field(starts[filled], ends[filled], _FIRST_FIELD)
        rows, starts, ends = self._repeated_field(starts, ends)
        key_starts, key_ends = self._field(starts, _FIRST_FIELD)
        starts = self._sole_field(key_ends, ends, _SECOND_FIELD)
        key_sizes = key_ends - key_starts
        spans: dict[bytes, Any] = {}
        for size in set(map(len, keys)):
            alike = sorted(key for key in keys if len(key) == size)
            table = np.zeros((2, len(alike), len(self._bounds) - 1), INT64)
            if (entries := (key_sizes == size).nonzero()[0]).size:
                if not size:
                    raise _CannotScan
                known, names = np.array(alike), self._slices(key_starts[entries], size)
                which = known[:-1].searchsorted(names)
                # Comparing the bytes all at once is far quicker, and mostly enough.
                if (nearest := known.take(which)).tobytes() != names.tobytes():
                    found = nearest == names
                    which, entries = which[found], entries[found]
                places = which * table.shape[2] + rows[entries]
                table[0].ravel()[places], table[1].ravel()[places] = starts[entries], ends[entries]
                # NumPy doesn't promise which of a key's repeats wins.
                if np.count_nonzero(table[1]) < len(entries):
                    raise _CannotScan
            spans.update(zip(alike, table.swapaxes(0, 1), strict=True))
        return spans

    def _lists(self, starts: Any, ends: Any, dtype: DType) -> tuple[Any, Any]:
        """The values of these Features, and how many each has."""
        counts = np.zeros(len(starts), INT64)
        rows = (starts < ends).nonzero()[0]
        ends = ends[rows]
        starts = self._sole_field(starts[rows], ends, KINDS[dtype][0])
        if dtype == STRING:
            values, counts[rows] = self._strings(starts, ends)
        else:
            filled = (starts < ends).nonzero()[0]
            ends = ends[filled]
            starts = self._sole_field(starts[filled], ends, _FIRST_FIELD)
            unpack = self._floats if dtype == FLOAT32 else self._integers
            values, counts[rows[filled]] = unpack(starts, ends - starts)
        return values, counts

    def _strings(self, starts: Any, ends: Any) -> tuple[Any, Any]:
        owners, firsts, lasts = self._repeated_field(starts, ends)
        if len(owners) > np.count_nonzero(starts < ends):
            order = owners.argsort(kind="stable")
            firsts, lasts = firsts[order], lasts[order]
        data, spans = self._data, zip(firsts.tolist(), lasts.tolist(), strict=True)
        values = strings([data[first:last] for first, last in spans])
        return values, np.bincount(owners, minlength=len(starts))

    def _gather(self, starts: Any, sizes: Any) -> Any:
        if sizes.size and sizes[0] and not np.count_nonzero(sizes != sizes[0]):
            return self._slices(starts, sizes[0]).view(UINT8)
        return self._bytes.take(runs(starts, sizes))

    def _floats(self, starts: Any, sizes: Any) -> tuple[Any, Any]:
        _require(sizes & 3 == 0)
        return self._gather(starts, sizes).view(FLOAT32), sizes >> 2

    def _integers(self, starts: Any, sizes: Any) -> tuple[Any, Any]:
        digits = self._gather(starts, sizes)
        lasts = (digits < 0x80).nonzero()[0]
        if len(lasts) == len(digits):
            return digits.astype(INT64), sizes
        _require(self._bytes.take(starts + sizes - 1) < 0x80)
        widths = lasts + 1
        widths[1:] -= lasts[:-1] + 1
        _require(widths <= 10)
        values = digits[lasts].astype(UINT64)
        longer = np.arange(len(lasts))
        for place in range(1, widths.max()):
            longer = longer[widths[longer] > place]
            values[longer] = values[longer] << 7 | digits[lasts[longer] - place] & 0x7F
        before = lasts.searchsorted(splits_of(sizes))
        return values.view(INT64), before[1:] - before[:-1]
