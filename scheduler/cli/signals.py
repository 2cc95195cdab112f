"""Handling Ctrl-C and SIGTERM, which otherwise end the command at once."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def cleaning_up(clean_up: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `clean_up` first if Ctrl-C or SIGTERM ends the process within the block."""

    def end(number: int) -> None:
        clean_up()
        die_of(number)

    return handling_termination(end)


@contextmanager
def handling_termination(handle: Callable[[int], None]) -> Iterator[None]:
    previous = {n: signal.signal(n, lambda number, _: handle(number)) for n in TERMINATION_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def die_of(number: int) -> None:
    """End the process by a signal. A shell would go on with its script after a plain exit."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
