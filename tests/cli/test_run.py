import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import scheduler
from scheduler.cli.command import execute
from tests.cli.models import (
    meta_graph,
    node,
    placeholder,
    signature,
    write_echo,
    write_graph,
    write_saved_model,
)

NODES = [placeholder("x"), node("neg", "Neg", "x"), node("square", "Square", "x")]


def call(name, tensor):
    return signature(name, {"x": "x:0"}, {"y": tensor})


def test_serving_default_is_called_unless_another_is_named(succeeds):
    model = write_saved_model(
        meta_graph(NODES, [call("other", "neg:0"), call("serving_default", "square:0")])
    )
    assert json.loads(succeeds("run", model, "--input", "x=3")) == {"y": 9}
    assert json.loads(succeeds("run", model, "--input", "x=3", "--signature", "other")) == {"y": -3}


def test_no_signature_is_guessed_among_several(fails):
    model = write_saved_model(meta_graph(NODES, [call("a", "neg:0"), call("b", "square:0")]))
    assert "Choose with --signature: 'a', 'b'" in fails("run", model, "--input", "x=3")
    assert "no signature 'c'" in fails("run", model, "--input", "x=3", "--signature", "c")


@pytest.mark.parametrize("tags", [["--tags", "gpu, serve"], ["--tags", "serve", "--tags", "gpu"]])
def test_tags_choose_the_meta_graph(succeeds, tags):
    model = write_saved_model(
        meta_graph(NODES, [call("f", "square:0")]),
        meta_graph(NODES, [call("f", "neg:0")], ["serve", "gpu"]),
    )
    assert json.loads(succeeds("run", model, "--input", "x=3")) == {"y": 9}
    assert json.loads(succeeds("run", model, "--input", "x=3", *tags)) == {"y": -3}


def test_a_graph_is_run_between_named_tensors(succeeds, fails):
    graph = write_graph(*NODES, node("sum", "Sub", "neg", "square"))
    out = succeeds(
        "run", graph, "--input", "x:0=[1,2]", "--fetch", "neg,square:0", "--fetch", "sum"
    )
    assert json.loads(out) == {"neg": [-1, -2], "square:0": [1, 4], "sum": [-2, -6]}
    assert "--fetch" in fails("run", graph)
    assert "not fed" in fails("run", graph, "--fetch", "sum")
    assert "Did you mean 'square'" in fails("run", graph, "--fetch", "squar")
    assert "fed twice" in fails("run", graph, "--fetch=neg", "--input=x=1", "--input=x:0=2")


@pytest.mark.parametrize("devices", [["CPU:0,CPU:1"], ["CPU:0", "--devices", "/cpu:1"]])
def test_a_target_runs_on_the_device_that_it_asks_for(succeeds, fails, devices):
    graph = write_graph(
        placeholder("x"), node("check", "CheckNumerics", "x", device="/cpu:1", message='s: "bad"')
    )
    arguments = ["run", graph, "--target", "check", "--devices", *devices]
    assert json.loads(succeeds(*arguments, "--input", "x=1")) == {}
    assert "device:CPU:1" in fails(*arguments, "--input", "x=NaN")


@pytest.mark.parametrize("name", ["self", "function", "devices", "a/b:c"])
def test_an_input_may_have_any_name(succeeds, name):
    model = write_saved_model(meta_graph(NODES, [signature("f", {name: "x:0"}, {"y": "neg:0"})]))
    assert json.loads(succeeds("run", model, "--input", f"{name}=3")) == {"y": -3}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Missing command"),
        (["walk"], "No such command"),
        (["run"], "Missing argument"),
        (["run", "m", "--speed"], "No such option"),
        (["run", "m", "extra\nline"], "extra\\nline"),
        (["run", "m", "--input"], "requires an argument"),
        (["run", "m", "--input", "x.npy"], "not NAME=FILE"),
        (["run", "m", "--input", "x=1", "--input", "x=1"], "'x' is given twice"),
        (["run", "m", "--devices", "CPU:0,"], "a name is empty"),
        (["run", "m", "--signature", "f", "--fetch", "y"], "either --signature"),
        *((["run", "m", "--timeout", bad], "--timeout") for bad in ["0", "-1", "nan", "soon"]),
    ],
)
def test_bad_usage(fails, arguments, cause):
    assert cause in fails(*arguments, status=2)


def test_the_librarys_errors_are_passed_on(fails):
    assert "'nowhere': No such file" in fails("run", "nowhere")
    assert "'TPU:0'" in fails("run", write_echo(), "--input", "x=1", "--devices", "TPU:0")
    graph = write_graph(node("a", "Odd\x1b[2J"), node("b", "Strange", "a"))
    assert "'Odd\\x1b[2J', 'Strange'" in fails("run", graph, "--fetch", "b")


def test_help(succeeds):
    assert "inspect" in succeeds("--help")
    assert "--timeout SECONDS" in succeeds("run", "-h")


def test_a_trace_is_written_and_its_table_goes_to_stderr(capfd):
    arguments = ["run", write_graph(*NODES), "--input=x=3", "--fetch=neg"]
    for name in ["t.json", "t.svg"]:
        assert execute([*arguments, "--trace", name]) == 0
        out, err = capfd.readouterr()
        assert json.loads(out) == {"neg": -3}
        assert err.startswith("1 call in ") and "\nNeg " in err
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "kernel"] == ["Neg"]
    assert any(text.startswith("Neg") for text in ElementTree.parse("t.svg").getroot().itertext())


def test_a_run_that_fails_leaves_its_trace(capfd):
    graph = write_graph(*NODES, placeholder("y"), node("sum", "Add", "neg", "y"))
    inputs = ["--input=x=[1,2]", "--input=y=[1,2,3]"]
    assert execute(["run", graph, *inputs, "--fetch=sum", "--trace=t.json"]) == 1
    first, *_, last = capfd.readouterr().err.splitlines()
    assert first.startswith("1 call (1 failed)") and last.startswith("trioflow: ")
    assert '"outcome": "failed"' in Path("t.json").read_text()


def test_a_trace_that_could_not_be_written_is_refused_before_the_model_is_read(fails):
    assert ".svg" in fails("run", "absent", "--trace=t.png")
    assert "nowhere" in fails("run", "absent", "--trace=nowhere/t.svg")
    assert "--trace" in fails("run", "absent", "--trace=.", status=2)
    assert "--trace names a file" in fails("run", "absent", "--trace=t.svg/")
    assert "same file" in fails("run", "absent", "--trace=t.json", "--output=./t.json", status=2)
    assert "absent" in fails("run", "absent", "--trace=t.svg")
    assert not list(Path().iterdir())


def test_threads_and_automatic_placement_reach_the_runtime(succeeds, monkeypatch):
    async def instantiate(runtime, function, **options):
        seen.append(([device.takes_turns for device in runtime.devices], options["placement"]))
        return await usual(runtime, function, **options)

    seen, usual = [], scheduler.Runtime.instantiate
    monkeypatch.setattr(scheduler.Runtime, "instantiate", instantiate)
    arguments = ["run", write_graph(*NODES), "--input=x=3", "--fetch=neg"]
    for options in [
        [],
        ["--threaded"],
        ["--threaded", "--devices=CPU:0,/cpu:1", "--placement=auto"],
    ]:
        assert json.loads(succeeds(*arguments, *options)) == {"neg": -3}
    assert seen == [([True], None), ([False], None), ([False, False], "auto")]


def test_int8_is_compared_with_the_exact_answer(capfd, fails):
    rng = np.random.default_rng(0)
    w, x = scheduler.Variable(rng.standard_normal((300, 200), np.float32)), np.ones((2, 300), "f")

    @scheduler.function
    def layer(x):
        return {"y": x @ w.read(), "positive": x > 0, "twice": x * 2}

    with scheduler.open_blocking_runtime() as runtime:
        runtime.save(layer, "model", x)
    np.save("x.npy", x)
    command = ["run", "model", "--input", "x=x.npy", "--compare"]
    assert execute([*command, "--precision", "int8"]) == 0
    out, err = capfd.readouterr()
    assert np.shape(json.loads(out)["y"]) == (2, 200)
    positive, twice, y = err.splitlines()
    assert (positive, twice) == ("'positive': 0 of 600 values differ", "'twice': the same")
    assert y.startswith("'y': cosine 0.999")
    assert "needs --precision" in fails(*command, status=2)
    assert "needs native code" in fails(*command, "--precision", "int8", "--no-jit")
