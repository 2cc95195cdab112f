"""The one call that `trioflow run` makes: on which devices, what it is doing, and its trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click
import trio

import scheduler
from devices import Cpu, Device, DeviceSpec
from scheduler.cli.outputs import check_writable, writing

if TYPE_CHECKING:
    from scheduler.timeline import Timeline, Trace

MAX_ACTIVITIES = 3


class Caller:
    """It is the `Work` that a supervisor asks about."""

    def __init__(
        self,
        devices: list[str],
        *,
        threaded: bool,
        placement: Literal["auto"] | None,
        trace_to: str | None,
    ) -> None:
        names = devices or ["CPU:0"]
        self._devices = [*map(_on_a_thread, names)] if threaded else names
        self._placement = placement
        self._trace_to = None if trace_to is None else _checked_trace_file(trace_to)
        self._runtime: scheduler.Runtime | None = None
        self._trace: Trace | None = None

    def call(
        self,
        function: scheduler.Function,
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
        announce: Callable[[str], None],
    ) -> Any:
        async def main() -> Any:
            announce("opening the devices")
            async with scheduler.open_runtime(self._devices) as self._runtime:
                announce("compiling the model")
                call = await self._runtime.instantiate(function, placement=self._placement)
                announce("running the model")
                with self._tracing() as self._trace:
                    return await call(*args, **kwargs)

        return trio.run(main)

    def _tracing(self) -> AbstractContextManager[Trace | None]:
        if self._trace_to is None:
            return nullcontext()
        from scheduler.timeline import trace

        return trace()

    @contextmanager
    def leaving_its_trace(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.keep(self.remains())

    @property
    def leaves_remains(self) -> bool:
        return self._trace_to is not None

    def detail(self) -> str:
        runs = self._runtime.statistics().runs if self._runtime else ()
        activities = [activity for run in runs for activity in run.activities]
        # While anything else goes on, Recvs only wait for that.
        causes = [a for a in activities if a.state != "receiving"] or activities
        more = len(causes) - MAX_ACTIVITIES
        return "; ".join(map(str, causes[:MAX_ACTIVITIES])) + f"; and {more:,} more" * (more > 0)

    def remains(self) -> Timeline | None:
        return self._trace.timeline if self._trace else None

    def keep(self, remains: Timeline | None) -> None:
        if self._trace_to and remains and remains.calls:
            from scheduler.timeline.recording import format_for
            from scheduler.timeline.table import table

            with writing(self._trace_to) as stream:
                stream.write(format_for(self._trace_to)(remains).encode())
            click.echo(table(remains), err=True)


def _on_a_thread(name: str) -> str | Device:
    return name if DeviceSpec.parse_any(name).type == "GPU" else Cpu(name, threaded=True)


def _checked_trace_file(name: str) -> Path:
    from scheduler.timeline.recording import format_for

    format_for(Path(name))
    check_writable(name)
    return Path(name)
