"""Open a runtime from trio, from asyncio or from blocking code."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, cast

import trio

from devices.device import Device
from devices.timeslice import Timeslice
from scheduler.runtime.cluster import Cluster
from scheduler.runtime.process import Runtime, open_process_runtime

MAX_RUNS = 1024


@asynccontextmanager
async def open_runtime(
    devices: Iterable[str | Device] | None = None,
    *,
    max_runs: int = MAX_RUNS,
    cluster: Cluster | None = None,
    timeslice: Timeslice | None = None,
) -> AsyncIterator[Runtime]:
    """Start a task for each device, one CPU by default. Works under trio and under asyncio.

    Past `max_runs` calls in flight, callers wait in order.
    """
    opener = partial(open_process_runtime, devices, max_runs, cluster, timeslice)
    if trio.lowlevel.in_trio_task():
        async with opener() as runtime:
            yield runtime
    else:
        from scheduler.runtime.under_asyncio import open_for_asyncio  # asyncio is slow to import.

        async with open_for_asyncio(opener) as facade:
            yield cast(Runtime, facade)


def open_blocking_runtime(
    devices: Iterable[str | Device] | None = None,
    *,
    max_runs: int = MAX_RUNS,
    cluster: Cluster | None = None,
    timeslice: Timeslice | None = None,
) -> AbstractContextManager[Any]:
    """As `open_runtime`, for a plain `with`. The methods are the same, without `await`."""
    from scheduler.runtime.blocking import open_for_blocking_code

    opener = partial(open_process_runtime, devices, max_runs, cluster, timeslice)
    return open_for_blocking_code(opener)
