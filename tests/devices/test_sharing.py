"""A thread that is never idle pauses now and then, or others might never get the GIL."""

import asyncio
import gc
import sys
import threading
from collections import Counter

import pytest
import trio

import scheduler
from devices import Cpu, sharing
from tests.graphs import Graph
from tests.simulation import endless_loop


@pytest.fixture
def pauses(monkeypatch):
    """The number that each thread has made."""
    counts = Counter()
    monkeypatch.setattr(sharing, "sleep", lambda _: counts.update([threading.get_ident()]))
    return counts


@pytest.mark.parametrize("threaded", [False, True])
async def test_the_thread_that_drives_an_endless_run_pauses(pauses, threaded):
    def step(_):
        if pauses[threading.get_ident()] >= 3:
            raise RuntimeError("It has paused.")

    g = Graph()
    loop = endless_loop(g, g.const(1.0), lambda f, x: f.TestCall(x, action=step))
    await trio.to_thread.run_sync(int)  # Which leaves another thread, for some seconds.
    with trio.fail_after(60):
        async with scheduler.open_runtime([Cpu(threaded=threaded)]) as runtime:
            with pytest.raises(scheduler.Error, match="It has paused"):
                await runtime.run(g.subgraph([], [loop]))


def test_a_busy_asyncio_loop_pauses_only_while_it_waits_for_a_call(pauses):
    @scheduler.op(returns=lambda x: x)
    async def spin(x):
        while pauses[threading.get_ident()] < 3:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return x

    async def main():
        async with asyncio.timeout(60), scheduler.open_runtime() as runtime:
            await runtime.run(scheduler.function(lambda x: spin(x)), 1.0)
            before = pauses[threading.get_ident()]
            for _ in range(10_000):
                await asyncio.sleep(0)
            assert pauses[threading.get_ident()] == before >= 3

    asyncio.run(main())


@pytest.mark.parametrize(("threads", "expected"), [(1, 0), (2, 1)])
@pytest.mark.parametrize(
    "rest", [sharing.Stint.restart, lambda _: sharing.note_break()], ids=["sleep", "native code"]
)
def test_only_a_long_stint_beside_another_thread_ends_in_a_pause(
    pauses, monkeypatch, threads, expected, rest
):
    now = 0.0
    monkeypatch.setattr(sharing, "_breaks", threading.local())
    monkeypatch.setattr(sharing, "perf_counter", lambda: now)
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    stint = sharing.Stint()
    for _ in range(5):
        rest(stint)
        now += 0.9 * sharing.STINT_SECONDS
        stint.pause_if_long()
    assert not pauses
    now += 0.2 * sharing.STINT_SECONDS
    for _ in range(2):
        stint.pause_if_long()
        assert pauses.total() == expected


def test_a_setting_that_the_user_has_changed_meanwhile_stays():
    before = sys.getswitchinterval()
    try:
        with scheduler.open_blocking_runtime([Cpu(threaded=True)]):
            sys.setswitchinterval(0.002)
        assert sys.getswitchinterval() == pytest.approx(0.002, rel=0.01)
    finally:
        sys.setswitchinterval(before)


async def test_the_collector_is_left_alone(runtime):
    seen, g = set(), Graph()
    chain = x = g.placeholder("x")
    for _ in range(300):  # So many that a thread compiles them.
        chain = g.Neg(chain)
    function = g.subgraph([x], [chain])
    await runtime.instantiate(function, placement=lambda _: seen.add(gc.get_threshold()))
    assert seen == {gc.get_threshold()}
