"""Rows of tokens: trimming them to a budget, making n-grams of them, and spelling them out."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from devices.dtypes import ARRAYS, INDICES, INT64, DType
from devices.errors import Code, Error, invalid
from devices.kernels import Many, N, T, Tensor, kernel
from devices.kernels.operands import check_min_rank, check_rank, integer
from devices.kernels.texts import check_bytes, checked_splits, runs, splits_of, strings
from devices.kernels.tokens import string_ngrams
from devices.kernels.type_attrs import RAGGED_RANK, Tsplits


@kernel("TFText>RoundRobinTrim", outputs="values row_splits", T=ARRAYS, Tsplits=INDICES)
def round_robin_trim(
    max_sequence_length: Tensor[np.int32],
    input_values: Many[N, T],
    input_row_splits: Many[N, Tsplits],
    /,
) -> tuple[Many[N, T], Many[N, Tsplits]]:
    _, shares = _shares(max_sequence_length, input_values, input_row_splits)
    segments = zip(input_values, input_row_splits, shares, strict=True)
    return (
        [values[runs(splits[:-1], counts)] for values, splits, counts in segments],
        [splits_of(counts, input_row_splits[0].dtype) for counts in shares],
    )


@kernel("TFText>RoundRobinGenerateMasks", outputs="masks", T=ARRAYS, Tsplits=INDICES)
def round_robin_masks(
    max_sequence_length: Tensor[np.int32],
    input_values: Many[N, T],
    input_row_splits: Many[N, Tsplits],
    /,
) -> Many[N, np.bool_]:
    pairs = zip(*_shares(max_sequence_length, input_values, input_row_splits), strict=True)
    return [runs(0, sizes) < counts.repeat(sizes) for sizes, counts in pairs]


def _shares(limit: Any, segments: Sequence[Any], all_splits: Sequence[Any]) -> tuple[Any, Any]:
    """By segment and row, how many items there are, and how many stay if segments take turns."""
    budget = max(integer(limit, "max_sequence_length"), 0)
    if len({splits.size for splits in all_splits}) != 1:
        raise invalid("There must be some segments, all with the same number of rows.")
    rows = []
    for values, splits in zip(segments, all_splits, strict=True):
        check_rank(values, 1, "input_values")
        rows.append(checked_splits(splits, len(values), "input_row_splits"))
    sizes = np.array(rows)
    # The whole rounds: the shortest few segments run out, and the others share what is left.
    ordered = np.sort(sizes, 0)
    left = budget - (ordered.cumsum(0) - ordered)
    rounds = (left // np.arange(len(sizes), 0, -1)[:, None]).max(0)
    shares, has_more = np.minimum(sizes, rounds), sizes > rounds
    return sizes, shares + (has_more & (has_more.cumsum(0) <= budget - shares.sum(0)))


@kernel("TFText>NgramsStringJoin", outputs="output_values output_row_splits", Tsplits={INT64})
def ngrams_string_join(
    input_values: Tensor[bytes],
    input_row_splits: Many[RAGGED_RANK, Tsplits],
    /,
    *,
    width: int,
    axis: int,
    string_separator: bytes,
    Tsplits: DType = INT64,
) -> tuple[Tensor[bytes], Many[RAGGED_RANK, Tsplits]]:
    if axis != -1:
        raise invalid(f"N-grams are joined along the last axis only, not along {axis}.")
    check_min_rank(input_values, 1, "input_values")
    *outer, length = input_values.shape
    splits: Any = np.arange(0, input_values.size + 1, length or 1)
    ngrams, splits = string_ngrams(
        input_values,
        input_row_splits[-1] if input_row_splits else splits,
        separator=string_separator,
        ngram_widths=(width,),
        left_pad=b"",
        right_pad=b"",
        pad_width=0,
        preserve_short_sequences=False,
    )
    if input_row_splits:
        return ngrams, [*input_row_splits[:-1], splits]
    return ngrams.reshape(*outer, max(length - width + 1, 0)), []


def spelled(ids: Any, splits: Any, first: Any, later: Any) -> Any:
    """The text of each row. The spellings, by id, are for a row's first token and for the rest."""
    check_rank(ids, 1, "input_values")
    starts = splits[:-1][checked_splits(splits, len(ids), "input_splits") > 0]
    check_ids(ids, len(later))
    pieces = later[ids]
    pieces[starts] = first[ids[starts]]
    items = pieces.tolist()
    check_bytes(sum(map(len, items)))
    return strings([b"".join(items[start:end]) for start, end in pairwise(splits.tolist())])


def check_ids(ids: Any, count: int) -> None:
    if (is_outside := (ids < 0) | (ids >= count)).any():
        raise Error(Code.OUT_OF_RANGE, f"The token id {ids[is_outside][0]} is not in [0, {count}).")
