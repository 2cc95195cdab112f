"""The end of promise 5: each variable update is whole or absent."""

import numpy as np
import trio
from hypothesis import strategies as st

from devices.dtypes import INT32, RESOURCE
from devices.shapes import Shape
from tests.graphs import CPUS, Graph
from tests.promises.properties import on_each_kind
from tests.simulation import Journal, passes, patience, probe
from tests.strategies import interruptions

ONES = np.ones(3000, np.int32)  # So many that NumPy lets other threads run.
ROWS = np.arange(len(ONES))
ROUNDS = 4


@on_each_kind(interruptions(), endless=True)
async def test_11_an_endless_step_that_is_cancelled_leaves_nothing(point, how):
    g, journal = Graph(), Journal()
    v = g.variable("v", INT32)
    g.on_load(g.AssignVariableOp(v, 0 * ONES))

    @g.function(RESOURCE)
    def update(f, v):
        added = f.AssignAddVariableOp(v, probe(f, ONES, "add"))
        updates = probe(f, ONES, "scatter", after=[added])
        f.must_run(f.ResourceScatterAdd(v, ROWS, updates))
        return v

    always = g.function(RESOURCE, name="always")(lambda f, v: True)
    updating, value = g.while_(always, update, v), g.read(v, INT32)
    model = g.model()
    async with how.open() as runtime:
        call = await how.instantiate(runtime, model.subgraph([], [], [updating]))
        with patience():
            await point.call(journal, call)
        await passes(5)
        (counts,) = await runtime.run(model.subgraph([], [value]))
    assert set(counts) == {0}


def add_and_look(scope, handle, in_place, **where):
    """Add one to every element, `ROUNDS` times. Give the value after each."""
    update = ("ResourceScatterAdd", handle, ROWS) if in_place else ("AssignAddVariableOp", handle)
    seen = []
    for _ in range(ROUNDS):
        done = scope.op(*update, ONES, after=seen[-1:], **where)
        seen.append(scope.read(handle, INT32, after=[done], **where))
    return seen


def as_a_remote_calls_argument(g, v, in_place, device):
    define = g.function(RESOURCE, name=f"update_{len(g.library)}")
    return g.call(define(lambda f, v: add_and_look(f, v, in_place)), device, v, op="RemoteCall")


def as_an_ifs_result(g, v, in_place, device):
    same = g.function(RESOURCE, name=f"same_{len(g.library)}")(lambda f, v: v)
    handle = g.if_(g.TestCall(True, action=id), same, same, v)
    return add_and_look(g, handle, in_place, device=device)


ways_to_pass = st.sampled_from([as_a_remote_calls_argument, as_an_ifs_result])


@on_each_kind(st.tuples(*[st.tuples(ways_to_pass, st.booleans())] * len(CPUS)))
async def test_5_updates_from_several_devices_are_whole_and_none_is_lost(writers, how):
    """Placement can't follow these handles, so the updates run away from the variable's device."""
    g = Graph()
    v = g.variable("v", INT32)
    g.on_load(g.AssignVariableOp(v, 0 * ONES))
    seen = [
        value
        for (update, in_place), device in zip(writers, CPUS, strict=True)
        for value in update(g, v, in_place, device)
    ]
    value = g.read(v, INT32)
    model = g.model()

    async def caller():
        assert all(counts.min() == counts.max() for counts in await call())

    async with how.open() as runtime:
        call = await runtime.instantiate(model.subgraph([], seen))
        with patience():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(caller)
                nursery.start_soon(caller)
        (counts,) = await runtime.run(model.subgraph([], [value]))
    assert set(counts) == {2 * len(seen)}


@on_each_kind(st.sampled_from(CPUS), st.sampled_from(CPUS))
async def test_5_a_fetched_reference_shows_no_update_by_halves(home, target, how):
    """The caller's task reads it, while its device may be at work on another run."""
    g = Graph()
    v = g.VariableV2(dtype=INT32, shape=Shape(ONES.shape), device=home)
    g.on_load(g.Assign(v, 0 * ONES))
    updated = v
    for number in range(ROUNDS):
        updated = g.ScatterUpdate(updated, ROWS, number * ONES)
    model = g.model()

    async def caller(call):
        for _ in range(ROUNDS):
            (counts,) = await call()
            assert counts.min() == counts.max() in (0, ROUNDS - 1)

    async with how.open() as runtime:
        step, look = [
            await runtime.instantiate(model.subgraph([], [fetch]), target=target)
            for fetch in (updated, v)
        ]
        with patience():
            async with trio.open_nursery() as nursery:
                for call in (step, look, step, look):
                    nursery.start_soon(caller, call)
