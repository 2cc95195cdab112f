"""The Ray that runtimes share: the user's, or else one on this machine that ends with the last."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, MutableMapping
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

_requests: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
_leaving: set[Future[None]] = set()
_users = 0
_ours = ExitStack()


def _serve_requests() -> None:
    while True:
        request, done = _requests.get()
        try:
            request()
        except Exception as failure:
            done.set_exception(failure)
        else:
            done.set_result(None)


# The thread never ends, since Linux ends Ray's processes with the thread that started them.
# An executor's thread would end before the exit handlers run.
threading.Thread(target=_serve_requests, name="trioflow-ray", daemon=True).start()


def _after_closings(then: Callable[..., Any], *args: Any) -> None:
    """Call a function once the runtimes that are closing have closed.

    Ctrl-C leaves a runtime to close in the background while the program exits. Ray's hooks for an
    uncaught exception and for the exit would abort the process if they used Ray at the same time.
    """
    wait(list(_leaving), PATIENCE_AT_EXIT)
    then(*args)


atexit.register(_after_closings, lambda: None)  # Ray's handler is older, and so runs later.


@asynccontextmanager
async def using_ray() -> AsyncIterator[Callable[[], None]]:
    """Keep Ray running. Call the yielded function as closing begins, to hold the program's exit."""
    joined, left = Future[None](), Future[None]()
    left.add_done_callback(_leaving.discard)
    _requests.put((_join, joined))
    try:
        await trio.to_thread.run_sync(joined.result, abandon_on_cancel=True)
        yield partial(_leaving.add, left)
    finally:
        _leaving.add(left)
        _requests.put((_leave, left))
        # A start that was cancelled can't be interrupted, and is undone when it ends.
        with trio.CancelScope(shield=joined.done()):
            await trio.to_thread.run_sync(left.result, abandon_on_cancel=True)


def _join() -> None:
    global _users
    _users += 1
    if _users == 1:
        hook = partial(_after_closings, sys.excepthook)
        _ours.enter_context(_overridden(vars(sys), "excepthook", hook))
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
    """Fail if the user has shut Ray down, since any use would start another with Ray's defaults."""
    if not ray.is_initialized():
        raise ConnectionError("Ray was shut down while the runtime was open.")


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Start a Ray that listens on loopback, and contacts nothing else.

    Left alone, Ray finds its address by way of a public one. Its API server asks which cloud it is
    in, even with no dashboard and no usage statistics. And under `uv run`, it uploads the working
    folder and starts its workers through uv, which may download packages.
    """
    with ExitStack() as undo:
        for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            undo.enter_context(_overridden(os.environ, name, "0"))  # Its other processes read it.
        undo.callback(ray.shutdown)
        # Ray read its variables when it was imported, and has no public switch for the API server.
        # These private names are why pyproject.toml caps Ray's version.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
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


@contextmanager
def _overridden(settings: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    """Change a setting, and restore it afterwards unless the user has changed it meanwhile."""
    before, settings[name] = settings.get(name), value
    try:
        yield
    finally:
        if settings.get(name) == value:
            if before is None:
                del settings[name]
            else:
                settings[name] = before
