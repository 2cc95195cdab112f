"""Models as they are downloaded: in archives, and in the Hugging Face cache."""

import gc
import gzip
import io
import os
import random
import stat
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import scheduler
from devices.kernels import Context
from scheduler.cli.command import execute
from scheduler.formats import archives
from scheduler.serving import App
from tests.formats.samples import GRAPH, binary, fails
from tests.serving.servers import eventually, serving

DIGITS = Path(__file__).resolve().parents[2] / "examples/digits"
NAMES = ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]
FILES = {name: (DIGITS / name).read_bytes() for name in NAMES}
IMAGES = np.arange(64, dtype=np.float32).reshape(1, 8, 8) % 7


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder in which archives are unpacked. Nothing may stay there."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    if any(folder.iterdir()):
        gc.collect()
    assert not any(folder.iterdir())


def under(prefix):
    return {prefix + name: data for name, data in FILES.items()}


def tarred(entries, compression="gz"):
    """Each entry is bytes, or a type and a link's target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in entries.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def zipped(entries):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            info = zipfile.ZipInfo(name)
            if isinstance(content, tuple):
                info.external_attr, content = stat.S_IFLNK << 16, content[1]
            archive.writestr(info, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def link(target):
    return tarfile.SYMTYPE, target


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "download").write_bytes(data)
        return scheduler.load(tmp_path / "download")

    return load


def confidence(model):
    with scheduler.open_blocking_runtime() as runtime:
        call = runtime.instantiate(model.signatures["serving_default"], jit=False)
        return call(images=IMAGES)["confidence"].item()


@pytest.fixture(scope="module")
def expected():
    return confidence(scheduler.load(DIGITS))


CACHE = {f"repo/blobs/{n}": FILES[name] for n, name in enumerate(NAMES)} | {
    f"repo/snapshots/1a/{name}": link(f"{'../' * name.count('/')}../../blobs/{n}")
    for n, name in enumerate(NAMES)
}
ARCHIVES = {
    "top": tarred(FILES),
    "dot": tarred({"./": (tarfile.DIRTYPE, ""), **under("./"), "./._saved_model.pb": b"x"}),
    "plain": tarred(under("a/1/"), ""),
    "bzip2": tarred(under("a/"), "bz2"),
    "xz": tarred(under("a/") | under("a/assets/inner/"), "xz"),
    "hard link": tarred({"a": FILES[NAMES[0]], **FILES, NAMES[0]: (tarfile.LNKTYPE, "./a")}),
    "cache": tarred(CACHE),
    "zip": zipped({"config.json": b"{}", **FILES}),
    "macOS": zipped({"a/": b"", **under("a/"), "__MACOSX/a/._saved_model.pb": b"", "README": b""}),
    "Windows": zipped({name.replace("/", "\\"): data for name, data in under("a/").items()}),
    "zipped cache": zipped(CACHE),
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_gives_its_folders_answer(load, expected, kind):
    assert confidence(load(ARCHIVES[kind])) == expected


def test_an_archive_may_hold_a_graph(load):
    assert "words" in load(tarred({"a/frozen.pb": binary(GRAPH), "a/labels": b""})).graph.nodes


def test_the_folder_is_private_and_goes_with_the_last_function(load, temporary):
    function = load(ARCHIVES["top"]).signatures["serving_default"]
    (folder,) = temporary.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    del function
    assert not folder.exists()


def test_the_folder_outlasts_a_forked_child_and_goes_with_a_killed_process(tmp_path, temporary):
    (tmp_path / "a.zip").write_bytes(ARCHIVES["zip"])
    program = (
        "import os, sys, scheduler; model = scheduler.load(sys.argv[1]); os.fork() or sys.exit(); "
        "os.wait(); print(model.definition.folder.exists(), flush=True); os.kill(os.getpid(), 9)"
    )
    environment = {**os.environ, "TMPDIR": str(temporary)}
    arguments = [sys.executable, "-c", program, tmp_path / "a.zip"]
    assert subprocess.run(arguments, env=environment, capture_output=True).stdout == b"True\n"
    eventually(lambda: not any(temporary.iterdir()))


@pytest.mark.parametrize("pack", [tarred, zipped])
@pytest.mark.parametrize("way", ["up", "absolute", "link", "through a link", "chain"])
def test_nothing_is_written_or_read_outside(load, tmp_path, pack, way):
    entries = {
        "up": {"../../escaped": b"x"},
        "absolute": {str(tmp_path / "escaped"): b"x"},
        "link": {"saved_model.pb": link(str(DIGITS / "saved_model.pb"))},
        "through a link": {"a": link(str(tmp_path)), "a/escaped": b"x"},
        "chain": {"a": link("b/.."), "b": link(".")},
    }[way]
    with fails("DATA_LOSS" if way == "through a link" else "PERMISSION_DENIED", "download"):
        load(pack(FILES | entries))
    assert not (tmp_path / "escaped").exists()


def header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("large")
    info.size, info.type = size, kind
    return gzip.compress(info.tobuf(tarfile.GNU_FORMAT))


@pytest.mark.parametrize(
    ("data", "code", "fragment"),
    [
        (header(2 << 30), "RESOURCE_EXHAUSTED", "1,073,741,824 bytes"),
        (header(2 << 30, tarfile.XHDTYPE), "DATA_LOSS", "too long"),
        (tarred({"a/" * 40 + "b": b""}), "DATA_LOSS", "deep"),
        (tarred({"pipe": (tarfile.FIFOTYPE, "")}), "INVALID_ARGUMENT", "pipe"),
        (tarred(under("1/") | under("2/")), "INVALID_ARGUMENT", "'2/saved_model.pb'"),
        (tarred({NAMES[0]: FILES[NAMES[0]][:-9]}), "DATA_LOSS", "download/saved_model.pb"),
        (zipped({"model.weights.h5": b""}), "NOT_FOUND", "model.export"),
        (zipped({"1.tflite": b""}), "NOT_FOUND", "TensorFlow Lite"),
        (zipped({}), "NOT_FOUND", "none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(load, data, code, fragment):
    with fails(code, "download", fragment):
        load(data)


@pytest.mark.parametrize("pack", [tarred, zipped])
@pytest.mark.parametrize("entries", [{"a": bytes(1 << 20)}, dict.fromkeys("abcdefghi", b"")])
def test_the_limits(load, monkeypatch, pack, entries):
    monkeypatch.setattr(archives, "BYTES_ALWAYS_ALLOWED", 1 << 19)
    monkeypatch.setattr(archives, "MAX_ENTRIES", 8)
    with fails("RESOURCE_EXHAUSTED", "limit"):
        load(pack(entries))


@pytest.mark.parametrize("kind", ["top", "plain", "bzip2", "xz", "zip"])
def test_a_damaged_archive_is_an_error(load, kind):
    data, draw = ARCHIVES[kind], random.Random(0).randrange
    used = len(data.rstrip(b"\0")) if kind == "plain" else len(data)
    for end in (used // 512 * 512, used - 1, *(draw(600, used) for _ in range(3))):
        with fails("DATA_LOSS", "download"):
            load(data[:end])
    for at in () if kind == "plain" else (draw(200, used - 600) for _ in range(3)):
        with pytest.raises(scheduler.Error, match="download"):
            load(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])


def test_the_command_and_the_server_take_an_archive(tmp_path, capfd, expected):
    (path := tmp_path / "a.tar.gz").write_bytes(ARCHIVES["dot"])
    assert execute(["run", str(path), "--no-jit", "--input", f"images={IMAGES.tolist()}"]) == 0
    assert str(np.float32(expected)) in capfd.readouterr().out
    with serving(App({"default": path}, jit=False)) as server:
        outputs = server.call("", IMAGES.tolist())[1]["outputs"]
    assert outputs["confidence"] == [pytest.approx(expected)]


def cached(repo, folder):
    (repo / "blobs").mkdir(parents=True)
    for number, (name, data) in enumerate(FILES.items()):
        (blob := repo / f"blobs/{number}").write_bytes(data)
        (path := repo / folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(blob, path.parent))
    return repo / folder


@pytest.mark.parametrize("folder", ["snapshots/1a", "snapshots/1a/saved_model/1"])
def test_the_hugging_face_cache(tmp_path, expected, folder):
    assert confidence(scheduler.load(cached(tmp_path / "repo", folder))) == expected


@pytest.mark.parametrize("target", ["other/blobs/1", "repo/refs/1", "repo/blobs/out"])
def test_any_other_link_out_of_a_snapshot_is_refused(tmp_path, target):
    folder = cached(tmp_path / "repo", "snapshots/1a")
    cached(tmp_path / "other", "snapshots/1a")
    (tmp_path / "repo/blobs/out").symlink_to(tmp_path / "other/blobs/1")
    (folder / NAMES[1]).unlink()
    (folder / NAMES[1]).symlink_to(tmp_path / target)
    with fails("PERMISSION_DENIED", "outside"):
        scheduler.load(folder)


def test_blobs_are_read_only_through_a_snapshots_links(tmp_path):
    folder = cached(tmp_path / "repo", "snapshots/1a")
    readable = Context({}, None, folder).readable
    assert readable(b"saved_model.pb").read_bytes() == FILES["saved_model.pb"]
    with fails("PERMISSION_DENIED", "outside"):
        readable(b"../../blobs/0")
    with fails("PERMISSION_DENIED", "outside"):
        scheduler.load(cached(tmp_path / "other", "exports/1a"))
