"""The pass that gathers each device's pure nodes into regions, for native code and for caching."""

from functools import partial

from attrs import evolve

from scheduler.compiler.backend import Bindings
from scheduler.compiler.call_graph import CallGraph, PlacedFunction
from scheduler.compiler.fallbacks import Fallbacks, fallbacks_of
from scheduler.compiler.outlining import outline, why_not_native
from scheduler.compiler.regions import Dims, Outliner, pure_runs
from scheduler.graph.graph import Body, Graph, callees, with_callees
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN
from scheduler.ops.deadness import ENTERS
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.ops.user import SYNC_OP
from scheduler.passes.deadness import conditions_of, possibly_dead, steers_deadness
from scheduler.passes.order import has_overlap
from scheduler.passes.place import Site
from scheduler.passes.strands import segments
from scheduler.passes.weights import is_read


class RegionPass:
    def __init__(self, calls: CallGraph, bindings: Bindings) -> None:
        self._calls, self._bindings = calls, bindings
        self._lowered: dict[PlacedFunction, Body] = {}
        self._purities: dict[PlacedFunction, bool] = {}

    def outline(self, graph: Graph, site: Site) -> Graph:
        declared = zip(graph.parameters, site.shapes, strict=False)
        dims = {Output(name): shape.dims for name, shape in declared}
        outliner = Outliner(graph, dims | _variables_dims(graph))
        dead, overlaps = conditions_of(graph), has_overlap(graph, self._bindings.devices)

        def is_pure(node: Node) -> bool:
            if node.name in dead and (node.op == "Const" or steers_deadness(node, graph.by_name)):
                return False
            return self._is_pure(node, graph)

        for segment in segments(graph, partial(self._calls.may_wait, caller=graph)):
            for group in pure_runs(segment, is_pure, dead, ends_at_sends=overlaps):
                members = [self._with_lowered_callees(node, graph) for node in group]
                native = partial(self._bindings.native, device=(device := group[0].device))
                is_native = self._bindings.is_native(device)
                for node in outline(members, outliner, native if is_native else None):
                    self._calls.lowered.update(callees(node))
        return outliner.finish()

    def fallbacks(self, graph: Graph) -> Fallbacks:
        """The kernels that are in no region, though their device has native code."""
        kernels = filter(_is_kernel, graph.nodes)
        left = (node for node in kernels if node.device and self._bindings.is_native(node.device))
        return fallbacks_of(left, partial(_why_left, graph))

    def _is_pure(self, node: Node, graph: Graph) -> bool:
        if not node.schema.waits:
            # An Assert's only effect is to fail, which a region can do too.
            has_no_effect = not node.schema.stateful or node.op == "Assert"
            return has_no_effect and node.schema.name not in ENTERS
        called = (self._calls.callee(body, node, graph) for body in callees(node))
        return self._calls.calls_locally(node, graph) and all(map(self._is_pure_function, called))

    def _is_pure_function(self, function: PlacedFunction) -> bool:
        if function not in self._purities:
            graph = function.graph
            inner = (node for node in graph.nodes if node.schema not in (ARG, RETURN))
            is_pure = all(self._is_pure(node, graph) for node in inner)
            self._purities[function] = is_pure and not possibly_dead(graph)
        return self._purities[function]

    def _with_lowered_callees(self, node: Node, graph: Graph) -> Node:
        """Fix a call's optimized callees, so that plain and native code share their arithmetic."""

        def lowered(body: Body) -> Body:
            callee = self._calls.callee(body, node, graph)
            if callee not in self._lowered:
                nodes = (self._with_lowered_callees(n, callee.graph) for n in callee.graph.nodes)
                self._lowered[callee] = Body.of(evolve(callee.graph, nodes=tuple(nodes)))
                self._calls.lowered.add(self._lowered[callee])
            return self._lowered[callee]

        return with_callees(node, lowered)


def _variables_dims(graph: Graph) -> dict[Output, Dims]:
    """The declared shapes of what is read. A step's weights get kernels that suit their size."""
    handles = ((node, graph[node.inputs[0].node]) for node in graph.nodes if is_read(node))
    return {Output(read.name): h.attrs["shape"].dims for read, h in handles if "shape" in h.attrs}


def _is_kernel(node: Node) -> bool:
    """Whether it is an op of a graph's own, and no call, transfer or Python op of the user's."""
    return not node.schema.waits and node.schema not in (SEND_EDGE, RECV_EDGE, SYNC_OP)


def _why_left(graph: Graph, node: Node) -> str:
    if steers_deadness(node, graph.by_name):
        return "It steers a branch or a loop of TensorFlow 1's kind."
    return "It uses state, or has an effect." if node.schema.stateful else why_not_native(node)
