"""Ops that the user supplies to a loaded graph make a resource, pass it along and use it."""

import gc
import weakref

import numpy as np
import pytest

import scheduler
from devices.device_set import device_named
from devices.dtypes import RESOURCE, STRING
from scheduler.ops.user import supplied_ops
from tests.graphs import Graph, Tensor


class Index(dict):
    pass


@pytest.fixture
def made(monkeypatch):
    """Supply the ops, and give a weak reference to each index that they make."""
    references = []
    for name in ("IndexHandle", "FillIndex", "FindInIndex"):
        monkeypatch.setitem(supplied_ops, name, None)

    @scheduler.op(name="IndexHandle")
    def index_handle(*inputs):
        references.append(weakref.ref(index := Index()))
        return index

    @scheduler.op(name="FillIndex", returns=lambda index, words: index)
    def fill_index(index, words):
        index.update((word, number) for number, word in enumerate(words))
        return index

    @scheduler.op(name="FindInIndex", returns=scheduler.Spec("float32", (None,)))
    async def find_in_index(index, words):
        return [index.get(word, -1) for word in words]

    return references


def handle(scope, *inputs, **attrs):
    made = scope.IndexHandle(*inputs, **attrs)
    return Tensor(made.node, 0, RESOURCE, made.reference)


def words(*texts):
    return np.array([text.encode() for text in texts], STRING)


def filled_on_load(device=""):
    g = Graph()

    @g.function(RESOURCE, STRING, noinline=True)
    def find(f, index, text):
        return f.FindInIndex(index, text)

    index = handle(g, shared_name="words", container="", device=device)
    g.on_load(g.FillIndex(index, words("a", "b")))
    text = g.placeholder("text", STRING)
    g.signature("direct", {"text": text}, {"ids": g.FindInIndex(g.Identity(index), text)})
    g.signature("called", {"text": text}, {"ids": g.call(find, index, text)})
    return g.model()


@pytest.mark.parametrize("threaded", [False, True])
async def test_a_resource_is_filled_once_and_lasts_as_long_as_its_model(made, threaded):
    model = filled_on_load("/device:CPU:1")
    devices = [device_named(name, threaded=threaded) for name in ("CPU:0", "CPU:1")]
    async with scheduler.open_runtime(devices) as runtime:
        for name in ("direct", "called", "direct"):
            results = await runtime.run(model.signatures[name], text=["b", "c", "a"])
            assert results["ids"].tolist() == [1, -1, 0]
        assert len(made) == 1 and made[0]() is not None
        async with scheduler.open_runtime() as other:
            await other.run(model.signatures["direct"], text=["a"])
            assert len(made) == 2
        await runtime.unload(model)
        gc.collect()
        assert made[0]() is None


@pytest.mark.parametrize(
    ("attrs", "found"),
    [({}, -1), ({"shared_name": "one"}, 0), ({"use_node_name_sharing": True}, 0)],
)
async def test_nodes_share_a_resource_only_by_name(made, attrs, found):
    g = Graph()

    @g.function()
    def fill(f):
        f.must_run(f.FillIndex(handle(f, **attrs), words("a")))
        return f.const(0.0)

    @g.function()
    def find(f):
        return f.FindInIndex(handle(f, **attrs), words("a"))

    g.on_load(g.call(fill))
    async with scheduler.open_runtime() as runtime:
        assert await runtime.run(g.subgraph([], [g.call(find)])) == ([found],)


async def test_a_resource_that_depends_on_inputs_is_made_at_each_call(made):
    g = Graph()
    text = g.placeholder("text", STRING)
    function = g.subgraph([text], [g.FindInIndex(g.FillIndex(handle(g, text), text), words("a"))])
    async with scheduler.open_runtime() as runtime:
        assert await runtime.run(function, ["b", "a"]) == ([1],)
        assert await runtime.run(function, ["b"]) == ([-1],)


async def test_a_lasting_resource_is_not_made_by_an_async_op(made):
    @scheduler.op(name="IndexHandle", returns=scheduler.Spec("resource", ()))
    async def index_handle():
        return {}

    async with scheduler.open_runtime() as runtime:
        with pytest.raises(scheduler.Error, match="can't be async"):
            await runtime.run(filled_on_load().signatures["direct"], text=["a"])
