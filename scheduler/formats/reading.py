"""From a path or bytes to a `ModelDef`: which kind of file it is, and how that is parsed."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from attrs import evolve

from devices.errors import Code, Error, invalid
from scheduler.formats import diagnostics, messages
from scheduler.formats.encoding import MAX_MESSAGE_BYTES
from scheduler.formats.files import File, accessing, parsing, quoted
from scheduler.formats.graphs import decode_graph
from scheduler.formats.saved_models import choose_meta_graph, decode_saved_model
from scheduler.formats.text import is_text, text_to_binary
from scheduler.graph.definitions import ModelDef

_SAMPLE_BYTES = 1 << 10
_NODE_TAG = b"\x0a"
_TEXT_GRAPH_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*)*+node\b")


def read_model(
    source: str | os.PathLike[str] | bytes, tags: Iterable[str] | str | None = None
) -> ModelDef:
    """Read a SavedModel folder, a GraphDef file, an archive of either, or a GraphDef's bytes.

    `tags` picks a SavedModel's meta graph: by default the only one, or else the one tagged "serve".
    """
    tag_set = _tag_set(tags)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(lambda: bytes(source), None, tag_set)
    if not isinstance(source, str | os.PathLike):
        raise invalid(
            "A model is read from the path of a SavedModel folder or a GraphDef file, or from a "
            f"GraphDef's bytes, not from {type(source).__name__}."
        )
    file = File(_model_file(os.fsdecode(source)))
    if diagnostics.is_archive(file.read(0, _SAMPLE_BYTES)) and file.path.suffix != ".keras":
        return _read_archive(file, tag_set)
    return _read_file(file, tag_set)


def _read_archive(archive: File, tags: frozenset[str] | None) -> ModelDef:
    # These are slow to import, and few models need them.
    from scheduler.formats.archives import unpack
    from scheduler.formats.private_folder import PrivateFolder

    with accessing(archive.path, "unpack"):
        unpacked = PrivateFolder()
    try:
        model = _read_file(File(unpack(archive, unpacked.path)), tags)
    except BaseException as error:
        unpacked.remove()
        if not isinstance(error, Error):
            raise
        # The user knows the archive, and has never heard of the folder.
        message = str(error).replace(str(unpacked.path), str(archive.path))
        raise Error(error.code, message) from None
    return evolve(model, name=archive.path.name, unpacked=unpacked if model.folder else None)


def _read_file(file: File, tag_set: frozenset[str] | None) -> ModelDef:
    if file.size >= MAX_MESSAGE_BYTES:
        error = diagnostics.diagnose_file(file.read(0, _SAMPLE_BYTES), file.path.name, str(file))
        raise error or invalid(f"{file} is past 2 GiB, which no GraphDef or saved_model.pb is.")
    model = _read(lambda: file.read(0, file.size), file.path, tag_set)
    if model.stamps and File(file.path).version != file.version:
        raise Error(Code.ABORTED, f"{file} was replaced while it was being loaded. Load it again.")
    return model


def read_meta_graph(folder: Path, tags: Iterable[str] | str | None) -> Any:
    """Read the MetaGraphOutline that `read_model` decodes, for what a ModelDef leaves out."""
    file = File(_model_file(os.fspath(folder)))
    with parsing(str(file)):
        outline = _outline(file.read(0, MAX_MESSAGE_BYTES), file.path.name, str(file))
        if not isinstance(outline, messages.SavedModelOutline):
            raise invalid(f"{file} is a GraphDef, which has no signatures, and not a SavedModel.")
        return choose_meta_graph(outline.meta_graphs, _tag_set(tags), str(file))


def holds_saved_model(folder: Path) -> bool:
    """Whether a folder's saved_model.pb is a SavedModel, and not merely a file of that name."""
    if (path := diagnostics.saved_model_in(folder)) is None:
        return False
    try:
        file = File(path)
        with parsing(str(file)):
            outline = _outline(file.read(0, MAX_MESSAGE_BYTES), path.name, str(file))
    except Error as error:
        if error.code is Code.PERMISSION_DENIED:
            raise
        return False
    is_model = isinstance(outline, messages.SavedModelOutline)
    return is_model and any(meta_graph.graph_def.node for meta_graph in outline.meta_graphs)


def _tag_set(tags: Iterable[str] | str | None) -> frozenset[str] | None:
    if tags is None:
        return None
    listed = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    if not all(isinstance(tag, str) for tag in listed):
        raise invalid(f"Tags are a string or several, such as 'serve', not {tags!r:.200}.")
    return frozenset(listed)


def _model_file(name: str) -> Path:
    if not name or (not name.isprintable() and not os.path.lexists(name)):
        raise Error(Code.NOT_FOUND, f"{name!r:.200} is not the path of a file or folder.")
    path = Path(name)
    if not os.path.lexists(path) and (diagnosis := diagnostics.diagnose_path(path)):
        raise diagnosis
    with accessing(path):
        if not path.is_dir():
            return path
    if file := diagnostics.saved_model_in(path):
        return file
    raise diagnostics.diagnose_folder(path)


def _read(content: Callable[[], bytes], path: Path | None, tags: frozenset[str] | None) -> ModelDef:
    """Decode a model. `content` is a function, so that the bytes are freed before decoding."""
    name, label = (path.name, quoted(path)) if path else ("GraphDef", "The GraphDef given as bytes")
    try:
        with parsing(label):
            outline = _outline(content(), name, label)
            if path and isinstance(outline, messages.SavedModelOutline):
                return decode_saved_model(outline, tags, path.parent.resolve(), label)
            return decode_graph(outline, name, label)
    except Error as error:
        if error.code is not Code.DATA_LOSS:
            raise
        raise diagnostics.diagnose_file(content(), name, label) or error from None


def _outline(data: bytes, name: str, label: str) -> Any:
    if not data:
        raise Error(Code.DATA_LOSS, f"{label} is empty. Copy or export it again.")
    text = is_text(data)
    # People also give a frozen graph the name of a SavedModel's file.
    is_graph = name not in diagnostics.SAVED_MODEL_NAMES or (
        _TEXT_GRAPH_START.match(data) if text else data.startswith(_NODE_TAG)
    )
    if text:
        data = text_to_binary(data, messages.GraphDef if is_graph else messages.SavedModel, label)
    return (messages.GraphOutline if is_graph else messages.SavedModelOutline).FromString(data)
