"""The Ray that runtimes share: the user's, or else one on this machine that ends with the last."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch

import ray
import trio

from devices.errors import Code, Error

PATIENCE_AT_EXIT = 30.0  # Seconds.

_chores: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
_leaving: set[Future[None]] = set()
_users = 0
_ours = ExitStack()


def _do_chores() -> None:
    while True:
        chore, done = _chores.get()
        try:
            chore()
        except Exception as failure:
            done.set_exception(failure)
        else:
            done.set_result(None)


# One thread for all time, since Linux ends Ray's processes with the thread that started them.
# Not an executor's, which would end before the exit handlers run.
threading.Thread(target=_do_chores, name="trioflow-ray", daemon=True).start()


def _after_closings(then: Callable[..., Any], *args: Any) -> None:
    """Ctrl-C leaves a runtime to close in the background, and the program then exits.

    Ray's own hooks for an uncaught exception and for the exit would abort it, were they to use Ray
    at the same time.
    """
    wait(list(_leaving), PATIENCE_AT_EXIT)
    then(*args)


sys.excepthook = partial(_after_closings, sys.excepthook)
atexit.register(_after_closings, lambda: None)  # Which runs before Ray's.


@asynccontextmanager
async def using_ray() -> AsyncIterator[Callable[[], None]]:
    """It gives a function to call as the closing begins, for which the program's exit waits."""
    joined, left = Future[None](), Future[None]()
    left.add_done_callback(_leaving.discard)
    _chores.put((_join, joined))
    try:
        await trio.to_thread.run_sync(joined.result, abandon_on_cancel=True)
        yield partial(_leaving.add, left)
    finally:
        _leaving.add(left)
        _chores.put((_leave, left))
        # A start that was cancelled can't be interrupted, and is undone when it ends.
        with trio.CancelScope(shield=joined.done()):
            await trio.to_thread.run_sync(left.result, abandon_on_cancel=True)


def _join() -> None:
    global _users
    _users += 1
    if ray.is_initialized():
        return
    try:
        if os.environ.get("RAY_ADDRESS", "local") in ("local", ""):
            _ours.enter_context(local_ray())
        else:
            _ours.enter_context(ray.init(logging_level=logging.ERROR))
    except Exception as failure:
        raise Error(Code.UNAVAILABLE, f"Cannot start or reach Ray: {failure}") from failure


def _leave() -> None:
    global _users
    _users -= 1
    if not _users:
        _ours.close()


def require_ray() -> None:
    """Any use of a Ray that the user has shut down would start another, with Ray's defaults."""
    if not ray.is_initialized():
        raise ConnectionError("Ray was shut down while the runtime was open.")


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """A Ray that listens on loopback, and contacts nothing else.

    Left alone, Ray finds its address by way of a public one. And its API server asks which cloud
    it is in, even with no dashboard and no usage statistics, so that is never started.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with ExitStack() as undo:
        for name, value in settings.items():  # For its other processes.
            undo.callback(_restore_variable, name, value, os.environ.get(name))
            os.environ[name] = value
        undo.callback(ray.shutdown)
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                **options,
            )
        yield


def _restore_variable(name: str, ours: str, theirs: str | None) -> None:
    if os.environ.get(name) == ours:
        del os.environ[name]
        os.environ.update({} if theirs is None else {name: theirs})
