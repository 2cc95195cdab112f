"""A direct way to call a function that only reads its weights and runs one native program.

Most networks are such. A small one takes less time than a run's strand, rendezvous and generated
code do, so a speculative call of it goes straight to the program that an earlier run has bound.
"""

from collections.abc import Callable, Sequence
from typing import Any

from devices.kernels import Context
from devices.weights import Weight
from scheduler.compiler.picking import Pick, picker
from scheduler.compiler.stages import NativeRegion
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN, is_constant
from scheduler.ops.regions import REGION
from scheduler.ops.weights import DERIVE, READ_WEIGHT
from scheduler.passes.colocate import is_handle
from scheduler.passes.deadness import possibly_dead


class Shortcut:
    def __init__(self, graph: Graph, region: Node, context: Callable[[Node], Context]) -> None:
        """Raise KeyError if a value comes from anywhere else than such a function's do."""
        reads = [node for node in graph.nodes if node.schema is READ_WEIGHT]
        derived = [node for node in graph.nodes if node.schema is DERIVE]
        handles = {node.outputs[0]: node for node in graph.nodes if is_handle(node)}
        values = [*map(Output, graph.parameters), *(v for n in reads + derived for v in n.outputs)]
        self._reads = [(context(handles[read.inputs[0]]), read.dtypes[0]) for read in reads]
        self._derived = [(n.attrs["derivation"], _picker(values, n.inputs, graph)) for n in derived]
        self._region: NativeRegion = region.attrs["native"]
        self._inputs = _picker(values, region.inputs, graph)
        self._results = _picker(region.outputs, graph.results, graph)

    @staticmethod
    def of(graph: Graph, context: Callable[[Node], Context]) -> "Shortcut | None":
        match [node for node in graph.nodes if not _is_bookkeeping(node)]:
            case [node] if node.schema is REGION and isinstance(node.attrs["native"], NativeRegion):
                try:
                    return None if possibly_dead(graph) else Shortcut(graph, node, context)
                except KeyError:
                    pass
        return None

    def call(
        self, args: Sequence[Any], max_bytes: int, clock: Callable[[], float], end: float
    ) -> Sequence[Any] | None:
        """The results, or None if the call needs a run. No step may be in progress."""
        values = list(args)
        for context, dtype in self._reads:
            variable = context.store.get(context.key)
            if type(weight := variable and variable.latest) is not Weight or weight.dtype != dtype:
                return None
            values.append(weight)
        for derivation, sources in self._derived:
            if (outputs := derivation.outputs_for(sources(values))) is None:
                return None
            values += outputs
        results = self._region.run_at_once(self._inputs(values), max_bytes, clock, end)
        return results and self._results(results)


def _is_bookkeeping(node: Node) -> bool:
    if node.schema in (ARG, RETURN, READ_WEIGHT, DERIVE) or is_constant(node):
        return True
    return node.schema.name in ("VarHandleOp", "VariableV2", "Identity", "IdentityN", "NoOp")


def _picker(values: Sequence[Output], wanted: Sequence[Output], graph: Graph) -> Pick:
    places = {value: place for place, value in enumerate(values)}

    def place_of(value: Output) -> int:
        while graph[value.node].schema.name in ("Identity", "IdentityN"):
            value = graph[value.node].inputs[value.slot]
        return places[value]

    return picker([*map(place_of, wanted)])
