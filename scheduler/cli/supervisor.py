"""Make a call in a child process, while the parent shows its progress and ends it on time.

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
from typing import Any, NoReturn

import click

from scheduler.cli.calling import ModelCall
from scheduler.cli.progress import ProgressLine
from scheduler.cli.signals import TERMINATION_SIGNALS, die_of, handling_termination

REFRESH_SECONDS = 0.1
SECONDS_FOR_DETAIL = 0.5
SECONDS_FOR_TIMELINE = 5
SECONDS_FOR_CLOSING = 10


class TimedOut(click.ClickException):
    exit_code = 124  # This is the status that timeout(1) gives.


@contextmanager
def supervised(call: ModelCall, limit: float | None) -> Iterator[Callable[[str], None]]:
    """Supervise the block. It gets a function that announces a stage, such as "loading the model".

    If there is anything to supervise, this forks, and only the child runs the block and the rest.
    """
    progress = ProgressLine()
    is_useful = progress.is_wanted or call.cluster is not None
    if limit is None and not (is_useful and hasattr(os, "fork")):
        yield lambda stage: None
        return
    to_child, to_parent = Pipe()
    if child := os.fork():
        to_parent.close()
        _Supervisor(child, to_child, call, progress).supervise(limit)
    to_child.close()
    # Ctrl-C reaches both processes, and the parent has questions first.
    usual = signal.signal(signal.SIGINT, lambda *_: None)
    answering = threading.Thread(target=_answer, args=(to_parent, call), daemon=True)
    answering.start()
    try:
        yield lambda stage: to_parent.send(("stage", stage))
    finally:
        to_parent.send(("finished", None))
        answering.join()  # The parent first clears the terminal, and lifts the time limit.
        signal.signal(signal.SIGINT, usual)


def _answer(parent: Connection, call: ModelCall) -> None:
    answers = {"detail": call.detail, "timeline": call.timeline, "close": call.close}
    try:
        while (question := parent.recv()) != "go on":
            parent.send((question, answers[question]()))
    except (EOFError, OSError):  # The parent was killed.
        os._exit(1)


class _Supervisor:
    def __init__(
        self, child: int, pipe: Connection, call: ModelCall, progress: ProgressLine
    ) -> None:
        self._child = child
        self._pipe = pipe
        self._call = call
        self._progress = progress
        self._answers: dict[str, Any] = {"stage": "starting"}  # The latest on each subject.
        self._unanswered: set[str] = set()
        self._signals: list[int] = []

    def supervise(self, limit: float | None) -> NoReturn:
        with handling_termination(self._signals.append):
            timed_out = self._follow(limit)
            self._progress.clear()
            status = self._stop_child() if timed_out or self._signals else self._release_child()
        if "timeline" in self._answers:
            self._call.save(self._answers["timeline"])
        if self._signals or -status in TERMINATION_SIGNALS:
            number = self._signals[0] if self._signals else -status
            signal.raise_signal(number)  # A handler from before the fork may have a file to remove.
            die_of(number)
        if timed_out:
            raise TimedOut(timed_out)
        if status < 0:
            cause = signal.strsignal(-status)
            raise click.ClickException(f"The run was ended by a signal: {cause}.")
        os._exit(status)

    def _follow(self, limit: float | None) -> str | None:
        """Show progress until the block ends or a signal comes. Return a message on a timeout."""
        start = time.monotonic()
        while "finished" not in self._answers and not self._signals:
            seconds = time.monotonic() - start
            if limit is not None and seconds >= limit:
                self._answers.pop("detail", None)
                self._ask("detail", SECONDS_FOR_DETAIL)
                late = f"There was no result within the --timeout of {limit:g} s."
                return f"{late} It was {self._activity()}."
            if self._progress.is_wanted:
                self._progress.show(seconds, self._activity())
                self._ask("detail", 0)
            pause = REFRESH_SECONDS if limit is None else min(REFRESH_SECONDS, limit - seconds)
            self._listen(pause, until=lambda: "finished" in self._answers)
        return None

    def _activity(self) -> str:
        return str(self._answers.get("detail") or self._answers["stage"])

    def _say(self, word: str) -> None:
        with suppress(OSError):  # If the child has died, `_listen` finds that out.
            self._pipe.send(word)

    def _ask(self, question: str, timeout: float) -> None:
        if question not in self._unanswered:
            self._unanswered.add(question)
            self._say(question)
        self._listen(timeout, until=lambda: question not in self._unanswered)

    def _listen(self, seconds: float, *, until: Callable[[], bool]) -> None:
        end = time.monotonic() + seconds
        try:
            while not until() and self._pipe.poll(max(end - time.monotonic(), 0)):
                subject, word = self._pipe.recv()
                self._answers[subject] = word
                self._unanswered.discard(subject)
        except (EOFError, OSError):
            self._answers["finished"] = None

    def _stop_child(self) -> int:
        if self._call.trace_to:
            self._ask("timeline", SECONDS_FOR_TIMELINE)
        if self._call.cluster is not None:
            self._ask("close", SECONDS_FOR_CLOSING)
        os.kill(self._child, signal.SIGKILL)
        return self._reap()

    def _release_child(self) -> int:
        def forward(number: int) -> None:
            self._signals.append(number)
            with suppress(ProcessLookupError):  # SIGTERM lets the child remove a partial file.
                os.kill(self._child, signal.SIGTERM)

        with handling_termination(forward):
            self._say("go on")
            return self._reap()

    def _reap(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])
