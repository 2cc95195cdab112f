"""Unpack a zip or tar archive, within limits, and find the model in it."""

import bz2
import gzip
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from devices.errors import Code, Error, invalid
from scheduler.background import checkpoint
from scheduler.formats import diagnostics
from scheduler.formats.files import File, accessing, parsing
from scheduler.formats.wire import Malformed
from scheduler.text import listed

# Weights hardly compress, so only a small model or a bomb grows many times over.
MAX_GROWTH = 20
BYTES_ALWAYS_ALLOWED = 1 << 30
MAX_ENTRIES = 10_000
MAX_DEPTH = 32

_CHUNK_BYTES = 1 << 18
_MAX_LINK_BYTES = 4096
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,
    OverflowError,
    RecursionError,
    ValueError,
)


def unpack(archive: File, root: Path) -> Path:
    """Unpack an archive into an empty, resolved folder. Give its model's graph file."""
    tree = _Tree(archive, root)
    with parsing(str(archive)), accessing(archive.path, "unpack"):
        try:
            (_unpack_zip if archive.read(0, 2) == b"PK" else _unpack_tar)(archive, tree)
            tree.make_links()
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise Malformed("two of its entries have one name") from None
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # A decompressor's has no number.
                raise
            raise Malformed(f"{error!s:.200}") from None
    return root / _model_among([*tree.files, *tree.links], archive)


class _Tree:
    """Writes an archive's entries. Links come last, so that nothing is written through one."""

    def __init__(self, archive: File, root: Path) -> None:
        self._archive, self._root = archive, root
        self._max_bytes = max(BYTES_ALWAYS_ALLOWED, MAX_GROWTH * archive.size)
        self._entries = self._bytes = 0
        self.files: set[Path] = set()
        self.links: dict[Path, str] = {}

    def count(self, entries: int, size: int) -> None:
        """Count entries and bytes against the limits, before they are unpacked."""
        checkpoint()
        if size < 0:
            raise Malformed("an entry has a negative size")
        self._entries += entries
        self._bytes += size
        if self._entries > MAX_ENTRIES or self._bytes > self._max_bytes:
            raise Error(
                Code.RESOURCE_EXHAUSTED,
                f"{self._archive} would unpack past the limit of {self._max_bytes:,} bytes or "
                f"{MAX_ENTRIES:,} entries. If you trust it, unpack it and load the folder.",
            )

    def add_file(self, name: str, content: IO[bytes]) -> None:
        with self._make_way(name).open("xb") as file:
            while chunk := content.read(_CHUNK_BYTES):
                checkpoint()
                file.write(chunk)

    def add_hard_link(self, name: str, target: str) -> None:
        if (original := self._relative(target)) not in self.files:
            raise Malformed(f"{name!r:.200} is a link to a file that it does not have")
        if self._relative(name) != original:
            self._make_way(name).hardlink_to(self._root / original)

    def add_link(self, name: str, target: str) -> None:
        self._make_way(name)
        self.links[self._relative(name)] = target

    def make_links(self) -> None:
        for path, target in self.links.items():
            (self._root / path).symlink_to(target)  # All its parents are real folders by now.
        for path in self.links:
            if not Path(os.path.realpath(self._root / path)).is_relative_to(self._root):
                raise self._leads_outside(str(path))

    def _make_way(self, name: str) -> Path:
        """Make an entry's folder. As with tar, a later entry replaces an earlier one."""
        relative = self._relative(name)
        for parent in reversed(relative.parents):
            if not (self._root / parent).is_dir():
                self.count(1, 0)
                (self._root / parent).mkdir()
        (self._root / relative).unlink(missing_ok=True)
        self.files.add(relative)
        return self._root / relative

    def _relative(self, name: str) -> Path:
        path = Path(name)
        if path.anchor or ".." in path.parts:
            raise self._leads_outside(name)
        if not 0 < len(path.parts) <= MAX_DEPTH:
            raise Malformed(f"{name!r:.200} is no file's name, or is over {MAX_DEPTH} folders deep")
        return path

    def _leads_outside(self, name: str) -> Error:
        return Error(
            Code.PERMISSION_DENIED,
            f"The entry {name!r:.200} of {self._archive} leads outside the archive. "
            "Pack the files themselves, under relative names.",
        )


def _unpack_zip(archive: File, tree: _Tree) -> None:
    with zipfile.ZipFile(archive.path) as zipped:
        entries = zipped.infolist()
        tree.count(len(entries), sum(entry.file_size for entry in entries))
        for entry in entries:
            name = entry.filename.replace("\\", "/")  # Some tools on Windows write these.
            if name.endswith("/"):
                continue
            # With other methods, zipfile puts no bound on the memory that one read takes.
            is_usual = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if entry.flag_bits & 1 or not is_usual:
                raise Error(
                    Code.UNIMPLEMENTED,
                    f"{archive} is encrypted, or compressed by another method than Deflate. "
                    "Unpack it, and load the folder.",
                )
            if entry.header_offset < 0:
                raise Malformed("its start is missing")
            with zipped.open(entry) as content:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    tree.add_link(name, os.fsdecode(content.read(_MAX_LINK_BYTES)))
                else:
                    tree.add_file(name, content)


class _TarStream:
    """A tar file's bytes. `tarfile` reads a header whole, whatever size it claims to have."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek, self.tell = stream.seek, stream.tell
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK_BYTES:
            raise Malformed("an entry's header is too long")
        self.last_read = self._stream.read(size)
        return self.last_read


def _unpack_tar(archive: File, tree: _Tree) -> None:
    start = archive.read(0, 8)
    opener = next((f for magic, f in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    with opener(archive.path, "rb") as decompressed:
        if not diagnostics.is_tar(decompressed.read(tarfile.BLOCKSIZE)):
            raise invalid(f"{archive} is compressed, but is no tar archive. Decompress it first.")
        decompressed.seek(0)
        stream: Any = _TarStream(decompressed)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for entry in tar:
                tree.count(1, entry.offset_data - entry.offset + entry.size)
                if entry.issym():
                    tree.add_link(entry.name, entry.linkname)
                elif entry.islnk():
                    tree.add_hard_link(entry.name, entry.linkname)
                elif entry.isfile() and (content := tar.extractfile(entry)):
                    tree.add_file(entry.name, content)
                elif not entry.isdir():
                    raise invalid(f"{entry.name!r:.200} in {archive} is a pipe or a device.")
        if stream.last_read != bytes(tarfile.BLOCKSIZE):  # `tarfile` takes any fault for the end.
            raise Malformed("an entry's header is missing or wrong")
        while chunk := stream.read(_CHUNK_BYTES):  # The checksum comes last.
            tree.count(0, len(chunk))


def _model_among(paths: list[Path], archive: File) -> Path:
    """The outermost SavedModel's graph, or else the only GraphDef."""
    # macOS adds a file of metadata for each real one.
    paths = sorted({p for p in paths if "__MACOSX" not in p.parts and not p.name.startswith("._")})
    saved = {p.parent: p for p in reversed(paths) if p.name in diagnostics.SAVED_MODEL_NAMES}
    found = [path for folder, path in saved.items() if saved.keys().isdisjoint(folder.parents)]
    found = found or [path for path in paths if diagnostics.is_graph_name(path.name)]
    if len(found) > 1:
        models = listed(sorted(map(str, found)))
        raise invalid(f"{archive} holds several models: {models}. Unpack it, and load one.")
    if not found:
        advice = diagnostics.advice_on_contents([path.name for path in paths])
        advice = advice or f"Its files: {listed([*map(str, paths)])}."
        raise Error(Code.NOT_FOUND, f"{archive} has no saved_model.pb and no GraphDef. {advice}")
    return found[0]
