"""The compile pipeline: every pass from a checked graph to a program, in order.

A function is placed when a call to it is first met, since its site depends on where that call went.
`CallGraph` is that worklist, and `CodeGenerator` hands out the functions that are left to write.
"""

from functools import cache, partial

from attrs import evolve

from devices.costs import Kernel
from devices.dtypes import DType
from scheduler.compiler.backend import Bindings
from scheduler.compiler.call_graph import CallGraph, PlacedFunction
from scheduler.compiler.generator import CodeGenerator
from scheduler.compiler.program import Program
from scheduler.compiler.region_pass import RegionPass
from scheduler.compiler.shortcut import Shortcut
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node
from scheduler.passes.bundles import bundle_transfers
from scheduler.passes.optimize import optimize
from scheduler.passes.order import order_plain_ops, sends_first
from scheduler.passes.partition import partition
from scheduler.passes.place import AUTO, Placement, Site, place
from scheduler.passes.strands import split_into_strands
from scheduler.passes.weights import read_first, reading_weights


def compile_program(
    body: Body, site: Site, bindings: Bindings, placement: Placement | None = None
) -> Program:
    """Compile a function that is called at `site`, and every function that it calls."""
    devices, backends = bindings.devices, bindings.backends
    for backend in backends:
        site, placement = backend.steer(site, placement)
    # Weights may be moved to a loop only if that can't send them to another memory.
    is_all_native = all(bindings.is_native(d.name) and not d.is_remote for d in devices)
    has_gpu = any(device.name.type == "GPU" for device in devices)
    native_cost = _native_cost if bindings.is_native(site.device) else None
    optimized = cache(lambda body: optimize(body.graph, for_native=is_all_native, has_gpu=has_gpu))

    def place_function(body: Body, site: Site) -> Graph:
        graph = optimized(body)
        graph = place(graph, site, devices, bindings, placement, native_cost)
        for backend in backends:
            graph = backend.relocate(graph)
        return graph

    def lower_function(function: PlacedFunction) -> Graph:
        graph = function.graph
        for backend in backends:
            graph = backend.add_copies(graph)
        graph = order_plain_ops(graph, partial(calls.nodes_run_by, caller=graph))
        graph = read_first(graph) if is_all_native else graph
        graph = partition(graph)
        graph = graph if placement == AUTO else sends_first(graph, devices)  # AUTO has an order.
        graph = regions.outline(graph, function.site)
        graph = bundle_transfers(reading_weights(graph), devices)
        code.fallbacks[function.body] = regions.fallbacks(graph)
        return graph

    calls = CallGraph(place_function)
    regions, code = RegionPass(calls, bindings), CodeGenerator(calls, devices, bindings)
    entry = calls.function(body, site)
    for function in code.pending(entry):
        graph = function.graph if function.body in calls.lowered else lower_function(function)
        strands = split_into_strands(graph, partial(calls.may_wait, caller=graph))
        code.write(function, graph, strands)
        if function is entry:
            shortcut = Shortcut.of(graph, bindings.context)
    program = Program.of(entry, calls, code, devices[site.device])
    program = evolve(program, shortcut=shortcut)
    for backend in backends:
        program = backend.finish(program)
    return program


def _native_cost(node: Node, kernel: Kernel, dtypes: list[DType]) -> float | None:
    try:
        from scheduler.compiler.native.speeds import native_cost  # This loads LLVM.
    except (ImportError, OSError):  # Then every region will run on NumPy.
        return None
    return native_cost(node, kernel, dtypes)
