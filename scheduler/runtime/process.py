"""The process runtime: the devices, a function runtime for each, and the one handle table."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import trio

from devices.cpu import sharing_blas
from devices.device import Device
from devices.device_set import DeviceSet
from devices.errors import invalid
from devices.names import DeviceSpec
from devices.simulated import stand_in
from devices.timeslice import Timeslice
from scheduler.functions.function import Function, Polymorphic
from scheduler.functions.model import Model
from scheduler.passes.place import Placement
from scheduler.runtime.builder import Builder
from scheduler.runtime.cluster import ClusterParent
from scheduler.runtime.executable import Executable, Request
from scheduler.runtime.failures import sole_exception
from scheduler.runtime.function_runtime import FunctionRuntime, Instance
from scheduler.runtime.handles import HandleTable
from scheduler.runtime.runs import Runs
from scheduler.runtime.statistics import RuntimeStatistics
from scheduler.runtime.variants import HandleCache, Variants

MAX_HANDLES_HELD_FOR_RUN = 256


class Runtime:
    """What `open_runtime` gives. Its own `instantiate` and `run` are its first device's."""

    def __init__(self, devices: DeviceSet, runs: Runs, parent: ClusterParent | None) -> None:
        self.devices = devices
        self.runs = runs
        self.handles: HandleTable[Executable | Variants] = HandleTable()
        self.held_for_run = HandleCache(self, MAX_HANDLES_HELD_FOR_RUN)
        self.builder = Builder(devices, runs, parent)
        self._parent = parent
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
        return self._on[self.devices.require(_spec(device), self.devices.default.name)]

    async def instantiate(
        self,
        function: Function,
        *,
        target: str | Device | None = None,
        attrs: Mapping[str, Any] | None = None,
        placement: Placement | None = None,
        jit: bool = False,
    ) -> Instance:
        return await self._default.instantiate(
            function, target=target, attrs=attrs, placement=placement, jit=jit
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

    async def unload(self, model: Model) -> None:
        """Free a model's handles and its state. Calls in flight finish with what they have."""
        if not isinstance(model, Model):
            raise invalid(f"unload() takes what scheduler.load() returned, not {model!r:.80}.")
        self.builder.forget(model.definition)
        await self._remove(h for h in self.handles if model.definition in self.handles[h].models)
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
        """The full name that a target has for a caller, here or in the cluster."""
        request = _spec(target)
        if self._parent and (name := request.filled_from(caller)) in self._parent.devices:
            return name
        return self.devices.require(request, caller)

    async def delegate(self, request: Request) -> int:
        """Have the target's function runtime instantiate, or else the cluster parent."""
        if request.target is None:
            return await self._device_less.acquire(request)
        if request.target in self._on:
            return await self._on[request.target].acquire(request)
        return await self.register(request, self.builder.for_cluster)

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
    cluster: ClusterParent | None,
    timeslice: Timeslice | None,
) -> AsyncIterator[Runtime]:
    if devices is None or isinstance(devices, str | Device):
        devices = [devices or "CPU:0"]
    elif not isinstance(devices, Iterable):
        raise invalid(f"devices must be a list such as ['CPU:0', 'CPU:1'], not {devices!r}.")
    timeslice = timeslice or Timeslice()
    devices = DeviceSet(devices)
    if substitute := stand_in.get():
        devices = DeviceSet(map(substitute, devices))
    runtime = Runtime(devices, Runs(devices, timeslice, max_runs), cluster)
    with ExitStack() as undo:
        undo.enter_context(sharing_blas(devices))
        for device in runtime.devices:
            device.attach(timeslice)
            undo.callback(device.detach)
        trio.lowlevel.add_instrument(timeslice)
        undo.callback(trio.lowlevel.remove_instrument, timeslice)
        try:
            async with trio.open_nursery() as nursery:
                # Shielded, so that clean-up code in the block can still make calls.
                shields = [trio.CancelScope(shield=True) for _ in runtime.devices]
                for device, shield in zip(runtime.devices, shields, strict=True):
                    nursery.start_soon(_serve, device, shield, name=str(device.name))
                try:
                    yield runtime
                finally:
                    for shield in shields:
                        shield.cancel()
                    await runtime.close()
        except BaseExceptionGroup as group:
            failure = sole_exception(group)
        else:
            return
    try:
        raise failure
    finally:
        del failure


async def _serve(device: Device, scope: trio.CancelScope) -> None:
    with scope:
        await device.serve()


def _spec(device: str | Device) -> DeviceSpec:
    return device.name if isinstance(device, Device) else DeviceSpec.parse_any(device)
