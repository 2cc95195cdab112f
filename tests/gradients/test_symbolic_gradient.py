"""The SymbolicGradient op, and the library's gradient table."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import scheduler
from devices.dtypes import FLOAT32, FLOAT64, INT32, RESOURCE
from scheduler.graph.attributes import FunctionRef
from scheduler.graph.graph import Body, callees
from scheduler.passes.gradients import gradient
from scheduler.passes.optimize import optimize
from tests.gradients.building import body_in, model_of, run_gradient, symbolic_gradient
from tests.graphs import Graph, T

F = FLOAT64


@pytest.fixture
def g():
    g = Graph()
    g.function(T, name="cube")(lambda f, x: f.Mul(f.Square(x), x))
    g.function(T, T, name="passes_twice")(lambda f, x, dy: f.AddV2(dy, dy))
    g.function(F, name="outer")(lambda f, x: f.Square(f.op("cube", x)))
    return g


async def test_of_an_op(runtime, g):
    xs = [[[1.0, 2.0]], [[3.0], [4.0]]]
    attrs = {"T": F, "transpose_a": True, "transpose_b": True}
    da, db = await run_gradient(runtime, g, "MatMul", xs, [np.eye(2)], attrs)
    assert (da, db) == ([[3, 4]], [[1], [2]])


async def test_what_gets_no_gradient_gets_zeros_of_its_own_type(runtime, g):
    @g.function(F, INT32, F, np.dtype(bool), np.dtype(object))
    def reshaped(f, x, shape, unused, flag, text):
        return f.Reshape(x, shape), f.Size(x), x

    xs = [[1.0], np.int32([1, 1]), [5.0, 6.0], True, np.array(b"text", object)]
    gradients = await run_gradient(runtime, g, reshaped, xs, [[[2.0]], np.int32(7), [3.0]])
    assert gradients == [[5], [0, 0], [0, 0], False, b""]


async def test_integer_arithmetic_has_integer_gradients_as_in_tensorflow(runtime, g):
    xs, dys = np.int32([2, 3]), np.int32([5])
    assert await run_gradient(runtime, g, "Mul", xs, dys, {"T": INT32}) == [15, 10]


async def test_the_table_comes_before_the_body_and_gets_the_attrs(runtime, g):
    assert await run_gradient(runtime, g, "cube", [2.0], [1.0], {"T": F}) == [12]
    assert await run_gradient(runtime, g, "cube", [2.0], [1.0], {"T": F}, cube="passes_twice") == [
        2
    ]


async def test_the_table_serves_callees_branches_and_ops(runtime, g):
    assert await run_gradient(runtime, g, "outer", [2.0], [1.0], cube="passes_twice") == [32]
    chooses = g.function(F, name="chooses")(lambda f, x: f.if_(x, "outer", "outer", x))
    g.function(F, F, name="negates")(lambda f, x, dy: f.Neg(dy))
    assert await run_gradient(runtime, g, chooses, [2.0], [1.0], outer="negates") == [-1]
    rounds = g.function(F, name="rounds")(lambda f, x: f.Square(f.Floor(x)))
    assert await run_gradient(runtime, g, rounds, [3.5], [1.0], Floor="passes_twice") == [12]
    assert await run_gradient(
        runtime, g, "Floor", [3.5], [1.0], {"T": F}, Floor="passes_twice"
    ) == [2]


async def test_of_a_symbolic_gradient(runtime, g):
    attrs = {"f": FunctionRef("cube", {"T": F}), "Tin": (F, F), "Tout": (F,)}
    assert await run_gradient(runtime, g, "SymbolicGradient", [2.0, 5.0], [1.0], attrs) == [60, 12]


async def test_a_variables_gradient_is_that_of_its_value(runtime, g):
    @g.function(RESOURCE, RESOURCE)
    def reads(f, v, unused):
        gathered = f.ResourceGather(v, [[1, 1], [0, 1]], batch_dims=1, dtype=FLOAT32)
        return f.Square(f.read(v)), gathered, f.ResourceGatherNd(v, [[0, 0]], dtype=FLOAT32)

    v, unused = g.variable("v"), g.variable("unused", INT32)
    g.on_load(g.AssignVariableOp(v, [[1.0, 2.0], [3.0, 4.0]]), g.AssignVariableOp(unused, [7]))
    dys = [np.full(shape, value, FLOAT32) for shape, value in [((2, 2), 1), ((2, 2), 10), (1, 100)]]
    results = await runtime.run(g.subgraph([], symbolic_gradient(g, reads, [v, unused], dys)))
    assert [result.tolist() for result in results] == [[[102, 24], [16, 18]], [0]]


@pytest.mark.parametrize(
    ("f", "attrs", "dys", "table", "code", "message"),
    [
        ("Floor", {"T": F}, 1, {}, "INVALID_ARGUMENT", "declared to have no gradient"),
        ("Shape", {"T": F}, 1, {}, "INVALID_ARGUMENT", "declared to have no gradient"),
        ("Unique", {"T": F}, 2, {}, "NOT_FOUND", "Unique has no gradient"),
        ("missing", {}, 1, {}, "NOT_FOUND", "no function or op 'missing'"),
        ("cube", {}, 1, {}, "NOT_FOUND", "'T' is missing"),
        ("Sin", {"T": F}, 2, {}, "INVALID_ARGUMENT", "must take"),
        ("cube", {"T": FLOAT32}, 1, {}, "INVALID_ARGUMENT", "must take"),
        ("outer", {}, 1, {"cube": "missing"}, "NOT_FOUND", "the gradient of 'cube'"),
        ("outer", {}, 1, {"cube": "outer"}, "INVALID_ARGUMENT", "'outer' must take"),
    ],
)
async def test_faults(runtime, g, f, attrs, dys, table, code, message):
    with pytest.raises(scheduler.Error, match=message) as caught:
        await run_gradient(runtime, g, f, [1.0], [1.0] * dys, attrs, **table)
    assert caught.value.code.name == code


async def test_a_function_that_holds_its_own_gradient_is_refused(runtime, g):
    g.function(F, name="endless")(lambda f, x: symbolic_gradient(f, "endless", [x], [x]))
    with pytest.raises(scheduler.Error, match="its own gradient") as caught:
        await run_gradient(runtime, g, "endless", [1.0], [1.0])
    assert caught.value.code.name == "RESOURCE_EXHAUSTED"


def chain_of_gradients(g, f, count):
    x = y = g.placeholder("x", F)
    for _ in range(count):
        (y,) = symbolic_gradient(g, f, [x], [y])
    return g.subgraph([x], [y]).body().graph


def test_many_nodes_share_one_gradient(g):
    graph = chain_of_gradients(g, "outer", 50)
    assert len({body for node in graph.nodes for body in callees(node)}) == 1
    assert not any(node.schema.waits for node in optimize(graph).nodes)


def test_noinline_is_honoured(g):
    kept = g.function(F, name="kept", noinline=True)(lambda f, x: f.Sin(x))
    assert sum(node.schema.waits for node in optimize(chain_of_gradients(g, kept, 3)).nodes) == 3


def test_gradient_nodes_ask_for_their_forward_nodes_devices(g):
    @g.function(F)
    def staged(f, x):
        return f.Sin(f.call("cube", x, attrs={"T": F}, device="/cpu:1"), device="/cpu:2")

    graph = gradient(body_in(g, staged), (0,)).graph
    placed = {(node.origin.name, str(node.device)) for node in graph.nodes if node.op == "Mul"}
    assert placed == {
        ("sin", "/device:CPU:2"),
        ("mul", "/device:CPU:1"),
        ("square", "/device:CPU:1"),
    }


def test_a_gradient_is_built_lazily_once_and_goes_with_its_function(g):
    builds = []

    def build():
        builds.append(None)
        return body_in(g, "outer").graph

    body = Body("outer", (F,), (F,), build)
    derived = gradient(body, (0,))
    assert gradient(body, (0,)) is derived
    assert not builds
    graph = weakref.ref(derived.graph)
    del body, derived
    gc.collect()
    assert graph() is None


def test_the_rules_are_not_imported_until_a_gradient_is_needed():
    script = """
import sys, scheduler
from tests.graphs import Graph
g = Graph()
g.function(name="f")(lambda f: 1.0)
with scheduler.open_blocking_runtime() as runtime:
    runtime.run(g.subgraph([], [g.call("f")]))
assert "scheduler.passes.gradients" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_the_requirements_follow_the_table(g):
    g.function(F, name="exotic")(lambda f, x: f.op("Forward", x))
    g.function(F, F, name="exotic_gradient")(lambda f, x, dy: f.op("Backward", dy))
    calls = g.function(F, name="calls")(lambda f, x: f.op("exotic", x))
    x = g.placeholder("x", F)
    gradients = [symbolic_gradient(g, f, [x], [x])[0] for f in (calls, "exotic", "Unknown")]
    fetches = [g.op(calls, x), *gradients]
    model = model_of(g, exotic="exotic_gradient")
    needs = [model.subgraph([x], [fetch]).requirements().unsupported for fetch in fetches]
    assert needs == [["Forward"], ["Backward", "Forward"], ["Backward"], ["Unknown"]]
