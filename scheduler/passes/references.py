"""Make explicit when a reference variable is read."""

from collections.abc import Sequence

from attrs import evolve

from devices.errors import invalid
from devices.kernels import find_op
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.order import stable_order
from scheduler.graph.structure import READ_REF, RETURN
from scheduler.graph.traversal import closure, readers_of
from scheduler.ops.deadness import ENTERS, EXITS, MERGES, NEXT_ITERATIONS, SWITCHES
from scheduler.passes.colocate import is_reference, wants_reference

_ONLY_FORWARD = ENTERS | EXITS | MERGES | NEXT_ITERATIONS | SWITCHES | {"RefIdentity"}


def read_references(graph: Graph) -> Graph:
    """Put a ReadRef on each edge from a reference to a plain input, just before its consumer.

    In TensorFlow an Identity of a reference shares the variable's buffer, and models rely on seeing
    an update through it, in a branch or a loop too. So a consumer that comes after a write reads
    the variable afresh.
    """
    references = {o for node in graph.nodes for o in node.outputs if is_reference(node, o.slot)}
    writers = [n for n in graph.nodes if n.op not in _ONLY_FORWARD and wants_reference(n, 0)]
    for node in writers:
        if node.inputs[0] not in references:
            raise node.blamed_for(
                invalid(f"{str(node.inputs[0])!r} must be a reference variable that is not fed.")
            )
    if not references:
        return graph
    namer = Namer(graph.by_name)
    shares_buffer: dict[Output, Output] = {}
    after_write = _descendants(writers, graph)
    nodes: dict[str, Node] = {}
    has_twins = False
    for node in graph.nodes:
        inputs = list(node.inputs)
        shared = shares_buffer.get(inputs[0], inputs[0]) if inputs else None
        if node.name in after_write and node.op not in MERGES and node.schema is not RETURN:
            inputs = [shares_buffer.get(output, output) for output in inputs]
        for index, source in enumerate(inputs):
            # The Return reads when all is done.
            is_plain = node.schema is not RETURN and not wants_reference(node, index)
            if source in references and is_plain:
                name = namer.fresh(f"{source.node}/value")
                producer = nodes.get(source.node) or graph[source.node]
                nodes[name] = _read(name, source, node, producer)
                inputs[index] = Output(name)
        if shared in references and node.op == "Identity":
            shares_buffer[Output(node.name)] = shared
        elif shared in references and after_write and _leads_inward(node):
            twin = _twin(namer.fresh(f"{node.name}/ref"), node, (shared, *inputs[1:]))
            nodes[twin.name], has_twins = twin, True
            references.update(twin.outputs)
            shares_buffer.update(zip(node.outputs, twin.outputs, strict=True))
        nodes[node.name] = evolve(node, inputs=tuple(inputs))
    graph = evolve(graph, nodes=tuple(nodes.values()))
    return stable_order(graph) if has_twins else graph  # Sorting drops the unread twins.


def _descendants(roots: Sequence[Node], graph: Graph) -> set[str]:
    """The nodes that follow these, by back edges too: an iteration follows the one before."""
    readers = readers_of(graph.nodes if roots else ())
    first = (reader for root in roots for reader in readers[root.name])
    return {node.name for node in closure(first, lambda node: readers[node.name])}


def _leads_inward(node: Node) -> bool:
    """Whether a node takes its first input, buffer and all, into a branch or a loop."""
    return node.op == "Switch" or (node.op == "Enter" and node.attrs["is_constant"])


def _twin(name: str, node: Node, inputs: tuple[Output, ...]) -> Node:
    """A node that takes the reference to where `node` takes its value."""
    schema = find_op(f"Ref{node.op}")
    assert schema is not None
    return evolve(node, name=name, op=schema.name, schema=schema, inputs=inputs, colocate_with=())


def _read(name: str, source: Output, consumer: Node, producer: Node) -> Node:
    # A Merge does not wait for all its inputs, nor share their deadness.
    after = () if consumer.op in MERGES else consumer.predecessors
    return Node(
        name,
        READ_REF.name,
        (source,),
        tuple(dict.fromkeys(other for other in after if other != source.node)),
        producer.device,
        schema=READ_REF,
        dtypes=(producer.dtypes[source.slot],),
        origin=consumer.origin,
    )
