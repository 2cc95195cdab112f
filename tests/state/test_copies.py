"""Pickles and copies of objects that hold Variables."""

import asyncio
import copy
import pickle
import threading
import weakref

import numpy as np
import pytest
import trio

import scheduler
from scheduler import Variable
from scheduler.runtime import writers
from tests.export.samples import counter
from tests.state.test_reading import paused_step
from tests.state.training import Trainer, X

copiers = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def first_value(variables):
    with scheduler.open_blocking_runtime() as runtime:
        return runtime.read(variables)


class Tagged(Variable):
    def __init__(self, tag):
        super().__init__(1)
        self.tag = tag


class Tally:
    def __init__(self):
        self.count = self.tied = Tagged("mine")
        self.add = scheduler.function(self._add)

    def _add(self):
        self.count.assign(self.count.read() + 1)


@copiers
def test_a_copy_starts_from_the_trained_values_and_then_goes_its_own_way(clone):
    trainer = Trainer()
    untrained = clone(trainer)
    with scheduler.open_blocking_runtime() as runtime:
        first = trainer.losses(runtime, 2)
        trained = clone(trainer)
        assert trained.losses(runtime, 2) == trainer.losses(runtime, 2) != first
        assert untrained.losses(runtime, 2) == first
        last = runtime.read(trainer.state)
    with scheduler.open_blocking_runtime() as runtime:
        runtime.run(trainer.predict, X)  # A runtime that only reads has no trained values.
        np.testing.assert_equal(runtime.read(clone(trainer).state), last)


@copiers
def test_a_copys_own_function_uses_the_copys_variables(clone):
    tally = Tally()
    with scheduler.open_blocking_runtime() as runtime:
        runtime.run(tally.add)
        other = clone(tally)
        runtime.run(other.add)
        assert runtime.read([tally.count, other.count]) == [2, 3]
    assert other.tied is other.count and other.count.tag == "mine"


async def test_a_copy_has_no_part_of_a_step_in_flight(runtime):
    pair = [Variable(0), Variable(0)]
    step, reached, go_on = paused_step(pair)
    await runtime.assign(pair, [5, 5])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, step)
        await reached.wait()
        copies = [copy.deepcopy(pair), await trio.to_thread.run_sync(copy.deepcopy, pair)]
        go_on.set()
    assert await runtime.read([*copies, copy.deepcopy(pair)]) == [[5, 5], [5, 5], [6, 6]]


def test_under_asyncio():
    async def main():
        async with scheduler.open_runtime() as runtime:
            await runtime.run((tally := Tally()).add)
            return pickle.dumps(tally)

    assert first_value(pickle.loads(asyncio.run(main())).count) == 2


def test_runtimes_that_disagree_are_an_error_until_one_is_closed_or_unloads():
    variable = Variable("")
    with scheduler.open_blocking_runtime() as first:
        with scheduler.open_blocking_runtime() as second:
            for runtime in (first, second):
                runtime.assign(variable, "same")
            assert first_value(copy.copy(variable)) == b"same"
            second.assign(variable, "other")
            with pytest.raises(scheduler.Error, match="different values in 2 runtimes"):
                pickle.dumps(variable)
        assert first_value(copy.copy(variable)) == b"same"
        first.unload(variable)
        assert first_value(copy.copy(variable)) == b"other"


def test_a_variable_keeps_only_the_last_closed_runtimes_value(no_collector):
    variable, states = Variable(0), []
    for value in (1, 2):
        with scheduler.open_blocking_runtime() as runtime:
            runtime.assign(variable, value)
            states.append(weakref.ref(variable.model.writers[-1]))
    assert states[0]() is None and first_value(copy.copy(variable)) == 2
    del variable
    assert states[1]() is None


async def test_a_blocked_loop_is_an_error_and_no_hang(runtime, monkeypatch):
    monkeypatch.setattr(writers, "TIMEOUT", 0.01)
    await runtime.assign(variable := Variable(0), 1)
    raised = []

    def dump():
        with pytest.raises(scheduler.Error, match="did not answer") as error:
            pickle.dumps(variable)
        raised.append(error.value.code)

    (thread := threading.Thread(target=dump)).start()
    thread.join()
    assert raised == [scheduler.Code.DEADLINE_EXCEEDED]


@copiers
async def test_a_copy_restores_the_originals_save(runtime, tmp_path, clone):
    first, second = Variable(0), Variable(0)
    copies = clone([second, first])
    await runtime.assign([first, second], [1, 2])
    await runtime.save([first, second], tmp_path)
    await runtime.restore(tmp_path, copies)
    assert await runtime.read(copies) == [2, 1]


def test_a_loaded_models_variable_is_refused():
    with pytest.raises(scheduler.Error, match="part of a loaded model"):
        pickle.dumps(counter(1).model.variables["count"])
