"""A network's weights are kept from call to call, and only for as long as they are its weights."""

import weakref

import numpy as np
import pytest
import trio

import devices
import scheduler
from devices.shapes import Shape
from scheduler.compiler.shortcut import Shortcut
from tests.graphs import Graph
from tests.native.lowered import floats

W, X = floats(800, 700) / 28, floats(2, 800)


@pytest.fixture
def prepared(monkeypatch):
    """A weak reference to the first weight, each time that a shortcut is made ready."""
    weights, prepare = [], Shortcut._prepare

    def recording(shortcut, args):
        if ready := prepare(shortcut, args):
            weights.append(weakref.ref(ready.weights[0]))
        return ready

    monkeypatch.setattr(Shortcut, "_prepare", recording)
    return weights


@pytest.mark.parametrize("length", [60, 1e-9], ids=["speculative", "ordinary"])
async def test_each_call_sees_the_latest_step(prepared, length):
    w = scheduler.Variable(W)
    layer = scheduler.function(lambda x: np.tanh(x @ (w.read() * 2)))
    halve = scheduler.function(lambda: w.assign(w.read() / 2))
    stalled = trio.Event()

    @scheduler.op(returns=lambda x: x)
    async def stall(x):
        stalled.set()
        await trio.sleep_forever()

    @scheduler.function
    def unfinished(x):
        w.assign(w.read() * 0)
        return stall(x)

    async def check(weights):
        for x in (X, X, X, X[:1], X[::-1], X):
            np.testing.assert_allclose(await call(x), np.tanh(x @ weights * 2), atol=1e-4)

    async with scheduler.open_runtime(timeslice=devices.Timeslice(length)) as runtime:
        call = await runtime.instantiate(layer)
        await check(W)
        assert 1 <= len(prepared) <= 2
        await runtime.run(halve)
        await check(W / 2)
        assert prepared[0]() is None
        await runtime.assign(w, -W)
        await check(-W)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, unfinished, X)
            await stalled.wait()
            await check(-W)
            nursery.cancel_scope.cancel()
        await check(-W)


async def test_an_error_is_still_the_nodes_own(runtime, prepared):
    table = scheduler.Variable(W)
    call = await runtime.instantiate(scheduler.function(lambda i: table.read()[i] @ table.read().T))
    for _ in range(4):
        await call(np.int32([1, 2]))
    assert prepared
    with pytest.raises(scheduler.Error, match="800 is not in"):
        await call(np.int32([1, 800]))


async def test_a_read_that_nothing_uses_is_still_a_check(runtime, prepared):
    g = Graph()
    x, w, spare = g.placeholder("x"), g.variable("w", shape=Shape(W.shape)), g.variable("spare")
    g.on_load(g.NoOp(after=[g.AssignVariableOp(w, W), g.AssignVariableOp(spare, X)]))
    y, read, destroy = g.MatMul(x, g.read(w)), g.read(spare), g.DestroyResourceOp(spare)
    model = g.model()
    call = await runtime.instantiate(model.subgraph([x], [y], [read]))
    for _ in range(4):
        np.testing.assert_allclose((await call(X))[0], X @ W, atol=1e-4)
    assert prepared
    await runtime.run(model.subgraph([], [], [destroy]))
    with pytest.raises(scheduler.Error, match="has no value"):
        await call(X)


async def test_a_regions_results_travel_together(runtime):
    @scheduler.function
    def fan(x):
        with scheduler.device("CPU:1"):
            parts = [np.tanh(x * scale) for scale in range(2, 12)]
        with scheduler.device("CPU:2"):
            some = parts[0] - parts[9]
        return sum(parts[1:]) + some

    call = await runtime.instantiate(fan)
    np.testing.assert_allclose(await call(X), fan.__wrapped__(X), atol=1e-5)
    assert call.source.count("run.send(") <= 4
