"""Simulated devices take exactly the time that their costs and links say."""

import math

import numpy as np
import pytest
import trio

import scheduler
from devices import Kernel, Link, Simulated
from tests.graphs import Graph
from tests.simulation import endless_loop, fails, simulated

X = np.ones(250, np.float32)  # 1,000 bytes.


def pair(**options):
    return [Simulated("CPU:0", **options), Simulated("CPU:1", **options)]


async def finishing_times(given, function, calls=1):
    times = []

    async def caller():
        await call(X)
        times.append(trio.current_time() - start)

    async with scheduler.open_runtime(given) as runtime, trio.open_nursery() as nursery:
        call, start = await runtime.instantiate(function), trio.current_time()
        for _ in range(calls):
            nursery.start_soon(caller)
    return pytest.approx(times)


@pytest.mark.parametrize("unit", [1e-5, 1e-3, 1.0])  # Within a slice, one slice, and many.
@pytest.mark.parametrize(("device", "units"), [("/cpu:0", 2 + 3 + 1), ("/cpu:1", 1 + 3 + 1 + 1)])
@simulated
async def test_branches_overlap_only_on_two_devices(unit, device, units):
    g = Graph()
    x = g.placeholder("x")
    function = g.subgraph([x], [g.AddV2(g.Sin(x), g.Cos(x, device=device))])
    cost = {"Sin": 2 * unit, "Cos": 3 * unit, "AddV2": unit}
    assert [units * unit] == await finishing_times(pair(cost=cost, link=Link(unit)), function)
    assert [4 * unit if device == "/cpu:1" else 6 * unit] == await finishing_times(
        pair(cost=cost), function
    )


@simulated
async def test_two_stages_make_a_pipeline():
    g = Graph()
    x = g.placeholder("x")
    function = g.subgraph([x], [g.Cos(g.Sin(x, device="/cpu:1"), device="/cpu:2")])
    given = [Simulated(f"CPU:{number}", cost=1) for number in range(3)]
    assert await finishing_times(given, function, calls=4) == [2, 3, 4, 5]


def stages(kernels, devices=("/cpu:1", "/cpu:2")):
    g = Graph()
    x = y = g.placeholder("x")
    for device in devices:
        for _ in range(kernels):
            y = g.Sin(y, device=device)
    return g.subgraph([x], [y])


@simulated
async def test_a_burst_of_calls_goes_through_long_stages_one_by_one():
    given = [Simulated(f"CPU:{number}", cost=0.002) for number in range(3)]
    times = (await finishing_times(given, stages(10), calls=8)).expected
    # Nine stages of 20 ms, and a first kernel for the one other call that is tried as fresh work.
    assert times[-1] == pytest.approx(9 * 0.02 + 0.002)


@pytest.mark.parametrize("other", ["on one device", "a loop", "in stages"])
@pytest.mark.parametrize(("head_start", "seconds"), [(0.1, 0.04), (0.01, 0.08)])
@simulated
async def test_a_quick_call_gets_half_the_time_once_an_older_one_proves_slower(
    other, head_start, seconds
):
    g = Graph()
    loop = endless_loop(g, g.const(1.0), lambda f, x: f.Sin(x, device="/cpu:0"), device="/cpu:0")
    long, *arguments = {
        "on one device": (stages(400, ["/cpu:0"]), X),
        "a loop": (g.subgraph([], [g.Neg(loop, device="/cpu:1")]),),
        "in stages": (stages(400, ["/cpu:0", "/cpu:1"]), X),
    }[other]
    async with scheduler.open_runtime(pair(cost=0.002)) as runtime, trio.open_nursery() as nursery:
        short = await runtime.instantiate(stages(10, ["/cpu:0"]))
        nursery.start_soon(await runtime.instantiate(long), *arguments)
        await trio.sleep(head_start)
        start = trio.current_time()
        await short(X)
        assert trio.current_time() - start == pytest.approx(seconds, abs=0.01)
        nursery.cancel_scope.cancel()


@simulated
async def test_a_link_carries_one_transfer_at_a_time_and_each_way_is_its_own():
    g = Graph()
    x = g.placeholder("x")
    function = g.subgraph([x], [g.Sin(x, device="/cpu:1")])
    given = [
        Simulated("CPU:0", cost=0, link=Link(99), links={"/cpu:1": Link(5, bandwidth=100)}),
        Simulated("CPU:1", cost=0, link=Link(1)),
    ]
    assert await finishing_times(given, function, calls=3) == [16, 26, 36]


@simulated
async def test_a_busy_device_takes_work_in_the_order_in_which_it_arrived():
    g, order = Graph(), []
    x = g.placeholder("x")
    busy = g.Exp(x, device="/cpu:1")  # From 1 to 11.
    early_start = g.Sin(x, device="/cpu:2")  # From 2 to 9.
    early_end = g.Cos(x, device="/cpu:3")  # From 3 to 4.
    readers = [g.Neg(early_start, device="/cpu:1"), g.Abs(early_end, device="/cpu:1")]
    function = g.subgraph([x], [busy, *readers])

    def cost(kernel):
        order.append(kernel.op)
        return {"Exp": 10, "Sin": 7}.get(kernel.op, 1)

    links = {f"/cpu:{number}": Link(number) for number in (1, 2, 3)}
    given = [Simulated(f"CPU:{number}", cost=cost) for number in (1, 2, 3)]
    assert await finishing_times([Simulated(links=links), *given], function) == [13]
    assert order[-2:] == ["Abs", "Neg"]


def test_a_transfer_that_is_received_late_takes_the_gap_that_it_was_sent_in():
    source, target = pair(link=Link(0.5, bandwidth=1))
    assert source.arrival(target, 2, sent_at=10) == 12.5
    assert source.arrival(target, 2, sent_at=0) == 2.5
    assert source.arrival(target, 9, sent_at=1) == 21.5  # Too long for the gap from 2 to 10.
    assert source.arrival(target, 8, sent_at=1) == 10.5


@simulated
async def test_a_cost_function_sees_each_kernel_and_results_are_real():
    seen = []

    @scheduler.op(returns=lambda x: x)
    def double(x):
        return 2 * x

    @scheduler.function
    def function(x, w):
        return double(x @ w)

    device = Simulated(cost=lambda kernel: seen.append(kernel) or math.prod(kernel.outputs[0]))
    async with scheduler.open_runtime([device]) as runtime:
        y = await runtime.run(function, np.ones((2, 3), np.float32), np.ones((3, 4), np.float32))
    assert y.tolist() == [[6] * 4] * 2 and trio.current_time() == 16
    assert seen == [
        Kernel(seen[0].name, "MatMul", ((2, 3), (3, 4)), ((2, 4),)),
        Kernel(seen[1].name, "double", ((2, 4),), ((2, 4),)),
    ]


@simulated
async def test_an_async_op_starts_when_its_input_is_ready_and_leaves_the_device_free():
    g, started = Graph(), []

    async def wait():
        started.append(trio.current_time())
        await trio.sleep(1)

    x = g.placeholder("x")
    function = g.subgraph([x], [g.TestAwait(g.Sin(x), action=wait)])
    assert await finishing_times([Simulated(cost=1e-4)], function, calls=2) == [1.0001, 1.0002]
    assert started == pytest.approx([1e-4, 2e-4])


@simulated
async def test_a_deadline_waits_for_the_kernel_in_progress_and_no_other_starts():
    g, seen = Graph(), []
    x = g.placeholder("x")
    device = Simulated(cost=lambda kernel: seen.append(kernel.op) or 10)
    async with scheduler.open_runtime([device]) as runtime:
        with trio.move_on_after(15) as scope:
            await runtime.run(g.subgraph([x], [g.Tanh(g.Cos(g.Sin(x)))]), X)
    assert scope.cancelled_caught and trio.current_time() == 20 and seen == ["Sin", "Cos"]


@pytest.mark.parametrize("device", ["/cpu:0", "/cpu:1"])
@simulated
async def test_a_deadline_stops_a_loop_that_costs_nothing(device):
    g = Graph()
    x = g.placeholder("x")
    loop = endless_loop(g, x, lambda f, x: f.Sin(x, device=device), _lower_using_switch_merge=True)
    async with scheduler.open_runtime(pair(cost=0)) as runtime:
        with trio.move_on_after(0.002) as scope:
            await runtime.run(g.subgraph([x], [loop]), X)
    assert scope.cancelled_caught


@simulated
async def test_a_large_function_is_compiled_in_no_virtual_time():
    g = Graph()
    x = y = g.placeholder("x")
    for _ in range(300):
        y = g.Sin(y)
    with trio.fail_after(301):
        assert await finishing_times([Simulated(cost=1)], g.subgraph([x], [y])) == [300]


async def test_on_a_real_clock_it_sleeps():
    g = Graph()
    x = g.placeholder("x")
    async with scheduler.open_runtime([Simulated(cost=0.02)]) as runtime:
        start = trio.current_time()
        await runtime.run(g.subgraph([x], [g.Sin(x)]), X)
    assert trio.current_time() - start >= 0.02


@simulated
async def test_bad_costs_links_and_mixtures_are_refused():
    for options in ({"cost": -1}, {"cost": "1"}, {"cost": {"Sin": math.nan}}, {"link": 0.1}):
        with fails("INVALID_ARGUMENT"):
            Simulated(**options)
    for options in ({"latency": -1}, {"bandwidth": 0}):
        with fails("INVALID_ARGUMENT", next(iter(options))):
            Link(**options)
    with fails("INVALID_ARGUMENT", "simulated, or none"):
        async with scheduler.open_runtime(["CPU:0", Simulated("CPU:1")]):
            pass
    with fails("INVALID_ARGUMENT", "link to /device:CPU:9"):
        async with scheduler.open_runtime(pair(links={"CPU:9": Link(1)})):
            pass
    g = Graph()
    x = g.placeholder("x")
    async with scheduler.open_runtime([Simulated(cost=lambda _: 1 / 0)]) as runtime:
        with pytest.raises(ZeroDivisionError):
            await runtime.run(g.subgraph([x], [g.Sin(x)], []), X)
    g = Graph()
    x = g.placeholder("x")
    async with scheduler.open_runtime([Simulated(cost=lambda _: None)]) as runtime:
        with fails("INVALID_ARGUMENT", "The cost of 'sin'"):
            await runtime.run(g.subgraph([x], [g.Sin(x)]), X)


@simulated
async def test_a_cost_for_an_op_that_does_not_exist_is_refused():
    with fails("INVALID_ARGUMENT", "Did you mean 'MatMul'"):
        Simulated(cost={"Matmul": 1})
    with fails("INVALID_ARGUMENT", "'fetch_rwos'.*Did you mean 'fetch_rows'"):
        async with scheduler.open_runtime([Simulated(cost={"fetch_rows": 1, "fetch_rwos": 1})]):

            @scheduler.op(returns=None)
            def fetch_rows():
                pass
