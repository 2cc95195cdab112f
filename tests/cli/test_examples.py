"""The example model and script, and what the README shows of them."""

import json
import re
import runpy
import shlex

import pytest

import scheduler
from tests.cli.models import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")
# TensorFlow's answers for examples/digits/images.json.
DIGITS = [3, 1, 4]
CONFIDENCE = [0.9983852, 0.9986706, 0.99013937]


@pytest.fixture(autouse=True)
def in_the_checkout(in_empty_folder, monkeypatch):
    monkeypatch.chdir(ROOT)


def readme_block(language):
    return re.search(rf"```{language}\n(.*?)```", README, re.DOTALL)[1]


def test_the_readmes_command(succeeds):
    command = re.search(r"bin/trioflow (run .*)", readme_block("sh").replace("\\\n", ""))[1]
    wanted = {"confidence": pytest.approx(CONFIDENCE, rel=1e-5), "digit": DIGITS}
    assert json.loads(succeeds(*shlex.split(command))) == wanted
    assert json.loads(readme_block("json")) == wanted


def test_the_readmes_python(capsys):
    exec(readme_block("python"), {"__name__": "__main__"})
    assert capsys.readouterr().out == "[3 1 4]\n"


def test_the_script(capsys):
    runpy.run_path("examples/classify.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        f"Image {index} is a {digit} ({confidence:.2%} sure)."
        for index, (digit, confidence) in enumerate(zip(DIGITS, CONFIDENCE, strict=True))
    ]


def test_the_models_layers_ask_for_two_devices():
    function = scheduler.load("examples/digits").signatures["serving_default"]
    assert {device.local_name for device in function.requirements().devices} == {"CPU:0", "CPU:1"}
