"""The code generator: it writes a function, and each that it calls, into one Python module."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from devices.device_set import DeviceSet
from scheduler.background import checkpoint
from scheduler.compiler.backend import Bindings, TransferStubs
from scheduler.compiler.call_graph import CallGraph, PlacedFunction
from scheduler.compiler.fallbacks import Fallbacks
from scheduler.compiler.module import Line, Module
from scheduler.compiler.source import FastPaths, FunctionScope, StrandWriter
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.calls import polling
from scheduler.ops.deadness import FRAME
from scheduler.ops.protocol import Steps
from scheduler.ops.transfers import SEND_EDGE
from scheduler.passes.deadness import possibly_dead
from scheduler.passes.polling import polls_of


class CodeGenerator:
    def __init__(
        self,
        calls: CallGraph,
        devices: DeviceSet,
        bindings: Bindings | None = None,
        fast_paths: FastPaths | None = None,
    ) -> None:
        """Pure functions need no `bindings`."""
        self._calls, self._devices, self._bindings = calls, devices, bindings
        self._fast_paths = fast_paths
        self._backends = bindings.backends if bindings else ()
        self._names: dict[PlacedFunction, str] = {}
        self._unwritten: deque[PlacedFunction] = deque()
        self.module = Module()
        self.fallbacks: dict[Body, Fallbacks] = {}  # What each function is to report as it runs.

    def pending(self, entry: PlacedFunction) -> Iterator[PlacedFunction]:
        """Yield the entry, and then each function that the code written so far calls."""
        self._name(entry)
        while self._unwritten:  # Not recursion: calls may nest deeply.
            checkpoint()
            yield self._unwritten.popleft()

    def compiled(self, function: PlacedFunction) -> Callable[..., Steps]:
        code: Callable[..., Steps] = self.module.globals[self._names[function]]
        return code

    def write(self, function: PlacedFunction, graph: Graph, strands: list[list[Node]]) -> None:
        """Define a generator for each strand. The last, which is the function, starts the rest."""
        module, name = self.module, self._names[function]
        sends = (node for nodes in strands for node in nodes if node.schema is SEND_EDGE)
        edges = {send.attrs["route"]: number for number, send in enumerate(sends)}
        named = {module.reserve(f"{name}_on_{s[0].device.local_name}"): s for s in strands[:-1]}
        offered = (
            backend.stubs(module, function.site, graph, named | {name: strands[-1]})
            for backend in self._backends
        )
        stubs = next(filter(None, offered), TransferStubs())
        keywords = partial(self._keywords, caller=graph)
        dead = _dead_in(graph, strands)
        scope = FunctionScope(module, graph, dead, edges, stubs.sends, keywords, self._fast_paths)
        *others, main = (StrandWriter(scope, nodes) for nodes in self._wrapped(strands, graph))
        parameters = [main.local(Output(parameter)) for parameter in graph.parameters]
        start: list[Line] = []
        if (fallbacks := self.fallbacks.get(function.body)) and fallbacks.items:
            start.append((f"run.fallbacks[{module.bind('FALLBACKS', fallbacks)}] = None", None))
        if others:
            start.append((f"activation = run.activate({len(edges)})", None))
        for writer, (strand, nodes) in zip(others, named.items(), strict=True):
            checkpoint()
            arguments = [Output(argument) for argument in writer.arguments]
            own, given = (["activation", *map(w.local, arguments)] for w in (writer, main))
            module.define(strand, ["run", *own], list(writer.lines()))
            if strand not in stubs.starts:
                where = module.bind(nodes[0].device.local_name, self._devices[nodes[0].device])
                start.append((f"run.spawn({where}, {strand}(run, {', '.join(given)}))", None))
            elif stub := stubs.starts[strand]:
                start.append((stub.format(", ".join(given)), None))
        module.define(name, ["run", *parameters], [*start, *main.lines()])

    def _wrapped(self, strands: list[list[Node]], graph: Graph) -> Sequence[list[Node]]:
        for backend in self._backends:
            sources = graph.by_name | {node.name: node for nodes in strands for node in nodes}
            strands = [[backend.wrap(node, sources) for node in nodes] for nodes in strands]
        return strands

    def _keywords(self, node: Node, caller: Graph) -> dict[str, str]:
        """Source for the keywords that the node alone doesn't give: callees, and the context."""
        bind, bindings = self.module.bind, self._bindings

        def source(body: Body) -> str:
            if bindings and node.schema.name == "RemoteCall":
                return bind(body.name, bindings.remote(body, node.device))
            name = self._name(callee := self._calls.callee(body, node, caller))
            return name if self._calls.is_local(callee) else f"{bind('OnStack', on_stack)}({name})"

        keywords = {}
        for name, value in node.attrs.items() if node.schema.waits else ():
            if isinstance(value, Body):
                keywords[name] = source(value)
            elif isinstance(value, tuple) and value and isinstance(value[0], Body):
                keywords[name] = f"({', '.join(map(source, value))},)"
        if bindings and (polls := polls_of(node)):
            first = "iteration" if node.schema is FRAME else "cond"
            given = f"{keywords[first]}, {bool(polls.flags)}, {polls.progress}"
            keywords[first] = f"{bind('Polling', polling)}({given})"
        if bindings and node.schema.takes_context:
            keywords["context"] = bind(f"{node.name}_STATE".upper(), bindings.context(node))
        return keywords

    def _name(self, function: PlacedFunction) -> str:
        if function not in self._names:
            self._names[function] = self.module.reserve(function.body.name)
            self._unwritten.append(function)
        return self._names[function]


def on_stack(function: Callable[..., Steps]) -> Callable[..., Steps]:
    """Have the driver run a callee on the strand's own stack, since Python's is too short."""

    def call(*args: Any) -> Steps:
        return (yield function(*args))

    return call


def _dead_in(graph: Graph, strands: Iterable[list[Node]]) -> set[str]:
    """The nodes that may be dead, with the transfers between strands."""
    dead = possibly_dead(graph)
    added = {n.name: n for nodes in strands for n in nodes if n.name not in graph.by_name}
    for name, node in added.items() if dead else ():
        while node.predecessors[0] in added:  # From a Recv to its Send, and on to its signal.
            node = added[node.predecessors[0]]
        if node.predecessors[0] in dead:
            dead.add(name)
    return dead
