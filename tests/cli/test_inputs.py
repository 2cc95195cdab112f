import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy

from tests.cli.models import write_echo

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def saved(array, save=np.save):
    stream = io.BytesIO()
    save(stream, array)
    return stream.getvalue()


def header(shape, descr="<f4"):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    return saved(fields, npy.write_array_header_1_0)


FORMS = {
    "npy": saved(X),
    "fortran": saved(np.asfortranarray(X)),
    "big-endian": saved(X.astype(">f4")),
    "float64": saved(X.astype(float)),
    "version 3": saved(X, lambda stream, array: npy.write_array(stream, array, (3, 0))),
    "npz": saved(X, np.savez),
    "compressed": saved(X, np.savez_compressed),
    "json": b"[[0, 1, 2],\r\n [3, 4.0, 5e0]]",
    "json with a BOM": json.dumps(X.tolist()).encode("utf-8-sig"),
    "json in UTF-16": json.dumps(X.tolist()).encode("utf-16"),
    "json object": json.dumps({"w": 1, "x": X.tolist()}).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_read_by_its_content(succeeds, form):
    Path("1.data").write_bytes(FORMS[form])
    assert json.loads(succeeds("run", write_echo(), "--input", "x=1.data")) == {"y": X.tolist()}


def test_a_key_picks_one_of_a_files_tensors(succeeds, fails):
    np.savez("two.npz", a=1.0, b=2.0)
    Path("two.json").write_text('{"a": 1, "b": 2}')
    model = write_echo()
    for file in ["two.npz", "two.json"]:
        assert json.loads(succeeds("run", model, "--input", f"x={file}[b]")) == {"y": 2}
        assert "one of 'a', 'b'" in fails("run", model, "--input", f"x={file}")
    np.save("one[1].npy", 5.0)
    assert json.loads(succeeds("run", model, "--input", "x=one[1].npy")) == {"y": 5}
    assert "has no keys" in fails("run", model, "--input", "x=one[1].npy[a]")


@pytest.mark.parametrize("array", [np.array(["é", ""]), np.array(["é".encode(), b""])])
def test_ordinary_string_arrays_are_accepted(succeeds, array):
    np.save("x.npy", array)
    assert json.loads(succeeds("run", write_echo("STRING"), "--input", "x=x.npy")) == {
        "y": ["é", ""]
    }


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


BAD_FILES = {
    "empty": (b"", "empty"),
    "pickle": (pickle.dumps(Trap()), "pickle"),
    "pickled npy": (saved(np.array([Trap()])), "pickled"),
    "pickled npz": (saved(np.array([Trap()]), np.savez), "pickled"),
    "short header": (saved(X)[:40], "header is truncated"),
    "short data": (saved(X)[:-1], "23 bytes follow"),
    "long data": (saved(X) + b"\0", "25 bytes follow"),
    "absurd size": (header((1 << 40, 1 << 40)), "states float32[1099511627776,"),
    "absurd size of nothing": (header((1 << 60,), "<U0"), "dtype"),
    "negative sizes": (header((-1, -1)) + bytes(4), "damaged"),
    "records": (saved(np.zeros(2, "f4,f4")), "dtype"),
    "short npz": (saved(X, np.savez)[:-30], "damaged .npz"),
    "flipped npz": (saved(X, np.savez).replace(X.tobytes(), bytes(24)), "CRC"),
    "csv": (b"1,2,3\n", "not valid .npy, .npz or JSON"),
    "image": (b"\x89PNG\r\n\x1a\n", "not valid .npy, .npz or JSON"),
    "deep json": (b"[" * 200_000, "nested too deeply"),
    "repeated key": (b'{"x": 1, "x": 2}', "'x' twice"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused(fails, case):
    content, cause = BAD_FILES[case]
    Path("in").write_bytes(content)
    line = fails("run", write_echo(), "--input", "x=in")
    assert "Cannot read input 'x' from 'in'" in line and cause in line
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("dtype", "source", "cause"),
    [
        ("FLOAT", "[1, 2", "not valid JSON"),
        ("FLOAT", "missing.npy", "no such file"),
        ("FLOAT", ".", "Is a directory"),
        ("FLOAT", '{"a": 1}', "JSON object"),
        ("FLOAT", "[[1], [2, 3]]", "rows differ"),
        ("FLOAT", "[[], [2, 3]]", "rows differ"),
        ("FLOAT", "[1, null]", "must be float32"),
        ("FLOAT", '"1"', "holds str"),
        ("INT32", "1.5", "holds 1.5"),
        ("STRING", "hello", "'x=\"text\"'"),
        ("STRING", "[1]", "holds int"),
        ("STRING", '"\\ud800"', "surrogates"),
    ],
)
def test_a_bad_value_is_refused(fails, dtype, source, cause):
    assert cause in fails("run", write_echo(dtype), "--input", f"x={source}")


def test_wrong_names_and_shapes_are_refused(fails):
    model = write_echo(sizes=[-1, 2])
    line = fails("run", model, "--input", "z=1")
    assert "('x': float32[?, 2]): there is no input 'z' and 'x' is missing" in line
    assert "its shape is [3]" in fails("run", model, "--input", "x=[1,2,3]")


@pytest.mark.parametrize("text", ["[1.5,true]", "[[1,2],[false,3]]"])
def test_a_bool_among_numbers_is_refused(fails, text):
    assert "true or false among its numbers" in fails("run", write_echo(), "--input", f"x={text}")
