"""A loop that waits for a variable sees it change, and one that ends by itself is left alone."""

import numpy as np
import pytest
import trio

import scheduler
from scheduler import Variable, cond, while_loop
from tests.simulation import patience


@scheduler.op(returns=lambda x: x)
async def slowly(x):
    await trio.sleep(1)
    return x


async def staggered(runtime, *functions):
    """Start each a few iterations after the one before, and give their results."""
    results = {}

    async def call(function):
        results[function] = await runtime.run(scheduler.function(function))

    with patience():
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(call, function)
                await trio.sleep(2.5)
    return [results[function] for function in functions]


async def values(runtime, *variables):
    return await runtime.run(scheduler.function(lambda: [v.read() for v in variables]))


def wait_for(is_done):
    while_loop(lambda n: ~is_done(), lambda n: slowly(n) + 1, 0)


def counting_to_a_limit(signal, work):
    while_loop(lambda i: i < 10**9 * (1 - signal.read()), lambda i: (work(), slowly(i) + 1)[1], 0)


def adding_up(signal, work):
    while_loop(lambda total: total < 1, lambda total: (work(), slowly(total) + signal.read())[1], 0)


def now_and_then(signal, work):
    def body(state):
        work()
        return slowly(state[0]) + 1, cond(state[0] % 4 == 0, signal.read, lambda: np.int64(0))

    while_loop(lambda state: (state[0] < 10**9) & (state[1] == 0), body, (0, 0))


def setting_it_itself(signal, work):
    def body(n):
        work()
        cond(n > 10**9, lambda: signal.assign(1), lambda: None)
        return slowly(n) + 1

    while_loop(lambda n: signal.read() == 0, body, 0)


@pytest.mark.parametrize("is_a_step", [False, True])
@pytest.mark.parametrize("loop", [counting_to_a_limit, adding_up, now_and_then, setting_it_itself])
async def test_a_loop_sees_the_signal_that_ends_it(runtime, autojump_clock, loop, is_a_step):
    signal, count = Variable(0), Variable(0)

    def wait():
        loop(signal, lambda: count.assign(count.read() + 1) if is_a_step else None)
        return signal.read()

    assert await staggered(runtime, wait, lambda: signal.assign(1)) == [1, None]


async def test_two_steps_that_wait_for_each_other_both_end(runtime, autojump_clock):
    asked, answered = Variable(False), Variable(False)

    def ask():
        asked.assign(True)
        wait_for(answered.read)

    def answer():
        wait_for(asked.read)
        answered.assign(True)

    await staggered(runtime, ask, answer)
    assert await values(runtime, asked, answered) == [True, True]


async def test_a_loop_can_watch_the_progress_of_one_that_polls(runtime, autojump_clock):
    stop, count = Variable(False), Variable(0)

    def train():
        while_loop(lambda n: ~stop.read(), lambda n: (count.assign(n), slowly(n) + 1)[1], 0)

    await staggered(runtime, train, lambda: (wait_for(lambda: count.read() > 5), stop.assign(True)))
    assert 5 < (await values(runtime, count))[0] < 10


async def test_a_step_that_loops_up_to_what_it_then_writes_loses_no_update(runtime, autojump_clock):
    size = Variable(20)

    def append():
        before = size.read()
        while_loop(lambda i: i < size.read(), lambda i: slowly(i) + 1, 0)
        size.assign(before + 1)

    await staggered(runtime, append, lambda: size.assign(size.read() + 1))
    assert await values(runtime, size) == [22]


async def test_a_loop_that_counts_in_a_variable_keeps_its_turn(runtime, autojump_clock):
    count = Variable(0)

    def count_up():
        while_loop(lambda n: count.read() < 9, lambda n: (count.assign(n + 1), slowly(n) + 1)[1], 0)

    await staggered(runtime, count_up, lambda: count.assign(count.read() * 10))
    assert await values(runtime, count) == [90]


async def test_a_cancelled_loop_with_a_limit_leaves_nothing(runtime, autojump_clock):
    weight, epochs = Variable(0), Variable(1000)

    def fit():
        while_loop(lambda i: i < epochs.read(), lambda i: (weight.assign(i), slowly(i) + 1)[1], 0)

    with trio.move_on_after(10):
        await staggered(runtime, fit, lambda: epochs.assign(weight.read() + 1000))
    assert await values(runtime, weight) == [0]


@pytest.mark.parametrize("has_a_limit", [False, True])
async def test_a_solver_sees_one_state(runtime, autojump_clock, has_a_limit):
    rate, other, tolerance = Variable(0.5), Variable(0.5), Variable(2.0**-8)

    def solve():
        def goes_on(error):
            return error > (tolerance.read() if has_a_limit else 2.0**-8)

        return while_loop(goes_on, lambda e: slowly(e) * rate.read(), np.float64(1)), other.read()

    results = await staggered(runtime, solve, lambda: (rate.assign(0.1), other.assign(0.1)))
    assert results[0] == (2.0**-8, 0.5)
