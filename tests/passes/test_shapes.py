"""The shapes of a graph's values, as tracing asks for them: with nothing guessed."""

import numpy as np
import pytest
from hypothesis import given, settings

import scheduler
from devices.dtypes import FLOAT32, INT32, RESOURCE
from devices.kernels import all_ops
from devices.shapes import Shape
from scheduler.passes.shapes.abstract_values import AbstractValue
from scheduler.passes.shapes.inference import ShapeInference
from tests.graphs import Graph
from tests.native.shifting import shifting_examples

FLOATS = {"element_dtype": FLOAT32}


def infer(g, shapes, *fetches):
    """`shapes` maps each tensor to feed to its shape."""
    graph = g.subgraph(shapes, fetches).body().graph
    return ShapeInference().infer(graph, [*map(AbstractValue, shapes.values())]).results


def shapes_of(g, shapes, *fetches):
    return [known.shape for known in infer(g, shapes, *fetches)]


def counted_loop(scope, step, *state):
    """Three iterations of `step(f, counter, *state)`."""
    dtypes, name = [INT32, *(x.dtype for x in state)], f"loop_{len(scope.library)}"
    cond = scope.function(*dtypes, name=f"{name}_cond")(lambda f, n, *_: f.Less(n, 3))
    body = scope.function(*dtypes, name=name)(lambda f, n, *xs: (f.AddV2(n, 1), *step(f, n, *xs)))
    return scope.while_(cond, body, 0, *state)[1:]


@pytest.fixture
def g():
    return Graph()


@pytest.fixture
def x(g):
    return g.placeholder("x")


@settings(max_examples=4 * settings().max_examples)
@given(shifting_examples())
def test_claimed_shapes_are_the_actual_ones(example):
    try:
        results = example.expected()
    except scheduler.Error:
        return
    shapes = {feed: value.shape for feed, value in example.feeds.items()}
    for claimed, result in zip(
        shapes_of(example.graph, shapes, *example.fetches), results, strict=True
    ):
        assert claimed in (None, result.shape)


def test_every_rule_names_inputs_of_its_op():
    for op in all_ops().values():
        assert {*(op.shaped_by or ())} <= {arg.name for arg in op.inputs}, op.name


def test_shapes_flow_through_kernels(g, x):
    weights = np.ones((3, 3, 2, 4), np.float32)
    image = g.Relu(g.Conv2D(x, weights, strides=[1, 2, 2, 1], padding="SAME"))
    rows = g.Reshape(image, g.Pack(g.GatherV2(g.Shape(image), 0, 0), -1))
    shapes = shapes_of(g, {x: (5, 7, 6, 2)}, image, *g.TopKV2(rows, 2), g.ArgMax(rows, 0))
    assert shapes == [(5, 4, 3, 4), (5, 2), (5, 2), (48,)]


def test_measurements_become_constants(g, x):
    length = g.TensorListLength(g.TensorListFromTensor(x, -1))
    made = g.Shape(x), g.Size(x), g.Rank(x), g.ZerosLike(x), g.OnesLike(x), length
    assert [known.value.tolist() for known in infer(g, {x: (2, 1)}, *made)] == [
        [2, 1],
        2,
        2,
        [[0], [0]],
        [[1], [1]],
        2,
    ]


def test_what_depends_on_data_is_unknown(g, x):
    axis = g.placeholder("axis", INT32)
    found = g.Where(x)
    shapes = shapes_of(g, {x: (4,), axis: ()}, found, g.Sum(x, axis), *g.ShapeN(found, found))
    assert shapes == [None] * 4
    assert shapes_of(g, {x: None}, g.Tanh(x), g.Rank(x)) == [None, ()]


def test_a_node_whose_inputs_do_not_fit_is_left_to_fail(g, x):
    misfits = [
        g.AddV2(x, [1.0, 2.0]),
        g.BiasAdd(x, x),
        g.Reshape(x, [5]),
        g.Cumsum(x, 2),
        g.EnsureShape(x, shape=Shape((None, 4))),
    ]
    shapes = shapes_of(g, {x: (2, 3)}, *misfits)
    assert shapes == [None] * 5


def test_no_memory_is_taken_for_huge_shapes(g, x):
    row, column = g.Reshape(x, [1, -1]), g.Reshape(x, [-1, 1])
    square = g.Mul(row, column)
    impossible = g.Shape(g.Reshape(g.Where(x), np.full(3, 1 << 40)))
    made = square, g.Atan2(row, column), g.MatMul(column, row), g.ZerosLike(square), impossible
    shapes = shapes_of(g, {x: (1 << 20,)}, *made)
    huge = (1 << 20, 1 << 20)
    assert shapes == [huge, huge, None, huge, None]


def test_a_choice_on_data_has_the_shapes_that_its_branches_agree_on(g, x):
    first = g.function(FLOAT32, name="first")(lambda f, a: (f.Neg(a), a))
    second = g.function(FLOAT32, name="second")(lambda f, a: (a, f.Sum(a, 0)))
    shapes = shapes_of(g, {x: (2,)}, *g.if_(x, first, second, x))
    assert shapes == [(2,), None]


def test_recursion_is_left_alone(g, x):
    done = g.function(INT32, FLOAT32, name="done")(lambda f, n, a: a)
    again = g.function(INT32, FLOAT32, name="again", returns=[FLOAT32])(
        lambda f, n, a: f.if_(n, "again", done, f.Sub(n, 1), f.Pack(a, a))
    )
    assert shapes_of(g, {x: (2,)}, g.op(again, 1000, x)) == [None]


def test_loop_variables_that_change_shape_are_unknown(g, x):
    made = counted_loop(g, lambda f, n, a, b, c: (f.Neg(a), f.ConcatV2(b, b, 0), b), x, x, x)
    assert shapes_of(g, {x: (2,)}, *made) == [(2,), None, None]


@pytest.mark.parametrize(
    ("reserved", "read", "stacked"),
    [
        ([2], -1, (3, 2)),
        ([-1], [-1], (3, 2)),
        (-1, [2], (3, 2)),
        (-1, [5], None),  # With no item set it would read as (3, 5).
        ([5], -1, None),
    ],
)
def test_a_list_that_a_loop_fills(g, x, reserved, read, stacked):
    def step(f, n, inputs, outputs):
        item = f.Neg(f.TensorListGetItem(inputs, n, -1, **FLOATS))
        return inputs, f.TensorListSetItem(outputs, n, item)

    lists = g.TensorListFromTensor(x, [-1]), g.TensorListReserve(reserved, 3, **FLOATS)
    _, outputs = counted_loop(g, step, *lists)
    shapes = shapes_of(g, {x: (3, 2)}, outputs, g.TensorListStack(outputs, read, **FLOATS))
    assert shapes[1] == stacked


def test_a_variable_has_its_declared_shape(g, x):
    handle = g.variable("table", shape=Shape((5, 2)))
    read = g.function(RESOURCE, name="read", noinline=True)(lambda f, v: f.read(v))
    looped, _ = counted_loop(g, lambda f, n, a, v: (f.AddV2(a, f.call(read, v)), v), x, handle)
    made = g.read(handle), g.ResourceGather(handle, [1, 1, 4], dtype=FLOAT32), looped
    assert shapes_of(g, {x: (5, 2)}, *made) == [(5, 2), (3, 2), (5, 2)]
