"""The functions and variables of the models that `make_models.py` had TensorFlow write."""

import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest

import scheduler
from scheduler import Ragged, Spec
from scheduler.cli.command import execute
from scheduler.formats import messages
from scheduler.runtime import readiness
from scheduler.serving import App
from tests.formats.samples import fails
from tests.serving.servers import serving

DATA = Path(__file__).resolve().parent / "data"
ANSWERS = {k: np.float32(v) for k, v in json.loads((DATA / "answers.json").read_text()).items()}
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = ANSWERS["tree"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for path in DATA.glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder / path.name.removesuffix(".tar.gz"), filter="data")
    return folder


@pytest.fixture(scope="module")
def tree(models):
    return scheduler.load(models / "tree")


@pytest.fixture
def runtime():
    with scheduler.open_blocking_runtime() as runtime:
        yield runtime


@pytest.fixture(params=["directly", "traced"])
def call(request, runtime, tree):
    def call(name, /, *args, **kwargs):
        saved = tree.functions[name]
        traced = scheduler.function(lambda *args, **kwargs: saved(*args, **kwargs))
        return runtime.run(saved if request.param == "directly" else traced, *args, **kwargs)

    return call


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_functions_are_listed_by_their_paths(tree):
    assert [name for name in tree.functions if "." in name] == [
        "head.embed",
        "heads.0.embed",
        "named.a.b/c.embed",
    ]
    assert "alias.embed" in tree.functions and "head" not in tree.functions
    with fails("NOT_FOUND", "'head.embed'"):
        tree.functions["embed"]


def test_each_function_captures_its_own_objects(call):
    for k, name in [(1, "head"), (1, "alias"), (2, "heads.0"), (3, "named.a.b/c")]:
        assert_close(call(f"{name}.embed", X), k * Y)


def test_constants_pick_a_trace(call):
    assert_close(call("__call__", X), Y)
    assert_close(call("__call__", X.tolist(), True), 2 * Y)
    assert_close(call("__call__", training=False, x=X.astype(float), scale=3), 3 * Y)
    with fails("INVALID_ARGUMENT", "scale=", "(x: float32[?, 3], training=True, scale=1.0)"):
        call("__call__", X, scale=4.0)


@pytest.mark.parametrize(
    ("args", "kwargs", "fragment"),
    [
        ((X[:, :2],), {}, "must be float32[?, 3]"),
        ((), {}, "No saved trace"),
        ((X,), {"x": X}, "twice"),
        ((X,), {"other": 1}, "other"),
        ((X, False, 1.0, 1), {}, "by position"),
        ((X, X), {}, "No saved trace"),
    ],
)
def test_a_wrong_call_is_refused(call, args, kwargs, fragment):
    with fails("INVALID_ARGUMENT", fragment):
        call("__call__", *args, **kwargs)


def test_dtypes_pick_a_trace(call):
    for dtype in (np.int32, np.float32, np.float64):
        assert_close(call("double", X.astype(dtype)), 2 * X.astype(dtype))
    assert [call("double", x).dtype for x in (1, 1.0)] == [np.int32, np.float32]
    assert call("double", "a").item() == b"aa"


def test_shapes_pick_a_trace_even_once_a_size_has_varied(runtime, tree):
    rows = tree.functions["rows"]
    for function in (rows, scheduler.function(lambda x: rows(x))):
        got = [runtime.run(function, np.zeros((n, 3), np.float32)) for n in (2, 3, 4, 5, 4)]
        assert got == [-1, -1, 4, -1, 4]
    assert runtime.instantiate(rows, Spec("float32", (None, 3)))(np.zeros((4, 3))) == -1
    with fails("INVALID_ARGUMENT", "x=float64[3]"):
        runtime.run(rows, np.zeros(3))


def test_nested_arguments_and_results(call):
    d = {"a": 5.0, "b": (1.0, 2)}
    got = call("nested", d)
    assert got == {"more": {}, "pair": (4, [2, None]), "rest": ()} and got["pair"].a == 4
    got = call("nested", d, 6.0, z=7.0, mode="max", c=8.0)
    assert (got["rest"], got["more"]) == ((6,), {"c": 8, "z": 7})


def test_a_concrete_function_keeps_its_constants(call):
    assert call("bare", 5.0, b=1.0) == call("bare", 5.0, 2.0, 1.0) == 3


def test_a_function_from_wrap_function_takes_its_tensors_by_position(call):
    assert call("wrapped", 5.0, 1.0) == 4


def test_sparse_and_ragged_values(runtime, tree):
    for given in ([[1.0], [], [2, 3]], Ragged.from_lists([[1.0], [], [2, 3]])):
        doubled, sparse = runtime.run(tree.functions["ragged"], given)
        assert (doubled.to_lists(), sparse.shape) == ([[2], [], [4, 6]], (3, 2))
    with fails("INVALID_ARGUMENT", "IndexedSlicesSpec"):
        runtime.run(tree.functions["slices"], X)


def test_traced_code_passes_on_and_returns_sparse_and_ragged_values(runtime, tree):
    ragged = tree.functions["ragged"]
    twice = scheduler.function(lambda parts: ragged(ragged(Ragged.of_parts(parts))[0]))
    for row in ([1.0], [2.0, 3.0], [4.0, 5.0, 6.0]):
        quadrupled, sparse = runtime.run(twice, Ragged.from_lists([[], row]).parts)
        assert quadrupled.to_lists() == [[], [4 * x for x in row]]
        assert sparse.to_lists() == [[], [2 * x for x in row]]


@pytest.mark.parametrize(("name", "path"), [("tree", "look"), ("saved_again", "inner.look")])
def test_tables_and_assets(runtime, name, path):
    got = runtime.run(scheduler.load(DATA / f"{name}.tar.gz").functions[path], ["b", "z"])
    assert [x.tolist() for x in got] == [[1, -1], [7, -1], [8, -1], b"a\nb\n"]


def test_functions_signatures_and_variables_share_state(runtime, models):
    model = scheduler.load(models / "saved_again")
    bump = runtime.instantiate(model.functions["inner.bump"])
    assert bump() is None and bump(by=5) is None
    assert runtime.run(model.signatures["serving_default"]) == {"n": 6}
    values = runtime.read(dict(model.variables))
    assert values.pop("n") == 6 and sorted(w[2, 1] for w in values.values()) == [5, 10, 15]


def test_a_function_is_saved_batched_and_differentiated(runtime, tree, tmp_path):
    function = tree.functions["__call__"]
    runtime.save(function, tmp_path / "again", X, training=True)
    again = scheduler.load(tmp_path / "again").signatures["serving_default"]
    assert_close(runtime.run(again, x=X)["output_0"], 2 * Y)
    with runtime.map(function, [X[:1], X[1:]]) as results:
        assert_close(np.concatenate([*results]), Y)
    slope = scheduler.function(scheduler.grad(lambda x: function(x).sum()))
    assert_close(runtime.run(slope, X), np.tile(X.sum(axis=0), (2, 1)))


def test_keras_3(runtime, models):
    model = scheduler.load(models / "keras_3")
    signature, embed = model.signatures["serving_default"], model.functions["embed"]
    assert_close(runtime.run(signature, inputs=X)["output_0"], ANSWERS["keras_3"])
    assert len(runtime.read(dict(model.variables))) == 6 + 2 * 4 + 2  # With Adam's.
    beta = model.variables["sequential/batch_normalization/beta"]
    runtime.assign(beta, runtime.read(beta) + 1)
    assert_close(runtime.run(signature, inputs=X)["output_0"], ANSWERS["keras_3"] + 1)
    assert_close(runtime.run(embed, X), ANSWERS["keras_3"] + 1)
    runtime.restore(models / "keras_3", dict(model.variables))
    assert_close(runtime.run(embed, X), ANSWERS["keras_3"])


def test_keras_2(runtime, models):
    model = scheduler.load(models / "keras_2")
    assert list(model.functions) == ["__call__"]
    got = runtime.run(model.functions["__call__"], {"x": X}, training=True)
    assert_close(got["y"], ANSWERS["keras_2"])
    assert runtime.read(model.variables["batch_normalization/moving_mean"]).all()


def test_a_hub_module_restores_its_variables_and_fills_its_tables(runtime, models):
    model = scheduler.load(models / "hub")
    assert_close(runtime.run(model.signatures["default"], x=X)["default"], ANSWERS["hub"])
    shapes = {name: x.shape for name, x in runtime.read(dict(model.variables)).items()}
    assert shapes == {"b": (2,), "w/part_0": (2, 2), "w/part_1": (1, 2)}


@pytest.fixture
def command(capfd):
    def run(*arguments):
        status = execute([*map(str, arguments)])
        return capfd.readouterr()[status]

    return run


def test_run_calls_a_function(command, models):
    def run(model, *inputs, options=()):
        return command("run", models / model, *options, *(f"--input={text}" for text in inputs))

    x = f"x={X.tolist()}"
    assert json.loads(run("tree", x)) == {"output_0": Y.tolist()}
    assert json.loads(run("tree", x, "training=true")) == {"output_0": (2 * Y).tolist()}
    assert "No saved trace" in run("tree", x, "scale=7")
    assert run("tree", x, "training=True") == run("tree", x, "training=true")
    assert "No saved trace" in run("tree", x, "training=yes")
    for inputs, expected in [([], 2), (["training=True"], 3), (["mode=double"], 4)]:
        got = run("tree", "x=2", *inputs, options=["--function=untraced_default"])
        assert json.loads(got) == {"output_0": expected}
    got = run("tree", "d_a=5", "d_b_0=1", "d_b_1=2", options=["--function=nested"])
    assert json.loads(got) == {"pair_a": 4, "pair_b_0": 2}
    assert_close(np.float32(json.loads(run("hub", x))["default"]), ANSWERS["hub"])


def test_the_server_serves_functions_where_there_is_no_signature(models):
    with serving(App({"default": models / "tree"}, jit=False)) as server:
        assert server.call("", X.tolist()) == (200, {"outputs": Y.tolist()})
        assert [server.call("rows", [[0] * 3] * n)[1]["outputs"] for n in (4, 5)] == [4, -1]
        assert server.call("", [[1, 2]])[0] == 400
        status, answer = server.call("", {"x": X.tolist(), "training": True})
        assert status == 400 and "can't give {training}" in answer["error"]
        assert "head.embed" in str(server.ok("/v1/models/default/metadata"))


def test_inspect_lists_functions_and_variables(command, models):
    out = command("inspect", models / "tree")
    assert "function __call__(x: float32[?, 3], training=True, scale=1.0)\n" in out
    assert "\nvariables:\n" in out and out.count("float32[3, 2]") == 3
    assert out.count("problem") == 1 and "IndexedSlicesSpec" in out
    assert all("problem" not in command("inspect", models / name) for name in ("keras_3", "hub"))
    assert "Plan of head.embed" in command("inspect", models / "tree", "--function=head.embed")


@pytest.mark.parametrize(("fault", "problem"), [("missing", "'w/part_0'"), ("flipped", "checksum")])
def test_inspect_finds_variables_with_no_value(command, tmp_path, fault, problem):
    with tarfile.open(DATA / "hub.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (tmp_path / "variables").iterdir():
        if fault == "missing":
            path.unlink()
        elif "data" in path.name:
            path.write_bytes(path.read_bytes()[::-1])
    assert problem in command("inspect", tmp_path).partition("problem: ")[2]


def test_inspect_finds_a_variable_that_only_a_function_names(command, models):
    assert "Nothing has given a value to 'w/part_0" in command("inspect", models / "hub_in_module")


def test_inspect_does_not_ask_that_an_initializer_have_a_value(command, tmp_path):
    floats = 'attr { key: "%s" value { type: DT_FLOAT } }'
    (tmp_path / "graph.pbtxt").write_text(f"""
        node {{ name: "x" op: "Placeholder" {floats % "dtype"} }}
        node {{ name: "v" op: "VariableV2" {floats % "dtype"}
                attr {{ key: "shape" value {{ shape {{}} }} }} }}
        node {{ name: "init" op: "Assign" input: ["v", "x"] {floats % "T"} }}
        node {{ name: "y" op: "Neg" input: "v" {floats % "T"} }}
    """)
    out = command("inspect", tmp_path / "graph.pbtxt")
    assert "problem of y: Nothing has given a value to 'v'." in out and out.count("problem") == 1


def test_inspect_waits_for_only_one_function_that_takes_too_long(command, models, monkeypatch):
    monkeypatch.setattr(readiness, "MAX_SECONDS", 0)
    out = command("inspect", models / "hub")
    assert out.count("not ready") == out.count("not checked") == 1


def test_a_damaged_object_graph_gives_only_errors(models, tmp_path):
    saved = messages.SavedModelOutline.FromString((models / "tree/saved_model.pb").read_bytes())
    data, draw, errors = saved.meta_graphs[0].object_graph_def, random.Random(0).randrange, 0
    for _ in range(20):
        at = draw(len(data))
        saved.meta_graphs[0].object_graph_def = data[:at] + bytes([draw(256)]) + data[at + 1 :]
        (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01" + saved.SerializeToString())
        model = scheduler.load(tmp_path)
        try:
            assert all(str(trace) for f in model.functions.values() for trace in f.traces)
        except scheduler.Error:
            errors += 1
    assert 0 < errors < 20
