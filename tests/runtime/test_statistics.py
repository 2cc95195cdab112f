"""statistics() says what a runtime holds, and what each run is waiting for."""

import threading
from functools import partial

import numpy as np
import trio
from trio.testing import wait_all_tasks_blocked

import scheduler
from devices import Simulated
from devices.device import DeviceStatistics
from rendezvous import TableStatistics
from scheduler.runtime.statistics import Activity
from tests.graphs import Graph
from tests.simulation import simulated


@simulated
async def test_a_stuck_run_says_what_it_waits_for():
    g = Graph()
    x = g.placeholder("x")
    stuck = g.TestAwait(x, action=trio.sleep_forever, name="the\nlookup", device="/cpu:1")
    function = g.subgraph([x], [g.Neg(stuck)], [g.send("unread", x)])
    async with (
        scheduler.open_runtime(["CPU:0", "CPU:1"], max_runs=2) as runtime,
        trio.open_nursery() as nursery,
    ):
        call = await runtime.instantiate(function)
        for _ in range(5):
            nursery.start_soon(call, 1.0)
            await trio.sleep(1)
        now = runtime.statistics()
        nursery.cancel_scope.cancel()
    assert (now.max_runs, now.callers_waiting, now.handles) == (2, 3, 1)
    assert now.devices == dict.fromkeys(["CPU:0", "CPU:1"], DeviceStatistics(0, 0, False))
    assert [run.seconds for run in now.runs] == [5, 4]
    first, second = now.runs[0].activities
    assert first == Activity("awaiting", "CPU:1", "the\nlookup", "TestAwait")
    assert (second.state, second.device, second.source) == ("receiving", "CPU:0", "CPU:1")
    assert now.runs[0].rendezvous == TableStatistics(values=2, waiters=2)
    assert "  awaiting at 'the\\nlookup' ('TestAwait') on CPU:1" in str(now).splitlines()


@simulated
async def test_a_slow_run_shows_its_kernel_and_the_run_behind_it():
    async with (
        scheduler.open_runtime([Simulated(cost=10)]) as runtime,
        trio.open_nursery() as nursery,
    ):
        for _ in range(2):
            nursery.start_soon(runtime.run, scheduler.function(lambda x: np.cos(np.sin(x))), 1.0)
            await wait_all_tasks_blocked()
        now = runtime.statistics()
    assert now.devices["CPU:0"] == DeviceStatistics(fresh=1, spent=0, is_busy=True)
    states = [(activity.state, activity.op) for run in now.runs for activity in run.activities]
    assert states == [("running", "Sin"), ("queued", None)]


def test_another_thread_may_ask_while_calls_come_and_go():
    g, stop, answers = Graph(), threading.Event(), []
    x = g.placeholder("x")
    # Without a real wait, the asking thread may get the GIL only between calls.
    waited = g.TestAwait(x, action=partial(trio.sleep, 0.001), device="/cpu:1")
    with scheduler.open_blocking_runtime(["CPU:0", "CPU:1"]) as runtime:
        call = runtime.instantiate(g.subgraph([x], [g.Neg(waited)]))

        def keep_calling():
            while not stop.is_set():
                answers.append(call(1.0))

        thread = threading.Thread(target=keep_calling)
        thread.start()
        try:
            seen = 0
            while seen < 200 or len(answers) < 100:
                seen += len(runtime.statistics().runs)
        finally:
            stop.set()
            thread.join()
        assert runtime.statistics().runs == ()
