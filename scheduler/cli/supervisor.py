"""Do long work in a child process, while the parent shows its progress and ends it on time.

Neither trio nor a thread can stop a kernel, and one that holds the GIL keeps Python's signal
handlers waiting too. The parent has no such trouble. It puts its questions to a thread of the
child, and does without the answers if that thread can't run.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, Protocol

import click

from scheduler.cli.progress import ProgressLine
from scheduler.cli.signals import ENDINGS, die_of, handling_endings

REFRESH_SECONDS = 0.1
SECONDS_FOR_DETAIL = 0.5
SECONDS_FOR_REMAINS = 5
SECONDS_FOR_CLOSING = 10


class TimedOut(click.ClickException):
    exit_code = 124  # As timeout(1)'s.


class Work(Protocol):
    """The child is asked on another thread than the one that works."""

    @property
    def leaves_remains(self) -> bool: ...

    @property
    def starts_processes(self) -> bool: ...

    def detail(self) -> str:
        """In the child: what it is doing or waiting for at this moment, if more is known."""

    def remains(self) -> Any:
        """In the child, when it is about to be ended: what is worth keeping."""

    def close(self) -> None:
        """In the child, after that: give up, and return once the processes have ended."""

    def keep(self, remains: Any) -> None:
        """In the parent, afterwards."""


@contextmanager
def supervised(work: Work, limit: float | None) -> Iterator[Callable[[str], None]]:
    """Give a function with which to announce each stage, such as "loading the model".

    If there is anything to supervise, it is the child that enters the block and goes on after it.
    """
    progress = ProgressLine()
    is_useful = progress.is_wanted or work.starts_processes
    if limit is None and not (is_useful and hasattr(os, "fork")):
        yield lambda stage: None
        return
    to_child, to_parent = Pipe()
    if child := os.fork():
        to_parent.close()
        _Supervisor(child, to_child, work, progress).see_through(limit)
    to_child.close()
    # Ctrl-C reaches both processes, and the parent has questions first.
    usual = signal.signal(signal.SIGINT, lambda *_: None)
    answering = threading.Thread(target=_answer, args=(to_parent, work), daemon=True)
    answering.start()
    try:
        yield lambda stage: to_parent.send(("stage", stage))
    finally:
        to_parent.send(("finished", None))
        answering.join()  # Until the terminal is clear, and the time limit off.
        signal.signal(signal.SIGINT, usual)


def _answer(parent: Connection, work: Work) -> None:
    answers = {"detail": work.detail, "remains": work.remains, "close": work.close}
    try:
        while (question := parent.recv()) != "go on":
            parent.send((question, answers[question]()))
    except (EOFError, OSError):  # The parent was killed.
        os._exit(1)


class _Supervisor:
    def __init__(self, child: int, line: Connection, work: Work, progress: ProgressLine) -> None:
        self._child = child
        self._line = line
        self._work = work
        self._progress = progress
        self._told: dict[str, Any] = {"stage": "starting"}  # The last word on each subject.
        self._asked: set[str] = set()  # And not yet answered.
        self._signals: list[int] = []

    def see_through(self, limit: float | None) -> NoReturn:
        with handling_endings(self._signals.append):
            lateness = self._follow(limit)
            self._progress.clear()
            status = self._stop_child() if lateness or self._signals else self._release_child()
        if "remains" in self._told:
            self._work.keep(self._told["remains"])
        if self._signals or -status in ENDINGS:
            die_of(self._signals[0] if self._signals else -status)
        if lateness:
            raise TimedOut(lateness)
        if status < 0:
            cause = signal.strsignal(-status)
            raise click.ClickException(f"The run was ended by a signal: {cause}.")
        os._exit(status)

    def _follow(self, limit: float | None) -> str | None:
        """Until the block ends or a signal comes. Or until the limit, and then say so."""
        start = time.monotonic()
        while "finished" not in self._told and not self._signals:
            seconds = time.monotonic() - start
            if limit is not None and seconds >= limit:
                self._told.pop("detail", None)
                self._ask("detail", SECONDS_FOR_DETAIL)
                late = f"There was no result within the --timeout of {limit:g} s."
                return f"{late} It was {self._activity()}."
            if self._progress.is_wanted:
                self._progress.show(seconds, self._activity())
                self._ask("detail", 0)
            pause = REFRESH_SECONDS if limit is None else min(REFRESH_SECONDS, limit - seconds)
            self._listen(pause, until=lambda: "finished" in self._told)
        return None

    def _activity(self) -> str:
        activity: str = self._told.get("detail") or self._told["stage"]
        return activity

    def _say(self, word: str) -> None:
        with suppress(OSError):  # Listening will show that it has died.
            self._line.send(word)

    def _ask(self, question: str, patience: float) -> None:
        if question not in self._asked:
            self._asked.add(question)
            self._say(question)
        self._listen(patience, until=lambda: question not in self._asked)

    def _listen(self, seconds: float, *, until: Callable[[], bool]) -> None:
        end = time.monotonic() + seconds
        try:
            while not until() and self._line.poll(max(end - time.monotonic(), 0)):
                subject, word = self._line.recv()
                self._told[subject] = word
                self._asked.discard(subject)
        except (EOFError, OSError):
            self._told["finished"] = None

    def _stop_child(self) -> int:
        if self._work.leaves_remains:
            self._ask("remains", SECONDS_FOR_REMAINS)
        if self._work.starts_processes:
            self._ask("close", SECONDS_FOR_CLOSING)
        os.kill(self._child, signal.SIGKILL)
        return self._reap()

    def _release_child(self) -> int:
        def forward(number: int) -> None:
            self._signals.append(number)
            with suppress(ProcessLookupError):  # It may be writing a file, which it then removes.
                os.kill(self._child, signal.SIGTERM)

        with handling_endings(forward):
            self._say("go on")
            return self._reap()

    def _reap(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])
