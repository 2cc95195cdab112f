"""The process runtime: the devices, a function runtime for each, and the one handle table."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

import trio

from devices.cpu import sharing_blas
from devices.device import Device
from devices.device_set import DeviceSet, spec_of
from devices.errors import invalid
from devices.names import DeviceSpec
from devices.simulated import Simulated, stand_in
from devices.timeslice import Timeslice
from scheduler.background import Background, has_virtual_clock
from scheduler.functions.function import Function, Polymorphic
from scheduler.functions.model import Model
from scheduler.passes.place import Placement
from scheduler.runtime.builder import Builder
from scheduler.runtime.cluster import Cluster, Workers
from scheduler.runtime.executable import Executable, Request
from scheduler.runtime.function_runtime import FunctionRuntime, Instance
from scheduler.runtime.handles import HandleTable
from scheduler.runtime.runs import Runs
from scheduler.runtime.services import open_services
from scheduler.runtime.statistics import RuntimeStatistics
from scheduler.runtime.variants import HandleCache, Variants

if TYPE_CHECKING:
    from scheduler.tracing.variable import Variable

MAX_HANDLES_HELD_FOR_RUN = 256


class Runtime:
    """What `open_runtime` gives. Its own `instantiate` and `run` are its first device's."""

    def __init__(
        self, devices: DeviceSet, runs: Runs, background: Background, workers: Workers | None
    ) -> None:
        self.devices = devices
        self.runs = runs
        self.handles: HandleTable[Executable | Variants] = HandleTable()
        self.held_for_run = HandleCache(self, MAX_HANDLES_HELD_FOR_RUN)
        self.background = background
        self.builder = Builder(devices, runs, background, workers)
        self.workers = workers
        self._building: dict[Hashable, trio.Event] = {}
        self._on = {device.name: FunctionRuntime(self, device) for device in devices}
        self._default = self._on[devices.default.name]
        self._device_less = FunctionRuntime(self, None)

    def __repr__(self) -> str:
        return f"<Runtime on {', '.join(map(str, self._on))}>"

    def on(self, device: str | Device | None) -> FunctionRuntime:
        """A device's function runtime, or with None the device-less one."""
        if device is None:
            return self._device_less
        return self._on[self.devices.require(spec_of(device), self.devices.default.name)]

    async def instantiate(
        self,
        function: Function,
        *examples: Any,
        target: str | Device | None = None,
        attrs: Mapping[str, Any] | None = None,
        placement: Placement | None = None,
        jit: bool = True,
        **named_examples: Any,
    ) -> Instance:
        return await self._default.instantiate(
            function,
            *examples,
            target=target,
            attrs=attrs,
            placement=placement,
            jit=jit,
            **named_examples,
        )

    async def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Instantiate if need be, and call."""
        return await self._default.run(function, *args, **kwargs)

    async def save(
        self, function: Function, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any
    ) -> None:
        """Write a SavedModel of `function`, with the values that its variables have here now.

        The arguments are examples, which fix a traced function's types. A Spec in place of one
        can leave sizes open.
        """
        from scheduler.export.saving import save

        await save(self, function, path, args, kwargs)

    async def unload(self, model: "Model | Variable") -> None:
        """Free a model's handles and its state. Calls in flight finish with what they have."""
        from scheduler.tracing.variable import Variable

        model = model.model if isinstance(model, Variable) else model
        if not isinstance(model, Model):
            raise invalid(
                f"unload() takes what scheduler.load() returned, or a Variable, not {model!r:.80}."
            )
        self.builder.forget(model.definition)
        await self._remove(h for h in self.handles if model.definition in self.handles[h].models)
        for handle, held in [(handle, self.handles[handle]) for handle in self.handles]:
            if isinstance(held, Variants) and held.forget(model.definition):
                await self.held_for_run.drop(handle)
        await trio.lowlevel.checkpoint()

    def statistics(self) -> RuntimeStatistics:
        """The queues, the runs in flight, and what each of those is waiting for."""
        runs = self.runs
        devices = {device.name.short_name: device.statistics() for device in self.devices}
        return RuntimeStatistics(
            runs.limit, runs.callers_waiting, len(self.handles), devices, runs.statistics()
        )

    # The rest serves the function runtimes.

    def resolve(self, target: str | Device, caller: DeviceSpec) -> DeviceSpec:
        """The full name that a target has for a caller."""
        return self.devices.require(spec_of(target), caller)

    async def delegate(self, request: Request) -> int:
        """Have the target's function runtime instantiate."""
        owner = self._on[request.target] if request.target else self._device_less
        return await owner.acquire(request)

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
                    self.handles.add(key, Variants(self, request, request.function))
                else:
                    self.handles.add(key, await build(request))
            finally:
                self._building.pop(key).set()
            if self.runs.is_closed:  # Meanwhile, so that this handle was missed.
                await self._remove(self.handles)
        self.handles.retain(handle)
        return handle

    def executable(self, handle: int) -> Executable | Variants:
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
    max_runs: int,
    cluster: Cluster | None,
    timeslice: Timeslice | None,
) -> AsyncIterator[Runtime]:
    if devices is None or isinstance(devices, str | Device):
        devices = [devices or "CPU:0"]
    elif not isinstance(devices, Iterable):
        raise invalid(f"devices must be a list such as ['CPU:0', 'CPU:1'], not {devices!r}.")
    if not isinstance(cluster, Cluster | None):
        raise invalid(f"cluster must be a scheduler.RayCluster, not {cluster!r:.80}.")
    timeslice = timeslice or Timeslice()
    devices = DeviceSet(devices)
    if substitute := stand_in.get():
        devices = DeviceSet(map(substitute, devices))
    runs = Runs(devices, timeslice, max_runs)
    async with AsyncExitStack() as undo:
        is_simulated = isinstance(devices.default, Simulated)
        background = Background(has_virtual_time=is_simulated or has_virtual_clock())
        undo.push_async_callback(background.close)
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
        runtime = Runtime(devices, runs, background, workers)
        undo.push_async_callback(runtime.close)
        yield runtime
        for device in devices:
            if isinstance(device, Simulated):
                device.check_costs()
