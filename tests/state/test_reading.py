"""`runtime.read` and `runtime.assign`."""

import asyncio
from collections import namedtuple
from functools import partial
from math import inf
from pathlib import Path

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import devices
import scheduler
from scheduler import Code, Variable
from tests.export.samples import counter
from tests.gpu.fake_cupy import Machine, installed

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
Layer = namedtuple("Layer", "kernel bias")


def doubling(variable, device="CPU:1"):
    @scheduler.function
    def double():
        with scheduler.device(device):
            variable.assign(variable.read() * 2)

    return double


def paused_step(variables, device="CPU:1"):
    """A step that adds one to each variable, and waits for an event after the first."""
    reached, go_on = trio.Event(), trio.Event()

    @scheduler.op(returns=None)
    async def pause():
        reached.set()
        await go_on.wait()

    @scheduler.function
    def step():
        variables[0].assign(variables[0].read() + 1)
        pause()
        with scheduler.device(device):
            variables[1].assign(variables[1].read() + 1)

    return step, reached, go_on


async def test_a_tree_is_read_and_assigned_in_its_own_structure(runtime):
    kernel, bias, text = Variable(np.ones(2, np.float32)), Variable(0), Variable(["a", "b"])
    tree = {"layers": [Layer(kernel, bias)], "text": text, "none": None, "tied": (text,)}
    values = {"text": ["c", b"d"], "layers": [([2, 3], 4)], "none": None, "tied": [["c", "d"]]}
    await runtime.assign(tree, values)
    got = await runtime.read(tree)
    assert got["layers"][0].kernel.tolist() == [2, 3] and got["layers"][0].kernel.dtype == "float32"
    assert type(got["layers"][0].bias) is np.ndarray and got["layers"][0].bias == 4
    assert got["text"].tolist() == got["tied"][0].tolist() == [b"c", b"d"] and got["none"] is None
    await runtime.assign(tree, got)
    await runtime.assign({}, {})
    assert await runtime.read([]) == []


async def test_neither_side_can_change_the_others_array(runtime):
    variable, given = Variable(np.zeros(2)), np.ones(2)
    await runtime.assign(variable, given)
    given += 1
    (await runtime.read(variable))[:] = 7
    assert (await runtime.read(variable)).tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["plain", "threaded", "simulated", "gpu"])
def test_on_each_kind_of_device_a_variable_still_goes_where_it_is_first_used(kind):
    names = ["CPU:0", "GPU:0" if kind == "gpu" else "CPU:1"]
    make = {"threaded": partial(devices.Cpu, threaded=True), "simulated": devices.Simulated}
    variable, name = Variable(np.ones(2, np.float32)), names[1]
    with (
        installed(Machine()),
        scheduler.open_blocking_runtime(map(make.get(kind, str), names)) as runtime,
    ):
        runtime.assign(variable, runtime.read(variable) + 2)
        double = runtime.instantiate(doubling(variable, name))
        double()
        assert runtime.read(variable).tolist() == [6, 6]
        runtime.assign(variable, [4, 5])
        double()
        assert runtime.read(variable).tolist() == [8, 10]
        placed = [str(node.device) for node in double.plan.nodes if node.op == "VarHandleOp"]
        assert placed and all(device.endswith(name) for device in placed)


def test_under_asyncio(tmp_path):
    variable = Variable(1)

    async def main():
        async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
            await runtime.assign(variable, 3)
            await runtime.save(variable, tmp_path)
            await asyncio.gather(*(runtime.run(doubling(variable)) for _ in range(2)))
            doubled = await runtime.read(variable)
            await runtime.restore(tmp_path, variable)
            return doubled, await runtime.read(variable)

    assert asyncio.run(main()) == (12, 3)


async def test_a_read_sees_between_steps_and_an_assignment_waits_its_turn(runtime):
    pair = [Variable(0), Variable(0)]
    step, reached, go_on = paused_step(pair)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, step)
        await reached.wait()
        nursery.start_soon(runtime.assign, pair, [10, 20])
        await wait_all_tasks_blocked()
        assert await runtime.read(pair) == [0, 0]
        go_on.set()
    assert await runtime.read(pair) == [10, 20]


async def test_an_assignment_that_is_cancelled_as_it_waits_leaves_nothing(runtime):
    pair, unplaced = [Variable(0), Variable(0)], Variable(1)
    step, reached, go_on = paused_step(pair)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, step)
        await reached.wait()
        async with trio.open_nursery() as inner:
            inner.start_soon(runtime.assign, [pair, unplaced], [[10, 20], 30])
            await wait_all_tasks_blocked()
            inner.cancel_scope.cancel()
        go_on.set()
    await runtime.run(doubling(unplaced))
    assert await runtime.read([pair, unplaced]) == [[1, 1], 2]


def test_an_assignment_whose_device_fails_midway_leaves_nothing():
    class Failing(devices.Simulated):
        assignments_left = inf

        def hitch(self, name, op):
            self.assignments_left -= op == "AssignVariableOp"
            if op == "AssignVariableOp" and self.assignments_left < 0:
                raise scheduler.Error(Code.UNAVAILABLE, "The device broke.")
            return 0

    pair, device = [Variable(0), Variable(0)], Failing("CPU:0")
    with scheduler.open_blocking_runtime([device]) as runtime:
        runtime.assign(pair, [1, 1])
        device.assignments_left = 1
        with pytest.raises(scheduler.Error, match="broke"):
            runtime.assign(pair, [2, 2])
        assert runtime.read(pair) == [1, 1]


async def test_an_assignment_ends_a_loop_that_waits_for_it(runtime):
    stop = Variable(False)
    spin = scheduler.function(lambda: scheduler.while_loop(lambda n: ~stop.read(), np.negative, 1))
    call = await runtime.instantiate(spin)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        while not runtime.statistics().runs:  # noqa: ASYNC110
            await trio.sleep(0.001)
        await runtime.assign(stop, True)
    assert await runtime.read(stop)


async def test_repeated_calls_compile_nothing_more(runtime):
    variable, handles = Variable(0), []
    for value in range(3):
        await runtime.assign(variable, value)
        assert await runtime.read(variable) == value
        handles.append(runtime.statistics().handles)
    await runtime.unload(variable)
    assert handles == [2, 2, 2] and runtime.statistics().handles == 0
    assert await runtime.read(variable) == 0


A, B = Variable(np.zeros(2, np.int32), name="a"), Variable(0.0, name="b")


@pytest.mark.parametrize(
    ("variables", "values", "message"),
    [
        ([B, A], [1, [1, 2, 3]], r"value at \[1\] for 'a' must be int32\[2\].*shape is \[3\]"),
        ([B, A], [1, [1.5, 2]], "holds 1.5"),
        ({"x": {"b": B, "a": A}}, {"x": {"b": 1}}, r"no value at \['x'\]\['a'\]"),
        ({"b": B}, {"b": 1, "c": 2}, r"no variable at \['c'\]"),
        ([B, A], [1], "1 items in place of 2"),
        ({"b": [B]}, {"b": 1}, r"int in place of a list at \['b'\]"),
        ([B, None], [1, 1], r"int in place of a NoneType at \[1\]"),
        ([B, B], [1, 2], "differs from an earlier one"),
        (B, B, "is a Variable. Give runtime.read"),
        ({"b": B, "a": np.ones(2)}, {"b": 1, "a": 1}, r"got a ndarray at \['a'\]"),
    ],
)
async def test_a_wrong_value_changes_nothing(runtime, variables, values, message):
    with pytest.raises(scheduler.Error, match=message) as raised:
        await runtime.assign(variables, values)
    assert raised.value.code is Code.INVALID_ARGUMENT and await runtime.read(B) == 0


def test_traced_code_must_use_the_variables_own_methods():
    with scheduler.open_blocking_runtime() as runtime:
        for wrong in (lambda: runtime.read(B), lambda: runtime.assign(B, 1), lambda: np.sum(B)):
            with pytest.raises(scheduler.Error, match=r"variable\.read\(\)") as raised:
                runtime.run(scheduler.function(wrong))
            assert __file__ in raised.value.source
        assert runtime.read(B) == 0


def test_a_closed_runtime_refuses():
    with scheduler.open_blocking_runtime() as runtime:
        runtime.read(B)
    for call in (lambda: runtime.read(B), lambda: runtime.assign(B, 1)):
        with pytest.raises(scheduler.Error, match="closed"):
            call()


async def test_a_loaded_models_variables_are_listed_read_and_set(runtime):
    model, images = scheduler.load(DIGITS), np.ones((2048, 8, 8), np.float32)
    shapes = {name: variable.shape for name, variable in model.variables.items()}
    assert list(shapes) == ["Variable", "Variable_1", "Variable_2", "Variable_3"]
    assert list(shapes.values()) == [(10,), (32, 10), (32,), (64, 32)]
    classify = await runtime.instantiate(model.signatures["serving_default"])
    before, values = await classify(images=images), await runtime.read(model.variables)

    only_sevens = np.zeros((32, 10), np.float32)
    only_sevens[:, 7] = 100
    await runtime.assign(model.variables["Variable_1"], only_sevens)
    assert before["digit"][0] != 7 and (await classify(images=images))["digit"][0] == 7
    await runtime.assign(model.variables, values)
    np.testing.assert_equal(await classify(images=images), before)
    with pytest.raises(KeyError, match=r"no variable 'kernel'\. It has 'Variable', "):
        model.variables["kernel"]


@pytest.mark.parametrize("reference", [False, True])
async def test_a_loaded_models_variable_is_the_one_that_its_functions_use(runtime, reference):
    count = counter(10, reference=reference)
    variable = count.model.variables["count"]

    @scheduler.function
    def halve_and_count():
        count.model.variables["count"].assign(variable.read() / 2)
        return count(step=1.0)["total"], variable.read()

    await runtime.assign(variable, await runtime.read(variable) + 4)
    assert await runtime.run(halve_and_count) == (8, 8)
    assert (await runtime.run(count, step=2))["total"] == await runtime.read(variable) == 10
