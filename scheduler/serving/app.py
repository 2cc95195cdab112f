"""The ASGI app, and the ways to run it."""

import gc
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import trio
from threadpoolctl import ThreadpoolController

from devices.errors import Code, Error, invalid
from scheduler.runtime.failures import sole_exception
from scheduler.serving.catalog import as_source, open_catalog
from scheduler.serving.dispatch import Dispatcher
from scheduler.serving.exchange import Message, Receive, Send
from scheduler.serving.server.listening import serve
from scheduler.serving.settings import Settings, log, read_model_configs

LOOPBACK = "127.0.0.1"
PORTS = (8500, 8501)


class App:
    """Serves models and functions by name, over TensorFlow Serving's REST and gRPC APIs.

    `models` maps each name to a folder, a ModelConfig, an Endpoint, or a dict of Endpoints by
    signature name. Or it is the path of a model config file. `Settings` has the keywords.
    """

    def __init__(self, models: Mapping[str, Any] | str | os.PathLike[str], **settings: Any) -> None:
        self._settings = Settings(**settings)
        self._config_file = None
        if isinstance(models, str | os.PathLike):
            self._config_file = Path(models).absolute()
            models = read_model_configs(self._config_file)
        elif not isinstance(models, Mapping) or not models or not all(models):
            raise invalid("An App takes a dict from names to models, such as {'m': 'models/m'}.")
        self._sources = {name: as_source(name, given) for name, given in models.items()}
        self._handle: Callable[[Message, Receive, Send], Awaitable[None]] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Answer an ASGI server's request, or follow its lifespan events."""
        if scope["type"] == "http":
            if self._handle is None:
                raise Error(
                    Code.FAILED_PRECONDITION,
                    "The App is not running. Turn on the server's lifespan events, or if another "
                    "app mounts this one, put `async with app.running():` in that one's lifespan.",
                )
            await self._handle(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.running())
            except Exception as failure:
                await send({"type": "lifespan.startup.failed", "message": str(failure)})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load the models, and answer requests until the block ends. For trio or asyncio."""
        if self._handle is not None:
            raise Error(Code.FAILED_PRECONDITION, "The App is running already.")
        async with AsyncExitStack() as stack:
            if trio.lowlevel.in_trio_task():
                self._handle = (await stack.enter_async_context(self._open())).handle
            else:
                from scheduler.runtime.under_asyncio import open_for_asyncio

                opening = open_for_asyncio(cast(Any, self._open))
                dispatcher, bridge = await stack.enter_async_context(opening)
                self._handle = partial(bridge, dispatcher.handle_for_asyncio)
            stack.callback(setattr, self, "_handle", None)
            yield

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Dispatcher]:
        async with open_catalog(self._sources, self._config_file, self._settings) as catalog:
            yield Dispatcher(catalog)

    async def serve(
        self,
        host: str = LOOPBACK,
        ports: Iterable[int] = PORTS,
        *,
        until: Callable[[], Awaitable[object]] = trio.sleep_forever,
        task_status: trio.TaskStatus[list[int]] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Under trio, load the models and then listen, for both protocols on each port.

        Once `until` returns, requests in flight are finished. `nursery.start` gives the ports.
        """
        async with self._open() as dispatcher:
            await serve(dispatcher, host, ports, self._settings, until, task_status)

    def run(self, host: str = LOOPBACK, ports: Iterable[int] = PORTS) -> None:
        """Serve as the program's main task, with a log, until SIGTERM or Ctrl-C."""
        logging.basicConfig(format="%(asctime)s %(message)s")
        log.setLevel(log.level or logging.INFO)
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # SIGTERM is no crash.
        _let_blas_sleep_sooner()
        gc.freeze()  # So that a full collection needn't look through every module.
        try:
            trio.run(self._serve_until_signalled, host, ports)
        except BaseExceptionGroup as group:
            failure = sole_exception(group)
        else:
            return
        raise failure

    async def _serve_until_signalled(self, host: str, ports: Iterable[int]) -> None:
        signalled, is_listening = trio.Event(), False

        async def until() -> None:
            nonlocal is_listening
            is_listening = True
            await signalled.wait()

        async def watch(task_status: trio.TaskStatus[None]) -> None:
            with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                task_status.started()
                await anext(signals)
            signalled.set()  # A second signal has its usual effect.
            if not is_listening:
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            await nursery.start(watch)
            await self.serve(host, ports, until=until)


def _let_blas_sleep_sooner() -> None:
    """Shorten the tenth of a second for which OpenBLAS's threads spin after a product.

    NumPy has started them already, so they are stopped here. They start again at the next product,
    with the new setting.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "23")
    for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
        with suppress(AttributeError):  # Not every build has these.
            library.dynlib.openblas_read_env()
            library.dynlib.blas_thread_shutdown_()
