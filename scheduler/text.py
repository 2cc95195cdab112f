"""Names, sizes and lists as people read them, in messages, reports and pictures."""

from collections.abc import Collection, Sequence
from itertools import islice

_MAX_LISTED = 10


def printable(text: str) -> str:
    """Escape newlines and whatever else a terminal obeys, in text from a model or a file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(names: Collection[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(f"{name!r:.200}" for name in islice(names, _MAX_LISTED))
    more = len(names) - _MAX_LISTED
    return f"{shown} and {more} more" if more > 0 else shown or "none"


def abridged(lines: Sequence[str], most: int) -> list[str]:
    """The first lines, and one that counts any others."""
    more = len(lines) - most
    return [*lines[:most], *([f"and {more:,} more"] if more > 0 else [])]


def amount(size: int) -> str:
    """A number of bytes, such as "1.5 MiB"."""
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
