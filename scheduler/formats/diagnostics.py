"""Diagnostics for a load that has failed: what the file or folder really is, and what to do."""

import os
import re
from pathlib import Path

from google.protobuf.message import DecodeError

from devices.errors import Code, Error, invalid
from scheduler.formats import messages, table
from scheduler.formats.files import accessing, quoted

SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")

_SAVED_MODEL_EXTRAS = ("fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb")
_GRAPH_SUFFIXES = (".pb", ".pbtxt", ".graphdef", ".pb.txt")
_MAX_SUGGESTIONS = 5
_EXPORT_KERAS = "Load it with Keras, call model.export('folder'), and load that folder."
_CHECKPOINT = (
    "a checkpoint, which holds weights but no graph to serve. "
    "Export the model as a SavedModel, or freeze it to a GraphDef, and load that."
)
_CHECKPOINT_NAME = re.compile(r"checkpoint|.*\.(?:ckpt|index|data-\d{5}-of-\d{5})")

_KERAS = f"a .keras file. {_EXPORT_KERAS}"
_HDF5 = f"an HDF5 file, such as Keras's .h5. {_EXPORT_KERAS}"
_LITE = "a TensorFlow Lite (.tflite) file. Load the SavedModel that it was converted from."
_ONNX = (
    "an ONNX (.onnx) file. Run it with ONNX Runtime, or load the TensorFlow model that it "
    "was converted from."
)
_BY_SUFFIX = {".keras": _KERAS, ".h5": _HDF5, ".hdf5": _HDF5, ".tflite": _LITE, ".onnx": _ONNX}

_TAR_START = rb".{257}ustar(?:\x00|  \x00)"
_ARCHIVE_START = rb"PK\x03\x04|PK\x05\x06|\x1f\x8b|BZh[1-9]|\xfd7zXZ|" + _TAR_START
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")

# How other kinds of file begin. The first that matches is named.
_OTHER_FORMATS = (
    (rb"PK\x03\x04.{26}(?:metadata|config)\.json", _KERAS),
    (rb"\x89HDF\r\n", _HDF5),
    (_ARCHIVE_START, "an archive. Load it by its path."),
    (
        rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!",
        "a Zstandard, 7z or RAR archive. Unpack it, and load the SavedModel or GraphDef inside.",
    ),
    (rb".{4}TFL3", _LITE),
    (
        rb"\x08\x01\x12|saved_model_schema_version",
        "a SavedModel's graph, without the folder that holds its variables. "
        "Keep it there as saved_model.pb (or saved_model.pbtxt), and load the folder.",
    ),
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", _ONNX),
    (
        rb"\s*<(?:!DOCTYPE|!doctype|html)",
        "a web page. Download the raw file, not the page that shows it.",
    ),
)
_UTF_16 = re.compile(rb"\xff\xfe|\xfe\xff|\x00?(?:[\t-~]\x00){4}")


def is_archive(start: bytes) -> bool:
    """Whether a file that begins with these bytes is a zip or a tar archive, or is compressed."""
    return bool(re.match(_ARCHIVE_START, start, re.DOTALL))


def is_tar(start: bytes) -> bool:
    return bool(re.match(_TAR_START, start, re.DOTALL))


def is_graph_name(name: str) -> bool:
    return name.endswith(_GRAPH_SUFFIXES) and name not in _SAVED_MODEL_EXTRAS


def diagnose_file(data: bytes, name: str, label: str) -> Error | None:
    """The error for content that is no GraphDef, if it is recognizably something else."""
    if _CHECKPOINT_NAME.fullmatch(name) or data.endswith(table.MAGIC):
        return invalid(f"{label} is part of {_CHECKPOINT}")
    if name in _SAVED_MODEL_EXTRAS:
        return invalid(f"{label} is only a part of a SavedModel. Load the folder that holds it.")
    if _UTF_16.match(data):
        return Error(Code.DATA_LOSS, f"{label} is text in UTF-16 or UTF-32. Save it as UTF-8.")
    if kind := _BY_SUFFIX.get(Path(name).suffix.lower()):
        return invalid(f"{label} is {kind}")
    if name in SAVED_MODEL_NAMES and data.startswith((b"\x08\x01\x12", b"saved_model_schema")):
        return None
    for start, description in _OTHER_FORMATS:
        if re.match(start, data, re.DOTALL):
            return invalid(f"{label} is {description}")
    if _is_meta_graph(data):
        return invalid(
            f"{label} is a checkpoint's .meta file, a MetaGraphDef. Restore it in TensorFlow, "
            "export a SavedModel or freeze it to a GraphDef, and load that."
        )
    return None


def _is_meta_graph(data: bytes) -> bool:
    if data.lstrip().startswith(b"meta_info_def"):
        return True
    try:
        nodes = messages.MetaGraphOutline.FromString(data).graph_def.node
    except DecodeError:
        return False
    return bool(nodes) and all(node.op.isidentifier() for node in nodes)


def diagnose_folder(folder: Path) -> Error:
    """The error for a folder that has no saved_model.pb."""
    with accessing(folder):
        names = sorted(path.name for path in folder.iterdir())
    snapshots = sorted(f"snapshots/{path.name}" for path in folder.glob("snapshots/*"))
    inner = [name for name in (*names, *snapshots) if saved_model_in(folder / name)]
    graphs = [name for name in names if is_graph_name(name) or name.endswith(_ARCHIVE_SUFFIXES)]
    if versions := [name for name in inner if name.isdecimal()]:
        newest = folder / max(versions, key=int)
        advice = f"It holds numbered versions. Load one: the newest is {quoted(newest)}."
    elif inner or graphs:
        paths = (quoted(folder / name) for name in (inner or graphs)[:_MAX_SUGGESTIONS])
        advice = f"Load what it holds: {' or '.join(paths)}."
    elif saved_model_in(folder.absolute().parent):
        advice = f"It is part of one. Load {quoted(folder.absolute().parent)}."
    else:
        advice = advice_on_contents(names) or "Give the folder that has one, or a GraphDef file."
    return Error(
        Code.NOT_FOUND, f"{quoted(folder)} is not a SavedModel: it has no saved_model.pb. {advice}"
    )


def advice_on_contents(names: list[str]) -> str | None:
    """What to do with a folder or an archive whose files are another kind of model."""
    if any(name.endswith((".keras", ".h5")) for name in names):
        return f"It holds a Keras model. {_EXPORT_KERAS}"
    if any(map(_CHECKPOINT_NAME.fullmatch, names)):
        return f"It holds {_CHECKPOINT}"
    kinds = (_BY_SUFFIX.get(Path(name).suffix) for name in names)
    return next((f"It holds {kind}" for kind in kinds if kind), None)


def diagnose_path(path: Path) -> Error | None:
    """The error for a path that does not exist, if it is a checkpoint's prefix or a URL."""
    if os.path.lexists(f"{path}.index"):
        return invalid(f"{quoted(path)} is the prefix of {_CHECKPOINT}")
    if re.match(r"[a-z][a-z0-9]+:/", str(path)):
        return Error(
            Code.NOT_FOUND, f"{quoted(path)} is a URL. Download the model, and load the copy."
        )
    return None


def saved_model_in(folder: Path) -> Path | None:
    paths = (folder / name for name in SAVED_MODEL_NAMES)
    return next(filter(os.path.lexists, paths), None)
