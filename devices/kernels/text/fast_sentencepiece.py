"""The fast SentencePiece tokenizer, whose model is a FlatBuffer.

It always splits as a unigram model does, and has its own rules for white space. So its pieces and
its map of characters are put back into two models, which SentencePiece's library runs.
"""

import re
import struct
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import FLOAT32, INDICES, INT32, INT64, UINT32, DType
from devices.kernels import Tensor, Trait, kernel
from devices.kernels.operands import scalar
from devices.kernels.text.models import Table, model_reader, trie_entries
from devices.kernels.text.sentencepiece import SentencePiece, model_proto
from devices.kernels.text.sequences import spelled
from devices.kernels.text.unigram import Unigram
from devices.kernels.texts import lengths, listed, runs, splits_of, strings
from devices.kernels.type_attrs import Tsplits, out_type

_SPACES = re.compile(rb"[ \t\r\n][ \t\r\n]+")
_TO_SPACE = bytes.maketrans(b"\t\r\n", b"   ")
_ESCAPED_SPACE = "▁".encode()
_UNKNOWN = "\x01unknown piece\x01"

Untie = Callable[[Unigram, bytes], list[int]]


def untied(unigram: Unigram, string: bytes) -> list[int]:
    return [max(id, 0) for id, _, _ in unigram.split(string)]


class _Encoder(NamedTuple):
    normalizer: Any
    splitter: SentencePiece
    unigram: Unigram
    ids: Any  # For each of the splitter's own, and then for the start and the end of a row.
    prefix: bytes
    squeezes: bool
    escapes: bool

    def normalized(self, items: list[bytes]) -> list[bytes]:
        mapped = self.normalizer.normalize([item and self.prefix + item for item in items])
        return list(map(self._with_spaces_settled, mapped))

    def split(self, items: list[bytes], untie: Untie) -> tuple[Any, Any]:
        """The splitter's ids for normalized strings, and how many each string has."""
        rows = self.splitter.encode(items)
        flat = np.fromiter(chain.from_iterable(rows), INT64)
        for row in (tied := self.unigram.tied(flat, splits_of(lengths(rows)))):
            rows[row] = untie(self.unigram, items[row])
        return np.fromiter(chain.from_iterable(rows), INT64) if tied else flat, lengths(rows)

    def _with_spaces_settled(self, string: bytes) -> bytes:
        if self.squeezes:
            string = string.rstrip(b" \t\r\n")
            if b"  " in string.translate(_TO_SPACE):  # This test is far quicker than the pattern.
                string = _SPACES.sub(b" ", string)
        if self.escapes:
            string = string.translate(_TO_SPACE).replace(b" ", _ESCAPED_SPACE)
        return string


@model_reader("fast SentencePiece")
def _encoder(config: Table) -> _Encoder:
    _check_version(config)
    pieces = trie_entries(config.table(6).vector(0, UINT32))
    numbers = np.array(list(pieces.values()), INT64)
    scores = dict(zip(pieces, config.vector(7, FLOAT32)[numbers].tolist(), strict=True))
    numbered = {piece: (id, scores[piece]) for id, piece in enumerate(scores, 1)}
    trie = config.table(11).vector(0, UINT32).tobytes()
    characters = trie and struct.pack("<I", len(trie)) + trie + config.string(12)
    unknown, start, end = config.number(3, "i", -1), config.number(1, "i"), config.number(2, "i")
    return _Encoder(
        _model({b" ": 0}, characters).processor,
        _model(scores, b""),
        Unigram(numbered, len(scores) + 1, config.number(4, "f"), is_fast=True),
        np.concatenate([[unknown], numbers + config.number(5, "i"), [start, end]]).astype(INT32),
        b" " * config.number(9, "?"),
        config.number(8, "?"),
        config.number(10, "?"),
    )


def _model(scores: dict[bytes, float], characters: bytes) -> SentencePiece:
    """A unigram model that leaves white space alone. Its first piece is the unknown one."""
    model = model_proto()
    model.pieces.add(piece=_UNKNOWN, type="UNKNOWN")
    for piece, score in scores.items():
        model.pieces.add(piece=piece.decode(), score=score)
    rules = model.normalizer_spec
    rules.add_dummy_prefix = rules.remove_extra_whitespaces = rules.escape_whitespaces = False
    rules.precompiled_charsmap = characters
    return SentencePiece(model.SerializeToString())


def _check_version(config: Table) -> None:
    if version := config.number(0, "b"):
        raise ValueError(f"its version is {version}")


@kernel(
    "TFText>FastSentencepieceTokenize",
    Trait.LOOPS_IN_PYTHON,
    outputs="output_values output_splits",
    out_type={INT32},
    Tsplits={INT32},
)
def fast_tokenize(
    sp_model: Tensor[np.uint8],
    input: Tensor[bytes],
    nbest_size: Tensor[np.int32],
    alpha: Tensor[np.float32],
    add_bos: Tensor[np.bool_],
    add_eos: Tensor[np.bool_],
    reverse: Tensor[np.bool_],
    /,
    *,
    out_type: DType = INT32,
    Tsplits: DType = INT32,
) -> tuple[Tensor[out_type], Tensor[Tsplits]]:
    """As in TensorFlow, it never samples."""
    return tokenize(untied, sp_model, input, nbest_size, alpha, add_bos, add_eos, reverse)


def tokenize(untie: Untie, model: Any, texts: Any, *options: Any) -> tuple[Any, Any]:
    flags = zip(options[2:], ("add_bos", "add_eos", "reverse"), strict=True)
    encoder, (has_start, has_end, is_reversed) = _encoder(model), (bool(scalar(*f)) for f in flags)
    pieces, counts = encoder.split(encoder.normalized(listed(texts)), untie)
    splits = splits_of(sizes := counts + has_start + has_end)
    ids = np.full(splits[-1], encoder.ids[-1])
    if has_start:
        ids[splits[:-1]] = encoder.ids[-2]
    ids[runs(splits[:-1] + has_start, counts)] = encoder.ids[pieces]
    if is_reversed:
        ids = ids[(splits[1:] - 1).repeat(sizes) - runs(0, sizes)]
    return ids, splits.astype(INT32)


@model_reader("fast SentencePiece")
def _decoder(config: Table) -> tuple[int, Any, Any]:
    """The first id, and what each piece adds at the start of a row and after it."""
    _check_version(config)
    later = config.strings(2)
    first = [piece.removeprefix(b" ") for piece in later] if config.number(5, "?") else later
    return config.number(1, "i"), strings(first), strings(later)


@kernel("TFText>FastSentencepieceDetokenize", Tsplits=INDICES)
def fast_detokenize(
    sp_model: Tensor[np.uint8], input_values: Tensor[np.int32], input_splits: Tensor[Tsplits], /
) -> Tensor[bytes]:
    offset, first, later = _decoder(sp_model)
    return spelled(input_values - offset, input_splits, first, later)
