"""Read the values that a runtime's variables and tables have between two steps.

They stand for all that a model's restore op, init op and assets would have done.
"""

from collections.abc import Hashable, Iterable, Mapping

from attrs import evolve

from devices.dtypes import ARRAYS, STRING
from devices.kernels.table_kinds import FixedTable, LookupTable
from devices.kernels.variables import Variable
from devices.locks import with_locks
from devices.names import DeviceSpec
from scheduler.export.edits import refusal
from scheduler.export.handles import Captured, Key
from scheduler.functions.function import Concrete, Function, by_position
from scheduler.graph.attributes import Attrs
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.graph import Body
from scheduler.graph.nodes import Node, Output
from scheduler.runtime.executable import Request
from scheduler.runtime.process import ProcessRuntime


async def take_snapshot(
    runtime: ProcessRuntime, host: DeviceSpec, function: Function, handles: Mapping[Key, Node]
) -> dict[Key, Captured]:
    """Capture each handle's resource, restoring models if need be. Aliases share an entry."""
    if not handles:
        return {}
    reference = await runtime.delegate(Request(_Handles(function, handles), {}, host))
    try:
        variables = [handle.item() for handle in await runtime.executable(reference).call((), {})]
        async with runtime.runs.isolation.reading():
            if runtime.workers:
                variables = [*await runtime.workers.copies(variables)]
            # A variable is copied only by its next write.
            captured = with_locks(variables, _capture_all, variables, handles.values())
    finally:
        await runtime.drop(reference)
    return {key: captured[variable] for key, variable in zip(handles, variables, strict=True)}


def _capture_all(
    variables: Iterable[Variable | LookupTable], handles: Iterable[Node]
) -> dict[Variable | LookupTable, Captured]:
    captured: dict[Variable | LookupTable, Captured] = {}
    for variable, handle in zip(variables, handles, strict=True):
        if variable not in captured:
            captured[variable] = _capture(variable, handle)
    return captured


def _capture(variable: Variable | LookupTable, handle: Node) -> Captured:
    if isinstance(variable, LookupTable):
        is_unfilled = isinstance(variable, FixedTable) and not variable.is_filled
        return Captured(handle, () if is_unfilled else variable.seen().export())
    if not variable.is_initialized:
        return Captured(handle)
    value = variable.read(keep=False)
    if value.dtype not in ARRAYS:
        raise refusal(handle, f"The {variable} holds no array, so its value can't be exported.")
    if value.dtype == STRING and not _paths_given_to(handle).isdisjoint(value.flat):
        raise refusal(
            handle,
            f"The {variable} holds the path of an asset in the model's folder, which an export "
            "leaves behind. Feed what is read from the file as an input instead.",
        )
    return Captured(handle, (value,))


def _paths_given_to(handle: Node) -> set[bytes]:
    model = handle.origin and handle.origin.model
    steps = model.setup if model and model.folder else ()
    return {path.item() for step in steps for path in step.feeds.values()}


class _Handles(Function):
    """Returns another function's handles, so that the runtime says which variable each names."""

    def __init__(self, function: Function, handles: Mapping[Key, Node]) -> None:
        self.name, self.models = function.name, function.models
        self._function = function
        self._handles = handles

    @property
    def identity(self) -> Hashable:
        return self

    @property
    def size(self) -> int:
        return self._function.size

    def concrete(self, attrs: Attrs) -> Concrete:
        builder = GraphBuilder(self.name)
        nodes = [builder.add(evolve(node, colocate_with=())) for node in self._handles.values()]
        graph = builder.finish([Output(node.name) for node in nodes])
        return Concrete(Body.of(graph), by_position(self.name, ()), tuple)
