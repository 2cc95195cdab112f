"""Find what would keep a loaded function from running, short of calling it."""

from collections.abc import Sequence
from typing import Any

import trio

from devices.errors import Error
from devices.kernels.table_kinds import FixedTable
from devices.kernels.variables import Variable
from scheduler.formats.saved_models import VARIABLE_OPS
from scheduler.functions.model_function import ModelFunction
from scheduler.passes.colocate import REQUESTED, resource_name
from scheduler.runtime.executable import Executable, Request
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.visits import look_at
from scheduler.text import listed

MAX_SECONDS = 120  # An init op may loop for ever.


async def find_problem(process: ProcessRuntime, function: ModelFunction) -> str | None:
    """Instantiate a function, which sets up its model, and look for state that has no value."""
    with trio.move_on_after(MAX_SECONDS):
        try:
            request = Request(function, {}, process.devices.default.name, jit=False)
            held = process.held_for_run
            executable = held.find(request.key) or await held.add(request)
            assert isinstance(executable, Executable)
            empty = await _without_values(process, function, executable)
        except Error as error:
            return str(error)
        return f"Nothing has given a value to {listed(empty)}." if empty else None
    return f"It was not ready to be called after {MAX_SECONDS} s."


async def _without_values(
    process: ProcessRuntime, function: ModelFunction, executable: Executable
) -> list[str]:
    nodes = executable.concrete.body.graph.nodes
    used = {(resource_name(n), n.attrs.get(REQUESTED)) for n in nodes if n.op in VARIABLE_OPS}
    variables = function.model.graph.variable_handles.items()
    handles = {name: h for name, h in variables if (resource_name(h), h.attrs[REQUESTED]) in used}
    handles |= {node.name: node for node in nodes if node.op == "HashTableV2"}

    def empty(resources: Sequence[Any]) -> list[str]:
        return [name for name, found in zip(handles, resources, strict=True) if _is_empty(found)]

    return await look_at(process, function.models, [*handles.values()], empty)


def _is_empty(resource: object) -> bool:
    if isinstance(resource, FixedTable):
        return not resource.is_filled
    return isinstance(resource, Variable) and not resource.is_initialized
