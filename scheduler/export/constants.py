"""Move large constants to the checkpoint, which has no limit of 2 GiB as the graph has."""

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

MAX_BYTES_IN_THE_GRAPH = 1 << 20


def store_large_constants(graph: Graph) -> tuple[Graph, dict[Key, Captured]]:
    """The graph with a read of a new variable for each, and those variables."""
    stored: dict[Hashable, Captured] = {}
    for value in (node.attrs["value"] for node in all_nodes(graph) if node.op == "Const"):
        is_large = value.nbytes > MAX_BYTES_IN_THE_GRAPH and any(value.strides)
        if is_large and _memory(value) not in stored:
            name = f"constant_{len(stored)}"
            attrs = {"shared_name": name, "dtype": value.dtype, "shape": Shape(value.shape)}
            handle = make_node(name, "VarHandleOp", [], [], **attrs, **{REQUESTED: ANYWHERE})
            stored[_memory(value)] = Captured(handle, (value,))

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
    return graph, {key_of(variable.handle, ANYWHERE): variable for variable in stored.values()}


def _memory(array: NDArray[Any]) -> Hashable:
    """Equal for two views of the same elements."""
    return array.ctypes.data, array.dtype, array.shape, array.strides
