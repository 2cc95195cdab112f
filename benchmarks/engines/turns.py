"""One engine's turn at one workload: time it, check its answers, and report."""

import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from benchmarks.system import peak_bytes, settle
from benchmarks.timing import Stopwatch
from benchmarks.workloads import ANSWERS_FILE, INPUTS_FILE, WORKLOADS, Group

Array = np.ndarray[Any, Any]
Call = Callable[[Array], Array]

TOLERANCE = 1e-3  # Of the largest element of the answer.
NARROW_COSINE = 0.999  # Rounding after each op magnifies any difference in the order of a sum.


@dataclass(frozen=True)
class Turn:
    folder: Path
    replies: TextIO
    is_exact: bool = True  # If not, the answers' cosine is only reported.

    @contextmanager
    def stopwatch(self) -> Iterator[Stopwatch]:
        """Report what the stopwatch saw, or else why the block failed."""
        with replying(self.replies) as reply:
            # Copies, so that each input is an array of its own, aligned as a caller's would be.
            watch = Stopwatch([x.copy() for x in np.load(self.folder / INPUTS_FILE).values()])
            yield watch
            reply |= {
                "median": watch.median,
                "mean": watch.mean,
                "first_answer_at": watch.first_answer_at,
                "peak_bytes": peak_bytes(),
            }
            expected = np.load(self.folder / ANSWERS_FILE).values()
            pairs = list(zip(watch.answers, expected, strict=True))
            is_narrow = WORKLOADS[self.folder.name].group is Group.NARROW
            for answer, right in pairs if self.is_exact and not is_narrow else ():
                check_answer(answer, right)
            reply["cosine"] = cosine = min(itertools.starmap(_cosine, pairs))
            if is_narrow and not cosine >= NARROW_COSINE:
                raise ValueError(f"Wrong answer: its cosine is {cosine:.4f}.")


def inexact(turns: Iterable[Turn]) -> Iterator[Turn]:
    return (replace(turn, is_exact=False) for turn in turns)


def _cosine(answer: Array, right: Array) -> float:
    a, b = answer.astype(float).ravel(), right.astype(float).ravel()
    return float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))


def open_requests() -> Iterator[tuple[Path, TextIO]]:
    """Each path on standard input, and where to reply. Call this before importing an engine."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keep what libraries print out of them.
    return ((Path(line.removesuffix("\n")), replies) for line in sys.stdin)


@contextmanager
def replying(replies: TextIO) -> Iterator[dict[str, float | str]]:
    """Send what the block puts in the reply, or else why it failed."""
    reply: dict[str, float | str] = {}
    try:
        yield reply
    except Exception as error:
        reply = {"failure": str(error) or repr(error)}
    settle()
    print(json.dumps(reply), file=replies, flush=True)


def play_blocking(load: Callable[[Path], Call], turns: Iterable[Turn]) -> None:
    load_once = cache(load)
    for turn in turns:
        with turn.stopwatch() as watch:
            call = load_once(turn.folder)
            for x in watch:
                watch.answer = call(x)


def check_answer(answer: object, right: Array) -> None:
    if not isinstance(answer, np.ndarray):
        raise ValueError(f"Wrong answer: a {type(answer).__name__}, not an array.")
    if (answer.dtype, answer.shape) != (right.dtype, right.shape):
        raise ValueError(
            f"Wrong answer: {answer.dtype}{answer.shape}, not {right.dtype}{right.shape}."
        )
    error = np.abs(answer - right).max() / np.abs(right).max()
    if not error <= TOLERANCE:  # NaN fails too.
        raise ValueError(f"Wrong answer: off by {error:.1e} of its largest element.")
