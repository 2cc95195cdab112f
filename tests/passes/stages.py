"""A graph at the stages between a file and the compiler."""

from types import SimpleNamespace

from devices import DeviceSet
from scheduler.passes.place import Site, place
from scheduler.runtime.environment import Environment
from scheduler.runtime.resources import ModelState
from tests.graphs import CPUS


def graph_of(g, feeds, fetches, targets=()):
    """Checked and sorted, but not optimized."""
    return g.subgraph(feeds, fetches, targets).body().graph


def placed(graph, placement=None):
    """On three CPUs that have no variables yet, called from the first."""
    devices = DeviceSet(CPUS)
    homes = Environment(SimpleNamespace(devices=devices), ModelState)
    return place(graph, Site(devices.default.name), devices, homes, placement)


def names(graph):
    return [node.name for node in graph.nodes]


def ops(graph):
    """Those that do something, in order."""
    idle = ("Arg", "Const", "Identity", "IdentityN", "NoOp", "Return")
    return [node.op for node in graph.nodes if node.op not in idle]
