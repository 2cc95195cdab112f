"""Mistakes give an error with the user's line, and what to write instead."""

import math

import numpy as np
import pytest

import scheduler
from scheduler.tracing import trees

X = np.array([1.0, 2.0, 3.0])
VARIABLE = scheduler.Variable(1.0)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x[0] > 0 else -x, r"scheduler\.cond"),
        (lambda x: max(x[0], 0), r"np\.maximum"),
        (lambda x: 1 in x, r"np\.any"),
        (lambda x: range(x.argmax()), r"scheduler\.while_loop"),
        (lambda x: math.exp(x[0]), r"np\.exp"),
        (lambda x: f"{x[0]:.2f}", r"scheduler\.op"),
        (lambda x: round(x[0]), r"np\.round"),
        (lambda x: np.asarray(x), "astype"),
        (lambda x: np.float32(x[0]), "astype"),
        (lambda x: np.array([x[0], x[1]]), r"np\.stack"),
        (lambda x: np.array_equal([x[0], x[1]], [x[0], x[1]]), r"np\.stack"),
        (lambda x: np.array_equiv([x], [x]), r"np\.stack"),
        (lambda x: np.eye(3)[x.argmax()], "like=x"),
        (lambda x: x.tolist(), r"no `tolist`.*scheduler\.op"),
        (lambda x: np.linalg.eigvals(x), r"np\.linalg\.eigvals can't be traced.*scheduler\.op"),
        (lambda x: np.spacing(x), r"np\.spacing can't be traced"),
        (lambda x: np.add.reduceat(x, [0]), r"np\.add\.reduceat can't be traced"),
        (lambda x: np.add(x, 1, where=x > 0), "needs `out`"),
        (lambda x: np.unique(x, axis=0), "takes only.*'axis'"),
        (lambda x: np.pad(x, 1, "mean"), "mode='mean' can't be traced"),
        (lambda x: np.sum(x, axis=x.argmax()), "needs the value of `axis`"),
        (lambda x: np.nanmean(x, x.argmax()), "needs the value of"),
        (lambda x: np.sort(x + 1j), "Complex numbers can't be ordered"),
        (lambda x: x.astype(str), "can't convert float64 to string"),
        (lambda x: x + "a", "strings can only"),
        (lambda x: x + object(), "not a number"),
        (lambda x: x + np.ma.masked_all(3), "MaskedArray"),
        (lambda x: x * VARIABLE, r"variable\.read\(\)"),
        (lambda x: x + x[:2], r"shapes \(3,\) and \(2,\)"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: scheduler.device("what?").__enter__(), "not a device name"),
        (lambda x: (row for row in x), "its own generator"),
        # These only the run can find.
        (lambda x: x[x.astype(int)], r"is not in \[0, 3\)"),
        (lambda x: x[x > 9].max(), "empty array"),
        (lambda x: x[x > 1] + x, "broadcast"),
        (lambda x: 2 ** -x.astype(int), "negative integer powers"),
    ],
)
async def test_mistakes(runtime, function, advice):
    with pytest.raises(scheduler.Error, match=advice) as caught:
        await runtime.run(scheduler.function(function), X)
    assert f"{__file__}:{function.__code__.co_firstlineno}]" in str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 1].shape[0] // 2,
        lambda x: x[x > 1].shape[0] == 2,
        lambda x: x[x > 1].sum() / np.shape(x[x > 1])[0],
        lambda x: x[: x[x > 1].shape[0]],
        lambda x: (y := x[x > 1]).reshape(y.shape[0], 1),
    ],
)
async def test_an_open_size_is_a_traced_number(runtime, function):
    x = np.array([0, 2, 1, 5], np.float32)
    got, wanted = await runtime.run(scheduler.function(function), x), np.asarray(function(x))
    assert (got.dtype, got.tolist()) == (wanted.dtype, wanted.tolist())


async def test_python_cannot_branch_on_an_open_size(runtime):
    with pytest.raises(scheduler.Error, match="can't branch"):
        await runtime.run(scheduler.function(lambda x: x if x[x > 1].shape[0] == 2 else -x), X)


async def test_a_device_that_the_runtime_lacks(runtime):
    def function(x):
        with scheduler.device("GPU:0"):
            return x

    with pytest.raises(scheduler.Error, match="There is no device /device:GPU:0") as caught:
        await runtime.run(scheduler.function(function), X)
    assert caught.value.source == f"{__file__}:{function.__code__.co_firstlineno + 1}"


async def test_a_tracer_kept_past_its_trace(runtime):
    def keep(x):
        raise LookupError(x + 1)

    def from_a_branch(x):
        try:
            scheduler.cond(True, keep, keep, x)
        except LookupError as error:
            return error.args[0] * 2

    with pytest.raises(LookupError) as raised:
        await runtime.run(scheduler.function(keep), X)
    (stale,) = raised.value.args
    for function, argument in [(lambda x: x + stale, X), (lambda x: stale, X), (keep, stale)]:
        with pytest.raises(scheduler.Error, match="kept past the trace of 'keep'") as caught:
            await runtime.run(scheduler.function(function), argument)
        assert caught.value.source.startswith(__file__)
    with pytest.raises(scheduler.Error, match="kept past the trace"):
        await runtime.run(scheduler.function(from_a_branch), X)
    for use in (np.sum, abs, lambda x: x[0], lambda x: 1 + x, lambda x: np.stack([X, x])):
        with pytest.raises(scheduler.Error, match="kept past the trace"):
            use(stale)


@pytest.mark.parametrize("kind", [ValueError, TypeError, KeyError, StopAsyncIteration])
async def test_the_users_own_exception_reaches_them_as_itself(runtime, kind):
    mine = kind("mine")

    def fail(x):
        raise mine

    for function in (fail, scheduler.grad(fail), lambda x: scheduler.cond(True, fail, fail, x)):
        with pytest.raises(kind) as caught:
            await runtime.run(scheduler.function(function), 1.0)
        assert caught.value is mine


def stacked(x):
    return np.stack([*trees.flatten(x)[0], scheduler.random.random()])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing a required argument: 'x'"),
        ((X, X), {}, "too many positional"),
        ((X,), {"y": X}, "unexpected keyword"),
        (({"a": [object()]},), {}, "argument 'x_a_0' is a Python object"),
        ((2**70,), {}, "can't be an array"),
        ((np.zeros(1, "M8[s]"),), {}, "a dtype of numbers"),
    ],
)
async def test_bad_arguments(runtime, args, kwargs, message):
    with pytest.raises(scheduler.Error, match=message):
        await runtime.run(scheduler.function(stacked), *args, **kwargs)


def test_only_a_plain_function_can_be_traced():
    async def fetch():
        pass

    for decorator in (scheduler.function, scheduler.grad):
        with pytest.raises(scheduler.Error, match=r"scheduler\.op"):
            decorator(fetch)
        with pytest.raises(scheduler.Error, match="takes a function"):
            decorator(3)


def test_with_the_caller_on_another_thread_the_line_is_the_functions():
    def vector(x):
        return x

    with scheduler.open_blocking_runtime() as runtime, pytest.raises(scheduler.Error) as caught:
        runtime.run(scheduler.grad(vector), X)
    assert caught.value.source == f"{__file__}:{vector.__code__.co_firstlineno}"
