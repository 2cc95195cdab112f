"""Cleaning up, though the command leaves Ctrl-C and SIGTERM to end it at once."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ENDINGS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def cleaning_up(clean_up: Callable[[], None]) -> Iterator[None]:
    """Call `clean_up` after the block, even if Ctrl-C or SIGTERM ends the process within it."""

    def end(number: int) -> None:
        clean_up()
        die_of(number)

    with handling_endings(end):
        try:
            yield
        finally:
            clean_up()


@contextmanager
def handling_endings(handle: Callable[[int], None]) -> Iterator[None]:
    previous = [signal.signal(number, lambda number, _: handle(number)) for number in ENDINGS]
    try:
        yield
    finally:
        for number, handler in zip(ENDINGS, previous, strict=True):
            signal.signal(number, handler)


def die_of(number: int) -> None:
    """A shell stops its script only for a command that the signal itself has ended."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
