"""Promises 14 and 15: streams and maps keep their order, stay bounded, and leave nothing."""

from contextlib import asynccontextmanager
from itertools import count

import numpy as np
import trio
from hypothesis import strategies as st

import scheduler
from scheduler.runtime.buffers import MAX_VALUES
from tests.graphs import CPUS
from tests.promises.properties import on_each_kind
from tests.simulation import all_tasks, assert_idle, passes, patience

NUMBER = scheduler.Spec("int64", ())
SETTLING = 10_000  # Ticks, in which a run goes as far as it can.
places = st.lists(st.sampled_from(CPUS), min_size=3, max_size=3)
waits = st.lists(st.integers(0, 4), min_size=1, max_size=5)


def relay(places, seen, fails_at=None):
    """For each number that it receives, send it and its negative. Return the sum."""

    @scheduler.op(returns=NUMBER)
    def note(x):
        if x == fails_at:
            raise KeyError(fails_at)
        seen.append(int(x))
        return x

    def step(state):
        _, x, total = state
        with scheduler.device(places[0]):
            scheduler.send(x := note(x))
        with scheduler.device(places[1]):
            scheduler.send(-x)
        with scheduler.device(places[2]):
            return *scheduler.recv(NUMBER), total + x

    @scheduler.function
    def run():
        return scheduler.while_loop(lambda s: s[0], step, (*scheduler.recv(NUMBER), np.int64(0)))[2]

    return run


def relayed(numbers):
    return [value for number in numbers for value in (number, -number)]


async def impatiently(waits, function, *args):
    """Call until a try ends before it is cancelled, which is after so many passes."""

    async def cancel_after(count):
        await passes(count)
        scope.cancel()

    for wait in [*waits, None]:
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                if wait is not None:
                    nursery.start_soon(cancel_after, wait)
                try:
                    return await function(*args)
                except Exception as failure:
                    return failure
                finally:
                    nursery.cancel_scope.cancel()
    raise AssertionError("The last try was cancelled.")


@asynccontextmanager
async def leaving_nothing(how):
    async with how.open() as runtime:
        tasks = all_tasks()
        with patience():
            yield runtime
        assert_idle(runtime)
        assert all_tasks() == tasks


@on_each_kind(places, st.integers(0, 24), st.none() | st.integers(1, 24), waits, waits)
async def test_14_each_value_arrives_once_in_order_whatever_waits_are_cancelled(
    places, length, fails_at, writers_waits, readers_waits, how
):
    numbers, got = range(1, length + 1), []

    async def write():
        for number in numbers:
            if await impatiently(writers_waits, stream.send, number):
                return
        await stream.send_eof()

    async with (
        leaving_nothing(how) as runtime,
        runtime.stream(relay(places, [], fails_at)) as stream,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(write)
        while not isinstance(value := await impatiently(readers_waits, stream.receive), Exception):
            got.append(value)
    if fails_at in numbers:
        assert got == relayed(range(1, fails_at))
        assert type(value) is KeyError
    else:
        assert got == relayed(numbers)
        assert type(value) is scheduler.EndOfStream
        assert stream.result == sum(numbers)


@on_each_kind(places, st.lists(st.integers(0, 12), min_size=1, max_size=3))
async def test_14_a_slow_reader_holds_back_the_run_and_its_writer(places, gulps, how):
    seen, written, read = [], [], 0

    async def write():
        for number in count():
            await stream.send(number)
            written.append(number)

    async with (
        leaving_nothing(how) as runtime,
        runtime.stream(relay(places, seen)) as stream,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(write)
        for gulp in gulps:
            for _ in range(gulp):
                await stream.receive()
            read += gulp
            with trio.move_on_after(SETTLING):
                while len(written) < 100:  # noqa: ASYNC110 (it should never get there)
                    await trio.sleep(SETTLING / 100)
            assert read < 2 * len(seen) <= read + MAX_VALUES + 1
            assert len(written) <= len(seen) + MAX_VALUES
        nursery.cancel_scope.cancel()


@on_each_kind(places, st.integers(0, 60), st.booleans())
async def test_14_leaving_the_block_at_any_point_ends_the_run(places, point, is_deadline, how):
    seen, got = [], []

    async def converse():
        async with runtime.stream(relay(places, seen)) as stream:
            for number in count():
                await stream.send(number)
                got.extend([await stream.receive(), await stream.receive()])
                if not is_deadline and number == point % 8:
                    await stream.send(number + 1)
                    return

    async with leaving_nothing(how) as runtime:
        with trio.move_on_after(point if is_deadline else np.inf):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(converse) if is_deadline else await converse()
                await passes(point + 200 * (not is_deadline))
                nursery.cancel_scope.cancel()
        assert_idle(runtime)
        before = list(seen)
        await trio.sleep(SETTLING)
    assert seen == before
    assert got == relayed(range(len(got) // 2))


def slow_square(delays, place, started):
    @scheduler.op(returns=NUMBER)
    async def wait(x):
        started.append(int(x))
        await trio.sleep(abs(delays[x]))
        if delays[x] < 0:
            raise KeyError(int(x))
        return x

    @scheduler.function
    def square(x):
        x = wait(x)
        with scheduler.device(place):
            return x * x

    return square


@on_each_kind(
    st.lists(st.integers(-2, 300), max_size=12),
    st.integers(1, 5),
    st.sampled_from(["list", "generator", "async"]),
    st.booleans(),
    st.none() | st.integers(0, 12),
    waits,
)
async def test_15_a_map_gives_each_outcome_once_and_reads_at_most_its_limit_ahead(
    delays, limit, source, ordered, leaves_after, waits, how
):
    started, got, numbers = [], [], np.arange(len(delays))

    def generate():
        for number in numbers:
            assert number - len(got) <= limit  # One result may be on its way to `got`.
            yield number

    async def generate_slowly():
        for number in generate():
            await trio.sleep(delays[number] % 7)
            yield number

    items = {"list": list(numbers), "generator": generate(), "async": generate_slowly()}[source]
    square = slow_square(delays, CPUS[limit % 3], started)
    async with leaving_nothing(how) as runtime:
        async with runtime.map(square, items, limit=limit, ordered=ordered) as results:
            while len(got) != leaves_after:
                value = await impatiently(waits, anext, results)
                if isinstance(value, StopAsyncIteration):
                    break
                got.append(f"failed {value.args[0]}" if type(value) is KeyError else str(value))
                await trio.sleep(limit * 50)
                assert len(started) <= len(got) + limit
        if source == "async":
            await items.aclose()
    expected = [f"failed {n}" if delays[n] < 0 else str(n * n) for n in numbers]
    assert len(got) == len(expected[:leaves_after])
    if ordered:
        assert got == expected[:leaves_after]
    assert len(set(got)) == len(got) and set(got) <= set(expected)


@on_each_kind(st.lists(st.integers(1, 3), min_size=2, max_size=10), st.integers(2, 8))
async def test_15_a_maps_steps_are_taken_in_the_order_of_its_items(sizes, limit, how):
    digits = scheduler.Variable(np.int64(0))

    @scheduler.function
    def append(x):
        digits.assign(digits.read() * 10 + x[0])
        return digits.read()

    items = [np.full(size, number) for number, size in enumerate(sizes)]
    async with leaving_nothing(how) as runtime, runtime.map(append, items, limit=limit) as results:
        got = [int(value) async for value in results]
    assert got == [int("0123456789"[: number + 1]) for number in range(len(sizes))]
