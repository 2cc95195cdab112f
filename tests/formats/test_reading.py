import gzip
import io
import os
import zipfile

import pytest

from devices.errors import Error
from scheduler.formats import read_model
from tests.formats.samples import (
    DATA,
    GRAPH,
    META_GRAPH,
    binary,
    contents,
    fails,
    meta_graph,
    write_saved_model,
)


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return buffer.getvalue()


@pytest.mark.parametrize(
    "name", ["a.pb", "a.pbtxt", "frozen.graphdef", "a.pb.txt", "graph", "saved_model.pb"]
)
@pytest.mark.parametrize("data", [binary(GRAPH), GRAPH.encode()], ids=["binary", "text"])
def test_a_graph_may_have_any_name(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    model = read_model(tmp_path / name)
    assert (model.name, model.folder) == (name, None)
    assert contents(model) == contents(read_model(binary(GRAPH)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_as_people_save_it(newline, encoding):
    data = f"# Café\n{GRAPH}# The end".replace("\n", newline).encode(encoding)
    assert contents(read_model(data)) == contents(read_model(binary(GRAPH)))


def test_text_may_hold_debug_info_and_full_types():
    text = b"""
        node { name: "n" op: "NoOp"
          experimental_debug_info { original_node_names: "m" }
          experimental_type { type_id: TFT_PRODUCT args { type_id: TFT_TENSOR } }
        }
        debug_info { files: "a.py" frames_by_id { key: 1 value { line: 2 } } }
    """
    assert read_model(text).nodes[0].name == "n"


@pytest.mark.parametrize(
    ("data", "fragments"),
    [
        (b'node {\n  name: "a"\n  op: "X"\n  inptu: "b"\n}', ["line 4", "inptu"]),
        (b'node {\n attr { key: "T" value { type: DT_FLAOT } } }', ["line 2", "DT_FLAOT"]),
        (b'node {\n  name: "a"', ["line 2"]),
        (b"\n# caf\xe9\n", ["line 2", "UTF-8"]),
        (b"node { " + b"attr { value { func { " * 2000, ["nested too deeply"]),
        (GRAPH.encode("utf-16"), ["UTF-16"]),
        (GRAPH.encode("utf-16-be"), ["UTF-16"]),
        (b"node { attr { value { type: 99999999999 } } }", ["99999999999"]),
        (rb'node { name: "\777" }', ["777"]),
        (b"", ["empty"]),
        (b"# Nothing\n", ["no nodes"]),
        (b"\x78\x01", ["no nodes"]),
        (binary(GRAPH)[:50], ["truncated"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_does_not_parse(tmp_path, data, fragments):
    (tmp_path / "graph").write_bytes(data)
    with fails("DATA_LOSS", tmp_path / "graph", *fragments):
        read_model(tmp_path / "graph")


@pytest.mark.parametrize(
    ("name", "data", "fragment"),
    [
        ("a.keras", zipped("model.weights.h5"), "model.export"),
        ("a.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "model.export"),
        ("a.tflite", b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite"),
        ("a.onnx", b"\x08\x08\x12\x07tf2onnx\x3a\x00", "ONNX"),
        ("a.7z", b"7z\xbc\xaf" + bytes(99), "Unpack"),
        ("a.pb.gz", gzip.compress(binary(GRAPH)), "Decompress"),
        ("a.pb", b"\n<!DOCTYPE html><html>", "web page"),
        ("fingerprint.pb", b"\x08\xff\x01", "Load the folder"),
        ("a.meta", meta_graph().SerializeToString(), ".meta"),
        ("a.txt", META_GRAPH.encode(), ".meta"),
        ("a", (DATA / "whole.index").read_bytes(), "checkpoint"),
        ("a.data-00000-of-00001", bytes(99), "checkpoint"),
        ("checkpoint", b'model_checkpoint_path: "a"', "checkpoint"),
        ("renamed.pbtxt", (DATA / "text_model/saved_model.pbtxt").read_bytes(), "load the folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(tmp_path, name, data, fragment):
    (tmp_path / name).write_bytes(data)
    with fails("INVALID_ARGUMENT", tmp_path / name, fragment):
        read_model(tmp_path / name)


def test_a_saved_model_cannot_be_given_as_bytes(tmp_path):
    with fails("INVALID_ARGUMENT", "load the folder"):
        read_model((write_saved_model(tmp_path) / "saved_model.pb").read_bytes())


def test_a_checkpoint_prefix_is_named():
    with fails("INVALID_ARGUMENT", "checkpoint"):
        read_model(DATA / "whole")


@pytest.mark.parametrize(
    ("files", "fragment"),
    [
        (["9/saved_model.pb", "10/saved_model.pb", "11/notes"], "/10'"),
        (["export/saved_model.pbtxt"], "/export'"),
        (["frozen.pb"], "/frozen.pb'"),
        (["model.keras"], "model.export"),
        (["a.index", "a.meta"], "checkpoint"),
        ([], "no saved_model.pb"),
    ],
)
def test_a_folder_without_a_model_says_what_to_load(tmp_path, files, fragment):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with fails("NOT_FOUND", tmp_path, fragment):
        read_model(tmp_path)


def test_a_part_of_a_saved_model_points_to_the_whole(tmp_path):
    with fails("NOT_FOUND", f"Load '{tmp_path}'"):
        read_model(write_saved_model(tmp_path) / "variables")


@pytest.mark.parametrize(
    "path", ["missing", "", "a\0b", "\ud800", "x" * 5000, GRAPH, "gs://b/m"], ids=range(7)
)
def test_a_path_that_does_not_exist(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with fails("NOT_FOUND"):
        read_model(path)


@pytest.mark.parametrize("source", [None, 3, ["a.pb"], io.BytesIO()])
def test_a_source_of_the_wrong_type(source):
    with fails("INVALID_ARGUMENT", type(source).__name__):
        read_model(source)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "saved_model.pb")
    with fails("INVALID_ARGUMENT", "not a regular file"):
        read_model(tmp_path)


def test_a_file_too_large_for_protobuf_is_not_read(tmp_path):
    with (tmp_path / "huge.pb").open("wb") as file:
        file.truncate(3 << 30)  # Sparse.
    with fails("INVALID_ARGUMENT", "2 GiB"):
        read_model(tmp_path / "huge.pb")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("m.h5", "model.export"), ("m.TFLITE", "converted from"), ("m.onnx", "ONNX Runtime")],
)
def test_another_format_is_known_by_its_suffix_whatever_it_holds(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"not what its name says")
    with pytest.raises(Error, match=advice):
        read_model(tmp_path / name)
