"""A traced function gives what its code gives undecorated, or an error with the user's line."""

import contextlib
import contextvars
import datetime
import enum
import itertools
import logging
import math
import numbers
import random
import sqlite3
import threading
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import trio

import scheduler
from scheduler import Spec
from tests.tracing.comparing import assert_same

X = np.array([3.0, 1.0, 2.0])
GENERATOR, COUNTER, LOCK = np.random.default_rng(0), itertools.count(), threading.Lock()
TENANT, LOCAL = contextvars.ContextVar("tenant", default=1), threading.local()
STATE = SimpleNamespace(count=0, items=[], w=np.ones(3), is_first=True)
VARIABLE = scheduler.Variable(0.0)
Mode = enum.Enum("Mode", "UP DOWN")

identity = scheduler.op(returns=lambda x: x)(lambda x: x)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, k: np.argsort(-x)[:k].reshape(k, 1), [1, 2, 3]),
        (lambda x, k: sum(x[i] for i in range(k)) + len(x[:k]), [1, 3]),
        (lambda x, axis: x[None].sum(axis), [0, 1, None, -1]),
        (lambda x, rate: x * math.exp(rate) if rate > 0 else x, [0.5, -1.0, 0.0]),
        (lambda x, flag: x if flag is True else -x, [True, False, 1, None]),
        (lambda x, mode: x if mode is Mode.UP else -x, list(Mode)),
        (lambda x, mode: getattr(np, mode)(x), ["sum", "max", "min", "mean"]),
        (lambda x, s: x * len(s) + ("b" in s) + s.count("a"), ["a", "ab", "abc", "", "é"]),
        (lambda x, s: x + (s == "c") + np.isscalar(s) + isinstance(s, str), list("abcd")),
        (lambda x, k: x * {"1": 5, "2.5": 6}[f"{k}"] + len(str(k) + repr([k])), [1, 2.5]),
        (lambda x, k: x * round(k), [1.5, 2.5]),
        (lambda x, k: x * (k**2 / 1e20 if k > 2**63 else k), [10, 2**70]),
        (lambda x, dtype: x.astype(dtype), [np.float32, "int8", np.dtype(int)]),
        (
            lambda x, s: [
                *(isinstance(s, c) for c in (np.ndarray, int, float, np.generic, numbers.Real)),
                *(np.isscalar(s), np.iterable(s), hasattr(s, "shape"), hasattr(s, "tolist")),
                *(type(s) is c for c in (np.ndarray, int, float, np.float32)),
            ],
            [1, 1.0, np.float32(1), True],
        ),
        (lambda x, s: [np.isscalar(s), type(s) is np.ndarray, isinstance(s, np.ndarray)], [X]),
    ],
)
async def test_a_value_that_python_needs_selects_a_trace(runtime, function, values):
    traced = scheduler.function(function)
    for value in values * 2:
        assert_same(await runtime.run(traced, X, value), function(X, value))


async def test_values_that_python_does_not_need_share_a_trace(runtime, traces):
    length = scheduler.op(returns=Spec(int, ()))(lambda text: len(text))
    function = scheduler.function(lambda k, rate, text: np.ones(k) * rate * length(text))
    for n in range(20):
        assert_same(await runtime.run(function, 2, n / 2, "é" * n), np.full(2, n * n / 2))
    assert len(traces) == 3  # For the first two strings, and then for any.


def count(x):
    STATE.count += 1
    return x


def keep(x):
    STATE.items.append(x + 1)


def average(x):
    STATE.w = (STATE.w + x) / 2


def descend(x):
    STATE.w -= x


def only_at_first(x):
    is_first, STATE.is_first = STATE.is_first, False
    return x * is_first


def write(x):
    x[0] = 1


def swallow(x):
    with contextlib.suppress(Exception):
        return x * float(x[0])
    return x


def try_an_op(x):
    try:
        return identity(x)
    except ValueError:
        return x


def finally_after_an_assignment(x):
    try:
        VARIABLE.assign(x[0])
    finally:
        x = None


def an_op_in_a_block(x):
    with contextlib.suppress(KeyError), scheduler.device("CPU:1"):
        return scheduler.cond(x[0] > 0, identity, identity, x)


def locked(x):
    with LOCK:
        return x * STATE.w


def raising(x):
    with np.errstate(divide="raise"):
        return 1 / x


def flag_around_an_op(x):
    STATE.is_first = False
    y = identity(x)
    STATE.is_first = True
    return y


def count_in_a_loop(x):
    steps = []
    return scheduler.while_loop(lambda n: n < 3, lambda n: steps.append(1) or n + 1, 0), len(steps)


@scheduler.op(returns=None)
def bump():
    STATE.count += 1


def read_after_an_op(x):
    bump()
    return x * STATE.count


class RealCode:
    def __init__(self, way):
        self.way = way

    def __call__(self, x):
        if self.way == "draw":
            return x * (GENERATOR.random() < 2) * (np.random.rand() < 2)
        if self.way == "variable":
            return x * TENANT.get()
        STATE.count += self.way == "count"
        return x


class CountsReally:
    def __call__(self, x):
        return x + 0 * next(COUNTER)


REFUSED = [
    (lambda x: x + GENERATOR.normal(), r"`GENERATOR`.*scheduler\.random"),
    (lambda x: x + np.random.rand(), r"scheduler\.random"),
    (lambda x: x + np.random.default_rng().normal(), r"scheduler\.random"),
    (lambda x: x * (random.random() < 2), r"scheduler\.random"),
    (lambda x: x + random.gauss(), r"scheduler\.random"),
    (lambda x: x + len(uuid.uuid4().hex), r"scheduler\.random"),
    (lambda x: x + next(COUNTER), "`COUNTER`"),
    (lambda x: x * (time.time() > 0), r"`time`.*scheduler\.op"),
    (lambda x: x + datetime.datetime.now().year, "`datetime.now`"),
    (lambda x: x + trio.current_time(), "`trio.current_time`"),
    (lambda x: x + len(Path(__file__).read_bytes()), "`open`"),
    (lambda x: x * TENANT.get(), "`TENANT`, which is a ContextVar"),
    (lambda x: x * getattr(LOCAL, "rate", 1), "`LOCAL`"),
    (lambda x: x * len(f"{x[0]}"), "in a string"),
    (lambda x: x * len(str([x])), "in a string"),
    (lambda x: STATE.w.fill(0), r"can't change `STATE\.w`"),
    (count, r"changes `STATE\.count`.*scheduler\.Variable"),
    (keep, r"left in `STATE\.items\[0\]`"),
    (average, r"left in `STATE\.w`.*scheduler\.Variable"),
    (descend, r"can't change `STATE\.w`.*scheduler\.Variable"),
    (only_at_first, "Two traces of this function differ"),
    (write, "'x' is changed in place"),
    (swallow, "can't become a Python number"),
    (try_an_op, "this `try` would not cover it"),
    (finally_after_an_assignment, "assignment to a Variable.*`try`"),
    (an_op_in_a_block, "this `with` would not cover it"),
    (locked, "`LOCK`"),
    (raising, "errstate"),
    (flag_around_an_op, r"changes `STATE\.is_first`"),
    (count_in_a_loop, "changes `steps`"),
    (read_after_an_op, "'bump' changes `count`"),
    (RealCode("draw"), r"scheduler\.random"),
    (RealCode("variable"), "`TENANT`"),
    (RealCode("count"), r"changes `STATE\.count`"),
    (CountsReally(), "`COUNTER`"),
]


@pytest.mark.parametrize(("function", "advice"), REFUSED)
async def test_what_would_freeze_or_vanish_is_refused(runtime, function, advice):
    with pytest.raises(scheduler.Error, match=advice) as caught:
        await runtime.run(scheduler.function(function), X)
    assert caught.value.source.startswith(__file__)
    assert (STATE.items, STATE.w.tolist(), STATE.is_first) == ([], [1, 1, 1], True)
    assert STATE.count == 0


async def test_a_refusal_names_the_line_that_writes(runtime):
    for function in (count, keep, average, descend, write):
        with pytest.raises(scheduler.Error) as caught:
            await runtime.run(scheduler.function(function), X)
        assert caught.value.source == f"{__file__}:{function.__code__.co_firstlineno + 1}"


async def test_a_write_to_an_argument_must_be_returned(runtime):
    def update(params, is_returned):
        params["w"] = params["w"] + 1
        return params if is_returned else None

    function = scheduler.function(update)
    assert_same(await runtime.run(function, {"w": X}, True), {"w": X + 1})
    with pytest.raises(scheduler.Error, match="A dict that is an argument is changed"):
        await runtime.run(function, {"w": X}, False)
    for function, args in ((update, ({"w": X}, False)), (write, (X,))):
        with pytest.raises(scheduler.Error, match="changed in place"):
            scheduler.function(function)(*args)


async def test_harmless_things_are_not_refused(runtime, capsys, caplog):
    def function(x):
        print("tracing", x)
        logging.getLogger(__name__).warning("tracing %s", x)
        noise = np.random.default_rng(0).normal(size=3) + random.Random(0).random()
        try:
            noise = noise + {}["missing"]
        except KeyError:
            noise = identity(noise)
        with np.errstate(all="ignore"), contextlib.nullcontext(), scheduler.device("CPU:1"):
            return RealCode("none")(identity(x)) + noise

    assert_same(await runtime.run(scheduler.function(function), X), function(X))
    assert "tracing <traced float64[3]>" in capsys.readouterr().out
    assert "tracing <traced float64[3]>" in caplog.text


async def test_an_op_may_change_what_was_read_before_it(runtime):
    model = SimpleNamespace(w=np.ones(3))

    @scheduler.op(returns=Spec(int, ()))
    def learn(x):
        model.w[:] += x
        return 0

    def step(x):
        y = model.w * 2
        return learn(x) + y

    assert_same(await runtime.run(scheduler.function(step), X), np.full(3, 2.0))
    assert_same(model.w, X + 1)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (lambda n: n**20, [10], "past 64 bits"),
        (lambda n: n * n, [2**32], "past 64 bits"),
        (lambda n: n + n, [2**62], "past 64 bits"),
        (lambda n: 1 << n, [64], "past 64 bits"),
        (lambda n: scheduler.while_loop(lambda m: m > 0, lambda m: 3 * m, n), [1], "past 64 bits"),
        (lambda n: 1 // n, [0], "divided by zero"),
        (lambda a, b: a / b, [1.0, 0.0], "divided by zero"),
        (lambda a: a**0.5, [-1.0], "no finite, real value"),
        (lambda n: 1 >> n, [-1], "negative count"),
    ],
)
async def test_python_numbers_never_wrap(runtime, function, args, message):
    with pytest.raises(scheduler.Error, match=message) as caught:
        await runtime.run(scheduler.function(function), *args)
    assert caught.value.source.startswith(__file__)


async def test_an_op_gets_each_scalar_as_it_was_given(runtime):
    database = sqlite3.connect(":memory:")
    database.executescript("create table users(id, name); insert into users values (7, 'bø')")
    seen = []

    @scheduler.op(returns=(Spec(int, ()), Spec(str, ())))
    def find(name):
        return database.execute("select id - 1, name from users where name=?", (name,)).fetchone()

    @scheduler.op(returns=None)
    def note(*values):
        seen.append([(type(value), value) for value in values])

    def function(name, n, x, raw):
        number, same = find(name)
        choice = scheduler.cond(n > 0, lambda: "a", lambda: "b")
        note(number + 1, same, name + "!", n * 2, n > 0, x[0], raw, 1.5, True, choice, np.array(1))

    for n in range(2):
        await runtime.run(scheduler.function(function), "bø", n, X, b"\xff")
        scheduler.function(function)("bø", n, X, b"\xff")
        function("bø", n, X, b"\xff")
        assert seen[0] == seen[1] == seen[2]
        seen.clear()
    database.close()


async def test_other_kinds_of_array_are_refused_as_arguments(runtime):
    class Quantity(np.ndarray):
        pass

    for value in (X.view(Quantity), np.ma.array(X), bytearray(3)):
        with pytest.raises(scheduler.Error, match=type(value).__name__):
            await runtime.run(scheduler.function(np.mean), value)


async def test_tracing_leaves_the_loop_free_and_a_deadline_ends_the_wait(runtime, traces):
    is_released = threading.Event()

    @scheduler.function
    def slow(x):
        logging.getLogger(__name__).critical("waiting")
        return x + 1

    class Blocker(logging.Handler):
        def emit(self, record):
            is_released.wait(60)

    logging.getLogger(__name__).addHandler(blocker := Blocker())
    try:
        for _ in range(2):
            with pytest.raises(trio.TooSlowError), trio.fail_after(0.02):
                await runtime.run(slow, 1)
        is_released.set()
        assert await runtime.run(slow, 1) == 2
    finally:
        is_released.set()
        logging.getLogger(__name__).removeHandler(blocker)
    assert traces == ["slow"]
