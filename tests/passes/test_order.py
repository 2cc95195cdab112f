"""The stable order, pruning, and what every pass must keep true."""

import pytest
from attrs import evolve
from hypothesis import given

from devices import DeviceSet
from scheduler.graph.graph import callees
from scheduler.graph.names import Namer
from scheduler.graph.traversal import prune
from scheduler.passes.inline import inline
from scheduler.passes.optimize import optimize
from scheduler.passes.partition import partition
from tests.graphs import CPUS, Graph
from tests.passes.printer import format_graph
from tests.passes.stages import graph_of, names, placed
from tests.strategies import examples


def test_the_order_is_depth_first_so_that_values_are_made_just_before_their_use():
    g = Graph()
    x = g.placeholder("x")
    a, b = g.Neg(x, name="a"), g.Abs(x, name="b")
    g.Exp(x, name="unneeded")
    y = g.Sub(g.Neg(b, name="b2"), g.Neg(a, name="a2"), name="y", after=[g.NoOp(name="first")])
    assert names(graph_of(g, [x], [y])) == ["x", "b", "b2", "a", "a2", "first", "y", "return"]


def test_pruning_keeps_parameters_and_what_results_and_targets_need():
    g = Graph()
    x, unused = g.placeholder("x"), g.placeholder("unused")
    target = g.NoOp(name="target", after=[g.Abs(x, name="by_control")])
    graph = graph_of(g, [x, unused], [g.Neg(x, name="kept"), g.Exp(g.Exp(unused))], [target])
    *nodes, end = graph.nodes
    pruned = prune(evolve(graph, nodes=(*nodes, evolve(end, inputs=end.inputs[:1]))))
    assert names(pruned) == ["x", "unused", "kept", "by_control", "target", "return"]


def assert_well_formed(graph):
    """Names are unique, each node follows its predecessors, and dtypes fit."""
    seen = {}
    for node in graph.nodes:
        assert node.name not in seen and seen.keys() >= set(node.predecessors)
        dtypes = [seen[name].dtypes[slot] for name, slot in node.inputs]
        for body in callees(node):
            assert node.op == "Frame" or list(body.input_dtypes) in (dtypes, dtypes[1:])
        seen[node.name] = node
    assert graph.nodes[-1].op == "Return" and seen.keys() >= set(graph.parameters)


@given(examples())
def test_each_pass_gives_a_sound_graph_the_same_each_time_and_leaves_its_argument(example):
    graph = example.step(example.graph.model()).body().graph
    results = [graph.dtype(result) for result in graph.results]
    for rewrite in (inline, prune, optimize, placed, partition):
        before = format_graph(graph)
        rewritten = rewrite(graph)
        assert format_graph(graph) == before
        assert format_graph(rewrite(graph)) == format_graph(rewritten)
        assert_well_formed(graph := rewritten)
        assert [graph.dtype(result) for result in graph.results] == results
    for node in graph.nodes:
        assert not node.device or node.device in DeviceSet(CPUS)
        sources = (graph[name] for name in node.predecessors)
        assert node.op == "_Recv" or all(not s.device or s.device == node.device for s in sources)


@pytest.mark.parametrize("wanted", [["a", "a", "a_1", "a"], ["a_1", "a", "a", "a_1"]])
def test_fresh_names_differ_from_all_others(wanted):
    namer = Namer(["a_2"])
    assert len({"a_2", *map(namer.fresh, wanted)}) == 5
