"""A compiled function: its generated code, and what a run must know of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from devices.device import Device
from rendezvous import Key
from scheduler.compiler.fallbacks import LastCall
from scheduler.compiler.module import Module
from scheduler.graph.graph import Graph, reachable
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import RECVS
from scheduler.ops.protocol import Steps
from scheduler.ops.streams import is_stream_op, stream_nodes
from scheduler.ops.transfers import key_of
from scheduler.passes.access import Access, access_of
from scheduler.passes.deadlock import doomed_recvs

if TYPE_CHECKING:
    from scheduler.compiler.call_graph import CallGraph, PlacedFunction
    from scheduler.compiler.generator import CodeGenerator
    from scheduler.compiler.shortcut import Shortcut


@frozen(eq=False)
class Program:
    entry: Callable[..., Steps]  # (run, *args) -> results
    device: Device
    module: Module
    graphs: tuple[Graph, ...]  # Each function's, optimized and placed. The entry's is first.
    doomed: tuple[Node, ...]  # Recvs that the graph shows will never be answered.
    has_written_recvs: bool = False  # Without any, no run of it can be stuck.
    may_be_endless: bool = False  # It has a loop, or calls that were not inlined.
    access: Access | None = None  # None if it uses no variable or table.
    stream_nodes: tuple[Node, ...] = ()  # Those that send to the caller, or receive from it.
    callers_keys: frozenset[Key] = frozenset()  # The keys of those among them that a file holds.
    threads: int = 1  # At most how many can work on its calls at once.
    is_repeatable: bool = False  # A run that is dropped midway leaves no trace.
    is_metered: bool = True  # Not so one that restores or saves variables, however large they are.
    shortcut: "Shortcut | None" = None
    last_call: LastCall = field(factory=LastCall)
    forecasts: dict[int, Any] = field(factory=dict)  # Of its calls' times; see `runtime.tickets`.
    # On a cluster, this gives a new run its part there.
    join_cluster: Callable[[Any], Any] | None = None

    @staticmethod
    def of(
        entry: "PlacedFunction", calls: "CallGraph", code: "CodeGenerator", device: Device
    ) -> "Program":
        # Asking for the graphs of RemoteCall's callees checks those too, ahead of their first run.
        _, *called = reachable(entry.graph, graph_of=calls.graph_of)
        nodes = [node for graph in (entry.graph, *called) for node in graph.nodes]
        streaming = stream_nodes(nodes)
        callers_keys = frozenset(key_of(node) for node in streaming if not is_stream_op(node))
        access = access_of(entry.body.graph)
        has_effects = any(node.schema.has_effects for node in nodes)
        return Program(
            code.compiled(entry),
            device,
            code.module,
            tuple(calls.graphs),
            doomed_recvs(entry.graph, called, callers_keys),
            any(node.schema.name in RECVS for node in nodes),
            bool(called),
            access,
            streaming,
            callers_keys,
            len({node.device for node in nodes if node.device}) or 1,
            not (has_effects or streaming or (access and (access.writes or access.references))),
        )

    @property
    def name(self) -> str:
        return self.graphs[0].name
