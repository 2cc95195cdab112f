"""An instantiated function, as its user holds it."""

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic
from weakref import WeakKeyDictionary

from devices.errors import Code, Error
from rendezvous import NOTHING_YET
from scheduler.api.streams import BlockingBlocks, BlockingStream, Blocks, Bridge, Stream
from scheduler.compiler.fallbacks import Fallback
from scheduler.compiler.program import Program
from scheduler.functions.function import P, R
from scheduler.runtime.executable import Executable
from scheduler.runtime.mapping import DEFAULT_LIMIT
from scheduler.runtime.process import ProcessRuntime

if TYPE_CHECKING:
    from scheduler.batching.batcher import Batcher
    from scheduler.plans import Plan


class BaseInstance:
    """What can be read of an instance, with or without an event loop."""

    def __init__(
        self,
        process: ProcessRuntime,
        handle: int,
        name: str,
        bridge: Bridge,
        batcher: "Batcher | None" = None,
    ) -> None:
        self._process, self._name, self._bridge, self._batcher = process, name, bridge, batcher
        self._is_released = False
        self._plans: WeakKeyDictionary[Program, Plan] = WeakKeyDictionary()
        self.handle = handle
        """A number, shared by instances of one function that have the same options."""

    def __repr__(self) -> str:
        return f"<Instance of {self._name!r}, handle {self.handle}>"

    @property
    def source(self) -> str:
        """The Python that was generated for it in this process."""
        return program.module.source if (program := self._program) else ""

    @property
    def plan(self) -> "Plan":
        """Which node runs on which device and why. For a traced function, in its latest call."""
        from scheduler.plans.reading import plan_of

        if (program := self._program) is None:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{self._name!r} has no plan. A traced function has one after its first call, and "
                "none has one in the device-less function runtime.",
            )
        if program not in self._plans:
            self._plans[program] = plan_of(program, self._process.devices)
        return self._plans[program]

    @property
    def specialized_sources(self) -> list[str]:
        """The Python for what each native plan so far has left to NumPy."""
        environment = self._latest and self._latest.environment
        plans = (p for region in (environment.regions if environment else ()) for p in region.plans)
        return [plan.module.source if plan.module else "" for plan in plans]

    @property
    def fallbacks(self) -> list[Fallback]:
        """The nodes that the last call ran on NumPy and not as native code, and why."""
        return program.last_call.fallbacks if (program := self._program) else []

    @property
    def why_not_batched(self) -> str | None:
        """Why the latest call could not join a batch, or None if it could."""
        return self._batcher.refusal if self._batcher else "It was instantiated without `batching`."

    @property
    def _latest(self) -> Executable | None:
        return self._process.executable(self.handle).latest

    @property
    def _program(self) -> Program | None:
        return self._latest.program if self._latest else None

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        if self._batcher:
            return self._batcher.call(args, kwargs)
        return self._process.executable(self.handle).call(args, kwargs)

    def _speculate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._batcher:
            return NOTHING_YET
        return self._process.executable(self.handle).speculate(args, kwargs)

    def _resolve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Awaitable[Any]:
        return self._process.executable(self.handle).resolve(args, kwargs)

    async def _release(self) -> None:
        if self._is_released:
            raise Error(Code.NOT_FOUND, f"This reference to handle {self.handle} was released.")
        self._is_released = True
        await self._process.release(self.handle)


class Instance(BaseInstance, Generic[P, R]):
    """An instantiated function, which is called by awaiting it. It is a reference to a handle."""

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the function. Cancelling this cancels the run, and leaves nothing of it."""
        result: R = await self._bridge(self._call, args, kwargs, speculate=self._speculate)
        return result

    def stream(
        self, /, *args: P.args, **kwargs: P.kwargs
    ) -> AbstractAsyncContextManager[Stream[R]]:
        """Start a call that sends or receives, as `Runtime.stream` does."""
        return Blocks(self._process, self._bridge, self._resolve).stream(args, kwargs)

    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        limit: int = DEFAULT_LIMIT,
        ordered: bool = True,
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        """Call the function on each item, as `Runtime.map` does."""
        return Blocks(self._process, self._bridge, self._resolve, self._batcher).map(
            items, limit, ordered
        )

    async def release(self) -> None:
        """Drop this reference. The handle goes with its last one; calls in flight finish."""
        await self._bridge(self._release)


class BlockingInstance(BaseInstance, Generic[P, R]):
    """An `Instance` of a blocking runtime, which is called without `await`."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the function. Ctrl-C cancels the run."""
        result: R = self._bridge(self._call, args, kwargs, speculate=self._speculate)
        return result

    def stream(
        self, /, *args: P.args, **kwargs: P.kwargs
    ) -> AbstractContextManager[BlockingStream[R]]:
        """Start a call that sends or receives, as `Runtime.stream` does."""
        return BlockingBlocks(self._process, self._bridge, self._resolve).stream(args, kwargs)

    def map(
        self, items: Iterable[Any], *, limit: int = DEFAULT_LIMIT, ordered: bool = True
    ) -> AbstractContextManager[Iterator[R]]:
        """Call the function on each item, as `Runtime.map` does."""
        return BlockingBlocks(self._process, self._bridge, self._resolve, self._batcher).map(
            items, limit, ordered
        )

    def release(self) -> None:
        """Drop this reference. The handle goes with its last one; calls in flight finish."""
        self._bridge(self._release)
