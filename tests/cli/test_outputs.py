import json
import os
import stat
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from tests.cli.models import node, write_echo, write_graph

RANDOM_BITS = np.random.default_rng(0).bytes(16_000)
ARRAYS = {
    "HALF": np.arange(1 << 16, dtype=np.uint16).view(np.float16),
    "FLOAT": np.frombuffer(RANDOM_BITS, np.float32).reshape(10, 4, 100),
    "DOUBLE": np.frombuffer(RANDOM_BITS, np.float64),
    "COMPLEX64": np.array([[0.1 - 2j, complex(np.inf, -0.0)]], np.complex64),
    "COMPLEX128": np.array(0.1 + 1e300j),
    "INT64": np.array([-(1 << 63), (1 << 63) - 1]),
    "UINT8": np.array(255, np.uint8),
    "BOOL": np.array([[True], [False]]),
}
STRINGS = [b"", b"\0", b"a\0\0", b"\0b", b"\xff\xfe", "é😀".encode(), b"\xed\xb0\x80", b"\x1b[2J\n"]
AS_TEXT = ["", "\0", "a\0\0", "\0b", "\udcff\udcfe", "é😀", "\udced\udcb0\udc80", "\x1b[2J\n"]


def load(path):
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    with np.errstate(invalid="ignore"):
        is_number = wanted == wanted
        assert np.array_equal(got == got, is_number)
    assert got[is_number].tobytes() == wanted[is_number].tobytes()


def through_json(succeeds, model, array):
    np.save("x.npy", array)
    Path("y.json").write_text(succeeds("run", model, "--input", "x=x.npy"))
    assert succeeds("run", model, "--input", "x=y.json", "--output", "y.npz") == ""
    return load("y.npz")["y"]


@pytest.mark.parametrize("dtype", ARRAYS)
def test_printed_results_are_whole_and_can_be_fed_back(succeeds, dtype):
    assert_same(through_json(succeeds, write_echo(dtype), ARRAYS[dtype]), ARRAYS[dtype])


def test_a_float_whose_shortest_text_rounds_twice_survives(succeeds):
    array = np.array([0x15AE43FD, 0x15AE43FE], np.uint32).view(np.float32)
    assert_same(through_json(succeeds, write_echo(), array), array)


def test_an_empty_result_can_be_fed_back(succeeds):
    array = np.zeros((2, 0, 3), np.float32)
    assert_same(through_json(succeeds, write_echo(sizes=[-1, -1, 3]), array), array)


def test_the_layout_of_printed_results(succeeds):
    out = succeeds("run", write_echo(keys="ab"), "--input", "x=[[0.1, 2], [NaN, -Infinity]]")
    matrix = "[\n    [0.1, 2.0],\n    [NaN, -Infinity]\n  ]"
    assert out == f'{{\n  "a": {matrix},\n  "b": {matrix}\n}}\n'


def test_bfloat16_travels_as_float32(succeeds):
    rounded = through_json(succeeds, write_echo("BFLOAT16"), np.float32([1.5, 257, 0.1]))
    assert_same(rounded, np.float32([1.5, 256, 0.10009765625]))


def test_strings_lose_nothing(succeeds):
    escaped = ("".join(f"\\{byte:03o}" for byte in item) for item in STRINGS)
    values = " ".join(f'string_val: "{item}"' for item in escaped)
    tensor = f"tensor {{ dtype: DT_STRING tensor_shape {{ dim {{ size: 8 }} }} {values} }}"
    graph = write_graph(
        node("strings", "Const", dtype="type: DT_STRING", value=tensor),
        node("x", "Placeholder", dtype="type: DT_STRING"),
        node("same", "Equal", "strings", "x"),
    )
    printed = succeeds("run", graph, "--fetch", "strings")
    assert printed.isascii() and "\x1b" not in printed
    assert json.loads(printed) == {"strings": AS_TEXT}
    Path("y.json").write_text(printed)
    succeeds("run", graph, "--fetch", "strings", "--output", "y.npz")
    assert load("y.npz")["strings"].tolist() == ["", "\udc00", "a\0\udc00", *AS_TEXT[3:]]
    for source in ["y.json", "y.npz", json.dumps(AS_TEXT)]:
        out = succeeds("run", graph, "--fetch", "same", "--input", f"x={source}")
        assert json.loads(out) == {"same": [True] * 8}


@pytest.mark.parametrize("array", [np.array("a"), np.array([""]), np.empty((0, 2), "U1")])
def test_string_arrays_keep_their_shape(succeeds, array):
    np.save("x.npy", array)
    succeeds("run", write_echo("STRING"), "--input", "x=x.npy", "--output", "y.npz")
    assert_same(load("y.npz")["y"], array)


def test_any_key_is_safe(succeeds):
    plain = ["file", "allow_pickle", "a", "a/b:0", "..", "", "é"]
    unsafe = ["../up", "a/../../up", "/root", "C:/x", "..\\up", "a.npy", "a%2Enpy", "a\0b", "\x1b"]
    model = write_echo(keys=plain + unsafe)
    succeeds("run", model, "--input", "x=1", "--output", "y.npz")
    arrays = load("y.npz")
    assert sorted(map(unquote, arrays)) == sorted(plain + unsafe)
    assert set(plain) <= set(arrays)
    with zipfile.ZipFile("y.npz") as archive:
        for name in archive.namelist():
            assert Path(name).resolve().is_relative_to(Path.cwd()) and "\\" not in name
    assert json.loads(succeeds("run", model, "--input", "x=y.npz[../up]"))["\x1b"] == 1


def test_the_file_is_the_path_given_and_keeps_its_mode_and_links(succeeds):
    Path("results").write_text("old")
    Path("results").chmod(0o640)
    Path("link").symlink_to("results")
    succeeds("run", write_echo(), "--input", "x=1", "--output", "link")
    assert {path.name for path in Path().iterdir()} == {"link", "model", "results"}
    assert Path("link").is_symlink() and stat.S_IMODE(Path("results").stat().st_mode) == 0o640
    assert load("results") == {"y": 1}


def test_a_pipe_is_written_to_and_not_replaced(succeeds):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        succeeds("run", write_echo(), "--input", "x=1", "--output", "pipe")
        Path("y.npz").write_bytes(pipe.read())
    assert Path("pipe").is_fifo() and load("y.npz") == {"y": 1}


@pytest.mark.parametrize("name", ["/dev/fd/{}", "link"])
def test_a_redirected_stream_keeps_what_comes_before_and_after(succeeds, name):
    with Path("log").open("wb", buffering=0) as log:
        Path("link").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"before")
        succeeds("run", write_echo(), "--input", "x=1", "--output", name.format(log.fileno()))
        log.write(b"after")
    written = Path("log").read_bytes()
    assert written.startswith(b"before") and written.endswith(b"after")
    Path("y.npz").write_bytes(written[6:-5])
    assert load("y.npz") == {"y": 1}


def test_results_can_be_thrown_away(succeeds):
    succeeds("run", write_echo(), "--input", "x=1", "--output", os.devnull)


def test_a_failure_while_writing_leaves_the_old_file(fails):
    Path("y.npz").write_text("old")
    model = write_echo(keys=["a", "b" * 70_000])
    assert "too long" in fails("run", model, "--input", "x=1", "--output", "y.npz")
    assert {path.name for path in Path().iterdir()} == {"model", "y.npz"}
    assert Path("y.npz").read_text() == "old"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/y.npz", "No such file"),
        ("file/y.npz", "Not a directory"),
        (".", "folder"),
        ("new/", "folder"),
        ("y" * 300, "too long"),
        ("loop", "symbolic links"),
    ],
)
def test_an_unwritable_path_is_reported_before_the_model_is_read(fails, path, cause):
    Path("file").touch()
    Path("loop").symlink_to("loop")
    assert cause in fails("run", "nowhere", "--output", path)


@pytest.mark.parametrize("output", [[], ["--output", "y.npz"]])
def test_a_resource_is_no_result(fails, output):
    graph = write_graph(node("v", "VarHandleOp", dtype="type: DT_FLOAT", shape="shape {}"))
    assert "'v' is a resource" in fails("run", graph, "--fetch", "v", *output)
