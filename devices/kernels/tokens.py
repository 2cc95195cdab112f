"""Splitting strings into tokens, and making n-grams of them."""

from itertools import chain
from typing import Any

import numpy as np

from devices.dtypes import INDICES, INT64, STRING, UINT8
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.operands import check_rank
from devices.kernels.texts import (
    check_bytes,
    checked_splits,
    lengths,
    listed,
    runs,
    sparse_layout,
    splits_of,
    strings,
    text,
)
from devices.kernels.type_attrs import Tsplits
from devices.shapes import checked_shape

_BYTES = strings(bytes([byte]) for byte in range(256))
_FEW_STRINGS = 16


@kernel("StringSplit", outputs="indices values shape")
def string_split(
    input: Tensor[bytes], delimiter: Tensor[bytes], /, *, skip_empty: bool = True
) -> tuple[Tensor[np.int64], Tensor[bytes], Tensor[np.int64]]:
    check_rank(input, 1, "input")
    items, delimiters = input.tolist(), text(delimiter, "delimiter")
    if not delimiters:
        indices, shape = sparse_layout(lengths(items))
        return indices, _BYTES.take(np.frombuffer(b"".join(items), UINT8)), shape
    tokens, splits = _split_at_bytes(items, delimiters)
    # An empty string has no token, not even an empty one.
    kept = (
        tokens.astype(bool) if skip_empty else input.astype(bool).repeat(splits[1:] - splits[:-1])
    )
    return _sparse(tokens[kept], splits_of(kept)[splits])


@kernel("StringSplitV2", outputs="indices values shape")
def string_split_v2(
    input: Tensor[bytes], sep: Tensor[bytes], /, *, maxsplit: int = -1
) -> tuple[Tensor[np.int64], Tensor[bytes], Tensor[np.int64]]:
    check_rank(input, 1, "input")
    separator = text(sep, "sep") or None
    if separator and len(separator) == 1 and maxsplit < 0 and len(input) > _FEW_STRINGS:
        return _sparse(*_split_at_bytes(input.tolist(), separator))
    rows = [item.split(separator, maxsplit) if maxsplit else [item] for item in input.tolist()]
    # On white space, what follows the last allowed split counts even if it is empty.
    if separator is None and maxsplit > 0:
        rows = [[*row, b""] if len(row) == maxsplit else row for row in rows]
    indices, shape = sparse_layout(lengths(rows))
    return indices, strings(chain.from_iterable(rows)), shape


def _split_at_bytes(items: list[bytes], delimiters: bytes) -> tuple[Any, Any]:
    """The tokens and their row splits. The strings are joined, and split as one."""
    first = delimiters[:1]
    whole = first.join([*items, b""])
    if len(delimiters) > 1:
        whole = whole.translate(bytes.maketrans(delimiters, first * len(delimiters)))
    ends = (np.frombuffer(whole, UINT8) == first[0]).nonzero()[0]
    return strings(whole.split(first))[:-1], ends.searchsorted(splits_of(lengths(items) + 1))


def _sparse(tokens: Any, splits: Any) -> tuple[Any, Any, Any]:
    indices, shape = sparse_layout(splits[1:] - splits[:-1])
    return indices, tokens, shape


@kernel("StringNGrams", outputs="ngrams ngrams_splits", Tsplits=INDICES)
def string_ngrams(
    data: Tensor[bytes],
    data_splits: Tensor[Tsplits],
    /,
    *,
    separator: bytes,
    ngram_widths: tuple[int, ...],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Tensor[bytes], Tensor[Tsplits]]:
    if min(ngram_widths, default=1) < 1 or max((pad_width, *ngram_widths)) >= 1 << 31:
        raise invalid(f"The widths of n-grams must be positive int32s, not {list(ngram_widths)}.")
    if not data.size:
        return strings([]), np.zeros_like(data_splits)
    counts = checked_splits(data_splits, data.size, "data_splits")
    tokens = data.ravel()
    pads = [min(pad_width, width - 1) if pad_width >= 0 else width - 1 for width in ngram_widths]
    checked_shape((len(pads), len(counts)), INT64)
    found = [
        np.maximum(counts + (2 * pad - width + 1), 0)
        for width, pad in zip(ngram_widths, pads, strict=True)
    ]
    totals = sum(found, np.zeros_like(counts))
    short = ((totals == 0) & (counts > 0) & preserve_short_sequences).nonzero()[0]
    totals[short] = 1
    ngrams = np.empty(checked_shape((totals.sum(),), STRING), STRING)
    splits = splits_of(totals)
    places = splits[:-1]
    piece = len(separator) + max(len(left_pad), len(right_pad), 1)
    token_bytes = sum(map(len, tokens.tolist()))
    for width, pad, each in zip(ngram_widths, pads, found, strict=True):
        if count := int(each.sum()):
            check_bytes(width * (count * piece + token_bytes))
            padded = _padded(tokens, counts, pad, left_pad, right_pad)
            starts = runs(splits_of(counts + 2 * pad)[:-1], each)
            ngrams[runs(places, each)] = _windows(padded, starts, width, separator)
            places = places + each
    if short.size:
        if pad_width < 0:
            raise invalid("Attr 'pad_width' can't be negative if short sequences are preserved.")
        check_bytes(short.size * 2 * pad_width * piece)
        before, after = (left_pad + separator) * pad_width, (separator + right_pad) * pad_width
        rows = map(slice, listed(data_splits[short]), listed(data_splits[short + 1]))
        whole = [before + separator.join(tokens[row]) + after for row in rows]
        ngrams[splits[short]] = strings(whole)
    return ngrams, splits.astype(data_splits.dtype, copy=False)


def _padded(tokens: Any, counts: Any, pad: int, left: bytes, right: bytes) -> Any:
    """The rows end to end, each between its own padding."""
    if not pad:
        return tokens
    checked_shape((len(tokens) + 2 * pad * len(counts),), STRING)
    sizes = np.full((len(counts), 3), pad)
    sizes[:, 1] = counts
    parts = np.tile(np.arange(3), len(counts)).repeat(sizes.ravel())
    padded = strings([left, b"", right])[parts]
    padded[parts == 1] = tokens
    return padded


def _windows(tokens: Any, starts: Any, width: int, separator: bytes) -> Any:
    """The `width` tokens from each start, joined."""
    if width == 1:
        return tokens[starts]
    checked_shape((width, len(starts)), STRING)
    columns = tokens[np.arange(width)[:, None] + starts].tolist()
    return np.fromiter(map(separator.join, zip(*columns, strict=True)), STRING, len(starts))
