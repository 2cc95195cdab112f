"""Promises 1, 2 and 9: who runs when, and that nobody waits without need."""

from functools import partial
from itertools import pairwise

import numpy as np
import trio
from hypothesis import strategies as st

from devices.dtypes import FLOAT32
from scheduler.api.runtime import process_of
from tests.graphs import CPUS, Graph
from tests.promises.properties import on_each_kind
from tests.simulation import (
    Journal,
    Stopwatch,
    bits,
    endless_loop,
    passes,
    patience,
    probe,
)
from tests.strategies import examples, interruptions

SETTLING = 10_000  # Ticks, in which any short call goes as far as it can.
devices = st.sampled_from(CPUS)
ways_to_wait = st.sampled_from(["op", "recv", "call", "inlined call", "remote call", "if", "loop"])


def wait_for(g, gate, x, way, device):
    """Pass `x` on once the event `gate` is set."""
    name = f"wait_{len(g.statements)}"
    define = partial(g.function, FLOAT32, name=name, noinline=way == "call")
    if way == "loop":
        is_shut = define()(lambda f, x: f.TestCall(True, action=lambda _: np.array(not gate)))
        return g.while_(is_shut, define(name=f"{name}_body")(lambda f, x: x), x, device=device)
    if way in ("op", "recv"):
        passed = g.TestAwait(x, action=gate.wait, device=device)
        if way == "op":
            return passed
        # The Send is needed, but no edge leads from it to the Recv.
        g.send(name, passed, name=f"send_{name}")
        return g.recv(name, device=device)
    function = define()(lambda f, x: f.TestAwait(x, action=gate.wait))
    if way == "remote call":
        return g.call(function, device, x, op="RemoteCall")
    return g.if_(True, function, function, x) if way == "if" else g.call(function, x, device=device)


class Gate:
    def __init__(self):
        self._event = trio.Event()
        self.open, self.wait = self._event.set, self._event.wait

    def __bool__(self):
        return self._event.is_set()


def sends(g):
    return [name for name in g.statements if name.startswith("send_")]


async def until(condition):
    start = trio.current_time()
    with patience():
        while not condition():  # noqa: ASYNC110 (there is no event to wait for)
            await trio.sleep(5 + (trio.current_time() - start) / 10)


@on_each_kind(st.lists(devices, min_size=1, max_size=8), hand_off=False)
async def test_1_all_of_a_devices_kernels_are_run_by_its_one_task(places, how):
    g = Graph()
    x = y = g.placeholder("x")
    for number, device in enumerate(places):
        y = probe(g, y, f"probe_{number}", device=device)
    async with how.open() as runtime:
        call = await runtime.instantiate(g.subgraph([x], [y]))
        with Journal() as journal, patience():
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(call, 1.0)
    expected = [(f"probe_{number}", device) for number, device in enumerate(places)]
    assert sorted(journal.entries) == sorted(3 * expected)


@on_each_kind(
    st.lists(st.lists(devices, min_size=2, max_size=3), min_size=2, max_size=3),
    st.lists(interruptions(), min_size=2, max_size=3),
)
async def test_1_a_device_never_runs_two_kernels_at_once_even_if_one_is_cancelled(
    branches, points, how
):
    g = Graph()
    x = g.placeholder("x")

    async def caller(point):
        await point.call(Journal(), call, 1.0)
        with Journal():
            await call(1.0)

    async with how.open() as runtime:
        stopwatch, ends = Stopwatch(runtime), [x] * len(branches)
        for branch, places in enumerate(branches):
            for step, device in enumerate(places):
                ends[branch] = stopwatch.add(g, ends[branch], f"work_{branch}_{step}", device)
        call = await runtime.instantiate(g.subgraph([x], ends))
        with patience():
            async with trio.open_nursery() as nursery:
                for point in points:
                    nursery.start_soon(caller, point)
    assert stopwatch.spans.keys() == {device for places in branches for device in places}
    for spans in stopwatch.spans.values():
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))


@on_each_kind(examples(), ways_to_wait, endless=True)
async def test_1_work_that_waits_does_not_hold_its_device(example, way, how):
    g, gate = Graph(), Gate()
    x = g.placeholder("x")
    waited = [wait_for(g, gate, x, way, device) for device in CPUS]
    async with how.open() as runtime:
        waiter = await runtime.instantiate(g.subgraph([x], waited, sends(g)))
        step = await how.instantiate(runtime, example.step(example.graph.model()))
        with patience():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(waiter, 1.0)
                await passes(10)
                assert bits(await step(*example.feeds.values())) == bits(example.expected())
                assert len(process_of(runtime).runs) == 1
                gate.open()


@on_each_kind(st.data(), endless=True)
async def test_2_exactly_the_nodes_below_a_wait_are_held_up_by_it(data, how):
    g, gates = Graph(), []
    x = g.placeholder("x")
    held_by, probes = {x: set()}, {}
    for number in range(data.draw(st.integers(2, 12))):
        first, *others = data.draw(st.lists(st.sampled_from([*held_by]), min_size=1, max_size=3))
        needs = held_by[first].union(*map(held_by.get, others))
        if data.draw(st.booleans()):
            value = g.Identity(first, after=others, device=data.draw(devices))
        else:
            value = g.AddN(first, *others, device=data.draw(devices))
        if data.draw(st.integers(0, 2)) == 0:
            gates.append(Gate())
            value = wait_for(g, gates[-1], value, data.draw(ways_to_wait), data.draw(devices))
            needs.add(gates[-1])
        held_by[probe(g, value, f"probe_{number}", device=data.draw(devices))] = needs
        probes[f"probe_{number}"] = needs

    def free():
        return {name for name, needs in probes.items() if all(needs)}

    async with how.open() as runtime, trio.open_nursery() as nursery:
        call = await how.instantiate(runtime, g.subgraph([x], held_by, sends(g)))
        with Journal() as journal:
            nursery.start_soon(call, 1.0)
        for index in [*data.draw(st.permutations(range(len(gates)))), None]:
            await until(lambda: journal.counts.keys() >= free())
            assert journal.counts == dict.fromkeys(free(), 1)
            if index is not None:
                gates[index].open()


@on_each_kind(st.lists(devices, min_size=1, max_size=5), st.integers(0, 5), endless=True)
async def test_2_no_run_starves_beside_endless_runs_and_a_flood_of_short_ones(targets, floods, how):
    g = Graph()
    x = g.placeholder("x")
    loop, short = endless_loop(g, x, lambda f, x: probe(f, x, "step")), probe(g, x, "short")
    model, journals = g.model(), []

    async def repeat(call):
        with Journal() as journal:
            journals.append(journal)
            while True:
                await call(1.0)

    async with how.open() as runtime, trio.open_nursery() as nursery:
        for target in targets:
            call = await runtime.instantiate(model.subgraph([x], [loop]), target=target)
            nursery.start_soon(repeat, call)
        for _ in range(floods):
            nursery.start_soon(repeat, await how.instantiate(runtime, model.subgraph([x], [short])))
        await until(lambda: len(journals) == len(targets) + floods)
        for journal in journals:
            journal.entries.clear()
        await until(lambda: all(len(journal.entries) > 20 for journal in journals))
        nursery.cancel_scope.cancel()


@on_each_kind(st.integers(1, 3), st.lists(st.booleans(), min_size=1, max_size=8))
async def test_9_past_the_limit_callers_wait_in_order_and_can_be_cancelled(limit, cancelled, how):
    g, started, turnstile = Graph(), [], trio.Semaphore(0)
    x = g.placeholder("x")
    y = g.TestAwait(g.TestCall(x, action=lambda x: started.append(x)), action=turnstile.acquire)
    scopes = [trio.CancelScope() for _ in range(limit + len(cancelled))]

    async def caller(number):
        with scopes[number]:
            assert await call(number) == (number,)

    async with how.open(max_runs=limit) as runtime, trio.open_nursery() as nursery:
        call = await how.instantiate(runtime, g.subgraph([x], [y]))
        for number in range(len(scopes)):
            nursery.start_soon(caller, number)
            await trio.sleep(SETTLING)
        admitted = list(range(limit))
        for number, is_cancelled in enumerate(cancelled, limit):
            scopes[number].cancel() if is_cancelled else admitted.append(number)
        for finished in range(len(admitted)):
            await trio.sleep(SETTLING)
            assert started == admitted[: limit + finished]
            assert len(process_of(runtime).runs) == len(started) - finished
            turnstile.release()


@on_each_kind()
async def test_9_a_call_from_within_an_op_uses_its_callers_slot(how):
    g = Graph()
    x = g.placeholder("x")
    inner = g.subgraph([x], [g.Neg(x)])
    async with how.open(max_runs=1) as runtime:
        y = g.TestAwait(x, action=partial(runtime.run, inner, 1.0))
        call = await how.instantiate(runtime, g.subgraph([x], [y]))
        with patience():
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(call, 2.0)
