import subprocess
import sys
import zlib

import numpy as np
import pytest
import trio
from hypothesis import given, reject

import scheduler
from devices.dtypes import BOOL, INT32
from scheduler import Code
from scheduler.formats import encoding
from tests.export.samples import (
    X,
    counter,
    ops,
    parsed,
    partitions,
    three_stages,
    training_step,
    without_test_ops,
    word_counter,
)
from tests.graphs import CPUS, Graph, T
from tests.strategies import examples

TWO = ["CPU:0", "CPU:1"]


def scattered(node):
    return CPUS[zlib.crc32(node.name.encode()) % 3]


def reloaded(g, feeds, fetches, targets=(), placement=None):
    data = scheduler.partition(g.subgraph(feeds, fetches, targets), CPUS, placement=placement)
    return scheduler.load(data).subgraph(feeds, fetches, targets)


def assert_two_partitions(data):
    graph = parsed(data)
    calls = ops(graph.node)
    assert (calls["PartitionedCall"], calls["StatefulPartitionedCall"]) == (2, 1)
    assert len(graph.library.function) == 3
    assert list(partitions(graph)) == TWO
    for function in partitions(graph).values():
        inside = ops(function.node_def)
        assert (inside["_Send"], inside["_Recv"]) == (1, 1)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"called_by": "PartitionedCall"},
        {"called_by": "StatefulPartitionedCall"},
        {"called_by": "PartitionedCall", "call_device": "/cpu:1"},
        {"called_by": "name", "call_device": "/cpu:1"},
    ],
)
async def test_three_stages(runtime, constant, how):
    feeds = [] if constant else ["x"]
    data = scheduler.partition(three_stages(constant=constant, **how).subgraph(feeds, ["c"]), TWO)
    assert_two_partitions(data)
    (c,) = await runtime.run(scheduler.load(data).subgraph(feeds, ["c"]), *[X][: len(feeds)])
    np.testing.assert_array_equal(c, -(X**2) if constant else -((2 * X) ** 2))


async def test_a_traced_function_has_its_parameters_names(runtime):
    @scheduler.function
    def middle(a, scale):
        with scheduler.device("CPU:1"):
            return a * scale + 1

    @scheduler.function
    def stages(x):
        with scheduler.device("CPU:0"):
            a = x + 1
        b = middle(a, 3)
        with scheduler.device("CPU:0"):
            return b - 1

    data = scheduler.partition(stages, TWO, X)
    assert_two_partitions(data)
    (y,) = await runtime.run(scheduler.load(data).subgraph(["x"], ["output_0"]), X)
    np.testing.assert_array_equal(y, (X + 1) * 3)


def test_the_names_and_attrs_are_tensorflows():
    g = three_stages()
    g.NoOp(name="go", after=["b"], device="/cpu:1")
    graph = parsed(scheduler.partition(g.subgraph(["x"], ["c"], ["go"]), TWO))
    first, second = (
        f"subgraph-partition-/job_localhost/replica_0/task_0/device_CPU_{n}_0" for n in range(2)
    )
    gather = "stateful_partitioned_call/subgraph/output_aggregator_0"
    calls = [f"partitioned_call/{first}", f"partitioned_call/{second}"]
    assert {node.name: (node.op, list(node.input)) for node in graph.node} == {
        "x": ("Placeholder", []),
        calls[0]: ("PartitionedCall", ["x"]),
        calls[1]: ("PartitionedCall", []),
        gather: ("StatefulPartitionedCall", calls),
        "c": ("Identity", [gather]),
        f"const/unused/{second}": ("Identity", [f"{gather}:1"]),
        "go": ("Identity", [gather]),
    }
    assert {node.device for node in graph.node} == {CPUS[0]}
    assert all(node.attr["_noinline"].b for node in graph.node if node.op.endswith("Call"))
    assert all(function.attr["_noinline"].b for function in graph.library.function)
    assert ops(graph.library.function[2].node_def) == {"IdentityN": 1}

    zero, one = partitions(graph).values()
    assert [ret.partition(":")[0] for ret in zero.ret.values()] == ["c/partition_renamed"]
    assert list(one.ret.values()) == [f"const/unused/{second}:output:0"]
    (send,) = (node for node in one.node_def if node.op == "_Send")
    assert set(one.control_ret.values()) == {send.name, "go"}
    assert {node.device for node in one.node_def} == {CPUS[1]}
    key = [send.attr[name].s.decode() for name in ("send_device", "recv_device", "tensor_name")]
    assert key == [CPUS[1], CPUS[0], "edge_2_b"]


def test_a_control_edge_is_an_empty_constant_and_an_identity():
    g = Graph()
    g.NoOp(name="after", after=[g.Neg(g.placeholder("x"), name="before")], device="/cpu:1")
    zero, one = partitions(
        parsed(scheduler.partition(g.subgraph(["x"], [], ["after"]), TWO))
    ).values()
    assert ops(zero.node_def) == {"Neg": 1, "Const": 2, "_Send": 1}
    assert ops(one.node_def) == {"_Recv": 1, "Identity": 1, "NoOp": 1, "Const": 1}


def test_one_device_leaves_the_graph_as_it_is():
    g = three_stages(constant=True)
    g.Identity(g.Unpack(g.Identity(g.const(X), name="i"), num=3, name="u")[2], name="last")
    graph = parsed(scheduler.partition(g.subgraph([], ["c", "u:1", "last"]), ["CPU:0"]))
    wanted = {n.name: n for n in parsed(g.encoded()).node if n.name != "x"}
    assert {n.name: (n.op, n.input) for n in graph.node} == {
        name: (n.op, n.input) for name, n in wanted.items()
    }
    assert not graph.library.function


def test_a_graph_that_is_all_on_another_device_has_one_device():
    g = Graph()
    y = g.Mul(g.placeholder("x"), 2.0, device="/cpu:1")
    graph = parsed(scheduler.partition(g.subgraph(["x"], [y]), TWO))
    assert {node.device for node in graph.node} == {CPUS[1]}


def test_devices_need_not_exist_and_the_target_is_the_host():
    g = Graph()
    y = g.Neg(g.Neg(g.placeholder("x"), device="/gpu:0"))
    graph = parsed(scheduler.partition(g.subgraph(["x"], [y]), [*TWO, "GPU:0"], target="CPU:1"))
    assert list(partitions(graph)) == ["CPU:1", "GPU:0"]
    assert {node.device for node in graph.node if node.op != "Placeholder"} == {CPUS[1]}


async def test_any_slot_can_be_fed_or_fetched(runtime):
    g = Graph()
    first = g.Unpack(g.placeholder("x"), num=3, name="first", device="/cpu:1")
    g.Unpack(g.Pack(first[0], first[2], first[2]), num=3, name="second", device="/cpu:2")
    function = reloaded(g, ["x", "first:2"], ["second:2", "second:0", "x", "first:2"])
    results = await runtime.run(function, X, 7.0)
    assert [result.tolist() for result in results] == [7, 1, X.tolist(), 7]


def test_a_node_that_is_fed_and_fetched_is_refused():
    g = Graph()
    g.Unpack(g.const(X), num=3, name="parts")
    with pytest.raises(scheduler.Error, match="'parts' is fed and must also run"):
        scheduler.partition(g.subgraph(["parts:0"], ["parts:1"]), TWO)


async def test_deadness_crosses_partitions(runtime):
    g = Graph()
    x, choice = g.placeholder("x"), g.placeholder("choice", BOOL)
    (y,) = g.switch_cond(
        choice, lambda x: g.Neg(x, device="/cpu:1"), lambda x: g.const(X, device="/cpu:2"), x
    )
    function = reloaded(g, [x, choice], [y])
    assert (await runtime.run(function, 5.0, True))[0] == -5
    assert (await runtime.run(function, 5.0, False))[0].tolist() == X.tolist()


async def test_a_tensorflow_1_loop_stays_on_one_device(runtime):
    g = Graph()
    n = g.placeholder("n", INT32)

    def body(i, total, n):
        return g.Add(i, 1, device="/cpu:1"), g.Add(total, i, device="/cpu:2")

    _, total = g.frame_loop(lambda i, total, n: g.Less(i, n), body, [g.const(0)] * 2, [n])
    y = g.Neg(total, device="/cpu:1")
    data = scheduler.partition(g.subgraph([n], [y]), CPUS)
    inside = [ops(function.node_def) for function in partitions(parsed(data)).values()]
    assert [(found["NextIteration"], found["Add"]) for found in inside] == [(2, 2), (0, 0)]
    assert await runtime.run(scheduler.load(data).subgraph([n], [y]), 5) == (-10,)


async def test_an_update_in_a_loop_that_no_result_needs(runtime):
    g = Graph()

    @g.function()
    def count(f):
        def body(i, v):
            f.AssignAddVariableOp(v, 1.0)
            return f.Add(i, 1)

        return f.frame_loop(lambda i, v: f.Less(i, 3), body, [f.const(0)], [f.variable("v")])

    v = g.variable("v")
    g.on_load(g.AssignVariableOp(v, 10.0))
    assert await runtime.run(reloaded(g, [], [g.read(v, after=[g.op(count)])])) == (13,)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("devices", [["CPU:0"], TWO])
async def test_variables_start_as_restored_and_keep_their_updates(runtime, reference, devices):
    data = scheduler.partition(counter(10, reference=reference), devices)
    function = scheduler.load(data).subgraph(["step"], ["total"])
    assert [(await runtime.run(function, 2.0))[0] for _ in range(3)] == [12, 14, 16]


@pytest.mark.parametrize("suffix", ["", "V2"])
async def test_tables_are_filled_once(runtime, suffix):
    data = scheduler.partition(word_counter(suffix), TWO)
    function = scheduler.load(data).subgraph(["word"], ["count", "number"])
    assert [await runtime.run(function, word) for word in "aac"] == [(101, 7), (102, 7), (1, -1)]


async def test_variables_in_loops_and_branches(runtime):
    step = training_step()
    data = scheduler.partition(step, CPUS, X, 2, placement=scattered)
    function = scheduler.load(data).subgraph(["x", "times"], ["loss", "steps"])
    for times in (2, 0, 3):
        wanted = await runtime.run(step, X, times)
        assert await runtime.run(function, X, times) == (wanted["loss"], wanted["steps"])


@pytest.mark.parametrize("devices", [["CPU:0"], TWO])
async def test_an_update_runs_although_no_result_needs_it(runtime, devices):
    count = scheduler.Variable(0)

    @scheduler.function
    def post_increment():
        before = count.read()
        with scheduler.device(devices[-1]):
            count.assign(before + 1)
        return before

    model = scheduler.load(scheduler.partition(post_increment, devices))
    assert [await runtime.run(model.subgraph([], ["output_0"])) for _ in range(2)] == [(0,), (1,)]


def test_a_variable_that_would_never_have_a_value_is_refused():
    g = Graph()
    with pytest.raises(scheduler.Error, match="'v' has no value") as caught:
        scheduler.partition(g.subgraph([], [g.read(g.variable("v"))]), TWO)
    assert caught.value.code is Code.FAILED_PRECONDITION


async def test_a_library_function_is_given_its_attrs(runtime):
    g = Graph()

    @g.function(T)
    def double(f, a):
        return f.Neg(f.Add(a, a, device="/cpu:1"))

    data = scheduler.partition(g.model().library["double"], TWO, attrs={"T": "int32"})
    (y,) = await runtime.run(scheduler.load(data).subgraph(["arg0"], ["result0"]), 4)
    assert (y, y.dtype) == (-8, INT32)


async def test_a_partitioned_file_can_be_partitioned_again(runtime):
    g = Graph()
    a = g.Neg(g.placeholder("x"), name="a")
    g.Add(g.Square(a, device="/cpu:1"), a, name="c")
    once = reloaded(g, ["x"], ["c"])
    data = scheduler.partition(once, CPUS, placement=lambda node: CPUS[len(node.op) % 2 + 1])
    data = scheduler.partition(scheduler.load(data).subgraph(["x"], ["c"]), CPUS, target="CPU:2")
    sends = [n for f in parsed(data).library.function for n in f.node_def if n.op == "_Send"]
    assert len({send.attr["tensor_name"].s for send in sends}) == len(sends) > 2
    assert await runtime.run(scheduler.load(data).subgraph(["x"], ["c"]), 3.0) == (6,)


@given(examples())
def test_generated_graphs_give_the_same_answers(example):
    async def outcomes(function):
        async with scheduler.open_runtime(CPUS) as runtime:
            return [await runtime.run(function, *example.feeds.values()) for _ in range(2)]

    original = example.step(without_test_ops(example))
    try:
        data = scheduler.partition(original, CPUS, placement=scattered)
    except scheduler.Error as error:
        assert "is fed and must also run" in error.message
        reject()
    wanted = trio.run(outcomes, original)
    np.testing.assert_equal(trio.run(outcomes, example.step(scheduler.load(data))), wanted)


def test_the_same_function_gives_the_same_bytes():
    first, second = (scheduler.partition(counter(1), CPUS, placement=scattered) for _ in range(2))
    assert first == second


def test_a_graph_past_protobufs_limit_is_refused(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_MESSAGE_BYTES", 1000)
    g = Graph()
    with pytest.raises(scheduler.Error, match=r"2 GiB.*runtime\.save") as caught:
        scheduler.partition(g.subgraph([], [g.const(np.arange(1000))]), TWO)
    assert caught.value.code is Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"function": np.sin}, "not a function that can be exported"),
        ({"devices": 2}, "devices must be a list"),
        ({"devices": []}, "at least one device"),
        ({"devices": ["cpu 0"]}, "not a device name"),
        ({"target": "CPU:5"}, "There is no device"),
        ({"placement": "auto"}, "placement must be a function"),
        ({"placement": lambda node: "CPU:5"}, "The placement failed"),
        ({"attrs": {"T": "int32"}}, "takes no attrs"),
    ],
)
def test_wrong_arguments(change, message):
    arguments = {"function": three_stages().subgraph(["x"], ["c"]), "devices": TWO}
    with pytest.raises(scheduler.Error, match=message):
        scheduler.partition(**arguments | change)


def test_a_device_that_traced_code_names_must_be_listed():
    with pytest.raises(scheduler.Error, match=r"no device /device:CPU:1.*samples\.py"):
        scheduler.partition(training_step(), ["CPU:0"], X, 1)


def test_importing_scheduler_does_not_import_the_exporter():
    script = "import sys, scheduler; sys.exit('scheduler.export' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_a_traced_function_may_call_two_files_whose_transfers_have_one_name(runtime):
    def partitioned(factor):
        @scheduler.function
        def stages(x):
            y = x * factor
            with scheduler.device("CPU:1"):
                y = np.tanh(y)
            return {"y": y * factor}

        return scheduler.load(scheduler.partition(stages, TWO, X)).subgraph(["x"], ["y"])

    first, second = partitioned(2), partitioned(3)
    both = scheduler.function(lambda x: (first(np.sin(x))[0], second(x)[0]))
    call = await runtime.instantiate(both)
    order = {node.name: node for node in both.select([X], {})[0].concrete({}).body.graph.nodes}
    assert "subgraph" in order["subgraph_1"].control_inputs
    np.testing.assert_allclose(
        await call(X), [2 * np.tanh(2 * np.sin(X)), 3 * np.tanh(3 * X)], 1e-5
    )
