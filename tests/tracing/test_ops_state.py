"""What an op is given besides tensors, and what it may change."""

import enum
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import scheduler
from scheduler import Spec
from tests.simulation import fails

X, INTEGER = np.ones(2), Spec("int64", ())
Level = enum.IntEnum("Level", "LOW HIGH")
effect = scheduler.op(returns=None)


async def test_an_object_that_is_no_tensor_arrives_as_it_is(runtime):
    @scheduler.op(returns=INTEGER)
    def query(db, level, number):
        return db.execute("select ? + ?", (len(level.name), number)).fetchone()[0]

    with closing(sqlite3.connect(":memory:")) as db:
        assert await runtime.run(scheduler.function(lambda n: query(db, Level.HIGH, n)), 3) == 7


@effect
def append(items, x):
    items.append(x)


@effect
async def append_later(items, x):
    items.append(x)


@effect
def append_by_keyword(x, *, items):
    items.append(len(x))


def closing_over_a_local(x):
    items = []
    effect(lambda x: items.append(x))(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: append([], x),
        lambda x: append_later([1], x),
        lambda x: append_by_keyword(x, items=[]),
        closing_over_a_local,
    ],
)
async def test_a_write_that_would_be_lost_or_shared_is_an_error(runtime, function):
    with fails("INVALID_ARGUMENT", "changed a list"):
        await runtime.run(scheduler.function(function), X)


async def test_an_op_may_change_what_the_function_captured(runtime):
    items = []
    function = scheduler.function(lambda x: append_by_keyword(x, items=items))
    for _ in range(3):
        await runtime.run(function, X)
    assert len(items) == 3


async def test_a_write_to_an_array_says_what_to_do(runtime):
    with pytest.raises(ValueError, match="is given read-only arrays"):
        await runtime.run(scheduler.function(lambda x: effect(lambda x: x.fill(0))(x)), X)


class Model:
    def __init__(self):
        self.w = np.ones(2)

    def _halve(self):
        self.w /= 2

    def by_a_helper(self):
        self._halve()

    def by_out(self):
        np.divide(self.w, 2, out=self.w)

    def by_copying(self):
        np.copyto(self.w, X)

    def by_an_alias(self):
        w = self.w
        w[0] = 2

    def in_a_loop(self):
        for row in self.w:
            row -= 1


@pytest.mark.parametrize("way", ["by_a_helper", "by_out", "by_copying", "by_an_alias", "in_a_loop"])
async def test_reading_what_an_op_has_written_is_refused(runtime, way):
    model = Model()
    update = effect(getattr(model, way))
    with fails("INVALID_ARGUMENT", "changes `w`"):
        await runtime.run(scheduler.function(lambda x: (update(), x * model.w)), X)


async def test_integers_from_ops_never_wrap(runtime):
    large = scheduler.op(returns=INTEGER)(lambda: 2**40)
    assert await runtime.run(scheduler.function(lambda: large() * 2 + 1)) == 2**41 + 1
    with fails("INVALID_ARGUMENT", "past 64 bits"):
        await runtime.run(scheduler.function(lambda: large() * large()))
    with fails("INVALID_ARGUMENT", "Only the run knows"):
        await runtime.run(scheduler.function(lambda: isinstance(large(), int)))


async def test_what_comes_before_the_functions_own_exception_happens(runtime):
    seen, count = [], scheduler.Variable(0)

    @scheduler.function
    def audited(mode):
        effect(lambda mode: seen.append(mode))(mode)
        count.assign(count.read() + 1)
        if mode == "bad":
            raise KeyError(mode)
        return count.read()

    for _ in range(2):
        with pytest.raises(KeyError, match="bad"):
            await runtime.run(audited, "bad")
    assert (await runtime.run(audited, "good"), seen) == (3, ["bad", "bad", "good"])


async def test_a_branch_may_not_set_a_flag(runtime):
    state = SimpleNamespace(has_failed=False)

    def fail():
        state.has_failed = True

    with fails("INVALID_ARGUMENT", "changes `state.has_failed`"):
        await runtime.run(scheduler.function(lambda x: scheduler.cond(x[0] < 0, fail, list)), X)
    assert not state.has_failed
