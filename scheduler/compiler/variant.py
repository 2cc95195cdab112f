"""Compile a region for one layout of its arguments."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from attrs import evolve, frozen

from devices.device_set import DeviceSet
from devices.names import DeviceSpec
from scheduler.compiler.blocks import run_in_blocks
from scheduler.compiler.direct import call_directly, match_ranks
from scheduler.compiler.layout import Layout
from scheduler.compiler.linker import Linker
from scheduler.compiler.module import Module
from scheduler.compiler.regions import Outliner
from scheduler.compiler.tight_loops import tighten_loops
from scheduler.graph.graph import Body, Graph, with_callees
from scheduler.graph.nodes import Known, Output
from scheduler.ops.protocol import Steps
from scheduler.ops.regions import RegionCache
from scheduler.ops.structure import ARG, RETURN, is_constant
from scheduler.passes.hoist import hoist_what_cannot_fail
from scheduler.passes.place import Site
from scheduler.passes.shapes import specialize
from scheduler.passes.weights import weight_arithmetic, weights_in


@frozen
class Argument:
    shape: Known
    is_in_c_order: bool


@frozen(eq=False)
class Variant:
    entry: Callable[..., Steps]
    module: Module


class Fallback(NamedTuple):
    """A node that `jit=True` leaves to NumPy, and why."""

    node: str
    op: str
    reason: str


def compile_variant(
    region: Graph,
    arguments: Sequence[Argument],
    device: DeviceSpec,
    devices: DeviceSet,
    to_native: Callable[[Graph], Graph] | None = None,
) -> Variant:
    """Without `to_native`, it gives the same bits as the region's general code."""
    _keep_freed_memory()
    shapes = [argument.shape for argument in arguments]
    special = specialize(region, shapes)
    graph = hoist_what_cannot_fail(special if to_native else _everywhere(special, match_ranks))
    if graph is not special:
        graph = specialize(graph, shapes)
    if to_native:
        graph = to_native(graph)
    pairs = zip(graph.parameters, arguments, strict=True)
    ordered = [Output(name) for name, argument in pairs if argument.is_in_c_order]
    graph = _everywhere(_for_numpy(_in_callees(graph, _for_numpy), ordered), tighten_loops)
    linker = Linker(devices)
    _, entry = linker.link(Body.of(_with_weights_cached(graph)), Site(device))
    return Variant(entry, linker.module)


@cache
def _keep_freed_memory() -> None:
    """Have the allocator reuse one call's arrays for the next, and not fault their pages in anew.

    glibc keeps up to twice the largest block that was ever freed, for blocks of up to 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


def _for_numpy(graph: Graph, ordered: Sequence[Output] = ()) -> Graph:
    cached = weight_arithmetic(graph.nodes, graph, weights_in(graph))
    graph = run_in_blocks(graph, Layout(graph, ordered, shared=cached))
    return call_directly(graph, Layout(graph, ordered, shared=cached))


def _with_weights_cached(graph: Graph) -> Graph:
    outliner = Outliner(graph)
    if not weight_arithmetic(graph.nodes, graph, outliner.weights):
        return graph
    work = [n for n in graph.nodes if n.schema not in (ARG, RETURN) and not is_constant(n)]
    outliner.outline(work, lambda _: RegionCache())
    return outliner.finish()


def _everywhere(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    return rewrite(_in_callees(graph, rewrite))


def _in_callees(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass to all that a region calls, which is nested only a few levels deep."""

    @cache
    def rewritten(body: Body) -> Body:
        inner = rewrite(with_new_callees(body.graph))
        return body if inner is body.graph else Body.of(inner)

    def with_new_callees(caller: Graph) -> Graph:
        nodes = tuple(with_callees(node, rewritten) for node in caller.nodes)
        return caller if nodes == caller.nodes else evolve(caller, nodes=nodes)

    return with_new_callees(graph)
