"""The fast WordPiece and SentencePiece tokenizers, with native code to find their pieces."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from devices.dtypes import FLOAT32, INT64, UINT8, DType
from devices.kernels.text import fast_sentencepiece, fast_wordpiece
from devices.kernels.text.fast_wordpiece import Vocabulary
from devices.kernels.text.unigram import Unigram
from scheduler.compiler.native.codegen.ir import Local, Value
from scheduler.compiler.native.fast_paths.arrays import Array, Vector
from scheduler.compiler.native.fast_paths.frames import Frame
from scheduler.compiler.native.fast_paths.registry import (
    FAST_PATHS,
    FastPath,
    builtin,
    compile_method,
)
from scheduler.compiler.native.fast_paths.tries import NONE, ROOT, matches, trie_of

_BUDGET = 1 << 20
_BLOCK_WORDS = 4096  # So many are well within that budget.
_UNKNOWN = 0  # SentencePiece's id.

# What native code is given of each model, after the text. It is empty if that code can't serve.
_tables = WeakKeyDictionary[object, Sequence[Any]]()


def _write_wordpiece(
    frame: Frame, text: Array, starts: Array, ends: Array, options: Array, trie: Array
) -> None:
    code, (suffix, unknown_id, max_bytes) = frame.code, (options[n] for n in range(3))
    columns = [frame.scratch(ends[-1] - starts[0]) for _ in range(3)]
    counts, count = frame.output(starts.size, slot=3), Local(frame.word(0))
    with starts.items() as (word, start):
        end, first, place = ends[word], count.value, Local(start)
        with code.while_(lambda: place.value < end):
            root = (end - start > max_bytes).choose(
                NONE, place.value.equals(start).choose(ROOT, suffix)
            )
            id, stop = Local(frame.word(NONE)), Local(end)
            with matches(trie, root, text, place.value, end) as longest:
                id.value, stop.value = longest
            with code.when(id.value < 0):  # The whole word is then unknown.
                id.value, count.value, place.value = unknown_id, first, start
            piece = id.value, place.value - start, stop.value - start
            for column, value in zip(columns, piece, strict=True):
                column[count.value] = value
            count.value += 1
            place.value = stop.value
        counts[word] = count.value - first
    for slot, column in enumerate(columns):
        frame.output(count.value, slot=slot).copy(0, column, 0, count.value)


def _wordpiece_tables(vocabulary: Vocabulary) -> Sequence[Any]:
    if any(k.decode(errors="ignore").encode() != k for k in (vocabulary.suffix, *vocabulary.ids)):
        return ()  # A piece might end within a character, which the walk would not notice.
    trie, suffix = trie_of(vocabulary.ids, vocabulary.suffix)
    return np.array([suffix, vocabulary.unknown_id, vocabulary.max_bytes], INT64), trie


def _write_unigram(frame: Frame, text: Array, scores: Array, trie: Array) -> None:
    """Viterbi's algorithm, with the arithmetic of `Unigram.split` for the fast tokenizer."""
    # For each place in the text: the best split's score up to there, its last piece, and its start.
    best, ids, sources = (frame.scratch(text.size + 1, value) for value in (0, NONE, NONE))

    def offer(id: Value, start: Value, end: Value, score: Value) -> None:
        with frame.code.when((sources[end] < 0) | (score > best.read(end, FLOAT32))):
            best.write(end, FLOAT32, score)
            ids[end], sources[end] = id, start

    place = Local(frame.word(0))
    with frame.code.while_(lambda: place.value < text.size):
        start, so_far = place.value, best.read(place.value, FLOAT32)
        score, is_known = _pass_character(text, place, so_far, scores), Local(start < 0)
        with matches(trie, frame.word(ROOT), text, start, text.size) as (id, end):
            offer(id, start, end, so_far + scores.read(id, FLOAT32))
            is_known.value |= end.equals(place.value)
        with frame.code.when(~is_known.value):
            offer(frame.word(_UNKNOWN), start, place.value, score)
    _trace_back(frame, ids, sources)


def _pass_character(text: Array, place: Local, so_far: Value, scores: Array) -> Value:
    """Move on to the next character, and give the score if this one is unknown."""
    penalty, limit = scores.read(_UNKNOWN, FLOAT32), text.size
    score = Local(so_far + penalty)
    place.value += 1

    def continues() -> Value:
        return (place.value < limit) & (text.read(place.value.at_most(limit - 1), UINT8) < -64)

    with text.frame.code.while_(continues):
        score.value += penalty
        place.value += 1
    return score.value


def _trace_back(frame: Frame, ids: Vector, sources: Vector) -> None:
    """Give the ids, from the last to the first. Unknown pieces that are neighbours count as one."""
    found, count = frame.scratch(ids.size), Local(frame.word(0))
    place, later = Local(ids.size - 1), Local(frame.word(NONE))
    with frame.code.while_(lambda: place.value > 0):
        with frame.code.when((id := ids[place.value]).differs(_UNKNOWN) | id.differs(later.value)):
            found[count.value] = id
            count.value += 1
        place.value, later.value = sources[place.value], id
    frame.output(count.value).copy(0, found, 0, count.value)


def _unigram_tables(unigram: Unigram) -> Sequence[Any]:
    scores = np.full(len(unigram.pieces) + 1, unigram.unknown_score, FLOAT32)
    scores[[id for id, _ in unigram.pieces.values()]] = [s for _, s in unigram.pieces.values()]
    return scores, trie_of({piece: id for piece, (id, _) in unigram.pieces.items()})[0]


def _native(write: Callable[..., None], *dtypes: DType, outputs: int = 1) -> Callable[..., Any]:
    """A function that gives None if it declines, as it does without its tables."""
    method = compile_method("split", write, _BUDGET)
    return builtin(method, lambda *_: None, dtypes, (INT64,) * outputs)


def _tables_of(model: Any, make: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    return _tables[model] if model in _tables else _tables.setdefault(model, make(model))


@cache
def _wordpiece() -> Callable[..., Any]:
    native = _native(_write_wordpiece, UINT8, INT64, INT64, INT64, INT64, outputs=4)

    def split(vocabulary: Vocabulary, whole: bytes, starts: Any, ends: Any) -> Sequence[Any]:
        if len(starts) > _BLOCK_WORDS:
            parts = (np.array_split(a, len(a) // _BLOCK_WORDS + 1) for a in (starts, ends))
            blocks = [split(vocabulary, whole, *part) for part in zip(*parts, strict=True)]
            return [*map(np.concatenate, zip(*blocks, strict=True))]
        tables = _tables_of(vocabulary, _wordpiece_tables)
        pieces = native(np.frombuffer(whole, UINT8), starts, ends, *tables)
        return pieces or fast_wordpiece.split_words(vocabulary, whole, starts, ends)

    return partial(fast_wordpiece.tokenize, split)


@cache
def _sentencepiece() -> Callable[..., Any]:
    native = _native(_write_unigram, UINT8, FLOAT32, INT64)

    def untied(unigram: Unigram, string: bytes) -> list[int]:
        ids = native(np.frombuffer(string, UINT8), *_tables_of(unigram, _unigram_tables))
        return fast_sentencepiece.untied(unigram, string) if ids is None else ids[::-1].tolist()

    return partial(fast_sentencepiece.tokenize, untied)


FAST_PATHS["FastWordpieceTokenizeWithOffsets"] = FastPath(lambda _: _wordpiece(), {})
FAST_PATHS["TFText>FastSentencepieceTokenize"] = FastPath(lambda _: _sentencepiece(), {})
