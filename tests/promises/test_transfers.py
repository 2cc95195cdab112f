"""Promises 3 and 6: the Sends and Recvs that a file holds."""

from functools import partial

import numpy as np
import pytest
import trio
from attrs import evolve
from hypothesis import strategies as st

from devices.dtypes import BOOL, FLOAT32, INT32
from scheduler.runtime.pacing import ROOM
from tests.graphs import CPUS, Graph
from tests.promises.properties import on_each_kind
from tests.simulation import (
    Conditions,
    Journal,
    bits,
    endless_loop,
    fails,
    patience,
    probe,
    simulated,
)
from tests.strategies import examples

NEVER = "FAILED_PRECONDITION", "can never finish"


@on_each_kind(st.data())
async def test_3_each_send_is_received_once_in_order_and_only_by_its_own_run(data, how):
    sent = data.draw(st.lists(st.sampled_from("ab"), min_size=1, max_size=8))
    asked = data.draw(st.permutations(sent))[: data.draw(st.integers(1, len(sent)))]
    g, sends, received = Graph(), [], []
    x = g.placeholder("x", INT32)

    def delayed(tensor):
        ticks = data.draw(st.sampled_from([None, 0, 7]))
        return tensor if ticks is None else g.TestAwait(tensor, action=partial(trio.sleep, ticks))

    for number, key in enumerate(sent):
        sends.append(g.send(key, delayed(g.AddV2(x, number)), after=sends[-1:]))
    for number, key in enumerate(asked):
        if data.draw(st.booleans()):
            function = g.function(name=f"receive_{number}")(lambda f, key=key: f.recv(key, INT32))
            received.append(delayed(g.op(function, after=received[-1:])))
        else:
            received.append(delayed(g.recv(key, INT32, after=received[-1:])))
    queues = {key: iter([n for n, other in enumerate(sent) if other == key]) for key in "ab"}
    order = [next(queues[key]) for key in asked]

    async def caller(base):
        for _ in range(2):  # What the first call left unreceived is gone.
            assert [int(value) - base for value in await call(base)] == order

    async with how.open() as runtime:
        call = await how.instantiate(runtime, g.subgraph([x], received, sends))
        with patience():
            async with trio.open_nursery() as nursery:
                for base in (100, 200, 300):
                    nursery.start_soon(caller, base)


@on_each_kind(st.integers(1, 5))
async def test_3_receivers_that_race_on_one_key_get_a_value_each(count, how):
    g = Graph()
    sends = [g.send("k", g.TestAwait(n, action=partial(trio.sleep, 5))) for n in range(count)]
    function = g.subgraph([], [g.recv("k", INT32) for _ in sends], sends)
    async with how.open() as runtime:
        call = await how.instantiate(runtime, function)
        with patience():
            assert sorted(await call()) == list(range(count))


@on_each_kind(st.integers(0, 20))
async def test_3_one_loop_receives_in_order_what_another_sends(count, how):
    g = Graph()
    more = g.function(INT32, INT32, name="more")(lambda f, n, total: f.Less(n, count))

    @g.function(INT32, INT32)
    def produce(f, n, total):
        f.must_run(f.send("k", n))
        return f.AddV2(n, 1), total

    @g.function(INT32, INT32)
    def consume(f, n, total):
        return f.AddV2(n, 1), f.AddV2(total, f.Mul(n, f.recv("k", INT32)))

    _, total = g.while_(more, consume, 0, 0)
    function = g.subgraph([], [total], [g.while_(more, produce, 0, 0)[0]])
    async with how.open() as runtime:
        call = await how.instantiate(runtime, function)
        with patience():  # No other order gives so large a sum.
            assert await call() == (sum(n * n for n in range(count)),)


LARGE = np.zeros(ROOM // 4, np.uint8)
SENDS = 24


def counted_loop(g, name, step, **options):
    """A While that runs the node `step(f, n)` for each of `SENDS` numbers."""

    def body(f, n):
        return f.AddV2(n, 1, after=[step(f, n)])

    more = g.function(INT32, name=f"{name}_more")(lambda f, n: f.Less(n, SENDS))
    return g.while_(more, g.function(INT32, name=name)(body), 0, **options)


def send_large(f, n):
    return probe(f, n, "sent", after=[f.send("k", LARGE)])


@on_each_kind(st.sampled_from([5, 1, 0]))
async def test_3_a_loop_of_sends_stays_a_bounded_way_ahead_of_a_slower_receiver(slices, how):
    how = evolve(how, slice_length=1000)  # A receiver that is silent for many has more room made.
    g, journal, leads = Graph(), Journal(), []

    def receive(f, n):
        late = f.TestAwait(n, action=partial(trio.sleep, slices * how.slice_length))
        return f.recv("k", LARGE.dtype, after=[probe(f, late, "asked")])

    def note_lead():
        counts = journal.counts
        leads.append(counts["sent"] - counts["asked"])

    loops = [counted_loop(g, "produce", send_large), counted_loop(g, "consume", receive)]
    journal.on_entry = note_lead
    async with how.open() as runtime:
        call = await how.instantiate(runtime, g.subgraph([], loops))
        with journal, patience():
            assert await call() == (SENDS, SENDS)
    assert max(leads) <= 1 + ROOM // LARGE.nbytes


@on_each_kind(st.booleans())
async def test_3_a_loop_of_sends_finishes_though_nobody_receives_until_it_has(is_alone, how):
    g, received = Graph(), trio.Event()

    async def announce():
        received.set()

    sending = counted_loop(g, "produce", send_large)
    loop = counted_loop(g, "consume", lambda f, n: f.recv("k", LARGE.dtype), after=[sending])
    # While this waits, the sender can't know that no receiver is on its way.
    others = [] if is_alone else [g.TestAwait(0, action=received.wait)]
    function = g.subgraph([], [g.TestAwait(loop, action=announce)], others)
    async with how.open() as runtime:
        call = await how.instantiate(runtime, function)
        with patience():
            assert await call() == (SENDS,)


def unsent(g):
    return [g.recv("lost", name="stuck")]


def in_a_cycle(g):
    ping, pong = g.recv("lost", name="stuck"), g.recv("other")
    return [g.send("other", ping), g.send("lost", pong)]


def sent_once_for_two(g):
    return [g.send("lost", 1.0), g.recv("lost", name="stuck", after=[g.recv("lost")])]


def sent_the_other_way(g):
    return [g.send("lost", 1.0, recv_device=CPUS[1]), *unsent(g)]


def in_a_callee(g):
    return [g.op(g.function(name="receive")(lambda f: unsent(f)))]


@on_each_kind(
    examples(),
    st.sampled_from([unsent, in_a_cycle, sent_once_for_two, sent_the_other_way, in_a_callee]),
)
async def test_6_a_run_with_only_hopeless_recvs_left_fails_and_names_them(example, add_recvs, how):
    targets = [*example.targets, *add_recvs(example.graph)]
    function = example.graph.subgraph(example.feeds, example.fetches, targets)
    async with how.open() as runtime:
        call = await how.instantiate(runtime, function)
        with patience(), fails(*NEVER) as caught:
            await call(*example.feeds.values())
    assert "'stuck' on /job:localhost/replica:0/task:0/device:CPU:" in str(caught.value)
    assert f"waits for 'lost' from {CPUS[0]}" in str(caught.value)


@on_each_kind(st.sampled_from([unsent, in_a_cycle, sent_the_other_way]))
async def test_6_an_endless_loop_does_not_hide_a_hopeless_recv(add_recvs, how):
    g = Graph()
    function = g.subgraph([], [endless_loop(g, g.const(1.0))], add_recvs(g))
    async with how.open() as runtime:
        call = await how.instantiate(runtime, function)
        with patience(), fails("FAILED_PRECONDITION", "'stuck'"):
            await call()


@pytest.mark.parametrize("slice_length", [1, 1000])
@simulated
async def test_6_a_hopeless_recv_in_an_untaken_branch_is_harmless(slice_length):
    g = Graph()
    x, listen = g.placeholder("x"), g.placeholder("listen", BOOL)
    (y,) = g.switch_cond(listen, lambda x: g.recv("lost"), g.Neg, x)
    _, y = g.frame_loop(lambda n, y: g.Less(n, 9), lambda n, y: (g.AddV2(n, 1), y), [0, y])
    async with Conditions(slice_length).open() as runtime:
        call = await runtime.instantiate(g.subgraph([x, listen], [y]))
        assert await call(1.0, False) == (-1,)
        with patience(), fails(*NEVER):
            await call(1.0, True)


@on_each_kind()
async def test_6_a_recv_is_not_hopeless_while_an_op_may_yet_answer_it(how):
    g = Graph()
    send = g.send("k", g.TestAwait(1.0, action=partial(trio.sleep, 10_000)))
    async with how.open() as runtime:
        call = await how.instantiate(runtime, g.subgraph([], [g.recv("k")], [send]))
        with patience():
            assert await call() == (1,)


@on_each_kind(st.booleans())
async def test_6_a_send_in_an_untaken_branch_answers_with_a_dead_value(taken, how):
    g = Graph()
    flag = g.placeholder("flag", BOOL)
    otherwise, sent = g.Switch(2.0, flag)
    merged = g.Merge(g.Neg(g.recv("k", FLOAT32)), otherwise)
    async with how.open() as runtime:
        call = await how.instantiate(runtime, g.subgraph([flag], merged, [g.send("k", sent)]))
        with patience():
            expected = [np.float32(-2), np.int32(0)] if taken else [np.float32(2), np.int32(1)]
            assert bits(await call(taken)) == bits(expected)
