"""Read the values that a runtime's variables and tables have between two steps.

They stand for all that a model's restore op, init op and assets would have done.
"""

from collections.abc import Iterable, Mapping, Sequence

from devices.dtypes import ARRAYS, STRING
from devices.kernels.table_kinds import FixedTable, LookupTable
from devices.kernels.variables import Variable
from scheduler.export.edits import refusal
from scheduler.export.handles import Captured, Key
from scheduler.functions.model import Model
from scheduler.graph.nodes import Node
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.visits import look_at


async def take_snapshot(
    runtime: ProcessRuntime, models: Iterable[Model], handles: Mapping[Key, Node]
) -> dict[Key, Captured]:
    """Capture each handle's resource, restoring models if need be. Aliases share an entry."""
    nodes = [*handles.values()]
    captured = await look_at(runtime, models, nodes, lambda found: _capture_all(found, nodes))
    return dict(zip(handles, captured, strict=True))


def _capture_all(
    variables: Sequence[Variable | LookupTable], handles: Iterable[Node]
) -> list[Captured]:
    captured: dict[Variable | LookupTable, Captured] = {}
    for variable, handle in zip(variables, handles, strict=True):
        if variable not in captured:
            captured[variable] = _capture(variable, handle)
    return [captured[variable] for variable in variables]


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
