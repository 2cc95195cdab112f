"""A direct way to call a function that only reads its weights and runs one native program.

Most networks are such. To read a few hundred variables takes a tenth of a small one's time, and for
a tiny one a run's strand and rendezvous take more than its program. So what an earlier run has
read, bound and packed is kept, until one of the variables is written.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from devices.kernels import Context
from devices.shapes import max_tensor_bytes
from scheduler.compiler.picking import Pick, picker
from scheduler.compiler.stages import NativeRegion, shape_of
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN, is_constant
from scheduler.ops.protocol import RunContext, Steps
from scheduler.ops.regions import REGION
from scheduler.ops.weights import DERIVE, READ_WEIGHT
from scheduler.passes.colocate import is_handle
from scheduler.passes.deadness import possibly_dead

if TYPE_CHECKING:
    from scheduler.compiler.native.program import Binding, NativeProgram


class _Ready(NamedTuple):
    """All that a call of some shapes needs."""

    program: "NativeProgram"
    binding: "Binding"
    forms: list[Any]
    pick: Pick
    weights: Sequence[Any]


class Shortcut:
    """It may be used only while no other thread runs a kernel."""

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
        self._weights: list[Any] | None = None
        self._ready: dict[Any, _Ready] = {}
        self._generation = 0  # Of the region's bindings, which `_ready` must not outlast.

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
        """The results, unless they take a run, more memory or more time than this."""
        if not (ready := self._ready.get(tuple(map(shape_of, args))) or self._prepare(args)):
            return None
        program, binding, forms, pick, weights = ready
        if binding.total_bytes > max_bytes or binding.largest_tensor_bytes > max_bytes:
            return None
        values, scratch = self._inputs((*args, *weights)), self._region.scratch
        results = program.run_at_once(binding, values, forms, scratch, clock, end)
        return results and self._results(pick((*values, *results)))

    def steps(self, entry: Callable[..., Steps], run: RunContext, args: Sequence[Any]) -> Steps:
        """What `entry(run, *args)` gives."""
        ready = self._ready.get(tuple(map(shape_of, args))) or self._prepare(args)
        if ready and ready.binding.largest_tensor_bytes <= max_tensor_bytes.get():
            program, binding, forms, pick, weights = ready
            values, scratch = self._inputs((*args, *weights)), self._region.scratch
            if results := (yield from program.run(run, binding, values, forms, scratch)):
                return self._results(pick((*values, *results)))
        return (yield from entry(run, *args))

    def forget(self) -> None:
        self._weights, self._ready = None, {}

    def _prepare(self, args: Sequence[Any]) -> _Ready | None:
        if self._weights is None:
            self._weights = self._read(args)
        if (weights := self._weights) is None:
            return None
        values = self._inputs((*args, *weights))
        if not (bound := self._region.whole_binding(values)):
            return None
        plan, binding = bound
        if not plan.program or (forms := plan.program.forms(values)) is None:
            return None
        if self._generation != self._region.generation:
            self._generation, self._ready = self._region.generation, {}
        ready = _Ready(plan.program, binding, forms, plan.pick, weights)
        self._ready[tuple(map(shape_of, args))] = ready
        return ready

    def _read(self, args: Sequence[Any]) -> list[Any] | None:
        values = list(args)
        for context, dtype in self._reads:
            variable = context.store.get(context.key)
            if not (weight := variable and variable.watch(self)) or weight.dtype != dtype:
                return None
            values.append(weight)
        for derivation, sources in self._derived:
            if (outputs := derivation.outputs_for(sources(values))) is None:
                return None
            values += outputs
        return values[len(args) :]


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
