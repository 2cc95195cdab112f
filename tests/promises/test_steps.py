"""Promise 11: a call that writes variables is one step."""

from functools import partial

import numpy as np
import trio
from hypothesis import strategies as st

import scheduler
from devices.dtypes import INT32
from tests.graphs import CPUS, Graph
from tests.promises.properties import on_each_kind
from tests.simulation import Journal, fails, passes, patience, probe
from tests.strategies import interruptions

ROWS = np.arange(4) * 700
ZEROS = np.zeros(3000, np.int32)  # So many that a record of some rows is smaller than a copy.

KINDS_OF_WRITE = ("assign", "add", "scatter", "scatter_nd", "slice", "table")


def pause(g, ticks, after=()):
    return g.TestAwait(0, action=partial(trio.sleep, ticks), after=after)


class Counter:
    """A resource that holds one count in several places, which a step adds one to."""

    def __init__(self, g, name, kind, device):
        self.g, self.kind = g, kind
        if kind == "table":
            dtypes = {"key_dtype": ROWS.dtype, "value_dtype": INT32}
            self.handle = g.MutableHashTableV2(shared_name=name, device=device, **dtypes)
            g.on_load(g.LookupTableInsertV2(self.handle, np.arange(3000), ZEROS))
        else:
            self.handle = g.variable(name, INT32, device=device)
            g.on_load(g.AssignVariableOp(self.handle, ZEROS))

    def read(self, after):
        if self.kind == "table":
            return self.g.LookupTableFindV2(self.handle, ROWS, np.int32(-1), after=after)
        return self.g.ResourceGather(self.handle, ROWS, dtype=INT32, after=after)

    def write(self, counts, after):
        """Set it to one more than `counts`, which were read earlier."""
        g, handle, new = self.g, self.handle, self.g.AddV2(counts, np.int32(1))
        if self.kind == "table":
            return g.LookupTableInsertV2(handle, ROWS, new, after=after)
        if self.kind == "scatter":
            return g.ResourceScatterUpdate(handle, ROWS, new, after=after)
        if self.kind == "scatter_nd":
            return g.ResourceScatterNdUpdate(handle, ROWS[:, None], new, after=after)
        if self.kind == "slice":
            return g.ResourceStridedSliceAssign(handle, [0], [2800], [700], new, after=after)
        if self.kind == "add":
            return g.AssignAddVariableOp(handle, ZEROS + 1, after=after)
        return g.AssignVariableOp(handle, g.Tile(new, [750]), after=after)


counters = st.lists(
    st.tuples(st.sampled_from(KINDS_OF_WRITE), st.sampled_from(CPUS)), min_size=2, max_size=3
)
delays = st.integers(0, 40)
callers = st.lists(
    st.tuples(st.booleans(), delays, st.none() | interruptions()), min_size=2, max_size=7
)


@on_each_kind(counters, callers, delays, delays)
async def test_11_steps_are_whole_or_absent_and_readers_see_between_them(
    kinds, calls, step_pause, read_pause, how
):
    g, writes, reads = Graph(), [], []
    for number, (kind, device) in enumerate(kinds):
        counter = Counter(g, f"v{number}", kind, device)
        before = probe(g, counter.read(writes[-1:]), f"step_{number}")
        writes.append(counter.write(before, [pause(g, step_pause, [before])]))
        reads.append(counter.read([pause(g, read_pause, reads[-1:])]))
    last = pause(g, step_pause, writes[-1:])
    model, steps, seen = g.model(), [], []

    async def caller(is_step, delay, point):
        await trio.sleep(delay)
        call, done_before = step if is_step else look, len(steps)
        results = await (point.call(Journal(), call) if point else call())
        if results is not None and is_step:
            steps.append(results)
        elif results is not None:
            seen.append((done_before, {int(count) for counts in results for count in counts}))

    async with how.open() as runtime:
        step = await how.instantiate(runtime, model.subgraph([], [before], [last]))
        look = await how.instantiate(runtime, model.subgraph([], reads))
        with patience():
            await caller(True, 0, None)  # The first scatter copies, and later ones work in place.
            async with trio.open_nursery() as nursery:
                for arguments in calls:
                    nursery.start_soon(caller, *arguments)
            await caller(False, 0, None)
    assert sorted(int(counts[0]) for (counts,) in steps) == list(range(len(steps)))
    assert all(len(counts) == 1 and min(counts) >= earlier for earlier, counts in seen)
    assert seen[-1][1] == {len(steps)}


@on_each_kind(
    st.lists(st.tuples(st.integers(0, 2), delays, st.none() | interruptions()), max_size=7)
)
async def test_11_an_assignment_from_outside_is_a_step_and_a_read_sees_between_steps(calls, how):
    """They may also come before a variable's first use, and while that moves it."""
    variables, assigned, seen = [scheduler.Variable(0) for _ in CPUS], [], []

    @scheduler.function
    def add_one():
        for variable, device in zip(variables, CPUS, strict=True):
            with scheduler.device(device):
                variable.assign(variable.read() + 1)

    async def act(action, number):
        if action == 0:
            await runtime.assign(variables, [100 * number] * len(variables))
            assigned.append(100 * number)
        elif action == 1:
            await runtime.run(add_one)
        else:
            seen.append(await runtime.read(variables))

    async def caller(number, action, delay, point):
        await trio.sleep(delay)
        call = partial(act, action, number)
        await (point.call(Journal(), call) if point else call())

    async with how.open() as runtime:
        with patience():
            async with trio.open_nursery() as nursery:
                for number, arguments in enumerate(calls, 1):
                    nursery.start_soon(caller, number, *arguments)
            await act(2, 0)
    assert all(len({*map(int, values)}) == 1 for values in seen)
    assert {values[0] // 100 * 100 for values in seen} <= {0, *assigned}
    assert (seen[-1][0] >= 100) == bool(assigned)


@on_each_kind(st.integers(2, 4))
async def test_11_readers_wait_neither_for_one_another_nor_for_a_step(count, how):
    g, arrived, released = Graph(), [], trio.Event()

    async def meet():
        arrived.append(None)
        if len(arrived) == count + 1:
            released.set()
        await released.wait()

    counter = Counter(g, "v", "scatter", CPUS[1])
    written = g.TestAwait(0, action=meet, after=[counter.write(counter.read(()), ())])
    read = counter.read([g.TestAwait(0, action=meet)])
    model = g.model()

    async def look():
        assert not (await runtime.run(model.subgraph([], [read])))[0].any()

    async with how.open() as runtime:
        step = await how.instantiate(runtime, model.subgraph([], [], [written]))
        with patience():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(step)
                for _ in range(count):
                    nursery.start_soon(look)


@on_each_kind(st.booleans(), st.booleans(), st.integers(0, 30), endless=True)
async def test_11_a_loop_that_polls_sees_a_step(is_a_step, sets_the_flag, delay, how):
    """And what follows the loop sees the rest of that step."""
    waiting, data, polls = (scheduler.Variable(x) for x in (not sets_the_flag, 0, 0))
    has_begun = trio.Event()

    @scheduler.op(returns=None)
    async def begin():
        has_begun.set()

    @scheduler.function
    def wait():
        if sets_the_flag:
            waiting.assign(True)
        begin()

        def poll(n):
            if is_a_step:
                polls.assign(polls.read() + 1)
            return n + 1

        scheduler.while_loop(lambda n: waiting.read(), poll, 0)
        return data.read()

    @scheduler.function
    def finish():
        waiting.assign(False)
        data.assign(7)
        return polls.read()

    async def finisher():
        await has_begun.wait()
        await passes(delay)
        await finishing()

    async with how.open() as runtime:
        waiter, finishing = [await how.instantiate(runtime, f) for f in (wait, finish)]
        with patience():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(finisher)
                assert await waiter() == 7


@on_each_kind(st.integers(0, 3))
async def test_11_the_writes_before_a_failure_stand(failing, how):
    variables = [scheduler.Variable(0) for _ in range(3)]

    @scheduler.function
    def step(table, places):
        found = []
        for number, variable in enumerate([*variables, None]):
            found.append(table[places[number : number + 1]])
            if variable:
                with scheduler.device(CPUS[number]):
                    variable.assign(1)
        return found

    async with how.open() as runtime:
        call = await how.instantiate(runtime, step)
        with patience():
            with fails("INVALID_ARGUMENT"):
                await call(ROWS, 9 * (np.arange(4) == failing))
            values = await runtime.run(scheduler.function(lambda: [v.read() for v in variables]))
    assert values == [1] * failing + [0] * (3 - failing)
