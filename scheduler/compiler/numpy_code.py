"""Write the Python for the nodes of a region that native code has left to NumPy.

A loop or a branch among them is run from Python, and each function that it calls becomes a region
in its turn. Weights are passed to those as they are, so that they stay packed.
"""

from collections.abc import Callable, Set
from typing import TYPE_CHECKING

from attrs import evolve

from scheduler.compiler.call_graph import CallGraph
from scheduler.compiler.fallbacks import fallbacks_of
from scheduler.compiler.generator import CodeGenerator
from scheduler.compiler.module import Module
from scheduler.compiler.outlining import outline, why_not_native
from scheduler.compiler.regions import Outliner
from scheduler.compiler.source import FastPaths
from scheduler.graph.graph import Body, Graph, callees, with_callees
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, is_constant
from scheduler.ops.calls import WHILES
from scheduler.ops.protocol import Steps
from scheduler.ops.regions import REGION
from scheduler.ops.weights import DERIVE
from scheduler.passes.loops import invariants
from scheduler.passes.place import Site
from scheduler.passes.rewrite import Replacement, rewrite
from scheduler.passes.strands import split_into_strands
from scheduler.passes.weights import MIN_WEIGHT_SIZE, weights_in, with_arrays

if TYPE_CHECKING:
    from scheduler.compiler.stages import Setting


def link_plainly(
    graph: Graph, setting: "Setting", fast_paths: FastPaths | None
) -> tuple[Callable[..., Steps], Module]:
    return _PureWriter(setting, fast_paths).write(with_arrays(graph, keep=True))


def link_with_regions(
    graph: Graph, setting: "Setting", fast_paths: FastPaths | None, *, returns_weights: bool
) -> tuple[Callable[..., Steps], Module]:
    writer = _PureWriter(setting, fast_paths)
    taken: set[tuple[str, int]] = set()  # The inputs that are given weights, and not arrays.
    weights = weights_in(graph)

    def with_regions(node: Node, nodes: dict[str, Node]) -> Replacement | None:
        if not any(callees(node)):
            return None
        is_loop = node.schema.name in WHILES
        skipped = len(node.inputs) - len(next(callees(node)).input_dtypes)  # A branch's choice.
        steady = {
            index - skipped
            for index, value in enumerate(node.inputs)
            if index >= skipped and (value in weights or _is_large_constant(nodes[value.node]))
        }
        if is_loop:
            steady &= set(invariants(node.attrs["body"].graph).values())
        taken.update((node.name, index + skipped) for index in steady)
        body = node.attrs.get("body")
        new = with_callees(node, lambda f: writer.outlined(f, steady, f is body))
        outputs = [
            node.inputs[n] if is_loop and n in steady else v for n, v in enumerate(node.outputs)
        ]
        return Replacement(outputs, None, [new], after=[node.name] if is_loop and steady else ())

    graph = rewrite(graph, with_regions)  # type: ignore[arg-type]
    if returns_weights:
        taken.update((graph.nodes[-1].name, index) for index in range(len(graph.results)))
    return writer.write(with_arrays(graph, keep=True, but=taken))


def _is_large_constant(node: Node) -> bool:
    value = node.attrs["value"] if is_constant(node) else None
    return value is not None and value.size >= MIN_WEIGHT_SIZE and not value.dtype.hasobject


class _PureWriter:
    def __init__(self, setting: "Setting", fast_paths: FastPaths | None) -> None:
        self._setting, self._calls = setting, CallGraph()
        self._code = CodeGenerator(self._calls, setting.devices, fast_paths=fast_paths)

    def write(self, graph: Graph) -> tuple[Callable[..., Steps], Module]:
        """A region is one step of a strand, so nothing in it needs a strand of its own."""
        entry = self._calls.function(Body.of(graph), Site(self._setting.device))
        for function in self._code.pending(entry):
            strands = split_into_strands(function.graph, lambda _: False)
            self._code.write(function, function.graph, strands)
        return self._code.compiled(entry), self._code.module

    def outlined(self, callee: Body, steady: Set[int], is_body: bool) -> Body:
        """A loop's body returns its steady arguments as they are."""
        graph = callee.graph
        marked = {graph.parameters[index] for index in steady}
        *nodes, end = (
            evolve(n, attrs={**n.attrs, "steady": True}) if n.name in marked else n
            for n in graph.nodes
        )
        returned = steady if is_body else set()
        results = [
            Output(graph.parameters[n]) if n in returned else v for n, v in enumerate(end.inputs)
        ]
        after = {*end.control_inputs, *(end.inputs[n].node for n in returned)} - marked
        graph = evolve(
            graph, nodes=(*nodes, evolve(end, inputs=tuple(results), control_inputs=tuple(after)))
        )
        outliner = Outliner(graph)
        if work := [node for node in nodes if node.schema is not ARG and not is_constant(node)]:
            outline(work, outliner, self._setting.region)
        graph = outliner.finish()
        body = Body.of(with_arrays(graph, keep=True, but={(end.name, n) for n in returned}))
        left = (node for node in graph.nodes if node.schema not in (DERIVE, REGION))
        self._code.fallbacks[body] = fallbacks_of(left, why_not_native)
        return body
