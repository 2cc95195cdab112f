"""Turn nodes as a file has them into a graph that the other passes can take."""

from scheduler.graph.graph import Graph
from scheduler.graph.order import stable_order
from scheduler.passes.check import Functions, check
from scheduler.passes.frames import lift_frames
from scheduler.passes.references import read_references
from scheduler.passes.unfuse import unfuse


def prepare(graph: Graph, library: Functions) -> Graph:
    return lift_frames(unfuse(read_references(check(stable_order(graph), library))))
