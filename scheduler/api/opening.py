"""Open a runtime from trio, from asyncio or from blocking code."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import trio

from devices.device import Device
from devices.timeslice import Timeslice
from scheduler.api.blocking import BlockingRuntime
from scheduler.api.runtime import Runtime
from scheduler.runtime.cluster import Cluster
from scheduler.runtime.process import MAX_RUNS, open_process_runtime


@asynccontextmanager
async def open_runtime(
    devices: Iterable[str | Device] | None = None,
    *,
    max_runs: int = MAX_RUNS,
    max_tensor_bytes: int | None = None,
    cluster: Cluster | None = None,
    timeslice: Timeslice | None = None,
) -> AsyncIterator[Runtime]:
    """Start a task for each device, one CPU by default. Works under trio and under asyncio.

    `devices` has names such as `"CPU:1"`, or `devices.Device` objects, and a `RayCluster` adds some
    in other processes. Past `max_runs` calls in flight, callers wait in order. `max_tensor_bytes`
    bounds the tensors that one call holds at once, and all calls together may hold twice that.
    """
    opener = partial(open_process_runtime, devices, max_runs, cluster, timeslice, max_tensor_bytes)
    if trio.lowlevel.in_trio_task():
        async with opener() as process:
            yield Runtime(process, _directly)
    else:
        from scheduler.runtime.under_asyncio import open_for_asyncio  # asyncio is slow to import.

        async with open_for_asyncio(opener) as (process, bridge):
            yield Runtime(process, bridge)


@contextmanager
def open_blocking_runtime(
    devices: Iterable[str | Device] | None = None,
    *,
    max_runs: int = MAX_RUNS,
    max_tensor_bytes: int | None = None,
    cluster: Cluster | None = None,
    timeslice: Timeslice | None = None,
) -> Iterator[BlockingRuntime]:
    """Open a runtime for a plain `with`, as `open_runtime` does. Its methods need no `await`."""
    from scheduler.runtime.under_blocking_code import open_for_blocking_code

    opener = partial(open_process_runtime, devices, max_runs, cluster, timeslice, max_tensor_bytes)
    with open_for_blocking_code(opener) as (process, bridge):
        yield BlockingRuntime(Runtime(process, _directly), bridge)


def _directly(work: Callable[..., Any], *args: Any, speculate: object = None) -> Any:
    """The bridge from the runtime's own loop, where `work` speculates by itself."""
    return work(*args)
