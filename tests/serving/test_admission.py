"""The queue, in virtual time. A request takes a second of a device that its turns share."""

import math
from collections import Counter

import numpy as np
import pytest
import trio

from scheduler import Error
from scheduler.serving.admission import AdmissionControl

SECONDS = 80


class Model:
    def __init__(self):
        self.admission, self.device = AdmissionControl(1, 4, 256), trio.StrictFIFOLock()
        self.outcomes, self.started = Counter(), []

    async def request(self, limit=math.inf, tells_deadline=True, seconds=1):
        async def work():
            self.started.append(arrived)
            for _ in range(4 * seconds):
                async with self.device:
                    await trio.sleep(1 / 4)

        arrived = trio.current_time()
        try:
            self.admission.admit(arrived + limit if tells_deadline else math.inf)
        except Error:
            self.outcomes["refused"] += 1
            return
        with trio.move_on_after(limit) as scope:
            await self.admission.in_turn(work)
        self.admission.leave()
        self.outcomes["expired" if scope.cancelled_caught else "answered"] += 1


@pytest.mark.parametrize("tells_deadline", [True, False])
@pytest.mark.parametrize("limit", [3.1, 12.1])
@pytest.mark.parametrize("load", [2, 5])
async def test_past_capacity_most_of_it_still_answers(autojump_clock, load, limit, tells_deadline):
    model = Model()
    async with trio.open_nursery() as nursery:
        for pause in np.random.default_rng(0).exponential(1 / load, SECONDS * load):
            nursery.start_soon(model.request, limit, tells_deadline)
            await trio.sleep(pause)
    assert model.outcomes["answered"] > 0.85 * trio.current_time()
    if tells_deadline:
        assert model.outcomes["expired"] < model.outcomes["refused"] / 3
    assert not model.admission.admitted


async def test_patient_requests_go_in_order_and_none_is_refused(autojump_clock):
    model = Model()
    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(model.request, 200)
            await trio.sleep(0.1)
    assert model.outcomes == {"answered": 100} and model.started == sorted(model.started)


async def test_an_endless_request_blocks_none_even_after_others_expired(autojump_clock):
    model = Model()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(model.request, math.inf, True, 10**9)
        await trio.sleep(1)
        async with trio.open_nursery() as impatient:
            for _ in range(20):
                impatient.start_soon(model.request, 1)
        await model.request(10)
        assert model.outcomes == {"expired": 20, "answered": 1}
        nursery.cancel_scope.cancel()
