"""Find what would keep a loaded function from running, short of calling it."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import trio

from devices.errors import Error
from devices.kernels.table_kinds import FixedTable
from devices.kernels.variables import ANONYMOUS, Variable
from scheduler.formats.saved_models import VARIABLE_OPS
from scheduler.functions.model_function import ModelFunction
from scheduler.functions.whole_graph import as_resource_handle
from scheduler.graph.graph import Graph, reachable
from scheduler.graph.nodes import Node
from scheduler.graph.traversal import readers_of
from scheduler.passes.colocate import resource_name
from scheduler.runtime.executable import Executable, Request
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.visits import look_at
from scheduler.text import listed

MAX_SECONDS = 120  # An init op may loop for ever.

_TABLES = ("HashTable", "HashTableV2")
_ASSIGNMENTS = {"Assign", "AssignVariableOp"}
# How the names of the ops begin that show that a function expects state with no value.
_EXPECT_NO_VALUE = ("InitializeTable", "LookupTableImport", "IsVariableInit", "VarIsInit")


class Readiness:
    """Checks the functions of one model, on a runtime of their own."""

    def __init__(self, process: ProcessRuntime) -> None:
        self._process = process
        self._has_timed_out = False

    async def problem_of(self, function: ModelFunction) -> str | None:
        """Instantiate a function, which sets up its model, and look for state that has no value."""
        if self._has_timed_out:  # The others would most likely wait for the same init op.
            return "It was not checked, since an earlier check took too long."
        with trio.move_on_after(MAX_SECONDS):
            try:
                empty = await self._without_values(function)
            except Error as error:
                return str(error)
            return f"Nothing has given a value to {listed(empty)}." if empty else None
        self._has_timed_out = True
        return f"It was not ready to be called after {MAX_SECONDS} s."

    async def _without_values(self, function: ModelFunction) -> list[str]:
        request = Request(function, {}, self._process.devices.default.name, jit=False)
        held = self._process.held_for_run
        executable = held.find(request.key) or await held.add(request)
        assert isinstance(executable, Executable)
        unique: dict[Hashable, Node] = {
            (resource_name(handle), handle.device): handle
            for graph in reachable(executable.concrete.body.graph)
            for handle in _needing_values(graph)
        }
        handles = [*unique.values()]

        def empty(resources: Sequence[Any]) -> list[str]:
            pairs = zip(handles, resources, strict=True)
            return [h.attrs["shared_name"] or h.name for h, found in pairs if _is_empty(found)]

        return await look_at(self._process, function.models, handles, empty)


def _needing_values(graph: Graph) -> Iterator[Node]:
    """A handle for each variable and table that a graph uses, other than to initialize it."""
    readers = readers_of(graph.nodes)
    for node in graph.nodes:
        if node.op in (*VARIABLE_OPS, *_TABLES) and node.attrs["shared_name"] != ANONYMOUS:
            ops = {reader.op for reader in readers[node.name]}
            if ops - _ASSIGNMENTS and not any(op.startswith(_EXPECT_NO_VALUE) for op in ops):
                yield node if node.op in _TABLES else as_resource_handle(node)


def _is_empty(resource: object) -> bool:
    if isinstance(resource, FixedTable):
        return not resource.is_filled
    return isinstance(resource, Variable) and not resource.is_initialized
