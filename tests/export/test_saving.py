import asyncio
import threading

import numpy as np
import pytest
import trio
from attrs import evolve
from hypothesis import given, reject

import scheduler
from devices.dtypes import FLOAT32, INT32, RESOURCE, STRING
from scheduler import Code
from scheduler.export import saving
from scheduler.formats import messages
from scheduler.graph.definitions import SetupStep
from scheduler.graph.nodes import Output
from tests.export.samples import (
    X,
    counter,
    ops,
    parsed,
    partitions,
    served,
    training_step,
    tree,
    without_test_ops,
    word_counter,
)
from tests.graphs import CPUS, Graph, as_array
from tests.strategies import examples


async def refused(runtime, function, path, match, *args, code=Code.UNIMPLEMENTED):
    with pytest.raises(scheduler.Error, match=match) as caught:
        await runtime.save(function, path / "model", *args)
    assert (caught.value.code, tree(path)) == (code, {})
    return caught.value


async def test_the_signature_has_the_parameters_names(runtime, tmp_path):
    @scheduler.function
    def affine(x, path, *, layer):
        return x * layer["scale"] + path, x.sum()

    await runtime.save(affine, tmp_path, X, path=2, layer={"scale": np.float32(3)})
    signature = served(tmp_path)
    assert {key: str(spec) for key, spec in signature.inputs.items()} == {
        "layer_scale": "float32[]",
        "path": "int64[]",
        "x": "float32[3]",
    }
    outputs = await runtime.run(signature, x=X, path=1, layer_scale=2)
    np.testing.assert_equal(outputs, {"output_0": X * 2 + 1, "output_1": 2})


async def test_training_goes_on_from_where_it_was(runtime, tmp_path):
    step = training_step()
    await runtime.run(step, X, 3)
    await runtime.save(step, tmp_path, X, 1)
    loaded = served(tmp_path)
    for times in (0, 2, 1):
        assert await runtime.run(loaded, x=X, times=times) == await runtime.run(step, X, times)


async def test_each_runtime_saves_its_own_values(runtime, tmp_path):
    count = counter(10)
    await runtime.run(count, step=5)
    async with scheduler.open_runtime() as other:
        await other.save(count, tmp_path / "other")
    await runtime.save(count, tmp_path / "used")
    assert await runtime.run(served(tmp_path / "other"), step=1) == {"total": 11}
    assert await runtime.run(served(tmp_path / "used"), step=1) == {"total": 16}


async def test_models_whose_variables_share_a_name_stay_apart(runtime, tmp_path):
    first, second = counter(10), counter(200, reference=True)

    @scheduler.function
    def both(step):
        def again():
            return second(step=step)["total"]

        before = first(step=step)["total"], again()
        return *before, scheduler.cond(step > 0, again, lambda: step)

    await runtime.save(both, tmp_path, np.float32(1))
    loaded = served(tmp_path)
    assert list((await runtime.run(loaded, step=1)).values()) == [11, 201, 202]
    assert list((await runtime.run(loaded, step=2)).values()) == [13, 204, 206]


@pytest.mark.parametrize("suffix", ["", "V2"])
async def test_tables_are_saved_with_their_entries(runtime, tmp_path, suffix):
    words = word_counter(suffix)
    await runtime.run(words, word="c")
    await runtime.save(words, tmp_path)
    assert await runtime.run(served(tmp_path), word="c") == {"count": 2, "number": -1}
    assert await runtime.run(served(tmp_path), word="b") == {"count": 201, "number": 8}


async def test_a_function_with_no_result_gets_one(runtime, tmp_path):
    limit = scheduler.Variable(np.array([b"a", b"bc"], object))
    await runtime.save(scheduler.function(lambda: limit.assign(limit.read())), tmp_path)
    assert await runtime.run(served(tmp_path)) == {"done": True}


async def test_a_subgraph_is_named_by_its_tensors(runtime, tmp_path):
    g = Graph()
    parts = g.Unpack(g.placeholder("in/x"), num=3, name="parts")
    await runtime.save(g.subgraph(["in/x:0"], [parts[0], parts[2]]), tmp_path)
    assert await runtime.run(served(tmp_path), **{"in/x": X}) == {"parts": 1, "parts_2": 3}


async def test_devices_are_kept_as_wishes(runtime, tmp_path):
    @scheduler.function
    def staged(x):
        with scheduler.device(CPUS[1]):
            hidden = np.tanh(x)
        return hidden * x

    await runtime.save(staged, tmp_path, X)
    assert list(partitions(parsed(scheduler.partition(served(tmp_path), CPUS)))) == [
        "CPU:0",
        "CPU:1",
    ]
    async with scheduler.open_runtime() as small:
        outputs = await small.run(served(tmp_path), x=X)
    np.testing.assert_array_equal(outputs["output_0"], np.tanh(X) * X)


async def test_large_constants_go_in_the_checkpoint_once(runtime, tmp_path):
    table = np.arange(1 << 19, dtype=np.float32)

    @scheduler.function
    def look_up(i):
        return table[i] + scheduler.cond(i > 0, lambda: table[i - 1], lambda: np.float32(0))

    await runtime.save(look_up, tmp_path, 1)
    assert sum(len(data or b"") for data in tree(tmp_path).values()) < 1.1 * table.nbytes
    assert (tmp_path / "saved_model.pb").stat().st_size < 20_000
    assert ops(scheduler.load(tmp_path).definition.nodes)["VarHandleOp"] == 1
    assert await runtime.run(served(tmp_path), i=70) == {"output_0": 139}


async def test_updates_during_the_write_are_not_saved(runtime, tmp_path, monkeypatch):
    g = Graph()
    v = g.variable("v")
    g.on_load(g.AssignVariableOp(v, X))
    in_place, value = g.ResourceScatterAdd(v, [0], [100.0]), g.read(v, name="value")
    model, write = g.model(), saving.write_saved_model

    def update_and_write(*args):
        assert threading.current_thread() is not threading.main_thread()
        trio.from_thread.run(runtime.run, model.subgraph([], [], [in_place.node]))
        write(*args)

    monkeypatch.setattr(saving, "write_saved_model", update_and_write)
    await runtime.save(model.subgraph([], [value]), tmp_path)
    assert (await runtime.run(model.subgraph([], [value])))[0][0] == 101
    np.testing.assert_equal(await runtime.run(served(tmp_path)), {"value": X})


@given(examples())
def test_generated_graphs_give_the_same_answers(tmp_path_factory, example):
    original, path = example.step(without_test_ops(example)), tmp_path_factory.mktemp("saved")

    async def compare():
        async with scheduler.open_runtime(CPUS) as runtime:
            await runtime.run(original, *example.feeds.values())
            try:
                await runtime.save(original, path)
            except scheduler.Error as error:
                assert "devices that it names" in error.message or "itself" in error.message
                return False
            loaded = served(path)
            feeds = {_key(tensor): value for tensor, value in example.feeds.items()}
            for _ in range(2):
                outputs = await runtime.run(loaded, **feeds)
                wanted = await runtime.run(original, *example.feeds.values())
                np.testing.assert_equal([outputs[_key(t)] for t in example.fetches], [*wanted])
            return True

    if not trio.run(compare):
        reject()


def _key(tensor):
    return f"{tensor.node}_{tensor.slot}" if tensor.slot else tensor.node


@pytest.mark.parametrize("nested", [False, True])
async def test_a_python_op_is_refused_with_the_users_line(runtime, tmp_path, nested):
    @scheduler.op(returns=lambda x: scheduler.Spec(x.dtype, x.shape))
    async def look_up(x):
        return x

    def fetch(x):
        return look_up(x)

    outer = (lambda x: scheduler.cond(x[0] > 0, fetch, np.negative, x)) if nested else fetch
    advice = "'look_up' is Python code.*pass its result in"
    error = await refused(runtime, scheduler.function(outer), tmp_path, advice, X)
    assert error.source == f"{__file__}:{fetch.__code__.co_firstlineno + 1}"


async def test_what_tensorflow_could_not_run_is_refused(runtime, tmp_path):
    g = Graph()

    @g.function(INT32, returns=[INT32])
    def endless(f, n):
        return f.op("endless", n)

    @g.function(RESOURCE)
    def reader(f, handle):
        return f.read(handle)

    recursion, received = g.op(endless, 1), g.recv("key", after=[g.send("key", 1.0)])
    await refused(runtime, g.subgraph([], [recursion]), tmp_path, "'endless' calls itself")
    await refused(runtime, g.subgraph([], [received]), tmp_path, "devices that it names")
    await refused(runtime, g.model().library[reader], tmp_path, "'arg0' is a resource")


async def test_a_variable_with_no_value_is_refused_until_it_has_one(runtime, tmp_path):
    g = Graph()
    v = g.variable("v", FLOAT32)
    initialize, value = g.AssignVariableOp(v, 4.0), g.read(v, name="value")
    model = g.model()
    read = model.subgraph([], [value])
    await refused(runtime, read, tmp_path, "'v' has no value", code=Code.FAILED_PRECONDITION)
    await runtime.run(model.subgraph([], [], [initialize.node]))
    await runtime.save(read, tmp_path)
    assert await runtime.run(served(tmp_path)) == {"value": 4}


async def test_the_path_of_an_asset_is_refused(runtime, tmp_path):
    g = Graph()
    v = g.variable("vocabulary", STRING)
    assign, path = g.AssignVariableOp(v, g.placeholder("asset", STRING)), g.read(v, STRING)
    init = SetupStep("init", {Output("asset"): as_array(f"{tmp_path}/assets/a")}, (assign.node,))
    model = scheduler.Model(evolve(g.definition(), setup=(init,), folder=tmp_path))
    await refused(runtime, model.subgraph([], [path]), tmp_path, "path of an asset")


def test_from_blocking_code_and_asyncio(tmp_path):
    async def save_from_asyncio():
        async with scheduler.open_runtime() as runtime:
            await runtime.save(counter(1), tmp_path / "asyncio")

    asyncio.run(save_from_asyncio())
    with scheduler.open_blocking_runtime() as runtime:
        runtime.save(counter(1), tmp_path / "blocking")
    assert tree(tmp_path / "asyncio") == tree(tmp_path / "blocking")
    with pytest.raises(scheduler.Error, match="closed"):
        runtime.save(counter(1), tmp_path / "late")


async def test_a_quantized_op_is_written_with_its_own_type(runtime, tmp_path):
    g = Graph()
    x = g.placeholder("x")
    y = g.Dequantize(*g.QuantizeV2(x, 0.0, 255.0, T=np.dtype("uint8")))
    g.signature("serving_default", {"x": x}, {"y": y})
    await runtime.save(g.model().signatures["serving_default"], tmp_path)
    assert (await runtime.run(served(tmp_path), x=2.4))["y"] == 2
    saved = messages.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert [node.attr["T"].type for node in nodes if "uantize" in node.op] == [12, 12]  # DT_QUINT8
