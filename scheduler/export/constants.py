"""Move large constants to the checkpoint, which has no limit of 2 GiB as the graph has."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from attrs import evolve
from numpy.typing import NDArray

from devices.dtypes import RESOURCE
from devices.names import ANYWHERE
from devices.shapes import Shape
from scheduler.export.handles import Captured, Key, key_of
from scheduler.graph.editing import in_place_of
from scheduler.graph.graph import Graph, all_nodes, everywhere
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node
from scheduler.passes.colocate import REQUESTED
from scheduler.tracing.constant_arrays import have_same_contents

MAX_BYTES_IN_THE_GRAPH = 1 << 20
STORED_CONSTANT = re.compile(r"constant(_[0-9]+)+")  # The names that they have in a file.


def store_large_constants(
    graph: Graph, stored: dict[Hashable, Captured]
) -> tuple[Graph, dict[Key, Captured]]:
    """The graph with a read of a new variable for each, and those variables.

    `stored` has the variables of the file's other graphs, and gains this one's.
    """
    used = []
    for value in (node.attrs["value"] for node in all_nodes(graph) if node.op == "Const"):
        is_large = value.nbytes > MAX_BYTES_IN_THE_GRAPH and any(value.strides)
        if is_large and _memory(value) not in stored:
            # Each trace has its own copy of a writeable array that it captured.
            twins = (v for v in stored.values() if _is_copy(v.contents[0], value))
            stored[_memory(value)] = next(twins, None) or _variable(
                f"constant_{len(stored)}", value
            )
        if is_large:
            used.append(stored[_memory(value)])

    def with_reads(graph: Graph) -> Iterator[Node]:
        namer = Namer(graph.by_name)
        for node in graph.nodes:
            if node.op == "Const" and (variable := stored.get(_memory(node.attrs["value"]))):
                yield (handle := evolve(variable.handle, name=namer.fresh(f"{node.name}/handle")))
                inputs, dtype = [Output(handle.name)], node.dtypes[0]
                yield in_place_of(node, "ReadVariableOp", inputs, [RESOURCE], dtype=dtype)
            else:
                yield node

    graph = everywhere(graph, lambda graph: evolve(graph, nodes=tuple(with_reads(graph))))
    return graph, {key_of(variable.handle, ANYWHERE): variable for variable in used}


def _variable(name: str, value: NDArray[Any]) -> Captured:
    attrs = {"shared_name": name, "dtype": value.dtype, "shape": Shape(value.shape)}
    return Captured(
        make_node(name, "VarHandleOp", [], [], **attrs, **{REQUESTED: ANYWHERE}), (value,)
    )


def _is_copy(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    starts = (array.flat[:64] for array in (first, second))  # Most arrays differ at once.
    return have_same_contents(*starts) and have_same_contents(first, second)


def _memory(array: NDArray[Any]) -> Hashable:
    """Equal for two views of the same elements."""
    return array.ctypes.data, array.dtype, array.shape, array.strides
