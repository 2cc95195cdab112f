"""How `trioflow predict` calls a model, and what it leaves when that fails."""

import json
import os
import pty
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from attrs import evolve

import scheduler
from devices.dtypes import INT64, STRING
from scheduler.graph.definitions import Composite
from tests.cli.models import ROOT, finish, node, placeholder, start_python, write_graph
from tests.cli.tables import ROWS, echo, model_of, read_lines, write

FLOATS = ("float32", ROWS)
AXIS = np.int32(0)


@pytest.fixture
def counting():
    return write("t.csv", "x\n" + "\n".join(map(str, range(10))))


def column(rows, name="y"):
    return [row[name] for row in rows]


def test_the_digits_are_those_of_a_call(succeeds):
    digits = ROOT / "examples" / "digits"
    np.save("t.npy", images := json.loads((digits / "images.json").read_text()))
    succeeds("predict", digits, "--input", "t.npy", "--output", "o.parquet", "--batch-size", 2)
    with scheduler.open_blocking_runtime() as runtime:
        called = runtime.run(scheduler.load(digits).signatures["serving_default"], images=images)
    for name, values in pq.read_table("o.parquet").to_pydict().items():
        np.testing.assert_allclose(values, called.pop(name), 1e-5)
    assert not called


def test_a_graph_takes_feeds_and_fetches(succeeds, counting):
    graph = write_graph(placeholder("x"), node("y", "Neg", "x"))
    options = "--feed", "x", "--fetch", "y", "--devices", "CPU:0,CPU:1", "--threaded"
    succeeds("predict", graph, "--input", counting, "--output", "out.jsonl", *options)
    assert column(read_lines()) == [-n for n in range(10)]


def test_a_saved_function_stands_in_for_a_signature(succeeds, fails):
    data = ROOT / "tests" / "objects" / "data"
    source = write("t.csv", "x_0,x_1,x_2\n0,1,2\n3,4,5")
    command = "predict", data / "tree.tar.gz", "--input", source, "--output", "out.jsonl"
    succeeds(*command, "--no-jit")
    expected = json.loads((data / "answers.json").read_text())["tree"]
    np.testing.assert_allclose(column(read_lines(), "output_0"), expected, 1e-5)
    write("t.csv", "a,b\n1,2\n")
    assert "The model takes 'x'" in fails(*command, "--function", "head.embed")


@pytest.mark.parametrize("shape", [(), (1,), (4,), (16,), None])
def test_a_model_may_fix_its_batch_size(predicts, counting, shape):
    model = model_of(lambda g, x: {"y": g.Neg(x)}, x=("float32", shape))
    assert column(predicts(model, counting, "--batch-size", 3)) == [-n for n in range(10)]


def test_rows_of_different_lengths_are_never_padded(predicts):
    model = model_of(lambda g, x: {"y": g.Mean(x, np.int32(1))}, x=("float32", (None, None)))
    source = write("t.jsonl", '{"x": [1, 3]}\n{"x": [4]}\n{"x": [1, 2, 6]}')
    assert column(predicts(model, source)) == [2, 4, 3]


def test_ragged_and_sparse_tensors_are_lists(predicts):
    flat = echo(
        v=(INT64, ROWS),
        splits=(INT64, ROWS),
        at=(INT64, (None, 2)),
        w=(INT64, ROWS),
        size=(INT64, (2,)),
    ).definition

    def composites(end):
        shape = scheduler.Spec("int64", (None, None)).partial_shape
        sparse = {"indices": f"at{end}", "values": f"w{end}", "dense_shape": f"size{end}"}
        return {
            f"r{end}": Composite(False, shape, {"values": f"v{end}", "row_splits": f"splits{end}"}),
            f"s{end}": Composite(True, shape, sparse),
        }

    call = evolve(
        flat.signatures["serving_default"],
        composite_inputs=composites(""),
        composite_outputs=composites("_out"),
    )
    model = scheduler.Model(evolve(flat, signatures={"call": call}))
    for source, *options in (
        [write("a.jsonl", '{"r": [1], "s": []}\n{"r": [], "s": [3, 4]}')],
        [write("b.jsonl", '{"r": 1}\n{"r": null, "s": [3, 4]}'), "--batch-size", 1],
        [write("c.csv", 'r,s\n1,\n,"[3, 4]"')],
    ):
        assert predicts(model, source, *options) == [
            {"r_out": [1], "s_out": {"indices": [], "values": []}},
            {"r_out": [], "s_out": {"indices": [[0], [1]], "values": [3, 4]}},
        ]


@pytest.mark.parametrize(
    "build", [lambda g, x: g.Sum(x, AXIS), lambda g, x: g.const(np.ones(10, "f"))]
)
def test_an_output_must_have_a_row_for_each_row(predicts, refuses, counting, build):
    model = model_of(lambda g, x: {"all": build(g, x), "y": x}, x=FLOATS)
    assert "The output 'all' does not have a row for each" in refuses(model, counting)
    assert column(predicts(model, counting, "--select", "y")) == [*range(10)]


@pytest.mark.parametrize("shape", [ROWS, (4,)])
def test_an_answer_never_depends_on_the_batch(refuses, counting, shape):
    model = model_of(lambda g, x: {"y": g.Sub(x, g.Mean(x, AXIS))}, x=("float32", shape))
    assert "depends on the other rows" in refuses(model, counting)


def test_rows_that_mix_may_be_run_alone(predicts, counting):
    model = model_of(lambda g, x: {"y": g.Cumsum(x, AXIS)}, x=FLOATS)
    assert column(predicts(model, counting, "--batch-size", 1)) == [*range(10)]


def test_rows_that_the_graph_only_seems_to_mix_are_batched(predicts, counting):
    def build(g, x):
        noise = g.RandomUniform(g.Shape(x), dtype=np.dtype("f"))
        return {"y": g.Gather(*g.Unique(x)), "noise": noise}

    assert column(predicts(model_of(build, x=FLOATS), counting)) == [*range(10)]


def test_a_model_that_writes_variables_takes_one_row_at_a_time(predicts, counting):
    def build(g, x):
        calls = g.variable("calls")
        g.on_load(g.AssignVariableOp(calls, np.float32(0)))
        step = g.AssignAddVariableOp(calls, np.float32(1))
        return {"y": g.Add(x, g.read(calls, after=[step]))}

    assert column(predicts(model_of(build, x=FLOATS), counting)) == [*range(1, 20, 2)]


@pytest.mark.parametrize("bad", [0, 6])
def test_a_failure_of_the_model_names_the_row_and_the_column(refuses, bad):
    def build(g, **texts):
        return {"y": g.AddN(*map(g.StringToNumber, texts.values()))}

    model = model_of(build, **dict.fromkeys("abc", (STRING, ROWS)))
    write("t.csv", "a,b,c\n" + "".join(f"1,{'oops' if n == bad else 2},3\n" for n in range(9)))
    message = refuses(model, "t.csv", "--batch-size", 4)
    assert f"Row {bad + 1} of 't.csv', column 'b': the model fails on it" in message


def test_a_failure_leaves_the_old_output_and_the_input(refuses, counting):
    model = echo(x=("bool", ROWS))
    write("out.jsonl", "old")
    assert "Row 3" in refuses(model, counting) and Path("out.jsonl").read_text() == "old"
    Path("link.csv").symlink_to(counting)
    assert "same file" in refuses(model, counting, output="link.csv", status=2)
    assert "--output-format" in refuses(model, counting, output="out.xlsx", status=2)


def test_without_pyarrow_the_extra_is_named(refuses, counting, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "scheduler.cli.scoring.job", raising=False)
    assert 'pip install ".[data]"' in refuses(echo(x=FLOATS), counting)


SLOW_OPS = """
import pathlib, time, scheduler

@scheduler.op(name="Slow", returns=lambda x: x)
def slow(x):
    if x[0] == 5:
        pathlib.Path("reached").touch()
        time.sleep(60)
    return x
"""


@pytest.mark.parametrize("at_terminal", [False, True])
def test_ctrl_c_leaves_nothing_and_a_terminal_has_a_bar(counting, at_terminal):
    graph = write_graph(placeholder("x"), node("y", "Slow", "x"))
    options = "--feed", "x", "--fetch", "y", "--ops", write("slow.py", SLOW_OPS), "--batch-size=1"
    screen, terminal = pty.openpty()
    process = start_python(
        *("-B", "-m", "scheduler.cli", "predict", graph, "--input", counting, "--output", "o.csv"),
        *options,
        **({"stderr": terminal} if at_terminal else {}),
    )
    os.close(terminal)
    shown = b""
    while at_terminal and b"scoring [##" not in shown:
        shown += os.read(screen, 1000)
    while process.poll() is None and not Path("reached").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == -signal.SIGINT
    os.close(screen)
    assert {path.name for path in Path().iterdir()} == {graph, counting, "slow.py", "reached"}
