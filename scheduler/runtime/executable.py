"""What a handle stands for: a function, ready to be called on some device."""

from collections.abc import Awaitable, Hashable, Mapping, Sequence
from typing import Any

from attrs import frozen

from devices.names import DeviceSpec
from scheduler.compiler.program import Program
from scheduler.compiler.stages import NativeRegion
from scheduler.functions.function import Concrete, Function
from scheduler.functions.values import hand_over
from scheduler.graph.attributes import Attrs, fingerprint
from scheduler.graph.definitions import ModelDef
from scheduler.passes.place import Placement
from scheduler.runtime.environment import Execute


@frozen(eq=False)
class Request:
    """An instantiation that is asked for. Requests with one key share one handle."""

    function: Function
    attrs: Attrs
    target: DeviceSpec | None  # A full name, or None for the device-less function runtime.
    placement: Placement | None = None
    jit: bool = True

    @property
    def key(self) -> Hashable:
        return self.key_for(self.function)

    def key_for(self, function: Function) -> Hashable:
        attrs = fingerprint(self.attrs) if self.attrs else None
        return function.identity, attrs, self.target, self.placement, self.jit


@frozen(eq=False)
class Compiled:
    program: Program
    regions: Sequence[NativeRegion]


@frozen(eq=False)
class Executable:
    function: Function
    concrete: Concrete
    execute: Execute
    models: frozenset[ModelDef]  # Unloading any of these removes it.
    compiled: Compiled | None = None  # Unless it runs nowhere.

    async def free(self) -> None:
        """It holds no handles, and what else it has goes with its last call."""

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        return self.call_flat(self.concrete.flatten(args, kwargs))

    async def call_flat(self, tensors: Sequence[Any]) -> Any:
        results = await self.execute(tensors)
        return self.concrete.unflatten(hand_over(results, tensors))
