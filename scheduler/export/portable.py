"""Make a graph one that TensorFlow can load and run, on a machine with one CPU."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from attrs import evolve

from devices.dtypes import INT32, INT64, UINT16, UINT64, DType
from devices.errors import Code, Error
from scheduler.export.edits import refusal, when_done
from scheduler.formats.writing import SOFT_PLACEMENT
from scheduler.graph.editing import in_place_of, rewired
from scheduler.graph.graph import (
    Graph,
    all_nodes,
    callees,
    everywhere,
    nodes_called_by,
    with_callees,
)
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN, make_identity
from scheduler.ops.calls import CALL_BY_NAME, PARTITIONED_CALLS, is_plain_call
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.passes.colocate import is_handle
from scheduler.passes.deadness import possibly_dead

_LOWER = "_lower_using_switch_merge"

# What traces can hold and TensorFlow has no kernel for, with a dtype that gives the same bits.
_WIDER: dict[tuple[str, DType], DType] = {("Pow", UINT64): INT64, ("Tile", UINT16): INT32}


def for_tensorflow(graph: Graph) -> Graph:
    """Adapt a graph whose handles are parameters. Its caller must ask for soft placement."""
    _refuse_recursion(graph)
    graph = _results_last(graph)
    return everywhere(graph, lambda g: evolve(g, nodes=tuple(map(_portable, _widened(g)))))


def _results_last(graph: Graph) -> Graph:
    """Make results follow the targets, as tf.saved_model.load runs only what results need."""
    if not graph.targets:
        return graph
    *nodes, end = graph.nodes
    namer = Namer(graph.by_name)
    done = when_done(graph.targets, possibly_dead(graph), namer)
    results = [
        evolve(make_identity(namer.fresh("result"), o, graph.dtype(o)), control_inputs=(done.name,))
        for o in graph.results
    ]
    end = evolve(end, inputs=tuple(Output(node.name) for node in results))
    return evolve(graph, nodes=(*nodes, done, *results, end))


def _widened(graph: Graph) -> Iterator[Node]:
    namer = Namer(graph.by_name)

    def cast(like: Node, source: Output, old: DType, new: DType) -> Node:
        node = in_place_of(like, "Cast", [source], [old], DstT=new)
        return evolve(node, name=namer.fresh(f"{like.name}/Cast"))

    for node in graph.nodes:
        if not node.dtypes or (wide := _WIDER.get((node.op, narrow := node.dtypes[0]))) is None:
            yield node
            continue
        casts = {o: cast(node, o, narrow, wide) for o in node.inputs if graph.dtype(o) == narrow}
        yield from casts.values()
        inner = rewired(node, {source: new.outputs[0] for source, new in casts.items()})
        name, attrs = namer.fresh(f"{node.name}/wide"), {**node.attrs, "T": wide}
        yield evolve(inner, name=name, attrs=attrs, dtypes=(wide,))
        yield evolve(cast(node, Output(name), wide, narrow), name=node.name)


def _portable(node: Node) -> Node:
    if node.op in SENDS | RECVS or node.op == "RemoteCall":
        raise refusal(
            node,
            "This op works only with the devices that it names, which a SavedModel can't count "
            "on. Save the function as it was before it was split among them.",
        )
    if is_handle(node):
        raise refusal(
            node,
            "This makes a new variable at each call, but tf.saved_model.load would make only "
            "one. Give the variable a shared_name.",
        )
    if node.schema is CALL_BY_NAME:  # tf.saved_model.load renames the outputs that this refers to.
        body = node.attrs["f"]
        attrs = {"f": body, "Tout": node.dtypes}
        node = in_place_of(node, "StatefulPartitionedCall", node.inputs, body.input_dtypes, **attrs)
    if node.op in PARTITIONED_CALLS:
        node = evolve(node, attrs={**node.attrs, "config": b"", "config_proto": SOFT_PLACEMENT})
    if any(map(_uses_state, nodes_called_by(node))):
        node = _as_one_step(node)
    # Soft placement forgets a device's type and number, but never its job.
    return evolve(node, device=evolve(node.device, job=None, replica=None, task=None))


def _uses_state(node: Node) -> bool:
    op = node.schema
    return op.stateful and not op.waits and op not in (ARG, RETURN)


def _as_one_step(node: Node) -> Node:
    """Keep TensorFlow from inlining a call, whose effects could then overlap with others."""
    if is_plain_call(node):
        return with_callees(node, lambda body: evolve(body, noinline=True))
    return evolve(node, attrs={k: v for k, v in node.attrs.items() if k != _LOWER})


def _refuse_recursion(graph: Graph) -> None:
    bodies = dict.fromkeys(body for node in all_nodes(graph) for body in callees(node))
    calls = {body: [b for node in body.graph.nodes for b in callees(node)] for body in bodies}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as cycle:
        raise Error(
            Code.UNIMPLEMENTED,
            f"The function {cycle.args[1][0].name!r} calls itself, and tf.saved_model.load "
            "refuses recursion. Write it as a loop.",
        ) from None
