"""An overloaded version, in virtual time. A request takes a second of its device."""

import itertools
import math
from collections import Counter
from contextlib import ExitStack, asynccontextmanager

import numpy as np
import pytest
import trio

import scheduler
from devices import Simulated, Timeslice
from scheduler.serving import Endpoint, admission
from scheduler.serving.loading import version_of_functions
from scheduler.serving.metrics import Metrics
from scheduler.serving.settings import Settings
from scheduler.serving.version import AppContext

SECONDS = 80
X = scheduler.Spec("float32", ())


def work(x):
    for _ in range(4):
        x = np.sin(x)
    return x


def spin(x):
    return scheduler.while_loop(lambda x: x < 2, np.sin, x)


def count(x):
    total.assign(total.read() + work(x))
    return x


total = scheduler.Variable(np.float32(0))


class Clients:
    def __init__(self, version):
        self.version, self.outcomes, self.answered = version, Counter(), []

    async def request(self, name, limit=math.inf, tells_deadline=True):
        arrived = trio.current_time()
        async with trio.open_nursery() as nursery:
            scope = nursery.cancel_scope
            if tells_deadline:
                scope.deadline = arrived + limit
            else:
                nursery.start_soon(leave_after, limit, scope)
            try:
                await self.version.run(name, {"x": np.float32(1)}, ("output_0",))
            except scheduler.Error as error:
                assert "too long for this deadline" in str(error)
                self.outcomes["refused"] += 1
            except trio.Cancelled:
                self.outcomes["expired"] += 1
                raise
            else:
                self.outcomes["answered"] += 1
                self.answered.append(arrived)
            scope.cancel()


async def leave_after(seconds, scope):
    await trio.sleep(seconds)
    scope.cancel()


@asynccontextmanager
async def served(**options):
    functions = {"work": work, "spin": spin, "count": count, "quick": lambda x: -x}
    endpoints = {name: Endpoint(scheduler.function(f), x=X) for name, f in functions.items()}
    device, timeslice = Simulated("CPU:0", cost={"Sin": 1 / 4}), Timeslice(0.1)
    async with (
        scheduler.open_runtime([device], timeslice=timeslice, **options) as runtime,
        trio.open_nursery() as nursery,
    ):
        context = AppContext(Settings(warm_up=False), Metrics(), nursery, memory=None)
        yield Clients(await version_of_functions("model", endpoints, runtime, context))


@pytest.mark.parametrize(
    ("name", "max_runs", "tells_deadline"),
    [("work", 999, True), ("work", 999, False), ("work", 1, True), ("count", 999, True)],
)
@pytest.mark.parametrize("limit", [3.1, 12.1])
@pytest.mark.parametrize("load", [2, 5])
async def test_past_capacity_most_of_it_still_answers(
    autojump_clock, load, limit, name, max_runs, tells_deadline
):
    async with served(max_runs=max_runs) as clients, trio.open_nursery() as nursery:
        for pause in np.random.default_rng(0).exponential(1 / load, SECONDS * load):
            nursery.start_soon(clients.request, name, limit, tells_deadline)
            await trio.sleep(pause)
    assert clients.outcomes["answered"] > 0.85 * trio.current_time()
    if tells_deadline:
        assert clients.outcomes["expired"] < clients.outcomes["refused"] / 3


async def test_patient_requests_go_in_order_and_none_is_refused(autojump_clock):
    async with served() as clients, trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(clients.request, "work", 200)
            await trio.sleep(0.1)
    assert clients.outcomes == {"answered": 100} and clients.answered == sorted(clients.answered)


async def test_a_quick_request_is_not_refused_for_a_queue_of_slow_ones(autojump_clock):
    async with served() as clients, trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(clients.request, "work")
        await trio.sleep(3)
        for name in ("work", "quick"):
            await clients.request(name, 2)
        assert clients.outcomes["refused"] == 1 and max(clients.answered) > 0


async def test_endless_requests_block_none_even_after_others_expired(autojump_clock):
    async with served() as clients, trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(clients.request, "spin")
        await trio.sleep(1)
        async with trio.open_nursery() as impatient:
            for _ in range(20):
                impatient.start_soon(clients.request, "work", 1, False)
        await clients.request("work", 10)
        assert clients.outcomes == {"expired": 20, "answered": 1}
        nursery.cancel_scope.cancel()


async def test_the_loops_own_work_refuses_only_what_recent_requests_would_make_late(
    autojump_clock, monkeypatch
):
    clock = itertools.count(step=0.001)
    monkeypatch.setattr(admission, "thread_time", lambda: next(clock))
    control = admission.AdmissionControl(1000, admission.LoopLoad())
    for _ in range(2000):
        with control.place(math.inf):
            pass
    with ExitStack() as places:
        while not control.refusal(trio.current_time() + 0.1):
            places.enter_context(control.place(math.inf))
        assert control.admitted == pytest.approx(0.1 / 0.001 / admission.HEADROOM, abs=2)
        assert control.refusal(trio.current_time() + 1) is None
        await trio.sleep(0.2)
        assert control.refusal(trio.current_time() + 0.1) is None


async def test_the_loops_time_on_a_cold_first_answer_refuses_nothing(autojump_clock, monkeypatch):
    monkeypatch.setattr(admission, "thread_time", itertools.count().__next__)
    control = admission.AdmissionControl(1000, admission.LoopLoad())
    with control.place(math.inf):
        pass
    with ExitStack() as places:
        for _ in range(200):
            places.enter_context(control.place(trio.current_time() + 0.1))
        assert control.admitted == 200


async def test_spare_places_are_few_and_brief_and_only_beside_long_requests(autojump_clock):
    control = admission.AdmissionControl(100, admission.LoopLoad())
    with ExitStack() as places:
        assert {places.enter_context(control.place(math.inf)) for _ in range(100)} == {math.inf}
        assert control.refusal(math.inf)
        await trio.sleep(2 * admission.SHORT_SECONDS)
        while not control.refusal(math.inf):
            due = places.enter_context(control.place(math.inf))
            assert due == trio.current_time() + admission.SHORT_SECONDS
        assert control.admitted == 100 + admission.SPARE_PLACES
