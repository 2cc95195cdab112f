"""What a handle stands for: a function, ready to be called on some device."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from attrs import frozen

from devices.errors import invalid
from devices.names import DeviceSpec
from rendezvous import NOTHING_YET
from scheduler.compiler.program import Program
from scheduler.functions.function import Concrete, Function
from scheduler.functions.values import hand_over
from scheduler.graph.attributes import Attrs, fingerprint
from scheduler.graph.definitions import ModelDef
from scheduler.passes.place import Placement

Execute = Callable[[Sequence[Any]], Awaitable[Sequence[Any]]]  # Flat tensors, in and out.
Precision: TypeAlias = Literal["int8"] | None

if TYPE_CHECKING:
    from scheduler.runtime.environment import Environment


def check_precision(precision: object, jit: bool) -> None:
    if precision is not None and not (isinstance(precision, str) and precision == "int8"):
        raise invalid(f"precision must be 'int8' or None, not {precision!r:.80}.")
    if precision and not jit:
        raise invalid("The precision 'int8' needs native code, which has been turned off (jit).")


@frozen(eq=False)
class Request:
    """An instantiation that is asked for. Requests with one key share one handle."""

    function: Function
    attrs: Attrs
    target: DeviceSpec | None  # A full name, or None for the device-less function runtime.
    placement: Placement | None = None
    jit: bool = True
    precision: Precision = None

    @property
    def key(self) -> Hashable:
        return self.key_for(self.function)

    def key_for(self, function: Function) -> Hashable:
        attrs = fingerprint(self.attrs) if self.attrs else None
        return function.identity, attrs, self.target, self.placement, self.jit, self.precision


@frozen(eq=False)
class Executable:
    """A compiled function, with the conversions of its arguments and results."""

    function: Function
    concrete: Concrete
    execute: Execute
    models: frozenset[ModelDef]  # Unloading any of these removes it.
    program: Program | None = None  # The device-less function runtime compiles none.
    environment: "Environment | None" = None  # A RemoteCall's function has none of its own.
    execute_at_once: Callable[[Sequence[Any]], Sequence[Any] | None] = lambda _: None

    @property
    def latest(self) -> "Executable":
        return self

    async def free(self) -> None:
        """Release the handles of its RemoteCalls. What else it has goes with its last call."""
        if self.environment:
            await self.environment.free()

    async def resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple["Executable", list[Any]]:
        """The executable that serves a call, and its flat tensors."""
        return self, self.concrete.flatten(args, kwargs)

    async def executable_for(self, function: Function) -> "Executable":
        return self

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        return self.call_flat(self.concrete.flatten(args, kwargs))

    @property
    def was_quick(self) -> bool:
        return self.program is not None and self.program.last_call.was_quick

    def speculate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Give a quick call's result without trio, or else NOTHING_YET. See `speculation`."""
        if not self.was_quick:
            return NOTHING_YET
        return self.speculate_flat(self.concrete.flatten(args, kwargs))

    def speculate_flat(self, tensors: Sequence[Any]) -> Any:
        if (results := self.execute_at_once(tensors)) is None:
            return NOTHING_YET
        return self.concrete.unflatten(hand_over(results, tensors))

    async def call_flat(self, tensors: Sequence[Any]) -> Any:
        results = await self.execute(tensors)
        return self.concrete.unflatten(hand_over(results, tensors))
