"""Streams, as a user meets them under trio, asyncio and blocking code."""

import asyncio
import inspect
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import scheduler
from devices import Cpu, Simulated
from devices.dtypes import FLOAT32
from scheduler import Spec
from scheduler.runtime import streams
from tests.graphs import Graph
from tests.simulation import fails, no_cycle_collector, simulated

FRAME = Spec("float32", (2,))
ONES = np.ones(2, np.float32)
LONG = 60  # Seconds, which only a failing test waits.
on_both_loops = pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])


@scheduler.function
def count_to(n):
    def step(i):
        scheduler.send(i)
        return i + 1

    return scheduler.while_loop(lambda i: i < n, step, 0)


def each_input(spec, step, state):
    def body(carried):
        return step(carried[0], carried[2]), *scheduler.recv(spec)

    return scheduler.while_loop(lambda c: c[1], body, (state, *scheduler.recv(spec)))[0]


@scheduler.function
def running_sum():
    def step(total, frame):
        scheduler.send({"sum": total + frame})
        return total + frame

    return each_input(FRAME, step, np.zeros(2, np.float32))


def line_of(function, text):
    lines, first = inspect.getsourcelines(inspect.unwrap(function))
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


async def read(stream):
    return [value async for value in stream]


@on_both_loops
@pytest.mark.parametrize("threaded", [False, True])
def test_values_come_in_order_and_then_the_result(run, threaded):
    async def main():
        async with scheduler.open_runtime([Cpu(threaded=threaded)]) as runtime:
            async with runtime.stream(count_to, 500) as stream:
                assert await read(stream) == [*range(500)]
            instance = await runtime.instantiate(running_sum)
            async with instance.stream() as session:
                for total in range(1, 50):
                    await session.send(ONES)
                    assert (await session.receive())["sum"].tolist() == [total, total]
                await session.send_eof()
                with pytest.raises(scheduler.EndOfStream):
                    await session.receive()
            return stream.result, session.result.tolist(), runtime.statistics().runs

    assert run(main) == (500, [49, 49], ())


def test_blocking_code_streams_too():
    with scheduler.open_blocking_runtime() as runtime:
        with runtime.stream(count_to, 10**12) as stream:
            assert [stream.receive() for _ in range(100)] == [*range(100)]
        assert runtime.statistics().runs == ()
        with runtime.instantiate(running_sum).stream() as stream:
            for _ in range(100):
                stream.send([1, 2])
            stream.send_eof()
            assert len([*stream]) == 100
            with pytest.raises(EOFError):
                stream.receive()
            assert stream.result.tolist() == [100, 200]


@on_both_loops
def test_one_task_may_send_everything_before_it_reads(run):
    async def main():
        async with scheduler.open_runtime() as runtime, runtime.stream(running_sum) as stream:
            for _ in range(300):
                await stream.send(ONES)
            await stream.send_eof()
            return [value["sum"][0] for value in await read(stream)]

    assert run(main) == [*range(1, 301)]


async def test_one_that_never_reads_is_stopped_at_a_limit(runtime, monkeypatch):
    monkeypatch.setattr(streams, "MAX_ROOM", 100_000)
    async with runtime.stream(running_sum) as stream:
        with fails("RESOURCE_EXHAUSTED", "Read the stream"):
            for _ in range(1000):
                await stream.send(ONES)


def test_an_asyncio_timeout_loses_no_value_and_an_async_op_runs_on_the_callers_loop():
    @scheduler.op(returns=lambda x: x)
    async def slowly(x):
        await asyncio.sleep(0.02)
        return x

    @scheduler.function
    def three(x):
        for step in range(3):
            scheduler.send(slowly(x + step))

    async def main():
        got = []
        async with scheduler.open_runtime() as runtime, runtime.stream(three, 0) as stream:
            while len(got) < 3:
                try:
                    async with asyncio.timeout(0.001):
                        got.append(await stream.receive())
                except TimeoutError:
                    pass
        return got

    assert asyncio.run(main()) == [0, 1, 2]


def test_cancelling_an_asyncio_task_at_any_point_leaves_no_run():
    async def use(runtime):
        async with runtime.stream(count_to, 10**12) as stream:
            async for _ in stream:
                pass

    async def main():
        async with scheduler.open_runtime() as runtime:
            for point in range(40):
                task = asyncio.create_task(use(runtime))
                await asyncio.sleep(point * 1e-4)
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() and runtime.statistics().runs == ()

    asyncio.run(main())


async def test_both_ends_get_copies(runtime):
    buffer = ONES.copy()
    async with runtime.stream(running_sum) as stream:
        for _ in range(40):
            await stream.send(buffer)
            buffer += 1
        await stream.send_eof()
        async for value in stream:
            value["sum"][:] = -1
    assert stream.result[0] == sum(range(1, 41))


async def test_after_the_end_of_input_the_value_is_zeros(runtime):
    spec = {"x": Spec("int32", (None, 2)), "y": FRAME, "s": Spec(str, ()), "o": scheduler.OBJECT}
    async with runtime.stream(scheduler.function(lambda: scheduler.recv(spec))) as stream:
        await stream.send_eof()
        await read(stream)
    more, value = stream.result
    assert not more and value["x"].shape == (0, 2) and value["y"].tolist() == [0, 0]
    assert (value["s"], value["o"]) == (b"", None)


async def test_objects_pass_untouched(runtime):
    @dataclass
    class Message:
        text: str

    @scheduler.function
    def echo():
        each_input(scheduler.OBJECT, lambda _, message: scheduler.send(message), None)

    messages = [Message("a"), None, [1, 2], ONES]
    async with runtime.stream(echo) as stream:
        for message in messages:
            await stream.send(message)
            assert await stream.receive() is message


async def test_a_header_and_frames_may_differ(runtime):
    @scheduler.function
    def scale():
        _, gain = scheduler.recv(Spec("float32", ()))
        return gain * scheduler.recv(FRAME)[1]

    async with runtime.stream(scale) as stream:
        await stream.send(3)
        await stream.send(ONES)
        await read(stream)
    assert stream.result.tolist() == [3, 3]
    with fails("INVALID_ARGUMENT", r"must be float32\[\]") as caught:
        async with runtime.stream(scale) as stream:
            await stream.send(ONES)
            await read(stream)
    assert caught.value.source == line_of(scale, "gain = ")


@pytest.mark.parametrize("bad", [np.ones(3, np.float32), np.ones(2, np.int32), "ab", None, {}])
async def test_a_wrong_value_is_refused_with_the_line_of_recv_and_the_stream_goes_on(runtime, bad):
    async with runtime.stream(running_sum) as stream:
        with fails("INVALID_ARGUMENT", r"must be float32\[2\]") as caught:
            await stream.send(bad)
        await stream.send(ONES)
        assert (await stream.receive())["sum"].tolist() == [1, 1]
    assert caught.value.source.startswith(__file__)


async def test_a_send_after_the_end_is_refused(runtime):
    once = scheduler.function(lambda: scheduler.recv(FRAME))
    async with runtime.stream(running_sum) as ended, runtime.stream(once) as returned:
        await ended.send_eof()
        await returned.send(ONES)
        await read(returned)
        for stream, why in [(ended, "send_eof"), (returned, "it has returned")]:
            with fails("FAILED_PRECONDITION", why) as caught:
                await stream.send(ONES)
            assert caught.value.source.startswith(__file__)
    async with runtime.stream(count_to, 10**9) as stream:
        with fails("INVALID_ARGUMENT", "takes no input"):
            await stream.send(1)
        with fails("FAILED_PRECONDITION", "has not returned"):
            _ = stream.result
    for use in (stream.receive, lambda: stream.result):
        with fails("CANCELLED", "has been left"):
            await use()


async def test_a_function_that_streams_is_refused_anywhere_else(runtime, tmp_path):
    with fails("FAILED_PRECONDITION", "runtime.stream") as caught:
        await runtime.run(count_to, 3)
    assert caught.value.source == line_of(count_to, "scheduler.send")
    with fails("FAILED_PRECONDITION", "needs a runtime"):
        count_to(3)
    with pytest.raises(scheduler.Error, match="no stream"):
        await runtime.save(count_to, tmp_path / "model", 3)
    with fails("INVALID_ARGUMENT", "has no gradient"):
        await runtime.run(scheduler.grad(lambda x: scheduler.send(x) or x), 1.0)

    @scheduler.op(returns=None)
    async def inner():
        await runtime.run(count_to, 3)

    with fails("FAILED_PRECONDITION", "runtime.stream"):
        async with runtime.stream(scheduler.function(lambda: scheduler.send(1) or inner())) as s:
            await read(s)


async def test_bad_arguments_are_raised_on_entry_and_any_function_can_be_streamed(runtime):
    with fails("INVALID_ARGUMENT"):
        async with runtime.stream(count_to):
            pytest.fail("The block was entered.")
    async with runtime.stream(scheduler.function(lambda x: -x), 1) as stream:
        assert (await read(stream), stream.result) == ([], -1)


async def test_a_failure_that_nobody_read_comes_out_of_the_block(runtime, autojump_clock):
    pick = scheduler.function(lambda x: x[scheduler.recv(Spec("int64", ()))[1]])
    with fails("INVALID_ARGUMENT"):
        async with runtime.stream(pick, ONES) as stream:
            await stream.send(7)
            await trio.sleep(1)


@on_both_loops
def test_closing_the_runtime_ends_its_streams(run):
    async def main():
        async with scheduler.open_runtime() as runtime:
            stream = await (block := runtime.stream(running_sum)).__aenter__()
        with fails("CANCELLED", "closed"):
            await stream.receive()
        await block.__aexit__(None, None, None)

    run(main)


async def test_a_sessions_state_dies_with_its_stream(runtime):
    states = []

    @scheduler.op
    def new_state():
        states.append(weakref.ref(state := np.zeros(3)))
        return state

    session = scheduler.function(lambda: each_input(FRAME, lambda s, _: s, new_state()))
    with no_cycle_collector():
        async with runtime.stream(session):
            await wait_all_tasks_blocked()
            assert states[0]() is not None
        assert states[0]() is None


async def test_a_call_within_the_block_needs_no_slot_or_turn_of_the_streams():
    total = scheduler.Variable(np.zeros(2, np.float32))
    add = scheduler.function(lambda x: total.assign(total.read() + x) is None and total.read())

    @scheduler.function
    def accumulate():
        each_input(FRAME, lambda _, x: scheduler.send(add(x)), None)

    @scheduler.function
    def watch():
        each_input(FRAME, lambda _, x: scheduler.send(total.read()), None)

    with trio.fail_after(LONG):
        async with (
            scheduler.open_runtime(max_runs=1) as runtime,
            runtime.stream(accumulate) as first,
            runtime.stream(accumulate) as second,
            runtime.stream(watch) as watcher,
        ):
            for count, stream in zip([1, 3, 5], [first, second, first], strict=True):
                await stream.send(ONES)
                assert (await stream.receive())[0] == count
                assert (await runtime.run(add, ONES))[0] == count + 1
                await watcher.send(ONES)
                assert (await watcher.receive())[0] == count + 1


@simulated
async def test_each_value_is_delivered_when_it_is_made_and_streams_take_turns():
    @scheduler.function
    def three(x):
        for _ in range(3):
            scheduler.send(x := np.sin(x))

    async def times(name):
        async with instance.stream(ONES) as stream:
            arrivals[name] = [trio.current_time() async for _ in stream]

    arrivals = {}
    async with scheduler.open_runtime([Simulated("CPU:0", cost={"Sin": 1})]) as runtime:
        instance = await runtime.instantiate(three)
        await times("alone")
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(times, name)
    assert arrivals.pop("alone") == [1, 2, 3]
    assert [sorted(pair) for pair in zip(*arrivals.values(), strict=True)] == [
        [4, 5],
        [6, 7],
        [8, 9],
    ]


async def test_a_reader_has_its_value_before_the_next_kernel_begins(runtime):
    events = []

    @scheduler.op(returns=None)
    def work():
        events.append("work")

    async with runtime.stream(scheduler.function(lambda: scheduler.send(1) or work())) as stream:
        async for _ in stream:
            events.append("read")
    assert events == ["read", "work"]


CLIENT = {"client_terminated": True}


async def test_a_files_client_terminated_transfers_reach_the_stream(runtime):
    g = Graph()
    doubled = g.AddV2(x := g.recv("x", **CLIENT), x)
    g.send("y", doubled, name="out", **CLIENT)
    function = g.subgraph([], [g.Neg(doubled)], ["out"])
    async with runtime.stream(function) as stream:
        await stream.send([1, 2])
        assert [value.tolist() for value in await read(stream)] == [[2, 4]]
    assert stream.result[0].tolist() == [-2, -4]
    with fails("OUT_OF_RANGE", "'x'"):
        async with runtime.stream(function) as stream:
            await stream.send_eof()
            await read(stream)
    with fails("FAILED_PRECONDITION", "runtime.stream"):
        await runtime.run(function)


async def test_a_files_several_tensors_go_by_name(runtime):
    g = Graph()
    a, b = g.recv("a", **CLIENT), g.recv("b", FLOAT32, **CLIENT)
    g.send("sum", g.AddV2(a, b), name="first", **CLIENT)
    g.send("gap", g.Sub(a, b), name="second", after=["first"], **CLIENT)
    async with runtime.stream(g.subgraph([], [], ["second"])) as stream:
        with fails("INVALID_ARGUMENT", r"\['a', 'b'\]"):
            await stream.send(1)
        await stream.send({"b": 1})
        await stream.send({"a": 5})
        assert await read(stream) == [{"sum": 6}, {"gap": 4}]


async def test_a_send_and_its_recv_meet_although_they_are_client_terminated(runtime):
    g = Graph()
    g.send("k", 3.0, name="out", **CLIENT)
    assert await runtime.run(g.subgraph([], [g.recv("k", **CLIENT)], ["out"])) == (3,)
