"""examples/train.py learns, and saves what it learned."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import scheduler

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_it_learns_the_digits_and_saves_a_model_that_knows_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--save", str(tmp_path / "model")])
    script = runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
    assert int(re.search(r"Right on (\d+) of 360 ", capsys.readouterr().out)[1]) >= 342

    rows = np.loadtxt(script["DATA"], np.float32, delimiter=",")
    samples = json.loads((EXAMPLES / "digits" / "images.json").read_text())
    saved = scheduler.load(tmp_path / "model").signatures["serving_default"]
    with scheduler.open_blocking_runtime(["CPU:0", "CPU:1"]) as runtime:
        answers = runtime.run(saved, images=rows[:, :64].reshape(-1, 8, 8))
        assert np.mean(answers["digit"] == rows[:, 64]) > 0.98
        assert runtime.run(saved, images=samples)["digit"].tolist() == [3, 1, 4]


def test_a_resumed_run_equals_one_that_was_not_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in ("2 --save whole", "1 --save parts", "2 --resume parts --save parts"):
        monkeypatch.setattr(sys, "argv", ["train.py", "--epochs", *options.split()])
        runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
    with scheduler.open_blocking_runtime() as runtime:
        whole, parts = runtime.read([scheduler.load(name).variables for name in ("whole", "parts")])
    np.testing.assert_equal(parts, whole)
    assert whole["epochs_done"] == 2 and len(whole) == 5


async def test_it_needs_both_devices():
    script = runpy.run_path(str(EXAMPLES / "train.py"))
    async with scheduler.open_runtime(["CPU:0"]) as runtime:
        with pytest.raises(scheduler.Error, match="CPU:1"):
            await runtime.run(script["train_step"], np.ones((1, 8, 8), np.float32), np.array([0]))
