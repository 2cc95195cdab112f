"""The ops that match and replace by regular expressions."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice, repeat
from operator import methodcaller
from typing import Any

import numpy as np

from devices.dtypes import BOOL, UINT8
from devices.kernels import Tensor, kernel
from devices.kernels.characters import Characters, run_edges
from devices.kernels.regexes import Search, Spans, compiled, searcher
from devices.kernels.scanning import MIN_SCANNED_BYTES, OTHER, RUN, SINGLE, classes_of, sequence_of
from devices.kernels.texts import check_bytes, listed, strings, text

_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)
_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|.?", re.DOTALL
)


@kernel("StaticRegexFullMatch", shaped_by="")
def static_regex_full_match(input: Tensor[bytes], /, *, pattern: bytes) -> Tensor[np.bool_]:
    matches = map(compiled(pattern).fullmatch, listed(input))
    return np.fromiter(map(bool, matches), BOOL, input.size).reshape(input.shape)


@kernel("RegexFullMatch", shaped_by="")
def regex_full_match(input: Tensor[bytes], pattern: Tensor[bytes], /) -> Tensor[np.bool_]:
    return static_regex_full_match(input, pattern=text(pattern, "pattern"))


@kernel("StaticRegexReplace", shaped_by="")
def static_regex_replace(
    input: Tensor[bytes], /, *, pattern: bytes, rewrite: bytes, replace_global: bool = True
) -> Tensor[bytes]:
    items = listed(input)
    if len(rewrite) > 1:
        check_bytes(len(rewrite) * (sum(map(len, items)) * replace_global + len(items)))
    if replace_global and b"\\" not in rewrite and classes_of(pattern):
        return _replace_classes(items, pattern, rewrite).reshape(input.shape)
    if replace_global and (replaced := _replace_sequences(items, pattern, rewrite)) is not None:
        return replaced.reshape(input.shape)
    return strings(map(_replacer(pattern, rewrite, replace_global), items), input.shape)


@kernel("RegexReplace", shaped_by="")
def regex_replace(
    input: Tensor[bytes],
    pattern: Tensor[bytes],
    rewrite: Tensor[bytes],
    /,
    *,
    replace_global: bool = True,
) -> Tensor[bytes]:
    return static_regex_replace(
        input,
        pattern=text(pattern, "pattern"),
        rewrite=text(rewrite, "rewrite"),
        replace_global=replace_global,
    )


@lru_cache(256)
def _replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    regex = compiled(pattern)
    if any(int(name) > regex.groups for name in _ESCAPE.findall(rewrite) if name.isdigit()):
        return bytes  # RE2 replaces nothing if the rewrite names a group that the pattern lacks.
    parts, is_whole = _template(rewrite)
    if not is_whole and not everywhere:
        return bytes
    return partial(_replace, searcher(pattern), [part for part in parts if part != b""], everywhere)


def _replace_classes(items: list[bytes], pattern: bytes, rewrite: bytes) -> Any:
    if all(map(bytes.isascii, items)):
        return strings(map(_ascii_replacer(pattern, rewrite), items))
    characters, classes = Characters(items), classes_of(pattern)
    if not classes or not characters.is_valid:
        return strings(map(_replacer(pattern, rewrite, True), items))
    kinds = classes[characters.points]
    edges = run_edges(kinds, characters.splits, SINGLE)
    matches = (kinds[edges[:-1]] != OTHER).nonzero()[0]
    if not len(matches):
        return strings(items)
    starts, ends = characters.offsets[edges[matches]], characters.offsets[edges[matches + 1]]
    return characters.replaced(starts, ends, [rewrite] * len(matches))


def _replace_sequences(items: list[bytes], pattern: bytes, rewrite: bytes) -> Any:
    """Find all the matches of a few characters in a row at once. It gives None if it can't."""
    sequence, (parts, is_whole) = sequence_of(pattern), _template(rewrite)
    groups = [(0, len(sequence)), *((n, n + 1) for n, (_, flag) in enumerate(sequence) if flag)]
    is_usable = is_whole and all(isinstance(p, bytes) or p < len(groups) for p in parts)
    if not (sequence and is_usable) or sum(map(len, items)) < MIN_SCANNED_BYTES:
        return None
    if not (characters := Characters(items)).is_valid:
        return None
    firsts = np.arange(len(characters.points) + 1 - len(sequence))
    for step, (classes, _) in enumerate(sequence):
        assert classes
        firsts = firsts[classes[characters.points[firsts + step]] != OTHER]
    limits = characters.splits[characters.splits.searchsorted(firsts, "right")]
    firsts = firsts[firsts + len(sequence) <= limits]
    if not len(firsts):
        return strings(items)
    if np.count_nonzero(np.diff(firsts) < len(sequence)):
        return None  # They overlap, so each depends on the ones before it.
    spans = [[characters.offsets[firsts + edge] for edge in group] for group in groups]
    columns = (repeat(p) if isinstance(p, bytes) else characters.cut(*spans[p]) for p in parts)
    new = islice(map(b"".join, zip(*columns, strict=False)), len(firsts))
    return characters.replaced(spans[0][0], spans[0][1], list(new))


@lru_cache(256)
def _ascii_replacer(pattern: bytes, rewrite: bytes) -> Callable[[bytes], bytes]:
    classes, points = classes_of(pattern), np.arange(128, dtype=UINT8)
    assert classes
    single, run = (points[classes[points] == kind].tobytes() for kind in (SINGLE, RUN))
    if not rewrite or not single + run:
        return methodcaller("translate", None, single + run)
    if len(rewrite) == 1 and not run:
        return methodcaller("translate", bytes.maketrans(single, rewrite * len(single)))
    forms = [
        b"[%b]%b" % (re.escape(some), end) for some, end in ((run, b"+"), (single, b"")) if some
    ]
    return partial(re.compile(b"|".join(forms)).sub, rewrite)


def _template(rewrite: bytes) -> tuple[list[bytes | int], bool]:
    """Literal text and group numbers, as far as the first bad escape; and whether that is all."""
    first, *rest = _ESCAPE.split(rewrite)
    parts = [first]
    for escaped, literal in zip(rest[::2], rest[1::2], strict=True):
        if escaped != b"\\" and not escaped.isdigit():
            return parts, False
        parts += int(escaped) if escaped.isdigit() else escaped, literal
    return parts, True


def _replace(search: Search, parts: list[Any], everywhere: bool, string: bytes) -> bytes:
    pieces, done = [], 0
    for spans in _matches(search, string):
        start, end = spans[0]
        pieces.append(string[done:start])
        for part in parts:
            pieces.append(part if type(part) is bytes else string[spans[part][0] : spans[part][1]])
        done = end
        if not everywhere:
            break
    return b"".join([*pieces, string[done:]]) if pieces else string


def _matches(search: Search, string: bytes) -> Iterator[Spans]:
    """The matches that RE2 replaces, which leave out an empty one right after another."""
    position, last_end, length = 0, None, len(string)
    while (end := (spans := search(string, position, length))[0][1]) >= 0:
        if end != last_end:
            yield spans
            position = last_end = end
        elif position == length:
            return
        else:
            position = next(_CHARACTER.finditer(string, position)).end()
