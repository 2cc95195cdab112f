"""Regular expressions. RE2 runs them, in time linear in the text whatever the pattern."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

from devices.errors import Error, invalid
from devices.kernels.texts import shown

Spans: TypeAlias = list[tuple[int, int]]  # Of a match and of each group. No match is (-1, -1).
Search: TypeAlias = Callable[[bytes | memoryview, int, int], Spans]  # Within two offsets.


@lru_cache(256)
def compiled(pattern: bytes, *, captures: bool = True) -> Any:
    import re2

    options = re2.Options()
    options.log_errors, options.never_capture = False, not captures
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise invalid(f"The pattern {shown(pattern)} is invalid: {shown(error.args[0])}.") from None


@lru_cache(256)
def searcher(pattern: bytes, *, captures: bool = True) -> Search:
    """RE2's own search. The public one, which wraps it, takes four times as long on a word."""
    import re2

    return partial(compiled(pattern, captures=captures)._regexp.Match, re2._Anchor.UNANCHORED)


@lru_cache(64)
def is_one_group(pattern: bytes) -> bool:
    """Whether its first group is all of it. RE2 is several times as quick if it captures none."""
    if pattern[:1] != b"(" or pattern[1:2] == b"?" or pattern[-1:] != b")":
        return False
    try:
        compiled(pattern[1:-1])  # This fails if the two parentheses are no pair.
    except Error:
        return False
    return True
