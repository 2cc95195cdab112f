"""`runtime.restore`, and saves of several signatures or of variables."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scheduler
from scheduler import Code, Spec, Variable
from tests.export.samples import counter
from tests.state.training import Trainer, X

ROOT = Path(__file__).parents[2]


def test_a_run_that_is_resumed_in_a_new_process_equals_one_that_went_on(tmp_path):
    trainer, paths = Trainer(), [tmp_path / name for name in ("step", "state", "whole.pickle")]
    with scheduler.open_blocking_runtime() as runtime:
        trainer.losses(runtime, 3)
        runtime.save(trainer.step, paths[0], X)
        runtime.save(trainer.state, paths[1])
        paths[2].write_bytes(pickle.dumps(trainer))
        wanted = trainer.losses(runtime, 3)
    command = [sys.executable, "-m", "tests.state.training", *paths]
    resumed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert resumed.stdout.splitlines() == [str(wanted)] * 3, resumed.stderr


def test_several_signatures_share_their_variables(tmp_path):
    trainer, epoch = Trainer(), Variable(4)
    rows = Spec("float32", (None, 3))
    saved = {"serving_default": (trainer.predict, rows), "train": (trainer.step, X), "epoch": epoch}
    with scheduler.open_blocking_runtime() as runtime:
        trainer.losses(runtime, 2)
        runtime.save({**saved, "count": counter(10)}, tmp_path)
        model = scheduler.load(tmp_path)
        assert list(model.signatures) == ["count", "serving_default", "train"]
        assert len(model.variables) == 7 and runtime.read(model.variables["epoch"]) == 4
        assert runtime.run(model.signatures["train"], x=X) == runtime.run(trainer.step, X)
        got = runtime.run(model.signatures["serving_default"], x=X[:2])
        np.testing.assert_equal(got, runtime.run(trainer.predict, X[:2]))
        assert runtime.run(model.signatures["count"], step=1) == {"total": 11}


@pytest.mark.parametrize("is_writeable", [False, True])
async def test_a_large_constant_is_saved_once_and_is_not_extra(runtime, tmp_path, is_writeable):
    table, scale = np.arange(1 << 18, dtype=np.float64), Variable(2.0)
    table.flags.writeable = is_writeable
    functions = {"a": lambda i: table[i] * scale.read(), "b": lambda i: -table[i]}
    await runtime.save(
        {k: (scheduler.function(f), X.argmax()) for k, f in functions.items()}, tmp_path
    )
    model = scheduler.load(tmp_path)
    assert list(model.variables) == ["constant_0", "variable"]
    assert await runtime.run(model.signatures["b"], i=5) == {"output_0": -5}
    await runtime.restore(tmp_path, own := Variable(0.0))
    assert await runtime.read(own) == 2


async def test_names_and_keys_find_values_whatever_the_order(runtime, tmp_path):
    a, b = Variable(1.0, name="权重"), Variable(2.0, name="偏差")
    await runtime.save(scheduler.function(lambda: a.read() + b.read()), tmp_path / "named")
    await runtime.save({"layer": [{"左": a, "右": b}], "tied": a}, tmp_path / "keyed")
    for path, tree in (
        ("named", lambda a, b: [b, a]),
        ("keyed", lambda a, b: {"tied": a, "layer": [{"右": b, "左": a}]}),
    ):
        new_b, new_a = Variable(0.0, name="偏差"), Variable(0.0, name="权重")
        await runtime.restore(tmp_path / path, tree(new_a, new_b))
        assert await runtime.read([new_a, new_b]) == [1, 2]


async def test_part_of_tensorflows_save_is_restored_by_its_names(runtime):
    path, own = ROOT / "examples" / "digits", Variable(np.zeros(10, np.float32))
    await runtime.restore(path, {"Variable": own}, allow_extra=True)
    assert runtime.statistics().handles == 1
    theirs, ours = await runtime.read([scheduler.load(path).variables["Variable"], own])
    assert theirs.any() and np.array_equal(ours, theirs)


async def test_a_file_of_an_earlier_version_is_restored(runtime):
    own = {"variable_0": Variable(np.zeros(3, np.float32)), "variable_1": Variable(0)}
    await runtime.restore(ROOT / "tests" / "export" / "data" / "saved", own)
    assert await runtime.read(own["variable_1"]) == 1


async def test_two_loaded_models_with_the_same_names_stay_apart(runtime, tmp_path):
    first, second = counter(1), counter(2, reference=True)
    await runtime.save({"second": second, "first": first}, tmp_path)
    variables = [counter(0).model.variables, counter(0).model.variables]
    await runtime.restore(tmp_path, variables)
    assert await runtime.read(variables) == [{"count": 1}, {"count": 2}]


@pytest.mark.parametrize(
    ("others", "code", "message"),
    [
        ({"b": [0.0], "c": 0.0}, Code.NOT_FOUND, "no value for 'c'"),
        ({"bb": [0.0]}, Code.NOT_FOUND, "no value for 'bb'. No variable was given for its 'b'"),
        ({}, Code.INVALID_ARGUMENT, "given for its 'b'. Give those too, or pass allow_extra=True"),
        ({"b": [0.0, 0.0]}, Code.INVALID_ARGUMENT, r"'b' is float64\[1\], but .* float64\[2\]"),
        ({"b": np.float32([0])}, Code.INVALID_ARGUMENT, r"is float64\[1\], but .* float32\[1\]"),
    ],
)
async def test_a_save_that_does_not_fit_restores_nothing(runtime, tmp_path, others, code, message):
    await runtime.save({"a": Variable(1.0), "b": Variable([2.0])}, tmp_path)
    own = {key: Variable(value) for key, value in {"a": 0.0, **others}.items()}
    with pytest.raises(scheduler.Error, match=f"Nothing was restored from .*{message}") as raised:
        await runtime.restore(tmp_path, own)
    assert raised.value.code is code and await runtime.read(own["a"]) == 0


async def test_some_of_the_variables_of_one_name_are_not_guessed(runtime, tmp_path):
    await runtime.save([Variable(1.0), Variable(2.0)], tmp_path)
    with pytest.raises(scheduler.Error, match="no telling which is which"):
        await runtime.restore(tmp_path, Variable(0.0), allow_extra=True)


async def test_a_damaged_or_absent_save_restores_nothing(runtime, tmp_path):
    own = [Variable(1.0), Variable(2.0)]
    await runtime.save(own, tmp_path)
    await runtime.assign(own, [3, 4])
    data = tmp_path / "variables" / "variables.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1] + b"!")
    for path, code in ((tmp_path, Code.DATA_LOSS), (tmp_path / "absent", Code.NOT_FOUND)):
        with pytest.raises(scheduler.Error) as raised:
            await runtime.restore(path, own)
        assert raised.value.code is code
    with pytest.raises(scheduler.Error, match="takes the path of a SavedModel first"):
        await runtime.restore(own, tmp_path)
    assert await runtime.read(own) == [3, 4]


negate = scheduler.function(lambda x: -x)


@pytest.mark.parametrize(
    ("saved", "examples", "message"),
    [
        ({}, (), "no function or variable to save"),
        ({"a": negate}, (X,), r"write \{'name': \(function, \*examples\)\}"),
        ({"a": negate}, (), "missing a required argument"),
        ({1: (negate, X)}, (), "1 can't name a signature"),
        ({"__saved_model_init_op": (negate, X)}, (), "can't name a signature"),
        ({"a": (np.negative, X)}, (), "not a function that can be exported"),
        ({"a": (negate, X), "b": X}, (), r"got a ndarray at \['b'\]"),
        ({"a/b": Variable(0), "a": {"b": Variable(0)}}, (), "Two variables have the key 'a/b'"),
    ],
)
async def test_what_cannot_be_saved_writes_nothing(runtime, tmp_path, saved, examples, message):
    with pytest.raises(scheduler.Error, match=message):
        await runtime.save(saved, tmp_path / "model", *examples)
    assert not any(tmp_path.iterdir())
