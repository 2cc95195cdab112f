"""The fast WordPiece tokenizer, whose vocabulary is a trie in a FlatBuffer.

It gives the same pieces as plain WordPiece. Unless its model says otherwise, it first splits text
into words, at white space and around punctuation and Chinese characters.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import BOOL, INT64, STRING, UINT32
from devices.errors import Code, Error
from devices.kernels import Tensor, Trait, kernel
from devices.kernels.characters import Characters, CharacterTable, run_edges
from devices.kernels.operands import check_rank
from devices.kernels.text import library
from devices.kernels.text.memo import Memo
from devices.kernels.text.models import Table, model_reader, trie_entries
from devices.kernels.text.sequences import spelled
from devices.kernels.text.wordpiece import longest_pieces
from devices.kernels.texts import check_bytes, lengths, splits_of, strings

_LETTER, _SPACE, _ALONE = 1, 2, 3
_CHINESE = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)
_NO_NODE = (1 << 32) - 1
_MAX_ID = (1 << 22) - 1
_MAX_SUFFIX_BYTES = 64  # Most pieces get a copy of it.
_RECORD = 3 * INT64.itemsize


class Vocabulary:
    """What splits a word into pieces."""

    def __init__(self, ids: dict[bytes, int], suffix: bytes, unknown_id: int, max_bytes: int):
        self.ids, self.suffix, self.unknown_id, self.max_bytes = ids, suffix, unknown_id, max_bytes
        longest = max(map(len, ids), default=0)
        # For each piece of a word: its id, start and end, as packed int64s.
        self.records = Memo(partial(_records, ids, suffix, unknown_id, longest, max_bytes))


class _Tokenizer(NamedTuple):
    splits_text: bool
    pieces: Any  # By id.
    vocabulary: Vocabulary


@model_reader("fast WordPiece")
def _tokenizer(config: Table) -> _Tokenizer:
    trie, suffix_root = config.vector(0, UINT32), config.number(3, "I")
    suffix, unknown, unknown_id = _suffix(config), config.string(6), config.number(7, "i")
    if not 0 <= unknown_id <= _MAX_ID:
        raise ValueError(f"its unknown token has the id {unknown_id}")
    entries = trie_entries(trie)
    if suffix_root != _NO_NODE:
        entries |= {suffix + key: value for key, value in trie_entries(trie, suffix_root).items()}
    # Some keys only mark a place in the trie. They have the unknown token's id.
    ids = {key: value >> 8 & _MAX_ID for key, value in entries.items()}
    ids = {key: id for key, id in ids.items() if id != unknown_id or key == unknown}
    # This is how the suffix indicator is split when it is a word itself.
    alone = (config.vector(8, UINT32) >> 8 & _MAX_ID).tolist()
    if suffix and len(alone) == 1 and alone != [unknown_id]:
        ids[suffix] = alone[0]
    pieces = np.full(max([unknown_id, *ids.values()]) + 1, unknown, STRING)
    pieces[list(ids.values())] = strings(ids)
    vocabulary = Vocabulary(ids, suffix, unknown_id, config.number(4, "i"))
    return _Tokenizer(config.number(10, "?"), pieces, vocabulary)


def _suffix(config: Table) -> bytes:
    if len(suffix := config.string(5)) > _MAX_SUFFIX_BYTES:
        raise ValueError(f"its suffix indicator has {len(suffix)} bytes")
    return suffix


def _records(
    ids: dict[bytes, int], suffix: bytes, unknown: int, longest: int, max_bytes: int, word: bytes
) -> bytes:
    if len(word) <= max_bytes:
        if word in ids:
            return array("q", (ids[word], 0, len(word))).tobytes()
        records = array("q")
        for piece, start, end in longest_pieces(word, ids, suffix, longest):
            if piece is None:
                break
            records.extend((ids[piece], start, end))
        else:
            return records.tobytes()
    return array("q", (unknown, 0, len(word))).tobytes()


@cache
def _kinds() -> CharacterTable:
    char = library("icu").Char

    def kind_of(point: int) -> int:
        is_symbol = 32 < point < 127 and not chr(point).isalnum()
        if is_symbol or char.ispunct(point) or any(a <= point <= b for a, b in _CHINESE):
            return _ALONE
        return _SPACE if char.isUWhiteSpace(point) else _LETTER

    return CharacterTable(kind_of)


@kernel(
    "FastWordpieceTokenizeWithOffsets",
    Trait.LOOPS_IN_PYTHON,
    outputs="output_subwords output_ids output_row_splits start_values end_values",
)
def fast_wordpiece_tokenize(
    input_values: Tensor[bytes], wp_model: Tensor[np.uint8], /
) -> tuple[Tensor[bytes], Tensor[np.int64], Tensor[np.int64], Tensor[np.int64], Tensor[np.int64]]:
    return tokenize(split_words, input_values, wp_model)


def tokenize(
    split: Callable[[Vocabulary, bytes, Any, Any], Sequence[Any]], texts: Any, model: Any
) -> tuple[Any, Any, Any, Any, Any]:
    check_rank(texts, 1, "input_values")
    tokenizer, items = _tokenizer(model), texts.tolist()
    if not tokenizer.splits_text:
        edges = splits_of(lengths(items))
        check_bytes(int(edges[-1]))
        ids, starts, ends, counts = split(
            tokenizer.vocabulary, b"".join(items), edges[:-1], edges[1:]
        )
        return tokenizer.pieces[ids], ids, splits_of(counts), starts, ends
    characters = Characters(items)
    words = _words(characters)
    ids, starts, ends, counts = split(tokenizer.vocabulary, characters.whole, *words)
    splits, bases = characters.rows(words[0])
    shifts = (words[0] - bases).repeat(counts)
    return tokenizer.pieces[ids], ids, splits_of(counts)[splits], starts + shifts, ends + shifts


def split_words(vocabulary: Vocabulary, whole: bytes, starts: Any, ends: Any) -> Sequence[Any]:
    """Each piece's id, and start and end in its word; and how many each word has."""
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    found = [vocabulary.records[whole[start:end]] for start, end in spans]
    ids, starts, ends = np.frombuffer(b"".join(found), INT64).reshape(-1, 3).T.copy()
    return ids, starts, ends, lengths(found) // _RECORD


def _words(characters: Characters) -> tuple[Any, Any]:
    """Where each word starts and ends."""
    kinds = _kinds()[characters.points]
    edges = run_edges(kinds, characters.splits, _ALONE)
    words = (kinds[edges[:-1]] != _SPACE).nonzero()[0]
    edges = characters.offsets[edges]
    return edges[words], edges[words + 1]


@model_reader("fast WordPiece")
def _spellings(config: Table) -> Any:
    """By id, what each piece adds at the start of a row and after it, if the model says."""
    if not config.number(11, "?"):
        return None
    suffix = _suffix(config)
    pairs = list(zip(config.strings(12), config.vector(13, BOOL).tolist(), strict=True))
    first = [suffix + piece if is_suffix else piece for piece, is_suffix in pairs]
    later = [piece if is_suffix else b" " + piece for piece, is_suffix in pairs]
    return strings(first), strings(later)


@kernel("TFText>FastWordpieceDetokenize", outputs="output_words")
def fast_wordpiece_detokenize(
    input_values: Tensor[np.int32],
    input_row_splits: Tensor[np.int64],
    wp_model: Tensor[np.uint8],
    /,
) -> Tensor[bytes]:
    if (spellings := _spellings(wp_model)) is None:
        raise Error(
            Code.FAILED_PRECONDITION,
            "This WordPiece model has no vocabulary to detokenize with. Build the tokenizer with "
            "support_detokenization=True.",
        )
    return spelled(input_values, input_row_splits, *spellings)
