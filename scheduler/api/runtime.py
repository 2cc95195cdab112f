"""The runtime and its function runtimes, as async code sees them."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import trio
from numpy.typing import NDArray

from devices.device import Device
from devices.device_set import DeviceSet, spec_of
from devices.errors import invalid
from rendezvous import NOTHING_YET
from scheduler.api.instance import Instance
from scheduler.api.streams import Blocks, Bridge, Stream
from scheduler.batching.settings import Batching
from scheduler.functions.function import Function, P, Polymorphic, R
from scheduler.functions.model import Model
from scheduler.functions.variable import ModelVariable, Variables
from scheduler.passes.place import AUTO, Placement
from scheduler.runtime.executable import Executable, Precision, Request, check_precision
from scheduler.runtime.mapping import DEFAULT_LIMIT
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.specializations import Specializations
from scheduler.runtime.statistics import RuntimeStatistics

if TYPE_CHECKING:
    from scheduler.tracing.variable import Variable

K = TypeVar("K")
Saved: TypeAlias = (
    Function[..., Any]
    | ModelVariable
    | Sequence["Variables"]
    | Mapping[Any, "Function | tuple[Any, ...] | Variables"]
)


class FunctionRuntime:
    """One device's function runtime. It passes other targets to their own function runtimes."""

    def __init__(self, process: ProcessRuntime, device: Device | None, bridge: Bridge) -> None:
        self._process, self._bridge = process, bridge
        self._name = device.name if device else None
        self.device = device
        """The device that it instantiates for by default, or None for the device-less one."""

    def __repr__(self) -> str:
        return f"<FunctionRuntime on {self._name or 'no device'}>"

    async def instantiate(
        self,
        function: Function[P, R],
        *examples: Any,
        target: str | Device | None = None,
        attrs: Mapping[str, Any] | None = None,
        placement: Placement | None = None,
        jit: bool = True,
        precision: Precision = None,
        batching: Batching | None = None,
        **named_examples: Any,
    ) -> Instance[P, R]:
        """Compile a function, unless that is done, and restore the state that it needs.

        Examples, or `Spec`s in their place, fix a traced function's types. `target` is the device
        that takes the call, read relative to this one. `attrs` binds a library function's
        placeholders. `placement` is `"auto"`, or a function from a node to a device or None.
        Without `jit`, every op runs on NumPy. With `precision="int8"`, large weights are quantized,
        which is quicker and less exact. With `batching`, concurrent calls are joined along their
        first axis, if the function is shown to treat rows apart.
        """
        if not isinstance(batching, Batching | None):
            raise invalid(f"batching must be a scheduler.Batching, not {batching!r:.80}.")
        options = target, attrs, placement, jit, precision
        handle = await self._bridge(self._instantiate, function, examples, named_examples, *options)
        batcher = None
        if batching:
            from scheduler.batching.batcher import Batcher

            batcher = Batcher(self._process, handle, batching)
        return Instance(self._process, handle, function.name, self._bridge, batcher)

    async def run(self, function: Function[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Instantiate a function if need be, and call it. The latest handles are kept."""
        result: R = await self._bridge(self._run, function, args, kwargs, speculate=self._speculate)
        return result

    def stream(
        self, function: Function[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> AbstractAsyncContextManager[Stream[R]]:
        """Start a call of a function that uses `scheduler.send` or `recv`, for `async with`.

        Leaving the block cancels the run, if it has not ended.
        """
        resolve = partial(self._resolve, function)
        return Blocks(self._process, self._bridge, resolve).stream(args, kwargs)

    def map(
        self,
        function: Function[..., R] | Instance[..., R],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        limit: int = DEFAULT_LIMIT,
        ordered: bool = True,
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        """Call a function on each item. `async with` gives the results, for `async for`.

        An item is the argument, or a tuple or a dict of them. At most `limit` are read ahead of the
        results, which come as they are ready unless `ordered`. Leaving the block cancels the rest.
        """
        if isinstance(function, Instance):
            return function.map(items, limit=limit, ordered=ordered)
        resolve = partial(self._resolve, _as_function(function))
        return Blocks(self._process, self._bridge, resolve).map(items, limit, ordered)

    async def _instantiate(
        self,
        function: Function,
        examples: Sequence[Any],
        named_examples: Mapping[str, Any],
        target: str | Device | None,
        attrs: Mapping[str, Any] | None,
        placement: Placement | None,
        jit: bool,
        precision: Precision,
    ) -> int:
        check_precision(precision, jit)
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
        attrs = _as_function(function).checked_attrs(attrs or {})
        process, own = self._process, self._name
        wanted = own and (own if target is None else process.devices.require(spec_of(target), own))
        await trio.lowlevel.checkpoint()
        handle = await process.on[own].instantiate(
            Request(function, attrs, wanted, placement, bool(jit), precision)
        )
        if isinstance(specializations := process.handles[handle], Specializations):
            try:
                await specializations.prepare()
            except BaseException:
                await process.drop(handle)
                raise
        return handle

    async def _run(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        executable, tensors = await self._resolve(function, args, kwargs)
        return await executable.call_flat(tensors)

    def _speculate(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._process.runs.require_open()
        executable = self._process.held_for_run.find(self._request(function, args).key)
        return executable.speculate(args, kwargs) if executable else NOTHING_YET

    async def _resolve(
        self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Executable, list[Any]]:
        request, held = self._request(function, args), self._process.held_for_run
        executable = held.find(request.key) or await held.add(request)
        return await executable.resolve(args, kwargs)

    def _request(self, function: Function, args: Sequence[Any]) -> Request:
        attrs = _as_function(function).checked_attrs(function.implied_attrs(args))
        return Request(function, attrs, self._name)


class Runtime(FunctionRuntime):
    """What `open_runtime` gives. Its own `instantiate` and `run` are its first device's."""

    def __init__(self, process: ProcessRuntime, bridge: Bridge) -> None:
        super().__init__(process, process.devices.default, bridge)

    def __repr__(self) -> str:
        return f"<Runtime on {', '.join(str(device.name) for device in self.devices)}>"

    @property
    def devices(self) -> DeviceSet:
        """Its devices, in the order given. The first is the default target."""
        return self._process.devices

    def statistics(self) -> RuntimeStatistics:
        """Report the queues, the runs in flight, and what each of those is waiting for."""
        return self._process.statistics()

    def on(self, device: str | Device | None) -> FunctionRuntime:
        """Give a device's function runtime. With None, give the one that can only instantiate."""
        devices = self.devices
        found = None if device is None else devices.require(spec_of(device), devices.default.name)
        return FunctionRuntime(self._process, devices[found] if found else None, self._bridge)

    @overload
    async def read(self, variables: ModelVariable, /) -> NDArray[Any]: ...
    @overload
    async def read(self, variables: Mapping[K, ModelVariable], /) -> dict[K, NDArray[Any]]: ...
    @overload
    async def read(self, variables: Variables, /) -> Any: ...
    async def read(self, variables: Variables, /) -> Any:
        """Give the value of a variable, or of each in a tree, as they are between two steps."""
        return await self._bridge(self._read, variables)

    async def assign(self, variables: Variables, values: Any, /) -> None:
        """Set a variable, or each in a tree, in one step. `values` has the tree's structure."""
        await self._bridge(self._assign, variables, values)

    async def save(
        self, saved: Saved, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any
    ) -> None:
        """Write a SavedModel of a function, with the values that its variables have here now.

        The arguments are examples, which fix a traced function's types. A Spec in place of one
        can leave sizes open. For several signatures, give `{name: (function, *examples)}`. A tree
        of variables can stand alone, or be among that dict's entries.
        """
        await self._bridge(self._save, saved, path, args, kwargs)

    async def restore(
        self, path: str | os.PathLike[str], variables: Variables, /, *, allow_extra: bool = False
    ) -> None:
        """Give a tree of variables the values in a SavedModel: all in one step, or none.

        Each is found by its key in the tree, or else by its name. The save must have no others,
        unless `allow_extra` is true.
        """
        await self._bridge(self._restore, path, variables, allow_extra)

    async def unload(self, model: "Model | Variable") -> None:
        """Free a model's handles and its state. Calls in flight finish with what they have."""
        await self._bridge(self._unload, model)

    async def _read(self, variables: Variables) -> Any:
        from scheduler.runtime.visits import read
        from scheduler.tracing.variable_trees import VariableTree

        tree = VariableTree.of(variables, "read")
        return tree.filled_with(value.copy() for value in await read(self._process, tree.leaves))

    async def _assign(self, variables: Variables, values: Any) -> None:
        from scheduler.runtime.visits import assign
        from scheduler.tracing.variable_trees import VariableTree

        await assign(self._process, VariableTree.of(variables, "assign").accept(values))

    async def _restore(self, *arguments: Any) -> None:
        from scheduler.export.restoring import restore

        await restore(self._process, *arguments)

    async def _save(self, *arguments: Any) -> None:
        from scheduler.export.saving import save

        await save(self._process, *arguments)

    async def _unload(self, model: "Model | Variable") -> None:
        from scheduler.tracing.variable import Variable

        model = model.model if isinstance(model, Variable) else model
        if not isinstance(model, Model):
            raise invalid(
                f"unload() takes what scheduler.load() returned, or a Variable, not {model!r:.80}."
            )
        await self._process.unload(model.definition)


def process_of(runtime: FunctionRuntime) -> ProcessRuntime:
    """The process runtime behind a public one, for the packages that build on it."""
    return runtime._process


def _as_function(given: object) -> Function:
    if not isinstance(given, Function):
        raise invalid(
            f"{given!r:.80} is not a function that a runtime can run. Take one from "
            "model.signatures, model.subgraph() or model.library, or use @scheduler.function."
        )
    return given
