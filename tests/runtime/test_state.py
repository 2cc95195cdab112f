"""Variables and random streams: whose they are, where they live, and when they are freed."""

import weakref

import numpy as np
import pytest
import trio

import scheduler
from devices import Timeslice
from devices.dtypes import FLOAT32, RESOURCE
from devices.shapes import Shape
from scheduler.api.runtime import process_of
from tests.graphs import CPUS, Graph
from tests.simulation import Journal, fails, no_cycle_collector, probe


def counter(initial=lambda g: probe(g, 10.0, "restore"), **options):
    """A model whose variable is restored to 10, and whose probe "use" stays with it."""
    g = Graph()
    v = g.variable("v", **options)
    g.on_load(g.AssignVariableOp(v, initial(g)))
    g.signature("add", {}, {"v": g.read(v, after=[g.AssignAddVariableOp(v, 1.0)])})
    g.signature("get", {}, {"v": probe(g, g.read(v), "use", colocate_with=[v])})
    return g.model()


async def value(runtime, model, signature):
    return (await runtime.run(model.signatures[signature]))["v"]


async def test_variables_are_restored_once_and_shared_by_a_models_functions(runtime):
    model = counter()
    with Journal() as journal:
        async with trio.open_nursery() as nursery:
            for device in CPUS:
                nursery.start_soon(value, runtime.on(device), model, "add")
        call = await runtime.instantiate(model.signatures["get"])
        await call.release()  # State outlives every handle.
        assert await value(runtime, model, "get") == 13
    assert journal.counts["restore"] == 1


async def test_variables_belong_to_one_model_in_one_runtime(runtime):
    model, twin = counter(), counter()
    assert await value(runtime, model, "add") == 11
    assert await value(runtime, twin, "get") == 10
    async with scheduler.open_runtime() as other:
        assert await value(other, model, "get") == 10


@pytest.mark.parametrize(
    ("wish", "first", "home"),
    [
        ("", {"target": "CPU:1"}, 1),
        ("", {"placement": lambda node: "CPU:2"}, 2),
        ("/gpu:0", {"target": "CPU:1"}, 1),
        ("/cpu:2", {"target": "CPU:1"}, 2),
        ("/cpu:2", {"placement": lambda node: "CPU:1"}, 1),
    ],
)
async def test_a_variable_stays_where_the_first_instantiation_puts_it(wish, first, home):
    model = counter(device=wish)
    async with scheduler.open_runtime(CPUS, timeslice=Timeslice(hand_off=False)) as runtime:
        await runtime.run(model.subgraph([], ["const"]))  # Restores it, but does not use it.
        await (await runtime.instantiate(model.signatures["add"], **first))()
        for later in ({}, {"placement": lambda node: "CPU:0"}):
            get = await runtime.instantiate(model.signatures["get"], **later)
            with Journal() as journal:
                assert await get() == {"v": 11}
            assert journal.entries == [("use", CPUS[home])]


async def test_one_name_on_two_devices_is_two_variables(runtime):
    g = Graph()
    here, again, there = (g.variable("v", device=d) for d in ("/cpu:1", CPUS[1], "/cpu:2"))
    assigned = g.AssignVariableOp(here, 1.0)
    same, other = g.read(again, after=[assigned]), g.read(there, after=[assigned])
    model = g.model()
    assert await runtime.run(model.subgraph([], [same])) == (1,)
    with fails("FAILED_PRECONDITION", "has no value"):
        await runtime.run(model.subgraph([], [other]))


async def test_a_failed_or_cancelled_restore_is_done_again(runtime):
    attempts = []

    async def restore():
        attempts.append("restore")
        if len(attempts) == 1:
            raise ValueError("The disk is not ready.")
        if len(attempts) == 2:
            scope.cancel()
            await trio.sleep_forever()

    model, scope = counter(lambda g: g.TestAwait(10.0, action=restore)), trio.CancelScope()
    with pytest.raises(Exception, match="not ready"):
        await value(runtime, model, "get")
    with scope:
        await value(runtime, model, "get")
    assert scope.cancelled_caught and len(process_of(runtime).handles) == 0
    assert await value(runtime, model, "get") == 10


async def test_unloading_frees_one_models_handles_and_state(runtime):
    model, other = counter(), counter()
    call = await runtime.instantiate(model.signatures["add"])
    assert await call() == {"v": 11} and await value(runtime, other, "add") == 11
    await runtime.unload(model)
    await runtime.unload(model)
    with fails("NOT_FOUND", "unloaded"):
        await call()
    assert await value(runtime, model, "get") == 10
    assert await value(runtime, other, "get") == 11


async def test_unloading_gives_the_memory_back_at_once(runtime):
    g, seen = Graph(), []
    v = g.variable("v")
    g.on_load(g.AssignVariableOp(v, np.ones(3, np.float32)))
    read = g.TestCall(g.read(v), action=lambda array: seen.append(weakref.ref(array)))
    model = g.model()
    with no_cycle_collector():
        await runtime.run(model.subgraph([], [read]))
        assert seen[0]() is not None
        await runtime.unload(model)
        assert seen[0]() is None


async def test_a_call_in_flight_keeps_its_state_through_an_unload(runtime):
    g = Graph()
    v = g.variable("v")
    g.on_load(g.AssignVariableOp(v, 10.0))

    async def unload():
        await runtime.unload(model)

    negate = g.function(RESOURCE, name="negate")(lambda f, v: f.Neg(f.read(v)))
    y = g.call(negate, "/cpu:1", v, op="RemoteCall", after=[g.TestAwait(0, action=unload)])
    model = g.model()
    assert await runtime.run(model.subgraph([], [y])) == (-10,)


async def test_an_unload_during_the_restore_leaves_no_stale_state(runtime):
    restores = []

    async def restore():
        restores.append("restore")
        if len(restores) == 1:
            await runtime.unload(model)

    model = counter(lambda g: g.TestAwait(10.0, action=restore))
    assert await value(runtime, model, "add") == await value(runtime, model, "get") == 11


async def test_a_nodes_random_stream_is_shared_by_the_models_functions(runtime):
    g = Graph()
    draw = g.RandomUniform([4], dtype=FLOAT32, seed=1, seed2=2)
    g.signature("first", {}, {"v": draw})
    g.signature("second", {}, {"v": draw})
    model, twin = g.model(), g.model()
    expected = [(await value(runtime, twin, "first")).tolist() for _ in range(3)]
    drawn = [await value(runtime, model, "first"), await value(runtime, model, "second")]
    drawn += await runtime.run(model.subgraph([], [draw]))
    assert [array.tolist() for array in drawn] == expected and expected[0] != expected[1]


async def test_a_failed_run_keeps_the_writes_before_the_failure_and_makes_none_after(runtime):
    g = Graph()
    ref = g.VariableV2(dtype=FLOAT32, shape=Shape(()))
    failure = g.Assert(False, "stop", after=[g.Assign(ref, 1.0)])
    late = g.Assign(ref, 2.0, after=[failure])
    model = g.model()
    with fails("INVALID_ARGUMENT", "stop"):
        await runtime.run(model.subgraph([], [late]))
    assert await runtime.run(model.subgraph([], [ref])) == (1,)


async def test_a_batch_function_is_a_call_that_reaches_captured_variables(runtime):
    g = Graph()

    @g.function(FLOAT32, RESOURCE)
    def scaled(f, x, v):
        return f.Mul(x, f.read(v))

    v, x = g.variable("v"), g.placeholder("x")
    g.on_load(g.AssignVariableOp(v, 10.0))
    types = {"Tin": (FLOAT32,), "Tcaptured": (RESOURCE,)}
    batching = {"shared_name": b"v", "max_batch_size": 8, "num_batch_threads": 1}
    g.signature("s", {"x": x}, {"y": g.call(scaled, x, v, op="BatchFunction", **types, **batching)})
    outputs = await runtime.run(g.model().signatures["s"], x=np.float32([1, 2]))
    assert outputs["y"].tolist() == [10, 20]
