"""The log's lines about requests: the cause of each failure, and on demand a line for each."""

import logging

import trio

from scheduler.serving.settings import log
from scheduler.text import counted, printable

# Any client can cause a failure, so those lines are limited, by a token bucket.
MAX_FAILURES_AT_ONCE, FAILURES_PER_SECOND = 20, 1
MAX_PATH_LENGTH, MAX_CAUSE_LENGTH = 200, 500

access_log = logging.getLogger(f"{log.name}.access")


def log_access(protocol: str, verb: str, path: str, model: str, status: str, took: float) -> None:
    shown = path[:MAX_PATH_LENGTH]
    access_log.info(
        "%s %s %r model=%r %s %.1f ms", protocol, verb, shown, model, status, 1e3 * took
    )


class FailureLog:
    """Logs why requests failed, at a bounded rate. It counts those that it leaves out."""

    def __init__(self) -> None:
        self._allowance, self._counted_at = float(MAX_FAILURES_AT_ONCE), trio.current_time()
        self._left_out = 0

    def add(self, path: str, status: str, cause: object, raised: BaseException | None) -> None:
        """`raised` is an exception whose traceback is to follow."""
        before, self._counted_at = self._counted_at, trio.current_time()
        earned = (self._counted_at - before) * FAILURES_PER_SECOND
        self._allowance = min(self._allowance + earned, MAX_FAILURES_AT_ONCE)
        if self._allowance < 1:
            self._left_out += 1
            return
        self._allowance -= 1
        if self._left_out:
            log.warning("The log leaves out %s.", counted(self._left_out, "failed request"))
            self._left_out = 0
        log.log(
            logging.ERROR if raised else logging.WARNING,
            "A request for %r failed with %s: %s",
            path[:MAX_PATH_LENGTH],
            status,
            printable(str(cause)[:MAX_CAUSE_LENGTH]),
            exc_info=raised,
        )
