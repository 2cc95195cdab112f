"""scheduler.testing: what a seed picks, and that it picks the same again."""

import os
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
import trio

import devices
import scheduler
from scheduler import testing
from tests.simulation import fails

CALM = {"delays": False, "failures": False, "cancellations": False}


@scheduler.op(returns=lambda x: x)
async def lookup(x):
    await trio.sleep(0.01)
    return x + 1


@scheduler.function
def pipeline(x):
    with scheduler.device("CPU:0"):
        left = np.tanh(lookup(x))
    with scheduler.device("CPU:1"):
        return left * np.sin(x)


async def service(given=("CPU:0", "CPU:1")):
    """What happened to each of six requests, in order."""
    log = []

    async def request(number):
        x = np.full(3, number, np.float32)
        with testing.cancellable() as scope:
            try:
                y = await runtime.run(pipeline, x)
                np.testing.assert_array_equal(y, np.tanh(x + 1) * np.sin(x))
                log.append((number, "answered", trio.current_time()))
            except scheduler.Error as error:
                assert error.code.name == "UNAVAILABLE" and error.node and error.device
                log.append((number, "failed", trio.current_time()))
        if scope.cancelled_caught:
            log.append((number, "cancelled", trio.current_time()))

    async with scheduler.open_runtime(given, max_runs=3) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(request, number)
        assert not runtime.statistics().runs
    return log


def stories(seeds):
    return [(o.value, o.seconds, o.faults) for o in testing.explore(service, seeds=seeds)]


def test_a_seed_replays_exactly_in_another_process_too():
    first = stories(25)
    assert stories(25) == first
    assert stories([17, 3]) == [first[17], first[3]]
    code = "from tests.testing.test_seeds import stories; print(stories(25))"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert printed.strip() == str(first)


def test_seeds_bring_every_kind_of_fault_and_each_reaches_its_caller():
    outcomes = testing.explore(service, seeds=40)
    assert {fault.kind for o in outcomes for fault in o.faults} == {
        "delay",
        "failure",
        "cancellation",
    }
    assert "lookup" in {fault.op for o in outcomes for fault in o.faults}
    for outcome in outcomes:
        kinds = Counter(fault.kind for fault in outcome.faults)
        endings = Counter(ending for _, ending, _ in outcome.value)
        assert endings.total() == 6
        assert endings["failed"] <= kinds["failure"]
        assert endings["cancelled"] <= kinds["cancellation"]
        assert (endings["answered"] < 6) == bool(kinds["failure"] + kinds["cancellation"])


def test_without_faults_a_seed_picks_only_the_task_order():
    outcomes = testing.explore(service, seeds=20, **CALM)
    assert not any(outcome.faults for outcome in outcomes)
    assert len({tuple(number for number, _, _ in o.value) for o in outcomes}) > 10
    assert all(0.02 < outcome.seconds < 0.021 for outcome in outcomes)


def test_a_race_in_the_users_code_is_found_and_its_seed_finds_it_again():
    async def counting():
        total = 0

        async def add():
            nonlocal total
            await runtime.run(pipeline, np.float32(1))
            seen = total
            await trio.lowlevel.checkpoint()
            total = seen + 1

        free = [devices.Simulated(f"CPU:{number}", cost=0) for number in range(2)]
        async with scheduler.open_runtime(free) as runtime, trio.open_nursery() as nursery:
            nursery.start_soon(add)
            nursery.start_soon(add)
        assert total == 2

    with pytest.raises(AssertionError) as caught:
        testing.explore(counting, failures=False)
    seed = int(caught.value.__notes__[0].split("=")[1].split(".")[0])
    with pytest.raises(AssertionError):
        testing.run(counting, seed=seed, failures=False)


def test_an_uncaught_fault_is_an_ending_and_clean_up_runs():
    cleaned = []

    async def once():
        try:
            async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
                return await runtime.run(pipeline, np.float32(0))
        finally:
            cleaned.append(True)

    outcomes = testing.explore(once, seeds=40)
    assert {outcome.ending for outcome in outcomes} == {"returned", "failed", "cancelled"}
    assert len(cleaned) == 40
    assert all((o.value is None) == (o.ending != "returned") for o in outcomes)


def test_a_simulated_devices_costs_stand_and_a_threaded_one_gets_no_thread():
    given = [
        devices.Simulated("CPU:0", cost=100, link=devices.Link(latency=1000)),
        devices.Cpu("CPU:1", threaded=True),
    ]
    outcome = testing.run(service, given, **CALM)
    assert 2200 < outcome.seconds < 2700  # Two batches, each across the link once.


def test_a_hang_is_an_error_that_shows_where():
    async def forgotten():
        await trio.Event().wait()

    with fails("DEADLINE_EXCEEDED", "not ended") as caught:
        testing.run(forgotten, seed=5)
    assert "seed=5" in caught.value.__notes__[0]
    assert isinstance(caught.value.__cause__, trio.Cancelled)


def test_time_stands_still_while_a_thread_works():
    async def with_a_thread():
        with trio.fail_after(1):
            await trio.to_thread.run_sync(time.sleep, 0.02)
        await trio.sleep(3600)

    assert testing.run(with_a_thread).seconds == 3600


def test_trios_own_task_order_is_put_back():
    before = trio._core._run._r, trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING
    testing.run(service)
    assert before == (trio._core._run._r, trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING)


def test_bad_arguments_are_named():
    with fails("INVALID_ARGUMENT", "async function"):
        testing.run(pipeline)
    with fails("INVALID_ARGUMENT", "seed"):
        testing.run(service, seed="one")
    with fails("INVALID_ARGUMENT", "patience"):
        testing.run(service, patience=-1)
