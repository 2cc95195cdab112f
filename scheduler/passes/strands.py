"""Split each device's nodes into strands, so that no node waits for what it does not need.

A *segment* is a run of nodes with all its waiting at the head, and every node in it depends on
that head. A *strand* is a row of segments, each of which depends on the one before. So whatever a
strand waits for, all the rest of it would have had to wait for anyway:

    CPU:0   a -> send      recv -> c        one strand: c needs a, by way of b
    CPU:1        recv -> b -> send          one strand
    CPU:1        call -> d                  another, since d needs neither a nor b
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set

from attrs import define, evolve

from devices.names import DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG, is_constant
from scheduler.ops.transfers import RECV_EDGE
from scheduler.passes.deadness import possibly_dead
from scheduler.passes.partition import cut

MAX_NODES = 1_000  # CPython's compiler takes more than linear time in a function's length.


@define(eq=False)
class _Segment:
    number: int
    strand: list["_Segment"]
    # On each device, the latest segment that this one is known to come after, or this one itself.
    latest: dict[DeviceSpec, "_Segment"]


def split_into_strands(graph: Graph, waits: Callable[[Node], bool]) -> list[list[Node]]:
    """Split a partitioned graph into strands, joined by transfers. The last has the Return.

    Arguments and constants are in none, since a strand has them from its start.
    """
    ordered = [node for node in graph.nodes if _is_given(node)]
    numbers: dict[str, tuple[int, int]] = {}
    for number, strand in enumerate(_strands(graph, waits)):
        for index, node in enumerate(node for segment in strand for node in segment):
            numbers[node.name] = (number, index // MAX_NODES)
            ordered.append(node)
    if len(ordered) > MAX_NODES:
        ordered = list(_with_fewer_controls(ordered, numbers, possibly_dead(graph)))
    strands: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node, region in cut(Graph(graph.name, tuple(ordered)), lambda n: numbers.get(n.name)):
        if region:
            strands[region].append(node)
    main = strands.pop(numbers[graph.nodes[-1].name])
    return [*strands.values(), main]


def _with_fewer_controls(
    nodes: Sequence[Node], strand_of: Mapping[str, Hashable], dead: Set[str]
) -> Iterator[Node]:
    """Of a node's control inputs from one strand, keep the last, to save transfers."""
    positions = {node.name: position for position, node in enumerate(nodes)}
    for node in nodes:
        if len(node.control_inputs) > 1 and dead.isdisjoint(node.control_inputs):
            in_order = sorted(node.control_inputs, key=positions.__getitem__)
            last = {strand_of.get(name, name): name for name in in_order}
            node = evolve(node, control_inputs=tuple(last.values()))
        yield node


def segments(graph: Graph, waits: Callable[[Node], bool]) -> list[list[Node]]:
    return [segment for strand in _strands(graph, waits) for segment in strand]


def _is_given(node: Node) -> bool:
    return node.schema is ARG or is_constant(node)


def _strands(graph: Graph, waits: Callable[[Node], bool]) -> list[list[list[Node]]]:
    """The nodes of each segment of each strand."""
    readers = Counter(name for node in graph.nodes for name in set(node.predecessors))
    strands: list[list[_Segment]] = []
    roots: dict[DeviceSpec, _Segment] = {}
    segment_of: dict[str, _Segment] = {}
    members: dict[_Segment, list[Node]] = defaultdict(list)

    def start_segment(device: DeviceSpec, after: Iterable[_Segment]) -> _Segment:
        candidates = [earlier for segment in after for earlier in segment.latest.items()]
        latest = dict(sorted(candidates, key=lambda pair: pair[1].number))
        known = [segment for where, segment in candidates if where == device]
        tails = (s for s in (*known, roots.get(device)) if s and s.strand[-1] is s)
        if tail := next(tails, None):
            strand = tail.strand
        else:
            strands.append(strand := [])
        strand.append(segment := _Segment(len(segment_of), strand, latest))
        latest[device] = segment
        return segment

    for node in graph.nodes:
        if _is_given(node):
            continue
        if node.schema is RECV_EDGE and readers[node.name] == 1:
            continue  # It goes at the head of its reader's segment.
        sources = [graph[name] for name in dict.fromkeys(node.predecessors)]
        recvs = [s for s in sources if s.schema is RECV_EDGE and s.name not in segment_of]
        needs = [name for source in recvs for name in source.predecessors]
        after = [segment_of[name] for name in (*node.predecessors, *needs) if name in segment_of]
        in_one_strand = all(segment.strand is after[0].strand for segment in after)
        if recvs or node.schema is RECV_EDGE or waits(node) or not in_one_strand:
            segment = start_segment(node.device, dict.fromkeys(after))
        elif after:
            segment = max(after, key=lambda segment: segment.number)
        elif node.device in roots:
            segment = roots[node.device]
        else:
            segment = roots[node.device] = start_segment(node.device, ())
        for member in (*recvs, node):
            members[segment].append(member)
            segment_of[member.name] = segment
    found = [[members[segment] for segment in strand] for strand in strands]
    for segment in members:  # They refer to each other, and would wait for the collector.
        segment.strand.clear()
        segment.latest.clear()
    return found
