"""What a plan says."""

import subprocess
import sys

import attrs
import numpy as np
import pytest

import scheduler
from devices.dtypes import FLOAT32, STRING
from scheduler import Code, Spec
from scheduler.api.runtime import process_of
from scheduler.passes.partition import partition
from scheduler.plans import Move, PlannedTransfer, Reason
from tests.gpu.fake_cupy import Machine, installed
from tests.graphs import Graph
from tests.plans.planning import plan_of


def reasons(plan):
    return {node.name: (node.device, node.reason) for node in plan.nodes}


async def test_each_node_has_its_reason():
    g = Graph()
    x = g.placeholder("x")
    asked = g.Sin(x, name="asked", device="/cpu:1")
    handle = g.variable("v", device="/cpu:2")
    outputs = [
        g.Cos(asked, name="beside", colocate_with=[asked]),
        g.Shape(asked, name="follower"),
        g.Tan(x, name="told", device="/cpu:1"),
        g.Exp(x, name="plain"),
        g.Log(x, name="wish", device="/gpu:0"),
        g.read(handle, name="read"),
    ]
    plan = await plan_of(g.subgraph([x], outputs), lambda n: "CPU:2" if n.op == "Tan" else None)
    assert reasons(plan) == {
        "x": ("CPU:0", Reason.DEFAULT),
        "asked": ("CPU:1", Reason.ASKED),
        "beside": ("CPU:1", Reason.COLOCATION),
        "follower": ("CPU:1", Reason.FOLLOWS),
        "told": ("CPU:2", Reason.PLACEMENT),
        "plain": ("CPU:0", Reason.DEFAULT),
        "wish": ("CPU:0", Reason.NO_SUCH_DEVICE),
        handle.node: ("CPU:2", Reason.ASKED),
        "read": ("CPU:2", Reason.RESOURCE),
        "return": ("CPU:0", Reason.DEFAULT),
    }
    assert plan.moves == (
        Move("told", "/device:CPU:1", "CPU:2", Reason.PLACEMENT),
        Move("wish", "/device:GPU:0", "CPU:0", Reason.NO_SUCH_DEVICE),
    )


@pytest.mark.parametrize("keeps_anchor", [True, False])
async def test_a_request_that_colocation_overrules_is_a_move(keeps_anchor):
    g = Graph()
    x = g.placeholder("x")
    anchor = g.Sin(x, device="/cpu:1")
    y = g.Cos(x, name="y", device="/cpu:2", colocate_with=[anchor])
    plan = await plan_of(g.subgraph([x], [anchor, y] if keeps_anchor else [y]))
    assert plan.moves == (Move("y", "/device:CPU:2", "CPU:1", Reason.COLOCATION),)


async def test_a_node_that_a_gpu_cannot_run():
    g = Graph()
    x = g.placeholder("x", STRING)
    function = g.subgraph([x], [g.StringLength(x, name="length", device="/gpu:0")])
    with installed(Machine()):
        plan = await plan_of(function, devices=["CPU:0", "GPU:0"])
    assert plan.moves == (Move("length", "/device:GPU:0", "CPU:0", Reason.OFF_GPU),)


async def test_a_device_of_another_task_has_its_full_name():
    g = Graph()
    y = g.Sin(x := g.placeholder("x"), device="/job:ps")
    plan = await plan_of(g.subgraph([x], [y]), devices=["CPU:0", "/job:ps/cpu:0"])
    assert plan.devices_used == ("CPU:0", "/job:ps/replica:0/task:0/device:CPU:0")
    assert not plan.moves


@pytest.mark.parametrize(
    ("declared", "shape", "size"), [((2, 3), (2, 3), 24), ((None, 3), (None, 3), None), (None,) * 3]
)
async def test_a_transfer_has_a_size_where_that_is_known(declared, shape, size):
    g = Graph()
    x = g.placeholder("x", shape=declared)
    y = g.Sum(g.Sin(x, device="/cpu:1"), 0, name="y", device="/cpu:1")
    there, back = (await plan_of(g.subgraph([x], [y]))).transfers
    assert there == PlannedTransfer("x", 0, "CPU:0", "CPU:1", Spec(FLOAT32, shape), size)
    assert (back.tensor, back.size) == ("y:0", declared and 12)


async def test_the_transfers_are_those_that_are_compiled():
    g = Graph()
    x = g.placeholder("x", shape=(4,))
    left, right = g.Split(0, x, num_split=2, name="halves", device="/cpu:1")
    a, b = (op(left, right, device="/cpu:2") for op in (g.Add, g.Mul))
    y = g.Neg(a, after=[b], name="y")
    async with scheduler.open_runtime(["CPU:0", "CPU:1", "CPU:2"]) as runtime:
        call = await runtime.instantiate(g.subgraph([x], [y]))
        tensors = [transfer.tensor for transfer in call.plan.transfers]
        cut = partition(process_of(runtime).executable(call.handle).program.graphs[0])
        assert call.plan.source == call.source
    assert tensors == ["x:0", "halves:0", "halves:1", "add:0", "^mul"]
    assert len(tensors) == sum(node.op == "_Send" for node in cut.nodes)


@pytest.mark.parametrize(("grows", "size"), [(False, 16), (True, None)])
async def test_a_called_function_has_a_plan_of_its_own(grows, size):
    g = Graph()
    cond = g.function(FLOAT32, name="cond")(lambda f, h: f.Less(f.Size(h), 100))

    @g.function(FLOAT32)
    def body(f, h):
        h = f.Sin(h, name="sin")
        return f.ConcatV2(h, h, 0) if grows else h

    x = g.placeholder("x", shape=(4,))
    function = g.subgraph([x], [g.while_(cond, body, x)])
    plan = await plan_of(function, lambda node: "CPU:1" if node.op == "Sin" else None)
    called = {function.name: function for function in plan.functions}
    assert list(called) == ["subgraph", "cond", "body"]
    assert [transfer.size for transfer in called["body"].transfers] == [size, size]
    assert reasons(plan)["sin"] == ("CPU:1", Reason.PLACEMENT)


async def test_a_traced_function_has_the_plan_of_its_latest_call():
    @scheduler.op(returns=lambda x: x)
    def mine(x):
        return x

    @scheduler.function
    def function(x):
        with scheduler.device("CPU:1"):
            return mine(x)

    async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
        call = await runtime.instantiate(function)
        with pytest.raises(scheduler.Error, match="after its first call") as caught:
            _ = call.plan
        assert caught.value.code is Code.FAILED_PRECONDITION
        for length, size in ((3, 24), (1, 8), (5, None), (3, 24)):  # A second size opens the axis.
            await call(np.zeros(length))
            assert call.plan.transfers[0].size == size
        assert [node.op for node in call.plan.nodes if node.device == "CPU:1"] == ["mine"]


def test_a_plan_is_frozen_data_that_outlasts_its_runtime():
    g = Graph()
    y = g.Sin(x := g.placeholder("x", shape=(2,)), name="y", device="/gpu:0")
    z = g.Cos(y, name="z", device="/cpu:1")
    with scheduler.open_blocking_runtime(["CPU:0", "CPU:1"]) as runtime:
        call = runtime.instantiate(g.subgraph([x], [z]))
        plan = call.plan
        assert call.plan is plan
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        plan.source = ""
    assert repr(plan) == "<Plan of subgraph: 4 nodes on CPU:0, CPU:1; 2 transfers, 1 move>"
    assert str(plan).splitlines()[1:] == [
        "",
        "subgraph, called on CPU:0",
        "  on CPU:0:",
        "    x       Arg     default",
        "    y       Sin     no such device",
        "    return  Return  default",
        "  on CPU:1:",
        "    z  Cos  asked for",
        "  transfers:",
        "    y:0  CPU:0 -> CPU:1  float32[2], 8 B",
        "    z:0  CPU:1 -> CPU:0  float32[2], 8 B",
        "  moves:",
        "    y  /device:GPU:0 -> CPU:0  no such device",
    ]


def test_nothing_is_loaded_until_it_is_asked_for():
    script = """if True:
        import sys, scheduler
        with scheduler.open_blocking_runtime() as runtime:
            runtime.instantiate(scheduler.function(abs))(1.0)
        unwanted = {"scheduler.plans", "scheduler.passes.auto", "scheduler.passes.shapes.inference"}
        assert unwanted.isdisjoint(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
