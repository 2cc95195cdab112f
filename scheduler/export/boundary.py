"""Give a graph's feeds, fetches and targets the nodes that a caller of a GraphDef names."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from attrs import evolve

from devices.dtypes import DType
from devices.errors import Code, Error
from devices.names import DeviceSpec
from scheduler.export.edits import when_done
from scheduler.export.interface import Interface
from scheduler.export.uncheck import uncheck
from scheduler.graph.definitions import ModelDef
from scheduler.graph.editing import renamed, rewired
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, make_const, make_node
from scheduler.passes.deadness import possibly_dead

RENAMED = "/partition_renamed"

Slots = Mapping[int, tuple[Output, DType]]


def as_graph_def(interface: Interface, host: DeviceSpec) -> ModelDef:
    """Write a graph with its public names. Any nodes that this takes go on `host`."""
    graph = interface.graph
    pairs = zip(interface.feeds, graph.parameters, strict=True)
    fed = {port.tensor: Output(name) for port, name in pairs}
    pairs_out = zip(interface.outputs, graph.results, strict=True)
    fetched = {port.tensor: result for port, result in pairs_out if port.tensor not in fed}
    targets = [name for name in interface.targets if graph[name].schema is not ARG]
    feeds = _by_node(fed, interface)
    fetches = _by_node(fetched, interface)
    _refuse_two_roles(feeds, [*fetches, *targets])

    hidden = [name for name in graph.targets if name not in interface.targets]
    moved = {
        t.node
        for t, source in fetched.items()
        if t != source or hidden or t.node in graph.parameters
    }
    public = {*feeds, *fetches, *targets}
    namer = Namer([*graph.by_name, *public])
    names = {n: namer.fresh(n + RENAMED) for n in sorted({*feeds, *moved} & graph.by_name.keys())}
    nodes: list[Node] = []
    parameters: dict[Output, Output] = {}
    for port, parameter in zip(interface.feeds, graph.parameters, strict=True):
        is_alone = feeds[port.tensor.node].keys() == {0}
        name = port.tensor.node if is_alone else namer.fresh(f"{port.tensor.node}/fed")
        names[parameter], dtype = name, graph[parameter].dtypes[0]
        placeholder = make_node(name, "Placeholder", [], [], dtype=dtype, shape=port.shape)
        nodes.append(evolve(placeholder, device=graph[parameter].device))
        parameters[Output(name)] = port.tensor

    def facade(name: str, slots: Slots, after: Iterable[str] = ()) -> list[Node]:
        """A node with these outputs. An empty tensor fills any other slot."""
        filler = make_const(namer.fresh(f"{name}/unused"), np.zeros(0, np.float32))
        unused = (Output(filler.name), filler.dtypes[0])
        inputs, dtypes = zip(*(slots.get(n, unused) for n in range(max(slots) + 1)), strict=True)
        node = make_node(name, "IdentityN" if max(slots) else "Identity", inputs, dtypes)
        node = evolve(renamed(node, names), name=name, control_inputs=tuple(after))
        return [evolve(n, device=host) for n in [filler] * (len(slots) < len(inputs)) + [node]]

    for name, slots in feeds.items():
        nodes += facade(name, slots) if slots.keys() != {0} else []
    inner = [node for node in graph.nodes[:-1] if node.schema is not ARG]
    done = [evolve(when_done(hidden, possibly_dead(graph), namer), device=host)] if hidden else []
    nodes += (rewired(renamed(node, names), parameters) for node in (*inner, *done))
    for name, slots in fetches.items():
        if name in moved:
            also = [names[name]] if name in targets else []
            added = facade(name, slots, [*also, *(node.name for node in done)])
            nodes += (rewired(node, parameters) for node in added)
    return uncheck(nodes, public)


def _by_node(sources: Mapping[Output, Output], interface: Interface) -> dict[str, Slots]:
    nodes: dict[str, dict[int, tuple[Output, DType]]] = defaultdict(dict)
    for (name, slot), source in sources.items():
        nodes[name][slot] = source, interface.graph.dtype(source)
    return dict(nodes)


def _refuse_two_roles(fed: Mapping[str, Slots], computed: Iterable[str]) -> None:
    if name := next((name for name in computed if name in fed), None):
        raise Error(
            Code.UNIMPLEMENTED,
            f"The node {name!r} is fed and must also run, but in the file its name can stand for "
            "only one of the two. Fetch a node that reads it instead.",
        )
