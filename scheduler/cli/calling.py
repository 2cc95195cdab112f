"""A command's use of a model: on which devices, what it is doing, and its trace."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import trio

import scheduler
from devices.device_set import device_named
from scheduler.cli.outputs import check_writable, writing
from scheduler.text import abridged

if TYPE_CHECKING:
    from scheduler.timeline import Timeline, Trace

MAX_ACTIVITIES = 3


class ModelCall:
    """One call of a model, which a supervisor can ask about and cancel.

    The supervisor's child calls `run`, and on another thread `detail`, `timeline` and `close`.
    """

    def __init__(
        self,
        devices: list[str],
        cluster: scheduler.RayCluster | None,
        threaded: bool,
        trace_to: str | None,
        **options: Any,  # These are for `instantiate`.
    ) -> None:
        self._devices = [device_named(name, threaded=threaded) for name in devices or ["CPU:0"]]
        self.cluster, self._options = cluster, options
        self.trace_to = None if trace_to is None else _checked_trace_file(trace_to)
        self._runtime: scheduler.Runtime | None = None
        self._trace: Trace | None = None
        self._cancel: Callable[[], None] | None = None
        self._progress = ""
        self._closed = threading.Event()

    def run(
        self,
        function: scheduler.Function,
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
        announce: Callable[[str], None],
        **options: Any,
    ) -> Any:
        return self.use(function, lambda call: call(*args, **kwargs), announce, **options)

    def use(
        self,
        function: scheduler.Function,
        work: Callable[[scheduler.Instance], Awaitable[Any]],
        announce: Callable[[str], None],
        **options: Any,
    ) -> Any:
        """Instantiate the function, with any other options, and do some work with it."""

        async def main() -> Any:
            self._cancel = partial(trio.lowlevel.current_trio_token().run_sync_soon, scope.cancel)
            announce("starting the workers" if self.cluster else "opening the devices")
            with scope:
                async with scheduler.open_runtime(self._devices, cluster=self.cluster) as runtime:
                    self._runtime = runtime
                    announce("compiling the model")
                    call = await runtime.instantiate(function, **self._options | options)
                    announce("running the model")
                    with self._tracing() as self._trace:
                        results = await work(call)
                    announce("closing the devices")
                return results
            raise click.Abort  # Nobody sees it: the supervisor is about to end this process.

        scope = trio.CancelScope()
        self._closed.clear()
        try:
            return trio.run(main)
        finally:
            self._closed.set()

    def _tracing(self) -> AbstractContextManager[Trace | None]:
        if self.trace_to is None:
            return nullcontext()
        from scheduler.timeline import trace

        return trace()

    def show(self, progress: str) -> None:
        """Say how far work of many calls has got, which tells more than any one call does."""
        self._progress = progress

    def detail(self) -> str:
        """What the run is doing or waiting for at this moment."""
        if self._progress:
            return self._progress
        runs = self._runtime.statistics().runs if self._runtime else ()
        activities = [activity for run in runs for activity in run.activities]
        # While anything else goes on, Recvs only wait for that.
        causes = [a for a in activities if a.state != "receiving"] or activities
        return "; ".join(abridged([*map(str, causes)], MAX_ACTIVITIES))

    def timeline(self) -> Timeline | None:
        return self._trace.timeline if self._trace else None

    def close(self) -> None:
        """Cancel the call, and return once the runtime and its workers have ended."""
        if self._cancel:
            with suppress(trio.RunFinishedError):
                self._cancel()
            self._closed.wait()

    def save(self, timeline: Timeline | None) -> None:
        """Write the --trace file, and show the time by op."""
        if self.trace_to and timeline and timeline.calls:
            from scheduler.timeline.recording import format_for
            from scheduler.timeline.table import table

            with writing(self.trace_to) as stream:
                stream.write(format_for(self.trace_to)(timeline).encode())
            click.echo(table(timeline), err=True)


def _checked_trace_file(name: str) -> Path:
    from scheduler.timeline.recording import format_for

    format_for(Path(name))
    check_writable(name, "--trace")
    return Path(name)
