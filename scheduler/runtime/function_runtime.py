"""One device's view of the runtime, and the callable that instantiating gives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import trio

from devices.device import Device
from devices.errors import Code, Error, invalid
from scheduler.compiler.fallbacks import Fallback
from scheduler.functions.function import Function, Polymorphic
from scheduler.passes.place import AUTO, Placement
from scheduler.runtime.executable import Compiled, Request
from scheduler.runtime.variants import Variants

if TYPE_CHECKING:
    from scheduler.plans import Plan
    from scheduler.runtime.process import Runtime


class Instance:
    """An instantiated function. It holds one reference to its handle."""

    def __init__(self, process: "Runtime", handle: int, name: str) -> None:
        self._process = process
        self._name = name
        self._is_released = False
        self._plans: WeakKeyDictionary[Compiled, Plan] = WeakKeyDictionary()
        self.handle = handle

    def __repr__(self) -> str:
        return f"<Instance of {self._name!r}, handle {self.handle}>"

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._process.executable(self.handle).call(args, kwargs)

    async def release(self) -> None:
        """Drop this reference. The handle goes with its last one; calls in flight finish."""
        if self._is_released:
            raise Error(Code.NOT_FOUND, f"This reference to handle {self.handle} was released.")
        self._is_released = True
        await self._process.release(self.handle)

    @property
    def source(self) -> str:
        """The Python that was generated for it in this process."""
        compiled = self._process.executable(self.handle).compiled
        return compiled.program.module.source if compiled else ""

    @property
    def plan(self) -> "Plan":
        """Which node runs on which device and why. For a traced function, in its latest call."""
        from scheduler.plans.reading import plan_of

        compiled = self._process.executable(self.handle).compiled
        if compiled is None:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{self._name!r} has no plan. A traced function has one after its first call, and "
                "none has one in the device-less function runtime.",
            )
        if compiled not in self._plans:
            self._plans[compiled] = plan_of(compiled.program, self._process.devices)
        return self._plans[compiled]

    @property
    def specialized_sources(self) -> list[str]:
        """The Python for what each native plan so far has left to NumPy."""
        compiled = self._process.executable(self.handle).compiled
        plans = (plan for region in (compiled.regions if compiled else ()) for plan in region.plans)
        return [plan.module.source if plan.module else "" for plan in plans]

    @property
    def fallbacks(self) -> list[Fallback]:
        """The nodes that the last call ran on NumPy and not as native code, and why."""
        compiled = self._process.executable(self.handle).compiled
        return compiled.program.last_call.fallbacks if compiled else []


class FunctionRuntime:
    """Instantiates for its own device, and passes other targets to the process runtime.

    The one with no device takes every target for its own, and can't run what it instantiates.
    """

    def __init__(self, process: "Runtime", device: Device | None) -> None:
        self._process = process
        self.device = device

    def __repr__(self) -> str:
        return f"<FunctionRuntime on {self.device.name if self.device else 'no device'}>"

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
        """Compile `function` for `target`, which is read relative to this device, unless done.

        Examples fix a traced function's types, and a Spec in place of one can leave sizes open.
        """
        if isinstance(function, Polymorphic) and (examples or named_examples):
            function = function.for_examples(examples, named_examples)
        elif examples or named_examples:
            given = f"the keyword {next(iter(named_examples))!r}" if named_examples else "examples"
            name = _as_function(function).name
            raise invalid(f"Only a traced function takes examples, but {name!r} was given {given}.")
        is_auto = isinstance(placement, str) and placement == AUTO
        if not (placement is None or is_auto or callable(placement)):
            raise invalid(
                f"placement must be a function from a node to a device's name, or {AUTO!r}, "
                f"not {placement!r:.80}."
            )
        request = self._request(function, attrs or {}, target, placement, bool(jit))
        await trio.lowlevel.checkpoint()
        handle = await self.acquire(request)
        if isinstance(variants := self._process.handles[handle], Variants):
            try:
                await variants.prepare()
            except BaseException:
                await self._process.drop(handle)
                raise
        return Instance(self._process, handle, function.name)

    async def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` on this device. The runtime keeps the handles that this used last."""
        request = self._request(function, _as_function(function).implied_attrs(args))
        held = self._process.held_for_run
        executable = held.find(request.key) or await held.add(request)
        return await executable.call(args, kwargs)

    async def acquire(self, request: Request) -> int:
        """A new reference to the request's handle."""
        builder = self._process.builder
        if self.device is None:
            return await self._process.register(request, builder.for_no_device)
        if request.target == self.device.name:
            return await self._process.register(request, builder.for_device)
        return await self._process.delegate(request)

    def _request(
        self,
        function: Function,
        attrs: Mapping[str, Any],
        target: str | Device | None = None,
        placement: Placement | None = None,
        jit: bool = True,
    ) -> Request:
        attrs = _as_function(function).checked_attrs(attrs)
        name = self.device.name if self.device else None
        if name and target is not None:
            name = self._process.resolve(target, name)
        return Request(function, attrs, name, placement, jit)


def _as_function(given: object) -> Function:
    if not isinstance(given, Function):
        raise invalid(
            f"{given!r:.80} is not a function that a runtime can run. Take one from "
            "model.signatures, model.subgraph() or model.library, or use @scheduler.function."
        )
    return given
