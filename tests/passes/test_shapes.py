"""Specializing a graph to its arguments' shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scheduler
from devices.dtypes import FLOAT32, FLOAT64, INT32, RESOURCE, VARIANT
from devices.kernels import all_ops
from devices.shapes import Shape
from scheduler.graph.graph import callees
from scheduler.graph.nodes import ListShape
from scheduler.passes.shapes import specialize
from tests.evaluator import Evaluator
from tests.graphs import Graph
from tests.passes.specializing import Specialized, shifting_examples
from tests.simulation import Journal, patience, simulated
from tests.strategies import conditions, examples

FLOATS = {"element_dtype": FLOAT32}


def specialized(g, shapes, *fetches, **options):
    """`shapes` maps each tensor to feed to its shape."""
    return specialize(g.subgraph(shapes, fetches).body().graph, [*shapes.values()], **options)


def result_shapes(graph):
    return [graph[name].shapes[slot] for name, slot in graph.results]


def result_values(graph):
    return [graph[name].attrs["value"].tolist() for name, _ in graph.results]


def ops(graph):
    return [n.schema.name for n in graph.nodes if n.schema.name not in ("Arg", "Const", "Return")]


def only(graph, op):
    (node,) = (node for node in graph.nodes if node.schema.name == op)
    return node


def reachable(graph):
    graphs = [graph]
    for caller in graphs:
        graphs += {body.graph for node in caller.nodes for body in callees(node)} - {*graphs}
    return graphs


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


def bits(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in map(np.asarray, arrays)]


@settings(max_examples=2 * settings().max_examples)
@given(st.one_of(shifting_examples(), examples(failures=True)), conditions())
@simulated
async def test_claimed_shapes_are_the_actual_ones_and_outcomes_stay_the_same(example, how):
    evaluator = Evaluator(example.graph.definition())
    with Journal() as expected:
        try:
            wanted = bits(evaluator.run(example.feeds, example.fetches, example.targets))
        except scheduler.Error as error:
            wanted = error.code
    for audit in (False, True):  # An audit would keep alive what the pass wrongly dropped.
        function = Specialized(example.graph.model(), example, audit=audit)
        async with how.open() as runtime:
            step = await how.instantiate(runtime, function)
            with Journal() as journal, patience():
                try:
                    assert bits(await step(*example.feeds.values())) == wanted
                    assert journal.counts == expected.counts
                except scheduler.Error as error:
                    assert error.code == wanted


def test_every_rule_names_inputs_of_its_op():
    for op in all_ops().values():
        assert {*(op.shaped_by or ())} <= {arg.name for arg in op.inputs}, op.name


def test_shapes_flow_through_kernels(g, x):
    weights = np.ones((3, 3, 2, 4), np.float32)
    image = g.Relu(g.Conv2D(x, weights, strides=[1, 2, 2, 1], padding="SAME"))
    rows = g.Reshape(image, g.Pack(g.GatherV2(g.Shape(image), 0, 0), -1))
    graph = specialized(g, {x: (5, 7, 6, 2)}, image, *g.TopKV2(rows, 2), g.ArgMax(rows, 0))
    assert result_shapes(graph) == [(5, 4, 3, 4), (5, 2), (5, 2), (48,)]
    assert ops(graph) == ["Conv2D", "Relu", "Reshape", "TopKV2", "ArgMax"]


def test_measurements_become_constants(g, x):
    length = g.TensorListLength(g.TensorListFromTensor(x, -1))
    made = g.Shape(x), g.Size(x), g.Rank(x), g.ZerosLike(x), g.OnesLike(x), length
    graph = specialized(g, {x: (2, 1)}, *made)
    assert result_values(graph) == [[2, 1], 2, 2, [[0], [0]], [[1], [1]], 2]


def test_what_depends_on_data_is_unknown(g, x):
    axis = g.placeholder("axis", INT32)
    found = g.Where(x)
    graph = specialized(g, {x: (4,), axis: ()}, found, g.Sum(x, axis), *g.ShapeN(found, found))
    assert result_shapes(graph) == [None] * 4
    assert result_shapes(specialized(g, {x: None}, g.Tanh(x), g.Rank(x))) == [None, ()]


def test_a_node_whose_inputs_do_not_fit_is_left_to_fail(g, x):
    misfits = [
        g.AddV2(x, [1.0, 2.0]),
        g.BiasAdd(x, x),
        g.Reshape(x, [5]),
        g.Cumsum(x, 2),
        g.EnsureShape(x, shape=Shape((None, 4))),
    ]
    graph = specialized(g, {x: (2, 3)}, *misfits)
    assert result_shapes(graph) == [None] * 5
    assert ops(graph) == ["AddV2", "BiasAdd", "Reshape", "Cumsum", "EnsureShape"]


def test_no_memory_is_taken_for_huge_shapes(g, x):
    row, column = g.Reshape(x, [1, -1]), g.Reshape(x, [-1, 1])
    square = g.Mul(row, column)
    impossible = g.Shape(g.Reshape(g.Where(x), np.full(3, 1 << 40)))
    made = square, g.Atan2(row, column), g.MatMul(column, row), g.ZerosLike(square), impossible
    graph = specialized(g, {x: (1 << 20,)}, *made)
    assert result_shapes(graph) == [(1 << 20, 1 << 20), None, None, None, None]


def test_ops_that_change_nothing_are_bypassed(g, x):
    y = g.Tile(g.BroadcastTo(g.Reshape(x, [-1, 3]), g.Shape(x)), [1, 1])
    y = g.EnsureShape(g.Pad(g.Cast(y, DstT=FLOAT32), [[0, 0], [0, 0]]), shape=Shape((None, 3)))
    assert ops(specialized(g, {x: (2, 3)}, g.Cast(y, DstT=FLOAT64))) == ["Cast"]


def test_a_measured_tensor_is_still_computed_before_the_measurement_is_used(g, x):
    picked = g.GatherV2(x, g.ArgMax(x, 0), 0, name="picked")
    graph = specialized(g, {x: (2,)}, g.Mul(x, g.Cast(g.Size(picked), DstT=FLOAT32)))
    assert ops(graph) == ["ArgMax", "GatherV2", "Mul"]
    assert only(graph, "Mul").control_inputs == ("picked",)


def test_a_choice_on_a_constant_is_inlined(g, x):
    branches = [
        g.function(FLOAT32, name="negate")(lambda f, a: f.Neg(a)),
        g.function(FLOAT32, name="grow")(lambda f, a: f.Exp(a)),
    ]
    made = g.if_(g.Less(g.Rank(x), 2), *branches, x), g.case(g.Rank(x), branches, x)
    assert ops(specialized(g, {x: (2,)}, made[0])) == ["Neg"]
    assert ops(specialized(g, {x: (2, 2)}, made[0])) == ["Exp"]
    assert ops(specialized(g, {x: ()}, made[1])) == ["Neg"]
    graph = specialized(g, {x: (1, 1, 1)}, made[1])
    assert ops(graph) == ["Exp"]
    assert result_shapes(graph) == [(1, 1, 1)]


def test_a_choice_on_data_has_the_shapes_that_its_branches_agree_on(g, x):
    first = g.function(FLOAT32, name="first")(lambda f, a: (f.Neg(a), a))
    second = g.function(FLOAT32, name="second")(lambda f, a: (a, f.Sum(a, 0)))
    graph = specialized(g, {x: (2,)}, *g.if_(x, first, second, x))
    assert result_shapes(graph) == [(2,), None]
    assert result_shapes(only(graph, "If").attrs["else_branch"].graph) == [(2,), ()]


def test_a_callee_has_one_version_for_each_set_of_shapes(g, x):
    negate = g.function(FLOAT32, name="negate", noinline=True)(lambda f, a: f.Neg(a))
    graph = specialized(
        g, {x: (2,)}, g.call(negate, g.call(negate, x)), g.call(negate, g.Sum(x, 0))
    )
    assert sorted(result_shapes(callee) for callee in reachable(graph)[1:]) == [[()], [(2,)]]


def test_recursion_is_left_alone(g, x):
    done = g.function(INT32, FLOAT32, name="done")(lambda f, n, a: a)
    again = g.function(INT32, FLOAT32, name="again", returns=[FLOAT32])(
        lambda f, n, a: f.if_(n, "again", done, f.Sub(n, 1), f.Pack(a, a))
    )
    assert result_shapes(specialized(g, {x: (2,)}, g.op(again, 1000, x))) == [None]


def test_loop_variables_that_change_shape_are_unknown(g, x):
    made = counted_loop(g, lambda f, n, a, b, c: (f.Neg(a), f.ConcatV2(b, b, 0), b), x, x, x)
    assert result_shapes(specialized(g, {x: (2,)}, *made)) == [(2,), None, None]


def test_a_constant_that_goes_round_unchanged_is_constant_inside(g, x):
    def step(f, n, a, sizes):
        return f.Reshape(f.Neg(f.Reshape(a, sizes)), [-1]), f.Identity(sizes)

    graph = specialized(g, {x: (6,)}, *counted_loop(g, step, x, g.const([2, 3])))
    assert result_shapes(graph) == [(6,), (2,)]
    assert only(only(graph, "While").attrs["body"].graph, "Neg").shapes == ((2, 3),)


@pytest.mark.parametrize(
    ("reserved", "read", "element", "stacked"),
    [
        ([2], -1, (2,), (3, 2)),
        ([-1], [-1], (2,), (3, 2)),
        (-1, [2], (2,), (3, 2)),
        (-1, [5], (2,), None),  # With no item set it would read as (3, 5).
        ([5], -1, None, None),
    ],
)
def test_a_list_that_a_loop_fills(g, x, reserved, read, element, stacked):
    def step(f, n, inputs, outputs):
        item = f.Neg(f.TensorListGetItem(inputs, n, -1, **FLOATS))
        return inputs, f.TensorListSetItem(outputs, n, item)

    lists = g.TensorListFromTensor(x, [-1]), g.TensorListReserve(reserved, 3, **FLOATS)
    _, outputs = counted_loop(g, step, *lists)
    graph = specialized(g, {x: (3, 2)}, outputs, g.TensorListStack(outputs, read, **FLOATS))
    assert result_shapes(graph) == [element and ListShape(3, element), stacked]


def test_a_list_may_be_a_parameter(g):
    tensors = g.placeholder("tensors", VARIANT)
    stacked = g.TensorListStack(tensors, -1, **FLOATS)
    assert result_shapes(specialized(g, {tensors: ListShape(4, (2,))}, stacked)) == [(4, 2)]
    assert result_shapes(specialized(g, {tensors: ListShape(4, None)}, stacked)) == [None]


def test_a_variable_has_its_declared_shape_only_on_trust(g, x):
    handle = g.variable("table", shape=Shape((5, 2)))
    read = g.function(RESOURCE, name="read", noinline=True)(lambda f, v: f.read(v))
    looped, _ = counted_loop(g, lambda f, n, a, v: (f.AddV2(a, f.call(read, v)), v), x, handle)
    made = g.read(handle), g.ResourceGather(handle, [1, 1, 4], dtype=FLOAT32), looped
    assert result_shapes(specialized(g, {x: (5, 2)}, *made)) == [None] * 3
    trusting = specialized(g, {x: (5, 2)}, *made, trust_variables=True)
    assert result_shapes(trusting) == [(5, 2), (3, 2), (5, 2)]


def test_nested_loops_that_each_need_several_rounds_do_not_multiply(g, x):
    def nest(depth):
        def step(f, n, a, b, c):
            fresh = f.Pad(c, [[0, depth]])
            inner = counted_loop(f, nest(depth - 1), fresh, c, c)[2] if depth else c
            return f.ConcatV2(a, inner, 0), a, c

        return step

    graph = specialized(g, {x: (2,)}, *counted_loop(g, nest(24), x, x, x))
    assert result_shapes(graph)[:2] == [None, None]
    assert len(reachable(graph)) < 200


def test_calls_that_fan_out_with_ever_new_constants_do_not_multiply(g, x):
    callee = g.function(INT32, FLOAT32, name="f0", noinline=True)(lambda f, n, a: f.Neg(a))
    for level in range(1, 25):

        def body(f, n, a, inner=callee):
            twice = f.Mul(n, 2)
            return f.AddV2(f.call(inner, twice, a), f.call(inner, f.AddV2(twice, 1), a))

        callee = g.function(INT32, FLOAT32, name=f"f{level}", noinline=True)(body)
    assert len(reachable(specialized(g, {x: (2,)}, g.call(callee, 1, x)))) < 2000
