"""WordPiece: from the start of a word, take again and again the longest piece that is known."""

from array import array
from collections.abc import Container, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from devices.dtypes import INT64
from devices.errors import invalid
from devices.kernels import Tensor, Trait, kernel
from devices.kernels.characters import character_edges
from devices.kernels.table_kinds import FixedTable, LookupTable
from devices.kernels.text.memo import Memo, Split, joined
from devices.kernels.texts import listed, splits_of, strings

_ABSENT = np.array(-1, INT64)  # A key with this value is not in the vocabulary.
_NO_KEYS = strings([])


class _Options(NamedTuple):
    suffix: bytes
    max_bytes: int
    max_characters: int
    unknown: bytes | None  # Without it, what is unknown stands for itself.
    splits_unknown: bool


_memos = WeakKeyDictionary[LookupTable, dict[_Options, Memo[Split]]]()


@kernel(
    "WordpieceTokenizeWithOffsets",
    Trait.READ_ONLY,
    outputs="output_values output_row_lengths start_values limit_values",
    stateful=True,
)
def wordpiece_tokenize(
    input_values: Tensor[bytes],
    vocab_lookup_table: LookupTable,
    /,
    *,
    suffix_indicator: bytes,
    max_bytes_per_word: int,
    max_chars_per_token: int = 0,
    use_unknown_token: bool,
    unknown_token: bytes,
    split_unknown_characters: bool = False,
    output_row_partition_type: Literal["row_lengths", "row_splits"] = "row_lengths",
) -> tuple[Tensor[bytes], Tensor[np.int64], Tensor[np.int64], Tensor[np.int64]]:
    if not isinstance(vocab_lookup_table, LookupTable):
        raise invalid("Input 'vocab_lookup_table' must be the handle of a table.")
    options = _Options(
        suffix_indicator,
        max_bytes_per_word,
        max_chars_per_token,
        unknown_token if use_unknown_token else None,
        split_unknown_characters,
    )
    memo = _memo(vocab_lookup_table.seen(), options)
    pieces, counts, starts, ends = joined(map(memo.__getitem__, listed(input_values)))
    rows = counts if output_row_partition_type == "row_lengths" else splits_of(counts)
    return pieces, rows, starts, ends


def _memo(table: LookupTable, options: _Options) -> Memo[Split]:
    """How the table splits each word. That is kept between calls only if it can't change."""
    table.find(_NO_KEYS, _ABSENT)  # This fails for a table of other dtypes, or an unfilled one.
    if not isinstance(table, FixedTable) or table.pasts:
        return _new_memo(table, options)
    memos = _memos.setdefault(table, {})
    if options not in memos:
        memos[options] = _new_memo(table, options)
    return memos[options]


def _new_memo(table: LookupTable, options: _Options) -> Memo[Split]:
    known: Any = table.entries
    if -1 in known.values():
        known = {key for key, value in known.items() if value != -1}
    return Memo(partial(_split, known, max(map(len, known), default=0), options))


def _split(known: Container[bytes], longest: int, options: _Options, word: bytes) -> Split:
    suffix, max_bytes, max_characters, unknown, splits_unknown = options
    whole = word if unknown is None else unknown
    if len(word) > max_bytes:  # Here TensorFlow gives the token's length for the word's end.
        return (whole,), array("q", (0, len(whole))).tobytes()
    pieces, offsets = [], array("q")
    reach = min(longest, max_characters) if max_characters > 0 else longest
    for piece, start, end in longest_pieces(word, known, suffix, reach):
        if piece is None:
            if not splits_unknown:
                return (whole,), array("q", (0, len(word))).tobytes()
            piece = suffix * (start > 0) + (word[start:end] if unknown is None else unknown)
        pieces.append(piece)
        offsets.extend((start, end))
    return tuple(pieces), offsets.tobytes()


def longest_pieces(
    word: bytes, known: Container[bytes], suffix: bytes, reach: int
) -> Iterator[tuple[bytes | None, int, int]]:
    """Each piece of at most `reach` characters, with its start and end.

    All but the first have `suffix` before them. None stands for a character that starts no piece.
    """
    edges = range(len(word) + 1) if word.isascii() else character_edges(word)
    first, count, prefix = 0, len(edges) - 1, b""
    while first < count:
        start = edges[first]
        for last in range(min(count, first + reach), first, -1):
            if (piece := prefix + word[start : edges[last]]) in known:
                yield piece, start, edges[last]
                break
        else:
            last = first + 1
            yield None, start, edges[last]
        first, prefix = last, suffix
