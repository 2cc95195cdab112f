"""The runtime for blocking code. Each method waits for the background thread that it lives on."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import NDArray

from devices.device import Device
from devices.device_set import DeviceSet
from scheduler.api.instance import BlockingInstance
from scheduler.api.runtime import FunctionRuntime, K, Runtime, Saved, process_of
from scheduler.api.streams import BlockingBlocks, BlockingStream, Bridge
from scheduler.batching.settings import Batching
from scheduler.functions.function import Function, P, R
from scheduler.functions.model import Model
from scheduler.functions.variable import ModelVariable, Variables
from scheduler.passes.place import Placement
from scheduler.runtime.executable import Precision
from scheduler.runtime.mapping import DEFAULT_LIMIT
from scheduler.runtime.statistics import RuntimeStatistics

if TYPE_CHECKING:
    from scheduler.tracing.variable import Variable


class BlockingFunctionRuntime:
    """A `FunctionRuntime` whose methods are called without `await`."""

    def __init__(self, inner: FunctionRuntime, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge
        self.device = inner.device
        """The device that it instantiates for by default, or None for the device-less one."""

    def __repr__(self) -> str:
        return repr(self._inner)

    def instantiate(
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
    ) -> BlockingInstance[P, R]:
        """Compile a function, with the options of `FunctionRuntime.instantiate`."""
        named_examples |= {"target": target, "attrs": attrs, "placement": placement}
        named_examples |= {"jit": jit, "precision": precision}
        inner = self._bridge(
            partial(
                self._inner.instantiate, function, *examples, batching=batching, **named_examples
            )
        )
        process = process_of(self._inner)
        return BlockingInstance(process, inner.handle, function.name, self._bridge, inner._batcher)

    def run(self, function: Function[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Instantiate a function if need be, and call it."""
        inner = self._inner
        result: R = self._bridge(inner._run, function, args, kwargs, speculate=inner._speculate)
        return result

    def stream(
        self, function: Function[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> AbstractContextManager[BlockingStream[R]]:
        """Start a call that sends or receives, as `Runtime.stream` does, for a plain `with`."""
        return self._blocks(function).stream(args, kwargs)

    def map(
        self,
        function: Function[..., R] | BlockingInstance[..., R],
        items: Iterable[Any],
        *,
        limit: int = DEFAULT_LIMIT,
        ordered: bool = True,
    ) -> AbstractContextManager[Iterator[R]]:
        """Call a function on each item, as `Runtime.map` does, for a plain `with` and `for`."""
        if isinstance(function, BlockingInstance):
            return function.map(items, limit=limit, ordered=ordered)
        return self._blocks(function).map(items, limit, ordered)

    def _blocks(self, function: Function) -> BlockingBlocks:
        resolve = partial(self._inner._resolve, function)
        return BlockingBlocks(process_of(self._inner), self._bridge, resolve)


class BlockingRuntime(BlockingFunctionRuntime):
    """What `open_blocking_runtime` gives: a `Runtime` whose methods are called without `await`."""

    _inner: Runtime

    @property
    def devices(self) -> DeviceSet:
        """Its devices, in the order given. The first is the default target."""
        return self._inner.devices

    def statistics(self) -> RuntimeStatistics:
        """Report the queues, the runs in flight, and what each of those is waiting for."""
        return self._inner.statistics()

    def on(self, device: str | Device | None) -> BlockingFunctionRuntime:
        """Give a device's function runtime. With None, give the one that can only instantiate."""
        return BlockingFunctionRuntime(self._inner.on(device), self._bridge)

    @overload
    def read(self, variables: ModelVariable, /) -> NDArray[Any]: ...
    @overload
    def read(self, variables: Mapping[K, ModelVariable], /) -> dict[K, NDArray[Any]]: ...
    @overload
    def read(self, variables: Variables, /) -> Any: ...
    def read(self, variables: Variables, /) -> Any:
        """Give the value of a variable, or of each in a tree, as they are between two steps."""
        return self._outside_traces(self._inner.read, variables)

    def assign(self, variables: Variables, values: Any, /) -> None:
        """Set a variable, or each in a tree, in one step. `values` has the tree's structure."""
        self._outside_traces(self._inner.assign, variables, values)

    def save(
        self, saved: Saved, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any
    ) -> None:
        """Write a SavedModel of functions or variables, as `Runtime.save` does."""
        self._bridge(partial(self._inner.save, saved, path, *args, **kwargs))

    def restore(
        self, path: str | os.PathLike[str], variables: Variables, /, *, allow_extra: bool = False
    ) -> None:
        """Give a tree of variables the values in a SavedModel, as `Runtime.restore` does."""
        self._outside_traces(partial(self._inner.restore, allow_extra=allow_extra), path, variables)

    def unload(self, model: "Model | Variable") -> None:
        """Free a model's handles and its state. Calls in flight finish with what they have."""
        self._bridge(self._inner.unload, model)

    def _outside_traces(self, method: Callable[..., Any], *args: Any) -> Any:
        from scheduler.tracing.scope import final_refusal, this_thread

        if this_thread.scope is not None:
            raise final_refusal(
                "In a traced function, the runtime would read or write the variables once, and not "
                "at each call. Write variable.read() or variable.assign(value)."
            )
        return self._bridge(method, *args)
