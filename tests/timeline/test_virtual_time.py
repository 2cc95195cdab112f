"""On simulated devices every time in a trace can be worked out by hand."""

import numpy as np
import pytest
import trio

import scheduler
from devices import Link, Simulated
from tests.simulation import simulated

X = np.ones(1000, np.float32)


@scheduler.op(returns=lambda x: x)
async def fetch(x):
    await trio.sleep(5)
    return x


@scheduler.function
def pipeline(x):
    with scheduler.device("CPU:0"):
        h = np.sin(fetch(x))
    with scheduler.device("CPU:1"):
        return np.cos(h)


def open_two(**options):
    link = Link(latency=1, bandwidth=X.nbytes / 2)
    devices = [Simulated(f"CPU:{n}", cost={"Sin": 10, "Cos": 20}, link=link) for n in (0, 1)]
    return scheduler.open_runtime(devices, **options)


def spans(events, *fields):
    return sorted((*event[:2], *(getattr(event, name) for name in fields)) for event in events)


@simulated
async def test_one_call():
    await trio.sleep(100)
    async with open_two() as runtime:
        with scheduler.trace() as trace:
            await runtime.run(pipeline, X)
    events = trace.timeline
    assert events.is_virtual and spans(events.calls) == [(0, 41)]
    assert spans(events.kernels, "op") == [(5, 15, "Sin"), (18, 38, "Cos")]
    assert spans(events.transfers, "target", "size") == [
        (15, 18, "CPU:1", 4000),
        (38, 41, "CPU:0", 4000),
    ]
    assert spans(events.waits, "device", "reason", "node") == [
        (0, 5, "CPU:0", "async op", "fetch"),
        (0, 18, "CPU:1", "recv", "Sin"),
        (15, 41, "CPU:0", "recv", "Cos"),
    ]
    assert str(trace).splitlines()[:5] == [
        "1 call in 41 s of virtual time.",
        "",
        "op               kernels     time  mean  share",
        "Cos                    1     20 s  20 s    67%",
        "Sin                    1     10 s  10 s    33%",
    ]


@simulated
async def test_a_busy_device_and_a_full_runtime_are_waited_for():
    sine = scheduler.function(lambda x: np.sin(x))
    async with open_two(max_runs=2) as runtime:
        call = await runtime.instantiate(sine)
        with scheduler.trace() as trace:
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(call, X)
    events = trace.timeline
    assert spans(events.kernels) == [(0, 10), (10, 20), (20, 30)]
    assert spans(events.waits, "reason") == [(0, 10, "queue"), (0, 10, "slot"), (10, 20, "queue")]


@pytest.mark.parametrize(("deadline", "kernels", "end"), [(3, [], 3), (7, [(5, 15)], 15)])
@simulated
async def test_a_deadline_ends_the_waits_but_not_the_kernel_in_progress(deadline, kernels, end):
    async with open_two() as runtime:
        with scheduler.trace() as trace, trio.move_on_after(deadline):
            await runtime.run(pipeline, X)
    events = trace.timeline
    assert spans(events.calls, "outcome") == [(0, end, "cancelled")]
    assert spans(events.kernels) == kernels
    assert max(wait.end for wait in events.waits) == end


def test_simulations_with_clocks_of_their_own_follow_one_another():
    @simulated
    async def simulate():
        async with open_two() as runtime:
            await runtime.run(pipeline, X)

    with scheduler.trace() as trace:
        simulate()
        simulate()
    assert spans(trace.timeline.calls) == [(0, 41), (41, 82)]


@simulated
async def test_a_stream_waits_for_its_caller_and_its_sends_are_no_kernels():
    @scheduler.function
    def once():
        scheduler.send(np.sin(scheduler.recv(scheduler.Spec("float32", ()))[1]))

    async with scheduler.open_runtime([Simulated("CPU:0", cost=1)]) as runtime:
        with scheduler.trace() as trace:
            async with runtime.stream(once) as stream:
                await trio.sleep(5)
                await stream.send(0)
                assert [value async for value in stream] == [0]
    assert [(k.op, k.start, k.end) for k in trace.timeline.kernels] == [("Sin", 5, 6)]
    assert [(w.reason, w.node, w.end) for w in trace.timeline.waits] == [("caller", "recv", 5)]
