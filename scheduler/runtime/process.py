"""The process runtime: the devices, a function runtime for each, and the one handle table."""

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import trio

from devices.cpu import sharing_blas
from devices.device import Device
from devices.device_set import DeviceSet
from devices.errors import invalid
from devices.names import DeviceSpec
from devices.simulated import substitute_device
from devices.timeslice import Timeslice
from scheduler.background import Background, has_virtual_clock, holding_off_forks
from scheduler.functions.function import Polymorphic
from scheduler.graph.definitions import ModelDef
from scheduler.runtime.backends import backends_of
from scheduler.runtime.balancer import Balancer
from scheduler.runtime.builder import Builder
from scheduler.runtime.cluster import Cluster, Workers
from scheduler.runtime.executable import Executable, Request
from scheduler.runtime.function_runtime import DeviceRuntime
from scheduler.runtime.handles import HandleTable
from scheduler.runtime.runs import Runs
from scheduler.runtime.services import Services, open_services
from scheduler.runtime.specializations import HandleCache, Specializations
from scheduler.runtime.statistics import RuntimeStatistics

MAX_HANDLES_HELD_FOR_RUN = 256
MAX_RUNS = 1024


class ProcessRuntime:
    """All that is behind what `open_runtime` gives. It lives on a trio loop."""

    def __init__(
        self,
        devices: DeviceSet,
        runs: Runs,
        background: Background,
        services: Services,
        workers: Workers | None,
    ) -> None:
        self.devices = devices
        self.runs = runs
        self.handles: HandleTable[Executable | Specializations] = HandleTable()
        self.held_for_run = HandleCache(self, MAX_HANDLES_HELD_FOR_RUN)
        self.background = background
        self.services = services
        self.builder = Builder(self)
        self.workers = workers
        self.balancer: Balancer | None = None  # The server sets one, before it compiles anything.
        self._building: dict[Hashable, trio.Event] = {}
        self.on: dict[DeviceSpec | None, DeviceRuntime] = {None: DeviceRuntime(self, None)}
        self.on |= {device.name: DeviceRuntime(self, device) for device in devices}

    async def unload(self, model: ModelDef) -> None:
        self.builder.forget(model)
        await self._remove(h for h in self.handles if model in self.handles[h].models)
        for handle, held in [(handle, self.handles[handle]) for handle in self.handles]:
            if isinstance(held, Specializations) and held.forget(model):
                await self.held_for_run.drop(handle)
        await trio.lowlevel.checkpoint()

    def statistics(self) -> RuntimeStatistics:
        runs = self.runs
        devices = {device.name.short_name: device.statistics() for device in self.devices}
        return RuntimeStatistics(
            runs.limit, runs.callers_waiting, len(self.handles), devices, runs.statistics()
        )

    async def delegate(self, request: Request) -> int:
        """Have the target's function runtime instantiate."""
        return await self.on[request.target].instantiate(request)

    async def register(
        self, request: Request, build: Callable[[Request], Awaitable[Executable]]
    ) -> int:
        """Add a reference to the request's handle, which only the first to ask builds."""
        key = request.key
        while (handle := self.handles.find(key)) is None:
            self.runs.require_open()
            if key in self._building:
                await self._building[key].wait()
                continue
            self._building[key] = trio.Event()
            try:
                if isinstance(request.function, Polymorphic):
                    self.handles.add(key, Specializations(self, request, request.function))
                else:
                    self.handles.add(key, await build(request))
            finally:
                self._building.pop(key).set()
            if self.runs.is_closed:  # It closed during the build, and missed this handle.
                await self._remove(self.handles)
        self.handles.retain(handle)
        return handle

    def executable(self, handle: int) -> Executable | Specializations:
        self.runs.require_open()
        return self.handles[handle]

    async def release(self, handle: int) -> None:
        self.executable(handle)
        await self.drop(handle)
        await trio.lowlevel.checkpoint()

    async def drop(self, handle: int) -> None:
        """Release a reference, unless unloading has removed its handle already."""
        if handle in self.handles and (executable := self.handles.release(handle)):
            await executable.free()

    async def close(self) -> None:
        self.runs.close()
        self.builder.close()
        await self._remove(self.handles)

    async def _remove(self, handles: Iterable[int]) -> None:
        for executable in [self.handles.remove(handle) for handle in list(handles)]:
            await executable.free()


@asynccontextmanager
async def open_process_runtime(
    devices: Iterable[str | Device] | str | None,
    max_runs: int = MAX_RUNS,
    cluster: Cluster | None = None,
    timeslice: Timeslice | None = None,
    max_tensor_bytes: int | None = None,
) -> AsyncIterator[ProcessRuntime]:
    if devices is None or isinstance(devices, str | Device):
        devices = [devices or "CPU:0"]
    elif not isinstance(devices, Iterable):
        raise invalid(f"devices must be a list such as ['CPU:0', 'CPU:1'], not {devices!r}.")
    if not isinstance(cluster, Cluster | None):
        raise invalid(f"cluster must be a scheduler.RayCluster, not {cluster!r:.80}.")
    if max_tensor_bytes is not None and (type(max_tensor_bytes) is not int or max_tensor_bytes < 1):
        raise invalid(f"max_tensor_bytes must be a whole number above 0, not {max_tensor_bytes!r}.")
    timeslice = timeslice or Timeslice()
    devices = DeviceSet(devices)
    if substitute := substitute_device.get():
        devices = DeviceSet(map(substitute, devices))
    runs = Runs(devices, timeslice, max_runs)
    async with AsyncExitStack() as undo:
        for backend in backends_of(devices):
            undo.enter_context(backend.serving(devices))
        is_virtual = devices.default.has_virtual_time or has_virtual_clock()
        background = Background(has_virtual_time=is_virtual)
        undo.push_async_callback(background.close)
        if max_tensor_bytes:
            await (job := background.start(partial(_memory_limit, max_tensor_bytes))).wait()
            runs.memory = job.result()
        undo.enter_context(sharing_blas(devices))
        for device in devices:
            device.attach(timeslice)
            undo.callback(device.detach)
        trio.lowlevel.add_instrument(timeslice)
        undo.callback(trio.lowlevel.remove_instrument, timeslice)
        services = await undo.enter_async_context(open_services())
        for device in devices:
            services.start(device.serve, name=str(device.name))
        workers = None
        if cluster:
            workers = await undo.enter_async_context(cluster.open(devices, timeslice))
            devices = DeviceSet([*devices, *workers.remote_devices])
            runs.isolation.remote = workers.transactions
        runtime = ProcessRuntime(devices, runs, background, services, workers)
        undo.push_async_callback(runtime.close)
        yield runtime


def _memory_limit(run_bytes: int) -> Any:
    with holding_off_forks():
        from scheduler.runtime.memory import MemoryLimit  # This loads LLVM.

    return MemoryLimit(run_bytes)
