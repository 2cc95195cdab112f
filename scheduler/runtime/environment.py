"""Bind compiled code to one runtime's devices and state, and serve its RemoteCalls."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from devices.errors import Code
from devices.kernels import Context
from devices.names import DeviceSpec
from rendezvous import Key
from scheduler.compiler.backend import Backend
from scheduler.compiler.program import Program
from scheduler.compiler.stages import NativeRegion, Setting
from scheduler.functions.function import Concrete, Function, by_position
from scheduler.graph.attributes import Attrs
from scheduler.graph.definitions import ModelDef
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Await, RunContext, Steps
from scheduler.ops.regions import NativeCode
from scheduler.runtime.backends import backends_of
from scheduler.runtime.executable import Executable, Request
from scheduler.runtime.resources import ModelState

if TYPE_CHECKING:
    from scheduler.runtime.process import ProcessRuntime


class Environment:
    """The `Bindings` of one instantiation. It keeps the state that it has met, past an unload."""

    def __init__(
        self,
        process: "ProcessRuntime",
        state_of: Callable[[ModelDef], ModelState],
        *,
        is_setup: bool = False,
        is_visit: bool = False,
        jit: bool = False,
        is_int8: bool = False,
    ) -> None:
        """A setup or a visit gives a resource a device that its first function may yet change."""
        self.devices, self.is_setup, self.jit = process.devices, is_setup, jit
        self.is_int8 = is_int8
        self._is_provisional = is_setup or is_visit
        self._process = process
        self._state_of = state_of
        self._states: dict[ModelDef, ModelState] = {}
        self.regions: list[NativeRegion] = []
        self._callees: dict[tuple[Body, DeviceSpec], Program] = {}
        self._handles: list[int] | None = []  # Those of the callees, or None once it is freed.
        self.backends: Sequence[Backend] = [
            kind(own, self) for kind, own in backends_of(self.devices).items()
        ]

    def state(self, model: ModelDef) -> ModelState:
        if model not in self._states:
            self._states[model] = self._state_of(model)
        return self._states[model]

    def state_of(self, node: Node) -> ModelState:
        assert node.origin is not None and node.origin.model is not None
        return self.state(node.origin.model)

    def find(self, handle: Node) -> DeviceSpec | None:
        return self.state_of(handle).find(handle, provisional=self._is_provisional)

    def settle(self, handle: Node, device: DeviceSpec) -> DeviceSpec:
        # A setup runs in this process, but what a visit has sent to a worker must stay there.
        may_move = self.is_setup or (self._is_provisional and not self.devices[device].is_remote)
        return self.state_of(handle).settle(handle, device, provisional=may_move)

    def context(self, node: Node) -> Context:
        context = self.state_of(node).context(node)
        for backend in self.backends:
            context = backend.context(node, context)
        return context

    def is_native(self, device: DeviceSpec) -> bool:
        return self.jit and all(b.has_native_code for b in self.backends if device in b.devices)

    def native(self, region: Graph, device: DeviceSpec) -> NativeCode:
        if elsewhere := next(filter(None, (b.native(region, device) for b in self.backends)), None):
            return elsewhere
        setting = Setting(device, self.devices, self._process.background, self.is_int8)
        self.regions.append(NativeRegion(region, setting))
        return self.regions[-1]

    # RemoteCalls.

    def remote(self, body: Body, caller: DeviceSpec) -> Callable[..., Steps]:
        offered = (backend.remote(body, caller) for backend in self.backends)
        return next(filter(None, offered), partial(self._call_remote, body, caller))

    def _call_remote(
        self, body: Body, caller: DeviceSpec, run: RunContext, name: str, *args: Any
    ) -> Steps:
        """Run the callee as a strand of the same run, on the device that `name` gives."""
        target = DeviceSpec.parse_any(name).filled_from(caller)
        program = self._callees.get((body, target))
        program = program or (yield Await(self.instantiate, (body, caller, target)))
        key = run.activate(1)
        run.spawn(program.device, _serve(program, run, args, key))
        return (yield key)

    async def instantiate(self, body: Body, caller: DeviceSpec, target: DeviceSpec) -> Program:
        """Have the calling device's function runtime instantiate a callee for its target."""
        if target not in self.devices:
            raise self.devices.no_such_device(target, Code.INTERNAL)
        process = self._process
        handle = await process.on[caller].instantiate(
            Request(RemoteFunction(body, self), {}, target)
        )
        executable = process.handles[handle]
        assert isinstance(executable, Executable) and executable.program
        self._callees[body, target] = executable.program
        if self._handles is None:  # Its function was released, and this call is in flight.
            await process.drop(handle)
        else:
            self._handles.append(handle)
        return executable.program

    async def free(self) -> None:
        handles, self._handles = self._handles, None
        for handle in handles or ():
            await self._process.drop(handle)


class RemoteFunction(Function):
    """A RemoteCall's function. It shares the environment, and so the state, of its caller."""

    runs_at_target = True

    def __init__(self, body: Body, environment: Environment) -> None:
        self.name, self._body, self.environment = body.name, body, environment

    @property
    def identity(self) -> Hashable:
        return self._body, self.environment

    def concrete(self, attrs: Attrs) -> Concrete:
        return Concrete(self._body, by_position(self.name, ()), tuple)


def _serve(program: Program, run: RunContext, args: Sequence[Any], reply_to: Key) -> Steps:
    run.send(reply_to, (yield program.entry(run, *args)))
