import json
import sys
from pathlib import Path

import pytest

from scheduler.ops.user import supplied_ops
from scheduler.serving import App
from tests.cli.models import meta_graph, node, placeholder, signature, write_saved_model

OPS = """
import scheduler
from neighbour_of_ops import FACTOR

@scheduler.op(name="Scale", returns=lambda x: x)
def scale(x):
    return x * FACTOR
"""


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(supplied_ops, "Scale", None)  # So that it is removed afterwards.
    del supplied_ops["Scale"]
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder, name in (("code", "json.py"), (".", "module_of_ops.py")):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, name).write_text(OPS)
        Path(folder, "neighbour_of_ops.py").write_text("FACTOR = 3")
    call = signature("scale", {"x": "x:0"}, {"y": "y:0"})
    return write_saved_model(meta_graph([placeholder("x"), node("y", "Scale", "x")], [call]))


@pytest.mark.parametrize("ops", ["code/json.py", "module_of_ops"])
def test_run_imports_a_file_or_a_module(model, ops, succeeds, fails):
    assert "not supported: 'Scale'" in fails("run", model, "--input", "x=2")
    assert json.loads(succeeds("run", model, "--input", "x=2", "--ops", ops)) == {"y": 6}


def test_inspect_counts_them_as_supported(model, succeeds):
    assert "unsupported ops: none" in succeeds("inspect", model, "--ops", "code/json.py")


def test_serve_imports_them_before_it_loads(model, succeeds, monkeypatch):
    monkeypatch.setattr(App, "run", lambda *_: print("Scale" in supplied_ops))
    assert succeeds("serve", model, "--ops", "code/json.py") == "True\n"


def test_a_module_that_fails_is_named_with_its_line(model, fails):
    Path("bad.py").write_text("\n1 / 0")
    message = fails("inspect", model, "--ops", "bad.py")
    assert "ZeroDivisionError" in message and "bad.py:2" in message
    assert "No such file" in fails("inspect", model, "--ops", "absent.py")
    assert "No module named 'absent'" in fails("inspect", model, "--ops", "absent")
