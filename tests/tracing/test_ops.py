"""The user's own ops, in traced functions and in loaded graphs, under each kind of caller."""

import asyncio
import threading

import numpy as np
import pytest
import trio

import scheduler
from devices.dtypes import FLOAT32
from scheduler import Spec
from scheduler.graph.definitions import Reference
from scheduler.ops.user import supplied_ops
from tests.graphs import Graph, Tensor
from tests.tracing.comparing import assert_same

X = np.arange(3, dtype=np.float32)


@pytest.fixture(autouse=True)
def forget_supplied_ops():
    before = dict(supplied_ops)
    yield
    supplied_ops.clear()
    supplied_ops.update(before)


def calling(op):
    return scheduler.function(lambda *args: op(*args))


async def test_trees_of_arguments_and_results_and_settings(runtime):
    @scheduler.op(returns=lambda pair, *, k: {"top": Spec(pair[0].dtype, (k,)), "n": Spec(int, ())})
    def top(pair, *, k, label):
        assert (label, type(pair[1]), pair[0].flags.writeable) == ("best", int, False)
        return {"n": len(pair[0]), "top": np.sort(pair[0])[-k:] * pair[1]}

    function = scheduler.function(lambda x: top((x, 2), k=2, label="best"))
    assert_same(await runtime.run(function, X), {"top": X[1:] * 2, "n": 3})


async def test_an_op_may_be_a_method(runtime):
    class Store:
        def __init__(self):
            self.table = X.copy()

        @scheduler.op(returns=lambda i: Spec("float32", i.shape))
        async def get(self, i):
            return self.table[i]

        @scheduler.function
        def score(self, i):
            return self.get(i) + self.table[i]

    store = Store()
    assert await runtime.run(store.score, 1) == 2
    store.table += 10
    assert await runtime.run(store.score, 1) == 22


async def test_sizes_and_ranks_that_only_the_run_knows(runtime):
    rows = scheduler.op(returns=Spec("float32", (None, 3)))(lambda n: np.tile(X, (n, 1)))
    anything = scheduler.op(returns=Spec("float32"))(lambda x: x)
    same = scheduler.op(returns=lambda x: x)(lambda x: x)

    @scheduler.function
    def function(n):
        table = same(rows(n) * 2)
        assert table.spec.shape == (None, 3) and table.shape[1] == 3
        return table @ X, table.mean(0), np.tanh(anything(table)).max(), anything(X) + 1

    assert_same(
        await runtime.run(function, 2), (np.full(2, 10, "f4"), 2 * X, np.tanh(X[2] * 2), X + 1)
    )
    for function, message in [
        (lambda: np.tile(rows(2), 2), "np.tile needs all of an array's sizes"),
        (lambda: len(rows(2)), r"x\.shape\[0\]"),
        (lambda: X / anything(X).shape[0], "rank is not known"),
        (lambda: anything(X)[np.array([True])], "rank is not known"),
        (lambda: rows(2)[np.array([True])], "boolean index doesn't match"),
    ]:
        with pytest.raises(scheduler.Error, match=message):
            await runtime.run(scheduler.function(function))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ((X[:2], 1), r"must be float32\[3\], but its shape is \[2\]"),
        ((X.astype(int), 1), "it is int64"),
        ((X, 1.5), "holds 1.5"),
        ((X, None), "NoneType"),
        (X, r"must return \(array, array\)"),
    ],
)
async def test_results_are_checked(runtime, returned, message):
    wrong = scheduler.op(returns=(Spec("float32", (3,)), Spec("int32", ())))(lambda: returned)
    with pytest.raises(scheduler.Error, match=message) as caught:
        await runtime.run(calling(wrong))
    assert caught.value.source.startswith(__file__)


async def test_every_call_runs_and_its_result_is_copied(runtime):
    buffer = np.zeros(())

    @scheduler.op(returns=Spec(float, ()))
    def tick(x):
        buffer[...] += 1
        return buffer

    @scheduler.function
    def function():
        tick(1)
        scheduler.cond(True, lambda: tick(1), lambda: 0.0)
        return tick(1) - tick(1)

    assert await runtime.run(function) != 0
    assert await runtime.run(function) != 0
    assert buffer == 8


async def test_independent_ops_overlap_and_a_deadline_cancels_them(autojump_clock):
    ended = []

    @scheduler.op(returns=lambda x: x)
    async def slow(x):
        try:
            await trio.sleep(1)
        finally:
            ended.append(trio.current_time())
        return x

    function = scheduler.function(lambda x: slow(x) + slow(x + 1) + slow(slow(x)))
    async with scheduler.open_runtime() as runtime:
        assert await runtime.run(function, 1.0) == 4
        with trio.move_on_after(0.5):
            await runtime.run(function, 1.0)
    assert ended == [1, 1, 1, 2, 2.5, 2.5, 2.5]


async def test_an_op_may_call_the_runtime():
    @scheduler.op(returns=lambda x: x)
    async def nested(x):
        return await runtime.run(scheduler.function(np.negative), x)

    async with scheduler.open_runtime(max_runs=1) as runtime:
        assert_same(await runtime.run(calling(nested), X), -X)


@pytest.mark.parametrize("is_async", [False, True])
async def test_its_exception_reaches_the_caller_as_itself(runtime, is_async):
    mine = ValueError("no such user")

    def fail():
        raise mine

    async def fail_later():
        fail()

    with pytest.raises(ValueError, match=__file__) as caught:
        await runtime.run(calling(scheduler.op(returns=None)(fail_later if is_async else fail)))
    assert caught.value is mine


async def test_an_op_has_no_gradient_but_may_lie_off_the_path(runtime):
    @scheduler.op(returns=lambda x: x)
    def lookup(x):
        return x

    def loss(w, x):
        return w * lookup(x)

    assert await runtime.run(scheduler.grad(loss), 1.0, 3.0) == 3
    with pytest.raises(scheduler.Error, match="gradient") as caught:
        await runtime.run(scheduler.grad(loss, 1), 1.0, 3.0)
    assert caught.value.source == f"{__file__}:{loss.__code__.co_firstlineno + 1}"


def test_under_asyncio_it_runs_on_the_callers_loop_and_cancels_both_ways():
    loops, cancelled = [], []

    @scheduler.op(returns=lambda seconds: seconds)
    async def nap(seconds):
        loops.append(asyncio.get_running_loop())
        if seconds < 0:
            asyncio.current_task().cancel()
        try:
            await asyncio.sleep(abs(float(seconds)))
        except asyncio.CancelledError:
            cancelled.append(float(seconds))
            raise
        return seconds

    async def main():
        async with scheduler.open_runtime() as runtime:
            function = calling(nap)
            assert await runtime.run(function, 0.0) == 0
            call = asyncio.ensure_future(runtime.run(function, 60.0))
            while len(loops) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            with pytest.raises(scheduler.Error) as caught:
                await runtime.run(function, -60.0)
        assert caught.value.code is scheduler.Code.CANCELLED
        assert (set(loops), cancelled) == ({asyncio.get_running_loop()}, [60, -60])

    asyncio.run(main())


def test_under_a_blocking_runtime():
    @scheduler.op(returns=lambda x: x)
    async def elsewhere(x):
        await trio.lowlevel.checkpoint()
        assert threading.current_thread() is not threading.main_thread()
        return x + 1

    with scheduler.open_blocking_runtime() as runtime:
        assert_same(runtime.run(calling(elsewhere), X), X + 1)
        assert_same(runtime.instantiate(calling(elsewhere))(X), X + 1)


async def test_a_named_op_serves_a_loaded_graph_with_its_attrs(runtime):
    @scheduler.op(name="Widen", returns=lambda x, width: Spec(x.dtype, (*x.shape, width)))
    async def widen(x, *, width, mode="copy"):
        assert mode == "tile"
        return np.stack([x] * width, -1)

    def graph(**attrs):
        g = Graph()
        x = g.placeholder("x")
        return g.subgraph([x], [g.Neg(g.Widen(x, T=FLOAT32, N=1, **attrs))])

    (result,) = await runtime.run(graph(width=2, mode="tile"), X)
    assert_same(result, -np.stack([X, X], -1))
    with pytest.raises(scheduler.Error, match="doesn't take the attr 'scale'"):
        await runtime.run(graph(width=2, scale=2.0), X)
    with pytest.raises(scheduler.Error, match=r"missing a required .*argument: 'width'"):
        await runtime.run(graph(), X)


async def test_a_library_function_reads_a_named_ops_outputs_by_their_names(runtime):
    g = Graph()

    @g.function(FLOAT32)
    def spread(f, x):
        node = f.Ends(x).node
        return f.Sub(*(Tensor(node, reference=Reference(node, end, 0)) for end in ("high", "low")))

    scalar = Spec("float32", ())
    scheduler.op(name="Ends", returns=(scalar, scalar))(lambda x: (x.min(), x.max()))
    with pytest.raises(scheduler.Error, match="a dict by the outputs' names"):
        await runtime.run(g.model().library[spread], X)
    ends = {"low": scalar, "high": scalar}
    scheduler.op(name="Ends", returns=ends)(lambda x: {"high": x.max(), "low": x.min()})
    assert await runtime.run(g.model().library[spread], X) == (2,)


def test_returns_must_be_specs():
    with pytest.raises(scheduler.Error, match=r"scheduler\.Spec"):
        scheduler.op(returns="float32")
