"""Passes learn all that they need of a new op from its declaration."""

import pytest

import scheduler
from devices.dtypes import FLOAT32
from devices.kernels import T, Tensor, Trait, all_ops, kernel, registry
from devices.kernels.variables import Variable
from scheduler.passes.access import access_of
from scheduler.passes.shapes.abstract_values import AbstractValue
from scheduler.passes.shapes.inference import ShapeInference
from scheduler.passes.simplify import simplify
from tests.graphs import Graph
from tests.passes.stages import graph_of, ops


@pytest.fixture
def g(monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(all_ops()))  # New ops last for one test.
    return Graph()


@pytest.mark.parametrize("is_removable", [False, True])
def test_a_new_op_that_forwards_its_input(g, is_removable):
    @kernel("Mark", Trait.FORWARDS, *[Trait.REMOVABLE] * is_removable)
    def mark(input: Tensor[T], /) -> Tensor[T]:
        return input

    x = g.placeholder("x")
    y = g.Neg(g.Mark(x))
    graph = graph_of(g, [x], [y])
    assert ops(simplify(graph)) == (["Neg"] if is_removable else ["Mark", "Neg"])
    assert ShapeInference().infer(graph, [AbstractValue((2, 3))]).results[0].shape == (2, 3)
    with scheduler.open_blocking_runtime() as runtime:
        assert runtime.run(g.subgraph([x], [y]), 2.0) == (-2,)


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_new_op_is_taken_to_write_unless_it_says_otherwise(g, is_read_only):
    @kernel("Inspect", *[Trait.READ_ONLY] * is_read_only, stateful=True)
    def inspect(variable: Variable, /) -> Tensor[FLOAT32]:
        return variable.read().sum()

    access = access_of(graph_of(g, [], [g.Inspect(g.variable("v"))]))
    assert access.uses and bool(access.writes) != is_read_only
    assert registry.find_op("Inspect").has_effects != is_read_only
