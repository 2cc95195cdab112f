"""Splitting strings at white space, at the matches of a pattern, and where the script changes."""

from array import array
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from devices.dtypes import BOOL, INDICES, INT16, INT32
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.characters import MAX_POINT, Characters, CharacterTable, run_edges
from devices.kernels.operands import check_rank
from devices.kernels.regexes import compiled, is_one_group, searcher
from devices.kernels.scanning import MIN_SCANNED_BYTES, OTHER, SINGLE, classes_of, scanner_of
from devices.kernels.text import library
from devices.kernels.text.memo import Memo, Split, joined
from devices.kernels.texts import checked_splits, listed, shown, splits_of, strings, text
from devices.kernels.type_attrs import Tsplits

LETTER, SPACE = 1, 2
_SAMPLE_BYTES, _BYTES_PER_MATCH = 128, 16

_OF_POINTS = (
    "output_values output_values_inner_splits output_offset_starts output_offset_limits "
    "output_outer_splits"
)


@kernel("RegexSplitWithOffsets", outputs="tokens begin_offsets end_offsets row_splits")
def regex_split(
    input: Tensor[bytes],
    delim_regex_pattern: Tensor[bytes],
    keep_delim_regex_pattern: Tensor[bytes],
    /,
) -> tuple[Tensor[bytes], Tensor[np.int64], Tensor[np.int64], Tensor[np.int64]]:
    """The delimiter is what the pattern's first group matches."""
    pattern = text(delim_regex_pattern, "delim_regex_pattern")
    is_kept = _keeper(keep_pattern := text(keep_delim_regex_pattern, "keep_delim_regex_pattern"))
    # TensorFlow hands each string to RE2 as a C string, which ends at a NUL.
    items = [item.partition(b"\0")[0] if 0 in item else item for item in listed(input)]
    if compiled(pattern).groups and (scanned := _scanned(items, pattern)):
        characters, edges, is_token = scanned
        starts, ends = edges[:-1], edges[1:]
        matches = (~is_token).nonzero()[0]
        delimiters = characters.cut(starts[matches], ends[matches])
        is_token[matches] = np.fromiter(map(is_kept, delimiters), BOOL, len(matches))
        starts, ends = starts[is_token], ends[is_token]
        splits, bases = characters.rows(starts)
        return strings(characters.cut(starts, ends)), starts - bases, ends - bases, splits
    tokens, counts, starts, ends = joined(map(_splitter(pattern, keep_pattern), items))
    return tokens, starts, ends, splits_of(counts)


@lru_cache(64)
def _keeper(pattern: bytes) -> Callable[[bytes], bool]:
    regex = compiled(pattern)
    return Memo(lambda delimiter: bool(pattern and regex.fullmatch(delimiter))).__getitem__


def _scanned(items: list[bytes], pattern: bytes) -> tuple[Characters, Any, Any] | None:
    """The strings, the offsets of their pieces' edges, and which pieces lie between matches."""
    if classes := classes_of(pattern):
        if not (characters := Characters(items)).is_valid:
            return None
        kinds = classes[characters.points]
        edges = run_edges(kinds, characters.splits, SINGLE)
        return characters, characters.offsets[edges], kinds[edges[:-1]] == OTHER
    if not _has_many_matches(items, pattern) or not (scanner := scanner_of(pattern[1:-1])):
        return None
    characters = Characters(items)
    if not characters.is_valid or not (matches := scanner.matches(characters)):
        return None
    starts, ends = matches
    is_edge, is_match = np.zeros((2, len(characters.whole) + 1), BOOL)
    is_edge[characters.byte_splits] = is_edge[starts] = is_edge[ends] = is_match[starts] = True
    edges = is_edge.nonzero()[0]
    return characters, edges, ~is_match[edges[:-1]]


def _has_many_matches(items: list[bytes], pattern: bytes) -> bool:
    """Whether the pattern is all delimiter, and a sample has one every few words.

    RE2 costs more than a scanner for each match, but far less for each byte between matches.
    """
    if not is_one_group(pattern) or sum(map(len, items)) < MIN_SCANNED_BYTES:
        return False
    sample = b" ".join(item[:_SAMPLE_BYTES] for item in items[:_SAMPLE_BYTES])[:_SAMPLE_BYTES]
    return len(compiled(pattern).findall(sample)) >= _SAMPLE_BYTES // _BYTES_PER_MATCH


@lru_cache(8)
def _splitter(pattern: bytes, keep_pattern: bytes) -> Callable[[bytes], Split]:
    """Tokenizers often split the words that an earlier pattern gave, and those recur."""
    return Memo(partial(_between_matches, pattern, _keeper(keep_pattern))).__getitem__


def _between_matches(pattern: bytes, is_kept: Callable[[bytes], bool], string: bytes) -> Split:
    group = 0 if is_one_group(pattern) else 1
    search, view = searcher(pattern, captures=bool(group)), memoryview(string)
    tokens: list[bytes] = []
    edges: list[int] = []
    position, stop, has_group = 0, len(string), compiled(pattern).groups > 0
    # The rest is searched as a string of its own, so `^` matches after each delimiter.
    while has_group and position < stop:
        spans = search(view[position:], 0, stop - position)
        (start, end), consumed = spans[group], spans[0][1]
        if consumed < 0:
            break
        if start < 0 or not consumed:
            raise invalid(
                f"The pattern {shown(pattern)} matches without a delimiter, so the string "
                f"can't be split at {shown(string[position:])}."
            )
        start, end = position + start, position + end
        if start > position:
            tokens.append(string[position:start])
            edges += position, start
        if is_kept(delimiter := string[start:end]):
            tokens.append(delimiter)
            edges += start, end
        position += consumed
    if position < stop:
        tokens.append(string[position:])
        edges += position, stop
    return tokens, array("q", edges).tobytes()


@kernel(
    "TFText>WhitespaceTokenizeWithOffsetsV2",
    outputs="output_tokens output_row_splits output_start_offsets output_end_offsets",
)
def whitespace_tokenize_v2(
    input_values: Tensor[bytes], input_config: Tensor[bytes], /
) -> tuple[Tensor[bytes], Tensor[np.int64], Tensor[np.int32], Tensor[np.int32]]:
    """The configuration has a bit for each code point, which is set for white space."""
    check_rank(input_values, 1, "input_values")
    characters = Characters(input_values.tolist())
    kinds = _configured_spaces(text(input_config, "input_config"))[characters.points]
    edges = run_edges(kinds, characters.splits)
    words = (kinds[edges[:-1]] == LETTER).nonzero()[0]
    starts, after = characters.offsets[edges[words]], edges[words + 1]
    splits, bases = characters.rows(starts)
    # As in TensorFlow, a token takes all but the last byte of the space that follows it.
    limits = characters.byte_splits[1:].repeat(splits[1:] - splits[:-1])
    ends = np.minimum(characters.offsets.take(after + 1, mode="clip") - 1, limits)
    ends = np.maximum(ends, characters.offsets[after])
    tokens = strings(characters.cut(starts, ends))
    return tokens, splits, (starts - bases).astype(INT32), (ends - bases).astype(INT32)


@lru_cache(8)
def _configured_spaces(bits: bytes) -> CharacterTable:
    number = int.from_bytes(bits[: MAX_POINT // 8], "little")
    return CharacterTable(lambda point: SPACE if number >> point & 1 else LETTER)


@kernel("WhitespaceTokenizeWithOffsets", outputs=_OF_POINTS, Tsplits=INDICES)
def whitespace_tokenize(
    input_values: Tensor[np.int32], input_splits: Tensor[Tsplits], /
) -> tuple[Tensor[np.int32], Tensor[Tsplits], Tensor[np.int64], Tensor[np.int64], Tensor[Tsplits]]:
    kinds = _spaces()[input_values.ravel()]
    return _runs_of_points(input_values.ravel(), input_splits, kinds, kinds == LETTER)


@kernel("UnicodeScriptTokenizeWithOffsets", outputs=_OF_POINTS, Tsplits=INDICES)
def script_tokenize(
    input_values: Tensor[np.int32],
    input_splits: Tensor[Tsplits],
    /,
    *,
    keep_whitespace: bool = False,
) -> tuple[Tensor[np.int32], Tensor[Tsplits], Tensor[np.int64], Tensor[np.int64], Tensor[Tsplits]]:
    points = input_values.ravel()
    scripts, is_letter = _scripts()[points], _spaces()[points] == LETTER
    if keep_whitespace:
        return _runs_of_points(points, input_splits, 2 * scripts + is_letter, scripts > 0)
    return _runs_of_points(points, input_splits, scripts, is_letter)


def _runs_of_points(
    points: Any, splits: Any, kinds: Any, is_kept: Any
) -> tuple[Any, Any, Any, Any, Any]:
    """A token is what is kept of a run of one kind, if anything is."""
    checked_splits(splits, len(points), "input_splits")
    kept = is_kept.nonzero()[0]
    edges = kept.searchsorted(run_edges(kinds, splits))
    inner = np.append(edges[:-1][edges[1:] > edges[:-1]], len(kept))
    starts, limits = kept[inner[:-1]], kept[inner[1:] - 1] + 1
    outer = starts.searchsorted(splits)
    bases = splits[:-1].repeat(outer[1:] - outer[:-1])
    dtype = splits.dtype
    return points[kept], inner.astype(dtype), starts - bases, limits - bases, outer.astype(dtype)


@cache
def _spaces() -> CharacterTable:
    is_space = library("icu").Char.isUWhiteSpace
    return CharacterTable(lambda point: SPACE if is_space(point) else LETTER)


@cache
def _scripts() -> CharacterTable:
    """A number for each script, and 1 for what is no code point."""
    script_of = library("icu").Script.getScript
    return CharacterTable(
        lambda point: 1 if point > MAX_POINT else 2 + script_of(point).getScriptCode(), INT16
    )
