"""Read and write a runtime's variables from outside any function of the user's.

A *visit* is a small function, made here, that is compiled and run as any other is. So it restores
its models, finds each resource on whatever device or worker has it, and is one step. But it is
nobody's first use: a variable that was restored before training still goes where training asks.
"""

from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import trio
from attrs import evolve
from numpy.typing import NDArray

from devices.locks import with_locks
from scheduler.functions.function import Concrete, Function, by_position
from scheduler.functions.model import Model
from scheduler.functions.variable import ModelVariable
from scheduler.graph.attributes import Attrs
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.graph import Body
from scheduler.graph.nodes import Node, Output
from scheduler.runtime.executable import Executable, Request

if TYPE_CHECKING:
    from scheduler.runtime.process import ProcessRuntime

R = TypeVar("R")


async def read(process: "ProcessRuntime", variables: Sequence[ModelVariable]) -> list[NDArray[Any]]:
    """Give the variables' own read-only arrays. A variable is copied only by its next write."""

    def values(resources: Sequence[Any]) -> list[NDArray[Any]]:
        return [resource.read(keep=False) for resource in resources]

    models, handles = [v.model for v in variables], [v.handle for v in variables]
    return await look_at(process, models, handles, values, is_repeated=True)


async def assign(process: "ProcessRuntime", values: Mapping[ModelVariable, NDArray[Any]]) -> None:
    """Give variables these values, which have been checked: all in one step, or none."""
    visit = _Assign([v.model for v in values], [v.handle for v in values])
    async with _compiled(process, visit, is_repeated=True) as executable:
        await executable.execute([*values.values()])


async def look_at(
    process: "ProcessRuntime",
    models: Iterable[Model],
    handles: Sequence[Node],
    look: Callable[[Sequence[Any]], R],
    *,
    is_repeated: bool = False,
) -> R:
    """Call `look` on the handles' variables and tables, as they are between two steps."""
    async with _compiled(process, _Handles(models, handles), is_repeated) as executable:
        resources = await executable.execute(())
        async with process.runs.isolation.reading():
            if process.workers:
                resources = await process.workers.copies(resources)
            return with_locks(resources, look, resources)


@asynccontextmanager
async def _compiled(
    process: "ProcessRuntime", visit: "_Visit", is_repeated: bool
) -> AsyncIterator[Executable]:
    """Compile a visit, and keep its resources in place. One that may be repeated stays compiled."""
    process.runs.require_open()
    await trio.lowlevel.checkpoint_if_cancelled()
    with ExitStack() as stack:
        states = [process.builder.state_of(model.definition) for model in visit.models]
        visit.layout = tuple(stack.enter_context(state.visited()) for state in states)
        request = Request(visit, {}, process.devices.default.name, jit=False)
        held = process.held_for_run
        executable = held.find(request.key) or await held.add(request)
        assert isinstance(executable, Executable)
        try:
            yield executable
        finally:
            if not is_repeated and (handle := process.handles.find(request.key)) is not None:
                await held.drop(handle)


class _Visit(Function):
    is_visit = True
    layout: Hashable = None  # Once a resource has moved, the code for its old device is useless.

    def __init__(self, models: Iterable[Model], handles: Sequence[Node]) -> None:
        self.models, self._handles = tuple(dict.fromkeys(models)), tuple(handles)

    @property
    def identity(self) -> Hashable:
        return self.name, self._handles, self.layout

    @property
    def size(self) -> int:
        return 3 * len(self._handles)

    def concrete(self, attrs: Attrs) -> Concrete:
        return Concrete(self._body(GraphBuilder(self.name)), by_position(self.name, ()), tuple)

    def _body(self, builder: GraphBuilder) -> Body:
        raise NotImplementedError

    def _add_handles(self, builder: GraphBuilder) -> list[Output]:
        return [Output(builder.add(evolve(node, colocate_with=())).name) for node in self._handles]


class _Handles(_Visit):
    """Returns the handles, so that the runtime says which resource each names."""

    name = "read"

    def _body(self, builder: GraphBuilder) -> Body:
        return Body.of(builder.finish(self._add_handles(builder)))


class _Assign(_Visit):
    name = "assign"

    def _body(self, builder: GraphBuilder) -> Body:
        values = [builder.parameter("value", node.attrs["dtype"]) for node in self._handles]
        pairs = zip(self._add_handles(builder), values, strict=True)
        return Body.of(builder.finish([], [builder.op("AssignVariableOp", p).name for p in pairs]))
