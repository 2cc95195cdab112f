"""The way from a function's body to a program: optimize, place, partition, outline, write."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Protocol

from attrs import evolve, field, frozen

from devices.device import Device
from devices.device_set import DeviceSet
from devices.gpu import Gpu
from devices.kernels import Context
from devices.names import DeviceSpec
from devices.simulated import Simulated
from scheduler.compiler.fallbacks import LastCall, fallbacks_of
from scheduler.compiler.linker import Linker, Placed
from scheduler.compiler.module import Module
from scheduler.compiler.outlining import outline, why_not_native
from scheduler.compiler.rebinding import guarded, timed
from scheduler.compiler.regions import Outliner, pure_runs
from scheduler.graph.graph import Body, Graph, callees, reachable, with_callees
from scheduler.graph.nodes import Node, Output
from scheduler.graph.order import stable_order
from scheduler.ops.calls import WHILES, polling
from scheduler.ops.deadness import ENTERS, FRAME, RECVS
from scheduler.ops.protocol import Steps
from scheduler.ops.regions import NativeCode
from scheduler.ops.structure import ARG, RETURN
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.ops.user import POSITION, SYNC_OP
from scheduler.passes.access import Access, access_of
from scheduler.passes.deadlock import doomed_recvs
from scheduler.passes.liveness import possibly_dead
from scheduler.passes.optimize import optimize
from scheduler.passes.order import order_plain_ops
from scheduler.passes.partition import partition
from scheduler.passes.place import AUTO, Homes, Placement, Site, place
from scheduler.passes.polling import polls_of
from scheduler.passes.strands import segments
from scheduler.passes.weights import read_first, reading_weights

if TYPE_CHECKING:
    from scheduler.compiler.gpu import GpuCompiler


class Environment(Homes, Protocol):
    """What compiled code is bound to."""

    @property
    def devices(self) -> DeviceSet: ...

    def context(self, node: Node) -> Context: ...

    def remote(self, body: Body, caller: DeviceSpec) -> Callable[..., Steps]:
        """A RemoteCall's callee: (run, target, *args) -> results."""

    @property
    def jit(self) -> bool: ...

    def native(self, region: Graph, device: DeviceSpec) -> NativeCode: ...


@frozen(eq=False)
class Program:
    entry: Callable[..., Steps]  # (run, *args) -> results
    device: Device
    module: Module
    graphs: tuple[Graph, ...]  # Each function's, optimized and placed. The entry's is first.
    doomed: tuple[Node, ...]  # Recvs that the graph shows will never be answered.
    has_written_recvs: bool = False  # Without any, no run of it can be stuck.
    has_stages: bool = False  # It spans devices, and has no loop that could hold one for long.
    access: Access | None = None  # None if it uses no variable or table.
    last_call: LastCall = field(factory=LastCall)

    @property
    def name(self) -> str:
        return self.graphs[0].name


def compile_program(body: Body, site: Site, linker: "ProgramLinker") -> Program:
    nodes = (node for graph in reachable(body.graph) for node in graph.nodes)
    linker.has_plain_ops = any(POSITION in node.attrs for node in nodes)
    entry, code = linker.link(body, site)
    if linker.for_gpus:
        code = linker.for_gpus.for_callers(code, site.device)
    # This checks RemoteCall's callees too, ahead of their first run.
    _, *called = reachable(entry.graph, graph_of=lambda f: linker.optimized.get(f) or f.graph)
    doomed = doomed_recvs(entry.graph, called)
    has_recvs = any(node.schema.name in RECVS for g in (entry.graph, *called) for node in g.nodes)
    device = linker.devices[site.device]
    graphs = tuple(linker.placed)
    traits = has_recvs, _has_stages(graphs), access_of(body.graph)
    return Program(code, device, linker.module, graphs, doomed, *traits)


def _has_stages(graphs: Sequence[Graph]) -> bool:
    nodes = [node for graph in graphs for node in graph.nodes]
    has_loop = any(node.schema is FRAME or node.schema.name in WHILES for node in nodes)
    return not has_loop and len({node.device for node in nodes if node.device}) > 1


def _is_kernel(node: Node) -> bool:
    """Whether it is an op of a graph's own, and no call, transfer or Python op of the user's."""
    return not node.schema.waits and node.schema not in (SEND_EDGE, RECV_EDGE, SYNC_OP)


def _why_inline(node: Node, dead: Set[str]) -> str:
    if node.name in dead or node.schema.name in ENTERS:
        return "It is in a branch or a loop of TensorFlow 1's kind."
    return "It uses state, or has an effect." if node.schema.stateful else why_not_native(node)


def gpu_compiler(devices: DeviceSet) -> "GpuCompiler | None":
    if not any(isinstance(device, Gpu) for device in devices):
        return None
    from scheduler.compiler.gpu import GpuCompiler  # Which imports many families of kernels.

    return GpuCompiler(devices)


class ProgramLinker(Linker):
    def __init__(self, environment: Environment, placement: Placement | None) -> None:
        super().__init__(environment.devices)
        self._environment = environment
        self._placement = placement
        self.for_gpus = gpu_compiler(environment.devices)
        self.optimized: dict[Body, Graph] = {}
        self.placed: list[Graph] = []
        self.has_plain_ops = False
        self._has_threads = self.devices.has_threads
        # Weights may be moved to a loop only if that can't send them to another memory.
        self._is_all_native = all(self._is_native(d.name) and not d.is_remote for d in self.devices)
        # A region's functions, which have been through all the passes already.
        self._finished: set[Body] = set()
        self._finished_as: dict[Placed, Body] = {}
        self._purities: dict[Placed, bool] = {}

    def place(self, body: Body, site: Site) -> Graph:
        if body in self._finished:
            return super().place(body, site)
        if body not in self.optimized:
            self.optimized[body] = optimize(body.graph, for_native=self._is_all_native)
        homes = self._environment
        graph = place(self.optimized[body], site, homes.devices, homes, self._placement)
        self.placed.append(self.moved(graph))
        return self.placed[-1]

    def moved(self, placed: Graph) -> Graph:
        """Move the nodes that can't run where they were placed."""
        return self.for_gpus.without_host_ops(placed) if self.for_gpus else placed

    def finish(self, function: Placed) -> Graph:
        if function.body in self._finished:
            return function.graph
        graph = self.for_gpus.with_downloads(function.graph) if self.for_gpus else function.graph
        if self.has_plain_ops:
            graph = order_plain_ops(graph, partial(self._inner_nodes, caller=graph))
        graph = partition(read_first(graph) if self._is_all_native else graph)
        names = {node.device for node in graph.nodes if node.device}
        overlaps = len(names) > 1 and not all(self.devices[name].takes_turns for name in names)
        # What another device is waiting for goes first, unless the order is a schedule already.
        if overlaps and self._placement != AUTO:
            graph = stable_order(graph, (node for node in graph.nodes if node.schema is SEND_EDGE))
        declared = zip(graph.parameters, function.site.shapes, strict=False)
        outliner = Outliner(graph, {Output(name): shape.dims for name, shape in declared})
        dead = possibly_dead(graph)

        def is_pure(node: Node) -> bool:
            return node.name not in dead and self._is_pure(node, graph)

        for segment in segments(graph, lambda node: self.may_wait(node, graph)):
            for group in pure_runs(segment, is_pure, ends_at_sends=overlaps):
                self._outline(group, outliner)
        graph = reading_weights(outliner.finish())
        left = [n for n in graph.nodes if n.device and self._is_native(n.device) and _is_kernel(n)]
        self.fallbacks[function.body] = fallbacks_of(left, lambda node: _why_inline(node, dead))
        return graph

    def _inner_nodes(self, call: Node, caller: Graph) -> Iterator[Node]:
        """All that a call may run, placed. A RemoteCall's callee is placed only by its run."""
        pending, seen = [(call, caller)], set()
        while pending:
            node, graph = pending.pop()
            for body in callees(node) if node.op != "RemoteCall" else ():
                if (callee := self.callee(body, node, graph)) not in seen:
                    seen.add(callee)
                    pending += ((inner, callee.graph) for inner in callee.graph.nodes)
                    yield from callee.graph.nodes

    def as_written(self, strands: list[list[Node]], graph: Graph) -> list[list[Node]]:
        if self._has_threads:
            sources = graph.by_name | {node.name: node for nodes in strands for node in nodes}
            strands = [[guarded(node, sources) for node in nodes] for nodes in strands]
        if isinstance(self.devices.default, Simulated):
            strands = [[timed(n, self.devices[n.device]) for n in nodes] for nodes in strands]
        return self.for_gpus.with_launchers(strands, graph) if self.for_gpus else strands

    def _is_native(self, device: DeviceSpec) -> bool:
        """A simulated device charges for NumPy's kernels, so it must run those."""
        return self._environment.jit and not isinstance(self.devices[device], Gpu | Simulated)

    def _outline(self, group: list[Node], outliner: Outliner) -> None:
        device = group[0].device
        members = [self._with_finished_callees(node, outliner.graph) for node in group]
        native = (
            partial(self._environment.native, device=device) if self._is_native(device) else None
        )
        for node in outline(members, outliner, native):
            self._finished.update(callees(node))

    def _is_pure(self, node: Node, graph: Graph) -> bool:
        if not node.schema.waits:
            # An Assert's only effect is to fail, which a region can do too.
            has_no_effect = not node.schema.stateful or node.op == "Assert"
            return has_no_effect and node.schema.name not in ENTERS
        return self.calls_locally(node, graph) and all(
            self._is_pure_function(self.callee(body, node, graph)) for body in callees(node)
        )

    def _is_pure_function(self, function: Placed) -> bool:
        if function not in self._purities:
            graph = function.graph
            inner = (node for node in graph.nodes if node.schema not in (ARG, RETURN))
            is_pure = all(self._is_pure(node, graph) for node in inner)
            self._purities[function] = is_pure and not possibly_dead(graph)
        return self._purities[function]

    def _with_finished_callees(self, node: Node, graph: Graph) -> Node:
        """So that plain and native code start from the same arithmetic."""

        def finished(body: Body) -> Body:
            callee = self.callee(body, node, graph)
            if callee not in self._finished_as:
                nodes = (self._with_finished_callees(n, callee.graph) for n in callee.graph.nodes)
                self._finished_as[callee] = Body.of(evolve(callee.graph, nodes=tuple(nodes)))
                self._finished.add(self._finished_as[callee])
            return self._finished_as[callee]

        return with_callees(node, finished)

    def keywords(self, node: Node, caller: Graph) -> dict[str, str]:
        if node.schema.name == "RemoteCall":
            body = node.attrs["f"]
            return {"f": self.module.bind(body.name, self._environment.remote(body, node.device))}
        keywords = super().keywords(node, caller)
        if polls := polls_of(node):
            first = "iteration" if node.schema is FRAME else "cond"
            given = f"{keywords[first]}, {bool(polls.flags)}, {polls.progress}"
            keywords[first] = f"{self.module.bind('Polling', polling)}({given})"
        if node.schema.takes_context:
            context = self._environment.context(node)
            keywords["context"] = self.module.bind(f"{node.name}_STATE".upper(), context)
        return keywords
