"""How devices share the event loop. Jobs here only report the time that they stand for."""

import itertools
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import trio
from attrs import define
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from devices import Cpu, Timeslice
from tests.simulation import passes, simulated

SLICE = 10
places = itertools.count()


class Log(trio.abc.Instrument):
    """The jobs that were driven in each pass of the loop."""

    def __init__(self):
        self.passes = [[]]

    def after_io_wait(self, timeout):
        self.passes.append([])

    @property
    def names(self):
        return [job.name for jobs in self.passes for job in jobs]


@define(eq=False)
class Job:
    log: Log
    device: Cpu
    name: object
    cost: float = 1
    turns: float = 1
    stays_fresh: bool = False
    ticket: object = None

    def submit(self, fresh=True):
        """Join the back of the line."""
        place = next(places)
        self.ticket = SimpleNamespace(place=place, fresh_place=place, line="only", seconds=1)
        self.device.submit(self, fresh=fresh)
        return self

    def drive(self):
        self.log.passes[-1].append(self)
        self.turns -= 1
        if self.turns:
            self.submit(self.stays_fresh)
        return self.cost


@asynccontextmanager
async def serving(count, timeslice=None):
    timeslice, log = timeslice or Timeslice(SLICE), Log()
    devices = [Cpu(f"CPU:{number}") for number in range(count)]
    trio.lowlevel.add_instrument(timeslice)
    trio.lowlevel.add_instrument(log)
    async with trio.open_nursery() as nursery:
        for device in devices:
            device.attach(timeslice)
            nursery.start_soon(device.serve)
        await wait_all_tasks_blocked()
        yield log, *devices
        nursery.cancel_scope.cancel()


async def test_a_turn_is_the_fresh_jobs_in_order_and_then_one_that_has_had_a_slice():
    async with serving(1) as (log, device):
        for name in ("long", "longer"):
            Job(log, device, name, cost=SLICE).submit(fresh=False)
        for name in "abc":
            Job(log, device, name).submit()
        await wait_all_tasks_blocked()
    turns = [[job.name for job in jobs] for jobs in log.passes if jobs]
    assert turns == [["a", "b", "c", "long"], ["longer"]]


async def test_a_job_that_is_discarded_is_not_driven_and_holds_up_nobody():
    async with serving(2) as (log, first, second):
        first.queue.discard(Job(log, first, "cancelled").submit())
        Job(log, second, "wanted").submit()
        await wait_all_tasks_blocked()
    assert log.names == ["wanted"]


async def test_a_clock_that_stands_still_does_not_let_a_job_keep_the_loop():
    async with serving(1) as (log, device):
        Job(log, device, "endless", cost=0, turns=100, stays_fresh=True).submit()
        await passes(3)
        assert 0 < len(log.names) <= 3


jobs = st.lists(st.tuples(st.integers(0, 3), st.integers(1, SLICE), st.booleans()), min_size=1)


@given(jobs, st.random_module())
@simulated
async def test_busy_devices_share_a_slice_for_each_kind_of_work_and_none_starves(drawn, _):
    async with serving(4) as (log, *devices):
        for name, (device, cost, fresh) in enumerate(drawn):
            Job(log, devices[device], name, cost, float("inf"), fresh).submit(fresh)
        await passes(4 * len(drawn) * 3 + 4)
    for driven in log.passes:
        for fresh in (True, False):
            costs = [job.cost for job in driven if job.stays_fresh == fresh]
            assert sum(costs[:-1]) < SLICE  # Only the last may overrun it.
    counts = Counter(log.names)
    assert all(counts[name] >= 2 for name in range(len(drawn)))


@given(st.integers(1, 30), st.random_module())
@simulated
async def test_fresh_work_does_not_wait_for_the_endless_jobs(count, _):
    async with serving(3) as (log, *devices):
        for number in range(count):
            Job(log, devices[number % 3], number, SLICE, float("inf")).submit(fresh=False)
        await passes(5)
        Job(log, devices[1], "tiny").submit()
        await passes(2)
        assert "tiny" in log.names


async def test_a_caller_may_skip_the_queue_only_if_nobody_is_in_it_and_time_is_left():
    timeslice = Timeslice(SLICE)
    async with serving(1, timeslice) as (log, device):
        Job(log, device, "spent").submit(fresh=False)
        assert timeslice.admits_caller()
        Job(log, device, "fresh").submit()
        assert not timeslice.admits_caller()
        await wait_all_tasks_blocked()
        timeslice.fresh.left -= SLICE
        assert not timeslice.admits_caller()
        await passes(1)
        assert timeslice.admits_caller()
    assert not Timeslice(hand_off=False).admits_caller()
