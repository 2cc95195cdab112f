"""Regular expressions. RE2 runs them, in time linear in the text whatever the pattern."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from devices.dtypes import BOOL
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.texts import check_bytes, listed, shown, strings, text

_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)
_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|.?", re.DOTALL
)
# One class of characters, or a run of them; and the signs that it may match more than ASCII.
_CLASS = re.compile(rb"(?:\[(?!\^\])(?:\\.|\[:\^?[a-z]++:\]|[^]\\[])++\]|\\[dswDSW])(\+?)")
_BEYOND_ASCII = re.compile(rb"^\[\^|\[:\^|\\[0-9DSWPpx]|[\x80-\xff]")


@lru_cache(256)
def compiled(pattern: bytes) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise invalid(f"The pattern {shown(pattern)} is invalid: {shown(error.args[0])}.") from None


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
    general = partial(_replace, regex, parts, everywhere)
    if not everywhere or b"\\" in rewrite or not (form := _CLASS.fullmatch(pattern)):
        return general
    # Text models mostly strip a class of characters, and a call of RE2 for each match is slow.
    members = bytes(byte for byte in range(128) if regex.fullmatch(bytes([byte])))
    quick: Callable[[bytes], bytes] = methodcaller("translate", None, members)
    if rewrite and members:
        quick = partial(re.compile(b"[%b]%b" % (re.escape(members), form[1])).sub, rewrite)
    if _BEYOND_ASCII.search(pattern):
        return lambda string: quick(string) if string.isascii() else general(string)
    return quick


def _template(rewrite: bytes) -> tuple[list[bytes | int], bool]:
    """Literal text and group numbers, as far as the first bad escape; and whether that is all."""
    first, *rest = _ESCAPE.split(rewrite)
    parts = [first]
    for escaped, literal in zip(rest[::2], rest[1::2], strict=True):
        if escaped != b"\\" and not escaped.isdigit():
            return parts, False
        parts += int(escaped) if escaped.isdigit() else escaped, literal
    return parts, True


def _replace(regex: Any, parts: list[bytes | int], everywhere: bool, string: bytes) -> bytes:
    pieces, done = [], 0
    for match in _matches(regex, string):
        start, end = match.span()
        pieces.append(string[done:start])
        pieces += [part if isinstance(part, bytes) else match[part] or b"" for part in parts]
        done = end
        if not everywhere:
            break
    return b"".join([*pieces, string[done:]])


def _matches(regex: Any, string: bytes) -> Iterator[Any]:
    """The matches that RE2 replaces. Its `finditer` also takes an empty one after another."""
    position, last_end = 0, None
    while match := regex.search(string, position):
        if match.end() != last_end:
            yield match
            position = last_end = match.end()
        elif position == len(string):
            return
        else:
            position = next(_CHARACTER.finditer(string, position)).end()
