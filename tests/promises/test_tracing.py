"""Promises 12 and 13: ops keep their order, and a traced function gives what its Python gives."""

from types import SimpleNamespace

import numpy as np
import trio
from hypothesis import strategies as st

import scheduler
from scheduler import Spec
from tests.graphs import CPUS
from tests.promises.properties import on_each_kind
from tests.simulation import Journal, patience
from tests.strategies import interruptions
from tests.tracing.comparing import assert_same

# Whether it is async, whether its result is used, its device, and how long it or its input takes.
ops = st.tuples(st.booleans(), st.booleans(), st.sampled_from(CPUS), st.integers(0, 20))


@on_each_kind(st.lists(ops, min_size=2, max_size=6), st.none() | interruptions("task", "deadline"))
async def test_12_ops_keep_their_written_order(program, point, how):
    events = []

    @scheduler.op(returns=Spec(int, ()))
    def plain(number):
        events.extend([("start", number), ("end", number)])
        return number

    @scheduler.op(returns=Spec(int, ()))
    async def waiting(number):
        events.append(("start", number))
        await trio.sleep(program[number][3])
        events.append(("end", number))
        return number

    @scheduler.function
    def function():
        used = []
        for number, (is_async, is_used, device, _) in enumerate(program):
            with scheduler.device(device):
                result = (waiting if is_async else plain)(number)
            used += [result] if is_used else []
        return used[::-1]

    async with how.open() as runtime:
        call = await runtime.instantiate(function)
        with patience():
            results = await (point.call(Journal(), call) if point else call())
    assert results is None or len(events) == 2 * len(program)
    for later, (is_async, is_used, device, _) in enumerate(program):
        for earlier, other in enumerate(program[:later] if ("start", later) in events else ()):
            are_plain_together = not (is_async or other[0]) and device == other[2]
            if are_plain_together or not (is_used and other[1]):
                assert ("end", earlier) in events[: events.index(("start", later))]


@on_each_kind(st.lists(st.sampled_from(CPUS), min_size=2, max_size=4))
async def test_12_async_ops_whose_results_are_used_overlap(devices, how):
    arrived, everyone = [], trio.Event()
    check = scheduler.op(returns=None)(lambda: None)

    @scheduler.op(returns=Spec(int, ()))
    async def meet():
        arrived.append(None)
        if len(arrived) == len(devices):
            everyone.set()
        await everyone.wait()
        return 1

    @scheduler.function
    def function():
        check()
        total = sum(scheduler.device(device)(meet)() for device in devices)
        check()
        return total

    async with how.open() as runtime:
        with patience():
            assert await (await how.instantiate(runtime, function))() == len(devices)


class World:
    """What a generated program captures, and where its ops leave their marks."""

    def __init__(self, op):
        self.w, self.rate, self.is_on = np.arange(3.0), 2, True
        self.settings, self.layers = {"mode": "sum"}, [SimpleNamespace(b=np.ones(3))]
        self.rows = rows = []
        self.insert = op(returns=None)(lambda value: rows.append((type(value), float(value))))
        self.count = op(returns=Spec(int, ()))(lambda: len(rows))

    @property
    def doubled(self):
        return self.w * 2


STATEMENTS = [
    lambda world, x, k: x * world.w,
    lambda world, x, k: x + world.doubled[k % 3],
    lambda world, x, k: x * world.rate + k,
    lambda world, x, k: x + 1 if world.is_on else -x,
    lambda world, x, k: x + getattr(np, world.settings["mode"])(x),
    lambda world, x, k: x + world.settings.get("shift", 0),
    lambda world, x, k: x + sum(layer.b for layer in world.layers),
    lambda world, x, k: x + (k if world.w.sum() > 5 else isinstance(world.rate, int)),
    lambda world, x, k: x + len(range(k)),
    lambda world, x, k: (world.insert(x[0]), x)[1],
    lambda world, x, k: (world.insert(k * world.rate), x)[1],
    lambda world, x, k: x + world.count(),
    lambda world, x, k: scheduler.cond(x[0] > 3, lambda: x - world.w, lambda: x * world.rate),
]
CHANGES = [
    lambda world, n: world.w.__iadd__(n),
    lambda world, n: setattr(world, "w", np.full(3, n, np.float32 if n % 2 else float)),
    lambda world, n: setattr(world, "rate", n if n % 2 else n / 2),
    lambda world, n: setattr(world, "is_on", not world.is_on),
    lambda world, n: world.settings.update(mode=["sum", "max", "min", "mean"][n % 4]),
    lambda world, n: world.settings.update(shift=n),
    lambda world, n: world.layers.append(SimpleNamespace(b=np.full(3, n))),
    lambda world, n: world.layers and world.layers.pop(),
    lambda world, n: world.layers and setattr(world.layers[0], "b", n),
]
small = st.integers(0, 5)
calls = st.tuples(st.lists(st.tuples(st.sampled_from(CHANGES), small), max_size=4), small)


@on_each_kind(
    st.lists(st.sampled_from(STATEMENTS), min_size=3, max_size=7),
    st.lists(calls, min_size=2, max_size=5),
)
async def test_13_a_traced_function_gives_what_its_python_gives(statements, history, how):
    def program_in(world):
        def program(x, k):
            for statement in statements:
                x = statement(world, x, k)
            return x

        return program

    ours, theirs = World(scheduler.op), World(lambda returns: lambda function: function)
    async with how.open() as runtime:
        call = await how.instantiate(runtime, scheduler.function(program_in(ours)))
        for changes, k in history:
            for world in (ours, theirs):
                for change, amount in changes:
                    change(world, amount)
            with patience():
                assert_same(await call(np.ones(3), k), program_in(theirs)(np.ones(3), k))
            assert ours.rows == theirs.rows
