"""A program's functions, each placed once for each site, and what their calls may do."""

from collections.abc import Callable, Iterator

from attrs import evolve, frozen

from scheduler.graph.graph import Body, Graph, callees
from scheduler.graph.nodes import Node
from scheduler.graph.structure import is_constant
from scheduler.ops.calls import WHILES
from scheduler.ops.deadness import FRAME
from scheduler.passes import loops
from scheduler.passes.place import Site

MAX_NESTING = 6  # Of callees that Python's own stack is trusted with.


@frozen(eq=False)
class PlacedFunction:
    """A function at one site."""

    body: Body
    site: Site
    graph: Graph


def on_one_device(body: Body, site: Site) -> Graph:
    """Place all of a function where it is called."""
    graph, device = body.graph, site.device
    nodes = (
        n if n.device == device or is_constant(n) else evolve(n, device=device) for n in graph.nodes
    )
    return evolve(graph, nodes=tuple(nodes))


class CallGraph:
    def __init__(self, place: Callable[[Body, Site], Graph] = on_one_device) -> None:
        self._place = place
        self._functions: dict[tuple[Body, Site], PlacedFunction] = {}
        self._placed_as: dict[Body, Graph] = {}
        self._is_local: dict[tuple[PlacedFunction, int], bool] = {}
        self._may_wait: dict[PlacedFunction, bool] = {}
        self.graphs: list[Graph] = []  # All that `place` has given.
        self.lowered: set[Body] = set()  # A region's functions, which need no more passes.

    def function(self, body: Body, site: Site) -> PlacedFunction:
        if (body, site) not in self._functions:
            if body in self.lowered:
                graph = on_one_device(body, site)
            else:
                self.graphs.append(graph := self._place(body, site))
                self._placed_as.setdefault(body, graph)
            self._functions[body, site] = PlacedFunction(body, site, graph)
        return self._functions[body, site]

    def callee(self, body: Body, call: Node, caller: Graph) -> PlacedFunction:
        return self.function(body, Site.of(caller[call.name], len(body.input_dtypes), caller))

    def graph_of(self, body: Body) -> Graph:
        """A function's optimized graph, or its own if it has not been placed."""
        return self._placed_as.get(body) or body.graph

    def nodes_run_by(self, call: Node, caller: Graph) -> Iterator[Node]:
        """All that a call may run, placed. A RemoteCall's callee is placed only by its run."""
        pending, seen = [(call, caller)], set()
        while pending:
            node, graph = pending.pop()
            for body in callees(node) if node.op != "RemoteCall" else ():
                if (callee := self.callee(body, node, graph)) not in seen:
                    seen.add(callee)
                    pending += ((inner, callee.graph) for inner in callee.graph.nodes)
                    yield from callee.graph.nodes

    def is_local(self, function: PlacedFunction, depth: int = MAX_NESTING) -> bool:
        """Whether it stays on its device, and waits for nothing but a few levels of callees."""
        if (function, depth) not in self._is_local:
            graph, device = function.graph, function.site.device
            self._is_local[function, depth] = all(
                (not node.device or node.device == device)
                and (not node.schema.waits or self.calls_locally(node, graph, depth - 1))
                for node in graph.nodes
            )
        return self._is_local[function, depth]

    def calls_locally(self, node: Node, caller: Graph, depth: int = MAX_NESTING) -> bool:
        if depth == 0 or node.schema.name == "RemoteCall":
            return False
        called = [self.callee(body, node, caller) for body in callees(node)]
        return bool(called) and all(self.is_local(callee, depth) for callee in called)

    def may_wait(self, node: Node, caller: Graph) -> bool:
        """Whether a node may take an unbounded time, so that unrelated work must not follow it."""
        if not node.schema.waits:
            return False
        if node.schema is FRAME or not self.calls_locally(node, caller):
            return True
        called = {body: self.callee(body, node, caller) for body in callees(node)}
        if node.schema.name in WHILES and not loops.items_scanned(called[node.attrs["body"]].graph):
            return True
        for callee in called.values():
            if callee not in self._may_wait:
                graph = callee.graph
                self._may_wait[callee] = any(self.may_wait(inner, graph) for inner in graph.nodes)
        return any(self._may_wait[callee] for callee in called.values())
