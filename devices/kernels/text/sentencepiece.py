"""SentencePiece, by its makers' library."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from devices.cores import usable_cores
from devices.dtypes import INDICES, INT32, INT64, STRING, DType, Resource
from devices.errors import Code, Error, invalid
from devices.kernels import Context, T, Tensor, Trait, kernel
from devices.kernels.characters import character_edges
from devices.kernels.operands import integer, scalar
from devices.kernels.text import library
from devices.kernels.text.sequences import check_ids
from devices.kernels.text.unigram import UNKNOWN, Unigram
from devices.kernels.texts import checked_splits, lengths, listed, splits_of, strings
from devices.kernels.type_attrs import Tsplits, out_type

_TOKENS = INT32, STRING
_MIN_SHARED_STRINGS = 64  # Fewer would not repay the threads that the library starts for a batch.
_UNKNOWN_PENALTY, _USER_DEFINED_PENALTY = 10, 0.1


class _Token(NamedTuple):
    """What we read of the library's own message for a token."""

    id: int
    piece: bytes
    begin: int
    end: int


def model_proto(serialized: bytes = b"") -> Any:
    return library("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(serialized)


class SentencePiece(Resource):
    """A model, which never changes."""

    def __init__(self, model: bytes) -> None:
        self._model, self._cores = model, usable_cores()
        self.processor = library("sentencepiece").SentencePieceProcessor(num_threads=1)
        try:
            self.processor.load_from_serialized_proto(model)
        except (RuntimeError, ValueError) as error:
            raise invalid(
                f"The SentencePiece model is damaged: {str(error).strip():.200}"
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePiece, (self._model,)

    def encode(self, items: list[bytes]) -> list[list[int]]:
        """The ids of each string's best split, by the library's own arithmetic."""
        if len(items) < _MIN_SHARED_STRINGS:
            return list(map(self.processor.encode, items))
        rows: list[list[int]] = self.processor.encode(items, num_threads=self._cores)
        return rows

    @cached_property
    def pieces(self) -> Any:
        """By id."""
        ids = range(self.processor.vocab_size())
        try:
            return strings(self.processor.id_to_piece(id).encode() for id in ids)
        except UnicodeDecodeError:
            raise invalid("The SentencePiece model is damaged: a piece is not UTF-8.") from None

    @cached_property
    def unigram(self) -> Unigram | None:
        model = model_proto(self._model)
        if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
            return None
        scores = [each.score for each in model.pieces if each.type == each.NORMAL]
        least, most, pieces = min(scores, default=0), max([0, *scores]), {}
        for id, each in enumerate(model.pieces):
            piece = _bytes(each.piece)
            if each.type == each.NORMAL:
                pieces[piece] = id, each.score
            elif each.type == each.USER_DEFINED:
                pieces[piece] = id, len(piece) * most - _USER_DEFINED_PENALTY
        return Unigram(pieces, len(model.pieces), least - _UNKNOWN_PENALTY, is_fast=False)

    def untied(self, string: bytes) -> Iterator[_Token]:
        """The tokens of a string that may have a tie."""
        assert self.unigram
        normalized, sources = self.processor.normalize(string, with_offsets=True)
        has_bytes = self.processor.is_byte(self.processor.piece_to_id("<0x00>"))
        for id, start, end in self.unigram.split(normalized):
            piece = normalized[start:end]
            if id != UNKNOWN or not has_bytes:
                id = self.processor.unk_id() if id == UNKNOWN else id
                yield _Token(id, piece, sources[start], sources[end])
                continue
            for first, last in pairwise(start + edge for edge in character_edges(piece)):
                for place in range(first, last):  # A character's last byte has all its source.
                    name = b"<0x%02X>" % normalized[place]
                    limit = sources[last if place == last - 1 else first]
                    yield _Token(self.processor.piece_to_id(name), name, sources[first], limit)

    @cached_property
    def decoder(self) -> Any:
        """TensorFlow Text drops all leading spaces if the model adds one, and no trailing one."""
        model = model_proto(self._model)
        rules, training = model.normalizer_spec, model.trainer_spec
        keeps_leading = rules.add_dummy_prefix and not rules.remove_extra_whitespaces
        if not keeps_leading and not training.treat_whitespace_as_suffix:
            return self.processor
        rules.remove_extra_whitespaces |= keeps_leading
        training.treat_whitespace_as_suffix = False
        return SentencePiece(model.SerializeToString()).processor

    def marks(self, add_bos: Any, add_eos: Any) -> tuple[list[int], list[int]]:
        """The ids that go before each row, and those that go after it."""
        marks = []
        for name, is_wanted in ("bos", add_bos), ("eos", add_eos):
            marks.append([getattr(self.processor, f"{name}_id")()] * bool(scalar(is_wanted, name)))
            if -1 in marks[-1]:
                raise Error(Code.INTERNAL, f"The SentencePiece model has no {name} token to add.")
        return marks[0], marks[1]


def _model(handle: object) -> SentencePiece:
    if not isinstance(handle, SentencePiece):
        raise invalid(f"Expected a SentencePiece model, not a {type(handle).__name__}.")
    return handle


@kernel("SentencepieceOp", Trait.NO_EFFECT, outputs="handle", stateful=True)
def sentencepiece(
    *,
    model: bytes = b"",
    container: str = "",
    shared_name: str = "",
    use_node_name_sharing: bool = False,
    context: Context,
) -> SentencePiece:
    return _model(context.state(lambda: SentencePiece(model)))


def _encoded(
    handle: SentencePiece, input: Any, nbest_size: Any, alpha: Any, is_nbest: bool, form: Any
) -> list[Any]:
    """A row for each string, or for each of its best splits: of ids, of pieces or of tokens."""
    processor, items = _model(handle).processor, listed(input)
    try:
        if is_nbest:
            if (count := integer(nbest_size, "nbest_size")) < 1:
                raise invalid(f"Input 'nbest_size' must be at least 1, not {count}.")
            best = processor.nbest_encode(items, nbest_size=count, return_type=form)
            if form == "proto":
                return [row.pieces for rows in best for row in rows.nbests]
            return [row for rows in best for row in rows]
        if not nbest_size.ndim and int(nbest_size) in (0, 1):
            return _best(handle, items, form)
        counts, alphas = (
            np.broadcast_to(each, len(items)).tolist() for each in (nbest_size, alpha)
        )
        return [
            _best(handle, [item], form)[0]
            if count in (0, 1)
            else _row(processor, item, form, enable_sampling=True, nbest_size=count, alpha=power)
            for item, count, power in zip(items, counts, alphas, strict=True)
        ]
    except (RuntimeError, ValueError) as error:
        raise invalid(f"SentencePiece can't tokenize so: {str(error).strip():.200}") from None


def _row(processor: Any, item: bytes, form: Any, **sampling: Any) -> Any:
    row = processor.encode(item, return_type=form, **sampling)
    return row.pieces if form == "proto" else row


def _best(handle: SentencePiece, items: list[bytes], form: Any) -> list[Any]:
    ids = handle.encode(items)
    rows: list[Any] = ids if form is int else [_row(handle.processor, x, form) for x in items]
    if unigram := handle.unigram:
        flat = np.fromiter(chain.from_iterable(ids), INT64)
        for row in unigram.tied(flat, splits_of(lengths(ids))):
            tokens = list(handle.untied(items[row]))
            if form == "proto":
                rows[row] = tokens
            else:
                rows[row] = [token.id if form is int else token.piece for token in tokens]
    return rows


def _flattened(
    rows: Sequence[Sequence[Any]], before: list[Any], after: list[Any], reverse: Any, dtype: DType
) -> Any:
    """The rows end to end, each between its marks."""
    if before or after:
        rows = [[*before, *row, *after] for row in rows]
    if scalar(reverse, "reverse"):
        rows = [row[::-1] for row in rows]
    return np.fromiter(chain.from_iterable(rows), dtype)


@kernel(
    "SentencepieceTokenizeOp",
    Trait.READ_ONLY,
    outputs="output_values output_splits",
    stateful=True,
    out_type=_TOKENS,
    Tsplits=INDICES,
)
def tokenize(
    sp_handle: SentencePiece,
    input: Tensor[bytes],
    nbest_size: Tensor[np.int32],
    alpha: Tensor[np.float32],
    add_bos: Tensor[np.bool_],
    add_eos: Tensor[np.bool_],
    reverse: Tensor[np.bool_],
    /,
    *,
    out_type: DType = INT32,
    Tsplits: DType = INT64,
    return_nbest: bool = False,
) -> tuple[Tensor[out_type], Tensor[Tsplits]]:
    before, after = _model(sp_handle).marks(add_bos, add_eos)
    form = bytes if out_type == STRING else int
    rows = _encoded(sp_handle, input, nbest_size, alpha, return_nbest, form)
    if form is bytes:
        before, after = sp_handle.pieces[before].tolist(), sp_handle.pieces[after].tolist()
    splits = splits_of(lengths(rows) + len(before + after), Tsplits)
    return _flattened(rows, before, after, reverse, out_type), splits


@kernel(
    "SentencepieceTokenizeWithOffsetsOp",
    Trait.READ_ONLY,
    outputs="output_values output_splits output_offset_starts output_offset_limits",
    stateful=True,
    out_type=_TOKENS,
    Tsplits=INDICES,
)
def tokenize_with_offsets(
    sp_handle: SentencePiece,
    input: Tensor[bytes],
    nbest_size: Tensor[np.int32],
    alpha: Tensor[np.float32],
    add_bos: Tensor[np.bool_],
    add_eos: Tensor[np.bool_],
    reverse: Tensor[np.bool_],
    /,
    *,
    out_type: DType = INT32,
    Tsplits: DType = INT64,
    return_nbest: bool = False,
) -> tuple[Tensor[out_type], Tensor[Tsplits], Tensor[np.int64], Tensor[np.int64]]:
    before, after = _model(sp_handle).marks(add_bos, add_eos)
    rows = _encoded(sp_handle, input, nbest_size, alpha, return_nbest, "proto")
    if out_type == STRING:
        before, after = sp_handle.pieces[before].tolist(), sp_handle.pieces[after].tolist()
        tokens = [[_bytes(piece.piece) for piece in row] for row in rows]
    else:
        tokens = [[piece.id for piece in row] for row in rows]
    starts = [[piece.begin for piece in row] for row in rows]
    limits = [[piece.end for piece in row] for row in rows]
    zeros = [0] * len(before), [0] * len(after)
    return (
        _flattened(tokens, before, after, reverse, out_type),
        splits_of(lengths(rows) + len(before + after), Tsplits),
        _flattened(starts, *zeros, reverse, INT64),
        _flattened(limits, *zeros, reverse, INT64),
    )


def _bytes(string: str | bytes) -> bytes:
    """Protobuf gives bytes only for a string that is not UTF-8."""
    return string.encode() if isinstance(string, str) else string


@kernel("SentencepieceDetokenizeOp", Trait.READ_ONLY, stateful=True, T=_TOKENS, Tsplits=INDICES)
def detokenize(
    sp_handle: SentencePiece,
    input_values: Tensor[T],
    input_splits: Tensor[Tsplits],
    add_bos: Tensor[np.bool_],
    add_eos: Tensor[np.bool_],
    reverse: Tensor[np.bool_],
    /,
) -> Tensor[bytes]:
    _model(sp_handle).marks(add_bos, add_eos)  # They spell nothing, but must exist.
    checked_splits(input_splits, input_values.size, "input_splits")
    if input_values.dtype != STRING:
        check_ids(input_values, sp_handle.processor.vocab_size())
    tokens, step = listed(input_values), -1 if scalar(reverse, "reverse") else 1
    rows = (tokens[start:end][::step] for start, end in pairwise(input_splits.tolist()))
    return strings([sp_handle.decoder.decode(row, return_type=bytes) for row in rows])


@kernel("SentencepieceVocabSizeOp", Trait.READ_ONLY, outputs="vocab_size", stateful=True)
def vocab_size(sp_handle: SentencePiece, /) -> Tensor[np.int32]:
    return np.int32(_model(sp_handle).processor.vocab_size())


@kernel("SentencepieceIdToStringOp", Trait.READ_ONLY, outputs="values", stateful=True)
def id_to_string(sp_handle: SentencePiece, input: Tensor[np.int32], /) -> Tensor[bytes]:
    check_ids(ids := input.ravel(), len(_model(sp_handle).pieces))
    return sp_handle.pieces[ids].reshape(input.shape)


@kernel("SentencepieceStringToIdOp", Trait.READ_ONLY, outputs="values", stateful=True)
def string_to_id(sp_handle: SentencePiece, input: Tensor[bytes], /) -> Tensor[np.int32]:
    ids = map(_model(sp_handle).processor.piece_to_id, listed(input))
    return np.fromiter(ids, INT32, input.size).reshape(input.shape)
